"""`moehunt bench`."""

import sys
import tempfile
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from time import monotonic
from typing import Annotated

from typer import Argument, Option, Typer

from moehunt.cases.errors import InvalidInput
from moehunt.harness.bench import cells as configs
from moehunt.harness.bench.cells import BenchConfig
from moehunt.harness.bench.meet import Meet, Settings
from moehunt.harness.bench.protocol import Machine
from moehunt.harness.bench.sheet import Sheet
from moehunt.harness.cli.arguments import Device, Formats, Out, Shapes, Tokens, Tp, listed
from moehunt.harness.cli.running import exit_code
from moehunt.harness.config.options import parse_duration
from moehunt.harness.jobs import InternalError, check_device_name
from moehunt.harness.provenance import provenance
from moehunt.harness.targets.resolve import split_name
from moehunt.reports.folder import run_folder, write_run
from moehunt.reports.records.run import Run, load_run
from moehunt.reports.render import text
from moehunt.reports.render.timing_text import timing_lines
from moehunt.reports.speed import hold_against

app = Typer(add_completion=False, rich_markup_mode=None)


def bench(
    targets: Sequence[str],
    cells: Sequence[BenchConfig],
    settings: Settings,
    *,
    against: Path | None,
    out: Path | None,
) -> int:
    """However it ends, what was measured is written and shown."""
    check_device_name(settings.device)
    for target in targets:
        split_name(target)
    sheet, started = Sheet(list(dict.fromkeys(targets)), cells), monotonic()
    earlier = None if against is None else _comparable_run(against, sheet)
    run = Run(command="bench", target=" ".join(sheet.targets), started=datetime.now(UTC))
    folder = run_folder(out, run.started)

    def say(line: str) -> None:
        print(f"{monotonic() - started:6.1f} s  {line}\n", end="", file=sys.stderr, flush=True)

    def greet(machine: Machine) -> None:
        run.environment = machine.environment | provenance(targets[0], on_gpu=machine.device != "cpu")
        if earlier is not None and _hardware(earlier) != _hardware(run):
            raise InvalidInput(
                f"--against: that run is from {_hardware(earlier)}, and this is {_hardware(run)}"
            )

    with tempfile.TemporaryDirectory(prefix="moehunt-") as scratch:
        meet = Meet(sheet, settings, Path(scratch), say, greet)
        try:
            while sheet.lineup():
                meet.run_wave()
        except KeyboardInterrupt:
            run.stopped_by = "interrupt"
        except BaseException:
            run.stopped_by = "error"
            raise
        finally:
            run.timings, run.seconds = sheet.timings, monotonic() - started
            if meet.faults or meet.unimportable:
                run.stopped_by = "error"
            if run.stopped_by != "error" or any(each.outcome == "timed" for each in run.timings):
                _finish(run, meet, earlier, folder)
    if meet.unimportable:
        raise InvalidInput(next(iter(meet.unimportable.values())))
    if meet.faults:
        raise InternalError(meet.faults[0])
    return exit_code(run)


def _comparable_run(path: Path, sheet: Sheet) -> Run:
    run = load_run(path.parent if path.name == "run.json" else path)
    timed = {(each.cell, each.target) for each in run.timings if each.outcome == "timed"}
    if timed.isdisjoint((cell.name, target) for cell in sheet.cells for target in sheet.targets):
        raise InvalidInput(f"--against: {path} timed none of these targets on any of these cells")
    return run


def _hardware(run: Run) -> str:
    facts = run.environment
    return facts.get("gpu") or f"{facts.get('processor')} with {facts.get('threads')} threads"


def _finish(run: Run, meet: Meet, earlier: Run | None, folder: Path) -> None:
    run.notes += meet.notes
    if meet.ceilings is not None:
        run.environment |= meet.ceilings.environment
        run.notes.append(f"{_hardware(run)}: " + ", ".join(map(" ".join, meet.ceilings.environment.items())))
        for timing in run.timings:
            timing.floor = meet.ceilings.floor(timing) if timing.outcome == "timed" else None
    if earlier is not None:
        hold_against(run.timings, earlier.timings)
    run.counts.judged = sum(each.outcome != "refused" for each in run.timings)
    run.counts.failed = sum(each.outcome == "failed" for each in run.timings)
    run.counts.refused = len(run.timings) - run.counts.judged
    print(*timing_lines(run.timings), *text.summary(run), sep="\n", flush=True)
    write_run(run, folder)
    print(f"report: {folder / 'report.html'}", flush=True)


_TIMEOUT_SECONDS = 600.0  # a first call may compile for minutes


@app.command("bench")
def command(
    targets: Annotated[
        list[str] | None,
        Argument(
            help="Names from `moehunt targets`, or your own file.py:name. "
            "The others are held against the first. [default: triton]"
        ),
    ] = None,
    shape: Shapes = None,
    tp: Tp = 1,
    format: Formats = None,
    tokens: Tokens = None,
    routing: Annotated[list[str] | None, Option(help="even, skewed or grouped. [default: even]")] = None,
    against: Annotated[
        Path | None, Option(metavar="RUN", help="An earlier run's folder. A confirmed slowdown is exit 1.")
    ] = None,
    profile: Annotated[bool, Option(help="Also take each GPU kernel's time.")] = True,
    workers: Annotated[
        int | None,
        Option(min=1, max=256, help="Layers to prepare at once. [default: as cores and memory allow]"),
    ] = None,
    device: Device = "auto",
    timeout: Annotated[
        str | None, Option(help="One call that takes longer is a hang. [default: 10m]")
    ] = None,
    out: Out = None,
) -> int:
    """Judge targets on real model shapes, then time them side by side.

    --shape, --format, --tokens and --routing take several values, with commas between them or repeated.
    """

    chosen = configs.cells(
        listed(shape) or configs.DEFAULT_SHAPES,
        listed(format) or configs.DEFAULT_FORMATS,
        listed(tokens) or configs.DEFAULT_TOKENS,
        listed(routing) or configs.DEFAULT_ROUTINGS,
        tp,
    )
    seconds = parse_duration("--timeout", timeout) or _TIMEOUT_SECONDS
    settings = Settings(device=device, workers=workers, timeout=seconds, profile=profile)
    return bench(targets or ["triton"], chosen, settings, against=against, out=out)
