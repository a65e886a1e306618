"""Quantizes a GEMM's input: to 8-bit codes and scales, or back to the layer's dtype (fake quantization)."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from moehunt.cases.scheme import InputQuant
from moehunt.kernels.launch import Rows, alignment, kernel, or_empty
from moehunt.kernels.quantize.e4m3 import MAX_GROUP_K, MIN_SCALE, Fp8Quantization
from moehunt.kernels.routing.metadata import RoutingMetadata, expert_at
from moehunt.kernels.tiles import Tiling, cdiv
from moehunt.kernels.weights.stack import Format, WeightStack

# Where a scale comes from.
STATIC = tl.constexpr(0)  # it is given
TENSOR_AMAX = tl.constexpr(1)  # from the whole tensor's amax, which is given
GROUP_AMAX = tl.constexpr(2)  # from the amax of the row or group
POWER_OF_TWO = tl.constexpr(3)  # MX: a power of two, from the group's amax
E4M3_UNDER_GLOBAL = tl.constexpr(4)  # NVFP4: an e4m3 scale, divided by a given global factor

INF = tl.constexpr(float("inf"))
EXPONENT_BITS = tl.constexpr(0x7F800000)
MANTISSA_BITS = tl.constexpr(0x007FFFFF)
QUARTER = tl.constexpr(0x200000)  # in an fp32 mantissa


class CodeFormat(NamedTuple):
    """The values that a code can take."""

    lowest: float
    highest: float
    full_scale: float  # a dynamic scale maps amax to this
    min_normal: float  # below it the spacing is constant
    steps: float  # values from one power of two to the next


E4M3 = CodeFormat(-448.0, 448.0, 448.0, 2.0**-6, 8.0)
E2M1 = CodeFormat(-6.0, 6.0, 6.0, 1.0, 2.0)
INT8 = CodeFormat(-128.0, 127.0, 127.5, 128.0, 128.0)


class Rule(NamedTuple):
    code_format: CodeFormat
    source: tl.constexpr
    group_k: int = 0  # the group size, if the format fixes it


RULES: dict[InputQuant, Rule] = {
    "fp8_static": Rule(E4M3, STATIC),
    "fp8_tensor": Rule(E4M3, TENSOR_AMAX),
    "fp8_token": Rule(E4M3, GROUP_AMAX),
    "fp8_group": Rule(E4M3, GROUP_AMAX),
    "int8_static": Rule(INT8, STATIC),
    "int8_token": Rule(INT8, GROUP_AMAX),
    "mxfp8": Rule(E4M3, POWER_OF_TWO, 32),
    "mxfp4": Rule(E2M1, POWER_OF_TWO, 32),
    "nvfp4": Rule(E2M1, E4M3_UNDER_GLOBAL, 16),
}


def input_group_k(fmt: Format) -> int:
    """How many columns of an input row share one scale; 0 for all of them."""
    return 0 if fmt.inputs is None else RULES[fmt.inputs].group_k or fmt.input_group_k


@triton.jit
def _binade(value: tl.tensor, carry: tl.constexpr = 0) -> tl.tensor:
    """2^floor(log2 |value|), after adding `carry` to the mantissa's bits."""
    return ((value.to(tl.int32, bitcast=True) + carry) & EXPONENT_BITS).to(tl.float32, bitcast=True)


@triton.jit
def _round_to(value: tl.tensor, lowest: float, highest: float, min_normal: float, steps: float) -> tl.tensor:
    """Round to the nearest value of a `CodeFormat`, ties to even, saturating. The fp32 addition rounds."""
    value = tl.where(value > highest, highest, tl.where(value < lowest, lowest, value))
    shift = tl.maximum(_binade(value), min_normal) * (12582912.0 / steps)  # 1.5 * 2^23 spacings
    return (value + shift) - shift


