"""Judging gradients: correct backward passes pass, and wrong ones are caught and named."""

from itertools import islice

import pytest
import torch
from support import SMALL, TARGETS, Judge, function, moehunt, write_target

from moehunt.cases.errors import InvalidInput
from moehunt.cases.search.constraints import validate
from moehunt.cases.search.production import estimated_seconds
from moehunt.cases.versioned import store
from moehunt.harness import testing
from moehunt.harness.faults import torch_layer
from moehunt.harness.faults.planting import catalog
from moehunt.harness.hunt.session import SAVED_CASES
from moehunt.harness.ops.registry import generate_op
from moehunt.harness.targets.signature import read_signature
from moehunt.harness.testing.collecting import collect
from moehunt.reports.records.findings import CASE_FORMAT, CaseFile, load_case

pytestmark = pytest.mark.usefixtures("no_production_sizes")
CASE = SMALL.replace(backward=True)
GIVEN = CASE.replace(routing="given")
FAULTS = {name: fault for name, fault in catalog().items() if fault.is_in_torch}
DETACHED = "the routing weights are detached"
MORE_GRADIENT = "share = share + (share - share.detach()) / 8\n"
# So few cases that shrinking has little to try.
PLAIN = {
    "tokens": 4,
    "experts": 2,
    "top_k": 2,
    "hidden": 4,
    "intermediate": 4,
    "dtype": "fp32",
    "row_padding": 0,
}
PLAIN |= dict.fromkeys(("hidden_values", "logit_values", "weight_values", "grad_values"), "normal")
PLAIN |= dict.fromkeys(("swiglu_limit", "grad_layout", "grad_frozen", "grad_schedule"))


def by_hand(*edits):
    return Judge(function("layer", *edits, file=torch_layer.__file__))


def judge(name, *edits, file="training.py"):
    return Judge(function(name, *edits, file=file))


def cheap_cases(judged, count):
    judged.space = judged.space.narrowed({"backward": (True,)})
    return islice((each for each in judged.cases(10 * count) if estimated_seconds(each, "cpu") < 0.03), count)


@pytest.mark.parametrize(
    ("file", "name"),
    [
        ("training.py", "in_fp32"),
        ("training.py", "eager"),
        (torch_layer.__file__, "layer"),
        ("ways.py", "build"),
        ("ways.py", "Experts"),
        ("ways.py", "explicit"),
        ("routers.py", "route"),
        *(("stages.py", name) for name in ("permute_scattered", "grouped_gemm_narrow", "activation_eager")),
        ("stages.py", "combine_in_place"),
    ],
    ids=lambda each: each.rpartition("/")[2],
)
def test_a_correct_backward_pass_raises_no_alarm(file, name):
    judged = judge(name, file=file)
    verdicts = [judged(case, rounding=None) for case in cheap_cases(judged, 8)]
    assert [each.failure for each in verdicts if each.failure] == []
    assert sum(each.outcome == "passed" for each in verdicts) >= 5


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_has_a_right_output_and_its_saved_failure(name):
    saved, faulty = (
        load_case(SAVED_CASES / f"{name}.json"),
        by_hand(*(each[1:] for each in FAULTS[name].edits)),
    )
    failure = faulty(saved.case).failure
    assert (failure.check, failure.gradient) == (saved.failure.check, saved.failure.gradient)
    assert failure.gradient or failure.stage == "backward"
    assert not by_hand()(saved.case).failure


