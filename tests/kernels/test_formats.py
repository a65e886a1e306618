"""Every storage format through the loader, whole and sharded."""

from dataclasses import replace
from typing import get_args

import pytest
import torch
from msgspec import structs

from moehunt.cases.errors import InvalidCheckpoint, InvalidInput
from moehunt.cases.scheme import DENSE, Storage
from moehunt.cases.spec import Activation
from moehunt.kernels.api.dispatch import INPUTS
from moehunt.kernels.tiles import TILE_NAMES
from moehunt.kernels.weights.formats import READERS
from moehunt.kernels.weights.loader import from_stored
from moehunt.kernels.weights.sharding import Shard

from . import twin
from .packed import RandomLayer, linear, scheme
from .twin import DEVICE, assert_close

WEIGHT_ONLY = {
    "dense": DENSE,
    "gptq": scheme("gptq", 4, size=32, symmetric=False),
    "gptq_8bit": scheme("gptq", 8, size=48, symmetric=False),
    "gptq_v2": scheme("gptq_v2", 4, "channel"),
    "awq": scheme("awq", 4, size=16, symmetric=False),
    "packed_int": scheme("packed_int", 4, size=64, symmetric=False),
    "packed_int_8bit": scheme("packed_int", 8, "tensor", symmetric=False),
    "int": scheme("int", 8, size=24, symmetric=False),
    "fp8_tensor": scheme("fp8", 8, "tensor"),
    "fp8_block": scheme("fp8", 8, "block", 32),
    "mxfp8": scheme("mxfp8", 8, size=32),
    "mxfp4": scheme("mxfp4", 4, size=32),
    "nvfp4": scheme("nvfp4", 4, size=16),
    "nvfp4_modelopt": scheme("nvfp4_modelopt", 4, size=16),
}
FP8_STATIC = scheme("fp8", 8, "tensor", inputs="fp8_static")
FP8_BLOCK = scheme("fp8", 8, "block", 64, inputs="fp8_group", input_group=64)
QUANTIZED_INPUTS = {
    "fp8_static": FP8_STATIC,
    "fp8_block": FP8_BLOCK,
    "int8_static": scheme("int", 8, "channel", inputs="int8_static"),
    "w4a8": scheme("int", 4, size=64, inputs="int8_token"),
    "w4afp8": scheme("packed_int", 4, size=32, inputs="fp8_token"),
    "signed_int4": scheme("signed_int4", 4, size=32, inputs="fp8_static"),
    "mxfp4": scheme("mxfp4", 4, size=32, inputs="mxfp4"),
    "nvfp4": scheme("nvfp4", 4, size=16, inputs="nvfp4"),
    "nvfp4_modelopt": scheme("nvfp4_modelopt", 4, size=16, inputs="nvfp4"),
}
# A value on a rounding boundary may go either way. test_quantize.py holds the rounding itself.
FLIPS = 2e-2


def inputs(layer, dtype=torch.float32, tokens=7):
    return torch.randn(tokens, layer.stored.spec.hidden, device=DEVICE).to(dtype)


def loaded(layer, dtype=torch.float32, *, tile=None, input_quant=None, **shard):
    return from_stored(layer.stored, DEVICE, dtype, Shard(**shard), input_quant, tile)


@pytest.mark.parametrize("name", WEIGHT_ONLY)
def test_tensor_parallel_ranks_add_up(name):
    layer = RandomLayer(WEIGHT_ONLY[name], experts=2, intermediate=72, bias=True)
    x = inputs(layer)
    assert_close(sum(loaded(layer, tp_rank=rank, tp_size=2)(x) for rank in range(2)), layer(x))


