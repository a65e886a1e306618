"""The workers' side of `moehunt tune`: one worker runs the searches, and the others compile for it."""

from contextlib import suppress
from typing import Any
from unittest import mock

import torch
import triton

from moehunt.cases.benchmarks import BenchConfig
from moehunt.cases.case import Case
from moehunt.cases.errors import InvalidInput
from moehunt.cases.tensors.generate import generate
from moehunt.cases.tensors.problem import TORCH_DTYPES
from moehunt.cases.tensors.rng import HashRng
from moehunt.cases.tensors.stored_layer import StoredLayer
from moehunt.cases.tensors.weights import generate_layer
from moehunt.harness.execute.loop import Context
from moehunt.harness.jobs import InternalError
from moehunt.harness.tune.jobs import CompileJob, Progress, SearchJob
from moehunt.harness.tune.neighbors import STAGES
from moehunt.harness.tune.search import HillClimb, Rejected
from moehunt.kernels import launch
from moehunt.kernels.api.module import FusedMoE
from moehunt.kernels.tiles import TilePair
from moehunt.kernels.tuning.tile_table import override_tiles
from moehunt.kernels.weights.loader import from_stored
from moehunt.kernels.weights.sharding import Shard


def load_layer(case: Case, device: str) -> tuple[StoredLayer, FusedMoE]:
    """The case's random weights, and the built-in layer loaded from them."""
    stored = generate_layer(case, HashRng(str(case.seed), device))
    return stored, from_stored(stored, torch.device(device), TORCH_DTYPES[case.dtype], Shard())


class TuneHandlers:
    """Keeps the layers that a worker has loaded, and each config's search, between jobs."""

    def __init__(self, context: Context) -> None:
        torch.set_num_threads(context.setup.threads)
        self._device = context.device
        self._layers: dict[tuple[str, str], tuple[StoredLayer, FusedMoE]] = {}
        self._searches: dict[BenchConfig, HillClimb] = {}

    def search(self, job: SearchJob) -> Progress:
        try:
            if job.config in self._searches:
                self._searches[job.config].step()
            else:
                self._searches[job.config] = self._start(job)
        except torch.OutOfMemoryError as error:
            raise InvalidInput("the GPU cannot hold all these layers: tune fewer at a time") from error
        except Rejected as reason:
            raise InternalError(f"{job.config.name}: the tiles in use are wrong: {reason}") from reason
        return self._searches[job.config].progress

    def _start(self, job: SearchJob) -> HillClimb:
        case, (stored, layer) = job.config.case, self._layer(job.config.layer, self._device)
        # A few tokens touch few experts, so it takes more inputs to keep their weights out of L2.
        inputs = [case.replace(seed=seed) for seed in range(12 if case.tokens < 8 else 2)]
        problems = [generate(each, self._device, layer=stored).on_target_device() for each in inputs]
        search = HillClimb(layer, case, problems, job.saved)
        if search.progress.entry.key.loop == "scalar":
            raise InvalidInput(f"{job.config.name} has nothing to tune: its widths must be multiples of 16")
        return search

    def _layer(self, case: Case, device: str) -> tuple[StoredLayer, FusedMoE]:
        if (key := (repr(case), device)) not in self._layers:
            self._layers[key] = load_layer(case, device)
        return self._layers[key]

    def compile(self, job: CompileJob) -> None:
        """Call a layer in host memory with each launch replaced by a compilation, so the GPU stays idle."""
        case, stages, run = job.case, iter(STAGES), triton.JITFunction.run
        _, layer = self._layer(case.replace(tokens=0), "cpu")

        def compile_only(function: Any, *arguments: Any, warmup: bool, **options: Any) -> None:
            if function.__name__ in ("gemm", "specialized_gemm", "gate_up_gemv", "down_gemv"):
                wanted = next(stages) == job.stage
            else:
                wanted = job.stage is None or function.__name__ == "_activate"
            if wanted:
                with suppress(triton.TritonError, RuntimeError):  # the search hits it again, and reports it
                    compiled = run(function, *arguments, warmup=True, **options)
                    triton.runtime.driver.active.launcher_cls(compiled.src, compiled.metadata)

        x = torch.empty((case.tokens, case.hidden), dtype=TORCH_DTYPES[case.dtype])
        with (
            mock.patch.object(triton.JITFunction, "run", compile_only),
            mock.patch.object(launch, "gpu_info", lambda _: job.gpu),
            override_tiles(lambda *_: None if job.tile is None else TilePair(job.tile, job.tile)),
        ):
            layer(x, router_logits=torch.empty((case.tokens, case.experts)))
