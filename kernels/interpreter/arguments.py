"""Launch arguments as a compiled kernel receives them."""

from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.jit import TensorWrapper, mangle_type
from triton.tools.tensor_descriptor import TensorDescriptor

from moehunt.kernels.interpreter import bounds
from moehunt.kernels.interpreter.formats import encode
from moehunt.kernels.interpreter.patching import DType, Tensor

_pointer_types: dict[object, DType] = {}


def convert(name: str, value: Any, declared: DType | None = None) -> Any:
    """`value` as the kernel sees it. `declared` is the scalar type its parameter is annotated with."""
    if isinstance(value, int | float):
        if declared is None and isinstance(value, int):
            return interpreter.interpreter_semantic.to_tensor(value)
        # Left a Python float, it would take the type of a bf16 operand instead of widening that.
        dtype = declared or tl.float32
        return tl.tensor(encode(np.array([value]), dtype), dtype)
    if hasattr(value, "data_ptr"):
        return _pointer(name, value)
    if isinstance(value, tuple):
        if fields := getattr(value, "_fields", None):
            return type(value)(*(convert(f"{name}.{field}", getattr(value, field)) for field in fields))
        return tuple(convert(f"{name}[{index}]", item) for index, item in enumerate(value))
    if isinstance(value, TensorDescriptor):
        descriptor = interpreter._implicit_cvt(value)
        descriptor.handle.base = _pointer(name, value.base).handle
        return descriptor
    return value


def _pointer(name: str, argument: Any) -> Tensor:
    tensor = argument.base if isinstance(argument, TensorWrapper) else argument
    if not tensor.is_cpu:
        raise ValueError(f"`{name}` is on {tensor.device}, but interpreted kernels take CPU tensors")
    if argument.dtype not in _pointer_types:
        _pointer_types[argument.dtype] = tl.str_to_ty(mangle_type(argument), None)
    pointer_type = _pointer_types[argument.dtype]

    start = tensor.data_ptr()
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    extent = bounds.Extent(
        name, start, start + (last + 1) * tensor.element_size() if tensor.numel() else start
    )
    bounds.arguments.append(extent)
    address = np.array([start], np.uint64)
    return tl.tensor(
        interpreter.TensorHandle(address, bounds.pointer_into([extent], pointer_type)), pointer_type
    )
