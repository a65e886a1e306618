"""A masked load without `other` returns NaN or a huge integer. A GPU leaves it undefined; zeros hide bugs."""

from collections.abc import Callable
from typing import Any

import numpy as np
import triton.language as tl
from triton.language.semantic import TritonSemantic
from triton.runtime.interpreter import TensorHandle

from moehunt.kernels.interpreter import masked_loads
from moehunt.kernels.interpreter.formats import encode, storage
from moehunt.kernels.interpreter.patching import DType, Tensor, wrap

_INTEGER_POISON_BYTE = 0x7F  # as an index, far outside any tensor


def install() -> None:
    # Patched here, because the builder cannot tell a missing `other` from a scalar zero.
    wrap(TritonSemantic, load=_load)


def _load(
    original: Callable[..., Tensor], semantic: Any, pointer: Tensor, mask: Tensor, other: Tensor, *args: Any
) -> Tensor:
    if mask is not None and other is None and pointer.dtype.is_ptr() and masked_loads.is_poisoned():
        other = _poison(pointer.dtype.element_ty.scalar)
    return original(semantic, pointer, mask, other, *args)


def _poison(dtype: DType) -> Tensor:
    if dtype.is_floating():
        return tl.tensor(encode(np.array([np.nan], np.float32), dtype), dtype)
    if dtype.is_bool():
        return tl.tensor(TensorHandle(np.array([True]), dtype), dtype)
    element = storage(dtype)
    pattern = np.full(element.itemsize, _INTEGER_POISON_BYTE, np.uint8).view(element)
    return tl.tensor(TensorHandle(pattern, dtype), dtype)
