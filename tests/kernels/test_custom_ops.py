"""The layer under `torch.compile` and `torch.library.opcheck`."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from moehunt.kernels.moe import fused_moe
from moehunt.kernels.weights.loader import from_stored
from moehunt.kernels.weights.sharding import Shard

from .packed import RandomLayer, scheme
from .twin import DEVICE


def plain_function():
    w1, w2, router = (torch.randn(shape, device=DEVICE) for shape in ((2, 32, 32), (2, 32, 16), (32, 2)))
    return lambda x: fused_moe(x, w1, w2, router_logits=x @ router, top_k=1, out_dtype=torch.bfloat16)


def loaded_module():
    layer = RandomLayer(scheme("gptq", 4, size=16), experts=2, hidden=32, intermediate=16)
    return from_stored(layer.stored, DEVICE, torch.float32, Shard())


class OwnCalls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "moehunt":
            self.calls.append((op, args))
        return op(*args, **kwargs or {})


@pytest.mark.parametrize("make", [plain_function, loaded_module])
def test_one_graph_serves_every_token_count(make):
    layer = make()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        for tokens in (3, 5):
            x = torch.randn(tokens, 32, device=DEVICE)
            assert torch.equal(compiled(x), layer(x))


@pytest.mark.parametrize(("make", "ops"), [(plain_function, 1), (loaded_module, 2)])
def test_opcheck(make, ops):
    layer, x = make(), torch.randn(3, 32, device=DEVICE)
    with OwnCalls() as recorded:
        layer(x)
    assert len(recorded.calls) == ops
    for op, arguments in recorded.calls:
        assert set(torch.library.opcheck(op, arguments).values()) == {"SUCCESS"}
