"""What a script's `main` does for each kind of finding, and the values that it needs for that."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from moehunt.cases.tensors.problem import TORCH_DTYPES, Problem
from moehunt.harness.execute.reproducer import answers
from moehunt.harness.jobs import CheckJob, Script
from moehunt.harness.judge.claims import CLAIMS
from moehunt.harness.judge.compare import compare
from moehunt.harness.judge.raised import Refused

_REPEATS = 50  # for a race, or a finding that did not show every time
# For these the target is called first. If it is wrong on zeroed memory too, its script needs no poison.
TRIED_CHECKS = ("exception", "finite", "budget", "rms", "mean", "rounding", "contract")


@dataclass
class Plan:
    steps: list[str]
    tables: dict[str, tuple[str, dict[str, Any]]] = field(default_factory=dict)  # by name, with a docstring
    imports: str = ""


def plan(
    job: CheckJob, script: Script, problem: Problem, outputs: Sequence[Tensor] | None, *, atomics: bool
) -> Plan:
    """`outputs`: what the target gave on zeroed memory, if it was tried and gave any."""
    if script.failure.check == "damage":
        return Plan(["check_refusal(ranks)"])
    found = _plan(job, script, problem, outputs, atomics)
    if script.flaky:
        loop = f"for _ in range({_REPEATS}):  # it does not show every time"
        found.steps = [loop, *(f"    {step}" for step in found.steps)]
    found.steps[:0] = ["with under_test():", "    layer = ranks()"]
    device = problem.target_device.partition(":")[0]
    kind = [list(problem.hidden_states.shape), TORCH_DTYPES[problem.out_dtype], device]
    found.tables["right"] = (
        "From the layer in float64. `allowed` is what correct roundings can add on these inputs.",
        {"kind": kind} | answers.right_answers(problem),
    )
    return found


def _plan(
    job: CheckJob, script: Script, problem: Problem, outputs: Sequence[Tensor] | None, atomics: bool
) -> Plan:
    check, values = script.failure.check, "check_values(outputs, **right())"
    called = ["outputs = call(layer, inputs())", values]
    if check in ("rms", "mean", "rounding", "contract") and outputs is None:
        raise Refused("the target gives no output to study")
    if check in ("rms", "mean") and outputs:
        table = "Correct roundings add noise of this deviation, and at most `bound` that is not noise."
        return Plan(
            [*called, "check_noise(outputs, **noise())"], {"noise": (table, answers.noise(problem, outputs))}
        )
    if check in ("rounding", "contract") and outputs:
        pinned = job.rounding.pinned if job.rounding else None
        table = "The layer in float64, rounded only at the steps listed. The true list gives the same bits."
        emulated = answers.emulations(problem, outputs, script.failure.rounds, pinned)
        return Plan(
            [*called, "check_rounding(outputs[0], **emulations())"], {"emulations": (table, emulated)}
        )
    if check == "claim":
        test = f"ClaimTest(layer, inputs(), right(), experts={job.case.experts}, atomics={atomics})"
        name = CLAIMS[str(job.case.claim)][1].__name__
        imports = f"from moehunt.harness.judge.claims import {name}"
        return Plan([*called, f"check_claim({name}, {test})"], imports=imports)
    if check == "inputs":
        steps = [
            "arguments = inputs()",
            "outputs = call(layer, arguments)",
            "check_inputs(arguments, inputs())",
        ]
        return Plan([*steps, values])
    if script.failure.kind == "nondeterminism":
        calls = f"calls = [call(layer, inputs()) for _ in range({_REPEATS})]"
        return Plan([calls, "check_same_bits(calls)", "check_values(calls[0], **right())"])
    if check in ("repeat", "bounds", "crash", "hang") or (
        outputs and compare(problem, outputs).error_ratio <= 1
    ):
        loop = ["calls = []", "for outputs in poisoned_calls(layer, inputs()):", f"    {values}"]
        return Plan([*loop, "    calls.append(outputs)", *["check_same_bits(calls)"] * (not atomics)])
    twice = "for _ in range(2):  # the second call may meet what the first one kept"
    return Plan([twice, "    check_values(call(layer, inputs()), **right())"])
