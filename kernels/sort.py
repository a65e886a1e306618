"""A stable counting sort of slots by expert, without padding or atomics.

A slot is one choice of one token: slot = token * top_k + choice. Its place is its position once sorted.
Buffers between the GEMMs have a row for each place. Slots that name no local expert get none, and the
rows left over at the end are never used.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from moehunt.kernels.hopper import await_inputs
from moehunt.kernels.launch import kernel, or_empty
from moehunt.kernels.tiles import Tiling, cdiv, power_of_two

MOST_PROGRAMS = 128  # each one reads the counts of all the others
_ENTRY = tl.constexpr(4)  # integers in a row of the table


@dataclass(frozen=True)
class Plan:
    top_k: int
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
        return Plan(top_k, integers(slots), weights, integers(slots), integers(slots), tables)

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


@kernel
def _count(
    ids: tl.tensor,
    given_weights: tl.tensor,
    expert_map: tl.tensor,
    slot_experts: tl.tensor,
    slot_weights: tl.tensor,
    counts: tl.tensor,
    slots: int,
    share: int,
    global_experts: int,
    local_experts: int,
    has_map: int,
    scale: float,
    CHUNK: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """expert = map[id], weight = scale * given, and the counts that `place` takes."""
    await_inputs()
    program = tl.program_id(0)
    count = tl.zeros((LANES,), tl.int32)
    for start in range(program * share, tl.minimum((program + 1) * share, slots), CHUNK):
        slot = start + tl.arange(0, CHUNK)
        named = tl.load(ids + slot, mask=slot < slots, other=-1)
        valid = (named >= 0) & (named < global_experts)
        expert = named.to(tl.int32)
        if has_map:
            expert = tl.load(expert_map + expert, mask=valid, other=-1)
        local = valid & (expert >= 0) & (expert < local_experts)
        expert = tl.where(local, expert, -1)
        weight = tl.load(given_weights + slot, mask=local, other=0.0).to(tl.float32)
        tl.store(slot_experts + slot, expert, mask=slot < slots)
        tl.store(slot_weights + slot, weight * scale, mask=slot < slots)
        lane = tl.arange(0, LANES)  # not `tl.histogram`, which has miscounted on a GPU
        count += tl.sum((expert[:, None] == lane[None, :]).to(tl.int32), 0)
        tl.store(counts + tl.cast(start // CHUNK, tl.int64) * LANES + lane, count)


@triton.jit
def _write_table(table: tl.tensor, count: tl.tensor, first_place: tl.tensor, height: int) -> None:
    """Cut each expert's run of places into tiles. Program p writes the p-th tile of every expert."""
    tiles = (count + height - 1) // height
    first_tile = tl.cumsum(tiles, 0) - tiles
    if tl.program_id(0) == tl.num_programs(0) - 1:
        tl.store(table, tl.sum(tiles))
        tl.store(table + 1, tl.sum(count))
    for nth in range(tl.program_id(0), tl.max(tiles), tl.num_programs(0)):
        first, left = first_place + nth * height, tl.minimum(count - nth * height, height)
        write_entries(table, first_tile + nth, tl.arange(0, count.shape[0]), first, left, nth < tiles)


