"""The `deepgemm` target: DeepGEMM's GEMMs that are grouped along M, in bf16 and in FP8."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from moehunt.harness.adapters.declaring import require, supporting
from moehunt.harness.adapters.vendored import make_importable

make_importable("deep_gemm")

import deep_gemm  # noqa: E402

_MOST_MASKED_ELEMENTS = 2**30  # of the input or the output, where every expert has room for all rows
_COMMON: dict[str, Any] = {
    "dtype": "bf16",
    "tokens": {"min": 1},
    "intermediate": {"multiple_of": 8},  # TMA moves rows of whole 16 bytes
    "contiguous": True,  # the rows are copied into DeepGEMM's layout anyway
    "knobs": {"layout": ["psum", "indices", "masked"], "compiled_dims": ["nk", ""]},
    "claims": ["weight_updates"],
}


class _Layout:
    """Each group's rows start at a multiple of DeepGEMM's alignment. The rows between stay unwritten.

    Attributes:
        shape: Of an operand, without its columns.
        arguments: Those after the output, which say where the groups are.
    """

    def __init__(self, kind: str, group_sizes: Tensor, rows: int, widest: int) -> None:
        experts, alignment = len(group_sizes), deep_gemm.get_mk_alignment_for_contiguous_layout()
        if kind == "masked":
            room = -(-rows // alignment) * alignment
            require(experts * room * widest <= _MOST_MASKED_ELEMENTS, "the masked layout would be too large")
            padded = torch.full_like(group_sizes, room)
            self.shape: tuple[int, ...] = (experts, room)
        else:
            padded = (group_sizes + (alignment - 1)) // alignment * alignment
            self.shape = ((rows + min(rows, experts) * (alignment - 1)) // alignment * alignment,)
        ends = padded.cumsum(0) - padded + group_sizes
        expert_of_row = torch.repeat_interleave(group_sizes, output_size=rows)
        gaps = ends - group_sizes.cumsum(0)
        self._places = torch.arange(rows, device=ends.device) + gaps[expert_of_row]
        if kind == "masked":
            self.arguments: tuple[Any, ...] = (group_sizes, -(-rows // experts))
        elif kind == "psum":
            self.arguments = (ends.int(),)
        else:
            self.arguments = (
                group_sizes.new_full(self.shape, -1).index_copy_(0, self._places, expert_of_row),
            )

    def spread(self, rows: Tensor) -> Tensor:
        spread = rows.new_empty(*self.shape, rows.shape[1])
        words = torch.int64 if rows.element_size() < 4 else rows.dtype  # faster, and e4m3 has no index_copy_
        spread.flatten(0, -2).view(words).index_copy_(0, self._places, rows.view(words))
        return spread

    def gathered(self, spread: Tensor) -> Tensor:
        return spread.flatten(0, -2).index_select(0, self._places)


def _multiply(
    number: str, x: Sequence[Tensor], w: Sequence[Tensor], group_sizes: Tensor, layout: str, **options: Any
) -> Tensor:
    """`x` and `w` each hold a matrix, and in FP8 its scales."""
    groups = _Layout(layout, group_sizes, len(x[0]), max(w[0].shape[1:]))
    a, b = tuple(map(groups.spread, x)), tuple(w)
    out = torch.empty(*groups.shape, w[0].shape[1], dtype=torch.bfloat16, device=group_sizes.device)
    if layout == "masked":
        gemm = getattr(deep_gemm, f"m_grouped_{number}_gemm_nt_masked")
    else:
        gemm = getattr(deep_gemm, f"m_grouped_{number}_gemm_nt_contiguous")
        options["use_psum_layout"] = layout == "psum"
    gemm(*((a, b) if number == "fp8" else (*a, *b)), out, *groups.arguments, **options)
    return groups.gathered(out)


@supporting(**_COMMON, hidden={"multiple_of": 64})
def bf16(x: Tensor, w: Tensor, group_sizes: Tensor, layout: str, compiled_dims: str) -> Tensor:
    return _multiply("bf16", [x], [w], group_sizes, layout, compiled_dims=compiled_dims)


@supporting(**_COMMON, hidden={"multiple_of": 128}, weight_scales="block", group_size=128, block_rows=None)
def fp8_block(
    x: Tensor,
    w: Tensor,
    group_sizes: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    block_shape: Sequence[int],
    layout: str,
    compiled_dims: str,
) -> Tensor:
    require(torch.cuda.get_device_capability()[0] == 9, "after Hopper, its scales must be powers of two")
    options = {"compiled_dims": compiled_dims, "disable_ue8m0_cast": True}
    return _multiply("fp8", [x, x_scale], [w, w_scale], group_sizes, layout, **options)


ENTRIES = (bf16, fp8_block)
