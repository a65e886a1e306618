"""Packing and unpacking of 4- and 8-bit fields. Words are little-endian, with the first field lowest."""

from typing import cast

import torch
from torch import Tensor

from moehunt.cases.tensors.stored_layer import Projection
from moehunt.kernels.weights.stack import Encoding


def integer_encoding(projection: Projection) -> Encoding:
    encodings: dict[int, Encoding] = {4: "int4", 8: "int8"}
    if projection.scheme.bits not in encodings:
        raise NotImplementedError(f"{projection.name} packs {projection.scheme.bits} bits, not 4 or 8")
    return encodings[projection.scheme.bits]


def as_bytes(words: Tensor) -> Tensor:
    """[rows, words] as uint8 [rows, bytes]."""
    flat = torch.empty(words.numel(), dtype=words.dtype, device=words.device)
    flat.view(words.shape).copy_(words)
    return flat.view(torch.uint8).view(len(words), -1)


def fields(words: Tensor, bits: int) -> Tensor:
    """Unpack [rows, words] into uint8 [rows, fields], one field per byte."""
    stored = as_bytes(words)
    return stored if bits == 8 else torch.stack([stored & 15, stored >> 4], dim=2).flatten(1)


def pack_nibbles(codes: Tensor) -> Tensor:
    padded = torch.nn.functional.pad(codes, (0, codes.shape[1] % 2))
    return torch.bitwise_or(padded[:, 0::2], padded[:, 1::2] << 4)


def signed(unsigned: Tensor, bits: int) -> Tensor:
    """Convert offset-binary fields, one per byte, to int8."""
    return cast(Tensor, (unsigned - 2 ** (bits - 1)).view(torch.int8))


def nibble_columns(pairs: Tensor, columns: slice) -> Tensor:
    """Slice the columns of a matrix packed two per byte. The result is packed the same way."""
    covering = pairs[:, columns.start // 2 : (columns.stop + 1) // 2]
    if columns.start % 2 == 0:
        return covering
    return pack_nibbles(fields(covering, 4)[:, 1 : 1 + columns.stop - columns.start])


def covering_words(span: slice, bits: int) -> tuple[slice, slice]:
    """The 32-bit words that hold a span of fields, and where that span lies among their fields."""
    per_word = 32 // bits
    first = span.start // per_word
    skipped = first * per_word
    return slice(first, -(-span.stop // per_word)), slice(span.start - skipped, span.stop - skipped)


def integer_columns(words: Tensor, columns: slice, bits: int) -> Tensor:
    """Slice the columns of offset-binary [rows, words]. The result is in the "int4" or "int8" encoding."""
    covering, within = covering_words(columns, bits)
    stored = as_bytes(words[:, covering])
    return nibble_columns(stored, within) if bits == 4 else signed(stored[:, within], bits)
