"""The stages as ops: any valid result passes, and a wrong one is told in the stage's own terms."""

import re

import pytest
import torch
from support import DEVICE, Judge, function

from moehunt.cases.case import Case
from moehunt.cases.errors import InvalidInput
from moehunt.cases.ops import OPS
from moehunt.cases.search.production import _LATER, ProductionCases
from moehunt.harness.hunt.schedule.paths import code_paths
from moehunt.harness.hunt.triage.dedupe import FailureSignature
from moehunt.harness.jobs import RoundingQuery
from moehunt.harness.ops.registry import OP_CLASSES, generate_op
from moehunt.harness.targets.signature import read_signature
from moehunt.harness.testing import assert_correct, inputs, reference
from moehunt.reference.arithmetic.floats import binade
from moehunt.reports.records.extent import Condition
from moehunt.reports.records.findings import Failure

ONES = {"experts": 1, "top_k": 1, "hidden": 1, "intermediate": 1}


def case_of(op, **fields):
    return Case(op=op, **ONES | {"tokens": 24} | fields)


ALIGN = case_of("align", experts=6, top_k=2, knobs={"block_size": 4})
PERMUTE = case_of("permute", experts=6, top_k=2, hidden=8)
GEMM = case_of("grouped_gemm", experts=4, hidden=128, intermediate=32, dtype="bf16")
FP8 = GEMM.replace(format="fp8", weight_bits=8, weight_scales="block", group_size=32, input_quant="fp8_group")
BY_CHANNEL = FP8.replace(weight_scales="channel", group_size=None, input_quant="fp8_token")
INT4 = GEMM.replace(format="int", weight_bits=4, weight_scales="group", group_size=32)
ACTIVATION = case_of("activation", intermediate=64, dtype="bf16")
FUSED = ACTIVATION.replace(knobs={"quant_group_size": 16})
QUANTIZE = case_of("quantize", hidden=64, dtype="bf16", knobs={"quant_group_size": 16})
COMBINE = case_of("combine", experts=6, top_k=3, hidden=32, dtype="bf16")
CASES = [ALIGN, PERMUTE, GEMM, ACTIVATION, QUANTIZE, COMBINE]
SECOND = {
    "align": "align_shuffled",
    "permute": "permute_scattered",
    "grouped_gemm": "grouped_gemm_narrow",
    "activation": "activation_eager",
    "quantize": "quantize_by_reciprocal",
    "combine": "combine_in_place",
}
GEMM_RESULT = "torch.cat(results).to(out_dtype or x.dtype)"


def stage(name, *edits):
    return function(name, *edits, file="stages.py")


@pytest.mark.parametrize(("op", "name"), [*((op, op) for op in SECOND), *SECOND.items()])
def test_a_correct_stage_raises_no_alarm(op, name):
    judge = Judge(stage(name))
    cases = list(judge.cases(27))
    verdicts = [judge(case) for case in cases]
    assert {case.op for case in cases} == {op}
    assert [(case, each.failure) for case, each in zip(cases, verdicts, strict=True) if each.failure] == []
    assert sum(each.outcome == "passed" for each in verdicts) >= 18


@pytest.mark.parametrize(
    "fields",
    [
        {"tokens": 1, "hidden": 7, "intermediate": 2, "seed": 1, "hidden_values": "subnormal"},
        {"tokens": 3, "experts": 12, "hidden": 9, "intermediate": 28, "seed": 109944}
        | {"weight_scales": "channel", "logit_values": "last_win"},
    ],
)
def test_dequantizing_through_fp32_may_round_a_tie_the_other_way(fields):
    fp8 = {"format": "fp8", "weight_bits": 8, "weight_scales": "tensor", "input_quant": "fp8_tensor"}
    case = case_of("grouped_gemm", dtype="fp16", **fp8 | fields)
    assert Judge(stage("grouped_gemm_narrow"))(case).outcome == "passed"