@triton.jit
def _scale(source: int, amax: tl.tensor, given: tl.tensor, code_format: CodeFormat) -> tl.tensor:
    full_scale = tl.zeros_like(amax) + code_format.full_scale
    if source == STATIC:
        scale = given
    elif source == TENSOR_AMAX:
        scale = tl.div_rn(given, full_scale)
    elif source == GROUP_AMAX:
        scale = tl.div_rn(amax, full_scale)
    elif source == POWER_OF_TWO:
        scale = tl.div_rn(_binade(amax, QUARTER), _binade(full_scale))  # a mantissa of 1.75 rounds up
    else:
        stored = _round_to(tl.div_rn(amax, full_scale) * given, -448.0, 448.0, 0.015625, 8.0)
        scale = tl.div_rn(stored, given)
    return tl.maximum(scale, MIN_SCALE)


@kernel
def _quantize(
    x: tl.tensor,
    given_scales: tl.tensor,
    schedule: tl.tensor,
    slot_of_row: tl.tensor,
    slot_experts: tl.tensor,
    out: tl.tensor,
    out_scales: tl.tensor,
    code_format: CodeFormat,
    source: int,
    rows: int,
    columns: int,
    group_k: int,
    x_stride: int,
    slots_per_row: int,
    is_sorted: int,
    per_expert: int,
    UE8M0: tl.constexpr,
    ALIGN: tl.constexpr,
    GROUPS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """code = round(x / scale), with a scale for each group of `group_k` columns of a row.

    With `out_scales`, `out` receives the codes, and without, code * scale. If `is_sorted`, the rows of `out`
    are in expert order. Those of x are then in token order, unless `slots_per_row` is 0.
    """
    columns, group_k, x_stride = columns // ALIGN * ALIGN, group_k // ALIGN * ALIGN, x_stride // ALIGN * ALIGN
    groups_per_row = (columns + group_k - 1) // group_k
    group = tl.program_id(0).to(tl.int64) * GROUPS + tl.arange(0, GROUPS)
    row = group // groups_per_row
    live = row < rows
    expert = tl.zeros((GROUPS,), tl.int32)
    x_row = row
    if is_sorted:
        expert, slot = expert_at(row, schedule, slot_of_row, slot_experts)
        live &= expert >= 0
        if slots_per_row:
            x_row = (slot // slots_per_row).to(tl.int64)
    first = ((group - row * groups_per_row) * group_k)[:, None]
    x += (x_row * x_stride)[:, None] + first
    out += (row * columns)[:, None] + first

    amax = tl.zeros((GROUPS,), tl.float32)
    if source >= GROUP_AMAX:
        for start in range(0, group_k, WIDTH):
            k = start + tl.arange(0, WIDTH)[None, :]
            value = tl.load(x + k, mask=live[:, None] & (k < group_k) & (first + k < columns), other=0.0)
            amax = tl.maximum(amax, tl.max(tl.where(value == value, tl.abs(value.to(tl.float32)), INF), 1))
    given = tl.full((GROUPS,), 1.0, tl.float32)
    if (source < GROUP_AMAX) | (source == E4M3_UNDER_GLOBAL):
        given = tl.load(given_scales + expert * per_expert, mask=live, other=1.0)
    scale = _scale(source, amax, given, code_format)
    if UE8M0:  # any mantissa but 0 carries into the exponent
        scale = _binade(scale, MANTISSA_BITS)

    for start in range(0, group_k, WIDTH):
        k = start + tl.arange(0, WIDTH)[None, :]
        inside = live[:, None] & (k < group_k) & (first + k < columns)
        ratio = tl.div_rn(tl.load(x + k, mask=inside, other=0.0).to(tl.float32), scale[:, None])
        lowest, highest, _, min_normal, steps = code_format
        code = _round_to(ratio, lowest, highest, min_normal, steps)
        if out_scales is None:
            code *= scale[:, None]
        tl.store(out + k, code.to(out.dtype.element_ty), mask=inside)
    if out_scales is not None:
        tl.store(out_scales + group, scale, mask=live)


@kernel
def _row_amax(
    x: tl.tensor,
    schedule: tl.tensor,
    out: tl.tensor,
    rows: int,
    columns: int,
    x_stride: int,
    is_sorted: int,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """out[row] = the largest finite |x|, so that NaN in a padding row cannot reach the tensor's scale."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    live = row < rows
    if is_sorted:
        live &= row < tl.load(schedule + 1)
    amax = tl.zeros((ROWS, WIDTH), tl.float32)
    for start in range(0, columns, WIDTH):
        k = start + tl.arange(0, WIDTH)[None, :]
        value = tl.load(x + row[:, None] * x_stride + k, mask=live[:, None] & (k < columns), other=0.0)
        size = tl.abs(value.to(tl.float32))
        amax = tl.maximum(amax, tl.where(size < INF, size, 0.0))
    tl.store(out + row, tl.max(amax, 1), mask=row < rows)


def _amax_by_row(x: Tensor, metadata: RoutingMetadata | None, tiling: Tiling) -> Tensor:
    rows, columns = x.shape
    out = torch.empty(rows, dtype=torch.float32, device=x.device)
    block = tiling.block(rows, columns, on_gpu=(1, 1024))
    schedule, is_sorted = (
        or_empty(None if metadata is None else metadata.schedule, x.device, torch.int32),
        metadata is not None,
    )
    _row_amax[(cdiv(rows, block[0]),)](x, schedule, out, rows, columns, x.stride(0), int(is_sorted), *block)
    return out


def quantize(
    source: Rows, stack: WeightStack, metadata: RoutingMetadata | None, dtype: torch.dtype, tiling: Tiling
) -> Rows:
    """Quantize as `stack` requires: to codes and scales if `dtype` has 8 bits, else to dequantized values."""
    if stack.format.inputs is None:
        return source
    rule, x, given = RULES[stack.format.inputs], source.values, stack.input_scales
    per_expert = given is not None and len(given) > 1
    metadata = metadata if source.is_sorted or per_expert else None
    if stack.format.inputs == "fp8_tensor":
        given = _amax_by_row(_amax_by_row(x, metadata, tiling)[None, :], None, tiling)

    rows, columns = len(x) if metadata is None else metadata.slots, x.shape[1]
    group_k = min(input_group_k(stack.format) or columns, columns)
    plain_amax = rule.source == GROUP_AMAX and not stack.format.ue8m0
    if dtype == torch.float8_e4m3fn and plain_amax and group_k <= MAX_GROUP_K:
        quant = Fp8Quantization.of(x, group_k)
        quant.run(tiling)
        return Rows(quant.codes, source.is_sorted, quant.scales)
    groups, unused = cdiv(columns, group_k), or_empty(None, x.device, torch.int32)
    out = torch.empty((rows, columns), dtype=dtype, device=x.device)
    scales = (
        torch.empty((rows, groups), dtype=torch.float32, device=x.device) if dtype.itemsize == 1 else None
    )
    width = 32 if group_k <= 32 else 128 if group_k <= 256 else 1024
    per_program, width = tiling.block(rows * groups, group_k, on_gpu=(1024 // width, width))
    _quantize[(cdiv(rows * groups, per_program),)](
        x,
        or_empty(given, x.device),
        *((unused,) * 3 if metadata is None else (metadata.schedule, metadata.slot_of_row, metadata.experts)),
        out,
        scales,
        rule.code_format,
        source=rule.source.value,
        rows=rows,
        columns=columns,
        group_k=group_k,
        x_stride=x.stride(0),
        slots_per_row=0 if source.is_sorted else rows // len(x),
        is_sorted=int(metadata is not None),
        per_expert=int(per_expert),
        UE8M0=stack.format.ue8m0,
        ALIGN=alignment(columns, group_k, x.stride(0)),
        GROUPS=per_program,
        WIDTH=width,
    )
    return Rows(out, metadata is not None, scales)
