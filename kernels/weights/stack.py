"""Weights as the GEMM reads them. Every checkpoint format is brought to this form, still packed."""

from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from moehunt.cases.scheme import InputQuant

# float  fp32, fp16 or bf16, the layer's dtype       int8  two's complement
# int4   code + 8 in a nibble                        e2m1  its nibbles
# e4m3   its bytes                                   e8m0  a byte b that means 2^(b - 127)
Encoding = Literal["float", "int8", "int4", "e4m3", "e2m1", "e8m0"]
CODES_PER_ELEMENT: dict[Encoding, int] = {"float": 1, "int8": 1, "int4": 4, "e4m3": 1, "e2m1": 4, "e8m0": 1}


@dataclass(frozen=True)
class Format:
    """All that decides which code runs. Matrices of one format can share a stack."""

    codes: Encoding = "float"
    scales: Encoding = "float"  # of the group scales
    row_span: int = 1  # rows under one scale
    column_span: int = 0  # columns under one group scale, where no index says otherwise; 0 for all
    inputs: InputQuant | None = None
    input_span: int = 0  # for "fp8_group"


@dataclass(frozen=True, kw_only=True)
class Stack:
    """Matrices [N, K] of one format, for y = W x + bias. Whatever is None is left out of

        W[n, k] = channel_scales[r] * group_scales[r, g] * (codes[n, k] - zeros[r, g]),

    where r = n // row_span, and g = group_index[k] or else k // column_span.
    """

    format: Format
    columns: int
    # Contiguous [matrices, panels, N, width]: as `panels` describes, or else one panel that is K wide.
    # A reader's single matrix is still [1, N, elements], with 4-bit codes two to a byte, low nibble first.
    codes: Tensor
    in_panels: bool = False
    paired: bool = False  # `pairs` can dequantize it, and its group scales and zeros are packed in words
    channel_scales: Tensor | None = None  # fp32 [matrices, r], contiguous
    group_scales: Tensor | None = None  # [matrices, r, g], any strides
    zeros: Tensor | None = None  # int8 unless `paired`, with the shape and strides of group_scales
    group_index: Tensor | None = None  # int32 [matrices, K]
    column_order: Tensor | None = None  # 16 bits [matrices, K]: column k multiplies x[column_order[k]]
    bias: Tensor | None = None  # [matrices, N], contiguous
    input_scales: Tensor | None = None  # fp32 [1] or [local experts]: static, or NVFP4's global factor
    members: Tensor | None = None  # int32 [local experts]: each one's matrix or -1; None if all are here

    @property
    def rows(self) -> int:
        return self.codes.shape[-2]


@dataclass(frozen=True, kw_only=True)
class Experts:
    """down(act(gate x) * up x) for `count` experts. A projection has one stack for each format in it."""

    count: int
    up: list[Stack]  # a gated layer without `gate` has its gate rows here, before the up rows
    down: list[Stack]
    gate: list[Stack] | None = None  # only where gate and up cannot be read as one matrix
