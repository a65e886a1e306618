"""What shows only on a GPU and at size: races in the pipelined loop, and offsets past 2^31."""

import pytest
import torch

from moehunt.kernels.moe import fused_moe
from moehunt.kernels.tiles import TILE_NAMES
from moehunt.kernels.weights.loader import from_stored
from moehunt.kernels.weights.sharding import Shard

from . import twin
from .packed import RandomLayer, scheme
from .twin import DEVICE, assert_close

pytestmark = pytest.mark.gpu

SCHEMES = {
    "dense": scheme("dense", 16),
    "gptq": scheme("gptq", 4, size=128),
    "act_order": scheme("gptq", 4, size=128),
    "awq": scheme("awq", 4, size=32, symmetric=False),
    "mxfp4": scheme("mxfp4", 4, size=32),
    "fp8_block": scheme("fp8", 8, "block", 128, inputs="fp8_group", input_group=128),
    "int8": scheme("int", 8, "channel", inputs="int8_token"),
}


@pytest.mark.parametrize("tile", TILE_NAMES)
@pytest.mark.parametrize("name", SCHEMES)
def test_many_tokens_give_the_same_bits_every_time(name, tile):
    layer = RandomLayer(
        SCHEMES[name],
        experts=2,
        hidden=1024,
        intermediate=512,
        act_order="shuffled" if name == "act_order" else None,
    )
    module = from_stored(layer.stored, DEVICE, torch.bfloat16, Shard(), tile=tile)
    x = torch.randn(8192, 1024, device=DEVICE).bfloat16()
    first = module(x)
    assert all(torch.equal(module(x), first) for _ in range(5))
    assert_close(first[-64:], layer(x[-64:]), 3e-2)


@pytest.mark.parametrize(
    ("tokens", "experts", "width"),
    [(1, 160, 4096), (4, 160, 2048), (140_000, 4, 128)],
    ids=["gemv", "weights", "activations"],
)
def test_offsets_past_32_bits(tokens, experts, width):
    def normal(*shape):
        return torch.randn(shape, device=DEVICE, dtype=torch.bfloat16).mul_(shape[-1] ** -0.5)

    x, w1, w2 = normal(tokens, 8192), normal(experts, 2 * width, 8192), normal(experts, 8192, width)
    ids = torch.arange(experts - 2, experts, device=DEVICE).expand(tokens, 2)
    weights = torch.rand(tokens, 2, device=DEVICE)
    expected = twin.mix(x[-4:], weights[-4:], ids[-4:], lambda e, rows: twin.mlp(rows, w1[e], w2[e]))
    # On Hopper, the default for few tokens reads weights by pointer, and "medium" by TMA.
    # "wide" is the warp-specialized GEMM.
    for tile in (None, "medium", "wide"):
        assert_close(fused_moe(x, w1, w2, topk_weights=weights, topk_ids=ids, tile=tile)[-4:], expected)
