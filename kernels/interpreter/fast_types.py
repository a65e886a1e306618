"""Speed only: Triton spends most of an operation rebuilding and revalidating types it has seen before."""

from collections.abc import Callable, Sequence
from typing import Any

import triton.language as tl
from triton.language.semantic import TritonSemantic
from triton.runtime import interpreter

from moehunt.kernels.interpreter import language
from moehunt.kernels.interpreter.formats import storage
from moehunt.kernels.interpreter.patching import Array, DType, Handle, Tensor, replace, wrap

_stock_tensor_init = tl.tensor.__init__
_stock_block_init = tl.block_type.__init__
_tensor_attributes: dict[str, dict[str, Any]] = {}
_block_attributes: dict[tuple[object, ...], dict[str, Any]] = {}
_indexed_types: dict[tuple[object, ...], tuple[DType, tuple[int, ...]]] = {}
_WHOLE_AXIS = slice(None)


def install() -> None:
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
        _stock_tensor_init(tensor, handle, type)
        _tensor_attributes[type.name] = vars(tensor) | {"handle": None}


def _init_block_type(block: DType, element_ty: DType, shape: Sequence[Any]) -> None:
    sizes = [size.value if type(size) is tl.constexpr else size for size in shape]
    if set(map(type, sizes)) != {int}:
        _stock_block_init(block, element_ty, shape)
    elif known := _block_attributes.get((element_ty.name, *sizes)):
        block.__dict__.update(known)
    else:
        _stock_block_init(block, element_ty, shape)
        _block_attributes[element_ty.name, *sizes] = dict(vars(block))


def _broadcast(stock: Callable[..., Any], semantic: Any, x: Tensor, y: Tensor) -> Any:
    if x.type.is_block() and y.type.is_block() and x.handle.data.shape == y.handle.data.shape:
        return x, y
    return stock(semantic, x, y)


def _add_axes(stock: Callable[..., Tensor], tensor: Tensor, index: Any, **kwargs: Any) -> Tensor:
    """`x[:, None]` and the like."""
    if type(index) is not tuple or not all(axis is None or axis == _WHOLE_AXIS for axis in index):
        return stock(tensor, index, **kwargs)
    key = (tensor.type.name, *[axis is None for axis in index])
    if known := _indexed_types.get(key):
        block, shape = known
        return tl.tensor(
            interpreter.TensorHandle(tensor.handle.data.reshape(shape), tensor.handle.dtype), block
        )
    result = stock(tensor, index, **kwargs)
    _indexed_types[key] = result.type, result.handle.data.shape
    return result
