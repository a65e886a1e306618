"""From tensors and a tile to the kernel's arguments."""

from typing import Any

import torch
from torch import Tensor
from triton.tools.ragged_tma import create_ragged_descriptor
from triton.tools.tensor_descriptor import TensorDescriptor

from moehunt.cases.spec import Activation
from moehunt.kernels.activation import curve_of
from moehunt.kernels.gemm.arguments import Matrices, Slots, Variant
from moehunt.kernels.gemm.kernel import gemm
from moehunt.kernels.gemm.method import is_aligned, weight_run
from moehunt.kernels.launch import TRITON_DTYPES, VECTOR, or_empty
from moehunt.kernels.quantize.inputs import input_span
from moehunt.kernels.routing.metadata import Plan
from moehunt.kernels.rows import Rows
from moehunt.kernels.tiles import Tile, Tiling, cdiv
from moehunt.kernels.weights.blocked_layout import SCALES_PER_WORD
from moehunt.kernels.weights.stack import CODES_PER_ELEMENT, Stack

_ACCUMULATORS_PER_WARP = 2048  # beside which a second product still fits the registers
_REGISTER_LIMITS = {4: (128, 168), 8: (128,)}  # by warps: the most for one more program on a processor
_REGISTERS_FOR_ADDRESSES = 32
_SILU = Activation()


