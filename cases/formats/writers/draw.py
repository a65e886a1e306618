"""The argument of every weight writer, and bit packing."""

from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor

from moehunt.cases.scheme import Scheme
from moehunt.cases.tensors.rng import HashRng


@dataclass(frozen=True)
class Draw:
    """A request for `count` weights [rows, columns], with a standard deviation near `gain`.

    Codes and scales are drawn, not fitted to a matrix, so every code and zero point occurs.
    """

    rng: HashRng
    scheme: Scheme
    count: int
    rows: int
    columns: int
    gain: float
    distribution: str
    dtype: torch.dtype  # the model's
    scale_dtype: torch.dtype
    act_order: bool = False

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.count, self.rows, self.columns

    @property
    def grid(self) -> tuple[int, int, int]:
        return self.count, *self.scheme.scale_grid(self.rows, self.columns)

    def spread(self, *shape: int) -> Tensor:
        """Powers of two around 1, which make neighbouring scales differ."""
        low, high = (-4, 2) if self.distribution == "uneven" else (-1, 0)
        return (self.rng / "spread").powers_of_two(low, high, *shape)

    def scales(self, code_deviation: float) -> Tensor:
        """fp32 scales, one for each cell of the grid, for codes of this deviation."""
        mantissas = (self.rng / "scales").uniform(*self.grid) + 1
        return mantissas * self.spread(*self.grid) * (self.gain / code_deviation)

    def codes(self, bits: int) -> Tensor:
        return (self.rng / "codes").integers(2**bits, *self.shape)


def pack(fields: Tensor, bits: int, word_bits: int = 32) -> Tensor:
    """Packs unsigned `fields` of `bits` along the last axis, lowest first, into int64 of `word_bits`."""
    per_word = word_bits // bits
    padded = torch.nn.functional.pad(fields, (0, -fields.shape[-1] % per_word))
    shifts = torch.arange(per_word, device=fields.device) * bits
    return cast(Tensor, (padded.unflatten(-1, (-1, per_word)) << shifts).sum(-1))
