"""One projection of all slots: quantize its input, choose how to multiply, and launch the GEMM."""

import torch
from torch import Tensor

from moehunt.cases.spec import Activation
from moehunt.kernels.activation import curve_of
from moehunt.kernels.decode import DECODERS
from moehunt.kernels.gemm import Matrices, Slots, gemm
from moehunt.kernels.launch import alignment, or_empty
from moehunt.kernels.quantize import E4M3, INT8, RULES, Rows, input_span, quantize
from moehunt.kernels.reorder import reorder
from moehunt.kernels.sort import Plan
from moehunt.kernels.tiles import Card, Tiling, Work, cdiv
from moehunt.kernels.weights import CODES_PER_ELEMENT, Stack

_LEAST_DIRECT_RUN = 64  # scaling the accumulator more often costs more than dequantizing the weights
_INT32_SAFE_DEPTH = 2**17


def _run_length(span: int, columns: int) -> int:
    """The longest power of two of columns that never straddles two scales."""
    return 2**30 if span == 0 or span >= columns else span & -span


def _weight_run(stack: Stack) -> int:
    return 1 if stack.group_index is not None else _run_length(stack.format.column_span, stack.columns)


def _direct_run(stack: Stack) -> int:
    return min(_weight_run(stack), _run_length(input_span(stack.format), stack.columns))


def code_dtype(stack: Stack, card: Card) -> torch.dtype | None:
    """The 8-bit type in which tensor cores can multiply inputs and weights as they are, if there is one."""
    form = stack.format
    if (
        form.inputs is None
        or form.scales != "float"
        or stack.zeros is not None
        or stack.column_order is not None
    ):
        return None
    grouped_inputs = 0 < input_span(form) < stack.columns
    if _direct_run(stack) < _LEAST_DIRECT_RUN or (grouped_inputs and stack.group_scales is None):
        return None
    grid = RULES[form.inputs].grid
    if form.codes == "e4m3" and grid == E4M3 and card.has_e4m3:
        return torch.float8_e4m3fn
    if form.codes == "int8" and grid == INT8 and stack.columns < _INT32_SAFE_DEPTH:
        return torch.int8
    return None


def _work(x: Tensor, stack: Stack, align: int) -> Work:
    vectorised = align > 1 and x.data_ptr() % 16 == 0 and stack.codes.data_ptr() % 16 == 0
    if not vectorised or x.dtype == torch.float32 or _weight_run(stack) < 16:
        return "scalar"
    if x.element_size() == 1:
        return "8bit"
    return "16bit" if stack.format.codes == "float" else "decoded"


def _multiply(
    rows: Rows,
    stack: Stack,
    plan: Plan | None,
    out: Tensor,
    activation: Activation | None,
    weighted: bool,
    tiling: Tiling,
) -> None:
    x, form, device, (slots, width) = rows.values, stack.format, out.device, out.shape
    direct = rows.scales is not None
    is_gated = activation is not None and activation.gated
    align = alignment(width, stack.columns, x.stride(0), stack.codes.shape[2])
    work = _work(x, stack, align)
    height = tiling.table_height(slots, 1) if plan is None else plan.height
    tile = tiling.gemm(work, height, stack.rows, stack.columns)
    depth = min(tile.depth, _direct_run(stack)) if direct else tile.depth
    run = min(_weight_run(stack), depth)
    tiles = cdiv(slots, tile.slots) if plan is None else len(plan.table) * (height // tile.slots)
    columns = tile.weight_rows // 2 if is_gated else tile.weight_rows
    scaled_by_step = direct and stack.group_scales is not None
    # As wgmma's first operand the weights fill its 64 rows, and may come straight from registers.
    swap = work == "decoded" or (work != "scalar" and tile.slots < 64)
    scale_strides = (0, 0, 0) if stack.group_scales is None else stack.group_scales.stride()

    matrices = Matrices(
        stack.codes.view(x.dtype) if direct else stack.codes,
        or_empty(stack.channel_scales, device),
        stack.group_scales,
        stack.zeros,
        stack.group_index,
        or_empty(stack.bias, device),
        stack.members,
    )
    if plan is None:
        unused = or_empty(None, device, torch.int32)
        placement = Slots(unused, unused, or_empty(None, device))
    else:
        placement = Slots(plan.table, plan.order, plan.weights)
    gemm[(tiles * cdiv(width, columns),)](
        x,
        rows.scales,
        matrices,
        placement,
        out,
        curve_of(activation or Activation()),
        slots=slots,
        N=width,
        K=stack.columns,
        x_stride=x.stride(0),
        w_stride=stack.codes.shape[2],
        slots_per_row=slots // len(x),
        table_height=height,
        x_span=input_span(form) or stack.columns,
        row_span=form.row_span,
        column_span=form.column_span or stack.columns,
        scale_matrix_stride=scale_strides[0],
        scale_row_stride=scale_strides[1],
        scale_group_stride=scale_strides[2],
        routed=int(plan is not None),
        weighted=int(weighted),
        has_channel_scales=int(stack.channel_scales is not None),
        has_bias=int(stack.bias is not None),
        squared=int(activation is not None and not is_gated),
        GATED=is_gated,
        DECODE=DECODERS[form.codes],
        DECODE_SCALE=DECODERS[form.scales],
        PACK=CODES_PER_ELEMENT[form.codes],
        RUN=run if run >= 16 and not direct else 1,
        ONE_BLOCK=scaled_by_step and form.row_span % columns == 0 and (not is_gated or width % columns == 0),
        ALIGN=align,
        SWAP=swap,
        PIN=work == "decoded" and tiling.card.kind == "cuda",
        BM=tile.slots,
        BN=tile.weight_rows,
        BK=depth,
        STAGES=tile.stages if scaled_by_step else None,  # given to the loop, it prefetches scales too
        num_warps=tile.warps,
        num_stages=tile.stages,
    )


def project(
    source: Rows,
    stacks: list[Stack],
    plan: Plan | None,
    tiling: Tiling,
    *,
    activation: Activation | None = None,
    weighted: bool = False,
    dtype: torch.dtype | None = None,
) -> Rows:
    """act(W x + bias) with a row for each slot of `plan`, or without a plan for each row of `source`.

    If `weighted`, x is multiplied by the slot's routing weight. The result has x's dtype unless told.
    """
    x = source.values
    slots = len(x if plan is None else plan.experts)
    width = stacks[0].rows // 2 if activation is not None and activation.gated else stacks[0].rows
    out = torch.empty((slots, width), dtype=dtype or x.dtype, device=x.device)
    for stack in stacks:
        rows = quantize(source, stack, plan, code_dtype(stack, tiling.card) or x.dtype, tiling)
        _multiply(reorder(rows, stack, plan, tiling), stack, plan, out, activation, weighted, tiling)
    return Rows(out, per_slot=plan is not None)