@pytest.mark.parametrize(
    ("name", "fields", "code"),
    [
        ("routing-weights-detached", {}, "detached:routing"),
        ("frozen-w1-skips-the-input-gradient", {"grad_frozen": "w1"}, "missing:hidden_states"),
        ("expert-gradients-grow-with-the-ranks", {"expert_map": "last"}, "scaled:w1"),
        ("down-gradient-transposed", {"intermediate": 24}, "transposed:w2"),
        ("transposed-grad-output-read-as-contiguous", {"grad_layout": "transposed"}, "stride:grad_output"),
        ("weight-gradient-replaces-the-existing-one", {"grad_schedule": "accumulation"}, "overwritten"),
        ("renormalizing-sum-taken-for-a-constant", {"renormalize": True}, "left_out:softmax_sum"),
        (
            "renormalizing-sum-taken-for-a-constant",
            {"renormalize": True, "scoring_func": "sigmoid"},
            "left_out:renormalization",
        ),
        ("router-gradient-lacks-the-down-bias", {"w2_bias": True}, "left_out:w2_bias"),
        ("gradient-passes-through-the-clamp", {"swiglu_limit": 0.5}, "left_out:clamp"),
        (
            "other-ranks-slots-send-gradient-to-the-router",
            {"routing": "given", "expert_map": "last"},
            "not_zero:topk_weights",
        ),
        ("bias-gradient-summed-in-the-layers-dtype", {"w2_bias": True, "tokens": 256}, "narrow_sum:bf16"),
    ],
)
def test_a_fault_is_named_in_bf16(name, fields, code):
    faulty = by_hand(*(each[1:] for each in FAULTS[name].edits))
    assert faulty(CASE.replace(dtype="bf16", **fields)).failure.code == f"gradient:{code}"


def test_a_thousandth_too_much_in_any_fp32_gradient_is_caught_and_named():
    op = generate_op(CASE.replace(w1_bias=True, w2_bias=True, shared_experts=1, shared_gate=True), "cpu")
    right = {name: each.float() for name, each in op.reference().items()}
    assert op.compare([right]).failure is None
    assert len(op.training.trained) == 9
    for name in op.training.trained:
        wrong = [right | {f"{name}.grad": right[f"{name}.grad"] * 1.001}]
        assert op.explain(op.compare(wrong).failure, wrong).code == f"gradient:scaled:{name}"


def test_a_wrong_output_keeps_the_forwards_diagnosis():
    failure = judge("eager", ("gate, up = y.chunk", "up, gate = y.chunk"))(CASE).failure
    assert (failure.code, failure.gradient) == ("gate_up_swapped", "")


def test_the_gradients_follow_the_routing_of_the_output():
    """Either tied expert passes, but not one in the forward pass and the other in the backward."""
    case = CASE.replace(experts=8, logit_values="tied")
    last_wins = (
        "ids = scores.shape[1] - 1 - scores.flip(1).argsort(dim=1, descending=True, stable=True)[:, :top_k]"
    )
    choice = "ids = (scores if bias is None else scores + bias).topk(top_k).indices"
    verdict = by_hand((choice, last_wins))(case)
    assert (verdict.outcome, verdict.excused_ties) == ("passed", 0)
    saved = "ctx.save_for_backward(scores, ids, weights)"
    first_wins = saved.replace("ids", "scores.argsort(dim=1, descending=True, stable=True)[:, :top_k]")
    assert by_hand((choice, last_wins), (saved, first_wins))(case).failure.gradient == "router_logits"
    assert judge("explicit", file="ways.py")(case).excused_ties > 0  # it shows no output


def test_at_a_kink_either_side_passes_and_beside_it_only_one():
    case = CASE.replace(op="activation", dtype="bf16", swiglu_limit=0.5, tokens=64)
    op = generate_op(case, "cpu")
    right = {name: each.bfloat16() for name, each in op.reference().items()}
    gate_up = op.call_arguments()["gate_up"]
    for value, passes in ((0.5, True), (0.5 - 2**-9, False)):
        assert (gate_up == value).any()
        blocked = right | {"gate_up.grad": right["gate_up.grad"].masked_fill(gate_up == value, 0)}
        assert (op.compare([blocked]).failure is None) == passes


