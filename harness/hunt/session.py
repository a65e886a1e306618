"""A whole hunt."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path

from moehunt import cases
from moehunt.cases.errors import InvalidInput
from moehunt.cases.search.space import Space
from moehunt.cases.shapes import LARGE_SIZES, peak_bytes
from moehunt.harness.hunt.engine import Engine, Limits
from moehunt.harness.hunt.schedule import quick
from moehunt.harness.hunt.schedule.order import Schedule
from moehunt.harness.hunt.schedule.shards import WHOLE, sharded
from moehunt.harness.hunt.tasks import Task
from moehunt.harness.jobs import CheckJob
from moehunt.harness.workers.pool import Result
from moehunt.reports.records.findings import CaseFile

SAVED_CASES = Path(cases.__file__).parent / "saved"
DEFAULT_LIMITS = Limits(seconds=55)  # with the start and the report, a minute


def search(
    engine: Engine,
    spaces: Sequence[Space | None],
    limits: Limits,
    seed: int,
    saved: Sequence[CaseFile],
    on_progress: Callable[[], object],
) -> None:
    shard, interpreted = engine.run.shard or WHOLE, engine.pool.info.interpreted
    schedule = Schedule(spaces, seed, gpu=engine.pool.on_gpu, interpreted=interpreted, shard=shard)
    engine.explore(spaces)

    def on_result(task: Task, result: Result[CheckJob]) -> None:
        if result.verdict.is_judged:
            schedule.judged(task)
        engine.run.sweep_finished = schedule.sweep_finished
        on_progress()

    probes: Iterable[Task] = sharded(shard, engine.probes(spaces, every_path=False))
    tasks = schedule.tasks(saved)
    if limits is DEFAULT_LIMITS and interpreted:
        probes, tasks = quick.sampled(probes, seed), quick.without_slow(tasks)
        engine.run.notes.append(quick.NOTE)
    engine.work(chain(engine.known_tasks(), probes, tasks), limits, on_result)


def large_tasks(engine: Engine, spaces: Sequence[Space | None], seed: int) -> Iterator[Task]:
    memory = engine.pool.info.memory
    for name, wish in LARGE_SIZES.items():
        settled = [
            (entry, space and space.nearest_valid(wish | {"seed": seed}))
            for entry, space in enumerate(spaces)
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
