"""The GEMV's mainloop: a few weight rows times x, with one 16-byte vector of each in every thread and K step.

The weights go straight to registers. So a program can load its first ones before x exists, which Triton's
pipelining of a `tl.dot` loop cannot express. Along K, all sizes and positions count vectors.
"""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl

from moehunt.kernels.gemv.vectors import NEIGHBORS, WORDS, vector_dots


@dataclass(frozen=True, kw_only=True)
class Variant:
    """The compile-time parameters, `V` in the kernels."""

    dtype: tl.dtype  # of x and the weights
    block_n: int  # weight rows of a program, gate and up together
    gated: bool
    slots: int  # of a program
    per_slot: int  # threads
    stages: int  # K steps that are loaded together
    layout_width: int  # of a row in a layout block; 0 for row-major
    group_n: int  # 0: one scale for all rows
    group_k: int  # 0: one scale for all of K
    x_group_k: int

    def __repr__(self) -> str:
        """Triton puts this into its cache key, and into the names of functions."""
        return "_".join(str(value) for value in vars(self).values())


class Operands(NamedTuple):
    x: tl.tensor  # contiguous rows, as int32
    x_scales: tl.tensor | None
    codes: tl.tensor  # as int32
    channel_scales: tl.tensor | None
    group_scales: tl.tensor | None
    N: tl.tensor  # the rows of a matrix, gate and up together
    K: tl.tensor


class ScaleStrides(NamedTuple):
    """Of the group scales. They are apart from `Operands`, on whose integers Triton specializes a kernel."""

    matrix: tl.tensor
    row: tl.tensor
    group: tl.tensor


