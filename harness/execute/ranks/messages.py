"""What a worker and its ranks send each other."""

import pickle
from dataclasses import dataclass
from inspect import Parameter
from io import BytesIO
from multiprocessing.connection import Connection
from typing import Any

import numpy
import torch
from torch import Tensor

from moehunt.cases.case import Case
from moehunt.harness.execute.ranks.rendezvous import Placement
from moehunt.harness.judge.outputs import OutputSpec
from moehunt.harness.targets.autograd import Training
from moehunt.harness.targets.target import Arguments


@dataclass(frozen=True)
class Join:
    """The first message. The rank has no answer until every rank has it."""

    file: str
    rank: int
    placement: Placement


@dataclass(frozen=True)
class Bind:
    """Build or load the layer for a case. It replaces the last case's."""

    function_index: int
    layer_parameters: list[Parameter] | None  # what a builder's layer declares, if only a built one can tell
    case: Case
    training: Training | None
    arguments: Arguments  # of the builder or the loader


@dataclass(frozen=True)
class Describe(Bind):
    """Build the layer, and answer with the parameters that it declares."""


@dataclass(frozen=True)
class Call:
    """Call the layer under the memory guards, and answer with its outputs."""

    arguments: Arguments
    in_place: bool  # `arguments` has only the tensors that differ from the last call's, and overwrites those
    row_padding: dict[str, int]
    specs: dict[str, OutputSpec]
    poison: int


@dataclass(frozen=True)
class Answer:
    value: Any  # or a `Failure` or a `Refusal`
    finished: bool = True  # the target's code ran to its end, so no other rank is left waiting for this one


class _Pickler(pickle.Pickler):
    """Sends a tensor as its bytes. torch would share its memory, or write a whole archive for each."""

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return NotImplemented
        flat = torch.zeros(value.shape, dtype=value.dtype, device="cpu").copy_(value.detach()).view(-1)
        return _tensor, (flat.view(torch.uint8).numpy(), value.dtype, tuple(value.shape))


def _tensor(content: "numpy.ndarray[Any, Any]", dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    tensor = torch.zeros(shape, dtype=dtype, device="cpu")
    tensor.view(-1).view(torch.uint8).numpy()[:] = content
    return tensor


def send(connection: Connection, message: object) -> None:
    """Its tensors arrive contiguous and on the CPU. `connection.recv()` reads it."""
    buffer = BytesIO()
    _Pickler(buffer, pickle.HIGHEST_PROTOCOL).dump(message)
    connection.send_bytes(buffer.getbuffer())
