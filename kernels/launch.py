"""Helpers shared by all kernel launches, and `Rows`, which one launch passes to the next."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from moehunt.cases.errors import InvalidInput
from moehunt.kernels.api.dispatch import device_kind
from moehunt.kernels.plans.recording import recordable
from moehunt.kernels.tiles import GpuInfo

INTERPRETED: bool = triton.knobs.runtime.interpret
VECTOR = 16
TRITON_DTYPES = {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}


def kernel(function: Callable[..., None], jit: Callable[..., Any] = triton.jit) -> Any:
    """`jit` without specializing on `int` arguments that are 1 or a multiple of 16. Plans can replay it."""
    integers = [name for name, annotation in function.__annotations__.items() if annotation is int]
    jitted = jit(function, do_not_specialize=integers)
    # Triton's disk-cache key depends on which callees it has hashed before. Computing it at import, and not
    # at the first launch, gives every process the same key.
    getattr(jitted, "cache_key", None)
    return recordable(jitted)


def alignment(*sizes: int) -> int:
    """16 if it divides all these sizes and strides, which allows vectorized loads, and else 1.

    A kernel takes it as ALIGN and tells the compiler with `size // ALIGN * ALIGN`. That makes two variants in
    all, where Triton's own specialization would compile three per argument.
    """
    return VECTOR if all(size % VECTOR == 0 for size in sizes) else 1


def or_empty(tensor: Tensor | None, device: torch.device, dtype: torch.dtype = torch.float32) -> Tensor:
    """A placeholder for an optional pointer behind a run-time flag. None would compile another variant."""
    return torch.empty(0, dtype=dtype, device=device) if tensor is None else tensor


def with_unit_column_stride(matrix: Tensor) -> Tensor:
    return matrix if matrix.stride(1) == 1 else matrix.contiguous()


def on_device_of(tensor: Tensor) -> AbstractContextManager[Any]:
    """Make the tensor's device current: Triton launches there, wherever its arguments are."""
    return torch.cuda.device(tensor.device) if tensor.is_cuda else nullcontext()


@functools.cache
def gpu_info(device: torch.device) -> GpuInfo:
    kind = device_kind(device)
    if INTERPRETED:
        return GpuInfo("cpu")
    if kind == "cpu":
        raise InvalidInput(
            "CPU tensors need Triton's interpreter: call moehunt.kernels.interpreter.enable() "
            "before triton is imported"
        )
    shared_memory = triton.runtime.driver.active.utils.get_device_properties(device.index)["max_shared_mem"]
    gpu = torch.cuda.get_device_properties(device)
    capability = (gpu.major, gpu.minor) if kind == "cuda" else (0, 0)
    return GpuInfo(
        kind, shared_memory, capability >= (8, 9), capability == (9, 0), gpu.multi_processor_count, gpu.name
    )


@dataclass(frozen=True)
class Rows:
    """A 2-D intermediate tensor: one row per token or, if `is_sorted`, one per slot in expert order."""

    values: Tensor
    is_sorted: bool = False
    scales: Tensor | None = None  # fp32 [rows, groups], where `values` are 8-bit codes
    split_k: int = 1  # if above 1, `values` holds that many fp32 partial sums, one after the other

    def __len__(self) -> int:
        return len(self.values) // self.split_k
