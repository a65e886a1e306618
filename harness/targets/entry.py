"""One of a target's functions, made ready to be called on a case."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from inspect import Parameter
from itertools import product
from pathlib import Path
from typing import Any

from moehunt.cases.case import Case
from moehunt.cases.checkpoints.write import LAYER, write_checkpoint
from moehunt.cases.errors import InvalidInput, unknown
from moehunt.cases.tensors.problem import Problem
from moehunt.harness.targets.arguments import (
    Arguments,
    call_arguments,
    layer_arguments,
    with_routing_function,
)
from moehunt.harness.targets.signature import Signature, signature

Call = Callable[[Arguments], Any]
Watch = Callable[[str], AbstractContextManager[None]]  # around the target's own code, with the stage's name


@dataclass(frozen=True)
class Ready:
    """The layer is the sum of `rank(arguments)` over its ranks."""

    ranks: list[Call]
    arguments: Arguments


class Entry:
    def __init__(self, function: Callable[..., Any], interface: Signature) -> None:
        self.function, self.signature = function, interface
        declared = signature(function).parameters
        self.positional = [each for each in declared.values() if each.kind is Parameter.POSITIONAL_ONLY]

    @contextmanager
    def ready(
        self, case: Case, problem: Problem, watch: Watch, folder: tuple[Path, int] | None = None
    ) -> Iterator[Ready]:
        """`folder` is a real checkpoint and its layer. Without it, a loader gets the case written as one."""
        for name in case.knobs.keys() & set(self.signature.parameters):
            # A case file chooses among the target's own values: a library may load code by name.
            values = self.signature.limits.get(name)
            if isinstance(values, tuple) and case.knobs[name] not in values:
                raise InvalidInput(unknown(name, case.knobs[name], values))
        arguments = call_arguments(case, problem)
        if not self.signature.is_loader:
            arguments |= layer_arguments(case, problem, self.signature.parameters)
            yield Ready([partial(self._call_function, case)], arguments)
        elif folder is not None:
            yield Ready(self._load(case, problem, watch, *folder), arguments)
        else:
            with tempfile.TemporaryDirectory(prefix="moehunt-") as scratch:
                write_checkpoint(case, problem.layer, Path(scratch))
                yield Ready(self._load(case, problem, watch, Path(scratch), LAYER), arguments)

    def _load(self, case: Case, problem: Problem, watch: Watch, folder: Path, layer: int) -> list[Call]:
        ranks = []
        for arguments in loader_arguments(case, problem, folder, layer):
            with watch("loading"):
                ranks.append(partial(_call_layer, case, self._call(case, arguments)))
        return list(ranks)

    def _call_function(self, case: Case, arguments: Arguments) -> Any:
        return self._call(case, with_routing_function(arguments) if case.routing == "custom" else arguments)

    def named(self, case: Case, arguments: Arguments) -> Arguments:
        """Those that the function names, and its knobs."""
        return {
            name: arguments[name] if name in arguments else self._knob(case, name)
            for name in self.signature.parameters
        }

    def _call(self, case: Case, arguments: Arguments) -> Any:
        named = self.named(case, arguments)
        positional = [named.pop(each.name, each.default) for each in self.positional]
        return self.function(*positional, **named)

    def _knob(self, case: Case, name: str) -> Any:
        values = self.signature.limits[name]
        assert isinstance(values, tuple)
        return case.knobs.get(name, None if None in values else values[0])


def loader_arguments(case: Case, problem: Problem, folder: Path, layer: int) -> Iterator[Arguments]:
    """For each rank."""
    common = {"checkpoint": folder, "layer": layer, "device": problem.target_device}
    common |= {"dtype": problem.hidden_states.dtype}
    common |= {"tp_size": case.tp_size, "ep_size": case.ep_size}
    common["input_quant"] = case.input_quant if case.format == "mxfp4_gpt_oss" else None
    for tp_rank, ep_rank in product(range(case.tp_size), range(case.ep_size)):
        yield common | {"tp_rank": tp_rank, "ep_rank": ep_rank}


def _call_layer(case: Case, layer: Callable[..., Any], arguments: Arguments) -> Any:
    """A loaded layer is handed only what its loader's `supports` asked for."""
    arguments = with_routing_function(arguments) if case.routing == "custom" else arguments
    extra = {
        name: value for name, value in arguments.items() if value is not None and name != "hidden_states"
    }
    return layer(arguments["hidden_states"], **extra)
