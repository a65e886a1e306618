"""A process either compiles or interprets, so beside a GPU these tests run in a child that cannot see it."""

import pytest
import torch


@pytest.fixture(autouse=True)
def _interpreted(request):
    if torch.cuda.is_available() and not request.node.get_closest_marker("gpu"):
        pytest.skip("this process compiles its kernels")
