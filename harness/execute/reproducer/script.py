"""A finding as one Python file. It is written in a worker, which has the target and may hold tensors."""

import inspect
import re
import sys
import textwrap
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from types import ModuleType
from typing import Any

from torch import Tensor

from moehunt.cases.fields import describe
from moehunt.cases.files import write_atomically
from moehunt.harness.execute.ranks import rendezvous, split
from moehunt.harness.execute.ranks.target import split_of
from moehunt.harness.execute.reproducer import ranks as on_ranks
from moehunt.harness.execute.reproducer import runtime
from moehunt.harness.execute.reproducer.calls import call_source, import_source, own_calls, own_part
from moehunt.harness.execute.reproducer.literals import Literals, table
from moehunt.harness.jobs import LIBRARIES, REPEATED_CALLS, SECOND_CALL, STATISTICAL_CHECKS, CheckJob, Script
from moehunt.harness.judge import claims, outputs, poison
from moehunt.harness.judge.guards import outputs_of
from moehunt.harness.judge.op import Op, small_batches
from moehunt.harness.judge.raised import Failed, Refused
from moehunt.harness.targets import autograd, wrappers
from moehunt.harness.targets.target import Target, Watch
from moehunt.kernels.interpreter.masked_loads import poisoning
from moehunt.reports.records.findings import NONDETERMINISM

_HOST = '"cpu"'  # where the right answers lie
_REPEATS = 50  # for a race, or a finding that did not show every time
_START = '''import os
import sys
import traceback
from base64 import b64decode
from functools import partial
from importlib import import_module, util
from math import inf, nan


def unable(kind, error, stack):
    """Python's own exit code for an exception is 1, which here means the defect."""
    traceback.print_exception(error)
    print("UNABLE: the call was refused, or this script failed outside it", flush=True)
    os._exit(2)


sys.excepthook = unable

import torch'''
_INTERPRETER = """# This was seen without a GPU, on Triton's interpreter as moehunt repairs it.
from moehunt.kernels import interpreter

interpreter.enable({})"""


def write_script(
    job: CheckJob, script: Script, targets: Sequence[Target], op_for: Callable[[CheckJob], Op], watch: Watch
) -> None:
    """Writes the script for `job` to `script.path`. Raises `Refused` if no script could show the failure."""
    literals, target, op, check = Literals(), targets[job.function_index], op_for(job), script.failure.check
    size = _group_size(job)  # calls on other numbers of ranks ran in other processes
    script = replace(script, after=tuple(each for each in script.after if _group_size(each) == size))
    device = op.device.partition(":")[0] if size else op.device
    used = dict.fromkeys(each.function_index for each in (job, *script.after))
    names = {index: "target" if index == job.function_index else f"target_{index + 1}" for index in used}
    parts = [_START, f'# ---- The case ----\nDEVICE = "{device}"']
    steps = [f'torch.cuda.set_device("{device}")'] if ":" in device else []
    first, batch = "", 0
    for number, each in enumerate(script.after, 1):
        suffix, index = f"_before_{number}", each.function_index
        parts.append(call_source(targets[index], earlier := op_for(each), literals, names[index], suffix))
        load = f"lambda: {own_calls(earlier, f'ranks{suffix}')}" if size else f"ranks{suffix}"
        steps.append(f"call_earlier({load}, {own_part(earlier, f'inputs{suffix}()')})")
    if script.failure.stage == SECOND_CALL and check in ("rms", "mean"):
        op = op.next_call()  # so small an error is not stale state: those values just show it
    elif script.failure.stage == SECOND_CALL or script.failure.site == "weight_updates":
        parts.append(call_source(target, op, literals, "target", "_first", ranks=False))
        op, first = op.next_call(new_weights=check == "claim"), own_part(op, "inputs_first()")
    is_rounding = check in ("rounding", "contract")
    if (is_rounding or script.failure.stage == REPEATED_CALLS) and (whole := small_batches(op)):
        op, batch = whole, op.case.tokens
    parts.append(call_source(target, op, literals, "target"))

    def host_table(name: str, values: dict[str, Any], docstring: str) -> str:
        lines = [f"{key}={literals.of(f'{name}.{key}', value, _HOST)}," for key, value in values.items()]
        return table(name, lines, docstring)

    def spelled(name: str, function: Callable[..., Any]) -> str:
        """The source of a function of the op's. The keywords of a `partial` become the table `name`."""
        if not isinstance(function, partial):
            return function.__name__
        parts.append(host_table(name, function.keywords, f"For `{function.func.__name__}`."))
        return f"partial({function.func.__name__}, **{name}())"

    if check == "damage":
        steps.append("check_refusal(ranks)")
    else:
        if script.failure.gradient and (got := _on_zeroed_memory(target, op, watch, batch)):
            op.compare(got)  # the right gradients are those of the routing that it takes at a tie
        right = {"specs": op.output_specs(), **op.accepted_rows()._asdict()}
        method, arguments = (
            ("check_after_update", {"silently": check == "claim"})
            if first
            else _check_for(job, script, op, target, watch, right, batch)
        )
        parts += [
            host_table(
                "right", right, "From float64. `allowed` is what correct roundings can add on these inputs."
            ),
            host_table("settings", arguments, f"For `Test.{method}`."),
        ]
        call = f"test.{method}({first and f'{first}, '}**settings())"
        ranks = (
            f"lambda: [in_batches(each, {batch}, {op.per_token()}) for each in ranks()]" if batch else "ranks"
        )
        inputs = "inputs"
        if size:
            of_whole = method == "check_claim"  # it moves tokens from rank to rank
            inputs = inputs if of_whole else f"lambda: {own_part(op, 'inputs()')}"
            calls = f'{own_calls(op, "ranks")}, {split_of(op.case)}, right()["specs"]'
            ranks = f"lambda: gathered({calls}, of_whole={of_whole})"
        canonical = spelled("ordering", op.canonical)
        validity = f", validity={spelled('facts', op.validity)}" if op.validity else ""
        steps.append(f"test = Test({ranks}, {inputs}, {canonical}{validity}, **right())")
        steps += (
            [f"for _ in range({_REPEATS}):  # it does not show every time", f"    {call}"]
            if script.flaky
            else [call]
        )
    if size:
        steps.append(
            "dist.barrier(side_channel())  # a rank that left early would break the others' connections"
        )
    if check == "hang":
        steps = [
            f"with within({script.seconds * (1 + len(script.after)):g}):",
            *(f"    {step}" for step in steps),
        ]
    libraries = ", ".join(f'"{name}"' for name in script.environment if name in LIBRARIES)
    parts += [
        "def main():\n" + textwrap.indent("\n".join(steps), "    "),
        "# ---- The checks: the same in every script ----",
        *map(_embedded, [outputs, poison, *([claims] if check == "claim" else []), runtime]),
        *map(_embedded, [rendezvous, split, on_ranks] if size else []),
        _embedded(wrappers) if any(targets[index].signature.is_wrapped for index in used) else "",
        _embedded(autograd) if any(each.case.backward for each in (job, *script.after)) else "",
        _op_source(op),
        literals.archive(script.path.with_suffix(".zip")),
        "# ---- The target ----" + _launch(size, check),
        _INTERPRETER.format("zero_masked_loads=True" if target.signature.zero_masked_loads else "")
        if script.interpreted
        else "",
        import_source(script.target, {name: (index, targets[index]) for index, name in names.items()}),
        f'if __name__ == "__main__":\n    run(main, {libraries})\n',
    ]
    text = re.sub(r"  # (type: ignore|noqa).*", "", "\n\n\n".join(filter(None, parts)))
    write_atomically(script.path, _heading(job, script) + text)


