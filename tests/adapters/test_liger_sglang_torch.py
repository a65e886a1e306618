"""Each runs where its package is installed. Without a GPU, Triton kernels run on the interpreter."""

import pytest
from support import DEVICE, SMALL, Judge

from moehunt.harness.hunt.baseline import Baseline
from moehunt.harness.hunt.triage.attempts import symptom_of
from moehunt.harness.targets.registry import OWN
from moehunt.harness.targets.resolve import import_target

GIVEN = SMALL.replace(routing="given", dtype="bf16", tokens=4)


def needs(target):
    return pytest.mark.skipif(not OWN[target].installed(), reason=OWN[target].install_command)


def judges(target):
    return {function.__name__: Judge(function) for function in import_target(target)}


@needs("liger")
@pytest.mark.parametrize("case", [GIVEN, GIVEN.replace(hidden=5, top_k=3, row_padding=3, repeated_ids=True)])
def test_liger_passes(case):
    assert judges("liger")["fused_experts"](case).outcome == "passed"


@pytest.mark.parametrize("orders", ["rows rows", "rows columns", "columns rows", "columns columns"])
def test_torch_takes_any_width_in_any_layout(orders):
    judge = judges("torch")["any_layout"]
    knobs = dict(zip(["input_order", "weight_order"], orders.split(), strict=True))
    verdict = judge(SMALL.replace(hidden=5, intermediate=3, expert_map="scattered", knobs=knobs))
    assert verdict.outcome == "passed" or "on a GPU" in verdict.refusal


@needs("sglang")
@pytest.mark.parametrize(
    ("function", "partial"),
    [
        ("unquantized", {"routing": "logits", "routed_scaling_factor": 2.5, "expert_map": "scattered"}),
        ("swigluoai", {"w1_bias": True}),
        ("fp8_block", {"group_size": 32}),
        ("int8", {}),
        ("integer_weights", {"weight_bits": 4, "weight_scales": "group", "zero_points": True}),
    ],
)
def test_sglang_passes(function, partial):
    judge = judges("sglang")[function]
    partial = partial | {
        "dtype": "bf16",
        "tokens": 4,
        "experts": 4,
        "top_k": 2,
        "hidden": 64,
        "intermediate": 64,
    }
    assert judge(judge.space.nearest_valid(partial, partial)).outcome == "passed"


@needs("sglang")
@pytest.mark.parametrize("known", Baseline.of("sglang").known, ids=lambda each: each.id)
def test_sglangs_known_findings_still_fail(known):
    seen_here = ("H200" if DEVICE == "cuda" else "interpreter") in known.defect.seen_on
    if not seen_here or OWN["sglang"].installed().version() not in known.versions["sglang"]:
        pytest.skip(f"it was seen in {known.versions}, on: {known.defect.seen_on}")
    judge = next(each for each in judges("sglang").values() if each.space.why_unsupported(known.case) is None)
    assert symptom_of(judge(known.case).failure) == symptom_of(known.failure)
