"""Stages are timed side by side, at their sizes in a layer."""

import pytest
from support import moehunt

from moehunt.cases.benchmarks import cells, of_ops, parse_cell
from moehunt.cases.errors import InvalidInput
from moehunt.cases.stage_benchmarks import STAGES
from moehunt.harness.execute.timing.jobs import choose_function
from moehunt.harness.targets.resolve import import_target
from moehunt.harness.targets.target import make_target

ROUTERS = """
def right(router_logits, top_k, renormalize):
    weights, ids = router_logits.softmax(1).topk(top_k)
    return weights / weights.sum(1, keepdim=True) if renormalize else weights, ids

def wrong(router_logits, top_k, renormalize):
    return right(-router_logits, top_k, renormalize)
"""


def test_each_stage_has_its_sizes_in_the_layer():
    configs = of_ops(cells(["qwen3-30b"], ["fp8-block"], [16], ["grouped"]), STAGES)
    assert [parse_cell(str(each.name)) for each in configs] == configs
    cases = {each.name.op: each.case for each in configs}
    sizes = {name: (c.tokens, c.experts, c.top_k, c.hidden, c.intermediate) for name, c in cases.items()}
    assert sizes == {
        "router": (16, 128, 8, 1, 1),
        "align": (16, 128, 8, 1, 1),
        "permute": (16, 128, 8, 2048, 1),
        "quantize": (16, 1, 1, 2048, 1),
        "gemm1": (128, 128, 1, 2048, 1536),
        "activation": (128, 1, 1, 1, 768),
        "gemm2": (128, 128, 1, 768, 2048),
        "combine": (16, 128, 8, 2048, 1),
    }
    assert (cases["router"].topk_group, cases["gemm2"].block_shape) == (4, [128, 128])
    assert cases["activation"].knobs == {"quant_group_size": 128}
    signatures = [make_target(each, gpu=False).signature for each in import_target("triton-stages")]
    assert [choose_function(signatures, each)[1] for each in configs] == list(cases.values())


def test_a_stage_that_formats_share_is_timed_once():
    configs = of_ops(cells(["mixtral"], ["bf16", "int4"], [1]), ["grouped_gemm", "router", "layer"])
    assert [each.name.op for each in configs] == [
        "layer",
        "layer",
        "router",
        "gemm1",
        "gemm1",
        "gemm2",
        "gemm2",
    ]


@pytest.mark.parametrize(
    ("cell", "words"),
    [
        ("mixtral:mxfp4:1:even:gemm1", "takes no mxfp4 weights"),
        ("mixtral:int4-act-order:1:even:gemm2", "takes no act-order"),
        ("mixtral:bf16:1:even:grouped_gemm", "with gemm1 or gemm2"),
    ],
)
def test_a_stage_that_cannot_be_timed_says_why(cell, words):
    with pytest.raises(InvalidInput, match=words):
        parse_cell(cell)


def test_the_command_times_the_first_targets_stages(tmp_path):
    (tmp_path / "r.py").write_text(ROUTERS)
    flags = "--shape", "4x2x32x32", "--tokens", 8, "--device", "cpu"
    ran = moehunt(tmp_path, "bench", "r.py:right", "r.py:wrong", "torch", *flags)
    outcomes = [(each.op, each.outcome, each.reason.partition(" (")[0]) for each in ran.run.timings]
    assert outcomes == [
        ("router", "timed", ""),
        ("router", "failed", "the chosen experts are not the top k"),
        ("router", "refused", "it computes only layer"),
    ]
    assert ran.code == 1
    assert "r.py:wrong FAILED 4x2x32x32:bf16:8:even:router" in ran.out
    assert moehunt(tmp_path, "bench", "--op", "routr").is_one_line_error("routr", "router")
