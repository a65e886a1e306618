"""The built-in loader on the families that a plain hunt seldom draws, and on power-of-two input scales."""

import pytest
from support import Judge

from moehunt.cases.checkpoints.families import CORE_FAMILIES, FAMILIES
from moehunt.cases.search.space import Space
from moehunt.cases.tensors.generate import generate
from moehunt.harness.adapters.builtin.layer import ENTRIES
from moehunt.reference.expectation import Expectation

SIZES = {"tokens": 3, "experts": 4, "top_k": 2, "hidden": 16, "intermediate": 16}
OPTIONS = {"num_expert_group": 2, "topk_group": 1, "routed_scaling_factor": 2.5, "hidden_values": "large"}


@pytest.fixture(scope="module")
def judge():
    return Judge(ENTRIES[1])


def case_of(judge, family, **options):
    space = Space(judge.space.limits | {"family": (family,)})
    return space.nearest_valid(SIZES | OPTIONS | {"routing": "router"} | options, options)


@pytest.mark.parametrize("family", [name for name in FAMILIES if name not in CORE_FAMILIES])
def test_the_loader_runs_every_family(judge, family):
    verdict = judge(case_of(judge, family), explain=False, rounding=None)
    assert verdict.outcome == "passed", verdict


@pytest.mark.parametrize(
    "options",
    [{"routing": "given", "empty_slots": True}, {"ep_size": 2, "tp_size": 2, "dtype": "bf16"}],
    ids=["given ids", "sharded"],
)
def test_zero_experts_are_added_once(judge, options):
    case = case_of(judge, "longcat_flash", tokens=12, **options)
    problem = generate(case)
    assert (Expectation(problem).ids >= case.experts).any()
    verdict = judge(case, explain=False, rounding=None)
    assert verdict.outcome == "passed", verdict


@pytest.mark.parametrize(
    "options",
    [
        {"format": "fp8_deepseek", "group_size": 64, "hidden": 128, "intermediate": 128, "dtype": "bf16"},
        {"format": "fp8_deepseek", "group_size": 16, "hidden": 40},
        {"format": "mxfp4_deepseek"},
    ],
    ids=["fp8 dots", "dequantized", "mxfp4"],
)
def test_the_loader_obeys_ue8m0(judge, options):
    verdict = judge(case_of(judge, "deepseek_v3", scale_fmt="ue8m0", **options), explain=False, rounding=None)
    assert verdict.outcome == "passed", verdict
