"""Which roundings are findings, by default or under a pinned contract."""

import math
from collections.abc import Callable, Sequence
from typing import Protocol

import torch

from moehunt.cases.spec import DType
from moehunt.cases.tensors.problem import Problem, dtype_of
from moehunt.harness.jobs import RoundingQuery
from moehunt.harness.judge.op import RoundingReport
from moehunt.harness.ops.layer.rounding_search import FITS, ROUTING_STEPS, Allowed, RoundingSearch
from moehunt.reference.arithmetic.emulation import NUMBER_FORMATS
from moehunt.reports.records.contracts import Rounding
from moehunt.reports.records.findings import Failure
from moehunt.reports.render.text import contract_text

# A profile clearly beats another whose mismatch rate is at least twice its own plus 5%. The measured gap
# between the true profile and the runner-up is at least 16%, up to hidden 512.
CLEAR_RATIO, CLEAR_GAP = 2, 0.05
# A rounding explains an error if emulating it leaves a quarter of the RMS. A wrong guess adds to it.
_EXPLAINED = 1 / 16
# A wrong guess does so by chance about once in 4^(n - 1) on n outputs, and the search makes hundreds.
_FEWEST_EXPLAINED = 16
_STAGES = {
    "routing": (*ROUTING_STEPS, "router", "selection_bias"),
    "loading": ("gemm1_scales", "gemm2_scales", "dequantized_weights"),
    "quantizing": ("dequantized_inputs",),
    "gate and up": ("gemm1", "weighted_input"),
    "activation": (
        "gate_times_alpha",
        "sigmoid",
        "activation",
        "up_plus_beta",
        "product",
        "weighted_product",
    ),
    "down": ("gemm2",),
    "grouped_gemm": ("gemm_",),
}


class Search(Protocol):
    """What the policy needs of a search for a rounding profile, as `RoundingSearch` documents it."""

    @property
    def steps(self) -> list[str]: ...
    def best(self, hints: Sequence[Rounding], allowed: Allowed = ...) -> Rounding: ...
    def match_rate(self, rounding: Rounding) -> float: ...
    def pruned(self, rounding: Rounding) -> Rounding: ...


def judge_rounding(
    search: Search, query: RoundingQuery, violation: Callable[[str, str], str | None]
) -> RoundingReport:
    """A forbidden rounding is a failure only if it clearly fits better than the best profile without one."""
    hints = query.hints if query.pinned is None else (query.pinned, *query.hints)

    def allowed(step: str, how: str) -> bool:
        accepted = query.accepted is None or (step, how) in query.accepted
        return accepted or violation(step, how) is None

    best = search.best(hints)
    if query.pinned is not None:
        return _against_pin(search, query.pinned, best)
    if search.match_rate(best) < FITS:
        return RoundingReport(None, None, None)
    hint = {step: how for step, how in (hints[0] if hints else {}).items() if step not in search.steps} | best
    if all(allowed(*each) for each in best.items()):
        return RoundingReport(best if hints else search.pruned(best), hint, None)
    best, best_allowed = search.pruned(best), search.best([best, *hints], allowed)
    if not _clearly_beats(search, best, best_allowed):
        return (
            RoundingReport(search.pruned(best_allowed), hint, None)
            if search.match_rate(best_allowed) >= FITS
            else RoundingReport(None, None, None)
        )
    step = next(step for step, how in best.items() if not allowed(step, how))
    failure = Failure(
        check="rounding",
        kind="cast",
        stage=stage_of(step),
        summary=str(violation(step, best[step])),
        evidence=f"{search.match_rate(best):.0%} of the outputs match when rounding {contract_text(best)}\n"
        f"at most {search.match_rate(best_allowed):.0%} do without {step}",
        site=_site(step, best[step]),
        rounds=best,
    )
    return RoundingReport(best, hint, failure)


def _site(step: str, how: str) -> str:
    """What tells this finding from other roundings. A cast in routing or loading shows at several steps."""
    if "truncated" in how:
        return "truncation"
    return stage_of(step) if step in ROUTING_STEPS or step.endswith("_scales") else step


