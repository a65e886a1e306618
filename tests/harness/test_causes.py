"""A failure that comes from a stride or from a masked load says which."""

from functools import wraps

import pytest
import torch
import triton
import triton.language as tl
from support import DEVICE, SMALL, Judge, function

GIVEN = SMALL.replace(routing="given", tokens=2, top_k=3, hidden=8, intermediate=8)
MINIMAL = function("minimal")
on_the_interpreter = pytest.mark.skipif(DEVICE != "cpu", reason="only the interpreter poisons masked lanes")


@pytest.mark.parametrize("name", ["hidden_states", "router_logits"])
@pytest.mark.parametrize("how", ["as if dense", "view"])
def test_a_stride_finding_names_the_input(name, how):
    def layer(hidden_states, w1, w2, router_logits, top_k):
        given = {"hidden_states": hidden_states, "router_logits": router_logits}
        x = given[name]
        given[name] = x.view(-1).view_as(x) if how == "view" else x.as_strided(x.shape, (x.shape[1], 1))
        weights, ids = given["router_logits"].softmax(1).topk(top_k)
        return MINIMAL(given["hidden_states"], w1, w2, weights, ids)

    assert Judge(layer)(SMALL).outcome == "passed"
    failure = Judge(layer)(SMALL.replace(row_padding=3)).failure
    assert f"only when the rows of {name} are not contiguous" in failure.summary + failure.evidence
    assert failure.code == ("exception" if how == "view" else f"stride:{name}")


def test_another_bug_on_padded_rows_is_not_blamed_on_a_stride():
    swapped = function("minimal", ("gate, up = y.chunk", "up, gate = y.chunk"))
    assert Judge(swapped)(GIVEN.replace(row_padding=3)).failure.code == "gate_up_swapped"


@triton.jit
def _combine(parts, order, out, K, H: tl.constexpr, BY_INDEX: tl.constexpr):
    token, k, column = tl.program_id(0), tl.arange(0, 4), tl.arange(0, H)
    harmless = tl.load(order + k, mask=k < K)
    slot = harmless if BY_INDEX else k
    rows = parts + (token * K + slot[:, None]) * H + column[None, :]
    if BY_INDEX:  # noqa: SIM108 (the load needs a line of its own)
        values = tl.where(k[:, None] < K, tl.load(rows), 0.0)
    else:
        values = tl.load(rows, mask=k[:, None] < K)  # the culprit
    tl.store(out + token * H + column, tl.sum(values, 0))


def combining(*, by_index=False, factor=1, **supports):
    def layer(hidden_states, w1, w2, topk_weights, topk_ids):
        slots = zip(topk_weights.split(1, 1), topk_ids.split(1, 1), strict=True)
        parts = torch.stack([MINIMAL(hidden_states, w1, w2, *each) for each in slots], 1)
        out = torch.empty_like(hidden_states)
        _combine[(len(out),)](parts, torch.arange(3), out, 3, out.shape[1], by_index)
        return out * factor

    layer.supports = supports
    return layer


def line_of(text):
    with open(__file__) as file:  # noqa: PTH123
        return next(number for number, line in enumerate(file, 1) if text in line)


@on_the_interpreter
def test_poison_in_the_output_names_its_load():
    failure = Judge(combining())(GIVEN).failure
    assert (failure.check, failure.kind) == ("finite", "memory")
    assert f"test_causes.py:{line_of('# the culprit')} has no `other`" in failure.summary
    assert "zero_masked_loads" in failure.evidence


@on_the_interpreter
def test_poison_in_an_address_names_its_load():
    failure = Judge(combining(by_index=True))(GIVEN).failure
    assert (failure.check, f"test_causes.py:{line_of('harmless = ')} has" in failure.evidence) == (
        "bounds",
        True,
    )


@triton.jit
def _add_square(zeros, out):
    k = tl.arange(0, 4)
    left = tl.load(zeros + k, mask=k < 3)  # one factor
    right = tl.load(zeros + k, mask=k < 3)
    tl.store(out, tl.load(out) + tl.sum(left.to(tl.float32) * right.to(tl.float32)))


@on_the_interpreter
def test_poison_that_needs_two_loads_names_one():
    @wraps(MINIMAL)
    def layer(*arguments, **named):
        out = MINIMAL(*arguments, **named)
        _add_square[(1,)](torch.zeros(3, dtype=torch.int8), out)
        return out

    assert f"test_causes.py:{line_of('# one factor')} has" in Judge(layer)(GIVEN).failure.summary


@on_the_interpreter
def test_a_kernel_may_count_on_zeros_and_is_still_judged():
    assert Judge(combining(zero_masked_loads=True))(GIVEN).outcome == "passed"
    assert Judge(combining(zero_masked_loads=True, factor=2))(GIVEN).failure.check == "budget"
    assert Judge(combining(factor=2))(GIVEN).failure.code == "finite"  # zeros would not make it right


@pytest.mark.parametrize(
    ("code", "score"),
    [
        ("sigmoid_by_tanh", lambda logits, bias: (logits / 2).tanh() / 2 + 0.5),
        ("bias_subtracted_again", lambda logits, bias: logits.sigmoid() + bias - bias),
    ],
)
def test_small_scores_that_lose_their_precision_are_named_in_a_layer(code, score):
    def layer(
        hidden_states, w1, w2, router_logits, top_k, scoring_func, renormalize, e_score_correction_bias
    ):
        weights = score(router_logits, e_score_correction_bias)  # every expert is chosen
        gate, up = torch.einsum("th,eih->tei", hidden_states, w1).chunk(2, 2)
        weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
        return torch.einsum("tei,ehi,te->th", torch.nn.functional.silu(gate) * up, w2, weights)

    case = SMALL.replace(top_k=4, scoring_func="sigmoid", renormalize=True, e_score_correction_bias="large")
    judge = Judge(layer)
    assert judge(case.replace(logit_values="negative"), suspect=code).failure.code == code
    # It is no name for an error of a few percent in large scores.
    wrong = Judge(wraps(layer)(lambda *arguments, **named: layer(*arguments, **named) * 1.02))
    assert wrong(case, suspect=code).failure.code == "budget"
