"""The search space: the tiles that differ from a given one by a single change, and which are worth trying."""

from collections.abc import Iterator
from functools import partial
from itertools import product
from typing import Any, NamedTuple, get_args, get_type_hints

import msgspec
from msgspec.structs import astuple, replace

from moehunt.kernels.tiles import (
    SPECIALIZED_LOOPS,
    Gemv,
    GpuInfo,
    Specialized,
    Stage,
    Tile,
    TilePair,
    default_tiles,
)
from moehunt.kernels.tuning.tile_table import Key

_WGMMA_ROWS = 64  # of the first operand, for each four warps
_MAX_ACCUMULATORS = 4096  # of a warp: 128 registers in each thread
_MAX_TOKENS_FOR_SPLIT_K = 16  # with more, the tiles fill the GPU without split-K
_MAX_TOKENS_FOR_PREFETCH = 1024  # above this, a GEMM is not released early, so it cannot prefetch
_MAX_TMA_ROWS = 256  # the largest box dimension of a TMA copy
_SPECIALIZED_BLOCK_MS = get_args(get_type_hints(Specialized)["block_m"])
RUN_TIME_FIELDS = {"group_size_m": 1, "l2_prefetch": 0}  # these need no compilation; with their defaults
STAGES: tuple[Stage, Stage] = ("up", "down")


class Neighbor(NamedTuple):
    """One GEMM's tile after a single change."""

    stage: Stage
    direction: str  # names the change, such as "more stages"
    tile: Tile
    run_time_field: str | None = None  # set if the change is to one of RUN_TIME_FIELDS

    def applied_to(self, pair: TilePair) -> TilePair:
        tile = self.tile
        if field := self.run_time_field:  # change only that, and keep what other neighbors have gained
            tile = replace(getattr(pair, self.stage), **{field: getattr(tile, field)})
        return pair._replace(**{self.stage: tile})


def neighbors(pair: TilePair, key: Key, tokens: int, gpu: GpuInfo) -> Iterator[Neighbor]:
    """Changes to the kernel that runs, and from it to the other one that could."""
    for stage in STAGES:
        tile = getattr(pair, stage)
        portable = replace(tile, specialized=None, gemv=None)
        if tokens == 1:
            other, moves = tile.gemv, [*_changes_of_gemv(tile.gemv, stage, key)]
        else:
            other, moves = (
                tile.specialized,
                [*_changes_of_specialized(tile.specialized, stage, key, tokens, gpu)],
            )
        if other and moves:
            moves.append(("portable", {}))
        else:
            moves += _changes(portable, stage, key, tokens)
        for direction, changes in moves:
            try:
                changed = msgspec.convert(msgspec.to_builtins(replace(portable, **changes)), Tile)
            except msgspec.ValidationError:  # outside the field's range
                continue
            while changed.stages > 2 and "stages" not in changes and not _fits(changed, stage, key, gpu):
                changed = replace(changed, stages=changed.stages - 1)
            run_time_field = next((each for each in RUN_TIME_FIELDS if each in changes), None)
            neighbor = Neighbor(stage, direction, changed, run_time_field)
            if changed != tile and is_worth_trying(neighbor.applied_to(pair), key, tokens, gpu):
                yield neighbor


