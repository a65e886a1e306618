"""A finding as one Python file. It is written in a worker, which has the target and may hold tensors."""

import re
import textwrap
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from moehunt.cases.dimensions import describe
from moehunt.cases.jsonfile import write_atomically
from moehunt.cases.problem import TORCH_DTYPES, Problem
from moehunt.harness.judge.compare import compare
from moehunt.harness.judge.poison import poisoned_allocations
from moehunt.harness.judge.raised import Failed, Refused
from moehunt.harness.protocol import Request, Script
from moehunt.harness.reproducer.answers import right_answers
from moehunt.harness.reproducer.calls import call_source, reaching
from moehunt.harness.reproducer.inlining import inlined
from moehunt.harness.reproducer.literals import Literals
from moehunt.harness.targets.entry import Entry, Watch

Posing = Callable[[Request], tuple[Problem, tuple[Path, int] | None]]

_REPEATS = 50  # for a race, or a finding that did not show every time
_NOT_LIBRARIES = ("moehunt", "python", "platform", "device", "gpu", "cuda", "architecture")
_START = """
import os, sys, traceback
from base64 import b64decode
from importlib import import_module, util
from io import BytesIO
from pathlib import Path
from math import inf, nan

def unable(kind, error, stack):
    traceback.print_exception(error)
    print("UNABLE: the call was refused, or this script failed outside it", flush=True)
    os._exit(2)

sys.excepthook = unable
import torch
"""
_INTERPRETER = """
from moehunt.kernels import interpreter
# This was seen without a GPU, on Triton's interpreter as moehunt repairs it.
interpreter.enable()
"""
_HELPERS = """
# ---- The checks ----
from moehunt.harness.reproducer.runtime import (
    call, call_earlier, check_refusal, check_values, of_layer, packed_file, padded, run, run_in_child,
    under_test, unpacked, with_routing_function, within, written,
)
from moehunt.harness.reproducer.checks import check_inputs, check_same_bits, poisoned_calls
"""


def write_script(
    request: Request, script: Script, entries: Sequence[Entry], pose: Posing, watch: Watch
) -> None:
    literals, entry, failure = Literals(), entries[request.entry], script.failure
    problem, real = pose(request)
    used = dict.fromkeys(each.entry for each in (request, *script.after))
    functions = {index: "target" if index == request.entry else f"target_{index + 1}" for index in used}
    parts = [
        _START + _INTERPRETER * script.interpreted,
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
    if failure.check == "damage":
        steps.append("check_refusal(ranks)")
    else:
        parts.append(_right_source(problem, literals))
        needs_poison = failure.check in ("bounds", "crash") or (failure.check, failure.kind) == (
            "repeat",
            "memory",
        )
        if failure.check in ("exception", "finite", "budget") and not script.after:
            needs_poison = _passes_on_zeros(entry, request, problem, real, watch)
        steps += _steps(script, needs_poison, entry.interface.atomics)
    if failure.check == "hang":
        steps = [
            f"with within({script.seconds * (1 + len(script.after)):g}):",
            *(f"    {step}" for step in steps),
        ]
    runner = "run_in_child" if failure.check in ("crash", "bounds") else "run"
    libraries = ", ".join(f'"{name}"' for name in script.environment if name not in _NOT_LIBRARIES)
    parts += [
        "def main():\n" + textwrap.indent("\n".join(steps), "    "),
        _HELPERS,
        literals.archive(script.path.with_suffix(".zip")),
        f'if __name__ == "__main__":\n    {runner}(main, {libraries})',
    ]
    write_atomically(script.path, _heading(request, script) + inlined("\n\n".join(parts)))


def _right_source(problem: Problem, literals: Literals) -> str:
    device = problem.target_device.partition(":")[0]
    kind = f'[{list(problem.hidden_states.shape)}, {TORCH_DTYPES[problem.out_dtype]}, "{device}"]'
    lines = [f"kind={kind},"]
    lines += [
        f"""{name}={literals.of(name, value, '"cpu"')},""" for name, value in right_answers(problem).items()
    ]
    return (
        "def right():\n"
        '    """From the layer in float64. `allowed` is what correct roundings can add on these inputs."""\n'
        + "    return dict(\n"
        + textwrap.indent("\n".join(lines), " " * 8)
        + "\n    )"
    )


def _steps(script: Script, poison: bool, atomics: bool) -> list[str]:
    check = script.failure.check
    steps = ["with under_test():", "    layer = ranks()"]
    if poison:
        checks = [
            "calls = []",
            "for outputs in poisoned_calls(layer, inputs()):",
            "    check_values(outputs, **right())",
        ]
        checks += ["    calls.append(outputs)", *["check_same_bits(calls)"] * (not atomics)]
    elif check == "repeat":
        checks = [f"calls = [call(layer, inputs()) for _ in range({_REPEATS})]", "check_same_bits(calls)"]
        return [*steps, *checks, "check_values(calls[0], **right())"]
    elif check == "inputs":
        checks = [
            "arguments = inputs()",
            "outputs = call(layer, arguments)",
            "check_inputs(arguments, inputs())",
        ]
        checks += ["check_values(outputs, **right())"]
    else:
        checks = [
            "for _ in range(2):  # the second call may meet what the first one kept",
            "    check_values(call(layer, inputs()), **right())",
        ]
    if script.flaky:
        checks = [
            f"for _ in range({_REPEATS}):  # it does not show every time",
            *(f"    {each}" for each in checks),
        ]
    return steps + checks


def _passes_on_zeros(
    entry: Entry, request: Request, problem: Problem, real: tuple[Path, int] | None, watch: Watch
) -> bool:
    """Then the failure comes from what memory holds, and the script has to poison it."""
    with suppress(Failed, Refused), entry.ready(request.case, problem, watch, real) as ready:
        with watch("forward"), poisoned_allocations(0):
            outputs = [rank(ready.arguments) for rank in ready.ranks]
        return compare(problem, outputs).share <= 1
    return False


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
