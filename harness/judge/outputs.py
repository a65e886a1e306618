"""What a call must return. Scripts embed this file, so it imports only torch."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

Outputs = dict[str, Tensor]  # one rank's results by name


class OutputSpec(NamedTuple):
    shape: Sequence[int | None]  # None: any length
    dtypes: tuple[torch.dtype, ...]  # any of them
    device: str  # "cpu" or "cuda"


class WrongOutput(Exception):
    """`aspect` is "type", "shape", "dtype" or "device"."""

    def __init__(self, aspect: str, message: str) -> None:
        super().__init__(message)
        self.aspect = aspect


def by_name(result: Any, names: Sequence[str]) -> Outputs:
    """A call returns its only output as it is, and several as a tuple. Gradients come by name."""
    if any(name.endswith(".grad") for name in names):
        if not isinstance(result, dict):
            raise WrongOutput("type", f"it returned {type(result).__name__}, not a dict of gradients")
        for name in (name for name in names if not isinstance(result.get(name), Tensor)):
            raise WrongOutput("type", f"{name} is {type(result.get(name)).__name__}, not a tensor")
        return {name: result[name] for name in names}
    several = len(names) > 1
    tensors = list(result) if several and isinstance(result, tuple | list) else [result]
    if len(tensors) != len(names) or not all(isinstance(each, Tensor) for each in tensors):
        got = ", ".join(type(each).__name__ for each in tensors)
        wanted = f"the tensors ({', '.join(names)})" if several else "a tensor"
        raise WrongOutput("type", f"it returned {got or 'an empty tuple'}, not {wanted}")
    return dict(zip(names, tensors, strict=True))


def checked_outputs(result: Any, specs: Mapping[str, OutputSpec]) -> Outputs:
    """Copies of a call's results. Raises `WrongOutput` unless each has its shape, dtype and device."""
    outputs = by_name(result, list(specs))
    for name, spec in specs.items():
        tensor, subject = outputs[name], "the output" if name == "output" else name
        free = dict(enumerate(tensor.shape))
        shape = [free.get(axis, "n") if size is None else size for axis, size in enumerate(spec.shape)]
        aspects: dict[str, tuple[object, Sequence[object]]] = {
            "shape": (list(tensor.shape), [shape]),
            "dtype": (tensor.dtype, spec.dtypes),
            "device": (tensor.device.type, [spec.device]),
        }
        for aspect, (actual, allowed) in aspects.items():
            if actual not in allowed:
                right = " or ".join(map(str, allowed))
                raise WrongOutput(aspect, f"{subject} has {aspect} {actual}, not {right}")
    return {name: tensor.detach().clone() for name, tensor in outputs.items()}


def in_batches(rank: Callable[[Any], Any], size: int, per_token: Sequence[str]) -> Callable[[Any], Tensor]:
    """The call for one output, made on `size` tokens at a time."""

    def call(arguments: dict[str, Any]) -> Tensor:
        batches = zip(*(arguments[name].split(size) for name in per_token), strict=True)
        inputs = (
            {name: rows.clone() for name, rows in zip(per_token, each, strict=True)} for each in batches
        )
        return torch.cat([rank(arguments | each).clone() for each in inputs])

    return call


def same_bits(first: Tensor, second: Tensor) -> bool:
    integer = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[first.element_size()]
    return first.dtype == second.dtype and torch.equal(first.view(integer), second.view(integer))


def first_difference(first: Sequence[Outputs], second: Sequence[Outputs]) -> str | None:
    """Where two calls' outputs differ in their bits, on any rank. None if they are identical."""
    for ours, theirs in zip(first, second, strict=True):
        for name in ours:
            one, other = ours[name], theirs[name]
            if one.shape != other.shape:
                return f"{name} has shape {list(one.shape)} in one call, and {list(other.shape)} in the next"
            if not same_bits(one, other):
                differs = (one != other) | (one.signbit() != other.signbit())
                index = differs.flatten().to(torch.uint8).argmax()
                at = tuple(int(each) for each in torch.unravel_index(index, one.shape))
                return (
                    f"{int(differs.sum())} of {one.numel()} elements differ between two calls; "
                    f"{name}{list(at)} is {one[at]:.6g}, then {other[at]:.6g}"
                )
    return None
