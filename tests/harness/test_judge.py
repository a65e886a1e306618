"""The judge passes correct layers, and names what is wrong with broken ones."""

import functools
from dataclasses import replace

import pytest
import torch
from support import SMALL, Judge, function

from moehunt.harness.judge.elementwise import measure
from moehunt.harness.ops.layer.op import LayerOp
from moehunt.reference.arithmetic.emulation import Emulation
from moehunt.reference.expectation import Expectation

GIVEN = SMALL.replace(routing="given")
FP8 = GIVEN.replace(format="fp8", weight_bits=8, weight_scales="channel", input_quant="fp8_token")
GROUPED = SMALL.replace(experts=8, num_expert_group=4, topk_group=2, scoring_func="sigmoid")
UNSURE = SMALL.replace(top_k=1, scoring_func="sigmoid", renormalize=True, apply_router_weight_on_input=True)
RESULT = "return results.float().sum(1).to(dtype)"


@pytest.mark.parametrize("name", ["in_fp32", "eager", "like_a_kernel", "fp8"])
def test_a_correct_layer_raises_no_alarm(name):
    judge = Judge(function(name))
    verdicts = [judge(case) for case in judge.cases(120)]
    assert [each.failure for each in verdicts if each.failure] == []
    assert sum(each.outcome == "passed" for each in verdicts) > 100


@pytest.mark.parametrize(
    ("name", "edit", "case", "kind", "words"),
    [
        (
            "in_fp32",
            ("if renormalize:", "if False:"),
            SMALL.replace(renormalize=True),
            "dropped option",
            "renormalize is ignored",
        ),
        (
            "in_fp32",
            ("* routed_scaling_factor", "* routed_scaling_factor**2"),
            SMALL.replace(routed_scaling_factor=2.5),
            "option applied twice",
            "twice",
        ),
        ("in_fp32", ("gate, up = y.chunk", "up, gate = y.chunk"), SMALL, "layout", "swapped"),
        (
            "in_fp32",
            ("scores.gather", "ranks.gather"),
            SMALL.replace(e_score_correction_bias="small"),
            "routing",
            "bias is in the weights",
        ),
        (
            "in_fp32",
            ("-torch.inf", "0"),
            GROUPED.replace(e_score_correction_bias="negative"),
            "wrong result",
            "budget",
        ),
        (
            "in_fp32",
            (" if bias is None else members.topk(2).values.sum(2)", ""),
            GROUPED.replace(top_k=3, e_score_correction_bias="small"),
            "routing",
            "best member",
        ),
        (
            "in_fp32",
            ("scores + bias", "scores + bias.bfloat16()"),
            SMALL.replace(tokens=256, e_score_correction_bias="large"),
            "cast",
            "selection bias",
        ),
        (
            "in_fp32",
            ('"tanh" if activation == "gelu_tanh" else "none"', '"tanh"'),
            SMALL.replace(activation="gelu"),
            "activation",
            "as gelu_tanh",
        ),
        (
            "in_fp32",
            (" + 1e-20", " + 1e-6"),
            SMALL.replace(renormalize=True, scoring_func="sigmoid", logit_values="negative"),
            "wrong result",
            "budget",
        ),
        (
            "in_fp32",
            (" + 1e-20", ""),
            SMALL.replace(renormalize=True, scoring_func="sigmoid", logit_values="very_negative"),
            "not finite",
            "nan",
        ),
        ("in_fp32", ("linear(h, w2", "linear(h.bfloat16(), w2"), SMALL, "cast", "product is held in bf16"),
        (
            "in_fp32",
            ("out.to(hidden_states.dtype)", "out"),
            SMALL.replace(dtype="fp16"),
            "cast",
            "dtype torch.float32",
        ),
        ("minimal", ("new_zeros", "new_empty"), GIVEN.replace(empty_slots=True), "memory", "uninitialized"),
        (
            "minimal",
            (RESULT, "return hidden_states.copy_(results.float().sum(1))"),
            GIVEN,
            "changed input",
            "hidden_states",
        ),
        (
            "minimal",
            (
                RESULT,
                "hidden_states.as_strided((1,), (1,), hidden_states.storage_offset() - 1).zero_()\n    "
                + RESULT,
            ),
            GIVEN,
            "memory",
            "outside hidden_states",
        ),
        (
            "minimal",
            (RESULT, RESULT + " * (1 + 2**-23 * (torch.rand(16, 1) < 0.5)).to(results)"),
            GIVEN,
            "nondeterminism",
            "different bits",
        ),
        ("minimal", (RESULT, "return torch.ops.gone.moe(results)"), GIVEN, "missing symbol", "gone"),
        ("minimal", (RESULT, RESULT + "[None]"), GIVEN, "wrong output shape", "[1, 16, 32]"),
        ("fp8", ("if per_token else", "if False else"), FP8, "dropped option", "as fp8_tensor"),
        (
            "fp8",
            (".clamp(-448, 448).to(FP8).float()", ""),
            FP8,
            "dropped option",
            "input_quant is ignored",
        ),
        (
            "fp8",
            ("scale = scale.clamp(min=1 / (448 * 512))", ""),
            FP8.replace(hidden_values="zero_rows"),
            "not finite",
            "nan",
        ),
        (
            "fp8",
            ("x.split(block_shape[1]", "x.split(block_shape[0]"),
            FP8.replace(weight_scales="block", group_size=32, block_rows=16, input_quant="fp8_group"),
            "wrong result",
            "budget",
        ),
    ],
)
def test_a_broken_layer_is_named(name, edit, case, kind, words):
    assert Judge(function(name))(case).failure is None
    failure = Judge(function(name, edit))(case).failure
    assert failure.kind == kind
    assert words in failure.summary


