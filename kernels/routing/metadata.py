"""Routing metadata: which rows each expert multiplies. The sort writes it, and later kernels read it.

A slot is one selected expert of one token: slot = token * top_k + j. Sorting the slots by expert gives each a
sorted row, and the buffers between the GEMMs are indexed by it. A slot without a local expert gets no row,
and the rows left over at the end are never used.

The tile schedule splits each expert's rows into tiles of at most BLOCK_M, without padding. It is sized for
the most tiles that any routing could need, and only the device knows how many are in use. The host launches
programs for all of them, and the unused ones exit at once. So there is no host sync, and one CUDA graph
serves every routing.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

_ENTRY = tl.constexpr(4)  # integers per entry of the schedule
COUNTERS = {"up": 2, "down": 3}  # where in the header a GEMM counts the tiles that its programs have taken


class CombineInputs(NamedTuple):
    """The part of the metadata that `combine` reads. The rest is freed before the output is allocated."""

    row_of_slot: Tensor
    weights: Tensor


@dataclass(frozen=True)
class RoutingMetadata:
    """The sorted routing of one call. `row_of_slot` and `slot_of_row` are inverses on the rows in use."""

    experts: Tensor  # int32 [slots]: the local expert, or -1
    weights: Tensor  # fp32 [slots]
    row_of_slot: Tensor  # int32 [slots], or -1
    slot_of_row: Tensor  # int32 [slots]: valid for the rows in use
    # One or two int32 tile schedules, by BLOCK_M: a header of (tiles, rows) in use and two `COUNTERS`, and
    # then each tile's (expert, first row, rows).
    schedules: dict[int, Tensor]

    @staticmethod
    def empty(
        tokens: int, top_k: int, local_experts: int, block_ms: set[int], device: torch.device
    ) -> "RoutingMetadata":
        def integers(*shape: int) -> Tensor:
            return torch.empty(shape, dtype=torch.int32, device=device)

        slots = tokens * top_k
        tiles = {
            block_m: (slots + min(local_experts, slots) * (block_m - 1)) // block_m for block_m in block_ms
        }
        schedules = {block_m: integers(1 + count, _ENTRY.value) for block_m, count in tiles.items()}
        weights = torch.empty(slots, dtype=torch.float32, device=device)
        return RoutingMetadata(integers(slots), weights, integers(slots), integers(slots), schedules)

    @property
    def schedule(self) -> Tensor:
        """The schedule with the largest BLOCK_M."""
        return self.schedules[max(self.schedules)]

    def entry_rows_for(self, block_m: int) -> int:
        """The key of the schedule that serves `block_m`. A larger entry is split into several tiles."""
        return min(rows for rows in self.schedules if rows % block_m == 0)

    @property
    def slots(self) -> int:
        return len(self.row_of_slot)


@triton.jit
def read_entry(schedule: tl.tensor, tile: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    entry = schedule + _ENTRY * (1 + tile)
    return tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)


@triton.jit
def write_header(schedule: tl.tensor, tiles: tl.tensor, rows: tl.tensor) -> None:
    at = tl.arange(0, _ENTRY)
    tl.store(schedule + at, tl.where(at == 0, tiles, tl.where(at == 1, rows, 0)))


@triton.jit
def write_entries(
    schedule: tl.tensor,
    tile: tl.tensor,
    expert: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    mask: tl.tensor,
) -> None:
    entry = schedule + _ENTRY * (1 + tile)
    tl.store(entry, expert, mask=mask)
    tl.store(entry + 1, first, mask=mask)
    tl.store(entry + 2, count, mask=mask)


@triton.jit
def expert_at(
    sorted_row: tl.tensor, schedule: tl.tensor, slot_of_row: tl.tensor, slot_experts: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The expert and the slot of each sorted row. An unused row has expert -1."""
    used = sorted_row < tl.load(schedule + 1)
    slot = tl.load(slot_of_row + sorted_row, mask=used, other=0)
    return tl.load(slot_experts + slot, mask=used, other=-1), slot
