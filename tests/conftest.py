"""The tests run on the GPU where there is one, and else on Triton's interpreter."""

import pytest
import torch

from moehunt.cases.search import production
from moehunt.kernels.interpreter import enable

if not torch.cuda.is_available():
    enable()
torch.set_num_threads(1)  # the tensors are small, and threads that wait for a busy core spin


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def cheap_sizes(monkeypatch):
    """For hunts that are not about sizes: those of production would take most of their time."""
    for device in ("cpu", "interpreter"):
        monkeypatch.setitem(production._LIMITS, device, production._Seconds(0.05, 0.1, 0.1))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
