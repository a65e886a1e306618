"""The folder that a run writes."""

import os
import secrets
from datetime import datetime
from pathlib import Path

from moehunt.cases.errors import InvalidInput
from moehunt.cases.files import write_atomically
from moehunt.reports.records.run import Run, save_run
from moehunt.reports.render.html import run_html
from moehunt.reports.render.junit import junit_xml

RUNS = Path(".moehunt", "runs")


def run_folder(requested: Path | None, started: datetime, runs: Path = RUNS) -> Path:
    """Chooses the folder of a new run, and checks that it is writable and holds no earlier run.

    Args:
        requested: The folder that the user named, if any.
        started: The run's start, which otherwise names a new folder.
        runs: The parent of that new folder.
    """
    folder = requested or runs / f"{started:%Y%m%d-%H%M%S}-{secrets.token_hex(2)}"
    option = "--out" if runs is RUNS else "--runs"
    nearest = next(each for each in (folder, *folder.absolute().parents) if each.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise InvalidInput(
            f"cannot write the run to {folder}: {nearest} is no writable folder; name one with {option}"
        )
    if (folder / "run.json").exists():
        raise InvalidInput(f"{folder} already holds a run; name another folder with --out")
    return folder


def finding_path(folder: Path, finding_id: str) -> Path:
    return folder / "findings" / f"{finding_id}.json"


def write_run(run: Run, folder: Path) -> None:
    """Writes `run` into `folder` as run.json, junit.xml and report.html."""
    save_run(run, folder)
    write_atomically(folder / "junit.xml", junit_xml(run))
    write_atomically(folder / "report.html", run_html(run))
