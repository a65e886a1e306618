"""Which rows each expert multiplies: what the sort writes, and the later kernels read.

A slot is one choice of one token: slot = token * top_k + choice. Its place is its position once the slots
are sorted by expert. Buffers between the GEMMs have a row for each place. Slots that name no local expert
get none, and the rows left over at the end are never used.

A table cuts each expert's run of places into tiles, with no padding between them. It has room for the most
tiles that any routing could need, and only the device knows how many are in use. So the host never has to
wait for the routing: it launches programs for all of them, and those of the unused ones end at once. A CUDA
graph therefore serves every routing.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

_ENTRY = tl.constexpr(4)  # integers in a row of the table


class Choices(NamedTuple):
    """As much of a plan as the last launch needs. The rest is freed before the output is allocated."""

    places: Tensor
    weights: Tensor


@dataclass(frozen=True)
class Plan:
    experts: Tensor  # int32 [slots]: the local expert, or -1
    weights: Tensor  # fp32 [slots]
    places: Tensor  # int32 [slots], or -1
    order: Tensor  # int32 [slots]: the slot at each place in use
    # By the most places in a tile, one or two tables of int32: a row of (tiles, places) in use, and then
    # each tile's (expert, first place, places).
    tables: dict[int, Tensor]

    @staticmethod
    def empty(tokens: int, top_k: int, local_experts: int, heights: set[int], device: torch.device) -> "Plan":
        def integers(*shape: int) -> Tensor:
            return torch.empty(shape, dtype=torch.int32, device=device)

        slots = tokens * top_k
        tiles = {height: (slots + min(local_experts, slots) * (height - 1)) // height for height in heights}
        tables = {height: integers(1 + count, _ENTRY.value) for height, count in tiles.items()}
        weights = torch.empty(slots, dtype=torch.float32, device=device)
        return Plan(integers(slots), weights, integers(slots), integers(slots), tables)

    @property
    def table(self) -> Tensor:
        """That of the highest tiles."""
        return self.tables[max(self.tables)]

    def height_for(self, slots: int) -> int:
        """Of the table that serves tiles of so many slots. An entry that is higher makes several."""
        return min(height for height in self.tables if height >= slots)

    @property
    def slots(self) -> int:
        return len(self.experts)


@triton.jit
def read_entry(table: tl.tensor, tile: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    entry = table + _ENTRY * (1 + tile)
    return tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)


@triton.jit
def write_entries(
    table: tl.tensor, tile: tl.tensor, expert: tl.tensor, first: tl.tensor, count: tl.tensor, mask: tl.tensor
) -> None:
    entry = table + _ENTRY * (1 + tile)
    tl.store(entry, expert, mask=mask)
    tl.store(entry + 1, first, mask=mask)
    tl.store(entry + 2, count, mask=mask)


@triton.jit
def expert_at(
    place: tl.tensor, table: tl.tensor, order: tl.tensor, slot_experts: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The expert and the slot at each place; an unused place has the expert -1."""
    used = place < tl.load(table + 1)
    slot = tl.load(order + place, mask=used, other=0)
    return tl.load(slot_experts + slot, mask=used, other=-1), slot
