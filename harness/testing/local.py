"""A target and a case in the user's own process, which is left as it was found."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache

import msgspec
import torch

from moehunt.cases.case import Case
from moehunt.cases.errors import InvalidInput
from moehunt.cases.fields import parse_value, unflatten
from moehunt.harness.execute.builders import target_of
from moehunt.harness.jobs import check_device_name
from moehunt.harness.targets import target as targets
from moehunt.harness.targets.resolve import import_target
from moehunt.harness.testing.naming import Target
from moehunt.kernels import interpreter
from moehunt.reports.records.findings import checked_case

INTERPRETER_FIRST = "call moehunt.harness.testing.use_interpreter() first, at the top of conftest.py"

_imported = cache(import_target)


def use_interpreter() -> None:
    if not torch.cuda.is_available():
        try:
            interpreter.enable()
        except interpreter.InterpreterUnsound as error:
            raise InvalidInput(f"{error}; {INTERPRETER_FIRST}") from error


def device_named(device: str) -> str:
    check_device_name(str(device))
    if device == "auto":
        return "cuda" if torch.cuda.is_available() else "cpu"
    if device != "cpu" and int(device.partition(":")[2] or 0) >= torch.cuda.device_count():
        raise InvalidInput(f"device={device!r}: torch sees no such GPU; leave it out to take what there is")
    return device


def functions_of(target: Target, device: str) -> list[targets.Target]:
    if isinstance(target, str):
        if "triton" not in sys.modules:
            use_interpreter()
        functions = _imported(target)
    else:
        functions = list(target) if isinstance(target, tuple | list) else [target]
    if not functions or not all(map(callable, functions)):
        raise InvalidInput(f"a target is a function or its name, not {type(target).__name__}")
    if "triton" in sys.modules and os.environ.get("TRITON_INTERPRET") == "1":
        # Triton's own interpreter would fail a correct kernel. A later error says if this fails.
        with suppress(interpreter.InterpreterUnsound):
            interpreter.enable()
    return [target_of(each, device) for each in functions]


def valid_case(case: object) -> Case:
    """One that was typed or changed by hand has not been checked, and may spell a dtype as torch does."""
    if not isinstance(case, Case):
        raise InvalidInput(f"a case is a Case, not {type(case).__name__}; draw one with @given(cases(...))")
    fields = msgspec.structs.asdict(case)
    knobs, op = fields.pop("knobs"), parse_value("op", fields.pop("op"))
    return checked_case(
        unflatten(knobs | {name: parse_value(name, value) for name, value in fields.items()}, op)
    )


@contextmanager
def defaults_restored(device: str) -> Iterator[None]:
    """The judge sets torch's default dtype and device, and works on the current GPU."""
    dtype, default_device = torch.get_default_dtype(), torch.get_default_device()
    try:
        with torch.cuda.device(device if ":" in device else -1):
            yield
    finally:
        torch.set_default_dtype(dtype)
        if torch.get_default_device() != default_device:
            torch.set_default_device(default_device)
