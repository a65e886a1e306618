"""Speed only: binary operators that remember what Triton made of their operands' types.

The first use of an operator on a pair of types takes Triton's own path, which checks them and gives the
result's type. Later uses convert the operands and go straight to the builder, and numpy broadcasts.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import TensorHandle, interpreter_builder, interpreter_semantic

from moehunt.kernels.interpreter import language
from moehunt.kernels.interpreter.elementwise import COMPARISONS
from moehunt.kernels.interpreter.formats import decode, encode, storage
from moehunt.kernels.interpreter.patching import DType, Handle, Tensor

Shortcut: TypeAlias = Callable[[Tensor, Any], Tensor]

_ARITHMETIC: dict[str, np.ufunc] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "truediv": np.divide,
    "floordiv": np.floor_divide,
    "mod": np.fmod,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "lshift": np.left_shift,
    "rshift": np.right_shift,
}
_COMPARING: dict[str, np.ufunc] = {
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "eq": np.equal,
    "ne": np.not_equal,
}
_MOST_SHORTCUTS = 4096  # per operator; constants are part of the key, and a hunt draws ever new ones


def install() -> None:
    for prefix, operations in (("", _ARITHMETIC | _COMPARING), ("r", _ARITHMETIC)):
        for stem, operation in operations.items():
            name = f"__{prefix}{stem}__"
            operator = _remembering(language.current(tl.tensor, name), operation, reflected=bool(prefix))
            language.override(tl.tensor, **{name: operator})


def _remembering(stock: Callable[..., Tensor], operation: np.ufunc, reflected: bool) -> Shortcut:
    shortcuts: dict[tuple[object, ...], Shortcut] = {}

    def operator(tensor: Tensor, other: Any, _semantic: object = None) -> Tensor:
        if type(other) is tl.constexpr:
            other = other.value
        kind = type(other)
        if kind is tl.tensor and not reflected:
            key: tuple[object, ...] = (tensor.type.name, other.type.name)
        elif kind is int or kind is float:
            key = (tensor.type.name, kind, other)
        else:
            return stock(tensor, other)
        if interpreter_builder.options.sanitize_overflow:
            return stock(tensor, other)
        if shortcut := shortcuts.get(key):
            return shortcut(tensor, other)
        result = stock(tensor, other)
        if len(shortcuts) >= _MOST_SHORTCUTS:
            shortcuts.clear()
        shortcuts[key] = _shortcut(operation, reflected, tensor.dtype, other, result.type) or stock
        return result

    return operator


def _shortcut(operation: np.ufunc, reflected: bool, own: DType, other: Any, result: DType) -> Shortcut | None:
    if result.scalar.is_ptr():
        return _pointer_shortcut(result) if operation is np.add and own.is_ptr() else None
    common = _comparison_type(own, other) if operation in COMPARISONS else result.scalar
    if common is None or (operation is np.right_shift and own != common):  # the shift's kind follows `own`
        return None
    compute = (
        interpreter_builder.create_idiv  # which truncates
        if operation is np.floor_divide
        else partial(interpreter_builder.binary_op, operation=operation)
    )
    if isinstance(other, tl.tensor):
        return lambda x, y: tl.tensor(compute(_as(common, x), _as(common, y)), result)
    constant = interpreter_semantic.scalar_constant(other, common).handle
    if reflected:
        return lambda x, _: tl.tensor(compute(constant, _as(common, x)), result)
    return lambda x, _: tl.tensor(compute(_as(common, x), constant), result)


def _comparison_type(own: DType, other: Any) -> DType | None:
    """The type compared in, where every Triton version agrees on it."""
    theirs = interpreter_semantic.to_tensor(other).dtype
    if own == theirs or (own.is_fp32() and not theirs.is_fp64()):
        return own
    if own.is_int_signed() and theirs.is_int_signed():
        return interpreter_semantic.integer_promote_impl(own, theirs)
    return None


def _pointer_shortcut(result: DType) -> Shortcut:
    width = storage(result.scalar.element_ty).itemsize

    def advanced(pointer: Tensor, offset: Any) -> Tensor:
        elements = np.array([offset]) if type(offset) is int else offset.handle.data
        addresses = pointer.handle.data + elements.astype(np.uint64) * width
        return tl.tensor(TensorHandle(addresses, pointer.handle.dtype), result)

    return advanced


def _as(dtype: DType, tensor: Tensor) -> Handle:
    handle = tensor.handle
    return handle if handle.dtype.name == dtype.name else encode(decode(handle), dtype)
