"""The folder that a run writes."""

import secrets
from datetime import datetime
from pathlib import Path

from moehunt.cases.errors import InvalidInput
from moehunt.cases.jsonfile import write_atomically
from moehunt.reports.html import run_html
from moehunt.reports.junit import junit_xml
from moehunt.reports.run import Run, save_run

RUNS = Path(".moehunt", "runs")


def run_folder(requested: Path | None, started: datetime) -> Path:
    """Where the run will go. An earlier run is never overwritten."""
    if requested is None:
        return RUNS / f"{started:%Y%m%d-%H%M%S}-{secrets.token_hex(2)}"
    if requested.is_file():
        raise InvalidInput(f"--out {requested} is a file, not a folder")
    if (requested / "run.json").exists():
        raise InvalidInput(f"{requested} already holds a run; name another folder with --out")
    return requested


def finding_path(folder: Path, finding_id: str) -> Path:
    return folder / "findings" / f"{finding_id}.json"


def write_run(run: Run, folder: Path) -> None:
    save_run(run, folder)
    write_atomically(folder / "junit.xml", junit_xml(run))
    write_atomically(folder / "report.html", run_html(run))