def _variant(
    rows: Rows,
    stack: Stack,
    out: Rows,
    activation: Activation | None,
    weighted: bool,
    tile: Tile,
    tiling: Tiling,
    dtype: torch.dtype,
) -> Variant:
    form, x, direct = stack.format, rows.values, rows.scales is not None
    is_gated = activation is not None and activation.gated
    aligned = is_aligned(rows, stack, 2 if is_gated else 1)
    by_step, decoded = direct and stack.group_scales is not None, not direct and form.codes != "float"
    run, half = min(weight_run(stack), tile.depth), tile.weight_rows // 2
    paired = stack.paired and tiling.card.hopper and aligned
    tensor_cores = aligned and x.dtype != torch.float32
    # As wgmma's first operand the weights fill its 64 rows, and may come straight from registers.
    swap = tensor_cores and (decoded or tile.slots < 64)
    crowded = tile.slots * tile.weight_rows > _ACCUMULATORS_PER_WARP * tile.warps
    halves_apart = not swap and tile.slots < 16 * tile.warps  # in different warps, were they one product
    row_span = 0 if form.row_span >= stack.rows else form.row_span
    return Variant(
        slots=tile.slots,
        weight_rows=tile.weight_rows,
        depth=tile.depth,
        swap=swap,
        twice=by_step and tiling.card.hopper and (crowded or (is_gated and halves_apart)),
        tail=tile.tail,
        persistent=tile.persistent > 0,
        prefetch=tile.stages if by_step or paired else None,
        codes=form.codes,
        scales=form.scales,
        pack=CODES_PER_ELEMENT[form.codes],
        panel=stack.codes.shape[3] if stack.in_panels else 0,
        row_span=row_span,
        column_span=form.column_span,
        run=run if run >= 16 and not direct else 1,
        fields=SCALES_PER_WORD[form.scales] if stack.paired else 1,
        paired=paired,
        one_block=by_step and row_span % half == 0 and (not is_gated or stack.rows // 2 % half == 0),
        x_span=input_span(form) if by_step else 0,
        # The tensor cores' own sum errs far less than quantizing did. Only fp32 layers pay for a better one.
        imprecise=min(tile.depth, 128) if x.dtype == torch.float8_e4m3fn and dtype == torch.float32 else None,
        align=VECTOR if aligned else 1,
        even=aligned and stack.columns % tile.depth == 0 and stack.rows % tile.weight_rows == 0,
        gated=is_gated,
        plain=activation in (None, _SILU) and not weighted and stack.bias is None,
        rounded_to=None if out.scales is None else TRITON_DTYPES[dtype],
    )


def _descriptors(
    rows: Rows, stack: Stack, codes: Tensor, out: Rows, tile: Tile, V: Variant
) -> dict[str, Any]:
    """A gated matrix is described as two, so that one copy fetches the same rows of gate and up."""
    halves, tma = 2 if V.gated else 1, tile.tma
    lanes = [1, V.weight_rows // 2] if V.twice else [halves, V.weight_rows // halves]
    describe = TensorDescriptor.from_tensor
    names = ("x_tma", "x_tail_tma", "codes_tma", "scales_tma", "zeros_tma", "out_tma")
    found: dict[str, Any] = dict.fromkeys(names)
    if "x" in tma:
        found["x_tma"] = describe(rows.values, [V.slots, V.depth])
        found["x_tail_tma"] = describe(rows.values, [V.slots // 2, V.depth]) if V.tail else None
    if "w" in tma:
        width = min(V.depth // V.pack, V.panel or V.depth)
        panels = codes.flatten(0, 1).unflatten(1, (halves, -1))
        found["codes_tma"] = describe(panels, [V.depth // V.pack // width, *lanes, width])
    if "y" in tma:
        found["out_tma"] = create_ragged_descriptor(out.values, [V.slots, V.weight_rows // halves])
    # Fewer scales than threads, if loaded by pointers, would drag the weights through shared memory. And
    # each copy of weights by the engine first waits for all loads by pointers, so those should be few.
    words = cdiv(V.depth // V.run, V.fields)
    if V.paired and ("w" in tma or words * V.weight_rows < 32 * tile.warps):
        for name, groups in (("scales_tma", stack.group_scales), ("zeros_tma", stack.zeros)):
            if groups is not None:
                found[name] = describe(groups.mT.flatten(0, 1).unflatten(1, (halves, -1)), [words, *lanes])
    return found


def _register_limit(tile: Tile, V: Variant) -> dict[str, int]:
    """Left alone, ptxas spends on dequantizing ahead the registers that would hold one more program."""
    threads = 32 * tile.warps
    needed = (tile.slots + tile.depth // 2) * tile.weight_rows // threads + _REGISTERS_FOR_ADDRESSES
    limits = [limit for limit in _REGISTER_LIMITS.get(tile.warps, ()) if limit >= needed]
    return {"maxnreg": min(limits)} if V.paired and limits else {}


def multiply(
    rows: Rows,
    stack: Stack,
    plan: Plan | None,
    out: Rows,
    activation: Activation | None,
    weighted: bool,
    tile: Tile,
    tiling: Tiling,
    dtype: torch.dtype,
) -> None:
    x, places, width = rows.values, len(out), out.values.shape[1]
    variant = _variant(rows, stack, out, activation, weighted, tile, tiling, dtype)
    codes = stack.codes if rows.scales is None else stack.codes.view(x.dtype)
    placement, tiles_per_entry, tiles = None, 1, cdiv(places, tile.slots)
    if plan is not None:
        height = plan.height_for(tile.slots)
        placement, tiles_per_entry = (
            Slots(plan.tables[height], plan.order, plan.weights),
            height // tile.slots,
        )
        tiles = (len(placement.table) - 1) * tiles_per_entry
    programs = tiles * cdiv(width, tile.weight_rows // 2 if variant.gated else tile.weight_rows)
    scale_strides = (0, 0, 0) if stack.group_scales is None else stack.group_scales.stride()
    matrices = Matrices(
        codes,
        stack.channel_scales,
        stack.group_scales,
        stack.zeros,
        stack.group_index,
        or_empty(stack.bias, x.device),
        stack.members,
    )
    gemm[min(programs, tile.persistent * tiling.card.processors or programs), tile.parts](
        x,
        rows.scales,
        matrices,
        placement,
        out.values,
        out.scales,
        curve_of(activation or _SILU),
        **_descriptors(rows, stack, codes, out, tile, variant),
        places=places,
        N=width,
        K=stack.columns,
        steps=cdiv(stack.columns, tile.depth) // tile.parts,
        x_stride=x.stride(0),
        slots_per_row=places // len(x),
        scale_matrix_stride=scale_strides[0],
        scale_row_stride=scale_strides[1],
        scale_group_stride=scale_strides[2],
        tiles_per_entry=tiles_per_entry,
        sweep=tile.sweep,
        ahead=tile.ahead,
        gathered=int(not rows.per_place and len(x) > 1),
        plan_is_old=int(rows.per_place),
        hand_on=int(tiling.overlaps),
        weighted=int(weighted),
        has_bias=int(stack.bias is not None),
        squared=int(activation is not None and not variant.gated),
        V=variant,
        num_warps=tile.warps,
        num_stages=tile.stages,
        **tiling.card.chained,
        **_register_limit(tile, variant),
    )
