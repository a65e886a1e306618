"""The tests run on the GPU where there is one, and else on Triton's interpreter."""

import gc
import signal

import pytest
import torch

from moehunt.cases.search.production import ProductionCases
from moehunt.harness.execute.heap import reuse_freed_memory
from moehunt.harness.hunt.schedule import paths
from moehunt.kernels.interpreter import enable

if not torch.cuda.is_available():
    enable()
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it, and tests send it
torch.set_num_threads(1)  # the tensors are small, and threads that wait for a busy core spin
reuse_freed_memory()


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def no_production_sizes(monkeypatch):
    """For hunts that are not about sizes: those of production would take most of their time."""
    monkeypatch.setattr(ProductionCases, "__iter__", lambda self: iter(()))
    monkeypatch.setattr(paths, "_LONG", paths._LONG[:1])
    monkeypatch.setattr(paths, "_PARTIAL_K_WIDTHS", [])


def pytest_collection_modifyitems(items):
    """An idle worker takes tests from the end of another's queue, so the long ones must not be there."""
    items.sort(key=lambda item: not item.get_closest_marker("slow"))
    gc.freeze()  # or each full collection walks torch and every collected test


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
