"""The host side of the GEMVs."""

from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from moehunt.cases.spec import Activation
from moehunt.kernels.activation import activation_params
from moehunt.kernels.combine import SharedExpert
from moehunt.kernels.gemm.launcher import gemm_input
from moehunt.kernels.gemm.selection import HALVES, rows_under_one_scale
from moehunt.kernels.gemv.kernels import down_gemv, gate_up_gemv
from moehunt.kernels.gemv.mainloop import Operands, Variant
from moehunt.kernels.launch import TRITON_DTYPES, Rows
from moehunt.kernels.quantize.inputs import input_group_k
from moehunt.kernels.routing.metadata import RoutingMetadata
from moehunt.kernels.tiles import Stage, Tiling, cdiv
from moehunt.kernels.weights.stack import WeightStack


def _arguments(
    rows: Rows, stack: WeightStack, metadata: RoutingMetadata, stage: Stage, tiling: Tiling
) -> dict[str, Any]:
    """Those that both kernels take."""
    fmt, x, tile = stack.format, rows.values, tiling.gemv(stage)
    assert tile is not None
    tile = tile.for_layer(tiling.loop, stage, stack.columns, metadata.slots)
    vector, slots = tile.vector(tiling.loop), tile.slots(stage, metadata.slots)
    variant = Variant(
        dtype=TRITON_DTYPES.get(x.dtype, tl.float8e4nv),
        block_n=min(tile.block_n, HALVES[stage] * rows_under_one_scale(stack, stage)),
        gated=stage == "up",
        slots=slots,
        per_slot=tile.threads // slots,
        stages=tile.stages,
        layout_width=stack.codes.shape[3] // vector if stack.blocked else 0,
        group_n=0 if fmt.group_n >= stack.rows else fmt.group_n,
        group_k=cdiv(fmt.group_k, vector),
        x_group_k=cdiv(input_group_k(fmt), vector),
    )
    operands = Operands(
        x.view(torch.int32),
        rows.scales,
        stack.codes.view(torch.int32),
        stack.channel_scales,
        stack.group_scales,
        stack.rows,
        stack.columns // vector,
    )
    arguments = {"at": operands, "slot_experts": metadata.experts, "row_of_slot": metadata.row_of_slot}
    # Without a limit, ptxas saves registers by moving each load down to its use, and so serializes them.
    limit = {"maxnreg": tile.max_registers(tiling.loop)} if tiling.gpu.kind == "cuda" else {}
    return (
        arguments
        | stack.scale_strides
        | {"V": variant, "num_warps": tile.warps}
        | limit
        | tiling.gpu.pdl_options
    )


def gate_up(
    x: Rows,
    stack: WeightStack,
    metadata: RoutingMetadata,
    activation: Activation,
    tiling: Tiling,
    dtype: torch.dtype,
) -> Rows:
    """act(gate x) * up x for each slot, in expert order."""
    x = gemm_input(x, stack, metadata, dtype, tiling)
    arguments = _arguments(x, stack, metadata, "up", tiling)
    out = torch.empty((metadata.slots, stack.rows // 2), dtype=dtype, device=x.values.device)
    gate_up_gemv[stack.rows // arguments["V"].block_n, metadata.slots](
        out=out,
        act_params=activation_params(activation),
        is_sorted=int(x.is_sorted),
        SWIGLU=activation == Activation(),
        **arguments,
    )
    return Rows(out, is_sorted=True)


def down_and_combine(
    h: Rows,
    stack: WeightStack,
    metadata: RoutingMetadata,
    shared: SharedExpert,
    tiling: Tiling,
    dtype: torch.dtype,
    out_dtype: torch.dtype,
    *,
    weighted: bool,
) -> Tensor:
    """The down projection of each slot, and what `combine` makes of them: [1, hidden]."""
    arguments = _arguments(gemm_input(h, stack, metadata, dtype, tiling), stack, metadata, "down", tiling)
    out = torch.empty((1, stack.rows), dtype=out_dtype, device=h.values.device)
    down_gemv[(stack.rows // arguments["V"].block_n,)](
        slot_weights=metadata.weights,
        out=out,
        top_k=metadata.slots,
        weighted=int(weighted),
        DTYPE=TRITON_DTYPES[dtype],
        **shared.arguments(out.device, dtype),
        **arguments,
    )
    return out
