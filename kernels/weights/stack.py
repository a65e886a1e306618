"""Weights as the GEMM reads them. Every checkpoint format is brought to this form, still packed."""

from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from moehunt.cases.scheme import InputQuant

# float  fp32, fp16 or bf16, the layer's dtype       int8  two's complement
# int4   code + 8 in a nibble                        e2m1  its nibbles
# e4m3   its bytes                                   e8m0  a byte b that means 2^(b - 127)
# factored  an int32 with a group's fp16 scale and its zero point: see factored_scales.py
Encoding = Literal["float", "int8", "int4", "e4m3", "e2m1", "e8m0", "factored"]
CODES_PER_ELEMENT: dict[Encoding, int] = {"float": 1, "int8": 1, "int4": 4, "e4m3": 1, "e2m1": 4, "e8m0": 1}


@dataclass(frozen=True)
class Format:
    """The properties of a matrix that select the kernel. Matrices of one format can share a stack."""

    codes: Encoding = "float"
    scales: Encoding = "float"  # of the group scales
    group_n: int = 1  # rows under one scale
    group_k: int = 0  # columns under one group scale, where no index says otherwise; 0 for all
    inputs: InputQuant | None = None
    input_group_k: int = 0  # for "fp8_group"
    ue8m0: bool = False  # for "fp8_group": each input scale is rounded up to a power of two


@dataclass(frozen=True, kw_only=True)
class WeightStack:
    """Stacked matrices [N, K] of one format, for y = W x + bias. Terms that are None are omitted from

        W[n, k] = channel_scales[r] * group_scales[r, g] * (codes[n, k] - zeros[r, g]),

    where r = n // group_n, and g = group_index[k] if there is an index, else k // group_k.
    """

    format: Format
    columns: int
    # Contiguous [matrices, layout blocks, N, width]: see blocked_layout.py. If not `blocked`, width is K.
    # A reader's single matrix is still [1, N, elements], with 4-bit codes two to a byte, low nibble first.
    codes: Tensor
    blocked: bool = False
    use_int4x2: bool = False  # gemm/int4x2.py can dequantize it; group scales and zeros are packed in words
    channel_scales: Tensor | None = None  # fp32 [matrices, r], contiguous
    group_scales: Tensor | None = None  # [matrices, r, g], any strides
    zeros: Tensor | None = None  # int8 unless `use_int4x2`, with the shape and strides of group_scales
    group_index: Tensor | None = None  # int32 [matrices, K]
    column_order: Tensor | None = None  # 16 bits [matrices, K]: column k multiplies x[column_order[k]]
    bias: Tensor | None = None  # [matrices, N], contiguous
    input_scales: Tensor | None = None  # fp32 [1] or [local experts]: static, or NVFP4's global factor
    matrix_of_expert: Tensor | None = None  # int32 [local experts], -1 if in another stack; None if all here

    @property
    def rows(self) -> int:
        return self.codes.shape[-2]

    @property
    def scale_strides(self) -> dict[str, int]:
        """Of the group scales, by the names that the kernels give them."""
        matrix, row, group = (0, 0, 0) if self.group_scales is None else self.group_scales.stride()
        return {"scale_matrix_stride": matrix, "scale_row_stride": row, "scale_group_stride": group}


@dataclass(frozen=True, kw_only=True)
class Experts:
    """down(act(gate x) * up x) for `count` experts. A projection has one stack for each format in it."""

    count: int
    up: list[WeightStack]  # a gated layer without `gate` has its gate rows here, before the up rows
    down: list[WeightStack]
    gate: list[WeightStack] | None = None  # only where gate and up cannot be read as one matrix
