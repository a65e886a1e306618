"""A finding as one Python file. It is written in a worker, which has the target and may hold tensors."""

import re
import textwrap
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from torch import Tensor

from moehunt.cases.fields import describe
from moehunt.cases.files import write_atomically
from moehunt.cases.tensors.problem import Problem
from moehunt.harness.execute.reproducer.calls import call_source, reaching
from moehunt.harness.execute.reproducer.inlining import inlined
from moehunt.harness.execute.reproducer.literals import Literals, table
from moehunt.harness.execute.reproducer.plans import TRIED_CHECKS, plan
from moehunt.harness.jobs import LIBRARIES, CheckJob, Script
from moehunt.harness.judge.calls import check_output
from moehunt.harness.judge.poison import poisoned_allocations
from moehunt.harness.judge.raised import Failed, Refused
from moehunt.harness.targets.entry import Entry, Watch

Posing = Callable[[CheckJob], tuple[Problem, tuple[Path, int] | None]]

_CPU = '"cpu"'
_START = """
import sys
from base64 import b64decode
from importlib import import_module, util
from io import BytesIO
from pathlib import Path
from math import inf, nan
from moehunt.harness.execute.reproducer.startup import go_on_in_child, unable
sys.excepthook = unable
"""
_INTERPRETER = """
from moehunt.kernels import interpreter
# This was seen without a GPU, on Triton's interpreter as moehunt repairs it.
interpreter.enable()
"""
_HELPERS = """
# ---- The checks ----
from moehunt.harness.execute.reproducer.runtime import (
    call, call_earlier, check_refusal, check_values, of_layer, packed_file, padded, run,
    under_test, unpacked, with_routing_function, within, written,
)
from moehunt.harness.execute.reproducer.checks import (
    check_inputs, check_noise, check_rounding, check_same_bits, poisoned_calls,
)
from moehunt.harness.execute.reproducer.claims import ClaimTest, check_claim
"""
STAND_INS = {
    ("moehunt.harness.judge.claims", "ClaimTest"): ("moehunt.harness.execute.reproducer.claims", "ClaimTest"),
}


def write_script(job: CheckJob, script: Script, entries: Sequence[Entry], pose: Posing, watch: Watch) -> None:
    literals, entry, failure = Literals(), entries[job.function_index], script.failure
    problem, real = pose(job)
    used = dict.fromkeys(each.function_index for each in (job, *script.after))
    functions = {index: "target" if index == job.function_index else f"target_{index + 1}" for index in used}
    parts = [
        _START + "go_on_in_child()" * (failure.check in ("crash", "bounds")),
        "import torch" + _INTERPRETER * script.interpreted,
        "# ---- The call ----\n"
        + "\n".join(reaching(script.target, at, entries[at], name) for at, name in functions.items()),
        f'# ---- The case ----\nDEVICE = "{problem.target_device}"',
    ]
    steps = [f'torch.cuda.set_device("{problem.target_device}")'] * (":" in problem.target_device)
    for number, each in enumerate(script.after, 1):
        suffix = f"_before_{number}"
        parts.append(
            call_source(
                entries[each.function_index],
                each.case,
                *pose(each),
                literals,
                functions[each.function_index],
                suffix,
            )
        )
        steps.append(f"call_earlier(ranks{suffix}, inputs{suffix}())")
    parts.append(call_source(entry, job.case, problem, real, literals, "target"))
    is_tried = failure.check in TRIED_CHECKS and not script.after
    outputs = _on_zeroed_memory(entry, job, problem, real, watch) if is_tried else None
    checks = plan(job, script, problem, outputs, atomics=entry.signature.atomics)
    steps += checks.steps
    for name, (docstring, values) in checks.tables.items():
        lines = [f"{key}={literals.of(f'{name}.{key}', value, _CPU)}," for key, value in values.items()]
        parts.append(table(name, lines, docstring))
    if failure.check == "hang":
        steps = [
            f"with within({script.seconds * (1 + len(script.after)):g}):",
            *(f"    {step}" for step in steps),
        ]
    libraries = ", ".join(f'"{name}"' for name in script.environment if name in LIBRARIES)
    parts += [
        "def main():\n" + textwrap.indent("\n".join(steps), "    "),
        _HELPERS + checks.imports,
        literals.archive(script.path.with_suffix(".zip")),
        f'if __name__ == "__main__":\n    run(main, {libraries})',
    ]
    write_atomically(script.path, _heading(job, script) + inlined("\n\n".join(parts), STAND_INS))


def _on_zeroed_memory(
    entry: Entry, job: CheckJob, problem: Problem, real: tuple[Path, int] | None, watch: Watch
) -> list[Tensor] | None:
    """None if it raises, or returns something else."""
    with suppress(Failed, Refused), entry.ready(job.case, problem, watch, real) as ready:
        with watch("forward"), poisoned_allocations(0):
            outputs = [rank(ready.arguments) for rank in ready.ranks]
        for output in outputs:
            check_output(output, problem)
        return outputs
    return None


def _heading(job: CheckJob, script: Script) -> str:
    failure, environment = script.failure, dict(script.environment)
    writer = f"moehunt {environment.pop('moehunt')}"
    paragraphs = [
        f"{script.name}: {failure.summary}",
        script.note,
        f"Case: {describe(job.case)}",
        *(f"After a call with: {describe(each.case)}" for each in script.after),
        *(f"Seen: {line}" for line in failure.evidence.split("\n")[:1] if line),
        "With: " + ", ".join(f"{name} {value}" for name, value in environment.items()),
        "Run it with no arguments. It exits with 1 while the defect is there, with 0 once it is fixed, "
        f"and with 2 if it cannot tell. Written by {writer}.",
    ]
    text = "\n\n".join(textwrap.fill(each, 110) for each in paragraphs if each)
    return '"""' + re.sub(r'\\|"(?=")', r"\\\g<0>", text) + '\n"""\n\n'
