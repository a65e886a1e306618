"""The router op: any valid choice passes, and a wrong one is told in expert ids and weights."""

from itertools import combinations

import pytest
import torch
from support import DEVICE, Judge, function

from moehunt.cases.case import Case
from moehunt.cases.errors import InvalidInput
from moehunt.harness.ops.router import RouterOp
from moehunt.harness.targets.signature import read_signature
from moehunt.harness.testing import assert_correct, inputs, reference

ROUTER = Case(op="router", tokens=32, experts=8, top_k=3, hidden=1, intermediate=1)
GROUPED = ROUTER.replace(num_expert_group=4, topk_group=2, scoring_func="sigmoid")
RESULT = "return weights * routed_scaling_factor, ids.int()"


def router(*edits, name="route"):
    return function(name, *edits, file="routers.py")


@pytest.mark.parametrize("name", ["route", "eager"])
def test_a_correct_router_raises_no_alarm(name):
    judge = Judge(router(name=name))
    cases = list(judge.cases(200))
    verdicts = [judge(case) for case in cases]
    assert {case.op for case in cases} == {"router"}
    assert [(case, each.failure) for case, each in zip(cases, verdicts, strict=True) if each.failure] == []
    assert sum(each.outcome == "passed" for each in verdicts) > 160


@pytest.mark.parametrize(
    ("edit", "case", "code", "words"),
    [
        (
            ("if renormalize:", "if False:"),
            ROUTER.replace(renormalize=True),
            "ignored:renormalize",
            "weight for expert",
        ),
        (
            ("scores + bias", "scores"),
            ROUTER.replace(e_score_correction_bias="small"),
            "ignored:e_score_correction_bias",
            "takes experts",
        ),
        (
            ("scores.gather", "ranks.gather"),
            ROUTER.replace(e_score_correction_bias="small"),
            "bias_in_weights",
            "the experts are right",
        ),
        (
            ("-torch.inf", "0"),
            GROUPED.replace(e_score_correction_bias="negative"),
            # The masked experts tie, and the mistake is named only if the tie is broken as in the reference.
            "budget" if DEVICE == "cpu" else "groups_masked_with_zero",
            "takes experts",
        ),
        (
            (" if bias is None else members.topk(2).values.sum(2)", ""),
            GROUPED.replace(e_score_correction_bias="small"),
            "group_score:max",
            "takes experts",
        ),
        (
            ("+ bias", "+ bias.bfloat16()"),
            ROUTER.replace(tokens=512, e_score_correction_bias="large"),
            "selection_cast:selection_bias:bf16",
            "takes experts",
        ),
        (
            ("weights * routed_scaling_factor, ids.int()", "weights.bfloat16().float(), ids"),
            ROUTER.replace(renormalize=True),
            "cast:routing_weights:bf16",
            "weight for expert",
        ),
        (
            ("* routed_scaling_factor, ids.int()", "* routed_scaling_factor**2, ids"),
            ROUTER.replace(routed_scaling_factor=2.5),
            "repeated:routed_scaling_factor",
            "weight for expert",
        ),
        (
            ("router_logits.float()", "router_logits.half().float()"),
            ROUTER,
            "cast:logits:fp16",
            "weight for expert",
        ),
        (
            ("scores + bias", "scores.bfloat16() + bias.bfloat16()"),
            ROUTER.replace(logits_dtype="bf16", scoring_func="sigmoid", e_score_correction_bias="large"),
            "selection_cast:ranks",
            "takes experts",
        ),
        (
            ('logits.sigmoid() if scoring_func == "sigmoid" else', "(logits / 2).tanh() / 2 + 0.5 if 1 else"),
            ROUTER.replace(scoring_func="sigmoid", logit_values="negative"),
            "sigmoid_by_tanh",
            "takes experts",
        ),
        (
            ("ids = ranks.topk(top_k).indices", "ids = ranks.topk(top_k)[1] * (ranks.topk(top_k)[0] > -1)"),
            ROUTER.replace(e_score_correction_bias="negative"),
            "search_from_minus_one",
            "takes experts [0, 0, 0]",
        ),
        (
            ("weights * routed_scaling_factor, ids.int()", "weights, ids"),
            ROUTER.replace(
                logits_dtype="fp16",
                scoring_func="sigmoid",
                logit_values="negative",
                routed_scaling_factor=0.3,
            ),
            "ignored:routed_scaling_factor",
            "the experts are right",
        ),
        # A cast that only reorders the chosen experts explains no error in their weights.
        (
            ("factor, ids.int()", "factor * (1 + 1.5e-6), ids"),
            ROUTER.replace(top_k=8, scoring_func="sigmoid", logit_values="near_tied"),
            "budget",
            "the experts are right",
        ),
        (("ids.int()", "ids.flip(1)"), ROUTER, "budget", "weight for expert"),
        (("ids.int()", "ids + 1"), ROUTER, "budget", "of 8, not"),
        (("ids.int()", "ids[:, :1].repeat(1, top_k)"), ROUTER, "budget", "takes experts"),
        (("factor, ids.int()", "factor * 1.0001, ids"), ROUTER, "budget", "weight for expert"),
        (
            (" + 1e-20)\n    return weights", ")\n    return weights"),
            ROUTER.replace(scoring_func="sigmoid", renormalize=True, logit_values="very_negative"),
            "finite",
            "nan",
        ),
        ((RESULT, "return ids, weights"), ROUTER, "output:dtype", "topk_weights has dtype torch.int64"),
        ((RESULT, "return weights"), ROUTER, "output:type", "not the tensors (topk_weights, topk_ids)"),
        (
            (RESULT, "return weights, router_logits.mul_(2).topk(top_k).indices"),
            ROUTER,
            "inputs:router_logits",
            "changed",
        ),
        (
            ("factor, ids.int()", "factor + 0 * logits.max(), ids"),
            ROUTER.replace(claim="independent_tokens"),
            "claim:independent_tokens",
            "NaN",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) and " " not in value else "",
)
def test_a_broken_router_is_named(edit, case, code, words):
    assert Judge(router())(case).failure is None
    failure = Judge(router(edit))(case).failure
    assert (failure.code, words in failure.summary + failure.evidence) == (code, True), failure


@pytest.mark.parametrize("case", [ROUTER, GROUPED, GROUPED.replace(e_score_correction_bias="small", top_k=2)])
@pytest.mark.parametrize("values", ["tied", "near_tied", "normal"])
def test_exactly_the_listed_routings_are_admitted(case, values):
    """The check in closed form, against the enumeration that the layer's judge uses."""
    ties = RouterOp.generate(case.replace(logit_values=values, logits_dtype="bf16"), "cpu").ties
    choices = list(combinations(range(case.experts), case.top_k))
    admitted = torch.stack([ties.admits(torch.tensor([each] * case.tokens)) for each in choices], 1)
    for token in range(case.tokens):
        listed = ties.of(token)
        assert listed.complete
        assert {each for each, ok in zip(choices, admitted[token], strict=True) if ok} == set(listed.ids)


def test_a_softplus_without_log1p_is_named():
    naive = router(
        ("torch.nn.functional.softplus(router_logits)", "(1 + router_logits.exp()).log()"), name="eager"
    )
    case = ROUTER.replace(scoring_func="sqrtsoftplus", top_k=8)
    assert Judge(naive)(case).failure.code == "softplus_by_log"
    # Where every score is lost, any output fits. That bears out a known finding, but names no new one.
    lost = case.replace(logit_values="negative", renormalize=True)
    codes = [Judge(naive)(lost, suspect=each).failure.code for each in ("", "softplus_by_log")]
    assert codes == ["budget", "softplus_by_log"]


def test_among_many_ties_a_worse_expert_still_fails():
    many = ROUTER.replace(experts=256, top_k=32, logit_values="tied")
    assert Judge(router())(many).outcome == "passed"
    worst = (
        "ids = ranks.topk(top_k).indices",
        "ids = ranks.topk(top_k).indices\n    ids[-1, -1] = ranks[-1].argmin()",
    )
    assert "wrong experts: token 31 of 32" in Judge(router(worst))(many).failure.evidence


def test_sparsemixers_weights_follow_either_order_of_a_tie():
    op = RouterOp.generate(ROUTER.replace(top_k=2, scoring_func="sparsemixer", logit_values="tied"), "cpu")
    exact = op.reference()
    logits = op.call_arguments()["router_logits"].gather(1, exact["topk_ids"])
    tied = logits[:, :1] == logits[:, 1:]
    assert 0 < tied.sum() < len(tied)
    swapped = exact["topk_ids"].flip(1)
    assert op.compare([exact | {"topk_ids": swapped.where(tied, exact["topk_ids"])}]).failure is None
    assert op.compare([exact | {"topk_ids": swapped}]).failure is not None


def test_the_python_api_takes_a_router():
    case, route = ROUTER.replace(renormalize=True), router()
    assert_correct(route, case)
    (weights, ids), (exact_weights, exact_ids) = route(**inputs(case, route)), reference(case)
    assert torch.equal(ids.long(), exact_ids)
    torch.testing.assert_close(weights.double(), exact_weights, rtol=1e-6, atol=0)


def test_the_op_follows_from_the_names_unless_supports_says_otherwise():
    def gate(router_logits, top_k, hidden_states=None): ...

    with pytest.raises(InvalidInput, match="as a layer, it must name w1 and w2"):
        read_signature(gate, gpu=False)
    gate.supports = {"op": "router"}
    assert read_signature(gate, gpu=False).parameters == ("router_logits", "top_k")
    for supports, words in [
        ({"op": "ruoter"}, "did you mean 'router'"),
        ({"op": "router", "hidden": 64}, "a router does not have"),
    ]:
        gate.supports = supports
        with pytest.raises(InvalidInput, match=words):
            read_signature(gate, gpu=False)
    with pytest.raises(InvalidInput, match="unknown router parameter 'activation'"):
        read_signature(lambda router_logits, top_k, activation: None, gpu=False)


def test_a_layers_own_knob_may_still_be_called_op():
    minimal, seen = function("minimal"), set()

    def layer(hidden_states, w1, w2, topk_weights, topk_ids, op):
        seen.add(op)
        return minimal(hidden_states, w1, w2, topk_weights, topk_ids)

    layer.supports = {"knobs": {"op": ["fused", "router"]}}
    judge = Judge(layer)
    assert ({judge(case).failure for case in judge.cases(8)}, seen) == ({None}, {"fused", "router"})
