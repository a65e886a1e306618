"""An imported target: which of its functions takes a cell, and what its exceptions mean."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from unittest import mock

import torch

from moehunt.cases.case import Case
from moehunt.cases.errors import InvalidInput
from moehunt.cases.search.space import Space
from moehunt.harness.bench.cells import BenchConfig
from moehunt.harness.jobs import check_device_name, missing_gpu
from moehunt.harness.judge.raised import Failed, Refused, failure_of, first_line
from moehunt.harness.judge.watch import TargetDefaults
from moehunt.harness.targets.resolve import import_target
from moehunt.harness.targets.target import Target, make_target
from moehunt.kernels import interpreter

INTERPRETED = "its Triton kernels would run on the interpreter, whose time says nothing of their speed"
_FAIREST_FIRST = ("logits", "given", "router")


def use_device(device: str) -> str:
    """Make it the current one, before any target is imported. "auto" is a GPU if there is one."""
    check_device_name(device)
    gpus = torch.cuda.device_count()
    if device == "cpu" or (device == "auto" and not gpus):
        with suppress(interpreter.InterpreterUnsound):  # it only has to show itself, never to compute
            interpreter.enable()
        return "cpu"
    if missing := missing_gpu(device, gpus, torch.__version__):
        raise missing
    if ":" in device:
        torch.cuda.set_device(device)
    return "cuda" if device == "auto" else device


class Contender:
    """`announce` is told the target's name when its code starts, and None when that has ended well."""

    def __init__(
        self, name: str, device: str, announce: Callable[[str | None], None] = lambda name: None
    ) -> None:
        self.name, self._device, self._announce = name, device, announce
        functions = import_target(name)
        self._defaults = TargetDefaults()
        try:
            self._entries = [make_target(each, gpu=device != "cpu") for each in functions]
        except InvalidInput as error:
            raise InvalidInput(f"target {name}: {error}") from error
        self._spaces = [entry.signature.space() for entry in self._entries]

    def entry_for(self, cell: BenchConfig) -> tuple[Target, Case]:
        """One that takes logits if there is one, and of those a loader, which may lay its weights out."""
        ways = [
            (entry, case, space)
            for entry, space in zip(self._entries, self._spaces, strict=True)
            for case in cell.forms(loader=entry.signature.is_loader)
        ]
        ways.sort(key=_preference)
        objections = [space.why_unsupported(case) for _, case, space in ways]
        if None not in objections:
            raise Refused(objections[0])
        return ways[objections.index(None)][:2]

    @contextmanager
    def watch(self, stage: str) -> Iterator[None]:
        """Around the target's own code. Whatever that raises becomes `Refused` or `Failed`."""
        self._announce(self.name)
        try:
            with torch.no_grad(), self._defaults.applied(), _without_interpreter():
                yield
            if self._device != "cpu":
                torch.cuda.synchronize()
        except NotImplementedError as error:
            raise Refused(first_line(error) or "NotImplementedError") from error
        except (Exception, SystemExit) as error:
            raise Failed(failure_of(error, stage)) from error
        self._announce(None)


def _preference(way: tuple[Target, Case, Space]) -> tuple[bool, bool, int, bool]:
    """The first two only see to it that the most telling objection comes first."""
    entry, case, space = way
    return (
        not space.allows("routing", case.routing),
        not space.allows("format", case.format),
        _FAIREST_FIRST.index(case.routing),
        not entry.signature.is_loader,
    )


def is_interpreting() -> bool:
    triton = sys.modules.get("triton")
    return triton is not None and bool(triton.knobs.runtime.interpret)


def _without_interpreter() -> AbstractContextManager[object]:
    module = sys.modules.get("triton.runtime.interpreter")
    if module is None:
        return nullcontext()
    return mock.patch.object(module.InterpretedFunction, "run", _refuse)


def _refuse(*arguments: object, **options: object) -> None:
    raise NotImplementedError(INTERPRETED)
