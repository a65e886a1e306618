"""A comparison in plain words: what changed on which paths, and the change in time."""

from collections.abc import Iterator
from typing import NamedTuple

from moehunt.reports.records.comparison import ComparedPath, Comparison, Outcome, TimeChange
from moehunt.reports.speed import MIN_SLOWDOWN

LABELS: dict[Outcome, str] = {
    "new_wrong": "NEW is wrong",
    "newly_refused": "newly refused",
    "old_wrong": "OLD is wrong",
    "both_wrong": "both are wrong alike",
    "other_rounding": "other rounding",
    "other_bits": "other bits, within the budget",
    "atomics": "other bits, and OLD declares atomics",
    "same_bits": "same bits",
    "only_new": "only NEW takes it",
    "both_refuse": "both refuse",
}
_NO_DIFFERENCE = ("same_bits", "only_new", "both_refuse")
_SHOWN_PATHS = 12


class Group(NamedTuple):
    """The paths on which the same thing happened."""

    label: str
    detail: str
    paths: list[str]

    @property
    def shown_paths(self) -> list[str]:
        more = len(self.paths) - _SHOWN_PATHS
        return self.paths[:_SHOWN_PATHS] + [f"and {more} more, which run.json lists"] * (more > 0)


def groups(comparison: Comparison) -> list[Group]:
    """The most important first. A path has the same bits only if none of its cases differs."""
    found: dict[tuple[Outcome, str], list[str]] = {}
    for outcome in LABELS:
        for path in (each for each in comparison.paths if _shows(each, outcome)):
            count, total = path.cases[outcome], sum(path.cases.values())
            share = "" if total == 1 else f" ({total})" if count == total else f" ({count} of {total})"
            found.setdefault((outcome, path.details.get(outcome, "")), []).append(path.name + share)
    return [Group(LABELS[outcome], detail, paths) for (outcome, detail), paths in found.items()]


def _shows(path: ComparedPath, outcome: Outcome) -> bool:
    if outcome == "both_refuse":
        return path.cases.keys() == {outcome}
    return outcome in path.cases and (outcome != "same_bits" or path.cases.keys() <= set(_NO_DIFFERENCE))


def verdict(comparison: Comparison) -> str:
    """For a comparison that found no regression."""
    others = [
        label
        for outcome, label in LABELS.items()
        if outcome not in _NO_DIFFERENCE and comparison.count(outcome)
    ]
    return f"nothing new ({'; '.join(others)})" if others else "same bits"


def time_text(time: TimeChange) -> str:
    if time.reason:
        return f"not timed: {time.reason}"
    is_slower = time.low > 0 and time.change > MIN_SLOWDOWN
    is_faster = time.high < 0 and time.change < -MIN_SLOWDOWN
    word = "slower" if is_slower else "faster" if is_faster else "no clear change"
    interval = f"{time.low:+.1%} to {time.high:+.1%}, {time.pairs} pairs"
    return f"{word}, {time.old_us:,.1f} to {time.new_us:,.1f} us, {time.change:+.1%} ({interval})"


def lines(comparison: Comparison) -> Iterator[str]:
    yield f"OLD is {comparison.old}"
    yield f"NEW is {comparison.new}"
    for group in groups(comparison):
        yield f"{group.label}: {group.detail}" if group.detail else group.label
        yield from (f"    {path}" for path in group.shown_paths)
    yield from (f"{time.config}: {time_text(time)}" for time in comparison.times)