@kernel
def _place(
    slot_experts: tl.tensor,
    counts: tl.tensor,
    places: tl.tensor,
    order: tl.tensor,
    table: tl.tensor,
    low_table: tl.tensor,
    slots: int,
    experts: int,
    chunk_size: int,
    chunks: int,
    share: int,
    height: int,
    low_height: int,
    CHUNK: tl.constexpr,
    PROGRAMS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """place = slots of lower experts + earlier slots of the same expert."""
    program, programs, lane, index = (
        tl.program_id(0),
        tl.num_programs(0),
        tl.arange(0, LANES),
        tl.arange(0, CHUNK),
    )
    first, end = program * share, tl.minimum((program + 1) * share, chunks)
    slot = first * chunk_size + index
    await_inputs()
    expert = tl.load(slot_experts + slot, mask=(index < chunk_size) & (slot < slots), other=-1)
    count, earlier = tl.zeros((LANES,), tl.int32), tl.zeros((LANES,), tl.int32)
    for start in range(0, programs, PROGRAMS):
        other = start + tl.arange(0, PROGRAMS)[:, None]
        last_chunk = tl.minimum((other + 1) * share, chunks).to(tl.int64) - 1
        theirs = tl.load(counts + last_chunk * LANES + lane[None, :], mask=other < programs, other=0)
        count += tl.sum(theirs, 0)
        earlier += tl.sum(tl.where(other < program, theirs, 0), 0)
    count = tl.where(lane < experts, count, 0)  # the other lanes may be unwritten
    first_place = tl.cumsum(count, 0) - count

    next_place = first_place + earlier
    for chunk in range(first, end):
        more = chunk + 1 < end
        so_far = tl.load(counts + tl.cast(chunk, tl.int64) * LANES + lane, mask=more, other=0)
        following = tl.load(
            slot_experts + slot + chunk_size,
            mask=more & (index < chunk_size) & (slot + chunk_size < slots),
            other=-1,
        )
        before = (expert[:, None] == expert[None, :]) & (index[:, None] < index[None, :])
        place = tl.gather(next_place, tl.maximum(expert, 0), 0) + tl.sum(before.to(tl.int32), 0)
        tl.store(places + slot, tl.where(expert >= 0, place, -1), mask=(index < chunk_size) & (slot < slots))
        tl.store(order + place, slot, mask=expert >= 0)
        next_place, expert, slot = first_place + earlier + so_far, following, slot + chunk_size
    for which in range(tl.where(low_height < height, 2, 1)):
        _write_table(low_table if which else table, count, first_place, low_height if which else height)


def empty_counts(chunks: int, experts: int, device: torch.device) -> Tensor:
    return torch.empty((chunks, power_of_two(experts, least=32)), dtype=torch.int32, device=device)


def place(plan: Plan, counts: Tensor, experts: int, chunk_size: int, share: int, tiling: Tiling) -> None:
    """Finish a plan that has its experts and weights.

    The slots were counted in chunks, `share` of them by each program. A chunk's row of `counts` has each
    expert's slots from its program's first chunk up to and including itself.
    """
    (chunks, lanes), padded_size = counts.shape, power_of_two(chunk_size, least=32)
    programs = cdiv(chunks, share)
    _place[(programs,)](
        plan.experts,
        counts,
        plan.places,
        plan.order,
        plan.table,
        plan.tables[min(plan.tables)],
        slots=plan.slots,
        experts=experts,
        chunk_size=chunk_size,
        chunks=chunks,
        share=share,
        height=max(plan.tables),
        low_height=min(plan.tables),
        CHUNK=padded_size,
        PROGRAMS=4 if programs <= 4 else 32,
        LANES=lanes,
        num_warps=min(16, max(padded_size // 8, lanes // 64)),
        **tiling.card.chained,
    )


def sort(
    weights: Tensor, ids: Tensor, scale: float, expert_map: Tensor | None, local_experts: int, tiling: Tiling
) -> Plan:
    """Plan the GEMMs for contiguous weights and ids [tokens, top_k]. An id out of range names no expert."""
    (tokens, top_k), slots, device = ids.shape, ids.numel(), ids.device
    plan = Plan.empty(tokens, top_k, local_experts, tiling.heights, device)
    chunk = tiling.sort_chunk(slots, power_of_two(local_experts, least=32))
    share = chunk * cdiv(slots, chunk * MOST_PROGRAMS)
    counts = empty_counts(cdiv(slots, chunk), local_experts, device)
    _count[(cdiv(slots, share),)](
        ids,
        weights,
        or_empty(expert_map, device, torch.int32),
        plan.experts,
        plan.weights,
        counts,
        slots=slots,
        share=share,
        global_experts=local_experts if expert_map is None else len(expert_map),
        local_experts=local_experts,
        has_map=int(expert_map is not None),
        scale=float(scale),
        CHUNK=chunk,
        LANES=counts.shape[1],
        num_warps=4 if chunk <= 32 else 8,
        **tiling.card.chained,
    )
    place(plan, counts, local_experts, chunk, share // chunk, tiling)
    return plan
