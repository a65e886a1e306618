"""The blocked layout that `load` gives to weights, so that a K step of the GEMM reads contiguous memory.

A matrix is stored as [layout blocks, N, width]. Each block holds 128 bytes of every row (64 for 4-bit codes),
and K is padded to whole blocks. 4-bit codes are packed in 16-bit words: word j of every 64 columns holds
columns j, j + 16, j + 32 and j + 48, the order in which a thread feeds them to the tensor cores.
"""

from dataclasses import replace

import torch
from torch import Tensor

from moehunt.kernels.weights.factored_scales import factored
from moehunt.kernels.weights.formats.packing import fields
from moehunt.kernels.weights.stack import CODES_PER_ELEMENT, Encoding, WeightStack

_BLOCK_BYTES = 128
_BLOCK_WORDS = 32
# gemm/int4x2.py multiplies scales by a power of two, so a stack's largest scale must lie in this range.
INT4X2_SCALE_RANGE: dict[tuple[Encoding, torch.dtype], tuple[float, float]] = {
    ("int4", torch.bfloat16): (2.0**-40, 2.0**20),
    ("int4", torch.float16): (0.0, 127.0),
    ("e2m1", torch.bfloat16): (2.0**-40, 2.0**20),
    ("e2m1", torch.float16): (0.0, 2.0),
}
SCALES_PER_WORD: dict[Encoding, int] = {"float": 2, "e4m3": 4, "e8m0": 4, "factored": 1}
_BYTE_FLOATS: dict[Encoding, torch.dtype] = {"e4m3": torch.float8_e4m3fn, "e8m0": torch.float8_e8m0fnu}


def to_blocked_layout(codes: Tensor, encoding: Encoding) -> Tensor:
    """Convert one matrix from the readers' layout: row-major, with 4-bit codes two per byte."""
    width = _BLOCK_BYTES // codes.element_size()
    if CODES_PER_ELEMENT[encoding] > 1:
        width = _BLOCK_WORDS
        nibbles = _padded(fields(codes, 4), 4 * width).view(len(codes), -1, 2, 2, 16)
        pairs = nibbles[:, :, :, 0] | nibbles[:, :, :, 1] << 4
        codes = pairs.mT.contiguous().view(torch.int16).flatten(1)
    return _padded(codes, width).reshape(len(codes), -1, width).transpose(0, 1)


def _padded(matrix: Tensor, multiple: int) -> Tensor:
    missing = -matrix.shape[1] % multiple
    return torch.nn.functional.pad(matrix, (0, missing)) if missing else matrix


def _in_words(grid: Tensor) -> Tensor:
    """Pack [matrices, rows, groups] into int32 words of several groups, contiguous along the rows."""
    whole = _padded(grid.flatten(0, 1), 4 // grid.element_size()).clone(memory_format=torch.contiguous_format)
    return whole.view(-1).view(torch.int32).view(*grid.shape[:2], -1).mT.contiguous().mT


def prepare_for_int4x2(stack: WeightStack, dtype: torch.dtype) -> WeightStack:
    """The stack prepared for gemm/int4x2.py if that is exact for its scales, and else unchanged.

    Scales and zero points become `dtype` or bytes, packed into int32 words: Triton pipelines no smaller load.
    In a bf16 layer, fp16 scales become the words of factored_scales.py.
    """
    fmt, scales, zeros = stack.format, stack.group_scales, stack.zeros
    group_fits = fmt.group_k >= 16 and fmt.group_k.bit_count() == 1 and fmt.group_n == 1
    if scales is None or stack.group_index is not None or not group_fits:
        return stack
    if (fmt.codes, dtype) not in INT4X2_SCALE_RANGE:
        return stack
    if fmt.scales == "float":
        largest = scales.abs().max()
    else:
        magnitudes = scales & 0x7F if fmt.scales == "e4m3" else scales
        largest = magnitudes.max().cpu().view(_BYTE_FLOATS[fmt.scales])
    minimum, maximum = INT4X2_SCALE_RANGE[fmt.codes, dtype]
    if not minimum <= float(largest.float()) <= maximum:
        return stack
    if fmt.scales != "float" or _is_exact_in(dtype, scales):
        scales = scales.to(dtype) if fmt.scales == "float" else scales
        zeros = None if zeros is None else _in_words(zeros.to(dtype))
        return replace(stack, group_scales=_in_words(scales), zeros=zeros, use_int4x2=True)
    if fmt.codes == "int4" and _is_exact_in(torch.float16, scales):
        words, fmt = _in_words(factored(scales.float(), zeros)), replace(fmt, scales="factored")
        return replace(stack, format=fmt, group_scales=words, zeros=None, use_int4x2=True)
    return stack


def _is_exact_in(dtype: torch.dtype, scales: Tensor) -> bool:
    return torch.equal(scales.to(dtype).float(), scales)