BUGS = [
    (
        ALIGN,
        ("(ids >= 0).nonzero", "(ids > 0).nonzero"),
        "lost:first_expert",
        r"slot \d+ \(.*\) is in no block",
    ),
    (
        ALIGN.replace(expert_map="last"),
        ("    if expert_map is not None:\n        experts", "    if False:\n        experts"),
        "ignored:expert_map",
        "local -1. is in a block of expert 0",
    ),
    (ALIGN, ("= slots[order]", "= slots[order] // 2 * 2"), "budget", "slot 0 .* is listed 2 times"),
    (ALIGN, ("), topk_ids.numel()).to", "), -1).to"), "budget", "holds -1; there are 48 slots"),
    (ALIGN, ("(blocks.sum() * block_size)", "(counts.sum() + 1)"), "budget", "is 49, and a block has 4"),
    (ALIGN, ("(blocks.sum() * block_size)", "(blocks.sum() * 8)"), "budget", "but sorted_token_ids has 66"),
    (
        ALIGN.replace(experts=2, tokens=1, top_k=1),
        ("(counts + block_size - 1) // block_size", "counts * 0 + 1"),
        "budget",
        "but sorted_token_ids has 7",
    ),
    (
        ALIGN.replace(experts=2, tokens=2, top_k=1, logit_values="skewed"),
        ("(counts + block_size - 1) // block_size", "counts * 0 + 1"),
        "budget",
        "has 1 blocks, and needs 0",
    ),
    (ALIGN, (".int().view(1)", ".int()"), "output:shape", r"has shape \[\], not \[1\]"),
    (PERMUTE, ("order // topk_ids.shape[1]", "order % len(topk_ids)"), "budget", r"slot 1 .* holds token 1;"),
    (PERMUTE, ("order.argsort().view", "order.view"), "budget", r"the row of slot \d+ .* is in group"),
    (PERMUTE, ("return rows, order", "return rows.half().float(), order"), "budget", "in column 0, not"),
    (
        PERMUTE.replace(empty_slots=True),
        (
            "ids = topk_ids.flatten().long()\n    order",
            "ids = topk_ids.flatten().long() % num_experts\n    order",
        ),
        "empty_slots:last_expert",
        r"group 5 has \d+ rows, not",
    ),
    (
        PERMUTE,
        ("order.argsort().view", "torch.searchsorted(ids[order], ids).view"),
        "budget",
        "both have row 0",
    ),
    (
        GEMM,
        ("codes_of(w[expert], weight_bits)", "codes_of(w[min(expert, 2)], weight_bits)"),
        "other_expert:weights",
        "of group 3, used the weights of expert 2",
    ),
    (FP8, ("spread(w_scale[expert]", "spread(w_scale[0]"), "other_expert:scales", "the scales of expert 0"),
    (FP8, ("if x_scale is not None:", "if False:"), "ignored:input_quant", "x_scale is ignored"),
    (FP8, ("spread(x_scale, 1, across, x.shape)", "x_scale[:, :1]"), "first_group:x_scale", "every group"),
    (INT4, ("[w & 15, w >> 4]", "[w >> 4, w & 15]"), "nibbles_swapped", "every row"),
    (INT4.replace(zero_points=True), ("if w_zp is None", "if True"), "ignored:zero_points", "w_zp is"),
    (GEMM.replace(w1_bias=True), ("0 if bias is None", "0 if True"), "ignored:w1_bias", "bias is ignored"),
    (
        GEMM.replace(hidden=40),
        ("part @ weight.T", "part[:, :32] @ weight.T[:32]"),
        "lost:k_tail",
        "tile of K",
    ),
    (
        GEMM,
        (
            "part @ weight.T",
            "sum((a @ b.T).bfloat16() for a, b in zip(part.split(32, 1), weight.split(32, 1)))",
        ),
        "cast:gemm_accumulator:bf16",
        "terms every 32",
    ),
    (
        FP8,
        ("whole = scales.float()", "whole = (scales.bfloat16() if rows > 1 else scales).float()"),
        "rounding:grouped_gemm",
        "scales are cast",
    ),
    (
        ACTIVATION,
        ("gate, up = gate_up.float()", "up, gate = gate_up.float()"),
        "gate_up_swapped",
        "every row",
    ),
    (FUSED, ("gate, up = gate_up.float()", "up, gate = gate_up.float()"), "gate_up_swapped", "has amax"),
    (
        ACTIVATION.replace(activation="gelu"),
        ('else "none")\n', 'else "tanh")\n'),
        "activation:gelu_tanh",
        "row",
    ),
    (ACTIVATION.replace(swiglu_beta=1.0), ("(swiglu_beta or 0)", "0"), "ignored:swiglu_beta", "every row"),
    (ACTIVATION, ("return h.to(", "return (h * 1.015).to("), "constant_factor", "is 1.015 times"),
    (
        ACTIVATION.replace(dtype="fp32"),
        ("h = gate * (up", "h = gate.half() * (up"),
        "cast:activation:fp16",
        "fp16",
    ),
    (
        ACTIVATION,
        ("return h.to(", "return (h.view(torch.int32) & -65536).view(h.dtype).to("),
        "rounding:truncation",
        "output is truncated",
    ),
    (QUANTIZE, ("1e-10) / 448", "1e-10) / 240"), "scale:amax/240", "which is amax / 240"),
    (QUANTIZE, ("groups.abs().amax(2)", "groups.amax(2).abs()"), "budget", r"row 0, group \d has amax"),
    (
        QUANTIZE,
        ("1e-10) / 448", "1e-10).bfloat16().div(448).float()"),
        "cast:scales:bf16",
        "scales are wrong",
    ),
    (
        QUANTIZE,
        (".to(FP8), scales\n", ".to(FP8), scales.T.reshape(scales.shape)\n"),
        "scale:column_major",
        "row",
    ),
    (
        QUANTIZE,
        (
            ".flatten(1).to(FP8), scales",
            ".flatten(1).view(torch.int32).bitwise_and(-(2**20)).view(torch.float32).to(FP8), scales",
        ),
        "truncated:codes",
        "its value / scale is",
    ),
    (QUANTIZE.replace(hidden_values="zero_rows"), (".clamp(min=1e-10)", ""), "budget", "has the code nan"),
    (
        COMBINE.replace(expert_map="first"),
        ("live &= expert_map[topk_ids] >= 0", "pass"),
        "summed:non_local",
        r"choice \d of token \d+ must add exactly 0",
    ),
    (
        COMBINE.replace(empty_slots=True),
        ("live = topk_ids >= 0", "live = topk_ids >= -1"),
        "summed:empty",
        "-1",
    ),
    (
        COMBINE.replace(empty_slots=True),
        (".where(live[:, :, None], 0)", ".mul(live[:, :, None])"),
        "summed:nan",
        "is nan",
    ),
    (
        COMBINE.replace(routed_scaling_factor=2.5),
        ("float() * routed_scaling_factor", "float() * routed_scaling_factor**2"),
        "repeated:routed_scaling_factor",
        "every token",
    ),
    (
        COMBINE,
        ("weights = topk_weights.float()", "weights = topk_weights.bfloat16()"),
        "rounding:routing",
        "bf16",
    ),
    (
        COMBINE.replace(claim="independent_tokens"),
        ("terms.sum(1)", "(terms.sum(1) + 0 * terms.max())"),
        "claim:independent_tokens",
        "NaN",
    ),
    (
        COMBINE,
        ("topk_weights.float() * routed", "topk_weights.mul_(2) / 2 * routed"),
        "inputs:topk_weights",
        "changed",
    ),
    (
        QUANTIZE.replace(row_padding=3),
        ("x.float().unflatten", "x.as_strided(x.shape, (x.shape[1], 1)).float().unflatten"),
        "stride:x",
        "rows of x",
    ),
]


