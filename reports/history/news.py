"""One item of a night's verdict, and the bisections that could find its cause."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from moehunt.reports.history.charts import Chart
from moehunt.reports.history.nights import Night, Seen, Track

Tone = Literal["bad", "watch", "good"]  # only the first makes a night red
_PACKAGES = ("torch", "triton", "transformers", "vllm", "sglang", "liger_kernel")
_SOFTWARE = (*_PACKAGES, "cuda", "driver", "python", "moehunt")
_LISTED = 5


@dataclass(frozen=True)
class News:
    tone: Tone
    label: str
    title: str
    lines: Sequence[str] = ()
    commands: Sequence[str] = ()
    seen: Seen | None = None
    chart: Chart | None = None


def leads(track: Track, good: Night | None, bad: Night, *followed: str) -> tuple[list[str], list[str]]:
    """What else changed between two nights, and a bisection for the commits and for each package."""
    lines: list[str] = []
    commands: list[str] = []
    if good is None:
        return lines, commands

    def bisect(first: str, last: str, *package: str) -> str:
        span = ["--good", first, "--bad", last]
        return shlex.join(["moehunt", "bisect", track.target, *package, *span, *followed])

    if good.commit and bad.commit and good.commit != bad.commit:
        commands.append(bisect(good.commit[:12], bad.commit[:12]))
    elif good.commit and bad.commit:
        lines.append(f"The commit was the same on {good.started:%Y-%m-%d}, before it showed.")
    if "yes" in (good.environment.get("dirty"), bad.environment.get("dirty")):
        lines.append("There were uncommitted changes, which no bisection sees.")
    for name in _SOFTWARE:
        old, new = good.environment.get(name), bad.environment.get(name)
        if old and new and old != new:
            lines.append(f"{name} went from {old} to {new}.")
            releases = old.partition("+")[0], new.partition("+")[0]
            if name in _PACKAGES and releases[0] != releases[1]:
                commands.append(bisect(*releases, "--package", name))
    return lines, commands


def since(track: Track, first: Night) -> list[str]:
    return [] if first is track.tonight else [f"It first showed on {first.started:%Y-%m-%d}."]


def some(lines: list[str]) -> list[str]:
    return lines if len(lines) <= _LISTED + 1 else [*lines[:_LISTED], f"and {len(lines) - _LISTED} more"]
