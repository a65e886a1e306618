"""`moehunt nightly`: each part is an ordinary command, and writes an ordinary run."""

import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated

from typer import Option, Typer

from moehunt.cases.errors import InvalidInput, unknown
from moehunt.harness.bench import cells as configs
from moehunt.harness.bench.cells import BenchConfig
from moehunt.harness.bench.meet import Settings
from moehunt.harness.cli import bench, faults, hunt, replay, report
from moehunt.harness.cli.arguments import Contract, Device, Known, Only, Target, Timeout, Workers, listed
from moehunt.harness.config.options import RunOptions, parse_duration
from moehunt.harness.faults.planting import catalog
from moehunt.harness.hunt.engine import Limits
from moehunt.harness.jobs import InternalError
from moehunt.harness.provenance import NIGHT_VARIABLE, provenance
from moehunt.harness.targets.resolve import split_name
from moehunt.reports.folder import run_folder, write_run
from moehunt.reports.history.nights import Recorded, Track
from moehunt.reports.history.reading import read_history
from moehunt.reports.history.series import Series
from moehunt.reports.records.run import Run, load_run
from moehunt.reports.render.text import counted

app = Typer(add_completion=False, rich_markup_mode=None)

_FAULT_EXAMPLES = 500
_BENCH_TIMEOUT = 600.0


@dataclass(frozen=True, kw_only=True)
class Plan:
    limits: Limits
    only: Sequence[str]
    faults: Sequence[str] | None  # empty: all of them. None: none
    gpu_cells: Sequence[BenchConfig]
    cpu_cells: Sequence[BenchConfig]
    peers: Sequence[str]
    repeats: int  # of a cell that looks slower


def nightly(setup: RunOptions, plan: Plan, *, runs: Path, out: Path | None, summary: Path | None) -> int:
    for target in (setup.target, *plan.peers):
        split_name(target)
    for name in plan.faults or ():
        if name not in catalog():
            raise InvalidInput(unknown("fault", name, catalog()))
    night = _Night(setup, runs)
    try:
        night.work(plan)
    except KeyboardInterrupt:
        night.interrupted = True
    if not night.folder.exists():
        return 130
    tracks, warnings, ours = night.history()
    print("\n== the night", flush=True)
    shown = report.publish(tracks, warnings, out=out, summary=summary)
    red = any(each.red for each in shown if each.track is ours)
    return 2 if night.broken else 1 if red else 130 if night.interrupted else 0


class _Night:
    def __init__(self, setup: RunOptions, runs: Path) -> None:
        self.folder = run_folder(None, datetime.now(UTC), runs)
        self.broken = self.interrupted = False
        self._setup, self._runs = setup, runs
        os.environ[NIGHT_VARIABLE] = os.environ.get(NIGHT_VARIABLE) or self.folder.name

    def work(self, plan: Plan) -> None:
        hunted = self._part(
            "hunt",
            lambda setup: hunt.hunt(setup, plan.limits, seed=None, only=plan.only, saved=(), large=False),
        )
        if "device" not in hunted.run.environment:  # the target did not even start
            return
        track = self.history()[2]
        unmet = [each.file for each in track.open_findings if not track.tonight.shows(each.finding)]
        if files := [file for file in unmet if file.exists()]:
            self._part("replay", lambda setup: replay.replay(replace(setup, workers=1), files))
        if cells := plan.gpu_cells if "gpu" in hunted.run.environment else plan.cpu_cells:
            self._time(cells, plan)
        if (names := plan.faults) is not None:
            builtin = RunOptions(target="triton", device=self._setup.device, workers=self._setup.workers)
            self._part(
                "faults",
                lambda setup: faults.faults(
                    replace(builtin, out=setup.out), names, examples=_FAULT_EXAMPLES, seed=None, save=None
                ),
            )

    def _time(self, cells: Sequence[BenchConfig], plan: Plan) -> None:
        """Every cell once, and then each that looks slower until it is confirmed or cleared."""

        def measure(setup: RunOptions) -> int:
            timeout = setup.timeout or _BENCH_TIMEOUT
            settings = Settings(
                device=setup.device, workers=setup.workers, timeout=timeout, profile=not again
            )
            # The peers run again too: what else the card does changes its clocks.
            return bench.bench([setup.target, *plan.peers], cells, settings, against=None, out=setup.out)

        track, watched = self.history()[2], cells
        for again in range(1 + plan.repeats):
            if again:
                print(f"\nMeasuring again: {counted(len(cells), 'cell')} may be slower", flush=True)
            measured = self._part("bench", measure, f"-{again + 1}" * bool(again))
            track.tonight.recorded.append(measured)
            if measured.run.stopped_by == "error":
                return
            own = (each for each in measured.run.timings if each.target == track.target)
            untimed = {each.cell for each in own if each.outcome != "timed"}
            watched = [cell for cell in watched if cell.name not in untimed]
            suspects = set(Series(track).suspects())
            if not (cells := [cell for cell in watched if cell.name in suspects]):
                return
            # Each round teaches more about the noise, so a cell that was settled may come back.
            watched = watched if again else cells

    def _part(self, command: str, action: Callable[[RunOptions], int], suffix: str = "") -> Recorded:
        """A part that fails is recorded too, or the page would show last night's verdict as tonight's."""
        folder, started = self.folder / f"{command}{suffix}", datetime.now(UTC)
        print(f"\n== {folder.name}", flush=True)
        try:
            action(replace(self._setup, out=folder))
        except (InvalidInput, InternalError, OSError) as error:
            if not (self.folder.exists() or self._has_history()):
                raise  # more likely a typing slip than a broken night
            print(f"moehunt: {error}", file=sys.stderr, flush=True)
            self._record_error(command, folder, started, str(error))
        run = load_run(folder)
        if run.stopped_by == "interrupt":
            raise KeyboardInterrupt
        return Recorded(folder, run)

    def _record_error(self, command: str, folder: Path, started: datetime, reason: str) -> None:
        target = self._setup.target
        run = (
            load_run(folder)
            if (folder / "run.json").exists()
            else Run(
                command=command, target=target, started=started, environment=provenance(target, on_gpu=False)
            )
        )
        run.stopped_by, run.notes, self.broken = "error", [reason, *run.notes], True
        write_run(run, folder)

    def _has_history(self) -> bool:
        tracks = read_history([self._runs])[0] if self._runs.exists() else []
        return any(track.target == self._setup.target for track in tracks)

    def history(self) -> tuple[list[Track], list[str], Track]:
        """Also the track of this night, which it ends, whatever was started later."""
        tracks, warnings = read_history([self._runs])
        ours, index = next(
            (track, index)
            for track in tracks
            for index, night in enumerate(track.nights)
            if any(each.folder.parent == self.folder for each in night.recorded)
        )
        del ours.nights[index + 1 :]
        return tracks, warnings, ours


