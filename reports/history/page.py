"""The nightly page, and its verdict as plain text and as Markdown."""

import base64
import gzip
import sys
from collections import Counter
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace
from plotly.offline import get_plotlyjs

from moehunt.cases.files import write_atomically
from moehunt.reports.folder import RUNS
from moehunt.reports.history import charts
from moehunt.reports.history.alerts import Alert, Severity
from moehunt.reports.history.commands import replay_command
from moehunt.reports.history.findings import OUTCOME_TEXTS, FindingHistories, FindingHistory
from moehunt.reports.history.nights import History, Night, StoredFinding, commit_line
from moehunt.reports.history.series import Series
from moehunt.reports.history.trends import lasting_slowdowns
from moehunt.reports.history.verdict import INTERRUPTED, run_alerts, target_timings, tonights_alerts
from moehunt.reports.records.findings import Finding
from moehunt.reports.render.html import render
from moehunt.reports.render.markdown import inline_code
from moehunt.reports.render.text import counted, faults_caught

_CURRENT = timedelta(hours=36)  # a history that ends this long before the newest one is shown as past
_STRIP_NIGHTS = 60


class NightStatus(NamedTuple):
    """One square of the strip of nights."""

    night: Night
    severity: Severity | None  # None: nothing is known to be wrong, but no hunt ran
    text: str


class Section:
    """One tab of the page: a history, and the verdict on its last night."""

    def __init__(self, history: History, *, current: bool = True) -> None:
        self.history, self.current, self.series = history, current, Series(history)
        self.findings = FindingHistories(history)
        self.alerts = tonights_alerts(self.series, self.findings)
        self.red = self.severity == "bad"

    @property
    def is_only_interrupted(self) -> bool:
        return {each.label for each in self.alerts if each.severity == "bad"} == {INTERRUPTED}

    @property
    def severity(self) -> Severity:
        return self.alerts[0].severity if self.alerts else "good"

    @property
    def headline(self) -> str:
        if self.severity == "good":
            return "Green: nothing new is wrong"
        labels = [each.label for each in self.alerts if each.severity == self.severity]
        if self.severity == "watch":
            return f"Green, with {len(labels)} to watch"
        counts = Counter("still failing" if label == "not fixed" else label for label in labels)
        return "Red: " + ", ".join(_headline_part(label, count) for label, count in counts.items())

    @property
    def totals(self) -> str:
        """How much was checked tonight."""
        night, target = self.history.tonight, self.history.target
        timed = {each.cell for each in night.timings if each.target == target and each.outcome == "timed"}
        planted = [each for run in night.runs for each in run.faults if each.planted]
        caught = f", {faults_caught(planted)}" if planted else ""
        judged = counted(sum(run.counts.judged for run in night.runs_of("hunt")), "case")
        narrowed = f" with --only {' --only '.join(night.only)}" if night.only else ""
        return f"{judged} judged{narrowed}, {counted(len(timed), 'config')} timed{caught}"

    def last_night_with(self, field: str) -> Night | None:
        """The latest night on which a run filled this field of `Run`. A night may leave a part out."""
        nights = reversed(self.history.nights)
        return next((night for night in nights if any(getattr(run, field) for run in night.runs)), None)

    @property
    def where_to_run(self) -> str:
        """Empty if there is no command to run."""
        folder = self.history.directory or "the folder in which moehunt was started"
        return f"Run the commands in {folder}" if any(each.commands for each in self.alerts) else ""

    def shown(self, stored: StoredFinding) -> Finding:
        """The finding, with a replay command for where its folder is now."""
        return replace(stored.finding, replay=replay_command(self.history, stored))

    def evidence(self, finding: FindingHistory) -> tuple[Finding, Night]:
        """The sighting that the finding's alert is about, counted over all shards, and its night."""
        stored = finding.latest.stored
        sightings = [each for each in finding.attempts if each.run is each.stored.run]
        night = next(each.night for each in sightings if each.stored is stored)
        shards = [
            each.stored.finding.occurrences for each in sightings if each.night is night and each.run.shard
        ]
        return replace(self.shown(stored), occurrences=sum(shards) or stored.finding.occurrences), night

    @property
    def strip(self) -> list[NightStatus]:
        """The last nights, oldest first. Each shows what was known at its end."""
        rows = range(len(self.series.configs))
        slower = {step.night for row in rows for step in self.series.times.steps(row) if step.ratio > 1}
        statuses, wrong = [], dict[object, bool]()
        for index, night in enumerate(self.history.nights):
            timings = target_timings(self.history, night)
            wrong |= {config: each.outcome == "failed" for config, each in timings.items()}
            statuses.append(self._status(night, wrong=any(wrong.values()), slower=index in slower))
        return statuses[-_STRIP_NIGHTS:]

    def _status(self, night: Night, *, wrong: bool, slower: bool) -> NightStatus:
        is_tonight = night is self.history.tonight
        has_open = bool(self.findings.open) if is_tonight else night in self.findings.nights_with_open
        alerts = self.alerts if is_tonight else run_alerts(night)
        if any(each.severity == "bad" and each.label in ("broken", INTERRUPTED) for each in alerts):
            return NightStatus(night, "bad", "broken")
        if wrong or has_open or any(each.is_from_dump for each in night.findings):
            return NightStatus(night, "bad", "findings")
        if slower or (is_tonight and self.red):
            return NightStatus(night, "watch", "slower")
        if not night.hunted:
            return NightStatus(night, None, "no hunt")
        return NightStatus(night, "good", f"only {', '.join(night.only)}" if night.only else "")


