"""The adapters of single stages, on the first cases of a hunt."""

import pytest
from support import Judge

from moehunt.harness.targets.resolve import import_target

OPS = {
    "triton-stages": ["router", "align", "permute", "grouped_gemm", "activation", "quantize", "combine"],
    "torch-stages": ["grouped_gemm"],
    "megatron": ["router", "router", "router", "permute", "combine"],
}


@pytest.mark.parametrize("target", OPS)
def test_each_function_passes(target):
    judges = list(map(Judge, import_target(target)))
    assert [judge.space.op for judge in judges] == OPS[target]
    for judge in judges:
        verdicts = [judge(case) for case in judge.cases(8)]
        assert [each.failure for each in verdicts if each.failure] == []
        assert sum(each.outcome == "passed" for each in verdicts) >= 4