@pytest.mark.parametrize("kink", [{"swiglu_limit": 0.5}, {"activation": "relu2"}], ids=str)
def test_a_term_that_a_kink_lets_through_may_be_rounded_but_not_scaled(kink):
    """The exact gradient of such a token's routing weight is 0, and autograd's is a sum that cancels."""
    case = GIVEN.replace(tokens=16384, experts=1, top_k=1, hidden=16, intermediate=1, dtype="bf16", seed=8)
    case = case.replace(apply_router_weight_on_input=True, routed_scaling_factor=16.0, **kink)
    assert judge("eager")(case, rounding=None).outcome == "passed"
    scaled = ("weights[tokens, choices, None]\n", "weights[tokens, choices, None]\n        " + MORE_GRADIENT)
    assert judge("eager", scaled)(case, rounding=None, explain=False).failure.gradient == "topk_weights"


def test_each_situation_reaches_the_target():
    events = []

    class Watching(torch.autograd.Function):
        @staticmethod
        def forward(ctx, y):
            events.append("forward")
            ctx.save_for_backward(y)
            return y.clone()

        @staticmethod
        def backward(ctx, g):
            events.append(ctx.saved_tensors and g.stride())
            return g

    def target(hidden_states, w1, w2, topk_weights, topk_ids):
        assert (w1.requires_grad, w2.requires_grad) == (False, True)
        return Watching.apply(experts(hidden_states, w1, w2, topk_weights, topk_ids, None))

    experts, judged = function("experts", file="ways.py"), Judge(target)
    for fields, expected in (
        ({"grad_layout": "expanded"}, ["forward", (0, 0)]),
        ({"grad_layout": "transposed"}, ["forward", (1, 16)]),
        ({"grad_schedule": "two_forwards"}, ["forward", "forward", (32, 1), (32, 1)]),
        ({"grad_schedule": "accumulation"}, ["forward", (32, 1), "forward", (32, 1)]),
        ({"grad_schedule": "checkpoint"}, ["forward", "forward", (32, 1)]),
        ({"grad_schedule": "reentrant_checkpoint"}, ["forward", "forward", (32, 1)]),
    ):
        events.clear()
        assert judged(GIVEN.replace(grad_frozen="w1", **fields)).outcome == "passed"
        assert events == expected * 3  # under two poisons, and on new values


def test_an_error_under_a_checkpoint_does_not_reach_the_next_case():
    refusing = by_hand(
        (
            "    if shared_w1 is None:",
            "    if top_k == 1:\n        raise NotImplementedError\n    if shared_w1 is None:",
        )
    )
    assert refusing(CASE.replace(top_k=1, grad_schedule="checkpoint")).outcome == "refused"
    assert torch._C._autograd._top_saved_tensors_default_hooks(False) is None
    assert refusing(CASE).outcome == "passed"


@pytest.mark.parametrize(
    ("before", "message", "stage"),
    [
        ("    if shared_w1 is None:", "no", "forward"),
        ("        tokens, places =", "no", "backward"),
        ("    if shared_w1 is None:", "CUDA error: device-side assert triggered", "forward or backward"),
    ],
)
def test_an_error_names_its_pass_only_if_that_is_known(before, message, stage):
    indent = before.removesuffix(before.lstrip())
    raising = by_hand((before, f"{indent}raise RuntimeError({message!r})\n{before}"))
    assert raising(CASE).failure.stage == stage


def test_a_rank_without_rows_passes_under_a_reentrant_checkpoint():
    case = CASE.replace(
        logit_values="last_win", expert_map="first", tokens=1, grad_schedule="reentrant_checkpoint"
    )
    assert not testing.reference(case)["output"].any()
    assert judge("eager")(case).outcome == "passed"


def test_a_backward_pass_may_not_change_grad_output():
    edit = "        tokens, places =", "        grad_output.mul_(2)\n        tokens, places ="
    assert by_hand(edit)(CASE).failure.summary == "it changed grad_output"


def test_an_explicit_backward_must_return_every_gradient_in_a_dict():
    ending = "grad_output), strict=True))"
    assert judge("explicit", (ending, ending + " | {'w2': None}"), file="ways.py")(CASE).failure.code == (
        "gradient:missing:w2"
    )
    failure = judge("explicit", (ending, ending + ".values()"), file="ways.py")(CASE).failure
    assert "not a dict of gradients" in failure.summary


