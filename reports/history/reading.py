"""From run folders, of any machines and in any order, to each target's nights on each card."""

import gc
from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import UTC, timedelta
from pathlib import Path

from moehunt.cases.errors import InvalidInput
from moehunt.reports.history.nights import Night, Recorded, Track
from moehunt.reports.history.shards import are_siblings, whole_of
from moehunt.reports.records.run import Run, load_run

_COMMANDS = ("hunt", "faults", "bench")
_PAGES = (".html", ".md")  # what `moehunt report` may have left among the runs
_LONGEST_NIGHT = timedelta(hours=18)


def read_history(places: Sequence[Path]) -> tuple[list[Track], list[str]]:
    """The tracks, the latest first, and a warning for each file that was skipped."""
    gc.disable()  # a year is millions of objects without a cycle, which it would search again and again
    try:
        runs, warnings = _read(places)
    finally:
        gc.enable()
    return _tracks(sorted(runs, key=lambda each: each.run.started)), warnings


def _read(places: Sequence[Path]) -> tuple[list[Recorded], list[str]]:
    warnings, runs = [], {}
    visited: set[Path] = set()
    for place in places:
        if not place.exists():
            raise InvalidInput(f"{place}: no such folder of runs; name one, or run `moehunt nightly` first")
        for file in _files(place, visited):
            try:
                if file.name != "run.json":
                    raise InvalidInput(f"{file} is no run folder")
                run = load_run(file.parent)
            except InvalidInput as error:
                warnings.append(f"skipped: {error}")
                continue
            run.started = run.started.replace(tzinfo=run.started.tzinfo or UTC).astimezone(UTC)
            if run.command in _COMMANDS or "night" in run.environment:
                # A folder that was copied twice is one run.
                key = run.started, run.command, run.target, run.seed, run.shard, _card(run)
                runs[key] = Recorded(file.parent, run)
    return list(runs.values()), warnings


def _files(place: Path, visited: set[Path]) -> Iterator[Path]:
    if place.resolve() in visited:
        return
    visited.add(place.resolve())
    if not place.is_dir():
        yield place
    elif (place / "run.json").exists() or (place / "findings").is_dir():
        yield place / "run.json"
    else:
        for each in sorted(place.iterdir()):
            if not each.name.startswith(".") and each.suffix not in _PAGES:
                yield from _files(each, visited)


def _tracks(runs: Sequence[Recorded]) -> list[Track]:
    """`runs` is in the order in which they began."""
    nights: dict[tuple[str, str], list[Night]] = defaultdict(list)
    last_card: dict[str, str] = {}
    night_target: dict[str | None, str] = {}
    first_shards: dict[object, Run] = {}
    for each in runs:
        run, name = each.run, each.run.environment.get("night")
        target = _target(run)
        if name and run.command == "faults":  # it tests the hunt, whatever that night hunted
            target = night_target.get(name, target)
        night_target[name] = target
        # The runners of one CI matrix do not all have the same processor.
        matrix = (whole_of(run), name, run.environment.get("commit"), run.environment.get("gpu"))
        first = first_shards.setdefault(matrix, run) if run.shard else run
        # A run that could not start never saw its device.
        card = last_card[target] = _card(first) or last_card.get(target, "an unknown device")
        earlier = nights[target, card]
        if night := next((night for night in earlier[:-9:-1] if _belongs(run, night, earlier[-1])), None):
            night.recorded.append(each)
        else:
            earlier.append(Night([each]))
    found = [Track(target, card, each) for (target, card), each in nights.items()]
    return sorted(found, key=lambda track: track.tonight.started, reverse=True)


def _target(run: Run) -> str:
    """A benchmark names its targets in a row, and all but the first are peers."""
    timed = {each.target for each in run.timings}
    return next((each for each in timed if f"{run.target} ".startswith(f"{each} ")), run.target)


def _card(run: Run) -> str | None:
    facts = run.environment
    return facts.get("gpu") or (facts.get("processor", "CPU") if "device" in facts else None)


def _belongs(run: Run, night: Night, latest: Night) -> bool:
    """Runs without a night's name are one night until the commit changes or a command is repeated.

    A run beside another is no repeat, and neither is another shard.
    """
    first, name = night.runs[0].environment, run.environment.get("night")
    if name != first.get("night") or run.started - night.started > _LONGEST_NIGHT:
        return False
    return bool(name) or (
        night is latest
        and run.environment.get("commit") == first.get("commit")
        and all(
            are_siblings(run, each) or run.started < each.started + timedelta(seconds=each.seconds)
            for each in night.runs
            if each.command == run.command
        )
    )
