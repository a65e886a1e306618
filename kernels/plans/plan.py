"""A plan, and its replay. It holds sizes, offsets and compiled kernels, but no tensor and no address.

The memory of a call is a list of buffers: its input tensors, and then those that it allocates.
"""

import ctypes
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

Addresses = list[int]  # of each buffer, in one call
Resolver = Callable[[Addresses], Any]  # gives the value of a kernel's argument in that call


class View(NamedTuple):
    """A tensor that a kernel was given, as a part of a buffer."""

    buffer: int
    offset: int  # bytes
    size: int  # bytes from its first element to the end of its last
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    def on_cpu(self, addresses: Addresses) -> Tensor:
        """For the interpreter, which checks each access against the tensor."""
        if self.size == 0:
            return torch.empty(self.shape, dtype=self.dtype, device="cpu")
        memory = (ctypes.c_char * self.size).from_address(addresses[self.buffer] + self.offset)
        return torch.frombuffer(memory, dtype=self.dtype).as_strided(self.shape, self.strides)


class Address(int):
    """Stands for the tensor in a TMA descriptor, of which Triton's launcher needs only this."""

    data_ptr = int.__int__


class Arguments(NamedTuple):
    """A tuple of a kernel's arguments, with the places that differ from call to call."""

    constants: list[Any]
    pointers: list[tuple[int, int, int]]  # (position, buffer, offset)
    others: list[tuple[int, Resolver]]

    def resolve(self, addresses: Addresses) -> list[Any]:
        values = self.constants.copy()
        for position, buffer, offset in self.pointers:
            values[position] = addresses[buffer] + offset
        for position, resolver in self.others:
            values[position] = resolver(addresses)
        return values


class Step(NamedTuple):
    """One launch. A buffer lives from just before its first launch to just after its last."""

    allocations: list[tuple[int, tuple[int, ...] | int, torch.dtype]]  # (buffer, shape, dtype)
    launch: Callable[[int, list[Any]], None]  # takes the stream and the arguments
    arguments: Arguments
    releases: list[int]


@dataclass(frozen=True)
class Plan:
    device: torch.device
    steps: list[Step]
    allocated_buffers: int
    result: int  # the buffer

    def replay(self, inputs: Addresses, stream: int) -> Tensor:
        """Run on the input tensors at these addresses. The plan's device must be current."""
        addresses, device = inputs + [0] * self.allocated_buffers, self.device
        buffers: dict[int, Tensor] = {}
        for allocations, launch, arguments, releases in self.steps:
            for buffer, shape, dtype in allocations:
                buffers[buffer] = torch.empty(shape, dtype=dtype, device=device)
                addresses[buffer] = buffers[buffer].data_ptr()
            launch(stream, arguments.resolve(addresses))
            for buffer in releases:
                del buffers[buffer]
        return buffers[self.result]
