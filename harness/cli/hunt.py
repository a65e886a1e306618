"""`moehunt hunt`."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Option, Typer

from moehunt.cases.search.space import Space
from moehunt.harness.cli.arguments import (
    Contract,
    Device,
    Known,
    Only,
    Out,
    Python,
    Ray,
    Seed,
    Shard,
    Target,
    Timeout,
    Workers,
)
from moehunt.harness.cli.running import ProgressBar, exit_code, running
from moehunt.harness.config.options import RunOptions, choose_seed, parse_duration, parse_only, parse_shard
from moehunt.harness.hunt.baseline import Baseline
from moehunt.harness.hunt.engine import Engine, Limits
from moehunt.harness.hunt.replay import lack_of_memory
from moehunt.harness.hunt.schedule.shards import WHOLE, shard_of
from moehunt.harness.hunt.session import DEFAULT_LIMITS, SAVED_CASES, large_tasks, search
from moehunt.harness.hunt.tasks import adapted, narrowed, supporting_functions
from moehunt.reports.records.findings import CaseFile, case_files, load_case

app = Typer(add_completion=False, rich_markup_mode=None)


def hunt(
    setup: RunOptions,
    limits: Limits,
    *,
    seed: int | None,
    only: Sequence[str],
    saved: Sequence[Path],
    large: bool,
) -> int:
    if not large and limits == Limits():
        limits = DEFAULT_LIMITS
    seed, shard = choose_seed(seed, setup.shard), setup.shard or WHOLE
    if limits.examples:
        limits = replace(limits, examples=len(shard_of(shard, range(limits.examples), "--examples")))
    own = {file: load_case(file) for path in saved for file in case_files(path)}
    with running("hunt", setup, Baseline.of(setup.target, setup.contract, setup.known), seed=seed) as engine:
        spaces = narrowed(engine.spaces, parse_only(only, engine.spaces))
        runnable = {path: file for path, file in own.items() if _can_run(file, engine, spaces)}
        if skipped := [path for path in own if path not in runnable]:
            engine.run.notes.append(
                f"{len(skipped)} of --cases not run, {skipped[0]} first: `moehunt replay` says why"
            )
        files = [*runnable.values(), *(adapted(spaces, load_case(file)) for file in case_files(SAVED_CASES))]
        with ProgressBar(engine, limits) as bar:
            if large:
                tasks = shard_of(shard, list(large_tasks(engine, spaces, seed)), "large cases")
                engine.work(tasks, limits, bar.update)
            else:
                search(engine, spaces, limits, seed, [file for file in files if not file.source], bar.update)
    return exit_code(engine.run)


def _can_run(saved: CaseFile, engine: Engine, spaces: Sequence[Space | None]) -> bool:
    is_taken = not saved.source and bool(supporting_functions(spaces, saved.case))
    return is_taken and not lack_of_memory(saved, engine.pool.info)


@app.command("hunt")
def command(
    target: Target = "triton",
    examples: Annotated[int | None, Option(min=1, help="Stop after judging this many cases.")] = None,
    time: Annotated[
        str | None, Option(help="Stop after this long, as in 90s or 5m. [default: a minute]")
    ] = None,
    seed: Seed = None,
    workers: Workers = None,
    device: Device = "auto",
    only: Only = None,
    cases: Annotated[list[Path] | None, Option(help="Saved cases of your own, to run first.")] = None,
    large: Annotated[bool, Option("--large", help="Instead, a few cases past 2^31 elements.")] = False,
    contract: Contract = None,
    known: Known = None,
    timeout: Timeout = None,
    python: Python = None,
    ray: Ray = None,
    shard: Shard = None,
    out: Out = None,
) -> int:
    """Generate cases, judge them, and shrink and save what fails."""

    setup = RunOptions(
        target=target,
        device=device,
        workers=workers or (2 if large and not ray else None),
        timeout=parse_duration("--timeout", timeout),
        out=out,
        contract=contract,
        known=known,
        python=python,
        ray=ray,
        shard=parse_shard(shard),
    )
    limits = Limits(examples, parse_duration("--time", time))
    return hunt(setup, limits, seed=seed, only=only or (), saved=cases or (), large=large)
