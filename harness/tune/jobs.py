"""The messages between `moehunt tune` and its workers. Importing this module does not import torch."""

from dataclasses import dataclass, field

from moehunt.cases.benchmarks import BenchConfig
from moehunt.harness.jobs import CaseJob, Job
from moehunt.harness.tune.neighbors import Neighbor
from moehunt.kernels.tiles import GpuInfo, Stage, Tile, TilePair
from moehunt.kernels.tuning.tile_table import Entry


@dataclass
class Progress:
    """Where one config's search stands. It has ended when there are no candidates."""

    gpu: GpuInfo
    entry: Entry  # the best tiles so far
    candidates: list[Neighbor | TilePair]  # for the next step
    initial_us: float = 0.0
    best_us: float = 0.0
    tried: int = 0
    rejected: list[tuple[TilePair, str]] = field(default_factory=list)


@dataclass(frozen=True)
class SearchJob(Job[Progress]):
    """The first job for a config loads its layer and lists the first candidates. Each later one is a step."""

    handler = "moehunt.harness.tune.handlers:TuneHandlers.search"
    cleans_up = False
    config: BenchConfig
    saved: list[Entry]  # the table's entries, from which the search resumes


@dataclass(frozen=True)
class CompileJob(CaseJob[None]):
    """Compile one GEMM into Triton's disk cache, or without a `stage` all the other kernels."""

    handler = "moehunt.harness.tune.handlers:TuneHandlers.compile"
    cleans_up = False  # the clean-up runs a kernel on the GPU, which another worker is timing
    gpu: GpuInfo
    stage: Stage | None = None
    tile: Tile | None = None
