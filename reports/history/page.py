"""The nightly page, and its verdict as plain text and as Markdown."""

import base64
import gzip
import re
from collections import Counter
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path

from plotly.offline import get_plotlyjs

from moehunt.reports.history import charts
from moehunt.reports.history.alerts import Alert, Severity
from moehunt.reports.history.nights import History, Night
from moehunt.reports.history.series import Series
from moehunt.reports.history.trends import lasting_slowdowns
from moehunt.reports.history.verdict import tonights_alerts
from moehunt.reports.render.html import render
from moehunt.reports.render.text import counted, faults_caught

_CURRENT = timedelta(hours=36)  # a history that ends this long before the newest one is shown as past


class Section:
    """One tab of the page: a history, and the verdict on its last night."""

    def __init__(self, history: History, *, current: bool = True) -> None:
        self.history, self.current, self.series = history, current, Series(history)
        self.alerts = tonights_alerts(self.series)
        self.red = self.severity == "bad"

    @property
    def severity(self) -> Severity:
        return self.alerts[0].severity if self.alerts else "good"

    @property
    def headline(self) -> str:
        if self.severity == "good":
            return "Green: nothing new is wrong"
        labels = Counter(each.label for each in self.alerts if each.severity == self.severity)
        if self.severity == "watch":
            return f"Green, with {labels.total()} to watch"
        return "Red: " + ", ".join(_headline_part(label, count) for label, count in labels.items())

    @property
    def totals(self) -> str:
        """How much was checked tonight."""
        night, target = self.history.tonight, self.history.target
        timed = {each.cell for each in night.timings if each.target == target and each.outcome == "timed"}
        planted = [each for run in night.runs for each in run.faults if each.planted]
        caught = f", {faults_caught(planted)}" if planted else ""
        judged = counted(sum(run.counts.judged for run in night.runs_of("hunt")), "case")
        return f"{judged} judged, {counted(len(timed), 'config')} timed{caught}"

    def last_night_with(self, field: str) -> Night | None:
        """The latest night on which a run filled this field of `Run`. A night may leave a part out."""
        nights = reversed(self.history.nights)
        return next((night for night in nights if any(getattr(run, field) for run in night.runs)), None)

    @property
    def night_statuses(self) -> list[str]:
        """For each night: "broken", "findings", "slower", or an empty string if nothing was wrong."""
        rows = range(len(self.series.configs))
        slower = {step.night for row in rows for step in self.series.times.steps(row) if step.ratio > 1}
        return [self._status(night, index in slower) for index, night in enumerate(self.history.nights)]

    def _status(self, night: Night, slower: bool) -> str:
        if any(run.stopped_by == "error" for run in night.runs):
            return "broken"
        failed = any(
            each.outcome == "failed" and each.target == self.history.target for each in night.timings
        )
        if failed or any(each.finding.known is None for each in night.findings):
            return "findings"
        return "slower" if slower else ""


def _headline_part(label: str, count: int) -> str:
    return {
        "new": counted(count, "new finding"),
        "still failing": counted(count, "earlier finding"),
        "wrong": "a failure in the benchmark",
        "slower": "a confirmed slowdown",
        "broken": counted(count, "broken run"),
    }[label]


def sections_of(histories: Sequence[History]) -> list[Section]:
    """A section for each of `histories`: the current ones first, and of those the red ones."""
    newest = max(history.tonight.started for history in histories)
    sections = [Section(each, current=newest - each.tonight.started < _CURRENT) for each in histories]
    return sorted(sections, key=lambda each: (not each.current, not each.red))


def page_html(sections: Sequence[Section], warnings: Sequence[str] = ()) -> str:
    """One file that loads nothing else.

    Args:
        sections: The page opens on the first.
        warnings: The files that `read_history` skipped.
    """
    return render(
        "nightly.html.jinja",
        sections=sections,
        warnings=warnings,
        charts=charts,
        lasting_slowdowns=lasting_slowdowns,
        case_url=_case_url,
        compressed=_compressed,
        plotly_js=get_plotlyjs,
    )


def _compressed(content: str) -> str:
    """gzip in base64, which the page's script unpacks. plotly.js is 4.7 MB as it comes, and 1.9 MB so."""
    return base64.b64encode(gzip.compress(content.encode(errors="replace"), 6, mtime=0)).decode()


def _case_url(file: Path) -> str | None:
    """The case file as a data URL, since the reader of a published page may not have the run's folder."""
    if not file.is_file():
        return None
    return f"data:application/json;base64,{base64.b64encode(file.read_bytes()).decode()}"


def verdict_text(section: Section) -> str:
    """For the terminal."""
    lines = [f"{section.headline} ({_subject(section.history)})"]
    for each in section.alerts:
        lines += [f"  {each.label}: {each.title}", *(f"    {line}" for line in (*each.lines, *each.commands))]
    return "\n".join(lines)


def verdict_markdown(section: Section) -> str:
    """For a CI job's summary. Users' text goes into code, where links, mentions and HTML have no effect."""
    parts = [
        f"## {section.headline}",
        _inline_code(_subject(section.history)),
        _inline_code(section.history.tonight.commit_line),
        section.totals,
    ]
    return "\n\n".join(filter(None, [*parts, *map(_alert_markdown, section.alerts)])) + "\n"


def _subject(history: History) -> str:
    return f"{history.target} on {history.device}, {history.tonight.started:%Y-%m-%d %H:%M} UTC"


def _alert_markdown(alert: Alert) -> str:
    block = "\n".join(f"    {part}" for line in (*alert.lines, *alert.commands) for part in line.splitlines())
    return f"**{alert.label}** {_inline_code(alert.title)}\n\n{block}".rstrip()


def _inline_code(words: str) -> str:
    fence = "`" * (1 + max(map(len, re.findall("`+", words)), default=0))
    return f"{fence} {' '.join(words.split())} {fence}" if words else ""
