"""A stable counting sort of slots by expert, without padding or atomics: count, sum the counts, place."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moehunt.kernels.hopper import await_inputs
from moehunt.kernels.launch import kernel, or_empty
from moehunt.kernels.routing.metadata import Plan, write_entries
from moehunt.kernels.tiles import Tiling, cdiv, power_of_two

_FEW_CHUNKS = 32  # up to here, each program of `_place` sums the counts of all chunks for itself
_TABLE_WRITERS = 128


@kernel
def _count(
    ids: tl.tensor,
    given_weights: tl.tensor,
    expert_map: tl.tensor,
    slot_experts: tl.tensor,
    slot_weights: tl.tensor,
    counts: tl.tensor,
    slots: int,
    global_experts: int,
    local_experts: int,
    has_map: int,
    scale: float,
    CHUNK: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """expert = map[id], weight = scale * given, and counts[chunk, e] = e's slots in the chunk."""
    await_inputs()
    chunk = tl.program_id(0)
    slot = chunk * CHUNK + tl.arange(0, CHUNK)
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
    count = tl.sum((expert[:, None] == lane[None, :]).to(tl.int32), 0)
    tl.store(counts + chunk.to(tl.int64) * LANES + lane, count)


@kernel
def _accumulate(
    counts: tl.tensor, chunks: int, lanes: int, CHUNKS: tl.constexpr, LANES: tl.constexpr
) -> None:
    """Each chunk's counts become those of all chunks up to and including it."""
    await_inputs()
    lane = tl.program_id(0) * LANES + tl.arange(0, LANES)[None, :]
    so_far = tl.zeros((1, LANES), tl.int32)
    for first in range(0, chunks, CHUNKS):
        chunk = first + tl.arange(0, CHUNKS)[:, None]
        at = counts + chunk.to(tl.int64) * (lanes // LANES * LANES) + lane
        own = tl.load(at, mask=chunk < chunks, other=0)
        tl.store(at, so_far + tl.cumsum(own, 0), mask=chunk < chunks)
        so_far += tl.sum(own, 0, keep_dims=True)


@triton.jit
def _write_table(
    table: tl.tensor, count: tl.tensor, first_place: tl.tensor, height: int, writers: int
) -> None:
    """Cut each expert's run of places into tiles. Program p writes the p-th tile of every expert."""
    tiles = (count + height - 1) // height
    first_tile = tl.cumsum(tiles, 0) - tiles
    if tl.program_id(0) == writers - 1:
        tl.store(table, tl.sum(tiles))
        tl.store(table + 1, tl.sum(count))
    for nth in range(tl.program_id(0), tl.max(tiles), writers):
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
    height: int,
    low_height: int,
    writers: int,
    CHUNK: tl.constexpr,
    CHUNKS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """place = slots of lower experts + earlier slots of the same one. No CHUNKS: `_accumulate` has run."""
    chunk, chunks = tl.program_id(0), tl.num_programs(0)
    lane, index = tl.arange(0, LANES), tl.arange(0, CHUNK)
    slot = chunk * chunk_size + index
    inside = (index < chunk_size) & (slot < slots)
    await_inputs()
    expert = tl.load(slot_experts + slot, mask=inside, other=-1)
    if CHUNKS is None:
        count = tl.load(counts + (chunks - 1).to(tl.int64) * LANES + lane)
        earlier = tl.load(counts + (chunk - 1).to(tl.int64) * LANES + lane, mask=chunk > 0, other=0)
    else:
        other = tl.arange(0, CHUNKS)[:, None]
        theirs = tl.load(counts + other * LANES + lane[None, :], mask=other < chunks, other=0)
        count, earlier = tl.sum(theirs, 0), tl.sum(tl.where(other < chunk, theirs, 0), 0)
    count = tl.where(lane < experts, count, 0)  # the other lanes may be unwritten
    first_place = tl.cumsum(count, 0) - count

    before = (expert[:, None] == expert[None, :]) & (index[:, None] < index[None, :])
    place = tl.gather(first_place + earlier, tl.maximum(expert, 0), 0) + tl.sum(before.to(tl.int32), 0)
    tl.store(places + slot, tl.where(expert >= 0, place, -1), mask=inside)
    tl.store(order + place, slot, mask=expert >= 0)
    if chunk < writers:
        for low in range(tl.where(low_height < height, 2, 1)):
            _write_table(
                low_table if low else table, count, first_place, low_height if low else height, writers
            )


def empty_counts(chunks: int, experts: int, device: torch.device) -> Tensor:
    return torch.empty((chunks, power_of_two(experts, least=32)), dtype=torch.int32, device=device)


def place(plan: Plan, counts: Tensor, experts: int, chunk_size: int, tiling: Tiling) -> None:
    """Finish a plan that has its experts and weights. `counts` has a row for every `chunk_size` slots."""
    chunks, lanes = counts.shape
    if chunks > _FEW_CHUNKS:
        block = tiling.block(chunks, lanes, on_card=(256 if chunks <= 256 else 1024, 4))
        _accumulate[(lanes // block[1],)](counts, chunks, lanes, *block, num_warps=8, **tiling.card.chained)
    _place[(chunks,)](
        plan.experts,
        counts,
        plan.places,
        plan.order,
        plan.table,
        plan.tables[min(plan.tables)],
        slots=plan.slots,
        experts=experts,
        chunk_size=chunk_size,
        height=max(plan.tables),
        low_height=min(plan.tables),
        writers=min(chunks, _TABLE_WRITERS),
        CHUNK=power_of_two(chunk_size, least=32),
        CHUNKS=None if chunks > _FEW_CHUNKS else 4 if chunks <= 4 else _FEW_CHUNKS,
        LANES=lanes,
        num_warps=max(4, lanes // 64),
        **tiling.card.chained,
    )


def sort(
    weights: Tensor, ids: Tensor, scale: float, expert_map: Tensor | None, local_experts: int, tiling: Tiling
) -> Plan:
    """Plan the GEMMs for contiguous weights and ids [tokens, top_k]. An id out of range names no expert."""
    (tokens, top_k), slots, device = ids.shape, ids.numel(), ids.device
    plan = Plan.empty(tokens, top_k, local_experts, tiling.heights, device)
    chunk = tiling.sort_chunk(slots, power_of_two(local_experts, least=32))
    counts = empty_counts(cdiv(slots, chunk), local_experts, device)
    _count[(len(counts),)](
        ids,
        weights,
        or_empty(expert_map, device, torch.int32),
        plan.experts,
        plan.weights,
        counts,
        slots=slots,
        global_experts=local_experts if expert_map is None else len(expert_map),
        local_experts=local_experts,
        has_map=int(expert_map is not None),
        scale=float(scale),
        CHUNK=chunk,
        LANES=counts.shape[1],
        **tiling.card.chained,
    )
    place(plan, counts, local_experts, chunk, tiling)
    return plan
