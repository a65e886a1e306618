"""The structs that the GEMM's device functions pass to each other."""

from dataclasses import dataclass
from typing import NamedTuple

import triton.language as tl

from moehunt.kernels.activation import ActivationParams
from moehunt.kernels.weights.stack import Encoding


@dataclass(frozen=True, kw_only=True)
class Variant:
    """The GEMM's compile-time parameters, `V` in the kernel. Each distinct value compiles one kernel."""

    # The tile. Its N dimension has two halves: gate and up if `gated`, else the lower and upper rows.
    block_m: int
    block_n: int
    block_k: int
    swap_ab: bool  # compute W x^T, with the weights as the dot's first operand
    two_dots: bool  # each half has its own dot and accumulator
    tail: bool
    persistent: bool
    scale_stages: int | None  # pipeline stages for the loads of scales
    # The weights.
    codes: Encoding
    scales: Encoding
    pack_factor: int  # codes in a stored element
    layout_width: int  # stored elements in a row of a layout block; 0 for row-major
    group_n: int  # 0: one scale for all rows
    group_k: int  # 0: one scale for all columns
    scale_width: int  # columns of one K step that share a scale
    scales_per_word: int  # group scales or zero points in a stored element
    use_int4x2: bool  # dequantize with int4x2.py instead of decode.py
    one_block: bool  # each half of the tile lies in one block of scales
    # The inputs and the result.
    x_group_k: int  # columns under one input scale; 0 for all
    imprecise: int | None  # FP8 terms that the tensor cores may sum between fp32 additions; None for all
    align: int
    even: bool  # block_n divides N and block_k divides K, so weights need no mask
    gated: bool
    simple_epilogue: bool  # no bias, no routing weight, and no activation other than SwiGLU without options
    rounded_to: tl.dtype | None  # the dtype that the result passes through before it is quantized

    def __repr__(self) -> str:
        """Triton puts this into its cache key, and into the names of functions."""
        return "_".join(str(value) for value in vars(self).values())


class Matrices(NamedTuple):
    """The tensors of a `WeightStack`."""

    codes: tl.tensor
    channel_scales: tl.tensor | None
    group_scales: tl.tensor | None
    zeros: tl.tensor | None
    group_index: tl.tensor | None
    bias: tl.tensor
    matrix_of_expert: tl.tensor | None


class RoutingPointers(NamedTuple):
    """The tensors of a `RoutingMetadata`."""

    schedule: tl.tensor
    slot_of_row: tl.tensor
    weights: tl.tensor


class Inputs(NamedTuple):
    data: tl.tensor
    scales: tl.tensor | None
    tma: tl.tensor_descriptor | None
    stride: tl.tensor
    gathered: tl.tensor  # rows are in token order, and are gathered through `slot_of_row`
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
    M: tl.tensor
    act_params: ActivationParams
    weighted: tl.tensor
    has_bias: tl.tensor
    ungated: tl.tensor


class WorkTile(NamedTuple):
    """One output tile: `count` sorted rows from `first`, and output columns from `column`, of one expert."""

    matrix: tl.tensor
    first: tl.tensor
    count: tl.tensor
    column: tl.tensor
