"""What every run shares: its workers, its progress bar, its folder, and its end however it comes."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from time import monotonic

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from moehunt.harness.config.options import RunOptions
from moehunt.harness.hunt.baseline import Baseline
from moehunt.harness.hunt.engine import Engine, Limits
from moehunt.harness.provenance import provenance
from moehunt.harness.workers.pool import Pool
from moehunt.reports.folder import run_folder, write_run
from moehunt.reports.records.findings import Finding
from moehunt.reports.records.run import Run
from moehunt.reports.render import text

_LOG_EVERY = 60  # seconds, where there is no terminal to draw a bar on


@contextmanager
def running(command: str, setup: RunOptions, terms: Baseline, *, seed: int | None = None) -> Iterator[Engine]:
    """On leaving, the run is written and summed up. Ctrl-C ends it early, and keeps what was found."""
    run = Run(command=command, target=setup.target, started=datetime.now(UTC), seed=seed, shard=setup.shard)
    folder, started = run_folder(setup.out, run.started), monotonic()
    with Pool(
        setup.target,
        device=setup.device,
        workers=setup.workers,
        timeout=setup.timeout,
        python=setup.python,
        ray=setup.ray,
    ) as pool:
        engine = Engine(pool, run, folder, terms, setup.replay_options, _show)
        here = provenance(setup.target, on_gpu=pool.on_gpu)
        run.environment = run.environment | here | run.environment  # a node has described its own machine
        try:
            yield engine
        except KeyboardInterrupt:
            run.stopped_by = "interrupt"
        except BaseException:
            run.stopped_by = "error"
            raise
        finally:
            run.findings, run.seconds = list(engine.triage.findings.values()), monotonic() - started
            run.notes += pool.notes
            if run.stopped_by != "error" or run.counts.judged or run.findings:
                write_run(run, folder)
                print(*text.summary(run), f"report: {folder / 'report.html'}", sep="\n", flush=True)


def exit_code(run: Run) -> int:
    return 1 if run.failed else 130 if run.stopped_by == "interrupt" else 0


def _show(finding: Finding) -> None:
    print(text.finding_text(finding), end="\n\n", flush=True)


class ProgressBar:
    """Towards whichever limit is nearer. Piped, it is a plain line now and then."""

    def __init__(self, engine: Engine, limits: Limits) -> None:
        self._engine, self._limits = engine, limits
        self._started = self._logged = monotonic()
        columns = (TextColumn("{task.info}", markup=False), BarColumn(), TimeElapsedColumn())
        console = Console(stderr=True)
        self._bar = Progress(
            *columns,
            console=console,
            transient=True,
            disable=not console.is_terminal,
            redirect_stdout=sys.stdout.isatty(),
        )
        self._task = self._bar.add_task("starting", total=1 if limits.examples or limits.seconds else None)

    def __enter__(self) -> "ProgressBar":
        if not self._bar.disable:
            self._bar.start()
        return self

    def __exit__(self, *error: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def update(self, *result: object) -> None:
        counts, limits, now = self._engine.run.counts, self._limits, monotonic()
        findings = text.counted(len(self._engine.triage.findings), "finding")
        line = f"{counts.judged:,} judged, {text.counted(counts.probes, 'probe')}, {findings}"
        done = max(
            counts.judged / (limits.examples or float("inf")),
            (now - self._started) / (limits.seconds or float("inf")),
        )
        self._bar.update(self._task, description=line, completed=min(done, 1))
        if self._bar.disable and now - self._logged > _LOG_EVERY:
            self._logged = now
            print(line, file=sys.stderr, flush=True)
