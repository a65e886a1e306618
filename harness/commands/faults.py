"""`moehunt faults`."""

import tempfile
from collections.abc import Sequence
from datetime import UTC, datetime
from itertools import count
from pathlib import Path

import msgspec

from moehunt.cases.errors import InvalidInput, unknown
from moehunt.harness.commands.hunt import large_tasks, search
from moehunt.harness.commands.options import Setup, choose_seed
from moehunt.harness.commands.running import exit_code, running
from moehunt.harness.faults.grid import grid_fails
from moehunt.harness.faults.planting import COPY, Fault, catalog, plant, unplantable
from moehunt.harness.hunt.engine import Engine, Limits
from moehunt.harness.hunt.shards import dealt, share_of
from moehunt.harness.hunt.terms import Terms
from moehunt.harness.protocol import HarnessFault
from moehunt.harness.workers.pool import Pool
from moehunt.reports.findings import Finding, save_finding
from moehunt.reports.run import FaultResult, Run
from moehunt.reports.text import fault_text


def faults(setup: Setup, names: Sequence[str], *, examples: int, seed: int | None, save: Path | None) -> int:
    known = catalog()
    for name in names:
        if name not in known:
            raise InvalidInput(
                f"{name} cannot be planted: {unplantable()[name]}"
                if name in unplantable()
                else unknown("fault", name, known)
            )
    seed = choose_seed(seed, setup.shard)
    with running("faults", setup, Terms(), seed=seed) as engine:
        chosen = list(names or known)
        runnable = [name for name in chosen if engine.pool.on_gpu or not known[name].needs]
        if setup.shard:  # each gets some that it can plant
            others = dealt(setup.shard, (name for name in chosen if name not in runnable))
            chosen = [*share_of(setup.shard, runnable, "faults to plant"), *others]
        if grid_fails(engine.pool):
            raise HarnessFault("the kernels fail the allclose grid with no fault planted")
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
        engine = Engine(pool, run, Path(scratch), Terms())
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
