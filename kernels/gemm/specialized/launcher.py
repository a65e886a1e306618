"""The host side of the warp-specialized GEMM."""

import torch
from torch import Tensor
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor
from triton.tools.ragged_tma import create_ragged_descriptor

from moehunt.cases.spec import Activation
from moehunt.kernels.activation import activation_params
from moehunt.kernels.gemm.specialized.kernel import REGISTERS_AT_LAUNCH, specialized_gemm
from moehunt.kernels.gemm.specialized.pipeline import HALF, Variant
from moehunt.kernels.launch import TRITON_DTYPES, Rows
from moehunt.kernels.routing.metadata import COUNTERS, RoutingMetadata
from moehunt.kernels.tiles import Specialized, Tiling
from moehunt.kernels.weights.blocked_layout import SCALES_PER_WORD
from moehunt.kernels.weights.stack import CODES_PER_ELEMENT, WeightStack

_SWIZZLE_BYTES = 128


def _descriptor(base: Tensor, shape: list[int], strides: list[int], box: list[int]) -> TensorDescriptor:
    layout = gl.NVMMASharedLayout(min(box[-1] * base.itemsize, _SWIZZLE_BYTES), 8 * base.itemsize, len(box))
    return TensorDescriptor(base, shape, strides, box, layout)


def _variant(
    stack: WeightStack,
    out: Rows,
    activation: Activation | None,
    tile: Specialized,
    tiling: Tiling,
    dtype: torch.dtype,
) -> Variant:
    fmt, loop = stack.format, tiling.loop
    tile_bytes = tile.block_m * (tile.BLOCK_N // 2 if activation else tile.BLOCK_N) * out.values.itemsize
    boxes = tile_bytes // (2 * tile.row_step(loop) * tile.STORE_BYTES)
    return Variant(
        loop=loop,
        block_m=tile.block_m,
        main_rows=1 << tile.block_m.bit_length() - 1,
        row_step=tile.row_step(loop),
        block_k=tile.block_k(loop),
        stages=tile.stages,
        swap_ab=tile.swaps_ab(loop),
        gated=activation is not None,
        swiglu=activation == Activation(),
        store_buffers=min(boxes, tile.store_buffers(tiling.gpu, loop)),  # what is left over serves as L1
        rounded_to=None if out.scales is None else TRITON_DTYPES[dtype],
        per_channel=fmt.group_n == 1,
        codes=fmt.codes,
        scales=fmt.scales,
        group_k=fmt.group_k,
        scales_per_word=SCALES_PER_WORD[fmt.scales] if stack.use_int4x2 else 1,
    )


def launch_specialized(
    rows: Rows,
    stack: WeightStack,
    metadata: RoutingMetadata,
    out: Rows,
    activation: Activation | None,
    tile: Specialized,
    tiling: Tiling,
    dtype: torch.dtype,
) -> None:
    """Launch the kernel on one stack, writing into `out`. `tile` must come from `Tiling.specialized`."""
    x, N, V = rows.values, out.values.shape[1], _variant(stack, out, activation, tile, tiling, dtype)
    codes = stack.codes if rows.scales is None else stack.codes.view(x.dtype)
    step_width, width = V.block_k // CODES_PER_ELEMENT[V.codes], codes.shape[3]
    half_offset = N if V.gated else HALF.value
    codes_tma = _descriptor(
        codes,
        [2, codes.numel() // width - half_offset, width],
        [half_offset * width, width, 1],
        [2, HALF.value, step_width],
    )
    ragged = create_ragged_descriptor(out.values, [V.row_step, tile.STORE_BYTES // out.values.itemsize])
    x_tmas = [
        _descriptor(x, [*x.shape], [*x.stride()], [size, V.block_k]) if size and rows.is_sorted else None
        for size in (V.main_rows, V.block_m - V.main_rows)
    ]
    specialized_gemm[(tiling.gpu.num_sms,)](
        x,
        rows.scales,
        stack.channel_scales,
        stack.group_scales,
        stack.zeros,
        metadata.schedules[tile.block_m],
        metadata.slot_of_row,
        out.scales,
        activation_params(activation or Activation()),
        *x_tmas,
        codes_tma,
        _descriptor(out.values, ragged.shape, ragged.strides, ragged.block_shape),
        N=N,
        steps=stack.columns // V.block_k,
        x_stride=x.stride(0),
        slots_per_row=len(out) // len(x),
        rows_per_matrix=codes.shape[1] * stack.rows,
        rows_per_step=stack.rows if stack.blocked else 0,
        columns_per_step=0 if stack.blocked else step_width,
        channel_scales_per_matrix=1 if stack.channel_scales is None else stack.channel_scales.shape[1],
        **stack.scale_strides,
        group_size_m=tile.group_size_m,
        counter=COUNTERS["up" if V.gated else "down"] if tile.dynamic else 0,
        launch_dependents=int(tiling.overlaps_launches),
        V=V,
        num_warps=4,
        maxnreg=REGISTERS_AT_LAUNCH,
        **tiling.gpu.pdl_options,
    )
