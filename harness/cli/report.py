"""`moehunt report`."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option, Typer

from moehunt.cases.errors import InvalidInput
from moehunt.cases.files import write_atomically
from moehunt.reports.folder import RUNS
from moehunt.reports.history.nights import History
from moehunt.reports.history.reading import read_history

if TYPE_CHECKING:
    from moehunt.reports.history.page import Section

app = Typer(add_completion=False, rich_markup_mode=None)


def report(folders: Sequence[Path], *, out: Path | None, summary: Path | None) -> int:
    folders = folders or [RUNS]
    histories, warnings = read_history(folders)
    if not histories:
        first = f" ({warnings[0]})" if warnings else ""
        raise InvalidInput(
            f"{folders[0]} holds no run of hunt, faults or bench{first}; name a folder of runs"
        )
    publish(histories, warnings, out=out, summary=summary)
    return 0


def publish(
    histories: Sequence[History], warnings: Sequence[str], *, out: Path | None, summary: Path | None
) -> "list[Section]":
    from moehunt.reports.history import page  # slow to import, and reading the settings imports this module

    for warning in warnings:
        print(f"moehunt: warning: {warning}", file=sys.stderr)
    file = out or RUNS.parent
    file = file if file.suffix in (".html", ".htm") else file / "report.html"
    sections = page.sections_of(histories)
    write_atomically(file, page.page_html(sections, warnings))
    current = [each for each in sections if each.current]
    if summary is not None:
        with summary.open("a", encoding="utf-8", errors="backslashreplace") as stream:
            print(*map(page.verdict_markdown, current), sep="\n", file=stream)
    print(*map(page.verdict_text, current), f"report: {file}", sep="\n", flush=True)
    return sections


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
