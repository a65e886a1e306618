"""What the GEMM's functions hand to one another."""

from dataclasses import dataclass
from typing import NamedTuple

import triton.language as tl

from moehunt.kernels.activation import Curve
from moehunt.kernels.weights.stack import Encoding


@dataclass(frozen=True, kw_only=True)
class Variant:
    """All that is fixed at compile time."""

    # The tile. It has two halves of weight rows: gate and up if `gated`, else the lower and the upper.
    slots: int
    weight_rows: int
    depth: int
    swap: bool  # weights are the product's first operand
    twice: bool  # each half is a product of its own
    tail: bool
    persistent: bool
    prefetch: int | None  # stages by which scales are loaded ahead
    # The weights.
    codes: Encoding
    scales: Encoding
    pack: int  # codes in a stored element
    panel: int  # stored elements in a panel's row; 0 for row-major
    row_span: int  # 0: one scale for all rows
    column_span: int  # 0: one scale for all columns
    run: int  # columns of a step that share a scale
    fields: int  # group scales or zero points in a stored element
    paired: bool  # `pairs` dequantizes them
    one_block: bool  # each half of the tile lies in one block of scales
    # The inputs and the result.
    x_span: int  # columns under one input scale; 0 for all
    imprecise: int | None  # fp8 terms that the tensor cores may sum before fp32 takes over; None for all
    align: int
    even: bool  # no tile reaches past N, and no step past K
    gated: bool
    plain: bool  # no bias, no routing weight, and no activation but plain SwiGLU
    rounded_to: tl.dtype | None  # the dtype that the result passes through before it is quantized

    def __repr__(self) -> str:
        """Triton puts this into its cache key, and into the names of functions."""
        return "_".join(str(value) for value in vars(self).values())


class Matrices(NamedTuple):
    """The tensors of a `Stack`."""

    codes: tl.tensor
    channel_scales: tl.tensor | None
    group_scales: tl.tensor | None
    zeros: tl.tensor | None
    group_index: tl.tensor | None
    bias: tl.tensor
    members: tl.tensor | None


class Slots(NamedTuple):
    """The tensors of a `Plan`."""

    table: tl.tensor
    order: tl.tensor
    weights: tl.tensor


class Inputs(NamedTuple):
    data: tl.tensor
    scales: tl.tensor | None
    tma: tl.tensor_descriptor | None
    stride: tl.tensor
    gathered: tl.tensor  # rows are found through the plan's order
    slots_per_row: tl.tensor


class Weights(NamedTuple):
    stored: Matrices
    codes_tma: tl.tensor_descriptor | None
    scales_tma: tl.tensor_descriptor | None
    zeros_tma: tl.tensor_descriptor | None
    N: tl.tensor  # columns of the result; a gated matrix has 2N rows
    K: tl.tensor
    scale_matrix_stride: tl.tensor
    scale_row_stride: tl.tensor
    scale_group_stride: tl.tensor


class Results(NamedTuple):
    data: tl.tensor
    scales: tl.tensor | None
    tma: tl.tensor_descriptor | None
    places: tl.tensor
    curve: Curve
    weighted: tl.tensor
    has_bias: tl.tensor
    squared: tl.tensor


class Work(NamedTuple):
    """One tile: `count` places from `first`, times the rows of one matrix from `column`."""

    matrix: tl.tensor
    first: tl.tensor
    count: tl.tensor
    column: tl.tensor
