"""The layers that transformers' experts implementations cannot run."""

from torch import nn

_ALIGNMENT = 16  # bytes; torch's grouped_mm asks it of every row stride
_MOST_COPIED_GIB = 2  # by batched_mm, which would ask for hundreds on a real layer's batch


def check_alignment(experts: nn.Module) -> None:
    matrices = [each for each in experts.parameters() if each.dim() == 3]
    if any(size * each.element_size() % _ALIGNMENT for each in matrices for size in each.shape[1:]):
        raise NotImplementedError(f"grouped_mm needs widths that are multiples of {_ALIGNMENT} bytes")


def check_copies(experts: nn.Module, slots: int) -> None:
    if slots * sum(each[0].nbytes for each in experts.parameters()) > _MOST_COPIED_GIB * 2**30:
        raise NotImplementedError(f"batched_mm copies an expert for each slot: over {_MOST_COPIED_GIB} GiB")
