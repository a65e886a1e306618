"""`moehunt hunt`."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path

from moehunt import cases
from moehunt.cases.errors import InvalidInput
from moehunt.cases.shapes import LARGE_WISHES, peak_bytes
from moehunt.cases.space import Space
from moehunt.harness.commands.options import Setup, choose_seed, parse_only
from moehunt.harness.commands.running import ProgressBar, exit_code, running
from moehunt.harness.commands.saved import lack_of_memory
from moehunt.harness.hunt import quick
from moehunt.harness.hunt.engine import Engine, Limits
from moehunt.harness.hunt.schedule import Schedule, Task, admitting, fitted, narrowed
from moehunt.harness.hunt.shards import WHOLE, dealt, share_of
from moehunt.harness.hunt.terms import Terms
from moehunt.harness.workers.pool import Result
from moehunt.reports.findings import CaseFile, case_files, load_case

SAVED_CASES = Path(cases.__file__).parent / "saved"
_DEFAULT_LIMITS = Limits(seconds=55)  # with the start and the report, a minute


def hunt(
    setup: Setup, limits: Limits, *, seed: int | None, only: Sequence[str], saved: Sequence[Path], large: bool
) -> int:
    if not large and limits == Limits():
        limits = _DEFAULT_LIMITS
    seed, shard = choose_seed(seed, setup.shard), setup.shard or WHOLE
    if limits.examples:
        limits = replace(limits, examples=len(share_of(shard, range(limits.examples), "--examples")))
    own = {file: load_case(file) for path in saved for file in case_files(path)}
    with running("hunt", setup, Terms.of(setup.target, setup.contract, setup.known), seed=seed) as engine:
        spaces = narrowed(engine.spaces, parse_only(only, engine.spaces))
        runnable = {path: file for path, file in own.items() if _can_run(file, engine, spaces)}
        if skipped := [path for path in own if path not in runnable]:
            engine.run.notes.append(
                f"{len(skipped)} of --cases not run, {skipped[0]} first: `moehunt replay` says why"
            )
        files = [*runnable.values(), *(fitted(spaces, load_case(file)) for file in case_files(SAVED_CASES))]
        with ProgressBar(engine, limits) as bar:
            if large:
                tasks = share_of(shard, list(large_tasks(engine, spaces, seed)), "large cases")
                engine.work(tasks, limits, bar.update)
            else:
                search(engine, spaces, limits, seed, [file for file in files if not file.source], bar.update)
    return exit_code(engine.run)


def _can_run(saved: CaseFile, engine: Engine, spaces: Sequence[Space | None]) -> bool:
    is_taken = not saved.source and bool(admitting(spaces, saved.case))
    return is_taken and not lack_of_memory(saved, engine.pool.description)


def search(
    engine: Engine,
    spaces: Sequence[Space | None],
    limits: Limits,
    seed: int,
    saved: Sequence[CaseFile],
    on_progress: Callable[[], object],
) -> None:
    shard, interpreted = engine.run.shard or WHOLE, engine.pool.description.interpreted
    schedule = Schedule(spaces, seed, gpu=engine.pool.on_gpu, interpreted=interpreted, shard=shard)
    engine.explore(spaces)

    def on_result(task: Task, result: Result) -> None:
        if result.verdict.is_judged:
            schedule.judged(task)
        engine.run.sweep_finished = schedule.sweep_finished
        on_progress()

    probes: Iterable[Task] = dealt(shard, engine.probes(spaces, every_path=False))
    tasks = schedule.tasks(saved)
    if limits is _DEFAULT_LIMITS and interpreted:
        probes, tasks = quick.sampled(probes, seed), quick.without_slow(tasks)
        engine.run.notes.append(quick.NOTE)
    engine.work(chain(engine.known_tasks(), probes, tasks), limits, on_result)


def large_tasks(engine: Engine, spaces: Sequence[Space | None], seed: int) -> Iterator[Task]:
    memory = engine.pool.description.memory
    for name, wish in LARGE_WISHES.items():
        settled = [
            (entry, space and space.settle(wish | {"seed": seed})) for entry, space in enumerate(spaces)
        ]
        taken = [
            Task(entry, case)
            for entry, case in settled
            if case and peak_bytes(case) >= peak_bytes(case.replace(**wish)) // 2
        ]
        if not taken:
            raise InvalidInput(f"--large: the target takes no case with over 2^31 elements in its {name}")
        if (needed := max(peak_bytes(task.case) for task in taken)) > memory:
            raise InvalidInput(
                f"--large needs {needed / 2**30:.0f} GiB for the {name}, and the device has {memory // 2**30}"
            )
        yield from taken
