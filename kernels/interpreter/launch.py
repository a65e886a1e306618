"""Running a grid of programs, in place on CPU tensors."""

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
from triton.runtime.autotuner import Autotuner
from triton.runtime.errors import InterpreterError
from triton.runtime.interpreter import InterpretedFunction, interpreter_builder
from triton.runtime.jit import _normalize_ty

from moehunt.kernels.interpreter import arguments, bounds, language
from moehunt.kernels.interpreter.errors import OutOfBounds
from moehunt.kernels.interpreter.patching import DType, replace

_LAUNCH_OPTIONS = {field.name for gpu in (CUDAOptions, HIPOptions) for field in dataclasses.fields(gpu)}
_SCALAR_TYPES = {"u1", "u8", "u16", "u32", "u64", "i8", "i16", "i32", "i64", "fp16", "bf16", "fp32", "fp64"}

# The builder and `triton.language` are global, so launches take turns.
_running = threading.Lock()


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
            else arguments.convert(name, value, parameters.scalar_types.get(name))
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
    """Only debugging runs `device_assert` and the overflow checks, which Triton always computes."""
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