def _headline_part(label: str, count: int) -> str:
    return {
        "new": counted(count, "new finding"),
        "still failing": counted(count, "earlier finding"),
        "wrong": "a failure in the benchmark",
        "slower": "a confirmed slowdown",
        "broken": counted(count, "broken run"),
        INTERRUPTED: counted(count, "interrupted run"),
    }[label]


def sections_of(histories: Sequence[History]) -> list[Section]:
    """A section for each of `histories`: the current ones first, and of those the red ones."""
    newest = max(history.tonight.started for history in histories)
    sections = [Section(each, current=newest - each.tonight.started < _CURRENT) for each in histories]
    return sorted(sections, key=lambda each: (not each.current, not each.red))


def publish(
    histories: Sequence[History],
    warnings: Sequence[str],
    *,
    out: Path | None,
    summary: Path | None,
    only_first: bool = False,
) -> Section:
    """Writes the page, prints the verdicts, and returns the section on which the page opens.

    Args:
        histories: One for each tab.
        warnings: The files that `read_history` skipped.
        out: The page, or a folder for it.
        summary: A file to which the verdicts are appended, as Markdown.
        only_first: The page opens on the first of `histories`, and only its verdict is printed.
    """
    for warning in warnings:
        print(f"moehunt: warning: {warning}", file=sys.stderr)
    file = out or RUNS.parent
    file = file if file.suffix in (".html", ".htm") else file / "report.html"
    sections = sections_of(histories)
    if only_first:
        sections.sort(key=lambda each: each.history is not histories[0])
        sections[0].current = True
    write_atomically(file, page_html(sections, warnings))
    printed = sections[:1] if only_first else [each for each in sections if each.current]
    if summary is not None:
        with summary.open("a", encoding="utf-8", errors="backslashreplace") as stream:
            print(*map(verdict_markdown, printed), sep="\n", file=stream)
    print(*map(verdict_text, printed), f"report: {file}", sep="\n", flush=True)
    return sections[0]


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
        commit_line=commit_line,
        OUTCOME_TEXTS=OUTCOME_TEXTS,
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
    lines = [f"{section.headline} ({_subject(section.history)})", f"  {section.totals}"]
    for each in section.alerts:
        lines += [f"  {each.label}: {each.title}", *(f"    {line}" for line in (*each.lines, *each.commands))]
    if section.where_to_run:
        lines.append(f"  {section.where_to_run}")
    return "\n".join(lines)


def verdict_markdown(section: Section) -> str:
    """For a CI job's summary. Users' text goes into code, where links, mentions and HTML have no effect."""
    parts = [
        f"## {section.headline}",
        inline_code(_subject(section.history)),
        inline_code(section.history.tonight.commit_line),
        inline_code(section.totals),
        *map(_alert_markdown, section.alerts),
        inline_code(section.where_to_run),
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


def _subject(history: History) -> str:
    return f"{history.target} on {history.device}, {history.tonight.started:%Y-%m-%d %H:%M} UTC"


def _alert_markdown(alert: Alert) -> str:
    block = "\n".join(f"    {part}" for line in (*alert.lines, *alert.commands) for part in line.splitlines())
    return f"**{alert.label}** {inline_code(alert.title)}\n\n{block}".rstrip()
