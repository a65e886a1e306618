"""The GEMVs of a single token, under the judge."""

import pytest
import torch
from msgspec.structs import replace
from support import DEVICE

from moehunt.cases.benchmarks import parse_cell
from moehunt.cases.spec import Activation, Routing
from moehunt.cases.tensors.generate import generate
from moehunt.harness.execute.timing.verify import judge_output
from moehunt.harness.judge.poison import NAN, poisoned_allocations
from moehunt.harness.ops.layer.op import LayerOp
from moehunt.harness.tune.handlers import load_layer
from moehunt.kernels.gemv import launcher
from moehunt.kernels.moe import fused_moe
from moehunt.kernels.tiles import Gemv, TilePair, default_tiles
from moehunt.kernels.tuning.tile_table import override_tiles

from .. import twin
from ..test_fused_moe import layer, normal


@pytest.fixture
def stages(monkeypatch):
    """Those that ran as a GEMV."""
    ran, arguments = [], launcher._arguments

    def recording(rows, stack, metadata, stage, tiling):
        ran.append(stage)
        return arguments(rows, stack, metadata, stage, tiling)

    monkeypatch.setattr(launcher, "_arguments", recording)
    return ran


@pytest.mark.parametrize(
    ("sizes", "format", "up", "down"),
    [
        ("4x3x272x80", "bf16", Gemv(32, 1, 2), Gemv(16, 1)),
        ("16x16x32x48", "fp16", Gemv(32, 4), Gemv(2, 1, 2)),
        ("3x2x80x16", "fp8-channel", Gemv(8, 1), Gemv(16, 4)),
        # Each K ends within four threads that share an mma's row, and within a block of scales.
        ("3x2x592x144", "fp8-block", Gemv(32, 1), Gemv(32, 1)),
        ("3x2x144x144", "fp8-block", Gemv(32, 1), None),
    ],
)
def test_it_passes_the_judge_with_partial_steps_and_idle_threads(sizes, format, up, down, stages):
    def tiles(key, tokens):
        pair = default_tiles(key.loop, tokens, 1)
        return TilePair(replace(pair.up, gemv=up), replace(pair.down, gemv=down))

    case = parse_cell(f"{sizes}:{format}:1:even").case
    stored, module = load_layer(case, DEVICE)
    problem = generate(case, DEVICE, layer=stored).on_target_device()
    with override_tiles(tiles), poisoned_allocations(NAN) as allocated:
        first, second = (module(problem.hidden_states, router_logits=problem.router_logits) for _ in range(2))
    assert stages == 2 * (["up", "down"] if down else ["up"])
    assert judge_output(LayerOp(case, problem), first) <= 1
    assert torch.equal(first, second)
    assert all(each.intact for each in allocated)


@pytest.mark.parametrize("on_input", [False, True])
def test_another_activation_a_gated_shared_expert_and_a_wider_output(on_input, stages):
    x, w1, w2, logits = layer(tokens=1, dtype=torch.float16)
    _, (shared_w1,), (shared_w2,), _ = layer(experts=1, width=16, dtype=torch.float16)
    gate, gelu = normal(48, scale=0.2), Activation(kind="gelu")
    shared = {"shared_w1": shared_w1, "shared_w2": shared_w2, "shared_gate": gate}
    options = {"activation": "gelu", "apply_router_weight_on_input": on_input, "out_dtype": torch.float32}
    out = fused_moe(x, w1, w2, router_logits=logits, top_k=2, **shared, **options)
    assert (stages, out.dtype) == (["down"] if on_input else ["up", "down"], torch.float32)
    weights, ids = twin.route(logits, Routing(top_k=2))
    routed = twin.mix(x, weights, ids, lambda e, rows: twin.mlp(rows, w1[e], w2[e], gelu), on_input)
    expected = routed + (x.float() @ gate).sigmoid() * twin.mlp(x, shared_w1, shared_w2, gelu)
    twin.assert_close(out, expected, twin.TOLERANCE[torch.float16])


def test_a_slot_may_be_empty_or_repeat_an_expert(stages):
    x, w1, w2, _ = layer(tokens=1, dtype=torch.bfloat16)
    ids, weights = torch.tensor([[2, -1, 0, 2, -1]], device=DEVICE), normal(1, 5)
    with poisoned_allocations(NAN):
        out = fused_moe(x, w1, w2, topk_weights=weights, topk_ids=ids)
    assert stages == ["up", "down"]
    twin.assert_close(out, twin.mix(x, weights, ids, lambda e, rows: twin.mlp(rows, w1[e], w2[e])))


@pytest.mark.parametrize(
    ("sizes", "dtype", "bias", "expected"),
    [
        ({"tokens": 2}, torch.bfloat16, False, []),
        ({"tokens": 1}, torch.float32, False, []),
        ({"tokens": 1, "hidden": 40}, torch.bfloat16, False, []),
        ({"tokens": 1}, torch.bfloat16, True, ["up"]),
    ],
)
def test_other_layers_take_the_gemm(sizes, dtype, bias, expected, stages):
    x, w1, w2, logits = layer(**sizes, dtype=dtype)
    fused_moe(
        x, w1, w2, router_logits=logits, top_k=2, w2_bias=normal(*w2.shape[:2], dtype=dtype) if bias else None
    )
    assert stages == expected
