"""Builders, modules, NumPy and JAX functions, in-place functions, and tied fields."""

import subprocess
import sys

import pytest
import torch
from support import DEVICE, SMALL, Judge, function, moehunt, write_target

from moehunt.cases.benchmarks import parse_cell
from moehunt.cases.errors import InvalidInput
from moehunt.cases.versioned import store
from moehunt.harness.execute.builders import target_of
from moehunt.harness.execute.timing.jobs import choose_function
from moehunt.reports.records.findings import CASE_FORMAT, CaseFile

pytestmark = pytest.mark.usefixtures("no_production_sizes")
GIVEN = SMALL.replace(routing="given", dtype="fp16")


def way(name, *edits):
    return function(name, *edits, file="ways.py")


def declaring(target, **supports):
    target.supports = supports
    return target


@pytest.mark.parametrize("name", ["build", "Experts", "Router", "on_numpy", "build_on_numpy", "overwriting"])
def test_a_correct_target_passes(name):
    judge = Judge(way(name))
    outcomes = [judge(case) for case in judge.cases(12)]
    assert [each.failure for each in outcomes if each.failure] == []
    assert sum(each.outcome == "passed" for each in outcomes) >= 10


@pytest.mark.parametrize("name", ["build", "Experts", "on_numpy", "build_on_numpy", "overwriting"])
def test_an_ignored_option_is_named(name):
    target = way(name, ("if limit is not None", "if False"))
    assert Judge(target)(GIVEN.replace(swiglu_limit=0.25)).failure.summary == "swiglu_limit is ignored"


def test_a_builder_is_called_once_for_a_case_and_may_change_its_weights():
    calls = []

    def counting(w1, w2):
        calls.append("build")
        layer = way("build")(w1.clone(), w2, None)
        w1.zero_()
        return lambda hidden_states, topk_weights, topk_ids: (
            calls.append("call") or layer(hidden_states, topk_weights, topk_ids)
        )

    judge = Judge(counting)
    calls.clear()
    assert judge(GIVEN).outcome == "passed"
    assert calls == ["build", "call", "call", "call"]


def test_a_function_may_build_a_grouped_gemm():
    gemm = function("grouped_gemm", file="stages.py")

    def build(w, w_scale, block_shape):
        def multiply(x, group_sizes, x_scale, out_dtype):
            given = {"x_scale": x_scale, "w_scale": w_scale, "block_shape": block_shape}
            unused = dict.fromkeys(["bias", "weight_bits", "group_size", "w_zp"])
            return gemm(x, w, group_sizes, out_dtype=out_dtype, **given, **unused)

        return multiply

    judge = Judge(build)
    assert {(case.op, case.format, judge(case).outcome) for case in judge.cases(3)} == {
        ("grouped_gemm", "fp8", "passed")
    }


def test_what_the_built_layer_names_decides_the_cases():
    def from_logits(w1, w2, top_k):
        return lambda hidden_states, router_logits, out_dtype: None

    space = Judge(from_logits).space
    assert (space.limits["routing"], space.reaches("out_dtype", "fp32")) == (("logits",), True)
    space = Judge(way("build")).space
    assert (space.limits["routing"], space.reaches("out_dtype", "fp32")) == (("given",), False)


def test_a_builder_that_refuses_narrow_layers_is_still_read():
    def wide(w1, w2):
        if w1.shape[2] % 128 or w1.dtype != torch.bfloat16:
            raise NotImplementedError("bf16 in whole tiles")
        return way("build")(w1, w2, None)

    assert Judge(wide)(GIVEN.replace(hidden=128, dtype="bf16")).outcome == "passed"


def test_an_input_may_change_only_if_that_is_declared():
    undeclared = declaring(
        way("overwriting", ("    hidden_states.copy_(", "    return hidden_states.copy_("))
    )
    assert Judge(undeclared)(GIVEN).failure.summary == "it changed hidden_states"
    other = way("overwriting", ("hidden_states.copy_(", "topk_weights.mul_(1.5)\n    hidden_states.copy_("))
    assert Judge(other)(GIVEN).failure.summary == "it changed topk_weights"
    assert Judge(way("overwriting"))(GIVEN.replace(row_padding=8, claim="token_order")).outcome == "passed"