def _changes(tile: Tile, stage: Stage, key: Key, tokens: int) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each direction's name, and the fields that it sets."""
    for field in ("block_n", "block_k", "block_m", "warps", "split_k"):
        yield f"more {field}", {field: getattr(tile, field) * 2}
        yield f"less {field}", {field: getattr(tile, field) // 2}
    if key.loop == "16bit" and "w" in tile.tma:
        yield "more block_k without TMA", {"block_k": tile.block_k * 2, "tma": tile.tma.replace("w", "")}
    yield "wider", {"block_n": tile.block_n * 2, "warps": tile.warps * 2}
    yield "narrower", {"block_n": tile.block_n // 2, "warps": tile.warps // 2}
    yield "more stages", {"stages": tile.stages + 1}
    yield "less stages", {"stages": tile.stages - 1}
    large = tile.block_m >= _WGMMA_ROWS
    small_tile_operands = "w" if stage == "down" or key.loop not in ("16bit", "8bit") else ""
    for operand in ("wy" if stage == "up" else "wxy") if large else small_tile_operands:
        toggled = "".join(each for each in "wxy" if (each in tile.tma) != (each == operand))
        yield f"tma {operand} {operand in toggled}", {"tma": toggled}
    if large:
        yield f"tail {not tile.tail}", {"tail": not tile.tail, "persistent": 0}
        yield "more group_size_m", {"group_size_m": tile.group_size_m * 2 if tile.group_size_m > 1 else 8}
        yield "less group_size_m", {"group_size_m": tile.group_size_m // 2 if tile.group_size_m > 4 else 1}
    if stage == "down" and tokens <= _MAX_TOKENS_FOR_PREFETCH and not tile.persistent:
        for count in {tile.l2_prefetch // 2, tile.l2_prefetch * 2} if tile.l2_prefetch else (2, 6, 16):
            yield f"l2_prefetch {count}", {"l2_prefetch": count}
    if tokens > 1:
        for count in {0, 1, 2, tile.persistent + 1} - {tile.persistent}:
            yield f"persistent {count}", {"persistent": count, "tail": tile.tail and not count}


def _changes_of_specialized(
    tile: Specialized | None, stage: Stage, key: Key, tokens: int, gpu: GpuInfo
) -> Iterator[tuple[str, dict[str, Any]]]:
    """To the warp-specialized kernel, and within it."""
    N, K = _sizes(stage, key)
    whole_tiles = N % Specialized.BLOCK_N == 0 and K % Specialized.block_k(key.loop) == 0
    if not (gpu.hopper and key.loop in SPECIALIZED_LOOPS and whole_tiles):
        return
    rows, base = tokens * key.top_k / key.experts, tile or Specialized()
    sizes = (each for each in _SPECIALIZED_BLOCK_MS if min(rows, 128) <= each <= max(16, 4 * rows))
    others = {f"block_m {each}": replace(base, block_m=each) for each in sizes}
    if tile is not None:
        others |= {
            "more stages": replace(tile, stages=tile.stages + 1),
            "less stages": replace(tile, stages=tile.stages - 1),
            "more group_size_m": replace(tile, group_size_m=tile.group_size_m * 2),
            "less group_size_m": replace(tile, group_size_m=tile.group_size_m // 2),
            f"dynamic {not tile.dynamic}": replace(tile, dynamic=not tile.dynamic),
        }
    for direction, other in others.items():
        yield f"specialized, {direction}", {"specialized": other.for_gpu(gpu, key.loop)}


def _changes_of_gemv(tile: Gemv | None, stage: Stage, key: Key) -> Iterator[tuple[str, dict[str, Any]]]:
    """To the GEMV, and within it. Its time jumps with the occupancy, so two fields may change at once."""
    default = getattr(default_tiles(key.loop, 1, 1), stage).gemv
    if default is None or key.top_k > Gemv.MAX_TOP_K:
        return
    fitted = partial(Gemv.for_layer, loop=key.loop, stage=stage, K=_sizes(stage, key)[1], top_k=key.top_k)
    if tile is None:
        yield "gemv", {"gemv": fitted(default)}
        return
    tile = fitted(tile)
    sizes = product(*((each, each // 2 or 1, each * 2) for each in astuple(tile)))
    nearby = (replace(tile, block_n=rows, warps=warps, stages=stages) for rows, warps, stages in sizes)
    for other in dict.fromkeys(map(fitted, nearby)):
        changed = sum(new != old for new, old in zip(astuple(other), astuple(tile), strict=True))
        if changed in (1, 2) and other.needed_registers(key.loop) <= other.max_registers(key.loop):
            yield repr(other), {"gemv": other}


def _sizes(stage: Stage, key: Key) -> tuple[int, int]:
    """N and K."""
    return (2 * key.intermediate, key.hidden) if stage == "up" else (key.hidden, key.intermediate)


def _fits(tile: Tile, stage: Stage, key: Key, gpu: GpuInfo) -> bool:
    resident = gpu.kind == "cpu" or tile.stage_bytes(key.loop) * tile.persistent <= gpu.shared_memory
    return resident and tile.fits(gpu, key.loop, result_bytes=1 if stage == "up" else 2)


def is_worth_trying(pair: TilePair, key: Key, tokens: int, gpu: GpuInfo) -> bool:
    """Whether the tiles fit the GPU, and the layer would run them unmodified."""
    gemms: tuple[tuple[Stage, Tile, int, int], ...] = (
        ("up", pair.up, *_sizes("up", key)),
        ("down", pair.down, *_sizes("down", key)),
    )
    return all(
        _fits(tile, stage, key, gpu)
        and tile.specialized == tile.for_gpu(gpu, key.loop).specialized
        and _suits_mainloop(tile, key, gpu)
        and tile.block_k <= max(K, 128)
        and tile.block_m <= max(16, 6 * tokens * key.top_k // key.experts)
        and (not tile.persistent or tile.split_k == 1)
        and (tile.split_k == 1 or _may_split(tile, key, tokens, N, K))
        for stage, tile, N, K in gemms
    )


def _suits_mainloop(tile: Tile, key: Key, gpu: GpuInfo) -> bool:
    swapped = key.loop in ("4bit", "decoded") or tile.block_m < _WGMMA_ROWS
    first_operand = tile.block_n if swapped else tile.block_m
    block_ks = {"8bit_block": (128,), "8bit": (128, 256)}.get(key.loop, (64, 128, 256))
    layout_width = {"16bit": 64, "4bit": 256}.get(key.loop, 128)
    return (
        tile.stages > 1
        and tile.block_k in block_ks
        and 16 * tile.warps <= tile.block_n <= _MAX_TMA_ROWS
        and (first_operand >= 16 * tile.warps or tile.block_n >= 256)
        and (tile.warps >= 4 or (key.loop == "16bit" and tile.block_n == 32))
        and (tile.block_m >= 16 or key.loop == "4bit")
        and tile.block_m * tile.block_n <= _MAX_ACCUMULATORS * tile.warps
        and (not tile.tail or tile.block_m >= 32)
        and ("w" not in tile.tma or tile.block_k <= layout_width)
        and (gpu.hopper or not (tile.tma or tile.tail or tile.persistent or tile.l2_prefetch))
    )


def _may_split(tile: Tile, key: Key, tokens: int, N: int, K: int) -> bool:
    """Whether split-K's fp32 partial sums need no more memory than an unfused layer's 16-bit buffers.

    4-bit GEMMs are the shortest and gain the most, so they may use eight times that.
    """
    unfused = 2 * (max(2 * key.intermediate, key.hidden) + key.intermediate)
    limit = unfused * (8 if key.loop == "4bit" else 1)
    divides_k = K % (tile.split_k * tile.block_k) == 0
    return tokens <= _MAX_TOKENS_FOR_SPLIT_K and divides_k and 4 * tile.split_k * N <= limit
