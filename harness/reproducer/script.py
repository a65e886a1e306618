"""A finding as one Python file. It is written in a worker, which has the target and may hold tensors."""

import re
import textwrap
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from torch import Tensor

from moehunt.cases.dimensions import describe
from moehunt.cases.jsonfile import write_atomically
from moehunt.cases.problem import Problem
from moehunt.harness.judge.calls import check_output
from moehunt.harness.judge.poison import poisoned_allocations
from moehunt.harness.judge.raised import Failed, Refused
from moehunt.harness.protocol import LIBRARIES, Request, Script
from moehunt.harness.reproducer.calls import call_source, reaching
from moehunt.harness.reproducer.inlining import inlined
from moehunt.harness.reproducer.literals import Literals, table
from moehunt.harness.reproducer.plans import TRIED_CHECKS, plan
from moehunt.harness.targets.entry import Entry, Watch

Posing = Callable[[Request], tuple[Problem, tuple[Path, int] | None]]

_CPU = '"cpu"'
_START = """
import sys
from base64 import b64decode
from importlib import import_module, util
from io import BytesIO
from pathlib import Path
from math import inf, nan
from moehunt.harness.reproducer.startup import go_on_in_child, unable
sys.excepthook = unable
"""
_INTERPRETER = """
from moehunt.kernels import interpreter
# This was seen without a GPU, on Triton's interpreter as moehunt repairs it.
interpreter.enable()
"""
_HELPERS = """
# ---- The checks ----
from moehunt.harness.reproducer.runtime import (
    call, call_earlier, check_refusal, check_values, of_layer, packed_file, padded, run,
    under_test, unpacked, with_routing_function, within, written,
)
from moehunt.harness.reproducer.checks import (
    check_inputs, check_noise, check_rounding, check_same_bits, poisoned_calls,
)
from moehunt.harness.reproducer.claims import ClaimTest, check_claim
"""
STAND_INS = {
    ("moehunt.harness.judge.claims", "ClaimTest"): ("moehunt.harness.reproducer.claims", "ClaimTest"),
}


def write_script(
    request: Request, script: Script, entries: Sequence[Entry], pose: Posing, watch: Watch
) -> None:
    literals, entry, failure = Literals(), entries[request.entry], script.failure
    problem, real = pose(request)
    used = dict.fromkeys(each.entry for each in (request, *script.after))
    functions = {index: "target" if index == request.entry else f"target_{index + 1}" for index in used}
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
            call_source(entries[each.entry], each.case, *pose(each), literals, functions[each.entry], suffix)
        )
        steps.append(f"call_earlier(ranks{suffix}, inputs{suffix}())")
    parts.append(call_source(entry, request.case, problem, real, literals, "target"))
    is_tried = failure.check in TRIED_CHECKS and not script.after
    outputs = _on_zeroed_memory(entry, request, problem, real, watch) if is_tried else None
    checks = plan(request, script, problem, outputs, atomics=entry.interface.atomics)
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
    write_atomically(script.path, _heading(request, script) + inlined("\n\n".join(parts), STAND_INS))


def _on_zeroed_memory(
    entry: Entry, request: Request, problem: Problem, real: tuple[Path, int] | None, watch: Watch
) -> list[Tensor] | None:
    """None if it raises, or returns something else."""
    with suppress(Failed, Refused), entry.ready(request.case, problem, watch, real) as ready:
        with watch("forward"), poisoned_allocations(0):
            outputs = [rank(ready.arguments) for rank in ready.ranks]
        for output in outputs:
            check_output(output, problem)
        return outputs
    return None


def _heading(request: Request, script: Script) -> str:
    failure, environment = script.failure, dict(script.environment)
    writer = f"moehunt {environment.pop('moehunt')}"
    paragraphs = [
        f"{script.name}: {failure.summary}",
        script.note,
        f"Case: {describe(request.case)}",
        *(f"After a call with: {describe(each.case)}" for each in script.after),
        *(f"Seen: {line}" for line in failure.evidence.split("\n")[:1] if line),
        "With: " + ", ".join(f"{name} {value}" for name, value in environment.items()),
        "Run it with no arguments. It exits with 1 while the defect is there, with 0 once it is fixed, "
        f"and with 2 if it cannot tell. Written by {writer}.",
    ]
    text = "\n\n".join(textwrap.fill(each, 110) for each in paragraphs if each)
    return '"""' + re.sub(r'\\|"(?=")', r"\\\g<0>", text) + '\n"""\n\n'