@pytest.mark.parametrize(
    ("case", "edit", "code", "words"), BUGS, ids=[f"{each[0].op}-{each[2]}" for each in BUGS]
)
def test_a_broken_stage_is_named(case, edit, code, words):
    assert Judge(stage(case.op))(case).outcome == "passed"
    failure = Judge(stage(case.op, edit))(case).failure
    assert failure.code == code, failure
    assert re.search(words, f"{failure.summary}\n{failure.evidence}"), failure


@pytest.mark.parametrize("name", ["grouped_gemm", "grouped_gemm_narrow"])
@pytest.mark.parametrize("case", [FP8, INT4, INT4.replace(zero_points=True)], ids=["fp8", "int4", "int4-zp"])
@pytest.mark.parametrize("factor", [0.99, 1.01])
def test_a_scale_that_is_off_by_a_hundredth_fails_on_a_single_row(name, case, factor):
    right = stage(name)

    def wrong(**arguments):
        return right(**arguments | {"w_scale": arguments["w_scale"].float() * factor})

    wrong.__wrapped__, wrong.supports = right, right.supports
    assert Judge(wrong)(case.replace(tokens=1)).failure.check == "budget"


def hopper_product(x, w):
    """Each instruction cuts 32 products, and the sum so far, 13 bits below their largest exponent."""
    total = torch.zeros(len(x), len(w), 1, dtype=torch.float64, device=x.device)
    for a, b in zip(x.double().split(32, 1), w.double().split(32, 1), strict=True):
        terms = torch.cat([a[:, None] * b, total], 2)
        sizes = binade(a).clamp(min=2**-6)[:, None] * binade(b).clamp(min=2**-6)
        step = torch.cat([sizes, binade(total)], 2).where(terms != 0, 2**-12).amax(2, keepdim=True) * 2**-13
        total = ((terms / step).trunc() * step).sum(2, keepdim=True)
        step = binade(total).clamp(min=2**-99) * 2**-13
        total = (total / step).trunc() * step
    return total[:, :, 0]