@pytest.mark.parametrize(
    "case",
    [
        # Scores that underflow fp32 are no cast to fp16.
        UNSURE.replace(dtype="fp16", w2_bias=True, logit_values="very_negative"),
        # An epsilon halves a weight, and the gate then passes through GELU's minimum.
        UNSURE.replace(
            tokens=10,
            hidden=14,
            intermediate=2,
            seed=119,
            e_score_correction_bias="small",
            routed_scaling_factor=16.0,
            activation="gelu",
            swiglu_limit=0.5,
            logit_values="negative",
        ),
    ],
    ids=["underflow", "turning point"],
)
def test_vanishing_scores_raise_no_alarm(case):
    assert Judge(function("in_fp32"))(case).failure is None


def test_marlins_bits_pass_where_subnormal_activations_add_up():
    def like_marlin(
        hidden_states,
        w1,
        w2,
        router_logits,
        top_k,
        w1_scale,
        w2_scale,
        weight_bits,
        w1_zp,
        w2_zp,
        swiglu_limit,
        swiglu_beta,
    ):
        def project(x, codes, scale, zeros):
            weight = torch.stack([codes[0] & 15, codes[0] >> 4], -1).flatten(1).float() - zeros[0]
            return (x.float() @ weight.T).half() * scale[0].T

        gate, up = project(hidden_states, w1, w1_scale, w1_zp).float().chunk(2, dim=1)
        opened = torch.nn.functional.silu(gate.clamp(max=swiglu_limit)).half()
        product = (opened * (up.clamp(-swiglu_limit, swiglu_limit) + swiglu_beta)).half()
        outputs.append(project(product, w2, w2_scale, w2_zp))
        return outputs[-1]

    outputs, sizes = [], {"tokens": 2, "experts": 1, "top_k": 1, "hidden": 128, "intermediate": 256}
    weights = {"format": "int", "weight_bits": 4, "weight_scales": "channel", "zero_points": True}
    case = SMALL.replace(
        **sizes, **weights, dtype="fp16", swiglu_limit=0.5, swiglu_beta=1.0, hidden_values="tiny_rows"
    )
    assert Judge(like_marlin)(case).outcome == "passed"
    assert outputs[0][1, 114] == 492 * 2**-24  # as vLLM 0.26 on an H200; the exact value is 483.5 steps


