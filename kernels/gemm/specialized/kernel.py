"""The kernel's entry: it allocates the ring of stages, and starts the loading and the math warps."""

from functools import partial

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma

from moehunt.kernels.activation import ActivationParams
from moehunt.kernels.gemm.specialized.epilogue import Results
from moehunt.kernels.gemm.specialized.loader import Inputs, Schedule, Weights, load
from moehunt.kernels.gemm.specialized.math import ChannelScales, multiply
from moehunt.kernels.gemm.specialized.pipeline import HALF, Ring
from moehunt.kernels.hopper import pdl_wait
from moehunt.kernels.launch import kernel

_VECTOR_LAYOUT = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
# An SM has 512 registers for each thread of a warpgroup, and a launch takes a multiple of 8 for each.
REGISTERS_AT_LAUNCH = 168
_MATH_REGISTERS, _LOADER_REGISTERS = gl.constexpr(232), gl.constexpr(40)


@gluon.jit
def _vectors(DTYPE: gl.constexpr, LENGTH: gl.constexpr, V: gl.constexpr) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(DTYPE, [V.stages, LENGTH], _VECTOR_LAYOUT)


@gluon.jit
def _mbarriers(ARRIVALS: gl.constexpr, V: gl.constexpr) -> gl.shared_memory_descriptor:
    mbarriers = gl.allocate_shared_memory(gl.int64, [V.stages, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(gl.constexpr(V.stages)):
        mbarrier.init(mbarriers.index(stage), ARRIVALS)
    return mbarriers


@gluon.jit
def _boxes_for(descriptor: tma.tensor_descriptor, COUNT: gl.constexpr) -> gl.shared_memory_descriptor:
    SHAPE: gl.constexpr = [COUNT] + descriptor.block_shape  # noqa: RUF005 (Triton 3.6 cannot unpack here)
    return gl.allocate_shared_memory(descriptor.dtype, SHAPE, descriptor.layout)


@gluon.jit
def _ring(x: Inputs, w: Weights, LOADER_WARPS: gl.constexpr, V: gl.constexpr) -> Ring:
    DTYPE: gl.constexpr = x.data.dtype.element_ty
    LAYOUT: gl.constexpr = gl.NVMMASharedLayout(128, DTYPE.primitive_bitwidth)
    inputs: gl.tuple = ()
    x_scales: gl.tuple = ()
    for part in gl.static_range(1 if V.block_m == V.main_rows else 2):
        inputs += (
            gl.allocate_shared_memory(
                DTYPE, [V.stages, V.row_step if part else V.main_rows, V.block_k], LAYOUT
            ),
        )
        if x.scales is not None:
            x_scales += (_vectors(gl.float32, V.row_step if part else V.main_rows, V),)
    w_scales: gl.tuple = ()
    if w.group_scales is not None:
        w_scales += (_vectors(w.group_scales.dtype.element_ty, 2 * HALF if V.loop == "4bit" else 2, V),)
    if w.zeros is not None:
        w_scales += (_vectors(gl.int32, 2 * HALF, V),)
    # One arrival announces the bytes of the TMA loads. If there are other loads, each thread adds one.
    full = _mbarriers(1 if LOADER_WARPS == 1 else 1 + 32 * LOADER_WARPS, V)
    empty, work = _mbarriers(2, V), _vectors(gl.int32, 4, V)
    return Ring(full, empty, work, _boxes_for(w.tma, V.stages), inputs, x_scales, w_scales)


@partial(kernel, jit=gluon.jit)
def specialized_gemm(
    values: gl.tensor,
    scales: gl.tensor | None,
    channel_scales: gl.tensor | None,
    group_scales: gl.tensor | None,
    zeros: gl.tensor | None,
    entries: gl.tensor,
    slot_of_row: gl.tensor,
    out_scales: gl.tensor | None,
    act_params: ActivationParams,
    x_tma: tma.tensor_descriptor | None,
    x_rest_tma: tma.tensor_descriptor | None,
    codes_tma: tma.tensor_descriptor,
    out_tma: tma.tensor_descriptor,
    N: int,
    steps: int,
    x_stride: int,
    slots_per_row: int,
    rows_per_matrix: int,
    rows_per_step: int,
    columns_per_step: int,
    channel_scales_per_matrix: int,
    scale_matrix_stride: int,
    scale_row_stride: int,
    scale_group_stride: int,
    group_size_m: int,
    counter: int,
    launch_dependents: int,
    V: gl.constexpr,
) -> None:
    """out[row] = act(W[expert] x), as in `gemm`. Each program is persistent, and has an SM to itself."""
    half_offset = N if V.gated else gl.to_tensor(HALF)
    x_tmas = () if x_tma is None else (x_tma,) if x_rest_tma is None else (x_tma, x_rest_tma)
    x = Inputs(values, scales, x_tmas, x_stride, slot_of_row, slots_per_row)
    w = Weights(
        codes_tma,
        rows_per_matrix,
        rows_per_step,
        columns_per_step,
        half_offset,
        group_scales,
        zeros,
        scale_matrix_stride,
        scale_row_stride,
        scale_group_stride,
    )
    scales_apart = half_offset if V.per_channel else channel_scales_per_matrix - 1
    channels = ChannelScales(channel_scales, channel_scales_per_matrix, scales_apart)
    out = Results(out_tma, out_scales, N, act_params)
    LOADER_WARPS: gl.constexpr = 1 if x_tma is not None and V.loop == "16bit" else 4
    ring = _ring(x, w, LOADER_WARPS, V)
    buffers = _boxes_for(out_tma, V.store_buffers), _boxes_for(out_tma, V.store_buffers)
    fence_async_shared()

    pdl_wait(launch_dependents)
    columns = N // (HALF if V.gated else 2 * HALF)
    schedule = Schedule(entries, gl.load(entries), columns, group_size_m, steps, counter)
    if gl.program_id(0) < schedule.tiles * columns:
        gl.warp_specialize(
            [
                (multiply, (ring, steps, channels, out, buffers[0], 0, V)),
                (multiply, (ring, steps, channels, out, buffers[1], 1, V)),
                (load, (ring, schedule, x, w, V)),
            ],
            [4, LOADER_WARPS],
            [_MATH_REGISTERS, _LOADER_REGISTERS],
        )