def _against_pin(search: Search, pinned: Rounding, best: Rounding) -> RoundingReport:
    if search.match_rate(pinned) >= FITS and not _clearly_beats(search, best, pinned):
        return RoundingReport(pinned, pinned, None)
    allows = f"rounding {contract_text(pinned)}" if pinned else "no rounding before the output"
    evidence = (
        f"the pin allows {allows}, but only {max(0, search.match_rate(pinned)):.0%} of the outputs match that"
    )
    if search.match_rate(best) < FITS:
        summary = "the pinned rounding no longer fits, and no other does"
        return RoundingReport(
            None,
            None,
            Failure(
                check="contract", kind="changed rounding", summary=summary, evidence=evidence, site="unread"
            ),
        )
    if not _clearly_beats(search, best, pinned):
        return RoundingReport(pinned, pinned, None)
    best = search.pruned(best)
    added = [step for step, how in best.items() if pinned.get(step) != how]
    changes = [f"{step} is now rounded to {best[step]}" for step in added]
    changes += [f"{step} is no longer rounded" for step in pinned if step not in best]
    first = next(iter([*added, *(step for step in pinned if step not in best)]))
    failure = Failure(
        check="contract",
        kind="cast" if added else "changed rounding",
        stage=stage_of(first),
        summary="; ".join(changes),
        evidence=f"{evidence}\n{search.match_rate(best):.0%} match under {contract_text(best)}",
        site=stage_of(first),
    )
    return RoundingReport(best, best, failure)


def narrow_cast(search: RoundingSearch) -> tuple[str, str] | None:
    """The first rounding to a narrower format than the layer's, if that explains the output's error."""
    if search.outputs < _FEWEST_EXPLAINED:
        return None
    bits = NUMBER_FORMATS[search.problem.dtype].mantissa_bits
    for name in ("bf16", "tf32", "fp16"):
        if NUMBER_FORMATS[name].mantissa_bits >= bits:
            continue

        def ways(step: str, name: str = name) -> list[str]:
            if step.endswith("accumulator"):
                return [f"{name} every {block}" for block in search.blocks(step)[:3] if name != "tf32"]
            return [name, f"{name} truncated"] if name != "tf32" or step.startswith("gemm") else []

        found = search.first_to_last(ways)
        noise = search.fit(found).noise
        # A guess can lower the noise a little by chance. Removing a real rounding at least doubles it.
        needed = [
            step
            for step in found
            if search.fit({key: found[key] for key in found if key != step}).noise > noise + math.log(2)
        ]
        # tf32 has fp16's mantissa, and differs from a cast in taking both operands of a GEMM.
        if len(needed) > (name == "tf32") and search.fit(found).square < search.fit({}).square * _EXPLAINED:
            return needed[0], found[needed[0]]
    return None


def stage_of(step: str) -> str:
    return next((stage for stage, steps in _STAGES.items() if step.startswith(steps)), "combine")


def _clearly_beats(search: Search, one: Rounding, other: Rounding) -> bool:
    return 1 - search.match_rate(other) >= CLEAR_RATIO * (1 - search.match_rate(one)) + CLEAR_GAP


def policy_violation(step: str, how: str, problem: Problem) -> str | None:
    """Why the default policy forbids this rounding in a layer, or None if it allows it."""
    parts = {**problem.layer.experts[0].down.parts, **problem.layer.experts[0].up.parts}
    wide = any(parts[each].dtype == torch.float32 for each in parts.keys() & {"weight_scale", "scales"})
    given = (problem.topk_weights, problem.router_logits, problem.hidden_states)
    return why_forbidden(step, how, dtype_of(next(each for each in given if each is not None)), wide)


def why_forbidden(step: str, how: str, came_in: DType, wide_scales: bool) -> str | None:
    """The default policy, where routing `came_in` this dtype. `wide_scales`: the weights' are fp32."""
    name = how.partition(" ")[0]
    if "truncated" in how:
        return f"{step} is truncated to {name}, not rounded to nearest"
    if step.endswith("accumulator"):
        return f"{step.removesuffix('_accumulator')} accumulates in {name}"
    if step.endswith("_scales"):
        return f"the fp32 weight scales are cast to {name}" if wide_scales else None
    if step not in ROUTING_STEPS:
        return None
    if NUMBER_FORMATS[name].mantissa_bits >= NUMBER_FORMATS[came_in].mantissa_bits:
        return None
    subject = {"score_sum": "score sum is", "logits": "logits are", "scores": "scores are"}
    return f"the {subject.get(step, 'routing weights are')} cast to {name}, though routing came in {came_in}"