@pytest.mark.parametrize("name", WEIGHT_ONLY)
def test_16_bit_activations(name):
    index = list(WEIGHT_ONLY).index(name)
    dtype, tile = (torch.bfloat16, torch.float16)[index % 2], TILE_NAMES[index % len(TILE_NAMES)]
    layer = RandomLayer(WEIGHT_ONLY[name], experts=2, hidden=160, intermediate=96)
    x = inputs(layer, dtype)
    assert_close(loaded(layer, dtype, tile=tile)(x), layer(x))


@pytest.mark.parametrize("name", QUANTIZED_INPUTS)
def test_quantized_inputs(name):
    layer = RandomLayer(QUANTIZED_INPUTS[name], hidden=160, intermediate=96)
    x = inputs(layer)
    assert_close(loaded(layer)(x), layer(x), FLIPS)


@pytest.mark.parametrize("tile", TILE_NAMES)
def test_fp8_blocks_that_hold_whole_tiles(tile):
    form = scheme("fp8", 8, "block", 128, inputs="fp8_group", input_group=128)
    layer = RandomLayer(form, experts=2, hidden=256, intermediate=256)
    x = inputs(layer)
    assert_close(loaded(layer, tile=tile)(x), layer(x), FLIPS)


@pytest.mark.parametrize("name", ["gptq", "packed_int", "int"])
@pytest.mark.parametrize(("act_order", "ranks"), [("shuffled", 1), ("shuffled", 2), ("uneven", 1)])
def test_each_projection_has_its_own_group_index(name, act_order, ranks):
    layer = RandomLayer(WEIGHT_ONLY[name], shared=True, schemes={"experts.1.up": DENSE}, act_order=act_order)
    x = inputs(layer)
    assert_close(sum(loaded(layer, tp_rank=rank, tp_size=ranks)(x) for rank in range(ranks)), layer(x))


def test_a_group_index_that_names_a_single_group():
    layer = RandomLayer(scheme("gptq", 4, size=48, symmetric=False), intermediate=48, act_order="shuffled")
    for expert in layer.experts:
        for each in expert[:2]:
            parts = each.stored.parts
            parts["scales"][0], parts["qzeros"][0] = parts["scales"][1], parts["qzeros"][1]
    x = inputs(layer)
    two_equal_groups = loaded(layer)(x)
    for expert in layer.experts:
        for each in expert[:2]:
            each.stored.parts["g_idx"].fill_(1)
    assert_close(loaded(layer)(x), two_equal_groups)


def test_a_split_in_the_middle_of_a_byte():
    layer = RandomLayer(WEIGHT_ONLY["packed_int"], experts=2, intermediate=70)
    x = inputs(layer)
    assert_close(sum(loaded(layer, tp_rank=rank, tp_size=2)(x) for rank in range(2)), layer(x))


def test_expert_and_tensor_parallel_together_with_an_empty_rank():
    layer = RandomLayer(experts=2, shared=True, bias=True)
    x = inputs(layer)
    ranks = [loaded(layer, tp_rank=t, tp_size=2, ep_rank=e, ep_size=3) for t in range(2) for e in range(3)]
    assert_close(sum(rank(x) for rank in ranks), layer(x))


@pytest.mark.parametrize("dense", ["down", "experts.1.up", "experts.0.down", "shared.gate"])
def test_single_projections_left_unquantized(dense):
    layer = RandomLayer(FP8_STATIC, shared=True, schemes={dense: DENSE})
    x = inputs(layer)
    assert_close(loaded(layer)(x), layer(x), FLIPS)


def test_input_quant_asks_for_mxfp8_inputs():
    plain = RandomLayer(WEIGHT_ONLY["mxfp4"])
    torch.manual_seed(0)
    quantizing = RandomLayer(scheme("mxfp4", 4, size=32, inputs="mxfp8"))
    x = inputs(plain)
    assert torch.equal(loaded(plain, input_quant="mxfp8")(x), loaded(quantizing)(x))


def test_every_storage_has_a_reader_a_dispatch_entry_and_a_test_here():
    assert (
        set(get_args(Storage))
        == set(READERS)
        == set(INPUTS)
        == {each.storage for each in (*WEIGHT_ONLY.values(), *QUANTIZED_INPUTS.values())}
    )


