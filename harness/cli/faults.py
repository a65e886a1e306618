"""`moehunt faults`."""

import tempfile
from collections.abc import Sequence
from datetime import UTC, datetime
from itertools import count
from pathlib import Path
from typing import Annotated

import msgspec
from typer import Argument, Option, Typer

from moehunt.cases.errors import InvalidInput, unknown
from moehunt.harness.cli.arguments import (
    Device,
    Out,
    Ray,
    Seed,
    Shard,
    Workers,
)
from moehunt.harness.cli.running import exit_code, running
from moehunt.harness.config.options import RunOptions, choose_seed, parse_shard
from moehunt.harness.faults.grid import grid_fails
from moehunt.harness.faults.planting import COPY, Fault, catalog, plant, unplantable
from moehunt.harness.hunt.baseline import Baseline
from moehunt.harness.hunt.engine import Engine, Limits
from moehunt.harness.hunt.schedule.shards import shard_of, sharded
from moehunt.harness.hunt.session import large_tasks, search
from moehunt.harness.jobs import InternalError
from moehunt.harness.workers.pool import Pool
from moehunt.reports.records.findings import Finding, save_finding
from moehunt.reports.records.run import FaultResult, Run
from moehunt.reports.render.text import fault_text

app = Typer(add_completion=False, rich_markup_mode=None)


def faults(
    setup: RunOptions, names: Sequence[str], *, examples: int, seed: int | None, save: Path | None
) -> int:
    known = catalog()
    for name in names:
        if name not in known:
            raise InvalidInput(
                f"{name} cannot be planted: {unplantable()[name]}"
                if name in unplantable()
                else unknown("fault", name, known)
            )
    seed = choose_seed(seed, setup.shard)
    with running("faults", setup, Baseline(), seed=seed) as engine:
        chosen = list(names or known)
        runnable = [name for name in chosen if engine.pool.on_gpu or not known[name].needs]
        if setup.shard:  # each gets some that it can plant
            others = sharded(setup.shard, (name for name in chosen if name not in runnable))
            chosen = [*shard_of(setup.shard, runnable, "faults to plant"), *others]
        if grid_fails(engine.pool):
            raise InternalError("the kernels fail the allclose grid with no fault planted")
        for name in chosen:
            result = FaultResult(name=name, bug=known[name].bug, expected_kind=known[name].kind)
            if name in runnable:
                result = _hunt_for(
                    known[name], result, engine.pool, Limits(examples=examples, findings=1), seed
                )
            engine.run.faults.append(result)
            print(fault_text(result), end="\n\n", flush=True)
            if result.finding is not None:
                save_finding(
                    result.finding, (save or engine.folder / "findings") / f"{name}.json", note=result.bug
                )
        for name, reason in () if names else unplantable().items():
            print(f"{name}: cannot be planted. {reason}")
    return exit_code(engine.run)


def _hunt_for(fault: Fault, result: FaultResult, pool: Pool, limits: Limits, seed: int) -> FaultResult:
    """An ordinary hunt, with no saved case, no pinned contract and no word of the fault."""
    with tempfile.TemporaryDirectory(prefix="moehunt-fault-") as scratch:
        pool.switch_to(plant(fault, Path(scratch)))
        by_grid = grid_fails(pool)
        run = Run(command="hunt", target=pool.target, started=datetime.now(UTC))
        engine = Engine(pool, run, Path(scratch), Baseline())
        cases = count()  # the fingerprint's probes too
        if fault.needs == "large":
            engine.work(large_tasks(engine, engine.spaces[:1], seed), limits, lambda *result: next(cases))
        else:
            search(engine, engine.spaces, limits, seed, saved=(), on_progress=lambda: next(cases))
        pool.wait_until_idle()
    finding = _without_paths(run.findings[0], Path(scratch)) if run.findings else None
    return msgspec.structs.replace(
        result, planted=True, finding=finding, cases=next(cases), caught_by_allclose=by_grid
    )


def _without_paths(finding: Finding, scratch: Path) -> Finding:
    """The copy is gone, and its lines are those of the kernels."""
    evidence = finding.failure.evidence.replace(str(scratch / COPY), "kernels")
    return msgspec.structs.replace(
        finding, replay="", failure=msgspec.structs.replace(finding.failure, evidence=evidence)
    )


@app.command("faults")
def command(
    names: Annotated[list[str] | None, Argument(help="Only these faults.")] = None,
    examples: Annotated[int, Option(min=1, help="A fault that survives this many cases is missed.")] = 500,
    seed: Seed = None,
    workers: Workers = None,
    device: Device = "auto",
    save: Annotated[Path | None, Option(help="Keep each fault's shrunk case in this folder.")] = None,
    ray: Ray = None,
    shard: Shard = None,
    out: Out = None,
) -> int:
    """Plant known bugs in a copy of the built-in kernels, and show which the hunt catches."""

    setup = RunOptions(
        target="triton", device=device, workers=workers, out=out, ray=ray, shard=parse_shard(shard)
    )
    return faults(setup, names or (), examples=examples, seed=seed, save=save)
