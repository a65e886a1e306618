"""The tiles of the training GEMMs."""

from dataclasses import dataclass, replace
from typing import Literal

import torch

from moehunt.kernels.tiles import GpuInfo, Tiling, cdiv, next_power_of_2

# Rows in an entry of the tile schedule. It is fixed, so that `torch.compile` knows the schedule's size.
ENTRY_ROWS = 128

Gemm = Literal["up", "down_dgrad", "up_dgrad", "wgrad"]


@dataclass(frozen=True)
class TrainingTile:
    block_m: int
    block_n: int
    block_k: int
    warps: int = 4
    stages: int = 3
    tma: bool = False
    subtiles: int = 1  # the epilogue takes the tile in this many column slices, to save registers
    tail: bool = False  # a tile that is at most half full runs with block_m / 2
    group_size_m: int = 8
    persistent: bool = False  # row GEMMs: one program per SM, and not one per tile
    tiles_per_program: int = 1  # wgrad: their loads are pipelined as one loop
    permute: bool = False  # wgrad: copy the tokens' rows into expert order first, and do not gather them


class TrainingTiling(Tiling):
    """For the launches that training shares with inference."""

    @property
    def block_ms(self) -> set[int]:
        return {ENTRY_ROWS}


_SCALAR = TrainingTile(64, 64, 32, stages=2)
_PORTABLE = TrainingTile(128, 128, 32, warps=8, subtiles=2)
_WIDE = TrainingTile(128, 256, 64, warps=8, stages=4, tma=True)
_HOPPER: dict[Gemm, TrainingTile] = {
    "up": replace(_WIDE, tail=True),
    "down_dgrad": replace(_WIDE, subtiles=4, tail=True),
    "up_dgrad": replace(_WIDE, subtiles=2, persistent=True),
    "wgrad": replace(_WIDE, subtiles=2),
}
# Both are measured on an H200. Shorter programs wait for their first loads, and longer ones leave SMs idle.
_STEPS_PER_PROGRAM = 48
# A copy costs the same at every N, and TMA then saves a tenth of the GEMM. They break even near N = 1,536.
_PERMUTE_FROM = 2048


def tile_for(
    gemm: Gemm, tiling: Tiling, dtype: torch.dtype, aligned: bool, M: int, N: int, K: int
) -> TrainingTile:
    """The tile for one expert's [M, K] x [K, N], where its share of the rows stands for its own."""
    gpu: GpuInfo = tiling.gpu
    if gpu.kind == "cpu" and tiling.name is None:  # the interpreter is quickest with few large blocks
        block_m = next_power_of_2(M, 16, 256) if gemm == "wgrad" else ENTRY_ROWS
        return TrainingTile(block_m, next_power_of_2(N, 32, 256), next_power_of_2(K, 32, 256))
    if dtype == torch.float32 or not aligned:
        return _SCALAR
    if gpu.kind == "cpu":
        return replace(_on_hopper(gemm, N, K), tma=False)
    if not gpu.hopper:
        return replace(_PORTABLE, stages=2) if gpu.kind == "rocm" else _PORTABLE
    return _on_hopper(gemm, N, K)


def _on_hopper(gemm: Gemm, N: int, K: int) -> TrainingTile:
    tile = _HOPPER[gemm]
    if gemm != "wgrad":
        return tile
    count = round(_STEPS_PER_PROGRAM / cdiv(K, tile.block_k))
    return replace(tile, tiles_per_program=max(2, min(count, 12)), permute=N >= _PERMUTE_FROM)