@triton.jit
def weight_rows(at: Operands, first: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """The program's rows from `first`. If gated, those of gate and then those of up."""
    lane = tl.arange(0, V.block_n)
    HALF: tl.constexpr = V.block_n // 2
    return first + (lane % HALF + lane // HALF * (at.N // 2) if V.gated else lane)


@triton.jit
def channel_scales(at: Operands, matrix: tl.tensor, rows: tl.tensor, V: tl.constexpr) -> tl.tensor:
    if at.channel_scales is None:
        scales = 1.0
    else:
        index = matrix * tl.cdiv(at.N, V.group_n) + rows // V.group_n if V.group_n else matrix + rows * 0
        scales = tl.load(at.channel_scales + index, mask=matrix >= 0, other=0.0)
    return scales


@triton.jit
def _positions(step: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """Each thread's vector along K."""
    return step * V.per_slot + tl.arange(0, V.slots * V.per_slot) % V.per_slot


@triton.jit
def _load_vectors(rows: tl.tensor, index: tl.tensor, live: tl.tensor) -> tl.tensor:
    """Vector `index` after each pointer of `rows`. All words lie along one axis, and so do the threads."""
    index = tl.where(live, index, -1)  # a broadcast mask would lose its hint, and the load its vectorization
    words = (index[:, None] * WORDS + tl.arange(0, WORDS)[None, :]).reshape(1, index.shape[0] * WORDS)
    words = tl.max_contiguous(tl.multiple_of(words, [WORDS, WORDS]), [1, WORDS])
    return tl.load(rows + words, mask=tl.max_constancy(words >= 0, [1, WORDS]), other=0)


@triton.jit
def _load_scales(
    first: tl.tensor, stride: tl.tensor, k: tl.tensor, live: tl.tensor, K: tl.tensor, GROUP_K: tl.constexpr
) -> tl.tensor:
    """[1, threads]. A thread past K may hold the products of its neighbors, and so gets their scale."""
    k = k // NEIGHBORS * NEIGHBORS
    return tl.load(first + (k // GROUP_K if GROUP_K else k * 0) * stride, mask=live & (k < K), other=0.0)[
        None, :
    ]


@triton.jit
def _group_scales(
    at: Operands, strides: ScaleStrides, matrix: tl.tensor, row: tl.tensor, k: tl.tensor, V: tl.constexpr
) -> tl.tensor:
    first = matrix * strides.matrix + (row // V.group_n if V.group_n else 0) * strides.row
    return _load_scales(at.group_scales + first, strides.group, k, matrix >= 0, at.K, tl.constexpr(V.group_k))


@triton.jit
def load_weights(
    at: Operands, strides: ScaleStrides, matrix: tl.tensor, first: tl.tensor, step: tl.tensor, V: tl.constexpr
) -> tl.tuple:
    """For each stage from `step`: the codes, and their scales if those change along K.

    `matrix` is the int64 expert or -1, for all threads or for each.
    """
    rows = weight_rows(at, first, V)[:, None]
    starts = at.codes + (rows * V.layout_width if V.layout_width else rows.to(tl.int64) * at.K) * WORDS
    stages: tl.tuple = ()
    for stage in tl.static_range(tl.constexpr(V.stages)):
        k = _positions(step + stage, V)
        if V.layout_width:
            block = matrix * tl.cdiv(at.K, V.layout_width) + k // V.layout_width
            index = block * at.N * V.layout_width + k % V.layout_width
        else:
            index = matrix * at.N * at.K + k
        loaded: tl.tuple = (_load_vectors(starts, index, (matrix >= 0) & (k < at.K)),)
        if at.group_scales is not None:
            scales = _group_scales(at, strides, matrix, first, k, V)
            if V.gated:
                is_up = tl.arange(0, V.block_n)[:, None] >= V.block_n // 2
                scales = tl.where(is_up, _group_scales(at, strides, matrix, first + at.N // 2, k, V), scales)
            loaded += (scales,)
        stages += (loaded,)
    return stages


@triton.jit
def _add_products(
    total: tl.tensor,
    weights: tl.tuple,
    at: Operands,
    x_row: tl.tensor,
    live: tl.tensor,
    step: tl.tensor,
    V: tl.constexpr,
) -> tl.tensor:
    """Adds each thread's share of the stages from `step` to fp32 [block_n, threads]. All loads go first."""
    DTYPE: tl.constexpr = V.dtype
    inputs: tl.tuple = ()
    for stage in tl.static_range(tl.constexpr(V.stages)):
        k = _positions(step + stage, V)
        loaded: tl.tuple = (_load_vectors(at.x, x_row * at.K + k, live & (k < at.K)),)
        if at.group_scales is not None:
            first = at.x_scales + x_row * (tl.cdiv(at.K, V.x_group_k) if V.x_group_k else 1)
            loaded += (_load_scales(first, 1, k, live, at.K, tl.constexpr(V.x_group_k)),)
        inputs += (loaded,)
    for stage in tl.static_range(len(inputs)):
        dots = vector_dots(weights[stage][0], inputs[stage][0], DTYPE)
        if at.group_scales is not None:
            dots *= inputs[stage][1] * weights[stage][1]
        total += dots
    return total


@triton.jit
def dot_products(
    weights: tl.tuple,
    at: Operands,
    strides: ScaleStrides,
    matrix: tl.tensor,
    first: tl.tensor,
    x_row: tl.tensor,
    V: tl.constexpr,
) -> tl.tensor:
    """fp32 [block_n, slots], without the channel scales. `weights` are `load_weights` of step 0."""
    ONE_X_SCALE: tl.constexpr = at.x_scales is not None and at.group_scales is None
    live, total = matrix >= 0, tl.full((V.block_n, V.slots * V.per_slot), 0, tl.float32)
    if ONE_X_SCALE:
        x_scale = tl.load(at.x_scales + x_row + 0 * _positions(0, V), mask=live, other=0.0)
    total = _add_products(total, weights, at, x_row, live, 0, V)
    for step in range(V.stages, tl.cdiv(at.K, V.per_slot), V.stages):
        total = _add_products(
            total, load_weights(at, strides, matrix, first, step, V), at, x_row, live, step, V
        )
    if ONE_X_SCALE:
        total *= x_scale[None, :]
    return tl.sum(total.reshape(V.block_n, V.slots, V.per_slot), 2)
