"""Calls of a target that takes NumPy or JAX arrays, or overwrites its input, as ordinary calls on tensors.

Scripts embed this file, so it imports nothing from moehunt.
"""

from collections.abc import Callable
from importlib import import_module
from typing import Any

import numpy
import torch
from torch import Tensor

_NOT_IN_NUMPY = {torch.bfloat16: torch.int16, torch.float8_e4m3fn: torch.int8}  # and integers of their size


def as_arrays(arguments: dict[str, Any], library: str | None) -> dict[str, Any]:
    """With each tensor and dtype as `library` has them. A NumPy array shares a CPU tensor's memory."""

    def converted(value: Any) -> Any:
        if isinstance(value, torch.dtype):
            name = str(value).removeprefix("torch.")
            return numpy.dtype(getattr(import_module("ml_dtypes"), name) if value in _NOT_IN_NUMPY else name)
        if not isinstance(value, Tensor):
            return value
        array = (
            value.cpu().view(_NOT_IN_NUMPY.get(value.dtype, value.dtype)).numpy().view(converted(value.dtype))
        )
        return import_module("jax.numpy").array(array) if library == "jax" else array

    return {name: converted(value) for name, value in arguments.items()} if library else arguments


def as_tensors(result: Any, device: torch.device | str) -> Any:
    """A copy of each array in `result`, with its own dtype. Anything else stays as it is."""
    if isinstance(result, tuple | list):
        return tuple(as_tensors(each, device) for each in result)
    if isinstance(result, dict):
        return {name: as_tensors(each, device) for name, each in result.items()}
    if isinstance(result, Tensor) or not hasattr(result, "__array__"):
        return result
    array = numpy.array(result, order="C")  # it waits for JAX's result
    dtype = getattr(torch, array.dtype.name, None)
    if dtype in _NOT_IN_NUMPY:
        return torch.from_numpy(array.view(f"int{8 * array.itemsize}")).view(dtype).to(device)
    return torch.from_numpy(array).to(device)


def on_arrays(call: Callable[[dict[str, Any]], Any], library: str) -> Callable[[dict[str, Any]], Any]:
    def wrapped(arguments: dict[str, Any]) -> Any:
        device = next(each.device for each in arguments.values() if isinstance(each, Tensor))
        return as_tensors(call(as_arrays(arguments, library)), device)

    return wrapped


def in_place(call: Callable[[dict[str, Any]], Any], name: str) -> Callable[[dict[str, Any]], Any]:
    """Puts the input `name` back after the call. A call that returns None has left its result there."""

    def wrapped(arguments: dict[str, Any]) -> Any:
        tensor = arguments[name]
        before = tensor.clone()
        if torch.is_grad_enabled():  # autograd refuses to overwrite a leaf, and may save what the call wrote
            result = call(arguments | {name: before})
            return before if result is None else result
        result = call(arguments)
        result = _copied(tensor if result is None else result)
        tensor.copy_(before)
        return result

    return wrapped


def _copied(result: Any) -> Any:
    if isinstance(result, tuple | list):
        return tuple(map(_copied, result))
    return result.clone() if isinstance(result, Tensor) else result
