"""Dynamic FP8 quantization in one pass, for rows or groups that fit in registers."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from moehunt.kernels.hopper import await_inputs, on_hopper
from moehunt.kernels.launch import alignment, kernel
from moehunt.kernels.tiles import Tiling, cdiv, power_of_two

WIDEST_SPAN = 16384
LARGEST = tl.constexpr(448.0)
LEAST_SCALE = tl.constexpr(2.0**-126)


@triton.jit
def to_e4m3(values: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """codes = round(values / scale), with scale = the row's largest magnitude / 448."""
    values = values.to(tl.float32)
    scale = tl.maximum(tl.div_rn(tl.max(tl.abs(values), 1), LARGEST), LEAST_SCALE)
    if on_hopper():  # one fused correction makes a product with the reciprocal the rounded quotient
        reciprocal = tl.div_rn(1.0, scale)[:, None]
        ratio = values * reciprocal
        ratio = tl.fma(tl.fma(ratio, -scale[:, None], values), reciprocal, ratio)
    else:
        ratio = tl.div_rn(values, scale[:, None])
    return ratio.to(tl.float8e4nv), scale


@triton.jit
def groups_of(
    block: tl.tensor, rows: int, columns: int, span: int, GROUPS: tl.constexpr, WIDTH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """A block's groups of `span` columns: their numbers, rows and columns, and which elements exist."""
    per_row = (columns + span - 1) // span
    group = block.to(tl.int64) * GROUPS + tl.arange(0, GROUPS)
    first_row = block.to(tl.int64) * GROUPS // per_row
    rest = (group - first_row * per_row).to(tl.int32)[:, None]  # 64-bit division is slow, so it is done once
    row, within = first_row + rest // per_row, tl.arange(0, WIDTH)[None, :]
    column = rest % per_row * span + within
    return group, row, column, (row < rows) & (within < span) & (column < columns)


@triton.jit
def quantize_block(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    block: tl.tensor,
    rows: int,
    columns: int,
    span: int,
    x_stride: int,
    ALIGN: tl.constexpr,
    GROUPS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    columns, span, x_stride = columns // ALIGN * ALIGN, span // ALIGN * ALIGN, x_stride // ALIGN * ALIGN
    group, row, column, inside = groups_of(block, rows, columns, span, GROUPS, WIDTH)
    code, scale = to_e4m3(tl.load(x + row * x_stride + column, mask=inside, other=0.0))
    tl.store(codes + row * columns + column, code, mask=inside)
    tl.store(scales + group, scale, mask=group < tl.cast(rows, tl.int64) * ((columns + span - 1) // span))


@kernel
def _quantize_e4m3(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    rows: int,
    columns: int,
    span: int,
    x_stride: int,
    ALIGN: tl.constexpr,
    GROUPS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    await_inputs()
    quantize_block(x, codes, scales, tl.program_id(0), rows, columns, span, x_stride, ALIGN, GROUPS, WIDTH)


class Job(NamedTuple):
    """Rows to quantize, and the room for the result. The router's launch can do it on the side."""

    x: Tensor
    codes: Tensor
    scales: Tensor
    span: int

    @staticmethod
    def of(x: Tensor, span: int) -> "Job":
        return Job(x, *empty_codes(len(x), x.shape[1], span, x.device), span)

    def blocks(self, tiling: Tiling, warps: int) -> tuple[int, dict[str, int]]:
        """How many blocks there are, and the sizes that `quantize_block` takes."""
        columns, x_stride, width = self.x.shape[1], self.x.stride(0), power_of_two(self.span, least=16)
        groups = tiling.rows_of_width(self.scales.numel(), width, elements_on_card=512 * warps)
        sizes = {
            "columns": columns,
            "span": self.span,
            "x_stride": x_stride,
            "GROUPS": groups,
            "WIDTH": width,
        }
        return cdiv(self.scales.numel(), groups), sizes | {"ALIGN": alignment(columns, self.span, x_stride)}

    def run(self, tiling: Tiling) -> None:
        warps = 4 if self.span <= 4096 else 8
        blocks, sizes = self.blocks(tiling, warps)
        _quantize_e4m3[(blocks,)](
            self.x, self.codes, self.scales, len(self.x), **sizes, num_warps=warps, **tiling.card.chained
        )


def empty_codes(rows: int, columns: int, span: int, device: torch.device) -> tuple[Tensor, Tensor]:
    return (
        torch.empty((rows, columns), dtype=torch.float8_e4m3fn, device=device),
        torch.empty((rows, cdiv(columns, span)), dtype=torch.float32, device=device),
    )
