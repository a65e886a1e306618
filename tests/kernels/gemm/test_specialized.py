"""The warp-specialized GEMM, which only Hopper runs."""

import pytest
import torch
import triton
from msgspec.structs import replace

from moehunt.cases.benchmarks import parse_cell
from moehunt.cases.tensors.generate import generate
from moehunt.harness.execute.timing.verify import judge_output
from moehunt.harness.judge.poison import NAN, poisoned_allocations
from moehunt.harness.ops.layer.op import LayerOp
from moehunt.harness.tune.handlers import load_layer
from moehunt.kernels.tiles import Specialized, TilePair, default_tiles
from moehunt.kernels.tuning.tile_table import override_tiles


@pytest.fixture
def launched():
    names = []

    def note(launch):
        names.append(launch.get()["name"])

    triton.knobs.runtime.launch_enter_hook.add(note)
    yield names
    triton.knobs.runtime.launch_enter_hook.remove(note)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("format", "up", "down"),
    [
        ("bf16", Specialized(128, dynamic=False), Specialized(160)),
        ("fp16", Specialized(80), Specialized(128, stages=2)),
        ("bf16", Specialized(48, stages=8), None),
        ("fp8-channel", Specialized(160), Specialized(128, dynamic=False)),
        ("fp8-channel", Specialized(128), Specialized(80)),
        ("fp8-block", Specialized(128), Specialized(64)),
        ("int4", Specialized(160), Specialized(16, dynamic=False)),
        ("int4-zp", Specialized(32), Specialized(48)),
        ("int4-fp16", None, Specialized(48)),
        ("awq", Specialized(48), Specialized(32)),
        ("mxfp4", Specialized(32), Specialized(48)),
    ],
)
def test_it_passes_the_judge_with_empty_partial_and_many_tiles(format, up, down, launched):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("the kernel is for Hopper")

    def tiles(key, tokens):
        pair = default_tiles(key.loop, tokens, 0, "wide")
        return TilePair(replace(pair.up, specialized=up), replace(pair.down, specialized=down))

    stored, layer = load_layer(parse_cell(f"24x2x512x256:{format}:1:even").layer, "cuda")
    for tokens in (2, 333, 9000):  # the last has several tiles for each program
        case = parse_cell(f"24x2x512x256:{format}:{tokens}:skewed").case
        problem = generate(case, "cuda", layer=stored).on_target_device()
        launched.clear()
        with override_tiles(tiles), poisoned_allocations(NAN) as allocated:
            first, *others = (
                layer(problem.hidden_states, router_logits=problem.router_logits) for _ in range(5)
            )
        assert launched.count("specialized_gemm") == 5 * (bool(up) + bool(down))
        assert judge_output(LayerOp(case, problem), first) <= 1
        assert all(torch.equal(first, each) for each in others)
        assert all(each.intact for each in allocated)
