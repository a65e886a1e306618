"""`moehunt report`."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from moehunt.cases.errors import InvalidInput
from moehunt.cases.files import write_atomically
from moehunt.reports.folder import RUNS
from moehunt.reports.history.nights import Track
from moehunt.reports.history.page import Briefing, briefings, page_html, verdict_markdown, verdict_text
from moehunt.reports.history.reading import read_history

app = Typer(add_completion=False, rich_markup_mode=None)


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


Page = Annotated[Path | None, Option(help="The page, or a folder for it. [default: .moehunt/report.html]")]

Summary = Annotated[Path | None, Option(help="Append the verdict to this file, as Markdown.")]


@app.command("report")
def command(
    runs: Annotated[
        list[Path] | None, Argument(help="Folders of runs, at any depth. [default: .moehunt/runs]")
    ] = None,
    out: Page = None,
    summary: Summary = None,
) -> int:
    """Write one offline page from the stored runs: the last night's verdict, and the history."""

    return report(runs or (), out=out, summary=summary)
