"""One projection of all places: prepare its input, choose how to multiply, and launch the GEMM."""

import torch
from torch import Tensor

from moehunt.cases.spec import Activation
from moehunt.kernels.activate import activate
from moehunt.kernels.gemm.launcher import multiply
from moehunt.kernels.gemm.method import code_dtype, e4m3_span, fitted_tile
from moehunt.kernels.quantize.act_order import reorder
from moehunt.kernels.quantize.e4m3 import empty_codes
from moehunt.kernels.quantize.inputs import quantize
from moehunt.kernels.routing.metadata import Plan
from moehunt.kernels.rows import Rows
from moehunt.kernels.tiles import Stage, Tiling
from moehunt.kernels.weights.stack import Stack


def project(
    source: Rows,
    stacks: list[Stack],
    plan: Plan | None,
    tiling: Tiling,
    dtype: torch.dtype,
    *,
    stage: Stage = "down",
    activation: Activation | None = None,
    weighted: bool = False,
    out_dtype: torch.dtype | None = None,
    in_parts: bool = False,
    next_stacks: list[Stack] | None = None,
) -> Rows:
    """act(W x + bias) with a row for each place of `plan`, or without a plan for each row of `source`.

    `dtype` is the layer's. If `weighted`, x is multiplied by the slot's routing weight. With `in_parts`, the
    result may be left as partial sums. It may come quantized for `next_stacks`, where that saves a launch.
    """
    device, is_gated = source.values.device, activation is not None and activation.gated
    places = len(source) if plan is None else plan.slots
    width = stacks[0].rows // 2 if is_gated else stacks[0].rows
    span = e4m3_span(next_stacks, tiling.card) if next_stacks and is_gated else None

    def empty(parts: int, columns: int, dtype: torch.dtype) -> Rows:
        values = torch.empty((parts * places, columns), dtype=dtype, device=device)
        return Rows(values, plan is not None, parts=parts)

    out = None
    for stack in stacks:
        rows = source
        if rows.scales is None:
            rows = quantize(rows, stack, plan, code_dtype(stack, tiling.card) or dtype, tiling)
        rows = reorder(rows, stack, plan, tiling)
        tile = fitted_tile(
            rows,
            stack,
            plan,
            tiling,
            stage,
            gated=is_gated,
            result_dtype=out_dtype or dtype,
            may_split=len(stacks) == 1 and (in_parts or is_gated),
        )
        if tile.parts > 1:
            out = empty(tile.parts, stack.rows, torch.float32)
            multiply(rows, stack, plan, out, None, weighted, tile, tiling, dtype)
            if activation is None:
                return out
            gate, up = (_with_values(out, half) for half in out.values.chunk(2, dim=1))
            return activate(gate, up, activation, dtype, span, tiling)
        if len(stacks) == 1 and span == tile.weight_rows // 2 and width % span == 0:
            codes, scales = empty_codes(places, width, span, device)
            out = Rows(codes, plan is not None, scales)
        elif out is None:
            out = empty(1, width, out_dtype or dtype)
        multiply(rows, stack, plan, out, activation, weighted, tile, tiling, dtype)
    assert out is not None
    return out


def _with_values(rows: Rows, values: Tensor) -> Rows:
    return Rows(values, rows.per_place, parts=rows.parts)
