"""The layout that `load` gives to weights, so that a step of the GEMM reads one run of memory.

Codes lie in panels [panels, N, width], each with 128 bytes of every row (64 for 4-bit codes) and with K
padded to whole panels. 4-bit codes are in 16-bit words: word j of every 64 columns holds columns j, j + 16,
j + 32 and j + 48, which is how a thread needs them for the tensor cores.
"""

from dataclasses import replace

import torch
from torch import Tensor

from moehunt.kernels.formats.packing import fields
from moehunt.kernels.weights.stack import CODES_PER_ELEMENT, Encoding, Stack

_PANEL_BYTES = 128
_PANEL_WORDS = 32
# The range in which a stack's largest scale must lie for `pairs`, which multiplies it by a power of two.
PAIRED_SCALES: dict[tuple[Encoding, torch.dtype], tuple[float, float]] = {
    ("int4", torch.bfloat16): (2.0**-40, 2.0**20),
    ("int4", torch.float16): (0.0, 127.0),
    ("e2m1", torch.bfloat16): (2.0**-40, 2.0**20),
    ("e2m1", torch.float16): (0.0, 2.0),
}
SCALES_PER_WORD: dict[Encoding, int] = {"float": 2, "e4m3": 4, "e8m0": 4}
_BYTE_FLOATS: dict[Encoding, torch.dtype] = {"e4m3": torch.float8_e4m3fn, "e8m0": torch.float8_e8m0fnu}


def in_panels(codes: Tensor, encoding: Encoding) -> Tensor:
    """One matrix as the readers leave it: row-major, and 4-bit codes two to a byte."""
    width = _PANEL_BYTES // codes.element_size()
    if CODES_PER_ELEMENT[encoding] > 1:
        width = _PANEL_WORDS
        nibbles = _padded(fields(codes, 4), 4 * width).view(len(codes), -1, 2, 2, 16)
        pairs = nibbles[:, :, :, 0] | nibbles[:, :, :, 1] << 4
        codes = pairs.mT.contiguous().view(torch.int16).flatten(1)
    return _padded(codes, width).reshape(len(codes), -1, width).transpose(0, 1)


def _padded(matrix: Tensor, multiple: int) -> Tensor:
    missing = -matrix.shape[1] % multiple
    return torch.nn.functional.pad(matrix, (0, missing)) if missing else matrix


def _in_words(grid: Tensor) -> Tensor:
    """[matrices, rows, groups] as int32 words of several groups, with a word's rows adjacent."""
    whole = _padded(grid.flatten(0, 1), 4 // grid.element_size()).clone(memory_format=torch.contiguous_format)
    return whole.view(-1).view(torch.int32).view(*grid.shape[:2], -1).mT.contiguous().mT


def paired(stack: Stack, dtype: torch.dtype) -> Stack:
    """The stack ready for `pairs`, if that is exact for its scales.

    Its scales and zeros are then in `dtype` or bytes, and packed into words: Triton prefetches no less.
    """
    form, scales, zeros = stack.format, stack.group_scales, stack.zeros
    span_fits = form.column_span >= 16 and form.column_span.bit_count() == 1 and form.row_span == 1
    if scales is None or stack.group_index is not None or not span_fits:
        return stack
    if (form.codes, dtype) not in PAIRED_SCALES:
        return stack
    if form.scales == "float":
        narrow = scales.to(dtype)
        if not torch.equal(narrow.float(), scales):
            return stack
        largest, scales = narrow.abs().max(), narrow
    else:
        magnitudes = scales & 0x7F if form.scales == "e4m3" else scales
        largest = magnitudes.max().cpu().view(_BYTE_FLOATS[form.scales])
    least, most = PAIRED_SCALES[form.codes, dtype]
    if not least <= float(largest.float()) <= most:
        return stack
    zeros = None if zeros is None else _in_words(zeros.to(dtype))
    return replace(stack, group_scales=_in_words(scales), zeros=zeros, paired=True)
