"""The host side of the GEMM. `project` prepares the input, fits a tile to the weights, and launches."""

from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor
from triton.tools.ragged_tma import create_ragged_descriptor
from triton.tools.tensor_descriptor import TensorDescriptor

from moehunt.cases.spec import Activation
from moehunt.kernels.activation import activate, activation_params
from moehunt.kernels.gemm.arguments import Matrices, RoutingPointers, Variant
from moehunt.kernels.gemm.kernel import gemm
from moehunt.kernels.gemm.selection import (
    code_dtype,
    common_scale_width,
    e4m3_group_k,
    mainloop_of,
    weight_scale_width,
)
from moehunt.kernels.launch import TRITON_DTYPES, VECTOR, Rows, alignment, or_empty
from moehunt.kernels.quantize.act_order import reorder
from moehunt.kernels.quantize.e4m3 import empty_codes
from moehunt.kernels.quantize.inputs import input_group_k, quantize
from moehunt.kernels.routing.metadata import RoutingMetadata
from moehunt.kernels.tiles import Stage, Tile, Tiling, cdiv
from moehunt.kernels.weights.blocked_layout import SCALES_PER_WORD
from moehunt.kernels.weights.stack import CODES_PER_ELEMENT, WeightStack

_WORD_COLUMNS = 64  # the blocked layout interleaves 4-bit codes within this many columns
_ACCUMULATORS_PER_WARP = 2048  # up to here, a step's dot result fits in registers beside the accumulator
# By num_warps: the register counts at which one more program fits on an SM.
_REGISTER_LIMITS = {4: (128, 168), 8: (128,)}
_REGISTERS_FOR_ADDRESSES = 32
_SILU = Activation()


