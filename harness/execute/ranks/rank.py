"""A rank's life: join the group, then build and call the target's layer as the worker asks."""

import faulthandler
import os
import signal
import sys
import traceback
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from dataclasses import dataclass
from inspect import Parameter
from inspect import Signature as PythonSignature
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from moehunt.cases.case import Case
from moehunt.cases.errors import InvalidInput
from moehunt.harness.execute import triton_usage
from moehunt.harness.execute.ranks.messages import Answer, Bind, Call, Describe, Join, send
from moehunt.harness.execute.ranks.rendezvous import join_group
from moehunt.harness.execute.ranks.split import BY_TOKEN, between_layers
from moehunt.harness.jobs import InternalError, Refusal, StageChanged
from moehunt.harness.judge.guards import GuardedInputs, checked
from moehunt.harness.judge.outputs import Outputs
from moehunt.harness.judge.poison import poisoned_allocations
from moehunt.harness.judge.raised import Failed, Refused
from moehunt.harness.judge.watch import Watcher
from moehunt.harness.targets.autograd import Training
from moehunt.harness.targets.parameters import declared_by
from moehunt.harness.targets.target import (
    Arguments,
    BuilderTarget,
    Checkpoint,
    Inputs,
    LoaderTarget,
    Target,
    make_target,
)
from moehunt.kernels.interpreter.masked_loads import poisoning

Functions = Callable[[], Sequence[Callable[..., Any]]]


@dataclass
class _Given:
    """As `Inputs`: what the worker has sent for a builder or a loader."""

    case: Case
    device: str
    arguments: Arguments
    training: Training | None

    def call_arguments(self) -> Arguments:
        return {}

    def per_token(self) -> list[str]:
        return []

    def fixed_arguments(self, names: Collection[str]) -> Arguments:
        return self.arguments

    def checkpoint(self) -> AbstractContextManager[Checkpoint]:
        return nullcontext(Checkpoint(Path(), 0))  # it is among the arguments


class _OwnShard(LoaderTarget):
    def load_arguments(self, inputs: Inputs, checkpoint: Checkpoint) -> Iterator[Arguments]:
        yield inputs.fixed_arguments(self.callee.names) | {"device": inputs.device}


def portable_parameters(layer: Callable[..., Any]) -> list[Parameter]:
    """What it declares, without the annotations and the defaults' values, which may not pickle."""
    return [
        Parameter(each.name, each.kind, default=each.empty if each.default is each.empty else None)
        for each in declared_by(layer)
    ]


def layer_declaring(parameters: list[Parameter] | None) -> Callable[..., Any] | None:
    """Stands for a layer that was built in another process, where only its signature is read."""

    def layer() -> None: ...

    layer.__signature__ = PythonSignature(parameters)  # type: ignore[attr-defined]
    return None if parameters is None else layer


class _Rank:
    def __init__(self, connection: Connection, functions: Functions, join: Join) -> None:
        self._device = join.placement.devices[join.rank]
        join_group(join.file, join.rank, join.placement)
        self._functions = functions()
        if self._device != "cpu":
            triton_usage.share_compiling()
        self._is_in_target = False

        def on_stage(stage: str | None) -> None:
            if stage:  # a rank that dies later, in the guards, has been brought down by that call
                send(connection, StageChanged(stage))

        self._watch = Watcher(self._device, on_stage)
        self._targets: dict[int, Target] = {}
        self._bound = ExitStack()

    def answer(self, message: Bind | Call) -> Answer:
        self._is_in_target = True
        try:
            return Answer(self._call(message) if isinstance(message, Call) else self._bind(message))
        except Refused as refusal:
            return Answer(Refusal(str(refusal)), finished=False)
        except Failed as failed:
            return Answer(failed.failure, finished=not self._is_in_target)

    def _bind(self, bind: Bind) -> list[Parameter] | None:
        self._bound.close()
        case, target = bind.case, self._target(bind)
        given = _Given(case, self._device, self._placed(bind.arguments) | _group(), bind.training)
        if isinstance(bind, Describe):
            assert isinstance(target, BuilderTarget)
            del self._targets[bind.function_index]
            return portable_parameters(target.build(given, self._watch))
        self._bound.enter_context(poisoning(not target.signature.zero_masked_loads))
        layers = [
            self._bound.enter_context(target.bind(given, self._watch)).ranks[0]
            for _ in range(1 + case.two_layers)
        ]
        self._layer = between_layers(layers[0], layers[1], case.experts) if case.two_layers else layers[0]
        self._signature = target.signature
        self._inputs = GuardedInputs({}, {})
        return None

    def _target(self, bind: Bind) -> Target:
        if (index := bind.function_index) not in self._targets:
            layer = layer_declaring(bind.layer_parameters)
            target = make_target(self._functions[index], gpu=self._device != "cpu", layer=layer)
            is_loader = target.signature.is_loader
            self._targets[index] = _OwnShard(target.function, target.signature) if is_loader else target
        return self._targets[index]

    def _call(self, call: Call) -> Outputs:
        if call.in_place:
            for name, value in self._placed(call.arguments).items():
                self._inputs.overwrite({name: value}, silently=name not in BY_TOKEN)
        else:
            self._inputs = GuardedInputs(self._placed(call.arguments), call.row_padding)
        inputs = self._inputs
        arguments = inputs.poisoned(call.poison) | ({} if self._signature.is_loader else _group())
        with self._watch("forward"), poisoned_allocations(call.poison) as allocated:
            result = self._layer(arguments)
        self._is_in_target = False
        outputs = checked(result, call.specs)
        inputs.check(allocated)
        return outputs

    def _placed(self, arguments: Arguments) -> Arguments:
        return {
            name: value.to(self._device) if isinstance(value, Tensor) else value
            for name, value in arguments.items()
        }


def _group() -> Arguments:
    return {"process_group": dist.group.WORLD}


def serve_and_exit(functions: Functions, connection: Connection) -> NoReturn:
    """The body of a forked rank."""
    try:
        sys.stdout, sys.stderr = (os.fdopen(each, "w", buffering=1, closefd=False) for each in (1, 2))
        faulthandler.enable(all_threads=True)  # a collective aborts in a thread that has no Python stack
        faulthandler.register(signal.SIGUSR1, all_threads=True)
        torch.set_num_threads(1)
        torch.set_grad_enabled(False)
        rank = _Rank(connection, functions, connection.recv())
        send(connection, Answer(None))
        while True:
            send(connection, rank.answer(connection.recv()))
    except (EOFError, ConnectionError):  # the worker has finished
        pass
    except BaseException as error:  # noqa: BLE001 (raised in the worker)
        fault = InternalError(f"in a rank: {type(error).__name__}: {str(error).partition(chr(10))[0]}")
        fault.add_note(traceback.format_exc())
        with suppress(ConnectionError):
            send(connection, error if isinstance(error, InvalidInput) else fault)
    finally:
        os._exit(0)
