"""The tiles of the training GEMMs."""

from dataclasses import dataclass, replace
from typing import Literal

import torch

from moehunt.kernels.tiles import GpuInfo, Tiling, next_power_of_2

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
    tma_epilogue: bool = False
    subtiles: int = 1  # the epilogue takes the tile in this many column slices, to save registers
    tail: bool = False  # a tile that is at most half full runs with block_m / 2
    group_size_m: int = 8
    persistent: int = 0  # row GEMMs: programs per SM; 0 for one program per tile
    tiles_per_program: int = 1  # wgrad: their loads are pipelined as one loop
    registers: int | None = None
    tma_pre: bool = False
    prefetch: bool = False
    stagger: int = 0


class TrainingTiling(Tiling):
    """For the launches that training shares with inference."""

    @property
    def block_ms(self) -> set[int]:
        return {ENTRY_ROWS}


_SCALAR = TrainingTile(64, 64, 32, stages=2)
_PORTABLE = TrainingTile(128, 128, 32, warps=8, subtiles=2)
_HOPPER: dict[Gemm, TrainingTile] = {
    "up": TrainingTile(128, 256, 64, 8, 4, True, False, tail=True),
    "down_dgrad": TrainingTile(128, 256, 64, 8, 4, True, False, subtiles=4, tail=True),
    "up_dgrad": TrainingTile(128, 256, 64, 8, 4, True, True, 2, persistent=1),
    "wgrad": TrainingTile(128, 256, 64, 8, 4, True, True, 2, tiles_per_program=6),
}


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
        return replace(_HOPPER[gemm], tma=False, tma_epilogue=False)
    if not gpu.hopper:
        return replace(_PORTABLE, stages=2) if gpu.kind == "rocm" else _PORTABLE
    return _HOPPER[gemm]
