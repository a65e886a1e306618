"""`moehunt bench`."""

import sys
import tempfile
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from time import monotonic

from moehunt.cases.errors import InvalidInput
from moehunt.harness.bench.cells import Cell
from moehunt.harness.bench.meet import Meet, Settings
from moehunt.harness.bench.protocol import Machine
from moehunt.harness.bench.sheet import Sheet
from moehunt.harness.commands.running import exit_code
from moehunt.harness.protocol import HarnessFault, check_device_name
from moehunt.harness.provenance import provenance
from moehunt.harness.targets.resolve import split_name
from moehunt.reports import text
from moehunt.reports.folder import run_folder, write_run
from moehunt.reports.run import Run, load_run
from moehunt.reports.speed import hold_against
from moehunt.reports.timing_text import timing_lines


def bench(
    targets: Sequence[str],
    cells: Sequence[Cell],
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
        raise HarnessFault(meet.faults[0])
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
