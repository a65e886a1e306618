"""The built-in loader on the families that a plain hunt seldom draws, and on power-of-two input scales."""

from functools import partial

import pytest
import torch
from support import Judge

from moehunt.cases.checkpoints.families import CORE_FAMILIES, FAMILIES
from moehunt.cases.errors import InvalidInput
from moehunt.cases.search.space import Space
from moehunt.cases.tensors.generate import generate
from moehunt.harness.adapters.builtin.layer import ENTRIES
from moehunt.kernels import moe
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


@pytest.mark.parametrize(
    "options",
    [{"dtype": "bf16", "claim": "compile"}, {"routing": "logits", "ep_size": 2, "tokens": 1}],
    ids=["compiled", "sharded"],
)
def test_the_loader_routes_by_token_id(judge, options):
    case = case_of(judge, "deepseek_v4", hash_routing=True, **options)
    verdict = judge(case, explain=False, rounding=None, options_to_prove=frozenset(["hash_routing"]))
    assert (verdict.outcome, verdict.proven_options) == ("passed", {"hash_routing"}), verdict


def test_a_loader_that_takes_the_top_k_of_a_hash_layer_is_told_so(judge):
    def top_k(logits, k):
        scores, ids = logits.softmax(1).topk(k)
        return scores / scores.sum(1, keepdim=True), ids

    def load(checkpoint, layer, device, dtype):
        loaded = moe.load(checkpoint, layer, device, dtype)
        with pytest.raises(InvalidInput, match="pass input_ids"):
            loaded(torch.zeros(1, 16, device=device))
        return partial(loaded, routing_function=top_k)

    assert not Judge(load).space.reaches("hash_routing", True)
    assert not Judge(load).space.reaches("format", "w4afp8")
    case = case_of(judge, "deepseek_v4", hash_routing=True)
    assert Judge(load)(case).failure.code == "ignored:hash_routing"