def test_each_ranks_part_may_underflow_though_their_sum_would_not():
    """On an H200, two ranks each rounded 1.8e-8 to 0 in fp16, where the layer's output is 3.7e-8."""
    case = SMALL.replace(family="qwen3_moe", routing="router", dtype="bf16", out_dtype="fp16", tp_size=2)
    op = LayerOp.generate(case.replace(tokens=64, hidden_values="uneven_rows", weight_values="small"), "cpu")
    exact = op.reference()["output"]
    halves = [{"output": (exact / 2).half()}] * 2
    assert ((halves[0]["output"] == 0) & (exact.half() != 0)).any()
    assert op.compare(halves).failure is None
    assert op.compare([halves[0], {"output": torch.zeros_like(exact).half()}]).failure.check == "budget"


def test_rows_that_a_bias_makes_nearly_equal_are_one_sample_and_ordinary_rows_each_one():
    case = SMALL.replace(tokens=1025, experts=2, top_k=1, hidden=16, intermediate=4, dtype="fp16")
    case = case.replace(w1_bias=True, apply_router_weight_on_input=True)
    swamped, judge = case.replace(hidden_values="subnormal"), Judge(function("eager"))
    assert {judge(swamped.replace(seed=seed), rounding=None).outcome for seed in range(4)} == {"passed"}
    expected = Expectation(LayerOp.generate(case, "cpu").problem).output
    assert len(measure(expected, expected.value)[0].independent_rows()) > 0.99 * case.tokens


def test_either_side_of_a_tie_passes():
    last_wins = (
        "ids = ranks.topk(top_k).indices",
        "ids = ranks.shape[1] - 1 - ranks.flip(1).argsort(dim=1, descending=True, stable=True)[:, :top_k]",
    )
    assert (
        Judge(function("in_fp32", last_wins))(SMALL.replace(experts=8, logit_values="tied")).outcome
        == "passed"
    )


def test_the_second_best_expert_is_no_tie():
    second = ("ranks.topk(top_k).indices", "ranks.topk(top_k + 1).indices[:, 1:]")
    assert Judge(function("in_fp32", second))(SMALL.replace(logit_values="tied")).outcome == "failed"


def test_one_wrong_element_in_thousands_fails():
    nudge = (RESULT, "results[-1, 0, -1] += 1e-4\n    " + RESULT)
    failure = Judge(function("minimal", nudge))(GIVEN.replace(tokens=300)).failure
    assert "token 299, column 31" in failure.evidence


def test_an_all_zero_output_fails_however_small_the_values():
    case = GIVEN.replace(dtype="bf16", weight_values="small", hidden_values="tiny_rows")
    assert Judge(function("minimal", (RESULT, RESULT + " * 0")))(case).outcome == "failed"


def test_a_refusal_is_not_a_pass():
    verdict = Judge(function("minimal", (RESULT, "raise NotImplementedError('not yet')")))(GIVEN)
    assert (verdict.outcome, verdict.refusal) == ("refused", "not yet")


@pytest.mark.parametrize(("limit", "proven"), [(0.5, {"swiglu_limit"}), (1000.0, set())])
def test_a_case_covers_an_option_only_if_ignoring_it_would_fail(limit, proven):
    verdict = Judge(function("in_fp32"))(
        SMALL.replace(swiglu_limit=limit), options_to_prove=frozenset(["swiglu_limit"])
    )
    assert verdict.proven_options == proven


def claiming(claim, *edits):
    target = function("minimal", *edits)
    target.supports = {"claims": [claim]}
    return Judge(target)(GIVEN.replace(claim=claim))


