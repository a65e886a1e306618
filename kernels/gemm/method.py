"""How a stack is multiplied: in which type, with what kind of inner loop, and by which tile."""

import torch
from msgspec.structs import replace

from moehunt.kernels.launch import alignment
from moehunt.kernels.quantize.e4m3 import WIDEST_SPAN
from moehunt.kernels.quantize.inputs import E4M3, INT8, RULES, input_span
from moehunt.kernels.routing.metadata import Plan
from moehunt.kernels.rows import Rows
from moehunt.kernels.tiles import Card, Loop, Stage, Tile, Tiling, cdiv
from moehunt.kernels.weights.stack import CODES_PER_ELEMENT, Stack

_LEAST_DIRECT_RUN = 64  # scaling the accumulator more often costs more than dequantizing the weights
_INT32_SAFE_DEPTH = 2**17
_WORD_COLUMNS = 64  # the 4-bit codes of so many columns are shuffled among their words


def _run_length(span: int, columns: int) -> int:
    """The longest power of two of columns that never straddles two scales."""
    return 2**30 if span == 0 or span >= columns else span & -span


def weight_run(stack: Stack) -> int:
    return 1 if stack.group_index is not None else _run_length(stack.format.column_span, stack.columns)


def _direct_run(stack: Stack) -> int:
    return min(weight_run(stack), _run_length(input_span(stack.format), stack.columns))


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


def e4m3_span(stacks: list[Stack], card: Card) -> int | None:
    """The columns under one scale, if `e4m3.to_e4m3` can make this projection's input."""
    stack = stacks[0]
    dynamic = len(stacks) == 1 and stack.format.inputs in ("fp8_token", "fp8_group")
    span = min(input_span(stack.format) or stack.columns, stack.columns)
    return span if dynamic and span <= WIDEST_SPAN and code_dtype(stack, card) is not None else None


def loop_of(stack: Stack, dtype: torch.dtype, card: Card) -> Loop:
    """For inputs whose loads can be vectorised."""
    if alignment(stack.rows, stack.columns) == 1:
        return "scalar"
    if code_dtype(stack, card) is not None:
        return "8bit" if stack.group_scales is None else "8bit_block"
    if dtype == torch.float32 or weight_run(stack) < 16:
        return "scalar"
    if stack.format.codes == "float":
        return "16bit"
    return "4bit" if stack.paired and card.hopper else "decoded"


def is_aligned(rows: Rows, stack: Stack, halves: int) -> bool:
    x = rows.values
    sizes = (stack.rows // halves, stack.columns, x.stride(0), x.data_ptr(), stack.codes.data_ptr())
    return alignment(*sizes) > 1


def fitted_tile(
    rows: Rows,
    stack: Stack,
    plan: Plan | None,
    tiling: Tiling,
    stage: Stage,
    *,
    gated: bool,
    result_dtype: torch.dtype,
    may_split: bool,
) -> Tile:
    """The tiling's choice, without whatever this GEMM cannot do."""
    halves = 2 if gated else 1
    loop = loop_of(stack, rows.values.dtype, tiling.card) if is_aligned(rows, stack, halves) else "scalar"
    tile = tiling.gemm(loop, stage, stack.rows, stack.columns, result_dtype.itemsize // halves)
    depth = tile.depth if rows.scales is None else min(tile.depth, _direct_run(stack))
    if CODES_PER_ELEMENT[stack.format.codes] > 1:
        depth = max(depth, _WORD_COLUMNS)
    steps, even = cdiv(stack.columns, depth), stack.columns % depth == 0
    parts = tile.parts if may_split and steps % tile.parts == 0 else 1
    in_one_panel = (
        not stack.in_panels or depth <= stack.codes.shape[3] * CODES_PER_ELEMENT[stack.format.codes]
    )
    # Triton joins several panels in registers, and gate and up too if they are the first operand. Only the
    # loops that wait for each product may hold weights there: see `hopper.pin`.
    through_registers = gated and tile.slots < 64 and loop in ("16bit", "8bit")
    possible = {
        "w": (in_one_panel and not through_registers) or (loop == "4bit" and even),
        "x": plan is None or rows.per_place,
        "y": parts == 1,
    }
    whole_entries = plan is not None and tile.slots in plan.tables and stack.members is None
    return replace(
        tile,
        depth=depth,
        parts=parts,
        tma="".join(operand for operand in tile.tma if loop != "scalar" and possible[operand]),
        persistent=tile.persistent if whole_entries and parts == 1 else 0,
    )
