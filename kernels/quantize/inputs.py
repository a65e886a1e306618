"""Quantizing a GEMM's input: to 8-bit codes and scales, or straight back to the layer's dtype."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from moehunt.cases.scheme import InputQuant
from moehunt.kernels.launch import alignment, kernel, or_empty
from moehunt.kernels.quantize.e4m3 import LEAST_SCALE, WIDEST_SPAN, Job
from moehunt.kernels.routing.metadata import Plan, expert_at
from moehunt.kernels.rows import Rows
from moehunt.kernels.tiles import Tiling, cdiv
from moehunt.kernels.weights.stack import Format, Stack

# Where a scale comes from.
STATIC = tl.constexpr(0)  # it is given
GIVEN_PEAK = tl.constexpr(1)  # the whole tensor's largest magnitude is given
OWN_PEAK = tl.constexpr(2)
POWER_OF_TWO = tl.constexpr(3)
E4M3_UNDER_GLOBAL = tl.constexpr(4)

INF = tl.constexpr(float("inf"))
EXPONENT_BITS = tl.constexpr(0x7F800000)
QUARTER = tl.constexpr(0x200000)  # in an fp32 mantissa


class Grid(NamedTuple):
    """The values that a code can take."""

    lowest: float
    highest: float
    full_scale: float  # what a dynamic scale maps the largest magnitude to
    least_normal: float  # below it the spacing is constant
    steps: float  # values from one power of two to the next


E4M3 = Grid(-448.0, 448.0, 448.0, 2.0**-6, 8.0)
E2M1 = Grid(-6.0, 6.0, 6.0, 1.0, 2.0)
INT8 = Grid(-128.0, 127.0, 127.5, 128.0, 128.0)


class Rule(NamedTuple):
    grid: Grid
    source: tl.constexpr
    span: int = 0  # columns under one scale, where the kind fixes them


RULES: dict[InputQuant, Rule] = {
    "fp8_static": Rule(E4M3, STATIC),
    "fp8_tensor": Rule(E4M3, GIVEN_PEAK),
    "fp8_token": Rule(E4M3, OWN_PEAK),
    "fp8_group": Rule(E4M3, OWN_PEAK),
    "int8_static": Rule(INT8, STATIC),
    "int8_token": Rule(INT8, OWN_PEAK),
    "mxfp8": Rule(E4M3, POWER_OF_TWO, 32),
    "mxfp4": Rule(E2M1, POWER_OF_TWO, 32),
    "nvfp4": Rule(E2M1, E4M3_UNDER_GLOBAL, 16),
}


def input_span(form: Format) -> int:
    """How many columns of an input row share one scale; 0 for all of them."""
    return 0 if form.inputs is None else RULES[form.inputs].span or form.input_span


@triton.jit
def _binade(value: tl.tensor, carry: tl.constexpr = 0) -> tl.tensor:
    """2^floor(log2 |value|), after adding `carry` to the mantissa's bits."""
    return ((value.to(tl.int32, bitcast=True) + carry) & EXPONENT_BITS).to(tl.float32, bitcast=True)


@triton.jit
def _round_to(
    value: tl.tensor, lowest: float, highest: float, least_normal: float, steps: float
) -> tl.tensor:
    """The nearest value of a grid, ties to even, saturating. The fp32 addition does the rounding."""
    value = tl.where(value > highest, highest, tl.where(value < lowest, lowest, value))
    shift = tl.maximum(_binade(value), least_normal) * (12582912.0 / steps)  # 1.5 * 2^23 spacings
    return (value + shift) - shift


@triton.jit
def _scale(source: int, peak: tl.tensor, given: tl.tensor, grid: Grid) -> tl.tensor:
    full_scale = tl.zeros_like(peak) + grid.full_scale
    if source == STATIC:
        scale = given
    elif source == GIVEN_PEAK:
        scale = tl.div_rn(given, full_scale)
    elif source == OWN_PEAK:
        scale = tl.div_rn(peak, full_scale)
    elif source == POWER_OF_TWO:
        scale = tl.div_rn(_binade(peak, QUARTER), _binade(full_scale))  # a mantissa of 1.75 rounds up
    else:
        stored = _round_to(tl.div_rn(peak, full_scale) * given, -448.0, 448.0, 0.015625, 8.0)
        scale = tl.div_rn(stored, given)
    return tl.maximum(scale, LEAST_SCALE)


