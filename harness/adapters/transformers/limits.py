"""The layers that transformers' experts implementations cannot run."""

from collections.abc import Iterable

import torch
from torch import Tensor

from moehunt.harness.adapters.declaring import require

_ALIGNMENT = 16  # bytes; torch's grouped_mm asks it of every row stride
_MOST_GROUPS = 1023  # of its bf16 kernel for GPUs
_MOST_COPIED_GIB = 2  # by batched_mm, which would ask for hundreds on a real layer's batch


def check_grouped_mm(parameters: Iterable[Tensor]) -> None:
    for matrices in (each for each in parameters if each.dim() == 3):
        is_aligned = not any(size * matrices.element_size() % _ALIGNMENT for size in matrices.shape[1:])
        require(is_aligned, f"grouped_mm needs widths that are multiples of {_ALIGNMENT} bytes")
        if matrices.is_cuda and matrices.dtype == torch.bfloat16:
            require(
                len(matrices) <= _MOST_GROUPS, f"on a GPU, grouped_mm takes at most {_MOST_GROUPS} experts"
            )


def check_batched_mm(parameters: Iterable[Tensor], slots: int, *, backward: bool = False) -> None:
    """A backward pass holds as much again."""
    copied = slots * sum(each[0].nbytes for each in parameters) * (2 if backward else 1)
    require(
        copied <= _MOST_COPIED_GIB * 2**30,
        f"batched_mm copies an expert for each slot: over {_MOST_COPIED_GIB} GiB",
    )
