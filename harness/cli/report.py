"""`moehunt report`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from moehunt.cases.errors import InvalidInput
from moehunt.reports.folder import RUNS
from moehunt.reports.history.reading import read_history

app = Typer(add_completion=False, rich_markup_mode=None)


def report(folders: Sequence[Path], *, out: Path | None, summary: Path | None) -> int:
    from moehunt.reports.history.page import publish  # slow to import, and the settings import this module

    folders = folders or [RUNS]
    histories, warnings = read_history(folders)
    if not histories:
        first = f" ({warnings[0]})" if warnings else ""
        raise InvalidInput(
            f"{folders[0]} holds no run of hunt, faults or bench{first}; name a folder of runs"
        )
    publish(histories, warnings, out=out, summary=summary)
    return 0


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