@kernel
def _quantize(
    x: tl.tensor,
    given_scales: tl.tensor,
    table: tl.tensor,
    order: tl.tensor,
    slot_experts: tl.tensor,
    out: tl.tensor,
    out_scales: tl.tensor,
    grid_of_codes: Grid,
    source: int,
    rows: int,
    columns: int,
    span: int,
    x_stride: int,
    slots_per_row: int,
    per_place: int,
    per_expert: int,
    ALIGN: tl.constexpr,
    GROUPS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """code = round(x / scale), with a scale for each group of `span` columns of a row.

    An 8-bit `out` takes the codes, and a wider one code * scale. If `per_place`, so are its rows; x's are
    those of the tokens, unless `slots_per_row` is 0.
    """
    columns, span, x_stride = columns // ALIGN * ALIGN, span // ALIGN * ALIGN, x_stride // ALIGN * ALIGN
    groups_per_row = (columns + span - 1) // span
    group = tl.program_id(0).to(tl.int64) * GROUPS + tl.arange(0, GROUPS)
    row = group // groups_per_row
    live = row < rows
    expert = tl.zeros((GROUPS,), tl.int32)
    x_row = row
    if per_place:
        expert, slot = expert_at(row, table, order, slot_experts)
        live &= expert >= 0
        if slots_per_row:
            x_row = (slot // slots_per_row).to(tl.int64)
    first = ((group - row * groups_per_row) * span)[:, None]
    x += (x_row * x_stride)[:, None] + first
    out += (row * columns)[:, None] + first

    peak = tl.zeros((GROUPS,), tl.float32)
    if source >= OWN_PEAK:
        for start in range(0, span, WIDTH):
            k = start + tl.arange(0, WIDTH)[None, :]
            value = tl.load(x + k, mask=live[:, None] & (k < span) & (first + k < columns), other=0.0)
            peak = tl.maximum(peak, tl.max(tl.where(value == value, tl.abs(value.to(tl.float32)), INF), 1))
    given = tl.full((GROUPS,), 1.0, tl.float32)
    if (source < OWN_PEAK) | (source == E4M3_UNDER_GLOBAL):
        given = tl.load(given_scales + expert * per_expert, mask=live, other=1.0)
    scale = _scale(source, peak, given, grid_of_codes)

    for start in range(0, span, WIDTH):
        k = start + tl.arange(0, WIDTH)[None, :]
        inside = live[:, None] & (k < span) & (first + k < columns)
        ratio = tl.div_rn(tl.load(x + k, mask=inside, other=0.0).to(tl.float32), scale[:, None])
        lowest, highest, _, least_normal, steps = grid_of_codes
        code = _round_to(ratio, lowest, highest, least_normal, steps)
        if out_scales is None:
            code *= scale[:, None]
        tl.store(out + k, code.to(out.dtype.element_ty), mask=inside)
    if out_scales is not None:
        tl.store(out_scales + group, scale, mask=live)


@kernel
def _row_peaks(
    x: tl.tensor,
    table: tl.tensor,
    out: tl.tensor,
    rows: int,
    columns: int,
    x_stride: int,
    per_place: int,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """out[row] = the largest finite |x|, so that a padding row of NaN cannot spoil the others' scale."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    live = row < rows
    if per_place:
        live &= row < tl.load(table + 1)
    peaks = tl.zeros((ROWS, WIDTH), tl.float32)
    for start in range(0, columns, WIDTH):
        k = start + tl.arange(0, WIDTH)[None, :]
        value = tl.load(x + row[:, None] * x_stride + k, mask=live[:, None] & (k < columns), other=0.0)
        size = tl.abs(value.to(tl.float32))
        peaks = tl.maximum(peaks, tl.where(size < INF, size, 0.0))
    tl.store(out + row, tl.max(peaks, 1), mask=row < rows)


def _peaks(x: Tensor, plan: Plan | None, tiling: Tiling) -> Tensor:
    rows, columns = x.shape
    out = torch.empty(rows, dtype=torch.float32, device=x.device)
    block = tiling.block(rows, columns, on_card=(1, 1024))
    table, per_place = or_empty(None if plan is None else plan.table, x.device, torch.int32), plan is not None
    _row_peaks[(cdiv(rows, block[0]),)](x, table, out, rows, columns, x.stride(0), int(per_place), *block)
    return out


def quantize(source: Rows, stack: Stack, plan: Plan | None, dtype: torch.dtype, tiling: Tiling) -> Rows:
    """The rows as `stack` asks for them: codes and scales if `dtype` has 8 bits, else dequantized again."""
    if stack.format.inputs is None:
        return source
    rule, x, given = RULES[stack.format.inputs], source.values, stack.input_scales
    per_expert = given is not None and len(given) > 1
    plan = plan if source.per_place or per_expert else None
    if stack.format.inputs == "fp8_tensor":
        given = _peaks(_peaks(x, plan, tiling)[None, :], None, tiling)

    rows, columns = len(x) if plan is None else plan.slots, x.shape[1]
    span = min(input_span(stack.format) or columns, columns)
    if dtype == torch.float8_e4m3fn and rule.source == OWN_PEAK and span <= WIDEST_SPAN:
        job = Job.of(x, span)
        job.run(tiling)
        return Rows(job.codes, source.per_place, job.scales)
    groups, unused = cdiv(columns, span), or_empty(None, x.device, torch.int32)
    out = torch.empty((rows, columns), dtype=dtype, device=x.device)
    scales = (
        torch.empty((rows, groups), dtype=torch.float32, device=x.device) if dtype.itemsize == 1 else None
    )
    width = 32 if span <= 32 else 128 if span <= 256 else 1024
    per_program, width = tiling.block(rows * groups, span, on_card=(1024 // width, width))
    _quantize[(cdiv(rows * groups, per_program),)](
        x,
        or_empty(given, x.device),
        *((unused,) * 3 if plan is None else (plan.table, plan.order, plan.experts)),
        out,
        scales,
        rule.grid,
        source=rule.source.value,
        rows=rows,
        columns=columns,
        span=span,
        x_stride=x.stride(0),
        slots_per_row=0 if source.per_place else rows // len(x),
        per_place=int(plan is not None),
        per_expert=int(per_expert),
        ALIGN=alignment(columns, span, x.stride(0)),
        GROUPS=per_program,
        WIDTH=width,
    )
    return Rows(out, plan is not None, scales)
