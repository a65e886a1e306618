"""A stable counting sort of slots by expert, without padding or atomics.

A slot is one choice of one token: slot = token * top_k + choice. Buffers between the GEMMs have a row
per slot. The rows of slots that name no local expert are never written and never used.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from moehunt.kernels.launch import kernel, or_empty
from moehunt.kernels.tiles import Tiling, cdiv, power_of_two

_MOST_PROGRAMS = 128  # each one reads the counts of all the others


@dataclass(frozen=True)
class Plan:
    top_k: int
    experts: Tensor  # int32 [slots]: the local expert, or -1
    weights: Tensor  # fp32 [slots]
    order: Tensor  # int32 [slots]: the slots that have an expert, sorted by it
    table: Tensor  # int32 [tiles, 3]: expert, first place in `order`, slots; unused tiles have no slots
    height: int  # the most slots in one tile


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
    """expert = map[id], weight = scale * given, and counts[p, e] = e's slots in program p's share."""
    program = tl.program_id(0)
    lane = tl.arange(0, LANES)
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
        count += tl.sum((expert[:, None] == lane[None, :]).to(tl.int32), 0)
    tl.store(counts + program * LANES + lane, count)


@triton.jit
def _write_table(
    table: tl.tensor, count: tl.tensor, first_place: tl.tensor, tiles: int, height: int, CHUNK: tl.constexpr
) -> None:
    """Cut each expert's run of places into tiles. The programs take chunks of the table in turn."""
    lane = tl.arange(0, count.shape[0])[None, :]
    tile_count = (count + height - 1) // height
    first_tile = tl.cumsum(tile_count, 0) - tile_count
    for start in range(tl.program_id(0) * CHUNK, tiles, tl.num_programs(0) * CHUNK):
        tile = start + tl.arange(0, CHUNK)
        skipped = (tile[:, None] - first_tile[None, :]) * height
        left = count[None, :] - skipped
        owner = (skipped >= 0) & (left > 0)
        entry, inside = table + 3 * tile, tile < tiles
        tl.store(entry, tl.sum(tl.where(owner, lane, 0), 1), mask=inside)
        tl.store(entry + 1, tl.sum(tl.where(owner, first_place[None, :] + skipped, 0), 1), mask=inside)
        tl.store(entry + 2, tl.sum(tl.where(owner, tl.minimum(left, height), 0), 1), mask=inside)


@kernel
def _place(
    slot_experts: tl.tensor,
    counts: tl.tensor,
    order: tl.tensor,
    table: tl.tensor,
    slots: int,
    share: int,
    tiles: int,
    height: int,
    CHUNK: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """order[slots of lower experts + earlier slots of the same expert] = slot."""
    program, programs = tl.program_id(0), tl.num_programs(0)
    lane = tl.arange(0, LANES)
    count = tl.zeros((LANES,), tl.int32)
    earlier = tl.zeros((LANES,), tl.int32)
    for start in range(0, programs, CHUNK):
        other = start + tl.arange(0, CHUNK)[:, None]
        theirs = tl.load(counts + other * LANES + lane[None, :], mask=other < programs, other=0)
        count += tl.sum(theirs, 0)
        earlier += tl.sum(tl.where(other < program, theirs, 0), 0)
    first_place = tl.cumsum(count, 0) - count

    next_place = first_place + earlier
    for start in range(program * share, tl.minimum((program + 1) * share, slots), CHUNK):
        slot = start + tl.arange(0, CHUNK)
        expert = tl.load(slot_experts + slot, mask=slot < slots, other=-1)
        hit = (expert[:, None] == lane[None, :]).to(tl.int32)
        place = tl.sum(hit * (next_place[None, :] + tl.cumsum(hit, 0) - 1), 1)
        tl.store(order + place, slot, mask=expert >= 0)
        next_place += tl.sum(hit, 0)
    _write_table(table, count, first_place, tiles, height, CHUNK)


def sort(
    weights: Tensor, ids: Tensor, scale: float, expert_map: Tensor | None, local_experts: int, tiling: Tiling
) -> Plan:
    """Plan the GEMMs for contiguous weights and ids [tokens, top_k]. An id out of range names no expert."""
    slots, device = ids.numel(), ids.device
    global_experts = local_experts if expert_map is None else len(expert_map)
    lanes = power_of_two(local_experts, least=32)
    chunk, _ = tiling.block(slots, lanes, on_card=(min(32, 4096 // lanes), lanes))
    share = chunk * cdiv(slots, chunk * _MOST_PROGRAMS)
    programs = cdiv(slots, share)
    height = tiling.table_height(slots, global_experts)
    tiles = (slots + min(local_experts, slots) * (height - 1)) // height

    def integers(*shape: int) -> Tensor:
        return torch.empty(shape, dtype=torch.int32, device=device)

    slot_weights = torch.empty(slots, dtype=torch.float32, device=device)
    plan = Plan(ids.shape[1], integers(slots), slot_weights, integers(slots), integers(tiles, 3), height)
    counts = integers(programs, lanes)
    _count[(programs,)](
        ids,
        weights,
        or_empty(expert_map, device, torch.int32),
        plan.experts,
        plan.weights,
        counts,
        slots=slots,
        share=share,
        global_experts=global_experts,
        local_experts=local_experts,
        has_map=int(expert_map is not None),
        scale=float(scale),
        CHUNK=chunk,
        LANES=lanes,
    )
    _place[(programs,)](
        plan.experts, counts, plan.order, plan.table, slots, share, tiles, height, CHUNK=chunk, LANES=lanes
    )
    return plan
