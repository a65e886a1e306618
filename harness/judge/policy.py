"""Check 5: which roundings are findings, by default or under a pinned contract."""

import math
from typing import NamedTuple

import torch

from moehunt.cases.tensors.problem import Problem, dtype_of
from moehunt.harness.jobs import RoundingQuery
from moehunt.harness.judge.fingerprint import FITS, ROUTING_STEPS, RoundingSearch
from moehunt.reference.arithmetic.emulation import NUMBER_FORMATS
from moehunt.reports.records.contracts import Rounding
from moehunt.reports.records.findings import Failure
from moehunt.reports.render.text import contract_text

# One contract clearly beats another that misses twice as many bits and 5% of all more: the measured gap
# between the true contract and the runner-up is 16% and more up to hidden 512.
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
}


class Reading(NamedTuple):
    rounding: Rounding | None  # None: no contract fits
    hint: Rounding | None
    failure: Failure | None


def judge_rounding(reader: RoundingSearch, question: RoundingQuery) -> Reading:
    hints = question.hints if question.pinned is None else (question.pinned, *question.hints)

    def innocent(step: str, how: str) -> bool:
        accepted = question.accepted is None or (step, how) in question.accepted
        return accepted or policy_violation(step, how, reader.problem) is None

    best = reader.read(hints)
    if question.pinned is not None:
        return _against_pin(reader, question.pinned, best)
    if reader.share(best) < FITS:
        return Reading(None, None, None)
    hint = {step: how for step, how in (hints[0] if hints else {}).items() if step not in reader.steps} | best
    if all(innocent(*each) for each in best.items()):
        return Reading(best if hints else reader.pruned(best), hint, None)
    best, rival = reader.pruned(best), reader.read([best, *hints], innocent)
    if not _clearly_beats(reader, best, rival):
        return (
            Reading(reader.pruned(rival), hint, None)
            if reader.share(rival) >= FITS
            else Reading(None, None, None)
        )
    step = next(step for step, how in best.items() if not innocent(step, how))
    failure = Failure(
        check="rounding",
        kind="cast",
        stage=stage_of(step),
        summary=str(policy_violation(step, best[step], reader.problem)),
        evidence=f"{reader.share(best):.0%} of the outputs match when rounding {contract_text(best)}\n"
        f"at most {reader.share(rival):.0%} do without {step}",
        site="truncation"
        if "truncated" in best[step]
        else stage_of(step)
        if step in ROUTING_STEPS or step.endswith("_scales")
        else step,
        rounds=best,
    )
    return Reading(best, hint, failure)


def _against_pin(reader: RoundingSearch, pinned: Rounding, best: Rounding) -> Reading:
    if reader.share(pinned) >= FITS and not _clearly_beats(reader, best, pinned):
        return Reading(pinned, pinned, None)
    evidence = f"{max(0, reader.share(pinned)):.0%} of the outputs match the pinned {contract_text(pinned)}"
    if reader.share(best) < FITS:
        summary = "the pinned rounding no longer fits, and no other does"
        return Reading(
            None,
            None,
            Failure(
                check="contract", kind="changed rounding", summary=summary, evidence=evidence, site="unread"
            ),
        )
    if not _clearly_beats(reader, best, pinned):
        return Reading(pinned, pinned, None)
    best = reader.pruned(best)
    added = [step for step, how in best.items() if pinned.get(step) != how]
    changes = [f"{step} is now rounded to {best[step]}" for step in added]
    changes += [f"{step} is no longer rounded" for step in pinned if step not in best]
    first = next(iter([*added, *(step for step in pinned if step not in best)]))
    failure = Failure(
        check="contract",
        kind="cast" if added else "changed rounding",
        stage=stage_of(first),
        summary="; ".join(changes),
        evidence=f"{evidence}\n{reader.share(best):.0%} match under {contract_text(best)}",
        site=stage_of(first),
    )
    return Reading(best, best, failure)


def narrow_cast(reader: RoundingSearch) -> tuple[str, str] | None:
    """The first rounding to a narrower format than the layer's, if such roundings make the output's error."""
    if reader.outputs < _FEWEST_EXPLAINED:
        return None
    bits = NUMBER_FORMATS[reader.problem.dtype].mantissa_bits
    for name in ("bf16", "tf32", "fp16"):
        if NUMBER_FORMATS[name].mantissa_bits >= bits:
            continue

        def ways(step: str, name: str = name) -> list[str]:
            if step.endswith("accumulator"):
                return [f"{name} every {block}" for block in reader.blocks(step)[:3]] * (name != "tf32")
            return [name, f"{name} truncated"] if name != "tf32" or step.startswith("gemm") else []

        found = reader.first_to_last(ways)
        noise = reader.fit(found).noise
        # A guess can lower the noise a little by chance. One that counts at least doubles it when taken back.
        needed = [
            step
            for step in found
            if reader.fit({key: found[key] for key in found if key != step}).noise > noise + math.log(2)
        ]
        # tf32 has fp16's mantissa, and differs from a cast in taking both of a product's operands.
        if len(needed) > (name == "tf32") and reader.fit(found).square < reader.fit({}).square * _EXPLAINED:
            return needed[0], found[needed[0]]
    return None


def stage_of(step: str) -> str:
    return next((stage for stage, steps in _STAGES.items() if step.startswith(steps)), "combine")


def _clearly_beats(reader: RoundingSearch, one: Rounding, other: Rounding) -> bool:
    return 1 - reader.share(other) >= CLEAR_RATIO * (1 - reader.share(one)) + CLEAR_GAP


def policy_violation(step: str, how: str, problem: Problem) -> str | None:
    """What the default policy has against a rounding."""
    name = how.partition(" ")[0]
    if "truncated" in how:
        return f"{step} is truncated to {name}, not rounded to nearest"
    if step.endswith("accumulator"):
        return f"{step.removesuffix('_accumulator')} accumulates in {name}"
    if step.endswith("_scales"):
        parts = problem.layer.experts[0].down.parts | problem.layer.experts[0].up.parts  # type: ignore[operator]
        wide = any(parts[each].dtype == torch.float32 for each in parts.keys() & {"weight_scale", "scales"})
        return f"the fp32 weight scales are cast to {name}" if wide else None
    if step not in ROUTING_STEPS:
        return None
    given = (
        each
        for each in (problem.topk_weights, problem.router_logits, problem.hidden_states)
        if each is not None
    )
    came_in = dtype_of(next(given))
    if NUMBER_FORMATS[name].mantissa_bits >= NUMBER_FORMATS[came_in].mantissa_bits:
        return None
    what = "routing weights" if step.endswith("weights") else step.replace("_", " ")
    return f"the {what} are cast to {name}, though routing came in {came_in}".replace("sum are", "sum is")
