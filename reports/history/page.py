"""The nightly page, and its verdict as plain text and as Markdown."""

import base64
import re
from collections import Counter
from collections.abc import Sequence
from datetime import timedelta
from importlib import resources
from pathlib import Path
from typing import Any

from markupsafe import Markup

from moehunt.reports.history import charts
from moehunt.reports.history.news import News
from moehunt.reports.history.nights import Night, Track
from moehunt.reports.history.roundings import rounding_changes
from moehunt.reports.history.series import Series
from moehunt.reports.history.verdict import news_of
from moehunt.reports.render.html import render
from moehunt.reports.render.text import counted, faults_caught

_CURRENT = timedelta(hours=36)  # a track whose last night is older than the newest by more is in the past


class Briefing:
    """One track, as the page shows it."""

    def __init__(self, track: Track, *, current: bool = True) -> None:
        self.track, self.current, self.series = track, current, Series(track)
        self.news = news_of(self.series)
        self.red = any(each.tone == "bad" for each in self.news)

    @property
    def tone(self) -> str:
        return "bad" if self.red else "watch" if any(each.tone == "watch" for each in self.news) else "good"

    @property
    def headline(self) -> str:
        labels = Counter(each.label for each in self.news if each.tone == self.tone != "good")
        if self.tone == "bad":
            return "Red: " + ", ".join(_headed(label, count) for label, count in labels.items())
        return f"Green, with {labels.total()} to watch" if labels else "Green: nothing new is wrong"

    @property
    def tally(self) -> str:
        """What tonight's verdict rests on."""
        night, target = self.track.tonight, self.track.target
        timings = (each for run in night.runs for each in run.timings)
        timed = {each.cell for each in timings if each.target == target and each.outcome == "timed"}
        planted = [each for run in night.runs for each in run.faults if each.planted]
        caught = f", {faults_caught(planted)}" if planted else ""
        judged = counted(sum(run.counts.judged for run in night.of("hunt")), "case")
        return f"{judged} judged, {counted(len(timed), 'cell')} timed{caught}"

    def last_with(self, part: str) -> Night | None:
        """The latest night with a run that has this field filled, since a night may leave a part out."""
        nights = reversed(self.track.nights)
        return next((night for night in nights if any(getattr(run, part) for run in night.runs)), None)

    @property
    def troubles(self) -> list[str]:
        """For each night: what was wrong in it, if anything."""
        times = self.series.times
        slower = {
            step.night for row in range(len(self.series.cells)) for step in times.steps(row) if step.ratio > 1
        }
        return [
            "broken"
            if any(run.stopped_by == "error" for run in night.runs)
            else "findings"
            if any(each.finding.known is None for each in night.findings)
            or any(
                each.outcome == "failed" and each.target == self.track.target
                for run in night.runs
                for each in run.timings
            )
            else "slower" * (index in slower)
            for index, night in enumerate(self.track.nights)
        ]

    @property
    def dates(self) -> list[dict[str, Any]]:
        return [
            {"date": f"{night.started:%Y-%m-%d %H:%M}", "commit": night.label} for night in self.track.nights
        ]


def _headed(label: str, count: int) -> str:
    plural = "s" * (count > 1)
    return {
        "new": f"{count} new finding{plural}",
        "still failing": f"{count} earlier finding{plural}",
        "wrong": "a failure in the benchmark",
        "slower": "a confirmed slowdown",
        "broken": f"{count} broken run{plural}",
    }[label]


def briefings(tracks: Sequence[Track]) -> list[Briefing]:
    """The current ones first, and of those the red ones."""
    newest = max(track.tonight.started for track in tracks)
    every = [Briefing(track, current=newest - track.tonight.started < _CURRENT) for track in tracks]
    return sorted(every, key=lambda each: (not each.current, not each.red))


def page_html(shown: Sequence[Briefing], warnings: Sequence[str] = ()) -> str:
    library = resources.files("chartkick").joinpath("django/static/chartkick/Chart.bundle.js")
    return render(
        "nightly.html.jinja",
        briefings=shown,
        warnings=warnings,
        charts=charts,
        embedded=_embedded,
        rounding_changes=rounding_changes,
        chart_js=Markup(library.read_text(encoding="utf-8")),
    )


def _embedded(case: Path) -> str | None:
    """Whoever reads a published page may not have the run's folder."""
    return (
        f"data:application/json;base64,{base64.b64encode(case.read_bytes()).decode()}"
        if case.is_file()
        else None
    )


def verdict_text(briefing: Briefing) -> str:
    lines = [f"{briefing.headline} ({_subject(briefing)})"]
    for each in briefing.news:
        lines += [f"  {each.label}: {each.title}", *(f"    {line}" for line in (*each.lines, *each.commands))]
    return "\n".join(lines)


def verdict_markdown(briefing: Briefing) -> str:
    parts = [
        f"## {briefing.headline}",
        _code(_subject(briefing)),
        _code(briefing.track.tonight.label),
        briefing.tally,
    ]
    return "\n\n".join(filter(None, [*parts, *map(_news_markdown, briefing.news)])) + "\n"


def _subject(briefing: Briefing) -> str:
    track = briefing.track
    return f"{track.target} on {track.card}, {track.tonight.started:%Y-%m-%d %H:%M} UTC"


def _news_markdown(news: News) -> str:
    """Only code is safe from Markdown's links, mentions and HTML."""
    block = "\n".join(f"    {part}" for line in (*news.lines, *news.commands) for part in line.splitlines())
    return f"**{news.label}** {_code(news.title)}\n\n{block}".rstrip()


def _code(words: str) -> str:
    fence = "`" * (1 + max(map(len, re.findall("`+", words)), default=0))
    return f"{fence} {' '.join(words.split())} {fence}" if words else ""
