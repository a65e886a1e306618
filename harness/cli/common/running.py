"""Showing a run's events in the terminal, and writing its reports however it ends."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, nullcontext
from math import inf
from time import monotonic

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from moehunt.cases.fields import describe
from moehunt.harness.config.options import RunOptions
from moehunt.harness.hunt.baseline import Baseline
from moehunt.harness.hunt.engine import Engine, Events, Limits
from moehunt.harness.hunt.events import Event, FailureSeen, FindingFound, RunFinished, TaskFinished
from moehunt.harness.hunt.session import open_engine
from moehunt.reports.folder import write_run
from moehunt.reports.records.run import Counts, Run, StopReason
from moehunt.reports.render import text

_LOG_EVERY = 60  # seconds between progress lines, when stderr is not a terminal


@contextmanager
def running(
    command: str,
    options: RunOptions,
    baseline: Baseline,
    *,
    seed: int | None = None,
    limits: Limits | None = None,
) -> Iterator[Engine]:
    """`open_engine`, which on exit writes the reports and prints the summary. Ctrl-C keeps the findings."""
    with open_engine(command, options, baseline, seed, limits) as engine, finishing(engine):
        yield engine


@contextmanager
def finishing(engine: Engine) -> Iterator[None]:
    """However the block ends, writes the reports and prints the summary. Ctrl-C ends only the block."""
    stopped_by: StopReason | None = None
    try:
        yield
    except KeyboardInterrupt:
        stopped_by = "interrupt"
    except BaseException:
        stopped_by = "error"
        raise
    finally:
        show(engine.finish(stopped_by))


def exit_code(run: Run) -> int:
    return 130 if run.stopped_by == "interrupt" and not run.found_a_problem else int(run.failed)


def show(events: Iterable[Event]) -> None:
    """Print each finding as it is found. At the end of the run, write its reports and print the summary."""
    for event in events:
        match event:
            case FailureSeen(failure, case):
                print(f"new failure, being shrunk: {failure.summary} ({describe(case)})", flush=True)
            case FindingFound(finding):
                print(text.finding_text(finding), end="\n\n", flush=True)
            case RunFinished(run, folder) if run.stopped_by != "error" or run.has_results:
                write_run(run, folder)
                print(*text.summary(run), f"report: {folder / 'report.html'}", sep="\n", flush=True)


def with_progress(events: Events, limits: Limits) -> Events:
    """Pass `events` on, and draw the progress towards the nearest of `limits` on stderr."""
    console = Console(stderr=True)
    columns = (TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn())
    bar = Progress(*columns, console=console, transient=True, redirect_stdout=sys.stdout.isatty())
    row = bar.add_task("starting", total=1 if limits.examples or limits.seconds else None)
    started = logged = monotonic()
    counts, findings = Counts(), 0
    with bar if console.is_terminal else nullcontext(), closing(events):
        for event in events:
            counts = event.counts if isinstance(event, TaskFinished) else counts
            findings += isinstance(event, FindingFound)
            line = f"{counts.judged:,} judged, {text.counted(counts.probes, 'probe')}, "
            line += text.counted(findings, "finding")
            elapsed = monotonic() - started
            done = max(counts.judged / (limits.examples or inf), elapsed / (limits.seconds or inf))
            bar.update(row, description=line, completed=min(done, 1))
            if not console.is_terminal and monotonic() - logged > _LOG_EVERY:
                logged = monotonic()
                print(line, file=sys.stderr, flush=True)
            yield event
