"""How a target's function is called: directly, or as a builder or a loader that returns the layer."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from inspect import Parameter
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple, Protocol, cast

from torch import Tensor

from moehunt.cases.case import Case
from moehunt.cases.errors import InvalidInput, unknown
from moehunt.cases.tensors.problem import TORCH_DTYPES
from moehunt.harness.targets.autograd import Training, explicit_gradients, trainable, with_gradients
from moehunt.harness.targets.parameters import declared_by, declared_by_layer, is_builder, is_class
from moehunt.harness.targets.signature import Signature, read_signature
from moehunt.harness.targets.wrappers import as_arrays, in_place, on_arrays

Arguments = dict[str, Any]
Call = Callable[[Arguments], Any]
Watch = Callable[[str], AbstractContextManager[None]]  # goes around the target's own code, with the stage

PADDED_INPUTS = ("hidden_states", "router_logits", "x", "gate_up")  # `Case.row_padding` applies to these
_ROUTING = ("router_logits", "topk_weights", "topk_ids", "routing_function")  # a case has only some of these


class Checkpoint(NamedTuple):
    folder: Path
    layer: int
    temporary: bool = False


class Inputs(Protocol):
    """What a target needs from an op."""

    case: Case
    device: str

    @property
    def training(self) -> Training | None: ...
    def call_arguments(self) -> Arguments: ...
    def per_token(self) -> list[str]: ...
    def fixed_arguments(self, names: Collection[str]) -> Arguments: ...
    def checkpoint(self) -> AbstractContextManager[Checkpoint]: ...


@dataclass(frozen=True)
class Bound:
    """A target with its weights loaded. One call of the op is `rank(arguments)` on each rank."""

    ranks: list[Call]
    arguments: Arguments
    layers: Sequence[object] = ()  # what a loader returned for each rank

    @property
    def backend_used(self) -> str:
        """As the layers name it. They may choose anew with each call."""
        return "+".join(
            sorted({str(each.backend_used) for each in self.layers if hasattr(each, "backend_used")})
        )


@dataclass(frozen=True)
class Callee:
    """The parameters of one callable: those that moehunt passes, and those that take no keyword."""

    names: tuple[str, ...]
    positional: tuple[Parameter, ...]

    @classmethod
    def of(cls, declared: Sequence[Parameter], signature: Signature) -> "Callee":
        return cls(
            tuple(each.name for each in declared if each.name in signature.parameters),
            tuple(each for each in declared if each.kind is Parameter.POSITIONAL_ONLY),
        )


class Target(ABC):
    """One function of a target. It gets only the parameters that it names, whatever the op."""

    def __init__(self, function: Callable[..., Any], signature: Signature) -> None:
        self.function, self.signature = function, signature
        self.callee = Callee.of(declared_by(function), signature)

    @abstractmethod
    def bind(self, inputs: Inputs, watch: Watch) -> AbstractContextManager[Bound]:
        """Loads the weights, if the target has to. They stay valid until the context ends."""

    def named(self, case: Case, arguments: Arguments, callee: Callee | None = None) -> Arguments:
        """The arguments that `callee` names, and its knobs. By default, all that the target names."""
        return {
            name: arguments[name] if name in arguments else self._knob(case, name)
            for name in (callee.names if callee else self.signature.parameters)
        }

    def backend_asked(self, case: Case) -> str:
        """Empty unless the function has a knob called `backend`."""
        return str(self._knob(case, "backend")) if "backend" in self.signature.parameters else ""

    def _call(self, function: Callable[..., Any], callee: Callee, case: Case, arguments: Arguments) -> Any:
        named = self.named(case, arguments, callee)
        positional = [named.pop(each.name, each.default) for each in callee.positional]
        return function(*positional, **named)

    def _rank(self, function: Callable[..., Any], callee: Callee, inputs: Inputs) -> Call:
        case = inputs.case
        return self._on_tensors(
            lambda given: self._call(function, callee, case, as_passed(case, given)), inputs.training
        )

    def _on_tensors(self, call: Call, training: Training | None) -> Call:
        """`call`, taking tensors and leaving them unchanged, and with its backward pass if `training`."""
        call = on_arrays(call, self.signature.arrays) if self.signature.arrays else call
        call = in_place(call, self.signature.overwrites) if self.signature.overwrites else call
        if training is None:
            return call
        return (explicit_gradients if self.signature.takes_grad_output else with_gradients)(call, training)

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
        yield Bound([self._rank(self.function, self.callee, inputs)], arguments)


class BuilderTarget(Target):
    """Gets the weights and options once, and returns a layer that gets what it names in each call."""

    def __init__(
        self, function: Callable[..., Any], signature: Signature, layer: Callable[..., Any] | None
    ) -> None:
        super().__init__(function, signature)
        self.knows_its_layer = layer is not None or is_class(function)
        self.layer_callee = Callee.of(declared_by_layer(function, layer), signature)

    def build(self, inputs: Inputs, watch: Watch) -> Callable[..., Any]:
        arguments = as_arrays(self.build_arguments(inputs), self.signature.arrays)
        with watch("loading"):
            layer = self._call(self.function, self.callee, inputs.case, arguments)
        if not callable(layer):
            raise InvalidInput(
                f"{self.signature.name} names no per-token input, so it must return the layer to call, "
                f"not a {type(layer).__name__}"
            )
        return cast("Callable[..., Any]", layer)

    def build_arguments(self, inputs: Inputs) -> Arguments:
        """Copies, since a builder may repack its weights in place."""
        if early := set(self.callee.names).intersection([*inputs.per_token(), *_ROUTING]):
            raise InvalidInput(f"{min(early)} changes with each call, so only the built layer can name it")
        arguments = inputs.call_arguments() | inputs.fixed_arguments(self.callee.names)
        return {
            name: value.clone() if isinstance(value, Tensor) else value
            for name, value in arguments.items()
            if name in self.callee.names
        }

    @contextmanager
    def bind(self, inputs: Inputs, watch: Watch) -> Iterator[Bound]:
        self._check_knobs(inputs.case)
        if inputs.training and not self.signature.takes_grad_output:
            rank = self._on_tensors(partial(self._build_and_call, inputs.case), inputs.training)
            yield Bound([rank], inputs.call_arguments() | inputs.fixed_arguments(self.signature.parameters))
            return
        rank = self._rank(self.build(inputs, watch), self.layer_callee, inputs)
        arguments = inputs.call_arguments() | inputs.fixed_arguments(self.layer_callee.names)
        yield Bound([rank], arguments)

    def _build_and_call(self, case: Case, given: Arguments) -> Any:
        """Each forward pass builds anew, so that autograd follows what that does to the weights."""
        weights = self.named(case, given, self.callee)
        layer = trainable(partial(self._call, self.function, self.callee, case), weights)
        return self._call(layer, self.layer_callee, case, as_passed(case, given))


class LoaderTarget(Target):
    """Gets a checkpoint once for each rank, and returns a callable that gets the per-token inputs."""

    @contextmanager
    def bind(self, inputs: Inputs, watch: Watch) -> Iterator[Bound]:
        self._check_knobs(inputs.case)
        layers = []
        with inputs.checkpoint() as checkpoint:
            for arguments in self.load_arguments(inputs, checkpoint):
                with watch("loading"):
                    layers.append(self._call(self.function, self.callee, inputs.case, arguments))
            calls = (partial(_call_layer, inputs.case, each) for each in layers)
            ranks = [self._on_tensors(each, inputs.training) for each in calls]
            yield Bound(ranks, inputs.call_arguments(), layers)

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


def make_target(
    function: Callable[..., Any], *, gpu: bool, layer: Callable[..., Any] | None = None
) -> Target:
    """Reads the function's signature and `supports`. The arguments are those of `read_signature`."""
    signature = read_signature(function, gpu=gpu, layer=layer)
    if is_builder(function):
        return BuilderTarget(function, signature, layer)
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
