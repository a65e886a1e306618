"""`moehunt tune`: schedules the configs' searches on one worker, while the others compile the candidates."""

import math
import sys
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from pathlib import Path
from time import monotonic
from typing import Annotated

from msgspec import to_builtins
from msgspec.structs import replace
from typer import Option, Typer

from moehunt.cases import benchmarks as configs
from moehunt.cases.benchmarks import BenchConfig
from moehunt.cases.case import Case
from moehunt.cases.errors import InvalidInput
from moehunt.harness.cli.common.arguments import Device, Formats, Python, Shapes, Tokens, Tp, listed
from moehunt.harness.config.options import parse_duration
from moehunt.harness.jobs import InternalError, failure_in
from moehunt.harness.tune.jobs import CompileJob, Progress, SearchJob
from moehunt.harness.tune.neighbors import RUN_TIME_FIELDS, STAGES, Neighbor
from moehunt.harness.workers.cores import usable_cores
from moehunt.harness.workers.pool import Pool, Result
from moehunt.kernels.tiles import Stage, TilePair
from moehunt.kernels.tuning.tile_table import add_to_table, entries_in, user_table_path

app = Typer(add_completion=False, rich_markup_mode=None)

_PERIOD = 1024  # widths that differ by a multiple of this compile to the same GEMM, if both exceed it
_GEMV_ROWS = 256  # more than one block of scales


def tune(chosen: Sequence[BenchConfig], timer: Pool, compilers: Pool, table: Path, seconds: float) -> None:
    """Step through the searches round-robin, so that one's candidates compile while the others are timed."""
    deadline = monotonic() + seconds
    add_to_table(table, [])  # a table that cannot be read or written fails now, not after the search
    saved, queue = entries_in(table), deque(chosen)
    submitted: dict[str, Future[Result[CompileJob]]] = {}
    searches: dict[BenchConfig, Progress] = {}

    def advance(config: BenchConfig) -> None:
        answer = worker.run(SearchJob(config, saved), timer.timeout)
        if not isinstance(answer, Progress):
            raise InternalError(f"{config.name}: the timing worker failed: {answer}")
        searches[config] = answer
        for job in _compile_jobs(config.case, answer):
            if repr(job) not in submitted:
                submitted[repr(job)] = compilers.submit(job)

    try:
        with timer.reserve() as worker:
            for config in chosen:
                advance(config)
            while queue and monotonic() < deadline:
                config = queue.popleft()
                for job in _compile_jobs(config.case, searches[config]):
                    if failure := failure_in(submitted[repr(job)].result().answer):
                        raise InternalError(f"compiling failed: {failure.summary}; try fewer --workers")
                advance(config)
                add_to_table(table, [searches[config].entry])
                if searches[config].candidates:
                    queue.append(config)
    finally:
        for config, progress in searches.items():
            print(*_summary(config, progress), sep="\n")
        print(f"table: {table}", flush=True)
    if queue:
        print("time ran out before every search had ended; run again to resume", file=sys.stderr)


def _compile_jobs(case: Case, progress: Progress) -> Iterator[CompileJob]:
    """The kernels of the next step, on the smallest layers that compile to the same code."""
    yield CompileJob(case.replace(hidden=128, intermediate=128), 0, progress.gpu)
    hidden, intermediate = (min(size, size % _PERIOD + _PERIOD) for size in (case.hidden, case.intermediate))
    small = case.replace(experts=1, top_k=1, tokens=2, hidden=hidden, intermediate=intermediate)
    for each in (progress.entry.tiles, *progress.candidates):
        gemms = [(each.stage, each.tile)] if isinstance(each, Neighbor) else zip(STAGES, each, strict=True)
        for stage, tile in gemms:
            same_code = replace(tile, **RUN_TIME_FIELDS, persistent=min(tile.persistent, 1))
            layer = _for_gemv(case, stage) if tile.gemv and case.tokens == 1 else small
            yield CompileJob(layer, 0, progress.gpu, stage, same_code)


def _for_gemv(case: Case, stage: Stage) -> Case:
    """A small layer with the same K and slots, to which a GEMV's tile is fitted."""
    rows = {"intermediate" if stage == "up" else "hidden": _GEMV_ROWS}
    return case.replace(experts=case.top_k, **rows)


def _summary(config: BenchConfig, progress: Progress) -> Iterator[str]:
    if progress.best_us:
        times = f"{progress.initial_us:8.1f} -> {progress.best_us:8.1f} us"
        yield f"{config.name!s:38} {times} {progress.tried:4} tried  {_text(progress.entry.tiles)}"
    for tiles, reason in progress.rejected:
        yield f"    rejected {_text(tiles)}: {reason}"


def _text(tiles: TilePair) -> str:
    options = ("".join(f" {k}={v}" for k, v in list(to_builtins(tile).items())[3:]) for tile in tiles)
    return " | ".join(f"{t.block_m}x{t.block_n}x{t.block_k}{o}" for t, o in zip(tiles, options, strict=True))


@app.command("tune")
def command(
    shape: Shapes = None,
    tp: Tp = 1,
    format: Formats = None,
    tokens: Tokens = None,
    time: Annotated[str | None, Option(help="Stop after this long. [default: when no tile gains]")] = None,
    workers: Annotated[
        int | None, Option(min=1, max=256, help="Compiling processes. [default: all cores but one]")
    ] = None,
    device: Device = "auto",
    python: Python = None,
    table: Annotated[
        Path | None,
        Option(help="The table to add to. [default: $MOEHUNT_TILES, or ~/.config/moehunt/tiles.json]"),
    ] = None,
) -> int:
    """Search the built-in kernels' tiles on this GPU, and write the table that the layer reads."""
    chosen = configs.cells(
        listed(shape) or configs.DEFAULT_SHAPES,
        listed(format) or configs.DEFAULT_FORMATS,
        listed(tokens) or configs.DEFAULT_TOKENS,
        tp_size=tp,
    )
    seconds = parse_duration("--time", time) or math.inf
    with Pool("triton", device=device, workers=1, python=python) as timer:
        if not timer.on_gpu:
            raise InvalidInput("tuning needs a GPU: the interpreter's time says nothing of a tile's speed")
        workers = workers or max(1, usable_cores() - 1)
        with Pool("triton", device=timer.info.device, workers=workers, python=python) as compilers:
            tune(chosen, timer, compilers, table or user_table_path(), seconds)
    return 0