@pytest.mark.skipif(DEVICE != "cpu", reason="NumPy shares only a CPU tensor's memory")
def test_numpy_keeps_the_guards_on_inputs_and_on_the_dtype():
    changing = way("on_numpy", ("    return out.astype", "    x *= 2\n    return out.astype"))
    assert Judge(changing)(GIVEN).failure.summary == "it changed hidden_states"
    wide = way("on_numpy", ("out.astype(x.dtype)", "out"))
    assert "has dtype torch.float32" in Judge(wide)(GIVEN).failure.summary


def test_numpy_gets_bf16_only_on_request():
    assert not Judge(way("on_numpy")).space.reaches("dtype", "bf16")
    judge = Judge(declaring(way("on_numpy"), arrays="numpy", dtype="bf16"))
    assert judge(GIVEN.replace(dtype="bf16")).outcome == "passed"


def test_tied_fields_are_equal_and_still_vary():
    ties = {"logits_dtype": {"same_as": "dtype"}, "intermediate": {"same_as": "hidden", "multiple_of": 8}}
    judge = Judge(declaring(function("in_fp32"), **ties))
    cases = list(judge.cases(60))
    assert {(each.dtype, each.logits_dtype) for each in cases} == {
        (each,) * 2 for each in ("fp32", "fp16", "bf16")
    }
    assert all(each.hidden == each.intermediate and each.hidden % 8 == 0 for each in cases)
    assert len({each.hidden for each in cases}) > 5
    assert judge.space.why_unsupported(SMALL.replace(dtype="bf16")) == "logits_dtype is the same as dtype"


@pytest.mark.parametrize(
    ("target", "words"),
    [
        (lambda w1, w2: w1, "must return the layer to call, not a Tensor"),
        (lambda w1, w2: 1 / 0, "builds no plain layer.*ZeroDivisionError"),
        (
            lambda w1, w2, topk_weights, topk_ids: lambda hidden_states: None,
            "topk_ids changes with each call",
        ),
        (lambda w1, w2: lambda hiden_states, topk_weights, topk_ids: None, "hiden_states.*hidden_states"),
        (type("Plain", (), {"__init__": lambda self, w1, w2: None}), "Plain cannot be called"),
        (declaring(way("build"), claims=["weight_updates"]), "a built layer owns its weights"),
        (declaring(way("on_numpy"), arrays="cupy"), "cupy.*numpy"),
        (declaring(way("on_numpy"), arrays="numpy", claims=["compile"]), "torch tensors only"),
        (declaring(function("in_fp32"), logits_dtype={"same_as": "hidden"}), "same_as for logits_dtype"),
        (declaring(function("in_fp32"), activation={"same_as": "dtype"}), "only sizes and float dtypes"),
    ],
)
def test_a_declaration_that_makes_no_sense_is_named(target, words):
    with pytest.raises(InvalidInput, match=words):
        target_of(target, DEVICE)


@pytest.mark.parametrize("name", ["on_numpy", "overwriting"])
def test_copies_are_never_timed(name):
    refusal = choose_function([target_of(way(name), DEVICE).signature], parse_cell("qwen3-30b:bf16:1:even"))
    assert "through copies" in refusal.reason


@pytest.mark.parametrize("name", ["build_on_numpy", "overwriting"])
def test_a_finding_becomes_a_script_that_passes_once_it_is_fixed(tmp_path, name):
    write_target(tmp_path, ("if limit is not None", "if False"), file="ways.py")
    options = ["--target", f"kernel.py:{name}"]
    store(tmp_path / "case.json", CASE_FORMAT, CaseFile(case=GIVEN.replace(swiglu_limit=0.25)))
    ran = moehunt(tmp_path, "replay", "case.json", *options, "--script", "--out", "report")
    assert ran.code == 1, ran
    assert ("memory guards that cannot apply to NumPy" in ran.out) == ("numpy" in name)
    (script,) = tmp_path.glob("report/scripts/*.py")
    for code in (1, 0):
        done = subprocess.run([sys.executable, "-B", script], cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == code, done
        write_target(tmp_path, file="ways.py")