def is_aligned(rows: Rows, stack: WeightStack, halves: int) -> bool:
    x = rows.values
    sizes = (stack.rows // halves, stack.columns, x.stride(0), x.data_ptr(), stack.codes.data_ptr())
    return alignment(*sizes) > 1


def fitted_tile(
    rows: Rows,
    stack: WeightStack,
    metadata: RoutingMetadata | None,
    tiling: Tiling,
    stage: Stage,
    *,
    gated: bool,
    result_dtype: torch.dtype,
    may_split: bool,
) -> Tile:
    """The tile that `tiling` selects, without the features that this GEMM cannot use."""
    halves = 2 if gated else 1
    loop = mainloop_of(stack, rows.values.dtype, tiling.gpu) if is_aligned(rows, stack, halves) else "scalar"
    tile = tiling.gemm(loop, stage, stack.rows, stack.columns, result_dtype.itemsize // halves)
    block_k = tile.block_k if rows.scales is None else min(tile.block_k, common_scale_width(stack))
    if CODES_PER_ELEMENT[stack.format.codes] > 1:
        block_k = max(block_k, _WORD_COLUMNS)
    steps, even = cdiv(stack.columns, block_k), stack.columns % block_k == 0
    split_k = tile.split_k if may_split and steps % tile.split_k == 0 else 1
    in_one_layout_block = (
        not stack.blocked or block_k <= stack.codes.shape[3] * CODES_PER_ELEMENT[stack.format.codes]
    )
    # After a TMA load, Triton concatenates layout blocks in registers, and also gate and up if they are the
    # first operand. That is safe only in mainloops that wait for each dot: see `hopper.fence_accumulator`.
    through_registers = gated and tile.block_m < 64 and loop in ("16bit", "8bit")
    possible = {
        "w": (in_one_layout_block and not through_registers) or (loop == "4bit" and even),
        "x": metadata is None or rows.is_sorted,
        "y": split_k == 1,
    }
    whole_entries = (
        metadata is not None and tile.block_m in metadata.schedules and stack.matrix_of_expert is None
    )
    return replace(
        tile,
        block_k=block_k,
        split_k=split_k,
        tma="".join(operand for operand in tile.tma if loop != "scalar" and possible[operand]),
        persistent=tile.persistent if whole_entries and split_k == 1 else 0,
    )


def _variant(
    rows: Rows,
    stack: WeightStack,
    out: Rows,
    activation: Activation | None,
    weighted: bool,
    tile: Tile,
    tiling: Tiling,
    dtype: torch.dtype,
) -> Variant:
    fmt, x, is_8bit = stack.format, rows.values, rows.scales is not None
    is_gated = activation is not None and activation.gated
    aligned = is_aligned(rows, stack, 2 if is_gated else 1)
    scale_per_step, decoded = is_8bit and stack.group_scales is not None, not is_8bit and fmt.codes != "float"
    scale_width, half = min(weight_scale_width(stack), tile.block_k), tile.block_n // 2
    use_int4x2 = stack.use_int4x2 and tiling.gpu.hopper and aligned
    tensor_cores = aligned and x.dtype != torch.float32
    # As wgmma's first operand the weights fill its 64 rows, and may come straight from registers.
    swap_ab = tensor_cores and (decoded or tile.block_m < 64)
    many_accumulators = tile.block_m * tile.block_n > _ACCUMULATORS_PER_WARP * tile.warps
    halves_apart = not swap_ab and tile.block_m < 16 * tile.warps  # one dot would put them in different warps
    group_n = 0 if fmt.group_n >= stack.rows else fmt.group_n
    # The FP8 accumulator's error is far below the quantization error, so only fp32 layers pay to promote it.
    promotes_fp8 = x.dtype == torch.float8_e4m3fn and dtype == torch.float32
    return Variant(
        block_m=tile.block_m,
        block_n=tile.block_n,
        block_k=tile.block_k,
        swap_ab=swap_ab,
        two_dots=scale_per_step and tiling.gpu.hopper and (many_accumulators or (is_gated and halves_apart)),
        tail=tile.tail,
        persistent=tile.persistent > 0,
        scale_stages=tile.stages if scale_per_step or use_int4x2 else None,
        codes=fmt.codes,
        scales=fmt.scales,
        pack_factor=CODES_PER_ELEMENT[fmt.codes],
        layout_width=stack.codes.shape[3] if stack.blocked else 0,
        group_n=group_n,
        group_k=fmt.group_k,
        scale_width=scale_width if scale_width >= 16 and not is_8bit else 1,
        scales_per_word=SCALES_PER_WORD[fmt.scales] if stack.use_int4x2 else 1,
        use_int4x2=use_int4x2,
        one_block=scale_per_step and group_n % half == 0 and (not is_gated or stack.rows // 2 % half == 0),
        x_group_k=input_group_k(fmt) if scale_per_step else 0,
        imprecise=min(tile.block_k, 128) if promotes_fp8 else None,
        align=VECTOR if aligned else 1,
        even=aligned and stack.columns % tile.block_k == 0 and stack.rows % tile.block_n == 0,
        gated=is_gated,
        simple_epilogue=activation in (None, _SILU) and not weighted and stack.bias is None,
        rounded_to=None if out.scales is None else TRITON_DTYPES[dtype],
    )


def _descriptors(
    rows: Rows, stack: WeightStack, codes: Tensor, out: Rows, tile: Tile, V: Variant
) -> dict[str, Any]:
    """The TMA descriptors. A gated matrix gets an axis of two, so one copy loads both gate and up rows."""
    halves, tma = 2 if V.gated else 1, tile.tma
    lanes = [1, V.block_n // 2] if V.two_dots else [halves, V.block_n // halves]
    describe = TensorDescriptor.from_tensor
    names = ("x_tma", "x_tail_tma", "codes_tma", "scales_tma", "zeros_tma", "out_tma")
    found: dict[str, Any] = dict.fromkeys(names)
    if "x" in tma:
        found["x_tma"] = describe(rows.values, [V.block_m, V.block_k])
        found["x_tail_tma"] = describe(rows.values, [V.block_m // 2, V.block_k]) if V.tail else None
    if "w" in tma:
        width = min(V.block_k // V.pack_factor, V.layout_width or V.block_k)
        layout_blocks = codes.flatten(0, 1).unflatten(1, (halves, -1))
        found["codes_tma"] = describe(layout_blocks, [V.block_k // V.pack_factor // width, *lanes, width])
    if "y" in tma:
        found["out_tma"] = create_ragged_descriptor(out.values, [V.block_m, V.block_n // halves])
    # Scales use TMA in two cases. A pointer load of fewer scales than threads would send the weights through
    # shared memory, and each TMA load of weights first waits for all outstanding pointer loads.
    words = cdiv(V.block_k // V.scale_width, V.scales_per_word)
    if V.use_int4x2 and ("w" in tma or words * V.block_n < 32 * tile.warps):
        for name, groups in (("scales_tma", stack.group_scales), ("zeros_tma", stack.zeros)):
            if groups is not None:
                found[name] = describe(groups.mT.flatten(0, 1).unflatten(1, (halves, -1)), [words, *lanes])
    return found


def _register_limit(tile: Tile, V: Variant) -> dict[str, int]:
    """Cap the registers. Otherwise ptxas uses them to dequantize ahead, and one program fewer fits an SM."""
    threads = 32 * tile.warps
    needed = (tile.block_m + tile.block_k // 2) * tile.block_n // threads + _REGISTERS_FOR_ADDRESSES
    limits = [limit for limit in _REGISTER_LIMITS.get(tile.warps, ()) if limit >= needed]
    return {"maxnreg": min(limits)} if V.use_int4x2 and limits else {}


def launch_gemm(
    rows: Rows,
    stack: WeightStack,
    metadata: RoutingMetadata | None,
    out: Rows,
    activation: Activation | None,
    weighted: bool,
    tile: Tile,
    tiling: Tiling,
    dtype: torch.dtype,
) -> None:
    """Launch the kernel on one stack, writing into `out`. `tile` must come from `fitted_tile`."""
    x, M, width = rows.values, len(out), out.values.shape[1]
    variant = _variant(rows, stack, out, activation, weighted, tile, tiling, dtype)
    codes = stack.codes if rows.scales is None else stack.codes.view(x.dtype)
    pointers, tiles_per_entry, tiles = None, 1, cdiv(M, tile.block_m)
    if metadata is not None:
        entry_rows = metadata.entry_rows_for(tile.block_m)
        pointers, tiles_per_entry = (
            RoutingPointers(metadata.schedules[entry_rows], metadata.slot_of_row, metadata.weights),
            entry_rows // tile.block_m,
        )
        tiles = (len(pointers.schedule) - 1) * tiles_per_entry
    programs = tiles * cdiv(width, tile.block_n // 2 if variant.gated else tile.block_n)
    matrices = Matrices(
        codes,
        stack.channel_scales,
        stack.group_scales,
        stack.zeros,
        stack.group_index,
        or_empty(stack.bias, x.device),
        stack.matrix_of_expert,
    )
    gemm[min(programs, tile.persistent * tiling.gpu.num_sms or programs), tile.split_k](
        x,
        rows.scales,
        matrices,
        pointers,
        out.values,
        out.scales,
        activation_params(activation or _SILU),
        **_descriptors(rows, stack, codes, out, tile, variant),
        M=M,
        N=width,
        K=stack.columns,
        steps=cdiv(stack.columns, tile.block_k) // tile.split_k,
        x_stride=x.stride(0),
        slots_per_row=M // len(x),
        **stack.scale_strides,
        tiles_per_entry=tiles_per_entry,
        group_size_m=tile.group_size_m,
        l2_prefetch=tile.l2_prefetch,
        gathered=int(not rows.is_sorted and len(x) > 1),
        metadata_is_ready=int(rows.is_sorted),
        launch_dependents=int(tiling.overlaps_launches),
        weighted=int(weighted),
        has_bias=int(stack.bias is not None),
        ungated=int(activation is not None and not variant.gated),
        V=variant,
        num_warps=tile.warps,
        num_stages=tile.stages,
        **tiling.gpu.pdl_options,
        **_register_limit(tile, variant),
    )


def gemm_input(
    rows: Rows, stack: WeightStack, metadata: RoutingMetadata | None, dtype: torch.dtype, tiling: Tiling
) -> Rows:
    """`rows` as the stack multiplies them: quantized unless they already are, and in its order of columns."""
    if rows.scales is None:
        rows = quantize(rows, stack, metadata, code_dtype(stack, tiling.gpu) or dtype, tiling)
    return reorder(rows, stack, metadata, tiling)


def project(
    source: Rows,
    stacks: list[WeightStack],
    metadata: RoutingMetadata | None,
    tiling: Tiling,
    dtype: torch.dtype,
    *,
    stage: Stage = "down",
    activation: Activation | None = None,
    weighted: bool = False,
    out_dtype: torch.dtype | None = None,
    allow_split_k: bool = False,
    next_stacks: list[WeightStack] | None = None,
) -> Rows:
    """act(W x + bias), with one row per slot in expert order, or without `metadata` per row of `source`.

    `dtype` is the layer's. If `weighted`, x is multiplied by the slot's routing weight. With `allow_split_k`,
    the result may be left as partial sums. It is quantized for `next_stacks` if that saves a launch.
    """
    device, is_gated = source.values.device, activation is not None and activation.gated
    M = len(source) if metadata is None else metadata.slots
    width = stacks[0].rows // 2 if is_gated else stacks[0].rows
    group_k = e4m3_group_k(next_stacks, tiling.gpu) if next_stacks and is_gated else None

    def empty(split_k: int, columns: int, dtype: torch.dtype) -> Rows:
        values = torch.empty((split_k * M, columns), dtype=dtype, device=device)
        return Rows(values, metadata is not None, split_k=split_k)

    def quantized(group_k: int) -> Rows:
        codes, scales = empty_codes(M, width, group_k, device)
        return Rows(codes, metadata is not None, scales)

    out = None
    for stack in stacks:
        rows = gemm_input(source, stack, metadata, dtype, tiling)
        if metadata is not None and (specialized := tiling.specialized(stage)):
            # Imported only here, since Gluon cannot call functions that the interpreter has taken over.
            from moehunt.kernels.gemm.specialized.launcher import launch_specialized

            quantizes = group_k == specialized.BLOCK_N // 2 and not specialized.swaps_ab(tiling.loop)
            out = quantized(specialized.BLOCK_N // 2) if quantizes else empty(1, width, dtype)
            launch_specialized(rows, stack, metadata, out, activation, specialized, tiling, dtype)
            return out
        tile = fitted_tile(
            rows,
            stack,
            metadata,
            tiling,
            stage,
            gated=is_gated,
            result_dtype=out_dtype or dtype,
            may_split=len(stacks) == 1 and (allow_split_k or is_gated),
        )
        if tile.split_k > 1:
            out = empty(tile.split_k, stack.rows, torch.float32)
            launch_gemm(rows, stack, metadata, out, None, weighted, tile, tiling, dtype)
            if activation is None:
                return out
            gate, up = (_with_values(out, half) for half in out.values.chunk(2, dim=1))
            return activate(gate, up, activation, dtype, group_k, tiling)
        if len(stacks) == 1 and group_k == tile.block_n // 2 and width % group_k == 0:
            out = quantized(group_k)
        elif out is None:
            out = empty(1, width, out_dtype or dtype)
        launch_gemm(rows, stack, metadata, out, activation, weighted, tile, tiling, dtype)
    assert out is not None
    return out


def _with_values(rows: Rows, values: Tensor) -> Rows:
    return Rows(values, rows.is_sorted, split_k=rows.split_k)