def on_hopper(case, change=lambda codes: codes):
    """For a case with one group of columns: its op as on a GPU, and the output that Hopper gives."""
    given = generate_op(case, "cpu").arguments
    x, w = (change(given[name].float()).to(torch.float8_e4m3fn) for name in ("x", "w"))
    groups = zip(x.split(given["group_sizes"].tolist()), w, given["w_scale"], strict=True)
    output = torch.cat([hopper_product(a, b) * scale.T for a, b, scale in groups]) * given["x_scale"]
    return OP_CLASSES[case.op](case, "cuda", given | {"x": x, "w": w}), output


def test_hoppers_fp8_product_passes_and_a_hundredth_more_does_not():
    case = FP8.replace(tokens=8200, experts=9, intermediate=8, group_size=128)
    op, output = on_hopper(case)
    assert output[5361, 0].bfloat16() == 0.1533203125  # DeepGEMM's, on an H200; the exact value is 0.152529
    assert op.compare([{"output": output.bfloat16()}]).failure is None
    op, output = on_hopper(case.replace(tokens=1, intermediate=128))
    assert op.compare([{"output": (output * 1.01).bfloat16()}]).failure.check == "budget"


@pytest.mark.parametrize("change", [torch.clone, torch.abs])
@pytest.mark.parametrize(("hidden", "values"), [(32, "normal"), (128, "outliers"), (2048, "normal")])
def test_hoppers_fp8_product_passes_in_fp32(hidden, values, change):
    op, output = on_hopper(BY_CHANNEL.replace(dtype="fp32", hidden=hidden, hidden_values=values), change)
    assert op.compare([{"output": output.float()}]).failure is None


def test_a_hundredth_within_the_noise_of_a_long_fp8_sum_fails_by_its_mean():
    op, output = on_hopper(BY_CHANNEL.replace(tokens=32, experts=1, hidden=7168, intermediate=128))
    failures = [op.compare([{"output": (output * each).bfloat16()}]).failure for each in (1, 0.99, 1.01)]
    assert [each and each.check for each in failures] == [None, "mean", "mean"]


TOP_8 = COMBINE.replace(tokens=64, experts=64, top_k=8, hidden=128)


@pytest.mark.parametrize(
    ("error", "check"),
    [
        ("1.01", "mean"),
        ("0.99", "mean"),
        ("(1 + 0.015 * (-1) ** torch.arange(128, device=live.device))", "rms"),
    ],
)
def test_a_small_error_in_a_long_bf16_sum_fails_by_its_statistics(error, check):
    wrong = stage("combine", ("terms.sum(1).to", f"terms.sum(1).mul({error}).to"))
    assert (
        Judge(wrong)(TOP_8.replace(hidden_values="positive" if check == "rms" else "normal")).failure.check
        == check
    )