def test_nan_that_leaks_from_a_padding_row_breaks_independence():
    assert claiming("independent_tokens").outcome == "passed"
    leak = (RESULT, RESULT + " + 0 * hidden_states.abs().max()")
    assert "NaN" in claiming("independent_tokens", leak).failure.summary


def test_a_result_that_depends_on_the_tokens_place_breaks_token_order():
    by_place = (RESULT, RESULT + " * (1 + 2**-23 * (torch.arange(16)[:, None] % 2)).to(results)")
    assert claiming("token_order", by_place).failure.kind == "leak between tokens"


def test_a_claim_allows_other_bits_for_another_layout():
    by_layout = (RESULT, RESULT + " * (1 + 2**-23 * hidden_states.is_contiguous())")
    target = function("minimal", by_layout)
    target.supports = {"claims": ["token_order"]}
    assert Judge(target)(GIVEN.replace(claim="token_order", row_padding=8)).outcome == "passed"


def test_any_kind_of_signature_is_served():
    minimal = function("minimal")

    def positional(hidden_states, w1, chunk=64, w2=None, /, *, topk_weights, topk_ids):
        assert chunk == 64
        return minimal(hidden_states, w1, w2, topk_weights, topk_ids)

    positional.supports = {"dtype": "fp32"}
    judge = Judge(functools.partial(positional))
    assert (judge(GIVEN).outcome, judge.space.options["dtype"]) == ("passed", ("fp32",))


def test_a_targets_default_dtype_stays_its_own():
    narrow = (RESULT, "torch.set_default_dtype(torch.bfloat16)\n    " + RESULT)
    assert Judge(function("minimal", narrow))(GIVEN.replace(tokens=300, dtype="bf16")).outcome == "passed"
    assert torch.get_default_dtype() == torch.float32


def test_an_op_that_hides_a_mutation_fails_opcheck():
    @torch.library.custom_op("moehunt_test::doubled", mutates_args=())
    def doubled(x: torch.Tensor) -> torch.Tensor:
        return x.mul_(2).clone()

    doubled.register_fake(torch.empty_like)
    hidden = (RESULT, "return torch.ops.moehunt_test.doubled(results.sum(1)) / 2")
    assert "test_schema" in claiming("compile", hidden).failure.summary


def test_a_few_outputs_do_not_blame_a_cast_that_fits_by_chance():
    judge = Judge(function("in_fp32", ("linear(h, w2", "linear(h.half(), w2")))
    failures = [judge(SMALL.replace(tokens=1, hidden=1, seed=seed)).failure for seed in range(3)]
    assert [each.kind for each in failures] == ["wrong result"] * 3
    assert judge(SMALL).failure.summary == "product is held in fp16"


def test_a_short_gemms_narrow_result_is_not_called_a_narrow_accumulator():
    judge = Judge(function("minimal", ("w1, None, expert).to(dtype)", "w1, None, expert).half()")))
    assert judge(GIVEN.replace(hidden=16)).failure.summary == "gemm1 is held in fp16"


def test_the_errors_of_a_repeated_expert_add_linearly():
    """Token 87 names one expert 20 times, and one of that row's FP8 codes is uncertain."""
    sizes = {"tokens": 129, "experts": 32, "top_k": 32, "hidden": 256, "seed": 343013}
    stored = {"format": "mxfp4_gpt_oss", "weight_bits": 4, "weight_scales": "group", "group_size": 32}
    swiglu = {"swiglu_limit": 7.0, "swiglu_alpha": 1.702, "swiglu_beta": 1.0}
    options = {"family": "gpt_oss", "scoring_func": "topk_softmax", "w1_bias": True, "w2_bias": True}
    case = GIVEN.replace(**sizes, **stored, **swiglu, **options, input_quant="mxfp8", repeated_ids=True)
    problem = replace(LayerOp.generate(case, "cpu").next_call().problem, target_device="cuda")
    budget = Expectation(problem).output
    assert ((Emulation(problem).run() - budget.value).abs() <= budget.allowed).all()
