"""The library's entry points: open an engine for a target, then hunt or fingerprint with it."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from pathlib import Path
from time import monotonic

from moehunt import cases
from moehunt.cases.errors import InvalidInput
from moehunt.cases.models.find import Model
from moehunt.cases.models.fit import Machine, fitted_layers
from moehunt.cases.search.production import Device, describe_left_out, is_affordable, production_sizes
from moehunt.cases.search.space import Space
from moehunt.cases.shapes import LARGE_SIZES, peak_bytes
from moehunt.harness.config.options import RunOptions, parse_only
from moehunt.harness.hunt.baseline import Baseline
from moehunt.harness.hunt.engine import Engine, Events, Limits
from moehunt.harness.hunt.events import ProbeFinished, TaskFinished
from moehunt.harness.hunt.replay import lack_of_memory, tries
from moehunt.harness.hunt.schedule import quick
from moehunt.harness.hunt.schedule.order import Schedule, among
from moehunt.harness.hunt.schedule.shards import WHOLE, shard_of, sharded
from moehunt.harness.hunt.tasks import Task, adapted, narrowed, require_layer, supporting_functions
from moehunt.harness.provenance import machine, provenance
from moehunt.harness.targets import registry
from moehunt.harness.workers.pool import Pool
from moehunt.reports.folder import claim_folder, write_unfinished
from moehunt.reports.records.findings import CaseFile, case_files, load_case
from moehunt.reports.records.run import Shard

SAVED_CASES = Path(cases.__file__).parent / "saved"  # the shipped cases: one for each planted fault
LOADER_NOTE = "a loader keeps its weights to itself, so only the gradients of its inputs are judged"
DEFAULT_LIMITS = Limits(seconds=55, quick=True)  # a minute, with start-up and the report


@contextmanager
def open_engine(
    command: str, options: RunOptions, baseline: Baseline, seed: int | None, limits: Limits | None = None
) -> Iterator[Engine]:
    """Start workers for `options.target`, and stop them on exit. The record gets `command` and `seed`.

    A time limit in `limits` also holds for importing the target.
    """
    run, started = options.new_run(command, seed), monotonic()
    run.environment = provenance(options.target, on_gpu=False)
    with (
        claim_folder(run, options.out) as folder,
        Pool(
            options.target,
            device=options.device,
            workers=options.workers,
            timeout=options.timeout,
            python=options.python,
            ray=options.ray,
            start_within=limits.seconds_to_start if limits else None,
        ) as pool,
    ):
        run.environment, run.seconds = run.environment | machine(on_gpu=pool.on_gpu), monotonic() - started
        engine = Engine(pool, run, folder, baseline, run.flags)
        note_unchecked_code(engine)
        engine.on_save = partial(write_unfinished, run, folder)
        write_unfinished(run, folder)  # now with the device
        yield engine


def note_unchecked_code(engine: Engine) -> None:
    adapter = None if engine.pool.on_gpu else registry.find(engine.run.target)
    if adapter and adapter.unchecked_on_cpu:
        engine.note(f"not checked without a GPU: {adapter.unchecked_on_cpu}")


def hunt_limits(asked: Limits, shard: Shard | None, *, large: bool) -> Limits:
    """The default where none was `asked` for, and only this shard's part of the examples."""
    if not large and asked == Limits():
        return DEFAULT_LIMITS
    if asked.examples and shard:
        return replace(asked, examples=len(shard_of(shard, range(asked.examples), "--examples")))
    return asked


def hunt(
    engine: Engine, limits: Limits, seed: int, only: Sequence[str], saved: dict[Path, CaseFile], large: bool
) -> Events:
    """A whole hunt, as `moehunt hunt` runs it.

    `only` has KEY=VALUE filters. `saved` has the user's cases by file; they run before the shipped ones.
    With `large`, a few cases of over 2^31 elements run in place of all others.
    """
    spaces = narrowed(engine.spaces, parse_only(only, engine.spaces))
    runnable = {
        path: file
        for path, file in saved.items()
        if supporting_functions(spaces, file.case) and not (file.source or lack_of_memory(file, engine.info))
    }
    if skipped := [path for path in saved if path not in runnable]:
        engine.note(f"{len(skipped)} of --cases not run, {skipped[0]} first: `moehunt replay` says why")
    if large:
        tasks = shard_of(engine.run.shard or WHOLE, list(large_tasks(engine, spaces, seed)), "large cases")
        return engine.execute(chain(engine.known_tasks(), tasks), limits)
    shipped = (adapted(spaces, file) for file in shipped_cases(spaces))
    return explore(
        engine,
        spaces,
        limits,
        seed,
        list(shipped),
        first=[each for each in runnable.values() for _ in range(tries(each))],
    )


