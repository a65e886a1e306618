"""Dynamic FP8 quantization in one pass, for rows or groups that fit in registers."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from moehunt.kernels.hopper import on_hopper, pdl_launch_dependents, pdl_wait
from moehunt.kernels.launch import alignment, kernel
from moehunt.kernels.tiles import Tiling, cdiv, next_power_of_2

MAX_GROUP_K = 16384
E4M3_MAX = tl.constexpr(448.0)
MIN_SCALE = tl.constexpr(2.0**-126)


@triton.jit
def to_e4m3(values: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Returns (codes, scale): codes = round(values / scale), with scale = each row's amax / 448."""
    values = values.to(tl.float32)
    scale = tl.maximum(tl.div_rn(tl.max(tl.abs(values), 1), E4M3_MAX), MIN_SCALE)
    if on_hopper():  # multiplying by the reciprocal, with one FMA correction, gives the rounded quotient
        reciprocal = tl.div_rn(1.0, scale)[:, None]
        ratio = values * reciprocal
        ratio = tl.fma(tl.fma(ratio, -scale[:, None], values), reciprocal, ratio)
    else:
        ratio = tl.div_rn(values, scale[:, None])
    return ratio.to(tl.float8e4nv), scale


@triton.jit
def groups_of(
    block: tl.tensor, rows: int, columns: int, group_k: int, GROUPS: tl.constexpr, WIDTH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """For a block of quantization groups of `group_k` columns: group indices, rows, columns and the mask."""
    per_row = (columns + group_k - 1) // group_k
    group = block.to(tl.int64) * GROUPS + tl.arange(0, GROUPS)
    first_row = block.to(tl.int64) * GROUPS // per_row
    rest = (group - first_row * per_row).to(tl.int32)[:, None]  # 64-bit division is slow, so it is done once
    row, within = first_row + rest // per_row, tl.arange(0, WIDTH)[None, :]
    column = rest % per_row * group_k + within
    return group, row, column, (row < rows) & (within < group_k) & (column < columns)


@triton.jit
def quantize_block(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    block: tl.tensor,
    rows: int,
    columns: int,
    group_k: int,
    x_stride: int,
    ALIGN: tl.constexpr,
    GROUPS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    columns, group_k, x_stride = columns // ALIGN * ALIGN, group_k // ALIGN * ALIGN, x_stride // ALIGN * ALIGN
    group, row, column, inside = groups_of(block, rows, columns, group_k, GROUPS, WIDTH)
    code, scale = to_e4m3(tl.load(x + row * x_stride + column, mask=inside, other=0.0))
    tl.store(codes + row * columns + column, code, mask=inside)
    groups = tl.cast(rows, tl.int64) * ((columns + group_k - 1) // group_k)
    tl.store(scales + group, scale, mask=group < groups)


@kernel
def _quantize_e4m3(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    rows: int,
    columns: int,
    group_k: int,
    x_stride: int,
    before_gemv: int,
    ALIGN: tl.constexpr,
    GROUPS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    if before_gemv:  # which loads its weights while the kernel before this one still runs
        pdl_launch_dependents()
    pdl_wait()
    quantize_block(x, codes, scales, tl.program_id(0), rows, columns, group_k, x_stride, ALIGN, GROUPS, WIDTH)


class Fp8Quantization(NamedTuple):
    """An input and the buffers for its codes and scales. Either `run` or the router kernel fills them."""

    x: Tensor
    codes: Tensor
    scales: Tensor
    group_k: int

    @staticmethod
    def of(x: Tensor, group_k: int) -> "Fp8Quantization":
        return Fp8Quantization(x, *empty_codes(len(x), x.shape[1], group_k, x.device), group_k)

    def blocks(self, tiling: Tiling, warps: int, per_warp: int = 512) -> tuple[int, dict[str, int]]:
        """The number of programs, and the size arguments of `quantize_block`."""
        columns, x_stride, width = (
            self.x.shape[1],
            self.x.stride(0),
            next_power_of_2(self.group_k, minimum=16),
        )
        groups = tiling.rows_per_program(self.scales.numel(), width, elements_on_gpu=per_warp * warps)
        sizes = {
            "columns": columns,
            "group_k": self.group_k,
            "x_stride": x_stride,
            "GROUPS": groups,
            "WIDTH": width,
        }
        return cdiv(self.scales.numel(), groups), sizes | {
            "ALIGN": alignment(columns, self.group_k, x_stride)
        }

    def run(self, tiling: Tiling) -> None:
        warps, per_warp = tiling.quantize(self.x.numel(), self.group_k)
        blocks, sizes = self.blocks(tiling, warps, per_warp)
        _quantize_e4m3[(blocks,)](
            self.x,
            self.codes,
            self.scales,
            len(self.x),
            before_gemv=int(tiling.gemv("down") is not None),
            **sizes,
            num_warps=warps,
            **tiling.gpu.pdl_options,
        )


def empty_codes(rows: int, columns: int, group_k: int, device: torch.device) -> tuple[Tensor, Tensor]:
    return (
        torch.empty((rows, columns), dtype=torch.float8_e4m3fn, device=device),
        torch.empty((rows, cdiv(columns, group_k)), dtype=torch.float32, device=device),
    )
