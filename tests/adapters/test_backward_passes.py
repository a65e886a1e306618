"""The adapters' backward passes, each where its package is installed."""

import pytest
from support import DEVICE, SMALL, moehunt

from moehunt.harness.hunt.baseline import Baseline
from moehunt.harness.hunt.triage.attempts import symptom_of

from .test_liger_sglang_torch import GIVEN, judges, needs

CASE = GIVEN.replace(backward=True, grad_schedule="accumulation")


@needs("liger")
def test_liger_passes():
    assert judges("liger")["fused_experts"](CASE).outcome == "passed"


@needs("transformers-experts")
@pytest.mark.parametrize("implementation", ["eager", "batched_mm", "grouped_mm"])
def test_transformers_experts_pass(implementation):
    case = CASE.replace(topk_ids_dtype="int64", knobs={"experts_implementation": implementation})
    gpt_oss = case.replace(w1_bias=True, w2_bias=True, swiglu_limit=1.5, swiglu_alpha=1.702, swiglu_beta=1.0)
    judged = judges("transformers-experts")
    assert [judged["mixtral"](case).outcome, judged["gpt_oss"](gpt_oss).outcome] == ["passed"] * 2


def test_torch_gives_gradients_at_any_width():
    knobs = {"input_order": "rows", "weight_order": "columns"}
    case = SMALL.replace(hidden=5, intermediate=3, expert_map="scattered", knobs=knobs, backward=True)
    assert judges("torch")["any_layout"](case).outcome == "passed"


def test_torchs_known_exceptions_need_their_layout_of_grad_output():
    (judge,) = judges("torch-stages").values()
    raising = [each for each in Baseline.of("torch-stages").known if each.failure.check == "exception"]
    assert {each.case.grad_layout for each in raising} == {"expanded", "transposed"}
    for known in raising:
        assert symptom_of(judge(known.case).failure) == symptom_of(known.failure)
        assert judge(known.case.replace(grad_layout=None)).outcome == "passed"


@needs("liger")
@pytest.mark.skipif(DEVICE != "cpu", reason="only the interpreter is too slow")
def test_a_shipped_finding_that_needs_a_gpus_speed_does_not_use_up_the_hunt(tmp_path):
    only = [f"--only={each}" for each in ("tokens=1", "experts=1", "hidden=8", "intermediate=8")]
    ran = moehunt(
        tmp_path, "hunt", "liger", "--backward", "--examples", 1, "--seed", 1, "--workers", 1, *only
    )
    assert (ran.code, "F-3d92 was not rechecked" in ran.out) == (0, True), ran
