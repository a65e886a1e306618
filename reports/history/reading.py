"""Reads run folders, from any machines and in any order, and groups them into histories."""

import gc
from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import UTC, timedelta
from pathlib import Path

from moehunt.cases.errors import InvalidInput
from moehunt.reports.history.nights import History, Night, StoredRun, shard_group
from moehunt.reports.records.run import Run, load_run

_COMMANDS = ("hunt", "faults", "bench")  # other commands count only as a part of a nightly
_REPORT_SUFFIXES = (".html", ".md")  # what `moehunt report` may have written among the runs
_LONGEST_NIGHT = timedelta(hours=18)
_SEARCHED_NIGHTS = 8  # named nights may overlap, so a run need not belong to the latest


def read_history(folders: Sequence[Path]) -> tuple[list[History], list[str]]:
    """Returns a history for each target and device, the latest first, and a warning for each skipped file.

    Args:
        folders: These are searched for runs, at any depth.
    """
    gc.disable()  # a year is millions of objects without a cycle, which it would scan again and again
    try:
        runs, warnings = _read_runs(folders)
    finally:
        gc.enable()
    return _group(sorted(runs, key=lambda each: each.run.started)), warnings


def _read_runs(folders: Sequence[Path]) -> tuple[list[StoredRun], list[str]]:
    warnings, runs = [], {}
    visited: set[Path] = set()
    for folder in folders:
        if not folder.exists():
            raise InvalidInput(f"{folder}: no such folder of runs; name one, or run `moehunt nightly` first")
        for file in _files(folder, visited):
            try:
                if file.name != "run.json":
                    raise InvalidInput(f"{file} is not a run folder")
                run = load_run(file.parent)
            except InvalidInput as error:
                warnings.append(f"skipped: {error}")
                continue
            run.started = run.started.replace(tzinfo=run.started.tzinfo or UTC).astimezone(UTC)
            if run.command in _COMMANDS or "night" in run.environment:
                # Two copies of a folder are one run.
                key = run.started, run.command, run.target, run.seed, run.shard, _device(run)
                runs[key] = StoredRun(file.parent, run)
    return list(runs.values()), warnings


def _files(path: Path, visited: set[Path]) -> Iterator[Path]:
    """The run.json of each run folder, and each file outside the run folders."""
    if path.resolve() in visited:
        return
    visited.add(path.resolve())
    if not path.is_dir():
        yield path
    elif (path / "run.json").exists() or (path / "findings").is_dir():
        yield path / "run.json"
    else:
        for each in sorted(path.iterdir()):
            if not each.name.startswith(".") and each.suffix not in _REPORT_SUFFIXES:
                yield from _files(each, visited)


def _group(runs: Sequence[StoredRun]) -> list[History]:
    """`runs` is in the order in which they started."""
    nights: dict[tuple[str, str], list[Night]] = defaultdict(list)
    last_device: dict[str, str] = {}
    night_target: dict[str | None, str] = {}
    first_shards: dict[object, Run] = {}
    for each in runs:
        run, name = each.run, each.run.environment.get("night")
        target = _target(run)
        if name and run.command == "faults":  # it always runs on `triton`, but belongs to the night's target
            target = night_target.get(name, target)
        night_target[name] = target
        # The runners of one CI matrix may differ in their CPU, so all shards take the first one's.
        matrix = (shard_group(run), name, run.environment.get("commit"), run.environment.get("gpu"))
        first = first_shards.setdefault(matrix, run) if run.shard else run
        # A run that could not start has recorded no device.
        device = last_device[target] = _device(first) or last_device.get(target, "an unknown device")
        earlier = nights[target, device]
        candidates = reversed(earlier[-_SEARCHED_NIGHTS:])
        if night := next((night for night in candidates if _belongs(run, night, earlier[-1])), None):
            night.stored.append(each)
        else:
            earlier.append(Night([each]))
    histories = [History(target, device, each) for (target, device), each in nights.items()]
    return sorted(histories, key=lambda history: history.tonight.started, reverse=True)


def _target(run: Run) -> str:
    """A benchmark's `target` lists all of its targets. The first is under test, and the others are peers."""
    timed = {each.target for each in run.timings}
    return next((each for each in timed if f"{run.target} ".startswith(f"{each} ")), run.target)


def _device(run: Run) -> str | None:
    facts = run.environment
    return facts.get("gpu") or (facts.get("processor", "CPU") if "device" in facts else None)


def _belongs(run: Run, night: Night, latest: Night) -> bool:
    """Runs with the same name are one night. Without a name, a new commit or a repeat starts the next."""
    first, name = night.runs[0].environment, run.environment.get("night")
    if name != first.get("night") or run.started - night.started > _LONGEST_NIGHT:
        return False
    return bool(name) or (
        night is latest
        and run.environment.get("commit") == first.get("commit")
        and not any(_repeats(run, each) for each in night.runs_of(run.command))
    )


def _repeats(run: Run, earlier: Run) -> bool:
    """Another shard of the same command is not a repeat, and neither is a run that overlaps in time."""
    is_other_shard = shard_group(run) == shard_group(earlier) and run.shard != earlier.shard
    return not is_other_shard and run.started >= earlier.started + timedelta(seconds=earlier.seconds)