@pytest.mark.parametrize("layer", ["module.forward", "lambda hidden_states, {0}: module(hidden_states, {0})"])
def test_a_module_behind_a_builders_glue_gets_its_gradients(layer):
    layer = layer.format("topk_weights, topk_ids")
    glue = f"def glue(w1, w2):\n    module = Experts(w1, w2, None)\n    return {layer}\n\n\nclass Router("
    assert judge("glue", ("class Router(", glue), file="ways.py")(GIVEN).outcome == "passed"


def test_a_module_that_repacks_its_weights_is_refused_and_not_blamed():
    edits = ("Parameter(w2)", "Parameter(w2.flip(0))"), ("self.w2, topk", "self.w2.flip(0), topk")
    repacking = judge("Experts", *edits, file="ways.py")
    assert "no parameter of the layer equals w2" in repacking(GIVEN).refusal
    assert repacking(GIVEN.replace(grad_frozen="w2")).outcome == "passed"


def test_what_a_signature_says_about_gradients():
    def old(hidden_states, w1, w2, topk_weights, topk_ids, grad_output=None): ...
    def sorting(topk_ids, num_experts, block_size, grad_output): ...

    space = read_signature(old, gpu=False).space()
    assert "grad_output" not in read_signature(old, gpu=False).parameters
    assert (space.options["backward"], space.why_unsupported(GIVEN)) == ((False,), None)
    old.supports = {"grad_frozen": "weights", "atomics": "backward"}
    signature = read_signature(old, gpu=False)
    assert [signature.has_atomics(each) for each in (SMALL, CASE)] == [False, True]
    assert signature.space().why_unsupported(GIVEN.replace(backward=False)) is None
    assert "needs grad_frozen" in signature.space().why_unsupported(GIVEN)
    old.supports = {"backward": True}
    assert read_signature(old, gpu=False).takes_grad_output
    with pytest.raises(InvalidInput, match="an align has no gradients"):
        read_signature(sorting, gpu=False)
    with pytest.raises(InvalidInput, match="grad_layout needs backward"):
        validate(SMALL.replace(grad_layout="expanded"))


def test_compare_and_replay(tmp_path):
    write_target(tmp_path, ("weights[..., None]", "weights.detach()[..., None]"), file="ways.py")
    only = [word for name, value in PLAIN.items() for word in ("--only", f"{name}={value}")]
    sides, flags = (
        [f"{TARGETS}/ways.py:build", "kernel.py:build"],
        ["--examples", 1, "--seed", 1, "--workers", 1],
    )
    ran = moehunt(tmp_path, "compare", *sides, "--backward", *only, *flags)
    assert (ran.code, DETACHED in ran.out) == (1, True), ran
    (saved,) = tmp_path.glob(".moehunt/**/findings/*.json")
    store(forward := tmp_path / "forward.json", CASE_FORMAT, CaseFile(case=GIVEN.replace(backward=False)))
    ran = moehunt(tmp_path, "replay", saved, forward, "--target", sides[1], "--backward")
    assert ("still fails" in ran.out, ran.out.count(DETACHED)) == (True, 2), ran
    ran = moehunt(tmp_path, "replay", SAVED_CASES / "quantize-scales-to-240.json", "--backward")
    assert ran.is_one_line_error("--backward", "have no gradient")


def test_the_python_api_and_the_plugin(tmp_path):
    assert list(testing.reference(GIVEN)) == [
        "output",
        *(f"{each}.grad" for each in ("hidden_states", "w1", "w2", "topk_weights")),
    ]
    testing.assert_correct(torch_layer.layer, GIVEN)
    for backward in (False, True):
        items = collect({"target": "torch", "backward": backward}, {}, tmp_path, tmp_path)
        assert items[0].config.options.get("only", []) == ["backward=true"] * backward
        assert {item.saved.case.backward for item in items if item.saved} == {backward}
