"""An alert is one item of a night's verdict. It comes with the commands that look for its cause."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from moehunt.reports.history.charts import Chart
from moehunt.reports.history.nights import History, Night, StoredFinding

Severity = Literal["bad", "watch", "good"]  # only "bad" makes a night red
_PACKAGES = ("torch", "triton", "transformers", "vllm", "sglang", "liger_kernel")
_SOFTWARE = (*_PACKAGES, "cuda", "driver", "python", "moehunt")
_MAX_LISTED = 5


@dataclass(frozen=True)
class Alert:
    severity: Severity
    label: str  # its kind, such as "new" or "slower"
    title: str
    lines: Sequence[str] = ()
    commands: Sequence[str] = ()
    finding: StoredFinding | None = None
    chart: Chart | None = None


def possible_causes(
    history: History, good: Night | None, bad: Night, *criterion: str, commits: bool = True
) -> tuple[list[str], list[str]]:
    """Returns lines on what changed between two nights, and a bisect command for each such change.

    Args:
        history: The one that both nights are from.
        good: A night without the problem. With None, both lists are empty.
        bad: A later night with it.
        criterion: The options that tell `moehunt bisect` what to look for, such as `--bench CONFIG`.
        commits: False leaves the commits out, where they are known not to be the cause.
    """
    lines: list[str] = []
    commands: list[str] = []
    if good is None:
        return lines, commands

    def bisect(first: str, last: str, *package: str) -> str:
        ends = ["--good", first, "--bad", last]
        return shlex.join(["moehunt", "bisect", history.target, *package, *ends, *criterion])

    if commits and good.commit and bad.commit and good.commit != bad.commit:
        commands.append(bisect(good.commit[:12], bad.commit[:12]))
    elif good.commit and good.commit == bad.commit:
        lines.append(f"The commit was the same on {good.started:%Y-%m-%d}, before this appeared.")
    if commits and "yes" in (good.environment.get("dirty"), bad.environment.get("dirty")):
        lines.append("There were uncommitted changes, which bisect cannot test.")
    for name in _SOFTWARE:
        old, new = good.environment.get(name), bad.environment.get(name)
        if old and new and old != new:
            lines.append(f"{name} went from {old} to {new}.")
            releases = old.partition("+")[0], new.partition("+")[0]
            if name in _PACKAGES and releases[0] != releases[1]:
                commands.append(bisect(*releases, "--package", name))
    return lines, commands


def first_seen(history: History, first: Night) -> list[str]:
    """A line with the date and commit of `first`, or none if that is tonight."""
    if first is history.tonight:
        return []
    commit = f", at {first.commit_line}" if first.commit else "."
    return [f"First seen on {first.started:%Y-%m-%d}{commit}"]


def truncated(lines: list[str]) -> list[str]:
    """The first few of `lines`, and a count of the rest."""
    if len(lines) <= _MAX_LISTED + 1:
        return lines
    return [*lines[:_MAX_LISTED], f"and {len(lines) - _MAX_LISTED} more"]
