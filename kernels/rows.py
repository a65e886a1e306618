"""What passes from one launch to the next."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Rows:
    """A row for each token, or for each place of a `Plan`."""

    values: Tensor
    per_place: bool = False
    scales: Tensor | None = None  # fp32 [rows, groups], where `values` are 8-bit codes
    parts: int = 1  # so many sets of fp32 rows, one after the other, are still to be summed

    def __len__(self) -> int:
        return len(self.values) // self.parts
