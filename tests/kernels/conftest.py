"""These tests run on the GPU where there is one, and else on the interpreter."""

import pytest
import torch

from moehunt.kernels.interpreter import enable

if not torch.cuda.is_available():
    enable()


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
