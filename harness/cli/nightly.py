"""`moehunt nightly`: runs hunt, replay, bench and faults in turn, and each writes its usual run folder."""

import math
import os
import shutil
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Annotated

from msgspec import structs
from typer import Option, Typer

from moehunt.cases import benchmarks as cells
from moehunt.cases.benchmarks import BenchConfig
from moehunt.cases.errors import InvalidInput, unknown
from moehunt.harness.bench.benchmark import Settings
from moehunt.harness.cli import bench, faults, hunt, replay, report
from moehunt.harness.cli.bench import AllPeers
from moehunt.harness.cli.common import arguments
from moehunt.harness.config.options import RunOptions, parse_duration
from moehunt.harness.faults.planting import catalog
from moehunt.harness.hunt.engine import Limits
from moehunt.harness.jobs import InternalError
from moehunt.harness.provenance import NIGHT_VARIABLE, provenance
from moehunt.harness.targets.resolve import split_name
from moehunt.reports.folder import run_folder, write_run
from moehunt.reports.history.findings import FindingHistories
from moehunt.reports.history.nights import History, StoredRun
from moehunt.reports.history.reading import read_history, read_night
from moehunt.reports.records.findings import save_finding
from moehunt.reports.records.run import Run, StopReason, load_run, save_run
from moehunt.reports.render.text import counted

app = Typer(add_completion=False, rich_markup_mode=None)

_FAULT_EXAMPLES = 500
_BENCH_TIMEOUT = 600.0
_HUNT_SECONDS = 20 * 60
_BACKWARD_SHARE = 0.25  # of the hunt's time or cases
_CPU_SHAPES, _CPU_TOKENS = ("16x4x512x256",), (1, 16, 128)  # a real model's layer would take hours on a CPU

BenchOption = Annotated[list[str] | None, Option(help="As for `moehunt bench`.")]


@dataclass(frozen=True, kw_only=True)
class Plan:
    limits: Limits
    only: Sequence[str]
    backward: bool  # a part of the hunt goes to the backward pass, and it is timed
    faults: Sequence[str] | None  # empty: all of them. None: none
    gpu_configs: Sequence[BenchConfig]
    cpu_configs: Sequence[BenchConfig]
    peers: Sequence[str]
    all_peers: bool = False
    repeats: int  # the most, for a config that looks slower


def nightly(options: RunOptions, plan: Plan, *, runs: Path, out: Path | None, summary: Path | None) -> int:
    from moehunt.reports.history.page import publish  # slow to import, and the settings import this module

    for target in (options.target, *plan.peers):
        split_name(target)
    for name in plan.faults or ():
        if name not in catalog():
            raise InvalidInput(unknown("fault", name, catalog()))
    night = _Night(options, runs)
    try:
        night.mark("running")
        night.run_all(plan)
        shutil.rmtree(night.marker)
    except KeyboardInterrupt:
        night.mark("interrupt")
    print("\n== the night", flush=True)
    section = publish(*read_night(runs, night.folder), out=out, summary=summary, only_first=True)
    return 2 if night.broken else 130 if section.is_only_interrupted else int(section.red)


def backward_configs(configs: Sequence[BenchConfig]) -> list[BenchConfig]:
    """Training has unquantized weights, and large batches."""
    most = max(each.name.tokens for each in configs)
    return cells.with_backward(
        [each for each in configs if each.name.tokens == most and not each.case.weight_bits]
    )