def test_the_loader_refuses_an_unknown_activation():
    layer = RandomLayer()
    spec = structs.replace(layer.stored.spec, activation=Activation(kind="mish"))
    layer.stored = replace(layer.stored, spec=spec)
    with pytest.raises(InvalidInput, match="unknown activation"):
        loaded(layer)


def test_weights_stay_packed():
    layer = RandomLayer(scheme("gptq", 4, size=128), hidden=256, intermediate=256)
    held = sum(buffer.nbytes for buffer in loaded(layer, torch.bfloat16).buffers())
    assert held < 0.55 * 3 * 3 * 256 * 256


@pytest.mark.parametrize(
    ("form", "options", "reason"),
    [
        (DENSE, {"tp_size": 3}, "width of 80, which 3 ranks"),
        (FP8_BLOCK, {"tp_size": 2}, "groups of 64"),
        (DENSE, {"input_quant": "mxfp8"}, "for MXFP4 experts"),
        (DENSE, {"dtype": torch.float64}, "no kernels for torch.float64"),
        (scheme("gptq", 4, size=32, inputs="fp8_token"), {}, "gptq weights with fp8_token inputs"),
        (scheme("gptq", 2, size=32), {}, "2 bits"),
    ],
)
def test_refusals(form, options, reason):
    with pytest.raises(NotImplementedError, match=reason):
        loaded(RandomLayer(form), **options)


@pytest.mark.parametrize("group", [-1, 3])
def test_a_group_index_out_of_range_is_named(group):
    layer = RandomLayer(WEIGHT_ONLY["gptq"], act_order="shuffled")
    layer.stored.experts[1].down.parts["g_idx"][5] = group
    with pytest.raises(InvalidCheckpoint, match=rf"experts\.1\.down\.g_idx names group {group}"):
        loaded(layer)


@pytest.mark.parametrize(("gate", "up"), [(1.0, 1.0), (0.5, 0.5), (1.0, 0.5), (0.5, 1.0)])
def test_gate_and_up_input_scales_must_agree(gate, up):
    layer = RandomLayer(FP8_STATIC)
    layer.stored.experts[2].gate.parts["input_scale"].fill_(gate)
    layer.stored.experts[2].up.parts["input_scale"].fill_(up)
    if gate == up:
        assert loaded(layer)(inputs(layer)).isfinite().all()
    else:
        with pytest.raises(InvalidCheckpoint, match=rf"up\.input_scale is {up}.* expert 2 has {gate}"):
            loaded(layer)


def test_latent_projections_and_a_normed_router():
    layer = RandomLayer(hidden=32)
    into, out_of = linear("in", DENSE, 32, 48, bias=True), linear("out", DENSE, 48, 32, bias=True)
    router, input_scale = torch.randn(3, 48), torch.randn(48)
    router_bias, expert_scale = torch.randn(3), torch.rand(3) + 0.5
    layer.stored = replace(
        layer.stored,
        spec=structs.replace(layer.stored.spec, hidden=48, latent=32, router_norm_eps=0.5),
        router=router,
        router_bias=router_bias,
        router_input_scale=input_scale,
        expert_scale=expert_scale,
        latent_in=into.stored,
        latent_out=out_of.stored,
    )
    x = inputs(layer)
    exact = x.double().cpu()
    normed = exact / (exact.square().mean(1, keepdim=True) + 0.5).sqrt() * input_scale / 48**0.5
    weights, ids = twin.route(normed @ router.double().T + router_bias, layer.stored.spec.routing)
    expected = out_of(twin.mix(into(exact), weights * expert_scale[ids], ids, layer.expert))
    assert_close(sum(loaded(layer, ep_rank=rank, ep_size=4)(x) for rank in range(4)), expected)