def hunt_model(engine: Engine, limits: Limits, seed: int, only: Sequence[str], model: Model) -> Events:
    """A hunt of one model's layer. The functions take turns, since a worker keeps only one layer."""
    spaces = narrowed(engine.spaces, parse_only(only, engine.spaces))
    names = [each.name for each in engine.info.signatures]
    machine = Machine(device_of(engine), engine.info.memory // engine.pool.size)
    layers, notes = fitted_layers(model, spaces, names, machine)
    for note in notes:
        engine.note(note)
    for index in layers:
        engine.run.functions[index].must_pass = True
    started, shard = monotonic(), engine.run.shard or WHOLE
    for done, (index, layer) in enumerate(layers.items()):
        tasks = iter(sharded(shard, (Task(index, case) for case in layer.cases(seed))))
        if limits.quick:  # no limit was asked for, so wait for each function's first verdicts
            yield from engine.execute(islice(tasks, engine.pool.size), Limits())
        examples = limits.examples and -(-limits.examples * (done + 1) // len(layers))
        seconds = limits.seconds and (limits.seconds - (monotonic() - started)) / (len(layers) - done)
        yield from engine.execute(tasks, Limits(examples, seconds))


def shipped_cases(spaces: Sequence[Space | None]) -> list[CaseFile]:
    """Those of the pass that `spaces` draw: a hunt of the forward pass asks for no gradients."""
    passes, files = {space.training for space in spaces if space}, map(load_case, case_files(SAVED_CASES))
    return [file for file in files if not file.source and file.case.backward in passes]


def explore(
    engine: Engine,
    spaces: Sequence[Space | None],
    limits: Limits,
    seed: int,
    saved: Sequence[CaseFile] = (),
    first: Sequence[CaseFile] = (),
) -> Events:
    """Run the known findings and the cases in `first`, then cases drawn from `spaces` with `seed`.

    The rounding probes and the `saved` cases run between the first drawn cases.
    """
    shard, device = engine.run.shard or WHOLE, device_of(engine)
    is_quick = limits.quick and device == "interpreter"
    schedule = Schedule(spaces, seed, device, shard, quick=is_quick)
    engine.search_within(spaces)
    pairs = zip(spaces, engine.info.signatures, strict=True)
    if any(space and space.training and each.is_loader for space, each in pairs):
        engine.note(LOADER_NOTE)
    probes = list(sharded(shard, _probes(engine, spaces, every_path=False)))
    if is_quick:
        probes = quick.sampled(probes, seed)
        engine.note(quick.NOTE)
    drawn = among([*probes, *schedule.replays(saved)], schedule.tasks(), limits.examples)
    with closing(
        engine.execute(chain(engine.known_tasks(), schedule.replays(first), drawn), limits)
    ) as events:
        for event in events:
            if isinstance(event, TaskFinished):
                if event.verdict.is_judged:
                    schedule.judged(event.task)
                engine.run.sweep_finished = schedule.sweep_finished
            yield event
    if schedule.left_out:
        engine.note(describe_left_out(schedule.left_out, device))


def device_of(engine: Engine) -> Device:
    return "interpreter" if engine.info.interpreted else "gpu" if engine.pool.on_gpu else "cpu"


def _probes(engine: Engine, spaces: Sequence[Space | None], *, every_path: bool) -> Iterator[Task]:
    """The engine's probes, without the long batches that are not pinned and too slow for the device."""
    forward = [None if space and not space.allows("backward", False) else space for space in spaces]
    for task in engine.probes(forward, every_path=every_path):
        if (
            task.pinned
            or "tokens" not in production_sizes(task.case)
            or is_affordable(task.case, device_of(engine))
        ):
            yield task
        else:
            engine.note(f"the rounding at {task.case.tokens:,} tokens was not read: too slow on this device")


def fingerprint(engine: Engine, only: Sequence[str]) -> Events:
    """Probe the rounding of every code path that the KEY=VALUE filters in `only` allow."""
    spaces = narrowed(engine.spaces, parse_only(only, engine.spaces))
    tasks = chain(engine.known_tasks(), _probes(engine, spaces, every_path=True))
    for event in engine.execute(tasks, Limits()):
        if isinstance(event, ProbeFinished) and event.task.path is not None:
            engine.count(event.task.case, event.verdict)  # this run has no other cases
        yield event


def large_tasks(engine: Engine, spaces: Sequence[Space | None], seed: int) -> Iterator[Task]:
    """Cases in `spaces` whose tensors overflow a 32-bit offset. Raises if the target or device takes none."""
    require_layer(spaces, "--large")
    memory = engine.info.memory
    for name, sizes in LARGE_SIZES.items():
        nearest = [space and space.nearest_valid(sizes | {"seed": seed}) for space in spaces]
        tasks = [
            Task(index, case)
            for index, case in enumerate(nearest)
            if case and peak_bytes(case) >= peak_bytes(case.replace(**sizes)) // 2
        ]
        if not tasks:
            raise InvalidInput(f"--large: the target takes no case with over 2^31 elements in its {name}")
        if (needed := max(peak_bytes(task.case) for task in tasks)) > memory:
            raise InvalidInput(
                f"--large needs {needed / 2**30:.0f} GiB for the {name}, and the device has {memory // 2**30}"
            )
        yield from tasks
