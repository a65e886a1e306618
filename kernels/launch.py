"""What all kernel launches share."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from moehunt.cases.errors import InvalidInput
from moehunt.kernels.api.dispatch import device_kind
from moehunt.kernels.tiles import Card

INTERPRETED: bool = triton.knobs.runtime.interpret
VECTOR = 16
TRITON_DTYPES = {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}


def kernel(function: Callable[..., None]) -> Any:
    """`triton.jit`, but never compiled anew because an `int` argument is 1 or a multiple of 16."""
    integers = [name for name, annotation in function.__annotations__.items() if annotation is int]
    jitted = triton.jit(function, do_not_specialize=integers)
    # Triton's key for the disk cache depends on which callees it has hashed before. So that every process
    # gets the same one, it is taken now, and not when the kernel first runs.
    getattr(jitted, "cache_key", None)
    return jitted


def alignment(*sizes: int) -> int:
    """What divides all these sizes and strides, as far as vectorised loads care.

    A kernel takes it as ALIGN and tells the compiler by `size // ALIGN * ALIGN`: two variants in all,
    where Triton by itself would compile three for each size.
    """
    return VECTOR if all(size % VECTOR == 0 for size in sizes) else 1


def or_empty(tensor: Tensor | None, device: torch.device, dtype: torch.dtype = torch.float32) -> Tensor:
    """An argument for a pointer that a run-time flag guards. None would compile another variant."""
    return torch.empty(0, dtype=dtype, device=device) if tensor is None else tensor


def with_adjacent_columns(matrix: Tensor) -> Tensor:
    return matrix if matrix.stride(1) == 1 else matrix.contiguous()


def on_device_of(tensor: Tensor) -> AbstractContextManager[Any]:
    """Triton launches on the current device, whichever one its arguments are on."""
    return torch.cuda.device(tensor.device) if tensor.is_cuda else nullcontext()


@functools.cache
def card_of(device: torch.device) -> Card:
    kind = device_kind(device)
    if INTERPRETED:
        return Card("cpu")
    if kind == "cpu":
        raise InvalidInput(
            "CPU tensors need Triton's interpreter: call moehunt.kernels.interpreter.enable() "
            "before triton is imported"
        )
    shared_memory = triton.runtime.driver.active.utils.get_device_properties(device.index)["max_shared_mem"]
    card = torch.cuda.get_device_properties(device)
    capability = (card.major, card.minor) if kind == "cuda" else (0, 0)
    return Card(
        kind, shared_memory, capability >= (8, 9), capability == (9, 0), card.multi_processor_count, card.name
    )
