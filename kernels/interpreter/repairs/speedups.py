"""Speed-ups that change no result.

- Large loads are gathered by NumPy, several times faster than by Triton's native loop.
- Types are cached. Triton spends most of an operation rebuilding and revalidating them.
- Binary operators are memoized by operand type. The first use takes Triton's own path, which checks the types
  and gives the result's. Later uses convert the operands and call the builder directly, and NumPy broadcasts.
"""

import ctypes
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import triton.language as tl
from triton.language.semantic import TritonSemantic
from triton.runtime import interpreter
from triton.runtime.interpreter import (
    InterpreterBuilder,
    TensorHandle,
    interpreter_builder,
    interpreter_semantic,
)

from moehunt.kernels.interpreter.formats import decode, encode, storage
from moehunt.kernels.interpreter.patching import Array, Builder, DType, Handle, Tensor, replace, wrap
from moehunt.kernels.interpreter.repairs import language
from moehunt.kernels.interpreter.repairs.bounds import extents_of
from moehunt.kernels.interpreter.repairs.elementwise import COMPARISONS

_MIN_LANES = 1024
_AnyLength = ctypes.c_char * (1 << 48)  # ctypes would make a new class for each real length


def install() -> None:
    wrap(InterpreterBuilder, create_masked_load=_load)
    _install_type_caches()
    _install_operators()


def _load(
    original: Callable[..., Handle],
    builder: Builder,
    pointer: Handle,
    mask: Handle,
    other: Handle | None,
    *args: Any,
    **kwargs: Any,
) -> Handle:
    """Active lanes have passed the bounds check. The others are clipped into the argument, then replaced."""
    extents = extents_of(pointer)
    if pointer.data.size >= _MIN_LANES and len(extents) == 1:
        _, start, stop = extents[0]
        dtype = pointer.dtype.element_ty
        element = storage(dtype)
        offsets = pointer.data.view(np.int64) - start
        is_aligned = np.bitwise_or.reduce(offsets, axis=None) % element.itemsize == 0
        if is_aligned and (count := (stop - start) // element.itemsize):
            memory = np.frombuffer(memoryview(_AnyLength.from_address(start)), element, count)
            values = memory.take(offsets >> (element.itemsize.bit_length() - 1), mode="clip")
            active = np.asarray(mask.data)
            if not active.all():
                values = np.where(active, values, element.type(0) if other is None else other.data)
            return TensorHandle(values, dtype)
    return original(builder, pointer, mask, other, *args, **kwargs)


_original_tensor_init = tl.tensor.__init__
_original_block_init = tl.block_type.__init__
_tensor_attributes: dict[str, dict[str, Any]] = {}
_block_attributes: dict[tuple[object, ...], dict[str, Any]] = {}
_indexed_types: dict[tuple[object, ...], tuple[DType, tuple[int, ...]]] = {}
_WHOLE_AXIS = slice(None)


def _install_type_caches() -> None:
    replace(interpreter, _get_np_dtype=storage)
    replace(interpreter.TensorHandle, __init__=_init_handle)
    wrap(TritonSemantic, broadcast_impl_value=_broadcast)
    language.override(tl.tensor, __init__=_init_tensor)
    language.override(tl.block_type, __init__=_init_block_type)
    language.wrap(tl.tensor, __getitem__=_add_axes)


def _init_handle(handle: Handle, data: Array, dtype: DType, attr: dict[str, Any] | None = None) -> None:
    handle.data = data
    handle.dtype = dtype
    handle.attr = attr or {}


def _init_tensor(tensor: Tensor, handle: Handle, type: DType) -> None:
    if known := _tensor_attributes.get(type.name):
        tensor.__dict__.update(known)
        tensor.handle = handle
    else:
        _original_tensor_init(tensor, handle, type)
        _tensor_attributes[type.name] = vars(tensor) | {"handle": None}


def _init_block_type(block: DType, element_ty: DType, shape: Sequence[Any]) -> None:
    sizes = [size.value if type(size) is tl.constexpr else size for size in shape]
    if set(map(type, sizes)) != {int}:
        _original_block_init(block, element_ty, shape)
    elif known := _block_attributes.get((element_ty.name, *sizes)):
        block.__dict__.update(known)
    else:
        _original_block_init(block, element_ty, shape)
        _block_attributes[element_ty.name, *sizes] = dict(vars(block))


def _broadcast(original: Callable[..., Any], semantic: Any, x: Tensor, y: Tensor) -> Any:
    if x.type.is_block() and y.type.is_block() and x.handle.data.shape == y.handle.data.shape:
        return x, y
    return original(semantic, x, y)


def _add_axes(original: Callable[..., Tensor], tensor: Tensor, index: Any, **kwargs: Any) -> Tensor:
    """`x[:, None]` and the like."""
    if type(index) is not tuple or not all(axis is None or axis == _WHOLE_AXIS for axis in index):
        return original(tensor, index, **kwargs)
    key = (tensor.type.name, *[axis is None for axis in index])
    if known := _indexed_types.get(key):
        block, shape = known
        return tl.tensor(
            interpreter.TensorHandle(tensor.handle.data.reshape(shape), tensor.handle.dtype), block
        )
    result = original(tensor, index, **kwargs)
    _indexed_types[key] = result.type, result.handle.data.shape
    return result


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
_MAX_SHORTCUTS = 4096  # per operator; constants are part of the key, so it could grow without bound


def _install_operators() -> None:
    for prefix, operations in (("", _ARITHMETIC | _COMPARING), ("r", _ARITHMETIC)):
        for stem, operation in operations.items():
            name = f"__{prefix}{stem}__"
            operator = _memoized(language.current(tl.tensor, name), operation, reflected=bool(prefix))
            language.override(tl.tensor, **{name: operator})


def _memoized(original: Callable[..., Tensor], operation: np.ufunc, reflected: bool) -> Shortcut:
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
            return original(tensor, other)
        if interpreter_builder.options.sanitize_overflow:
            return original(tensor, other)
        if shortcut := shortcuts.get(key):
            return shortcut(tensor, other)
        result = original(tensor, other)
        if len(shortcuts) >= _MAX_SHORTCUTS:
            shortcuts.clear()
        shortcuts[key] = _shortcut(operation, reflected, tensor.dtype, other, result.type) or original
        return result

    return operator


def _shortcut(operation: np.ufunc, reflected: bool, own: DType, other: Any, result: DType) -> Shortcut | None:
    """A function that repeats this operation on operands of the same types, or None if that is unsafe."""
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
