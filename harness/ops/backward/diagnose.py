"""The mistake that explains a wrong gradient: missing, detached, scaled, transposed, or a term left out."""

import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import NamedTuple, Protocol

import torch
from msgspec import structs
from torch import Tensor

from moehunt.cases.case import Case
from moehunt.cases.fields import active_options
from moehunt.cases.ops import FROZEN
from moehunt.cases.ranks import tokens_by_rank
from moehunt.harness.judge.op import DROPPED, STALE, Op
from moehunt.harness.ops.backward.compare import GradientErrors
from moehunt.harness.ops.layer.across_ranks import COMMUNICATION, on_rank
from moehunt.harness.ops.layer.op import LayerOp
from moehunt.harness.targets.autograd import EARLIER
from moehunt.reference.stages.routing import normalizes
from moehunt.reports.records.findings import CAST, Failure

_MISSING, _LEFT_OUT = "missing gradient", "term left out"
_FEWEST_SCALED = 8  # elements; some factor would fit fewer by chance
# Those of the forward's mistakes that a backward pass can make by itself, and that keep every shape.
_OWN_MISTAKES = ("ignored:swiglu", "ignored:activation", "ignored:renormalize", "activation:", "reused:")


class Errors(Protocol):
    def __call__(self, gradient: Tensor, mistake: str = "", forward: Op | None = None) -> GradientErrors:
        """Of the failed gradient, against a reference with this `mistake`, or for another `forward` op."""


class _Candidate(NamedTuple):
    code: str  # stored in users' files, so it never changes
    kind: str
    summary: str  # what follows "the gradient of NAME"
    errors: Callable[[], GradientErrors] | None = None  # None: it is already known to fit


def named_mistake(failure: Failure, forward: Op, gradients: Mapping[str, Tensor], errors: Errors) -> Failure:
    """`failure`, named after the first mistake that reproduces its gradient."""
    for each in _candidates(failure, forward, gradients, errors):
        fit = each.errors and each.errors()
        if fit is None or (fit.error_ratio <= 1 and fit.conclusive):
            summary = f"the gradient of {failure.gradient} {each.summary}"
            code = f"gradient:{each.code}"
            return structs.replace(failure, code=code, kind=each.kind, summary=summary, mistake=summary)
    return failure


def _candidates(
    failure: Failure, forward: Op, gradients: Mapping[str, Tensor], errors: Errors
) -> Iterator[_Candidate]:
    name, case = failure.gradient, forward.case
    got, plain = gradients[name], errors(gradients[name])
    if plain.wrong_only_at_zeros and (unused := _UNUSED.get(name)):
        yield _Candidate(f"not_zero:{name}", "unused gradient", f"is not 0 for {unused}")
    if failure.check == "finite":
        return
    if case.rank_tokens and got.any():
        yield from _across_ranks(name, got, forward, errors)
    if not got.any():
        if len(gradients) > 1 and not any(each.any() for each in gradients.values()):
            yield _Candidate("detached:output", _MISSING, "is missing, as all are: the output is detached")
        if name in FROZEN["routing"]:
            yield _Candidate("detached:routing", _MISSING, "is missing: the routing weights are detached")
        yield _Candidate(f"missing:{name}", _MISSING, "is missing: it is None or 0")
    if case.grad_schedule == "accumulation":
        summary = "replaces the existing one, and is not added to it"
        yield _Candidate("overwritten", STALE, summary, partial(errors, got.double() * (1 + EARLIER)))
    if case.grad_layout == "transposed":
        summary = "comes from grad_output read without its strides"
        yield _Candidate("stride:grad_output", "layout", summary, partial(errors, got, "strides"))
    if got.dim() > 1 and min(got.shape[-2:]) > 1:
        transposed = got.flatten(-2).unflatten(-1, got.shape[:-3:-1]).mT
        yield _Candidate(f"transposed:{name}", "layout", "is transposed", partial(errors, transposed))
    if name in ("w1", "w1_bias", "gate_up") and case.spec.activation.gated:
        swapped = torch.cat(got.chunk(2, dim=1)[::-1], 1)
        yield _Candidate("gate_up_swapped", "layout", "has gate and up swapped", partial(errors, swapped))
    factor = plain.overlap / plain.square if plain.square else 0.0
    if factor and math.isfinite(factor) and got.count_nonzero() >= _FEWEST_SCALED:
        summary = f"is {factor:.3g} times the right one"
        if case.routed_scaling_factor != 1 and abs(factor * case.routed_scaling_factor - 1) < 0.02:
            summary += ": it lacks routed_scaling_factor"
        yield _Candidate(f"scaled:{name}", "scale", summary, partial(errors, got.double() / factor))
    for code, summary in _terms(case, name):
        yield _Candidate(f"left_out:{code}", _LEFT_OUT, summary, partial(errors, got, code))
    for each in (each for each in forward.mistakes() if each.code.startswith(_OWN_MISTAKES)):
        kind = each.kind if each.kind != DROPPED else _LEFT_OUT
        summary = f"is that of a pass in which {each.summary}"
        yield _Candidate(each.code, kind, summary, partial(errors, got, "", each.op))
    if name in FROZEN["weights"] and case.dtype != "fp32":
        summary = f"errs as a sum over rows does that is held in {case.dtype}"
        yield _Candidate(f"narrow_sum:{case.dtype}", CAST, summary, partial(errors, got, "narrow_sum"))


