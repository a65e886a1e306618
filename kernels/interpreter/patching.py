"""Helpers that replace Triton's private attributes, and raise if one no longer exists."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy.typing as npt

Array: TypeAlias = npt.NDArray[Any]

# Triton ships no types; these say which of its classes is meant.
Builder: TypeAlias = Any  # InterpreterBuilder: carries out one IR operation with numpy
Handle: TypeAlias = Any  # TensorHandle: an array and its element type; a scalar has shape (1,)
Tensor: TypeAlias = Any  # tl.tensor: a handle and its block type
DType: TypeAlias = Any  # tl.dtype


def replace(owner: object, **replacements: object) -> None:
    """Set attributes that must exist already: one that Triton has renamed would never be called."""
    for name, replacement in replacements.items():
        getattr(owner, name)
        setattr(owner, name, replacement)


def wrap(owner: object, **wrappers: Callable[..., Any]) -> None:
    """Replace methods with functions that receive the original method as their first argument."""
    for name, wrapper in wrappers.items():
        setattr(owner, name, _around(getattr(owner, name), wrapper))


def _around(original: Callable[..., Any], wrapper: Callable[..., Any]) -> Callable[..., Any]:
    def method(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    return method
