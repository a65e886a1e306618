"""The adapters of single stages, on the first cases of a hunt."""

import pytest
from support import Judge

from moehunt.harness.hunt.baseline import SHIPPED
from moehunt.harness.targets.resolve import import_target
from moehunt.reports.records.known import load_known

OPS = {
    "triton-stages": [
        "router",
        "align",
        "permute",
        "grouped_gemm",
        "activation",
        "quantize",
        *["combine"] * 2,
    ],
    "torch-stages": ["grouped_gemm"],
    "megatron": ["router", "router", "router", "permute", "combine"],
}


@pytest.mark.parametrize("target", OPS)
def test_each_function_passes(target):
    judges = list(map(Judge, import_target(target)))
    assert [judge.space.op for judge in judges] == OPS[target]
    for judge in judges:
        cases = list(judge.cases(8))
        verdicts = list(map(judge, cases))
        failed = [(case, each.failure) for case, each in zip(cases, verdicts, strict=True) if each.failure]
        assert [each for each in failed if target != "megatron" or not is_megatrons(*each)] == []
        assert sum(each.outcome == "passed" for each in verdicts) >= 4


def is_megatrons(case, failure):
    is_nan = (case.scoring_func, case.logits_dtype, failure.check) == ("sigmoid", "fp16", "finite")
    return is_nan or (case.tokens, case.topk_group, failure.check) == (0, 4, "exception")


def test_megatrons_known_findings_still_fail():
    judges = {each.__name__: Judge(each) for each in import_target("megatron")}
    for known in load_known(SHIPPED["megatron.known.json"]):
        assert judges[known.extent.functions[0]](known.case).failure.code == known.failure.code
