"""The strategy, the reference and the judge, as a user's tests call them."""

import sys
from importlib import import_module

import pytest
import torch
from hypothesis import Phase, example, given, settings
from hypothesis.errors import FailedHealthCheck
from support import DEVICE, SMALL, edited, function

from moehunt.harness.testing import Case, InvalidInput, assert_correct, cases, inputs, reference
from moehunt.reports.records.contracts import PinnedContract, PinnedFunction, PinnedPath, save_contract

GIVEN = SMALL.replace(routing="given")
RIGHT = function("minimal")
PHASES = (Phase.explicit, Phase.generate, Phase.shrink)
briefly = settings(deadline=None, max_examples=12, database=None, derandomize=True, phases=PHASES)


def refuses(hidden_states, w1, w2, topk_weights, topk_ids):
    raise NotImplementedError("no card for this")


@pytest.mark.parametrize("name", ["in_fp32", "fp8"])
def test_a_correct_function_passes(name):
    layer, passed = function(name), []

    @briefly
    @given(cases(layer, dtype=torch.float32, tokens=range(1, 9)))
    def test(case):
        assert_correct(layer, case)
        passed.append(case)

    test()
    assert len(passed) == 12
    assert {case.dtype for case in passed} == {"fp32"} and max(case.tokens for case in passed) <= 8


def test_a_bug_shrinks_to_one_number_and_is_named():
    layer = function("like_a_kernel", ("if limit is not None", "if False"))

    @briefly
    @given(cases(layer, dtype="fp32", swiglu_limit=[None, 0.5], activation="silu", hidden_values="normal"))
    def test(case):
        assert_correct(layer, case)

    with pytest.raises(AssertionError, match=r"^dropped option: swiglu_limit is ignored") as raised:
        test()
    again = eval(str(raised.value).partition("@example")[2].partition("\n")[0], {"Case": Case})
    assert (again.tokens, again.experts, again.top_k, again.swiglu_limit) == (1, 1, 1, 0.5)
    assert again.hidden * again.intermediate <= 4


def test_the_reference_is_the_formula_on_the_inputs():
    case = GIVEN.replace(dtype=torch.bfloat16, row_padding=3)
    named = inputs(case)
    assert named.keys() == inputs(case, RIGHT).keys()
    assert (named["w1"].dtype, named["hidden_states"].stride(0)) == (torch.bfloat16, 35)
    x, w1, w2, weights = (named[name].double() for name in ("hidden_states", "w1", "w2", "topk_weights"))
    gate, up = torch.einsum("th,tknh->tkn", x, w1[named["topk_ids"]]).chunk(2, -1)
    formula = torch.einsum("tk,tkn,tkhn->th", weights, gate * gate.sigmoid() * up, w2[named["topk_ids"]])
    torch.testing.assert_close(reference(case), formula, rtol=1e-12, atol=1e-12)


def test_inputs_are_what_the_function_names():
    layer, case = function("in_fp32"), SMALL.replace(renormalize=True, swiglu_limit=0.5)
    torch.testing.assert_close(layer(**inputs(case, layer)), reference(case).float())


def test_a_case_that_was_not_judged_is_no_pass():
    with pytest.raises(AssertionError, match="not judged: refused: no card for this"):
        assert_correct(refuses, GIVEN)
    with pytest.raises(AssertionError, match="not judged: refused: it does not take routing=logits"):
        assert_correct(RIGHT, SMALL)
    with pytest.raises(AssertionError, match="not judged: the error budget exceeds the output"):
        underflowing = {"dtype": "fp16", "hidden_values": "tiny_rows", "weight_values": "small"}
        assert_correct(RIGHT, GIVEN.replace(tokens=1, seed=2, **underflowing))

    def test(case):
        assert_correct(refuses, case)

    tiny = cases(tokens=1, experts=1, hidden=1, intermediate=1)
    with pytest.raises(FailedHealthCheck, match="filter"):
        briefly(given(tiny)(test))()
    with pytest.raises(AssertionError, match="not judged"):
        briefly(example(GIVEN)(given(tiny)(test)))()


def test_a_rounding_is_a_finding_until_it_is_pinned(tmp_path, monkeypatch):
    cast = ("topk_weights[tokens, choices, None]", "topk_weights[tokens, choices, None].to(dtype)")
    (tmp_path / "casting.py").write_text(edited(cast))
    monkeypatch.syspath_prepend(tmp_path)
    layer, case = import_module("casting").minimal, GIVEN.replace(dtype="bf16")
    with pytest.raises(AssertionError, match="the routing weights are cast to bf16"):
        assert_correct(layer, case)
    paths = {"cpu": {"bf16": PinnedPath(case, {"routing_weights": "bf16"})}}
    contract = PinnedContract({"minimal": PinnedFunction((), paths)})
    save_contract(contract, tmp_path / "casting.minimal.contract.json")
    assert_correct(layer, case)
    del sys.modules["casting"]


def test_torchs_defaults_stay_the_users():
    expected = reference(GIVEN)
    torch.set_default_dtype(torch.bfloat16)
    try:
        assert_correct(RIGHT, GIVEN)
        assert torch.equal(reference(GIVEN), expected) and expected.device.type == DEVICE
        assert torch.get_default_dtype() is torch.bfloat16
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: cases(RIGHT, dtpye="bf16"), "did you mean 'dtype'"),
        (lambda: cases(RIGHT, renormalize=True), "takes no case with renormalize=True"),
        (lambda: cases(RIGHT, dtype=[]), "a value or a list"),
        (lambda: cases(3), "not int"),
        (lambda: cases(device="gpu"), "use cpu, cuda"),
        (lambda: cases(device=0), "use cpu, cuda"),
        (lambda: assert_correct(RIGHT, {"tokens": 1}), "not dict"),
        (lambda: reference(SMALL.replace(top_k=9)), "top_k is at most experts"),
        (lambda: reference(SMALL.replace(tokens=10**12)), "tokens cannot be"),
        (lambda: inputs(SMALL, RIGHT), "does not take routing=logits"),
        (lambda: inputs(SMALL.replace(family="mixtral", routing="router", renormalize=True)), "a checkpoint"),
    ],
)
def test_a_bad_argument_is_one_kind_of_error(call, words):
    with pytest.raises(InvalidInput, match=words):
        call()