def _across_ranks(name: str, got: Tensor, forward: Op, errors: Errors) -> Iterator[_Candidate]:
    assert isinstance(forward, LayerOp)
    size, counts = forward.case.ep_size, tokens_by_rank(forward.case)
    for code, verb, factor in (("scaled", "scaled", size), ("averaged", "divided", 1 / size)):
        summary = f"is {verb} by the number of ranks"
        yield _Candidate(
            f"ranks_{code}:{name}", COMMUNICATION, summary, partial(errors, got.double() / factor)
        )
    if name in forward.per_token():
        own = (
            errors(got, "", LayerOp(forward.case, on_rank(forward.problem, rank, size))).wrong_rows.split(
                counts
            )[rank]
            for rank in range(size)
        )
        if not any(wrong.any() for wrong in own):
            summary = "is not reduced: each rank has only its own experts' terms"
            yield _Candidate(f"ranks_not_reduced:{name}", COMMUNICATION, summary)


_UNUSED = dict.fromkeys(("w1", "w2", "w1_bias", "w2_bias", "w", "bias"), "an expert that has no rows")
_UNUSED |= dict.fromkeys(("topk_weights", "expert_outputs"), "a slot that is empty or not local")


def _terms(case: Case, name: str) -> Iterator[tuple[str, str]]:
    """The terms that this case has, each with its code in the reference and its summary."""
    spec, options = case.spec, active_options(case)
    has_experts, is_input = case.op in ("layer", "activation"), name == "hidden_states" and case.op == "layer"
    is_routing = name in FROZEN["routing"] or (is_input and case.routing == "router")
    scores = is_routing and name != "topk_weights"
    terms = {
        "router": (
            is_input and case.routing == "router",
            "lacks the router's term: the weights are detached",
        ),
        "renormalization": (
            scores and normalizes(spec.routing),
            "takes the renormalizing sum for a constant",
        ),
        "softmax_sum": (
            scores and spec.routing.score not in ("sigmoid", "sqrtsoftplus"),
            "takes the softmax's sum for a constant",
        ),
        "w2_bias": (is_routing and "w2_bias" in options, "lacks the term of w2_bias"),
        "routing_weights": (
            case.op == "layer" and name not in FROZEN["routing"],
            "lacks the routing weights",
        ),
        "clamp": (has_experts and "swiglu_limit" in options, "passes through the clamp"),
        "activation_slope": (has_experts and spec.activation.gated, "lacks the slope of the gate's sigmoid"),
        "shared_expert": (is_input and "shared_experts" in options, "lacks the shared expert's term"),
        "shared_gate": (is_input and "shared_gate" in options, "lacks the shared gate's term"),
    }
    return ((code, summary) for code, (applies, summary) in terms.items() if applies)
