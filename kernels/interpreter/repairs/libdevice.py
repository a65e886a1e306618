"""The common libdevice functions. In Triton's interpreter they raise or return None."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import numpy as np
import triton.language as tl
from triton.language.extra import cuda, libdevice
from triton.runtime.interpreter import interpreter_semantic

from moehunt.kernels.interpreter.formats import decode, encode
from moehunt.kernels.interpreter.patching import Array, Tensor
from moehunt.kernels.interpreter.repairs import language
from moehunt.kernels.interpreter.repairs.elementwise import erf

_SAME_IN_NUMPY = (
    "ceil",
    "cos",
    "exp",
    "exp2",
    "expm1",
    "floor",
    "log",
    "log1p",
    "log2",
    "rint",
    "sin",
    "sqrt",
)
_FUNCTIONS: dict[str, Callable[..., Array]] = {name: getattr(np, name) for name in _SAME_IN_NUMPY} | {
    "div_rn": np.divide,
    "erf": erf,
    "fast_dividef": np.divide,
    "fast_expf": np.exp,
    "isinf": np.isinf,
    "isnan": np.isnan,
    "nearbyint": np.rint,
    "pow": np.power,
    "round": lambda x: np.trunc(x + np.copysign(np.nextafter(0.5, 0), x)),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "tanh": np.tanh,
    "trunc": np.trunc,
}


def install() -> None:
    functions = {name: partial(_apply, function) for name, function in _FUNCTIONS.items()}
    for module in (libdevice, cuda.libdevice):
        missing = {name: partial(_refuse, name) for name, _ in inspect.getmembers(module, inspect.isfunction)}
        language.override(module, **missing | functions)
    # Launches never overlap here, so there is nothing to wait for.
    language.override(cuda, gdc_wait=lambda: None, gdc_launch_dependents=lambda: None)


def _apply(function: Callable[..., Array], *args: Any) -> Tensor:
    operands = [interpreter_semantic.to_tensor(arg) for arg in args]
    if len(operands) == 2:
        operands = interpreter_semantic.broadcast_impl_value(*operands)
    first = operands[0]
    if not (first.dtype.is_fp32() or first.dtype.is_fp64()):
        raise TypeError(f"libdevice takes fp32 or fp64, not {first.dtype}")
    values = function(*(decode(operand.handle).astype(np.float64) for operand in operands))
    dtype = tl.int1 if values.dtype == bool else first.dtype
    return tl.tensor(encode(values, dtype), first.type.with_element_ty(dtype))


def _refuse(name: str, *_: Any) -> NoReturn:
    raise NotImplementedError(f"the interpreter has no libdevice.{name}")
