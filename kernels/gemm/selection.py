"""Which mainloop and which kernel a stack of weights can take."""

import math

import torch
from torch import Tensor

from moehunt.kernels.launch import VECTOR, alignment
from moehunt.kernels.quantize.e4m3 import MAX_GROUP_K
from moehunt.kernels.quantize.inputs import E4M3, INT8, RULES, input_group_k
from moehunt.kernels.tiles import GEMV_LOOPS, Gemv, GpuInfo, Mainloop, Specialized, Stage
from moehunt.kernels.weights.blocked_layout import SCALES_PER_WORD
from moehunt.kernels.weights.stack import WeightStack

HALVES: dict[Stage, int] = {"up": 2, "down": 1}  # of a gated layer's matrices
_MIN_SCALE_WIDTH_FOR_8BIT_DOT = 64  # below this, scaling the accumulator costs more than dequantizing
_INT32_SAFE_K = 2**17
_MAX_GATHERED_ELEMENTS = 2**33  # the warp-specialized kernel counts 16-byte vectors in an int32


def _scale_width(group_k: int, columns: int) -> int:
    """The largest power-of-two K step that never straddles two scale groups."""
    return 2**30 if group_k == 0 or group_k >= columns else group_k & -group_k


def weight_scale_width(stack: WeightStack) -> int:
    return 1 if stack.group_index is not None else _scale_width(stack.format.group_k, stack.columns)


def common_scale_width(stack: WeightStack) -> int:
    return min(weight_scale_width(stack), _scale_width(input_group_k(stack.format), stack.columns))


def code_dtype(stack: WeightStack, gpu: GpuInfo) -> torch.dtype | None:
    """The 8-bit dtype in which tensor cores can multiply inputs and weights directly, or None."""
    fmt = stack.format
    if (
        fmt.inputs is None
        or fmt.scales != "float"
        or stack.zeros is not None
        or stack.column_order is not None
    ):
        return None
    grouped_inputs = 0 < input_group_k(fmt) < stack.columns
    if common_scale_width(stack) < _MIN_SCALE_WIDTH_FOR_8BIT_DOT or (
        grouped_inputs and stack.group_scales is None
    ):
        return None
    code_format = RULES[fmt.inputs].code_format
    if fmt.codes == "e4m3" and code_format == E4M3 and gpu.has_e4m3:
        return torch.float8_e4m3fn
    if fmt.codes == "int8" and code_format == INT8 and stack.columns < _INT32_SAFE_K:
        return torch.int8
    return None


def e4m3_group_k(stacks: list[WeightStack], gpu: GpuInfo) -> int | None:
    """The input's quantization group size, if an earlier kernel can produce it with `to_e4m3`, or None."""
    stack = stacks[0]
    dynamic = (
        len(stacks) == 1 and stack.format.inputs in ("fp8_token", "fp8_group") and not stack.format.ue8m0
    )
    group_k = min(input_group_k(stack.format) or stack.columns, stack.columns)
    return group_k if dynamic and group_k <= MAX_GROUP_K and code_dtype(stack, gpu) is not None else None


def mainloop_of(stack: WeightStack, dtype: torch.dtype, gpu: GpuInfo) -> Mainloop:
    """The mainloop that these weights take, assuming an aligned input."""
    if alignment(stack.rows, stack.columns) == 1:
        return "scalar"
    if code_dtype(stack, gpu) is not None:
        return "8bit" if stack.group_scales is None else "8bit_block"
    if dtype == torch.float32 or weight_scale_width(stack) < 16:
        return "scalar"
    if stack.format.codes == "float":
        return "16bit"
    return "4bit" if stack.use_int4x2 and gpu.hopper else "decoded"


def specializable(
    x: Tensor, up: list[WeightStack], down: list[WeightStack], loop: Mainloop, gpu: GpuInfo
) -> frozenset[Stage]:
    """The routed experts' GEMMs that the warp-specialized kernel can run, for a layer's input x."""
    if not gpu.hopper or x.dtype == torch.float32 or len(x) == 1:
        return frozenset()
    stacks = _plain_stacks(x, up if len(x) * x.stride(0) < _MAX_GATHERED_ELEMENTS else [], down, loop, gpu)
    return frozenset(
        stage for stage, stack in stacks.items() if _suits_specialized(stack, loop, gpu, HALVES[stage])
    )


def gemv_stages(
    x: Tensor, top_k: int, up: list[WeightStack], down: list[WeightStack], loop: Mainloop, gpu: GpuInfo
) -> frozenset[Stage]:
    """The routed experts' GEMMs that can run as GEMVs, for a layer's input x."""
    if len(x) > 1 or top_k > Gemv.MAX_TOP_K or loop not in GEMV_LOOPS:
        return frozenset()
    return frozenset(
        stage
        for stage, stack in _plain_stacks(x, up, down, loop, gpu).items()
        if (stack.format.inputs is None or code_dtype(stack, gpu) == torch.float8_e4m3fn)
        and rows_under_one_scale(stack, stage) >= VECTOR
    )


def rows_under_one_scale(stack: WeightStack, stage: Stage) -> int:
    """The largest power of two that divides gate, up or down, and each of their blocks of group scales."""
    in_blocks = stack.group_scales is not None and stack.format.group_n < stack.rows
    rows = math.gcd(stack.rows // HALVES[stage], stack.format.group_n if in_blocks else 0)
    return rows & -rows


def _plain_stacks(
    x: Tensor, up: list[WeightStack], down: list[WeightStack], loop: Mainloop, gpu: GpuInfo
) -> dict[Stage, WeightStack]:
    """The projections with aligned operands, one format of this mainloop, no bias and no act-order gather."""
    stages: dict[Stage, list[WeightStack]] = {
        "up": up if alignment(x.stride(0), x.data_ptr()) > 1 else [],
        "down": down,
    }
    return {
        stage: stack
        for stage, stacks in stages.items()
        if len(stacks) == 1
        and mainloop_of(stack := stacks[0], x.dtype, gpu) == loop
        and alignment(stack.codes.data_ptr()) > 1
        and all(each is None for each in (stack.bias, stack.matrix_of_expert, stack.column_order))
    }


def _suits_specialized(stack: WeightStack, loop: Mainloop, gpu: GpuInfo, halves: int) -> bool:
    fmt, block_k = stack.format, Specialized.block_k(loop)
    if stack.rows % Specialized.BLOCK_N or stack.columns % block_k:
        return False
    is_fp8, by_channel = code_dtype(stack, gpu) == torch.float8_e4m3fn, stack.channel_scales is not None
    if loop == "8bit":  # a scale for each row, or one for all of gate, of up or of down
        return is_fp8 and by_channel and (fmt.group_n == 1 or fmt.group_n * halves >= stack.rows)
    if loop == "8bit_block":
        return is_fp8 and not by_channel and fmt.group_n == fmt.group_k == input_group_k(fmt) == block_k
    if loop == "4bit":  # one word holds a row's scales for a whole step
        return fmt.inputs is None and not by_channel and fmt.group_k * SCALES_PER_WORD[fmt.scales] >= block_k
    return loop == "16bit" and fmt.inputs is None and not by_channel
