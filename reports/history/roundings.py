"""How a target's rounding contract changed over its nights."""

from collections import defaultdict
from typing import NamedTuple

from moehunt.reports.history.nights import Night, Track
from moehunt.reports.records.contracts import Rounding


class Change(NamedTuple):
    before: Night
    night: Night
    what: str
    paths: list[str]


def rounding_changes(track: Track) -> list[Change]:
    """The latest first. A path that was not read on some night keeps its last reading."""
    last: dict[str, tuple[int, Rounding]] = {}
    changes = []
    for index, night in enumerate(track.nights):
        changed: dict[str, dict[str, int]] = defaultdict(dict)
        for path, rounds in night.roundings.items():
            if rounds is not None:
                read, old = last.get(path, (index, rounds))
                if old != rounds:
                    changed[_difference(old, rounds)][path] = read
                last[path] = index, rounds
        changes += [
            Change(track.nights[max(paths.values())], night, what, list(paths))
            for what, paths in changed.items()
        ]
    return changes[::-1]


def _difference(old: Rounding, new: Rounding) -> str:
    return "; ".join(
        f"{step} from {old.get(step, 'unrounded')} to {new.get(step, 'unrounded')}"
        for step in old | new
        if old.get(step) != new.get(step)
    )
