"""The folder that a run writes."""

import os
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path

from msgspec.structs import replace

from moehunt.cases.errors import InvalidInput
from moehunt.cases.files import write_atomically
from moehunt.reports.records.findings import Finding
from moehunt.reports.records.run import Run, save_run
from moehunt.reports.render.html import run_html
from moehunt.reports.render.junit import junit_xml

RUNS = Path(".moehunt", "runs")
_REPORTS = ("junit.xml", "report.html")


def run_folder(requested: Path | None, started: datetime, runs: Path = RUNS) -> Path:
    """Chooses the folder of a new run, and checks that it is writable.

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
    return folder


@contextmanager
def claim_folder(run: Run, requested: Path | None) -> Iterator[Path]:
    """Takes a folder for `run` alone, and at once writes the record that a killed run would leave.

    If the block raises, the record says so. An error before any result, such as bad input, instead leaves
    the folder as it was, so that the corrected command can have it.

    Args:
        run: The record, which the block fills in and ends by passing to `write_run`.
        requested: The folder that the user named, if any.
    """
    folder = run_folder(requested, run.started)
    created = [each for each in (folder, *folder.parents) if not each.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    try:
        (folder / "run.json").touch(exist_ok=False)  # of two runs that start together, only one succeeds
    except FileExistsError as error:
        raise InvalidInput(f"{folder} already holds a run; name another folder with --out") from error
    overwritten = {name: (folder / name).read_bytes() for name in _REPORTS if (folder / name).is_file()}
    try:
        write_unfinished(run, folder)
        yield folder
    except BaseException as error:
        run.stopped_by = "interrupt" if isinstance(error, KeyboardInterrupt) else "error"
        if run.stopped_by == "interrupt" or run.has_results:
            write_run(run, folder)
        else:
            _release(folder, overwritten, created)
        raise


def _release(folder: Path, overwritten: dict[str, bytes], created: Iterable[Path]) -> None:
    for name in (*_REPORTS, "run.json"):
        if name in overwritten:
            write_atomically(folder / name, overwritten[name])
        elif (folder / name).is_file():
            (folder / name).unlink()
    with suppress(OSError):  # a folder that has gained other files stays
        for each in created:
            each.rmdir()


def finding_path(folder: Path, finding_id: str) -> Path:
    return folder / "findings" / f"{finding_id}.json"


def write_run(run: Run, folder: Path) -> None:
    """Writes `run` into `folder` as run.json, junit.xml and report.html."""
    save_run(run, folder)
    write_atomically(folder / "junit.xml", junit_xml(run))
    write_atomically(folder / "report.html", run_html(run))


def write_unfinished(run: Run, folder: Path, findings: Iterable[Finding] = ()) -> None:
    """As `write_run`, for a run that goes on and has these `findings` so far. Its reports are red."""
    write_run(replace(run, stopped_by="running", findings=list(findings)), folder)