def _group_size(job: CheckJob) -> int:
    return job.case.ep_size if job.case.rank_tokens else 0


def _launch(group_size: int, check: str) -> str:
    """The statement after which the script runs in other processes, if it needs any."""
    if group_size:
        return f"\ncontinue_on_ranks({group_size}, DEVICE)"
    return "\ncontinue_in_child()" if check in ("crash", "bounds") else ""


def _embedded(module: ModuleType) -> str:
    """Its source without its docstring, and without its imports of the other embedded modules."""
    body = inspect.getsource(module).split('"""', 2)[2]
    return re.sub(r"^from moehunt\S* import (\([^)]*\)|.*)\n", "", body, flags=re.MULTILINE).strip()


def _op_source(op: Op) -> str:
    """Defines the op's `canonical` and `validity`."""
    canonical = inspect.getsource(getattr(op.canonical, "func", op.canonical)).strip()
    validity = _embedded(sys.modules[op.validity.func.__module__]) if op.validity else ""
    return validity if canonical in validity else f"{validity}\n\n\n{canonical}".strip()


def _check_for(
    job: CheckJob, script: Script, op: Op, target: Target, watch: Watch, right: dict[str, Any], batch: int
) -> tuple[str, dict[str, Any]]:
    """The method of `runtime.Test` that shows the failure, and its arguments."""
    failure, atomics = script.failure, target.signature.has_atomics(op.case)
    if failure.check == "claim":
        return "check_claim", {
            "claim": op.case.claim,
            "per_token": op.per_token(),
            "experts": op.case.experts,
            "atomics": atomics,
        }
    if failure.check == "inputs":
        return "check_inputs_unchanged", {}
    if failure.kind == NONDETERMINISM:
        return "check_repeats", {"calls": _REPEATS}
    if failure.check in ("repeat", "bounds", "crash", "hang"):
        return "check_memory", {"atomics": atomics}
    got = None if script.after else _on_zeroed_memory(target, op, watch, batch)
    if failure.check in STATISTICAL_CHECKS:
        if got is None:
            raise Refused("the target gives no output to study")
        return op.statistical_check(failure, got, job.rounding.pinned if job.rounding else None)
    if got and op.compare(got).error_ratio <= 1:  # so it is fixed, or it goes wrong only on poison
        return "check_memory", {"atomics": atomics}
    if got and not op.validity and runtime.Test(list, dict, op.canonical, **_on_host(right)).is_right(got):
        raise Refused("the wrong tokens have too many valid routings to list in a script")
    return "check_values", {}


def _on_host(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _on_host(each) for name, each in value.items()}
    return value.cpu() if isinstance(value, Tensor) else value


def _on_zeroed_memory(target: Target, op: Op, watch: Watch, batch: int) -> list[outputs.Outputs] | None:
    """None if it raises, or returns the wrong kind of result."""
    with suppress(Failed, Refused), target.bind(op, watch) as bound:
        ranks = [outputs.in_batches(each, batch, op.per_token()) if batch else each for each in bound.ranks]
        with (
            watch("forward"),
            poison.poisoned_allocations(0),
            poisoning(not target.signature.zero_masked_loads),
        ):
            results = [rank(bound.arguments) for rank in ranks]
        return [outputs_of(op, each) for each in results]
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
    # The target's words stay text: quotes, backslashes, NUL and surrogates are all escaped.
    escaped = "".join(each if each == "\n" else '\\"' if each == '"' else repr(each)[1:-1] for each in text)
    return f'"""{escaped}\n"""\n\n'
