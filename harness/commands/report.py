"""`moehunt report`."""

import sys
from collections.abc import Sequence
from pathlib import Path

from moehunt.cases.errors import InvalidInput
from moehunt.cases.jsonfile import write_atomically
from moehunt.reports.folder import RUNS
from moehunt.reports.history.nights import Track
from moehunt.reports.history.page import Briefing, briefings, page_html, verdict_markdown, verdict_text
from moehunt.reports.history.reading import read_history


def report(places: Sequence[Path], *, out: Path | None, summary: Path | None) -> int:
    places = places or [RUNS]
    tracks, warnings = read_history(places)
    if not tracks:
        first = f" ({warnings[0]})" if warnings else ""
        raise InvalidInput(f"{places[0]} holds no run of hunt, faults or bench{first}; name a folder of runs")
    publish(tracks, warnings, out=out, summary=summary)
    return 0


def publish(
    tracks: Sequence[Track], warnings: Sequence[str], *, out: Path | None, summary: Path | None
) -> list[Briefing]:
    for warning in warnings:
        print(f"moehunt: warning: {warning}", file=sys.stderr)
    page = out or RUNS.parent
    page = page if page.suffix in (".html", ".htm") else page / "report.html"
    shown = briefings(tracks)
    write_atomically(page, page_html(shown, warnings))
    current = [each for each in shown if each.current]
    if summary is not None:
        with summary.open("a", encoding="utf-8", errors="backslashreplace") as file:
            print(*map(verdict_markdown, current), sep="\n", file=file)
    print(*map(verdict_text, current), f"report: {page}", sep="\n", flush=True)
    return shown