@pytest.mark.parametrize("weights", [[1 / 3], [1 - 2**-8, 2**-9], [0.9, 0.003], [0.1251]])
@pytest.mark.parametrize("top_k", [2, 8, 32])
def test_equal_or_tiny_weights_that_round_one_way_are_no_bias(weights, top_k):
    rows = torch.randn(256, top_k, 128, generator=torch.Generator().manual_seed(0)).abs().bfloat16()
    weights = torch.tensor((weights + weights[-1:] * top_k)[:top_k]).expand(256, -1)
    total = torch.zeros_like(rows[:, 0])
    for choice in range(top_k):
        total += rows[:, choice] * (weights[:, choice, None].bfloat16() * 0.3)
    op = OP_CLASSES["combine"].of(expert_outputs=rows, topk_weights=weights, routed_scaling_factor=0.3)
    assert op.compare([{"output": total}]).failure is None


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.op)
def test_a_result_kept_from_the_first_call_fails(case):
    right, kept = stage(case.op), []

    def stale(**arguments):
        kept.append(right(**arguments))
        return kept[0]

    stale.__wrapped__, stale.supports = right, getattr(right, "supports", {})
    assert Judge(stale)(case).failure.kind == "stale state"


@pytest.mark.parametrize(
    ("case", "rounding"),
    [
        (INT4.replace(w1_bias=True), ["dequantized_weights", "gemm_before_bias"]),
        (FP8, ["dequantized_inputs", "dequantized_weights"]),
        (ACTIVATION, ["sigmoid", "activation"]),
        (FUSED, ["sigmoid", "activation", "product"]),
        (COMBINE.replace(routed_scaling_factor=0.3), ["weighted_result", "partial_sums", "unscaled_sum"]),
    ],
    ids=["int4", "fp8", "activation", "fused", "combine"],
)
def test_the_rounding_is_read_and_a_pin_holds_it(case, rounding):
    exact, narrow = Judge(stage(case.op)), Judge(stage(SECOND[case.op]))
    assert (exact(case).rounding, narrow(case).rounding) == ({}, dict.fromkeys(rounding, "bf16"))
    pinned = RoundingQuery(pinned={})
    assert exact(case, rounding=pinned).failure is None
    assert f"{rounding[0]} is now rounded to bf16" in narrow(case, rounding=pinned).failure.summary


@pytest.mark.parametrize("case", [*CASES, FP8, INT4, FUSED], ids=lambda case: case.op)
def test_the_reference_passes_and_needs_no_case(case):
    target = stage(case.op)
    assert_correct(target, case)
    op, exact = OP_CLASSES[case.op].of(**inputs(case, target)), reference(case)
    exact = exact if isinstance(exact, tuple) else (exact,)
    assert all(map(torch.equal, exact, op.reference().values()))
    assert op.compare([op.reference()]).failure is None
    assert op.compare([generate_op(case.replace(seed=1), DEVICE).reference()]).failure is not None


@pytest.mark.parametrize("op", SECOND)
def test_the_first_cases_of_production_are_long_and_wide(op):
    cases = list(first_hundred(op))
    largest = {size: max(getattr(case, size) for case in cases) for size in OPS[op].sizes}
    real = {"tokens": 2**16, "experts": 256, "top_k": 8, "hidden": 7168, "intermediate": 14336}
    assert [size for size in largest if largest[size] < real[size]] == []


def first_hundred(op):
    for due, case in ProductionCases(Judge(stage(op)).space, 0, "cpu"):
        if due > 80:
            return
        yield case


@pytest.mark.parametrize("op", SECOND)
def test_every_later_size_of_production_can_be_drawn(op):
    space = Judge(stage(op)).space
    cases = ProductionCases(space, 0, "gpu")
    assert [goal for goal in _LATER if (case := cases._case_for(goal)) and space.why_unsupported(case)] == []


def test_bugs_of_two_stages_that_need_the_same_option_are_two_findings():
    failure = Failure(check="budget", kind="wrong result", summary="it is wrong")
    needs = [Condition(name="expert_map", value="first", passing=(None,))]
    first, same_op, other_op = (
        FailureSignature("", failure, case.replace(expert_map="first"), frozenset([index]), needs)
        for index, case in enumerate([ALIGN, ALIGN, COMBINE])
    )
    assert (first.is_same_bug(same_op), first.would_explain(failure, same_op.case, 1)) == (True, True)
    assert (first.is_same_bug(other_op), first.would_explain(failure, other_op.case, 2)) == (False, False)


