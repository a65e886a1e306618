"""How a target's function is called: directly, or as a loader that returns the layer."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from inspect import Parameter
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from moehunt.cases.case import Case
from moehunt.cases.errors import InvalidInput, unknown
from moehunt.cases.tensors.problem import TORCH_DTYPES
from moehunt.harness.targets.signature import Signature, python_signature, read_signature

Arguments = dict[str, Any]
Call = Callable[[Arguments], Any]
Watch = Callable[[str], AbstractContextManager[None]]  # goes around the target's own code, with the stage

PADDED_INPUTS = ("hidden_states", "router_logits", "x", "gate_up")  # `Case.row_padding` applies to these


class Checkpoint(NamedTuple):
    folder: Path
    layer: int
    temporary: bool = False


class Inputs(Protocol):
    """What a target needs from an op."""

    case: Case
    device: str

    def call_arguments(self) -> Arguments: ...
    def fixed_arguments(self, names: Collection[str]) -> Arguments: ...
    def checkpoint(self) -> AbstractContextManager[Checkpoint]: ...


@dataclass(frozen=True)
class Bound:
    """A target with its weights loaded. One call of the op is `rank(arguments)` on each rank."""

    ranks: list[Call]
    arguments: Arguments
    backend_used: str = ""  # as the loaded layers name it


class Target(ABC):
    """One function of a target. It gets only the parameters that it names, whatever the op."""

    def __init__(self, function: Callable[..., Any], signature: Signature) -> None:
        self.function, self.signature = function, signature
        declared = python_signature(function).parameters.values()
        self.positional = [each for each in declared if each.kind is Parameter.POSITIONAL_ONLY]

    @abstractmethod
    def bind(self, inputs: Inputs, watch: Watch) -> AbstractContextManager[Bound]:
        """Loads the weights, if the target has to. They stay valid until the context ends."""

    def named(self, case: Case, arguments: Arguments) -> Arguments:
        """Those of the arguments that the function names, and its knobs."""
        return {
            name: arguments[name] if name in arguments else self._knob(case, name)
            for name in self.signature.parameters
        }

    def backend_asked(self, case: Case) -> str:
        """Empty unless the function has a knob called `backend`."""
        return str(self._knob(case, "backend")) if "backend" in self.signature.parameters else ""

    def _call(self, case: Case, arguments: Arguments) -> Any:
        named = self.named(case, arguments)
        positional = [named.pop(each.name, each.default) for each in self.positional]
        return self.function(*positional, **named)

    def _knob(self, case: Case, name: str) -> Any:
        values = self.signature.limits[name]
        assert isinstance(values, tuple)
        return case.knobs.get(name, None if None in values else values[0])

    def _check_knobs(self, case: Case) -> None:
        """A case file may choose only among the target's own values: a library may load code by name."""
        for name in case.knobs.keys() & set(self.signature.parameters):
            values = self.signature.limits.get(name)
            if isinstance(values, tuple) and case.knobs[name] not in values:
                raise InvalidInput(unknown(name, case.knobs[name], values))


class FunctionTarget(Target):
    """Gets weights and inputs alike as arguments of each call."""

    @contextmanager
    def bind(self, inputs: Inputs, watch: Watch) -> Iterator[Bound]:
        case = inputs.case
        self._check_knobs(case)
        arguments = inputs.call_arguments() | inputs.fixed_arguments(self.signature.parameters)
        yield Bound([lambda given: self._call(case, as_passed(case, given))], arguments)


class LoaderTarget(Target):
    """Gets a checkpoint once for each rank, and returns a callable that gets the per-token inputs."""

    @contextmanager
    def bind(self, inputs: Inputs, watch: Watch) -> Iterator[Bound]:
        self._check_knobs(inputs.case)
        layers = []
        with inputs.checkpoint() as checkpoint:
            for arguments in self.load_arguments(inputs, checkpoint):
                with watch("loading"):
                    layers.append(self._call(inputs.case, arguments))
            ranks: list[Call] = [partial(_call_layer, inputs.case, each) for each in layers]
            used = {str(each.backend_used) for each in layers if hasattr(each, "backend_used")}
            yield Bound(ranks, inputs.call_arguments(), "+".join(sorted(used)))

    def load_arguments(self, inputs: Inputs, checkpoint: Checkpoint) -> Iterator[Arguments]:
        """For each rank."""
        case = inputs.case
        common = {
            "checkpoint": checkpoint.folder,
            "layer": checkpoint.layer,
            "device": inputs.device,
            "dtype": TORCH_DTYPES[case.dtype],
            "tp_size": case.tp_size,
            "ep_size": case.ep_size,
            "input_quant": case.input_quant if case.format == "mxfp4_gpt_oss" else None,
        }
        for tp_rank, ep_rank in product(range(case.tp_size), range(case.ep_size)):
            yield common | {"tp_rank": tp_rank, "ep_rank": ep_rank}


def make_target(function: Callable[..., Any], *, gpu: bool) -> Target:
    """Reads the function's signature and `supports`. `gpu`: claims that need a GPU are tested too."""
    signature = read_signature(function, gpu=gpu)
    return (LoaderTarget if signature.is_loader else FunctionTarget)(function, signature)


def as_passed(case: Case, arguments: Arguments) -> Arguments:
    """For "custom" routing, the ids and weights reach the target through a `routing_function`."""
    if case.routing != "custom":
        return arguments
    chosen = arguments["topk_weights"], arguments["topk_ids"]
    return arguments | {
        "topk_weights": None,
        "topk_ids": None,
        "routing_function": lambda router_logits, top_k: chosen,
    }


def _call_layer(case: Case, layer: Callable[..., Any], arguments: Arguments) -> Any:
    """A loaded layer gets only what its loader's `supports` asked for."""
    given = {name: value for name, value in as_passed(case, arguments).items() if value is not None}
    return layer(given.pop("hidden_states"), **given)
