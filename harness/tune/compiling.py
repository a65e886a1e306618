"""Compiling on every core, into Triton's cache on disk, where the search then finds the kernels."""

import multiprocessing
import signal
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import suppress
from typing import Any, Self
from unittest import mock

import torch
import triton
from msgspec.structs import replace

from moehunt.cases.case import Case
from moehunt.cases.tensors.problem import TORCH_DTYPES
from moehunt.cases.tensors.rng import Noise
from moehunt.cases.tensors.stored_layer import StoredLayer
from moehunt.cases.tensors.weights import generate_layer
from moehunt.harness.tune.moves import RUN_TIME_FIELDS
from moehunt.kernels import launch
from moehunt.kernels.api.module import FusedMoE
from moehunt.kernels.tiles import GpuInfo, Stage, Tile, TilePair
from moehunt.kernels.tuning.tile_table import override_tiles
from moehunt.kernels.weights.loader import from_stored
from moehunt.kernels.weights.sharding import Shard

_PERIOD = 1024  # widths that differ by a multiple of this compile to the same GEMM, if both exceed it
_NARROW = {"hidden": 128, "intermediate": 128}
_layers: dict[str, FusedMoE] = {}  # of one compiling process


def load_drawn(case: Case, device: str) -> tuple[StoredLayer, FusedMoE]:
    """The case's layer as it is stored, and as the built-in kernels hold it."""
    stored = generate_layer(case, Noise(str(case.seed), device))
    return stored, from_stored(stored, torch.device(device), TORCH_DTYPES[case.dtype], Shard())


class Compilers:
    """They compile on small layers in host memory, and leave the card alone: it is being timed meanwhile."""

    def __init__(self, device: str, workers: int) -> None:
        self._gpu = launch.gpu_info(torch.device("cuda", torch.cuda.current_device()))
        self._pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), _start, (device,))
        self._jobs: dict[tuple[str, Stage | None, Tile | None], Future[None]] = {}

    def gemm(self, case: Case, stage: Stage, tile: Tile) -> Future[None]:
        sizes = {
            name: min(getattr(case, name), getattr(case, name) % _PERIOD + _PERIOD)
            for name in ("hidden", "intermediate")
        }
        same_code = replace(tile, **RUN_TIME_FIELDS, persistent=min(tile.persistent, 1))
        return self._submit(case.replace(experts=1, top_k=1, tokens=2, **sizes), stage, same_code)

    def other_kernels(self, case: Case) -> Future[None]:
        return self._submit(case.replace(**_NARROW), None, None)

    def _submit(self, case: Case, stage: Stage | None, tile: Tile | None) -> Future[None]:
        key = repr(case), stage, tile
        if key not in self._jobs:
            self._jobs[key] = self._pool.submit(_compile, case, self._gpu, stage, tile)
        return self._jobs[key]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._pool.shutdown(cancel_futures=True)


def _start(device: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the search alone
    torch.set_num_threads(1)
    if ":" in device:
        torch.cuda.set_device(device)


def _compile(case: Case, gpu: GpuInfo, stage: Stage | None, tile: Tile | None) -> None:
    if (name := repr(case.replace(tokens=0))) not in _layers:
        _layers[name] = load_drawn(case, "cpu")[1]
    run, stages = triton.JITFunction.run, iter(("up", "down"))

    def compile_only(function: Any, *arguments: Any, warmup: bool, **options: Any) -> None:
        if function.__name__ == "gemm":
            wanted = next(stages) == stage
        else:
            wanted = stage is None or function.__name__ == "_activate"
        if wanted:
            with suppress(triton.TritonError, RuntimeError):  # the search meets it again, and says so
                compiled = run(function, *arguments, warmup=True, **options)
                triton.runtime.driver.active.launcher_cls(compiled.src, compiled.metadata)

    x = torch.empty((case.tokens, case.hidden), dtype=TORCH_DTYPES[case.dtype])
    pair = None if tile is None else TilePair(tile, tile)
    with (
        mock.patch.object(triton.JITFunction, "run", compile_only),
        mock.patch.object(launch, "card_of", lambda _: gpu),
        override_tiles(lambda *_: pair),
    ):
        _layers[name](x, router_logits=torch.empty((case.tokens, case.experts)))
