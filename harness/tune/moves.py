"""The tiles that lie one step from a given one."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from moehunt.kernels.tiles import GpuInfo, Stage, Tile, TilePair
from moehunt.kernels.tuning.tile_table import Key

_WGMMA_ROWS = 64  # of the first operand, for each four warps
_MOST_ACCUMULATORS = 4096  # of a warp: 128 registers in each thread
_FEW_TOKENS = 16  # up to here, cutting K may be needed to fill the card
_MOST_TOKENS_AHEAD = 1024  # beyond, a GEMM does not start before its predecessor ends
_LONGEST_COPY = 256  # rows that the copy engine moves at once
RUN_TIME_FIELDS = {"group_size_m": 1, "l2_prefetch": 0}  # with their defaults
_TMA_ORDER = "wxy"


class Move(NamedTuple):
    stage: Stage
    name: str  # moves of one name go the same way
    tile: Tile
    only: str | None = None  # the one field that it changes, if that needs no compiling

    def applied_to(self, pair: TilePair) -> TilePair:
        tile = self.tile
        if self.only:  # so it adds to what earlier moves have gained
            tile = replace(getattr(pair, self.stage), **{self.only: getattr(tile, self.only)})
        return pair._replace(**{self.stage: tile})


def moves(pair: TilePair, key: Key, tokens: int, gpu: GpuInfo) -> Iterator[Move]:
    stage: Stage
    for stage in ("up", "down"):
        tile = getattr(pair, stage)
        for name, changes in _changes(tile, stage, key, tokens):
            try:
                moved = msgspec.convert(msgspec.to_builtins(replace(tile, **changes)), Tile)
            except msgspec.ValidationError:  # past the end of a field's range
                continue
            while moved.stages > 2 and "stages" not in changes and not _fits(moved, stage, key, gpu):
                moved = replace(moved, stages=moved.stages - 1)
            move = Move(stage, name, moved, next((each for each in RUN_TIME_FIELDS if each in changes), None))
            if moved != tile and is_sensible(move.applied_to(pair), key, tokens, gpu):
                yield move


def _changes(tile: Tile, stage: Stage, key: Key, tokens: int) -> Iterator[tuple[str, dict[str, Any]]]:
    for field in ("block_n", "block_k", "block_m", "warps", "split_k"):
        yield f"more {field}", {field: getattr(tile, field) * 2}
        yield f"less {field}", {field: getattr(tile, field) // 2}
    if key.loop == "16bit" and "w" in tile.tma:
        yield "deeper by pointers", {"block_k": tile.block_k * 2, "tma": tile.tma.replace("w", "")}
    yield "wider", {"block_n": tile.block_n * 2, "warps": tile.warps * 2}
    yield "narrower", {"block_n": tile.block_n // 2, "warps": tile.warps // 2}
    yield "more stages", {"stages": tile.stages + 1}
    yield "less stages", {"stages": tile.stages - 1}
    large = tile.block_m >= _WGMMA_ROWS
    thin = "w" if stage == "down" or key.loop not in ("16bit", "8bit") else ""
    for operand in ("wy" if stage == "up" else "wxy") if large else thin:
        toggled = "".join(each for each in _TMA_ORDER if (each in tile.tma) != (each == operand))
        yield f"tma {operand} {operand in toggled}", {"tma": toggled}
    if large:
        yield f"tail {not tile.tail}", {"tail": not tile.tail, "persistent": 0}
        yield "more sweep", {"group_size_m": tile.group_size_m * 2 if tile.group_size_m > 1 else 8}
        yield "less sweep", {"group_size_m": tile.group_size_m // 2 if tile.group_size_m > 4 else 1}
    if stage == "down" and tokens <= _MOST_TOKENS_AHEAD and not tile.persistent:
        for count in {tile.l2_prefetch // 2, tile.l2_prefetch * 2} if tile.l2_prefetch else (2, 6, 16):
            yield f"ahead {count}", {"l2_prefetch": count}
    if tokens > 1:
        for count in {0, 1, 2, tile.persistent + 1} - {tile.persistent}:
            yield f"persistent {count}", {"persistent": count, "tail": tile.tail and not count}


def _fits(tile: Tile, stage: Stage, key: Key, gpu: GpuInfo) -> bool:
    resident = gpu.kind == "cpu" or tile.stage_bytes(key.loop) * tile.persistent <= gpu.shared_memory
    return resident and tile.fits(gpu, key.loop, result_bytes=1 if stage == "up" else 2)


def is_sensible(pair: TilePair, key: Key, tokens: int, gpu: GpuInfo) -> bool:
    """Whether it is worth compiling: it fits the card, and the layer would run it as it is."""
    gemms: tuple[tuple[Stage, Tile, int, int], ...] = (
        ("up", pair.up, 2 * key.intermediate, key.hidden),
        ("down", pair.down, key.hidden, key.intermediate),
    )
    return all(
        _fits(tile, stage, key, gpu)
        and _suits_loop(tile, key, gpu)
        and tile.block_k <= max(block_k, 128)
        and tile.block_m <= max(16, 6 * tokens * key.top_k // key.experts)
        and (not tile.persistent or tile.split_k == 1)
        and (tile.split_k == 1 or _may_split(tile, key, tokens, rows, block_k))
        for stage, tile, rows, block_k in gemms
    )


def _suits_loop(tile: Tile, key: Key, gpu: GpuInfo) -> bool:
    swapped = key.loop in ("4bit", "decoded") or tile.block_m < _WGMMA_ROWS
    first_operand = tile.block_n if swapped else tile.block_m
    depths = {"8bit_block": (128,), "8bit": (128, 256)}.get(key.loop, (64, 128, 256))
    panel = {"16bit": 64, "4bit": 256}.get(key.loop, 128)
    return (
        tile.stages > 1
        and tile.block_k in depths
        and 16 * tile.warps <= tile.block_n <= _LONGEST_COPY
        and (first_operand >= 16 * tile.warps or tile.block_n >= 256)
        and (tile.warps >= 4 or (key.loop == "16bit" and tile.block_n == 32))
        and (tile.block_m >= 16 or key.loop == "4bit")
        and tile.block_m * tile.block_n <= _MOST_ACCUMULATORS * tile.warps
        and (not tile.tail or tile.block_m >= 32)
        and ("w" not in tile.tma or tile.block_k <= panel)
        and (gpu.hopper or not (tile.tma or tile.tail or tile.persistent or tile.l2_prefetch))
    )


def _may_split(tile: Tile, key: Key, tokens: int, rows: int, block_k: int) -> bool:
    """The fp32 partial sums may take no more memory than an unfused layer's 16-bit buffers would.

    Beside 4-bit weights, whose GEMMs are shortest and gain most, they may take a few times that.
    """
    unfused = 2 * (max(2 * key.intermediate, key.hidden) + key.intermediate)
    room = unfused * (8 if key.loop == "4bit" else 1)
    return (
        tokens <= _FEW_TOKENS
        and block_k % (tile.split_k * tile.block_k) == 0
        and 4 * tile.split_k * rows <= room
    )