class _Night:
    def __init__(self, options: RunOptions, runs: Path) -> None:
        self._options, self._runs, self._started = options, runs, datetime.now(UTC)
        self.folder, self.broken = run_folder(None, self._started, runs), False
        self.marker = self.folder / "unfinished"
        os.environ[NIGHT_VARIABLE] = os.environ.get(NIGHT_VARIABLE) or self.folder.name

    def mark(self, stopped_by: StopReason) -> None:
        """Writes a run that stays only if the night does not end, so that a killed night is red."""
        save_run(self._record("nightly", self._started, stopped_by), self.marker)

    def run_all(self, plan: Plan) -> None:
        def search(share: float, backward: bool, options: RunOptions) -> int:
            examples, seconds = plan.limits.examples, plan.limits.seconds
            limits = Limits(examples and math.ceil(examples * share), seconds and seconds * share)
            only = arguments.narrowing(plan.only, backward)
            return hunt.hunt(options, limits, seed=None, only=only, saved=(), large=False)

        hunted = self._run("hunt", partial(search, 1 - _BACKWARD_SHARE * plan.backward, False))
        if "device" not in hunted.run.environment:  # the target did not even start
            return
        if plan.backward:
            self._run("hunt", partial(search, _BACKWARD_SHARE, True), 1)
        self._replay()
        if configs := plan.gpu_configs if "gpu" in hunted.run.environment else plan.cpu_configs:
            self._benchmark([*configs, *(backward_configs(configs) if plan.backward else ())], plan)
        if (names := plan.faults) is not None:
            builtin = RunOptions(target="triton", device=self._options.device, workers=self._options.workers)
            self._run(
                "faults",
                lambda options: faults.faults(
                    replace(builtin, out=options.out), names, examples=_FAULT_EXAMPLES, seed=None, save=None
                ),
            )

    def _replay(self) -> None:
        """Tries the case of each open finding again, with the timeout or the contract that it depends on."""
        groups: dict[RunOptions, list[Path]] = defaultdict(list)
        for each in FindingHistories(self._history()).cases_to_replay():
            timeout, contract = each.timeout or self._options.timeout, each.contract or self._options.contract
            if not each.file.exists():
                save_finding(each.finding, each.file)
            groups[replace(self._options, workers=1, timeout=timeout, contract=contract)].append(each.file)

        def run(own: RunOptions, options: RunOptions) -> int:
            return replay.replay(replace(own, out=options.out), groups[own])

        for index, own in enumerate(groups):
            self._run("replay", partial(run, own), index)

    def _benchmark(self, configs: Sequence[BenchConfig], plan: Plan) -> None:
        """Times every config once, then repeats each that looks slower until it is confirmed or cleared."""
        from moehunt.reports.history.series import Series  # slow to import, and only needed here

        def measure(options: RunOptions) -> int:
            settings = Settings(
                device=options.device,
                workers=options.workers,
                timeout=options.timeout or _BENCH_TIMEOUT,
                profile=not repeat,
                sustained=not repeat,
                python=options.python,
            )
            # The peers are repeated too, since the GPU's clocks depend on what else it runs.
            return bench.bench(
                targets, configs, settings, against=None, out=options.out, all_peers=plan.all_peers
            )

        history, watched, targets = self._history(), configs, [self._options.target, *plan.peers]
        for repeat in range(1 + plan.repeats):
            if repeat:
                print(f"\nMeasuring again: {counted(len(configs), 'config')} may be slower", flush=True)
            measured = self._run("bench", measure, repeat)
            history.tonight.stored.append(measured)
            if measured.run.stopped_by == "error":
                return
            own = (each for each in measured.run.timings if each.target == history.target)
            untimed = {each.cell for each in own if each.outcome != "timed"}
            watched = [each for each in watched if each.name not in untimed]
            undecided = set(Series(history).configs_to_repeat())
            if not (configs := [each for each in watched if each.name in undecided]):
                return
            # Each round refines the noise estimate, so a config that was cleared may need another repeat.
            watched = watched if repeat else configs

    def _run(self, command: str, action: Callable[[RunOptions], int], index: int = 0) -> StoredRun:
        """A command that fails is recorded too, or the page would show last night's verdict as tonight's."""
        folder, started = self.folder / (f"{command}-{index + 1}" if index else command), datetime.now(UTC)
        print(f"\n== {folder.name}", flush=True)
        try:
            action(replace(self._options, out=folder))
        except (InvalidInput, InternalError, OSError) as error:
            if command == "hunt" and not (index or folder.exists() or self._has_history()):
                shutil.rmtree(self.folder)
                raise  # more likely a typo than a broken night
            print(f"moehunt: {error}", file=sys.stderr, flush=True)
            self._record_error(command, folder, started, str(error))
        run = load_run(folder)
        if run.stopped_by == "interrupt":
            raise KeyboardInterrupt
        return StoredRun(folder, run)

    def _record_error(self, command: str, folder: Path, started: datetime, reason: str) -> None:
        run = load_run(folder) if (folder / "run.json").exists() else self._record(command, started, "error")
        run.stopped_by, run.notes, self.broken = "error", [reason, *run.notes], True
        write_run(run, folder)

    def _record(self, command: str, started: datetime, stopped_by: StopReason) -> Run:
        run, facts = self._options.new_run(command), provenance(self._options.target, on_gpu=False)
        return structs.replace(run, started=started, stopped_by=stopped_by, environment=facts)

    def _has_history(self) -> bool:
        histories = (each for each in read_history([self._runs])[0] if each.target == self._options.target)
        return sum(len(night.runs) for each in histories for night in each.nights) > 1  # one is the marker

    def _history(self) -> History:
        return read_night(self._runs, self.folder)[0][0]