Page = Annotated[Path | None, Option(help="The page, or a folder for it. [default: .moehunt/report.html]")]

Summary = Annotated[Path | None, Option(help="Append the verdict to this file, as Markdown.")]

Cells = Annotated[list[str] | None, Option(help="As for `moehunt bench`.")]

_NIGHT_SECONDS = 20 * 60

_CPU_SHAPES, _CPU_TOKENS = ("16x4x512x256",), (1, 16, 128)  # a real model's would take a CPU hours


@app.command("nightly")
def command(
    target: Target = "triton",
    time: Annotated[str | None, Option(help="Hunt for this long. [default: 20m]")] = None,
    examples: Annotated[int | None, Option(min=1, help="Or for this many cases.")] = None,
    only: Only = None,
    bench: Annotated[bool, Option(help="Time the target.")] = True,
    peer: Annotated[list[str] | None, Option(help="Also time this target, to compare with.")] = None,
    shape: Cells = None,
    format: Cells = None,
    tokens: Cells = None,
    routing: Cells = None,
    repeats: Annotated[
        int, Option(min=2, max=15, help="Time a cell that looks slower again so often at most.")
    ] = 15,
    faults: Annotated[
        bool | None, Option(help="Plant the known faults. [default: if the target is triton]")
    ] = None,
    fault: Annotated[list[str] | None, Option(metavar="NAME", help="Plant only this one.")] = None,
    workers: Workers = None,
    device: Device = "auto",
    contract: Contract = None,
    known: Known = None,
    timeout: Timeout = None,
    runs: Annotated[Path, Option(help="The history.")] = Path(".moehunt", "runs"),
    out: Page = None,
    summary: Summary = None,
) -> int:
    """Hunt, time the target and plant the faults, then add all to the history and write its page.

    Exit 1: a finding that is not a known one, or a confirmed slowdown. 2: a part could not run.
    """

    shapes, formats, counts, routings, peers, names = map(
        listed, (shape, format, tokens, routing, peer, fault)
    )
    on_gpu, on_cpu = (
        configs.cells(
            shapes or usual_shapes,
            formats or configs.DEFAULT_FORMATS,
            counts or usual_counts,
            routings or configs.DEFAULT_ROUTINGS,
        )
        for usual_shapes, usual_counts in (
            (configs.DEFAULT_SHAPES, configs.DEFAULT_TOKENS),
            (_CPU_SHAPES, _CPU_TOKENS),
        )
    )
    plants = (bool(names) or target == "triton") if faults is None else faults
    plan = Plan(
        limits=Limits(examples, parse_duration("--time", time) or (None if examples else _NIGHT_SECONDS)),
        only=only or (),
        faults=names if plants else None,
        gpu_cells=on_gpu if bench else (),
        cpu_cells=on_cpu if bench else (),
        peers=peers,
        repeats=repeats,
    )
    seconds = parse_duration("--timeout", timeout)
    setup = RunOptions(
        target=target, device=device, workers=workers, timeout=seconds, contract=contract, known=known
    )
    return nightly(setup, plan, runs=runs, out=out, summary=summary)
