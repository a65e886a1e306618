"""The math warps' epilogue: the activation, FP8 quantization, and the store through shared memory."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma
from triton.tools.ragged_tma import to_ragged_indices

from moehunt.kernels.activation import ActivationParams, gated_activation, swiglu
from moehunt.kernels.gemm.arguments import WorkTile
from moehunt.kernels.gemm.specialized.pipeline import HALF, barrier, tma_store
from moehunt.kernels.hopper import round_through
from moehunt.kernels.quantize.e4m3 import to_e4m3


class Results(NamedTuple):
    tma: tma.tensor_descriptor  # ragged, so that a store ends at the tile's last row
    scales: gl.tensor | None
    N: gl.tensor
    act_params: ActivationParams


@gluon.jit
def halves(y: gl.tensor, AXIS: gl.constexpr) -> gl.tuple:
    """The two halves of a matrix along an axis. Each thread keeps its own elements."""
    if AXIS == 0:
        pairs = y.reshape(2, y.shape[0] // 2, y.shape[1]).permute(1, 2, 0)
    else:
        pairs = y.reshape(y.shape[0], 2, y.shape[1] // 2).permute(0, 2, 1)
    return gl.split(pairs)


@gluon.jit
def _boxes(y: gl.tensor, ROWS: gl.constexpr, COLUMNS: gl.constexpr) -> tuple[gl.tensor, ...]:
    """y cut into boxes of this size, along the one axis in which it is larger."""
    if y.shape[0] == ROWS and y.shape[1] == COLUMNS:
        boxes = (y,)
    else:
        first, second = halves(y, 0 if y.shape[0] > ROWS else 1)
        boxes = _boxes(first, ROWS, COLUMNS) + _boxes(second, ROWS, COLUMNS)
    return boxes


@gluon.jit
def epilogue(
    lower: gl.tuple,
    upper: gl.tuple,
    out: Results,
    buffers: gl.shared_memory_descriptor,
    work: WorkTile,
    V: gl.constexpr,
) -> None:
    """Store a warpgroup's share of a tile, which `work` describes.

    `lower` and `upper` are the halves' scaled accumulators, each as [rows, columns] for consecutive rows.
    """
    ROWS: gl.constexpr = out.tma.block_shape[2]
    COLUMNS: gl.constexpr = out.tma.block_shape[3]
    results: gl.tuple = ()
    if V.gated:
        for part in gl.static_range(len(lower)):
            if V.swiglu:
                results += (swiglu(lower[part], upper[part]),)
            else:
                results += (gated_activation(lower[part], upper[part], out.act_params),)
    else:
        results = lower + upper
    if out.scales is not None:
        codes, scale = to_e4m3(round_through(results[0], V.rounded_to))
        index = gl.arange(0, scale.shape[0], scale.type.layout)
        at = (work.first + index).to(gl.int64) * (out.N // HALF) + work.column // HALF
        gl.store(out.scales + at, scale, mask=index < work.count)
        results = (codes,)
    boxes: gl.tuple = ()
    for part in gl.static_range(len(results)):
        boxes += _boxes(results[part].to(out.tma.dtype), ROWS, COLUMNS)

    PER_HALF: gl.constexpr = len(boxes) // (1 if V.gated else 2)
    for first in gl.static_range(0, len(boxes), gl.constexpr(V.store_buffers)):
        tma.store_wait(0)
        barrier()
        for box in gl.static_range(first, min(first + V.store_buffers, len(boxes))):
            buffers.index(box - first).reshape([ROWS, COLUMNS]).store(boxes[box])
        fence_async_shared()
        barrier()
        for box in gl.static_range(first, min(first + V.store_buffers, len(boxes))):
            c0, c1, c2 = to_ragged_indices(work.first, work.count, box % PER_HALF * ROWS if V.swap_ab else 0)
            column = work.column + box // PER_HALF * HALF + (0 if V.swap_ab else box % PER_HALF * COLUMNS)
            tma_store(out.tma, [c0, c1, c2, column], buffers.index(box - first))