@app.command("nightly")
def command(
    target: arguments.Target = "triton",
    time: Annotated[str | None, Option(help="Hunt for this long. [default: 20m]")] = None,
    examples: Annotated[int | None, Option(min=1, help="Or for this many cases.")] = None,
    only: arguments.Only = None,
    backward: Annotated[
        bool | None,
        Option(
            help="Give a quarter of the hunt to the backward pass, and time it too. "
            "[default: for triton, without --only]"
        ),
    ] = None,
    bench: Annotated[bool, Option(help="Time the target.")] = True,
    peer: Annotated[list[str] | None, Option(help="Also time this target, for comparison.")] = None,
    all_peers: AllPeers = False,
    shape: BenchOption = None,
    format: BenchOption = None,
    tokens: BenchOption = None,
    routing: BenchOption = None,
    repeats: Annotated[
        int, Option(min=2, max=15, help="The most repeats of a config that looks slower.")
    ] = 15,
    faults: Annotated[
        bool | None, Option(help="Run `moehunt faults` too. [default: if the target is triton]")
    ] = None,
    fault: Annotated[list[str] | None, Option(metavar="NAME", help="Plant only this one.")] = None,
    workers: arguments.Workers = None,
    device: arguments.Device = "auto",
    contract: arguments.Contract = None,
    known: arguments.Known = None,
    timeout: arguments.Timeout = None,
    python: arguments.Python = None,
    runs: Annotated[Path, Option(help="The history.")] = Path(".moehunt", "runs"),
    out: report.Page = None,
    summary: report.Summary = None,
) -> int:
    """Hunt, time the target and plant the faults, then add all to the history and write its page.

    Exit 1: the night is red, as with an open finding or a confirmed slowdown. 2: a part could not run.
    """
    shapes, formats, counts, routings = map(arguments.listed, (shape, format, tokens, routing))
    peers, names = arguments.listed(peer), arguments.listed(fault)
    on_gpu, on_cpu = (
        cells.cells(
            shapes or default_shapes,
            formats or cells.DEFAULT_FORMATS,
            counts or default_counts,
            routings or cells.DEFAULT_ROUTINGS,
        )
        for default_shapes, default_counts in (
            (cells.DEFAULT_SHAPES, cells.DEFAULT_TOKENS),
            (_CPU_SHAPES, _CPU_TOKENS),
        )
    )
    plants = (bool(names) or target == "triton") if faults is None else faults
    plan = Plan(
        limits=Limits(examples, parse_duration("--time", time) or (None if examples else _HUNT_SECONDS)),
        only=only or (),
        backward=(target == "triton" and not only) if backward is None else backward,
        faults=names if plants else None,
        gpu_configs=on_gpu if bench else (),
        cpu_configs=on_cpu if bench else (),
        peers=peers,
        all_peers=all_peers,
        repeats=repeats,
    )
    seconds = parse_duration("--timeout", timeout)
    options = RunOptions(
        target=target,
        device=device,
        workers=workers,
        timeout=seconds,
        contract=contract,
        known=known,
        python=python,
    )
    return nightly(options, plan, runs=runs, out=out, summary=summary)
