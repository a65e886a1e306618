"""A stable counting sort of slots by expert, without padding or atomics: count, prefix sum, scatter."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moehunt.kernels.hopper import pdl_wait
from moehunt.kernels.launch import kernel, or_empty
from moehunt.kernels.routing.metadata import RoutingMetadata, write_entries, write_header
from moehunt.kernels.tiles import Tiling, cdiv, next_power_of_2

_FEW_CHUNKS = 32  # up to here, each program of `_scatter` computes the prefix sum itself
_SCHEDULE_WRITERS = 128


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
    pdl_wait()
    chunk = tl.program_id(0)
    slot = chunk * CHUNK + tl.arange(0, CHUNK)
    expert_id = tl.load(ids + slot, mask=slot < slots, other=-1)
    valid = (expert_id >= 0) & (expert_id < global_experts)
    expert = expert_id.to(tl.int32)
    if has_map:
        expert = tl.load(expert_map + expert, mask=valid, other=-1)
    local = valid & (expert >= 0) & (expert < local_experts)
    expert = tl.where(local, expert, -1)
    weight = tl.load(given_weights + slot, mask=local, other=0.0).to(tl.float32)
    tl.store(slot_experts + slot, expert, mask=slot < slots)
    tl.store(slot_weights + slot, weight * scale, mask=slot < slots)
    lane = tl.arange(0, LANES)  # `tl.histogram` can miscount on a GPU
    count = tl.sum((expert[:, None] == lane[None, :]).to(tl.int32), 0)
    tl.store(counts + chunk.to(tl.int64) * LANES + lane, count)


@kernel
def _prefix_sum(
    counts: tl.tensor, chunks: int, lanes: int, CHUNKS: tl.constexpr, LANES: tl.constexpr
) -> None:
    """The inclusive prefix sum of the counts over chunks, in place."""
    pdl_wait()
    lane = tl.program_id(0) * LANES + tl.arange(0, LANES)[None, :]
    so_far = tl.zeros((1, LANES), tl.int32)
    for first in range(0, chunks, CHUNKS):
        chunk = first + tl.arange(0, CHUNKS)[:, None]
        at = counts + chunk.to(tl.int64) * (lanes // LANES * LANES) + lane
        own = tl.load(at, mask=chunk < chunks, other=0)
        tl.store(at, so_far + tl.cumsum(own, 0), mask=chunk < chunks)
        so_far += tl.sum(own, 0, keep_dims=True)


@triton.jit
def _write_schedule(
    schedule: tl.tensor, count: tl.tensor, first_row: tl.tensor, block_m: int, writers: int
) -> None:
    """Split each expert's rows into tiles. Program p writes the p-th tile of every expert.

    If `block_m` is no power of two, an expert's tiles are about equally long, so that none is nearly empty.
    """
    tiles = (count + block_m - 1) // block_m
    first_tile, expert = tl.cumsum(tiles, 0) - tiles, tl.arange(0, count.shape[0])
    if tl.program_id(0) == writers - 1:
        write_header(schedule, tl.sum(tiles), tl.sum(count))
    step = block_m & -block_m
    for nth in range(tl.program_id(0), tl.max(tiles), writers):
        size = tl.zeros_like(count) + block_m
        first = nth * size
        if step != block_m:
            steps = (count + step - 1) // step
            each, longer = steps // tl.maximum(tiles, 1), steps % tl.maximum(tiles, 1)
            first, size = (nth * each + tl.minimum(nth, longer)) * step, (each + (nth < longer)) * step
        rows = tl.minimum(count - first, size)
        write_entries(schedule, first_tile + nth, expert, first_row + first, rows, nth < tiles)


@kernel
def _scatter(
    slot_experts: tl.tensor,
    counts: tl.tensor,
    row_of_slot: tl.tensor,
    slot_of_row: tl.tensor,
    schedule: tl.tensor,
    small_schedule: tl.tensor,
    slots: int,
    experts: int,
    chunk_size: int,
    block_m: int,
    small_block_m: int,
    writers: int,
    CHUNK: tl.constexpr,
    CHUNKS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """sorted row = slots of lower experts + earlier slots of the same expert. Also writes the schedules.

    CHUNKS is None if `_prefix_sum` has run on `counts`.
    """
    chunk, chunks = tl.program_id(0), tl.num_programs(0)
    lane, index = tl.arange(0, LANES), tl.arange(0, CHUNK)
    slot = chunk * chunk_size + index
    inside = (index < chunk_size) & (slot < slots)
    pdl_wait()
    expert = tl.load(slot_experts + slot, mask=inside, other=-1)
    if CHUNKS is None:
        count = tl.load(counts + (chunks - 1).to(tl.int64) * LANES + lane)
        earlier = tl.load(counts + (chunk - 1).to(tl.int64) * LANES + lane, mask=chunk > 0, other=0)
    else:
        other = tl.arange(0, CHUNKS)[:, None]
        chunk_counts = tl.load(counts + other * LANES + lane[None, :], mask=other < chunks, other=0)
        count, earlier = tl.sum(chunk_counts, 0), tl.sum(tl.where(other < chunk, chunk_counts, 0), 0)
    count = tl.where(lane < experts, count, 0)  # the other lanes may be unwritten
    first_row = tl.cumsum(count, 0) - count

    before = (expert[:, None] == expert[None, :]) & (index[:, None] < index[None, :])
    sorted_row = tl.gather(first_row + earlier, tl.maximum(expert, 0), 0) + tl.sum(before.to(tl.int32), 0)
    tl.store(row_of_slot + slot, tl.where(expert >= 0, sorted_row, -1), mask=inside)
    tl.store(slot_of_row + sorted_row, slot, mask=expert >= 0)
    if chunk < writers:
        for low in range(tl.where(small_block_m < block_m, 2, 1)):
            _write_schedule(
                small_schedule if low else schedule,
                count,
                first_row,
                small_block_m if low else block_m,
                writers,
            )


def empty_counts(chunks: int, experts: int, device: torch.device) -> Tensor:
    return torch.empty((chunks, next_power_of_2(experts, minimum=32)), dtype=torch.int32, device=device)


def scatter(metadata: RoutingMetadata, counts: Tensor, experts: int, chunk_size: int, tiling: Tiling) -> None:
    """Complete `metadata` from its `experts`. `counts` has one row per chunk of `chunk_size` slots."""
    chunks, lanes = counts.shape
    if chunks > _FEW_CHUNKS:
        block = tiling.block(chunks, lanes, on_gpu=(256 if chunks <= 256 else 1024, 4))
        _prefix_sum[(lanes // block[1],)](
            counts, chunks, lanes, *block, num_warps=8, **tiling.gpu.pdl_options
        )
    _scatter[(chunks,)](
        metadata.experts,
        counts,
        metadata.row_of_slot,
        metadata.slot_of_row,
        metadata.schedule,
        metadata.schedules[min(metadata.schedules)],
        slots=metadata.slots,
        experts=experts,
        chunk_size=chunk_size,
        block_m=max(metadata.schedules),
        small_block_m=min(metadata.schedules),
        writers=min(chunks, _SCHEDULE_WRITERS),
        CHUNK=next_power_of_2(chunk_size, minimum=32),
        CHUNKS=None if chunks > _FEW_CHUNKS else 4 if chunks <= 4 else _FEW_CHUNKS,
        LANES=lanes,
        num_warps=max(4, lanes // 64),
        **tiling.gpu.pdl_options,
    )


def sort(
    weights: Tensor, ids: Tensor, scale: float, expert_map: Tensor | None, local_experts: int, tiling: Tiling
) -> RoutingMetadata:
    """The metadata for contiguous weights and ids [tokens, top_k]. An id out of range is skipped."""
    (tokens, top_k), slots, device = ids.shape, ids.numel(), ids.device
    metadata = RoutingMetadata.empty(tokens, top_k, local_experts, tiling.block_ms, device)
    chunk = tiling.sort_chunk(slots, next_power_of_2(local_experts, minimum=32))
    counts = empty_counts(cdiv(slots, chunk), local_experts, device)
    _count[(len(counts),)](
        ids,
        weights,
        or_empty(expert_map, device, torch.int32),
        metadata.experts,
        metadata.weights,
        counts,
        slots=slots,
        global_experts=local_experts if expert_map is None else len(expert_map),
        local_experts=local_experts,
        has_map=int(expert_map is not None),
        scale=float(scale),
        CHUNK=chunk,
        LANES=counts.shape[1],
        **tiling.gpu.pdl_options,
    )
    scatter(metadata, counts, local_experts, chunk, tiling)
    return metadata
