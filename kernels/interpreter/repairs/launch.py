"""Kernel launches: converts the arguments to their compiled types, and runs the grid on CPU tensors."""

import dataclasses
import inspect
import itertools
import threading
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import triton
import triton.language as tl
from triton.backends.amd.compiler import HIPOptions
from triton.backends.nvidia.compiler import CUDAOptions
from triton.runtime import interpreter
from triton.runtime.autotuner import Autotuner
from triton.runtime.errors import InterpreterError
from triton.runtime.interpreter import InterpretedFunction, interpreter_builder
from triton.runtime.jit import TensorWrapper, _normalize_ty, mangle_type
from triton.tools.tensor_descriptor import TensorDescriptor

from moehunt.kernels.interpreter.errors import OutOfBounds
from moehunt.kernels.interpreter.formats import encode
from moehunt.kernels.interpreter.patching import DType, Tensor, replace
from moehunt.kernels.interpreter.repairs import bounds, language

_LAUNCH_OPTIONS = {field.name for gpu in (CUDAOptions, HIPOptions) for field in dataclasses.fields(gpu)}
_SCALAR_TYPES = {"u1", "u8", "u16", "u32", "u64", "i8", "i16", "i32", "i64", "fp16", "bf16", "fp32", "fp64"}

# The builder and `triton.language` are global, so launches are serialized.
_running = threading.Lock()
_pointer_types: dict[object, DType] = {}


class _Parameters(NamedTuple):
    signature: inspect.Signature
    constexprs: frozenset[str]
    scalar_types: dict[str, DType]


def install() -> None:
    replace(InterpretedFunction, run=_launch, __call__=_call_from_kernel)
    # There is nothing to time here. Equal timings make the autotuner take its first configuration.
    replace(Autotuner, _bench=lambda *_args, **_kwargs: [0.0, 0.0, 0.0])


@cache
def _parameters(function: Callable[..., Any]) -> _Parameters:
    declared = {name: _normalize_ty(kind) for name, kind in inspect.get_annotations(function).items()}
    return _Parameters(
        inspect.signature(function),
        frozenset(name for name, kind in declared.items() if "constexpr" in kind),
        {name: tl.str_to_ty(kind, None) for name, kind in declared.items() if kind in _SCALAR_TYPES},
    )


def _launch(kernel: Any, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> None:
    if warmup:
        return
    parameters = _parameters(kernel.fn)
    options = {name: kwargs.pop(name) for name in kwargs.keys() - parameters.signature.parameters.keys()}
    _check_options(kernel.__name__, options)
    for hook in kernel.pre_run_hooks:
        hook(*args, **kwargs)
    bound = parameters.signature.bind(*args, **kwargs)
    bound.apply_defaults()
    sizes = tuple(grid(bound.arguments) if callable(grid) else grid)
    if not 1 <= len(sizes) <= 3:
        raise ValueError(f"{kernel.__name__}: a grid has one to three dimensions, not {len(sizes)}")
    debug = bool(options.get("debug") or kernel.kwargs.get("debug") or triton.knobs.runtime.debug)

    with _running, language.swapped_in(), np.errstate(all="ignore"):
        _set_debug(debug)
        bounds.arguments.clear()
        values = {
            name: value
            if name in parameters.constexprs
            else _convert(name, value, parameters.scalar_types.get(name))
            for name, value in bound.arguments.items()
        }
        _run_programs(kernel, (*sizes, 1, 1)[:3], values)


def _check_options(kernel_name: str, options: dict[str, Any]) -> None:
    if unknown := options.keys() - _LAUNCH_OPTIONS:
        raise TypeError(f"{kernel_name} has no parameter or launch option named {', '.join(sorted(unknown))}")
    warps = options.get("num_warps")
    if warps is not None and (warps < 1 or warps & (warps - 1)):
        raise ValueError(f"{kernel_name}: num_warps must be a power of two, not {warps}")


def _set_debug(debug: bool) -> None:
    """Run `device_assert` and the overflow checks only in debug mode, as a compiled kernel does."""
    options = interpreter_builder.options
    if (options.debug, options.sanitize_overflow) != (debug, debug):
        interpreter_builder.options = dataclasses.replace(options, debug=debug, sanitize_overflow=debug)


def _run_programs(kernel: Any, grid: tuple[int, ...], values: dict[str, Any]) -> None:
    program = kernel.rewrite()
    interpreter_builder.set_grid_dim(*grid)
    for index in itertools.product(*map(range, grid)):
        interpreter_builder.set_grid_idx(*index)
        try:
            program(**values)
        except OutOfBounds as error:
            error.args = (f"{kernel.__name__}, program {index}: {error}",)
            raise
        except NotImplementedError:  # a gap in the interpreter, not a fault of the kernel
            raise
        except Exception as error:
            raise InterpreterError(f"{kernel.__name__}, program {index}: {error!r}") from error


def _call_from_kernel(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not _running.locked():
        raise RuntimeError(
            f"{function.__name__} is a @triton.jit function: launch it, or call it from a kernel"
        )
    return function.rewrite()(*args, **kwargs)


def _convert(name: str, value: Any, declared: DType | None = None) -> Any:
    """`value` as the kernel sees it. `declared` is the scalar type its parameter is annotated with."""
    if isinstance(value, int | float):
        if declared is None and isinstance(value, int):
            return interpreter.interpreter_semantic.to_tensor(value)
        # As a Python float it would take the type of a bf16 operand, instead of promoting it to fp32.
        dtype = declared or tl.float32
        return tl.tensor(encode(np.array([value]), dtype), dtype)
    if hasattr(value, "data_ptr"):
        return _pointer(name, value)
    if isinstance(value, tuple):
        if fields := getattr(value, "_fields", None):
            return type(value)(*(_convert(f"{name}.{field}", getattr(value, field)) for field in fields))
        return tuple(_convert(f"{name}[{index}]", item) for index, item in enumerate(value))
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