@pytest.mark.parametrize(
    ("name", "file", "first"),
    [("align", "stages.py", "plain"), ("route", "routers.py", "plain"), ("combine", "stages.py", "bf16")],
)
def test_a_paths_name_has_a_dtype_only_if_the_op_has_one(name, file, first):
    paths = code_paths(Judge(function(name, file=file)).space)
    assert (next(iter(paths)), "fp32" in paths) == (first, first == "bf16")


def naming(parameters, **supports):
    names = {}
    exec(f"def target({parameters}): ...", names)
    names["target"].supports = supports
    return names["target"]


@pytest.mark.parametrize(
    ("parameters", "op", "ignored"),
    [
        ("hidden_states, w1, w2, topk_weights, topk_ids, num_experts=8, block_size=64, x=0", "layer", 3),
        ("router_logits, top_k, gate_up=None, quant_group_size=1, x=None", "router", 3),
        ("hidden_states, topk_ids, num_experts, block_size=64", "permute", 1),
        ("topk_ids, block_size, num_experts, expert_map=None, pad_sorted_ids=False", "align", 1),
        ("x, w, group_sizes, w1_bias=None, quant_group_size=None", "grouped_gemm", 2),
        ("expert_outputs, topk_weights", "combine", 0),
    ],
)
def test_the_op_follows_from_the_names(parameters, op, ignored):
    signature = read_signature(naming(parameters), gpu=False)
    assert (signature.op, len(signature.ignored)) == (op, ignored)


def test_a_layers_knob_may_have_the_name_of_a_stages_parameter():
    minimal, seen = function("minimal"), set()

    def layer(hidden_states, w1, w2, topk_weights, topk_ids, block_size, quant_group_size, x):
        seen.add((block_size, quant_group_size, x))
        return minimal(hidden_states, w1, w2, topk_weights, topk_ids)

    layer.supports = {"knobs": {"block_size": ["big"], "quant_group_size": [7], "x": [1]}}
    case = Case(tokens=2, experts=2, top_k=1, hidden=4, intermediate=4, routing="given", row_padding=3)
    assert (Judge(layer)(case).outcome, seen, inputs(case, layer)["x"]) == ("passed", {("big", 7, 1)}, 1)


@pytest.mark.parametrize(
    ("parameters", "supports", "words"),
    [
        ("topk_id, num_experts, block_size", {}, "nearest to an align.* 'topk_id'; did you mean 'topk_ids'"),
        ("x, w, offs", {}, "nearest to a grouped_gemm, which names x, w, group_sizes: unknown .* 'offs'"),
        ("hidden_states, w13, w2, topk_ids", {}, "nearest to a layer.* 'w13'; did you mean 'w1'"),
        ("a, b", {}, "those of no op .*a quantize names x, quant_group_size"),
        ("topk_ids, num_experts, block_size", {"op": "permute"}, "unknown permute parameter 'block_size'"),
        ("x, w, group_sizes, w_scale", {}, "so it must name x_scale or weight_bits too"),
        ("x, w, group_sizes", {"w1_bias": True}, "so it must name bias"),
        ("expert_outputs, topk_weights, expert_map", {}, "so it must name topk_ids too"),
        ("x, quant_group_size", {"quant_group_size": [None]}, "must be from 1 to 65536, not None"),
        ("gate_up", {"quant_group_size": [64, 128]}, "so it must name quant_group_size"),
        ("gate_up", {"hidden": 64}, "which an activation does not have"),
        ("topk_ids, num_experts, block_size", {"knobs": {"block_size": [4]}}, "a name that moehunt uses"),
        ("topk_ids, num_experts, block_size", {"claims": ["token_order"]}, "cannot be tested on an align"),
    ],
)
def test_a_wrong_signature_is_explained(parameters, supports, words):
    with pytest.raises(InvalidInput, match=words):
        read_signature(naming(parameters, **supports), gpu=False)


@pytest.mark.parametrize(
    ("case", "words"),
    [
        (ALIGN.replace(knobs={}), "among its knobs, the block_size of the op align must be"),
        (QUANTIZE.replace(hidden=24), "hidden is a multiple of quant_group_size"),
    ],
)
def test_an_invalid_case_is_explained(case, words):
    with pytest.raises(InvalidInput, match=words):
        reference(case)
