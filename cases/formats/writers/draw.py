"""What every writer is given, and the pieces that they share."""

from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor

from moehunt.cases.scheme import Scheme
from moehunt.cases.tensors.rng import Noise


@dataclass(frozen=True)
class Draw:
    """`count` weights [rows, columns] with a deviation near `gain`.

    Codes and scales are drawn, not fitted to a matrix, so every code and zero point occurs.
    """

    noise: Noise
    scheme: Scheme
    count: int
    rows: int
    columns: int
    gain: float
    regime: str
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
        """Powers of two around 1, by which neighbouring scales differ."""
        low, high = (-4, 2) if self.regime == "uneven" else (-1, 0)
        return (self.noise / "spread").powers_of_two(low, high, *shape)

    def scales(self, code_deviation: float) -> Tensor:
        """fp32 scales, one for each cell of the grid, for codes of this deviation."""
        mantissas = (self.noise / "scales").uniform(*self.grid) + 1
        return mantissas * self.spread(*self.grid) * (self.gain / code_deviation)

    def codes(self, bits: int) -> Tensor:
        return (self.noise / "codes").integers(2**bits, *self.shape)


def pack(fields: Tensor, bits: int, word_bits: int = 32) -> Tensor:
    """Unsigned fields along the last axis, the first in the lowest bits. Words come as int64."""
    per_word = word_bits // bits
    padded = torch.nn.functional.pad(fields, (0, -fields.shape[-1] % per_word))
    shifts = torch.arange(per_word, device=fields.device) * bits
    return cast(Tensor, (padded.unflatten(-1, (-1, per_word)) << shifts).sum(-1))
