"""Reads run folders, from any machines and in any order, and groups them into histories."""

import gc
import re
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, timedelta
from pathlib import Path

from moehunt.cases.errors import InvalidInput
from moehunt.reports.history.nights import History, Night, StoredRun, is_unfinished, shard_group
from moehunt.reports.records.run import Run, load_run

_COMMANDS = ("hunt", "faults", "bench", "replay")  # other commands count only in a named night
_NIGHTLY_FOLDER = re.compile(r"\d{8}-\d{6}-[0-9a-f]{4}")  # as `run_folder` names it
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


def read_night(runs: Path, folder: Path) -> tuple[list[History], list[str]]:
    """As `read_history`, but the first history is that of one nightly, and ends with its night.

    Args:
        runs: The folder of all runs.
        folder: The nightly's own, which is in `runs` and holds at least one run.
    """
    histories, warnings = read_history([runs])
    ours, index = next(
        (history, index)
        for history in histories
        for index, night in enumerate(history.nights)
        if any(each.folder.parent == folder for each in night.stored)
    )
    del ours.nights[index + 1 :]
    ours.replays = [each for each in ours.replays if each.run.started < ours.tonight.started]
    return sorted(histories, key=lambda history: history is not ours), warnings


def _read_runs(folders: Sequence[Path]) -> tuple[list[StoredRun], list[str]]:
    warnings = []
    runs: dict[object, StoredRun] = {}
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
                # Two copies of a folder are one run, and one of them may be from before its end.
                key = run.started, run.command, run.target, run.seed, run.shard, _device(run)
                if key not in runs or run.stopped_by != "running":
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
    histories: dict[tuple[str, str], History] = {}
    night_target: dict[object, str] = {}
    first_shards: dict[object, Run] = {}
    # A run that could not start has recorded no device. It takes that of its nightly, or of the run before.
    with_device = [(each, device) for each in reversed(runs) if (device := _device(each.run))]
    nightly_device = {_nightly_folder(each): device for each, device in with_device if _nightly_folder(each)}
    targets = {each.run.target for each in runs if each.run.command != "bench"}
    last_device = {_target(each.run, targets): device for each, device in with_device}
    for each in runs:
        run, name = each.run, each.run.environment.get("night")
        target, nightly = _target(run, targets), _nightly_folder(each)
        if name and run.command == "faults":  # it always runs on `triton`, but belongs to the night's target
            target = night_target.get(nightly) or night_target.get(name, target)
        night_target[name] = night_target[nightly or name] = target
        # The runners of one CI matrix may differ in their CPU, so all shards take the first one's.
        matrix = (shard_group(run), name, run.environment.get("commit"), run.environment.get("gpu"))
        first = first_shards.setdefault(matrix, run) if run.shard and _device(run) else run
        device = nightly_device.get(nightly) or _device(first) or last_device.get(target, "an unknown device")
        last_device[target] = device
        history = histories.setdefault((target, device), History(target, device, []))
        if run.command == "replay" and not name:
            history.replays.append(each)
        elif night := _night_of(each, history.nights[-_SEARCHED_NIGHTS:]):
            night.stored.append(each)
        else:
            history.nights.append(Night([each]))
    for history in histories.values():  # nights may overlap, and the one with the last run is the latest
        history.nights.sort(key=lambda night: night.runs[-1].started)
    with_nights = [history for history in histories.values() if history.nights]
    return sorted(with_nights, key=lambda history: history.tonight.started, reverse=True)


def _nightly_folder(stored: StoredRun) -> Path | None:
    """The folder of the `moehunt nightly` that this run is a part of."""
    parent = stored.folder.parent
    return parent if "night" in stored.run.environment and _NIGHTLY_FOLDER.fullmatch(parent.name) else None


def _target(run: Run, others: Iterable[str]) -> str:
    """A benchmark's `target` lists the one under test and then its peers, and a name may hold a space.

    If it has no timings, as when it was killed, the targets of the `others` runs tell where the first ends.
    """
    if run.command != "bench":
        return run.target
    names = {each.target for each in run.timings} or others
    return next((each for each in names if f"{run.target} ".startswith(f"{each} ")), run.target)


def _device(run: Run) -> str | None:
    facts = run.environment
    return facts.get("gpu") or (facts.get("processor", "CPU") if "device" in facts else None)


def _night_of(stored: StoredRun, nights: Sequence[Night]) -> Night | None:
    """The one of `nights` that the run belongs to, if any.

    The parts of a nightly stay together. Otherwise a new commit starts a new night, and so does a new name,
    or among runs without a name a repeated command.
    """
    run, name = stored.run, stored.run.environment.get("night")
    if folder := _nightly_folder(stored):
        for night in nights:
            if any(each.folder.parent == folder for each in night.stored):
                return night
    candidates = reversed(nights) if name else nights[-1:]
    last = next((each for each in candidates if each.runs[0].environment.get("night") == name), None)
    if last is None or run.started - last.started > _LONGEST_NIGHT:
        return None
    tested = [
        each for each in (*last.runs, run) if not (name and each.command == "faults")
    ]  # it tests moehunt
    commits = {each.environment.get("commit") for each in tested}
    if name:
        return last if len(commits - {None}) <= 1 else None
    is_repeat = any(_repeats(run, each) for each in last.runs_of(run.command))
    return last if len(commits) == 1 and not is_repeat else None


def _repeats(run: Run, earlier: Run) -> bool:
    """Not a repeat: another shard of one command, a retry of an unfinished shard, a run at the same time."""
    is_same_command = bool(run.shard) and shard_group(run) == shard_group(earlier)
    if is_same_command and (run.shard != earlier.shard or is_unfinished(earlier)):
        return False
    return run.started >= earlier.started + timedelta(seconds=earlier.seconds)
