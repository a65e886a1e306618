"""An alert is one item of a night's verdict."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from moehunt.reports.history.charts import Chart
from moehunt.reports.history.findings import FindingHistory
from moehunt.reports.history.nights import History, Night

Severity = Literal["bad", "watch", "good"]  # only "bad" makes a night red
_MAX_LISTED = 5


@dataclass(frozen=True)
class Alert:
    severity: Severity
    label: str  # its kind, such as "new" or "slower"
    title: str
    lines: Sequence[str] = ()
    commands: Sequence[str] = ()
    finding: FindingHistory | None = None
    chart: Chart | None = None


def first_seen(history: History, first: Night, opening: str = "First seen on") -> list[str]:
    """A line of `opening` and the date and commit of `first`, or none if that is tonight."""
    if first is history.tonight:
        return []
    commit = f", at {first.commit_line}" if first.commit else "."
    return [f"{opening} {first.started:%Y-%m-%d}{commit}"]


def truncated(lines: list[str]) -> list[str]:
    """The first few of `lines`, and a count of the rest."""
    if len(lines) <= _MAX_LISTED + 1:
        return lines
    return [*lines[:_MAX_LISTED], f"and {len(lines) - _MAX_LISTED} more"]
