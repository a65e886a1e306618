"""`moehunt bench`."""

import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from time import monotonic
from typing import Annotated

from typer import Argument, Option, Typer

from moehunt.cases import benchmarks
from moehunt.cases.benchmarks import BenchConfig
from moehunt.cases.errors import InvalidInput
from moehunt.cases.stage_benchmarks import STAGES
from moehunt.harness.bench.benchmark import Benchmark, Settings
from moehunt.harness.bench.results import Results
from moehunt.harness.cli.common.arguments import (
    MODEL,
    Device,
    Formats,
    Out,
    Python,
    Shapes,
    Tokens,
    Tp,
    listed,
)
from moehunt.harness.cli.common.running import exit_code
from moehunt.harness.config.options import RunOptions, parse_duration
from moehunt.harness.jobs import InternalError, TargetInfo, check_device_name
from moehunt.harness.provenance import provenance
from moehunt.harness.targets import registry
from moehunt.harness.targets.resolve import split_name
from moehunt.harness.workers.environment import missing_modules
from moehunt.reports.folder import claim_folder, write_run, write_unfinished
from moehunt.reports.records.run import Run, load_run
from moehunt.reports.render import text
from moehunt.reports.render.timing_text import timing_lines
from moehunt.reports.speed import hold_against

app = Typer(add_completion=False, rich_markup_mode=None)


def bench(
    targets: Sequence[str],
    configs: Sequence[BenchConfig],
    settings: Settings,
    *,
    against: Path | None,
    out: Path | None,
    all_peers: bool = False,
) -> int:
    """Times each target on each config, and returns the exit code. However it ends, the results are kept.

    Args:
        targets: their names. The others are compared with the first.
        configs: what to time them on.
        settings: how to run.
        against: an earlier run's folder, to find slowdowns.
        out: the run's folder. By default a new one.
        all_peers: add those of `registry.PEERS` that are installed.
    """
    check_device_name(settings.device)
    for target in targets:
        split_name(target)
    installed, missing = _peers(settings.python) if all_peers else ([], [])
    results, started = Results(list(dict.fromkeys([*targets, *installed])), configs), monotonic()
    earlier = None if against is None else load_run(against.parent if against.name == "run.json" else against)
    _check_comparable(earlier, against, results, any_op=settings.infer_ops)
    timeout = None if settings.timeout == _TIMEOUT_SECONDS else settings.timeout
    run = RunOptions(
        target=" ".join(results.targets), device=settings.device, timeout=timeout, python=settings.python
    ).new_run("bench")
    run.environment = provenance(targets[0], on_gpu=False)
    run.notes += [f"{name} was not timed: {registry.shipped()[name].install_command}" for name in missing]

    def on_progress(line: str) -> None:
        print(f"{monotonic() - started:6.1f} s  {line}\n", end="", file=sys.stderr, flush=True)

    def on_start(machine: TargetInfo) -> None:
        run.environment = machine.environment | provenance(targets[0], on_gpu=machine.device != "cpu")
        _check_comparable(earlier, against, results, any_op=False)
        if earlier is not None and _hardware(earlier) != _hardware(run):
            raise InvalidInput(
                f"--against: that run is from {_hardware(earlier)}, and this is {_hardware(run)}"
            )
        write_unfinished(run, folder)  # now with the device

    def on_results() -> None:
        run.timings, run.seconds = results.timings, monotonic() - started
        write_unfinished(run, folder)  # for a run that gets killed

    with claim_folder(run, out) as folder, tempfile.TemporaryDirectory(prefix="moehunt-") as scratch:
        benchmark = Benchmark(results, settings, Path(scratch), on_progress, on_start, on_results)
        try:
            benchmark.run()
        except KeyboardInterrupt:
            run.stopped_by = "interrupt"
        except BaseException:
            run.stopped_by = "error"
            raise
        finally:
            run.timings, run.seconds = results.timings, monotonic() - started
            if benchmark.faults or benchmark.unimportable:
                run.stopped_by = "error"
            if run.stopped_by != "error" or any(each.outcome == "timed" for each in run.timings):
                _finish(run, benchmark, earlier, folder)
        if benchmark.unimportable:
            raise InvalidInput(next(iter(benchmark.unimportable.values())))
        if benchmark.faults:
            raise InternalError(benchmark.faults[0])
    return exit_code(run)


def _peers(python: Path | None) -> tuple[list[str], list[str]]:
    """Those that are installed where the targets run, and the others."""
    adapters = {name: registry.shipped()[name] for name in registry.PEERS}
    packages = {each for adapter in adapters.values() for each in (*adapter.packages, *adapter.also_needs)}
    if python:
        absent = missing_modules(python, [each.module for each in packages])
    else:
        absent = [each.module for each in packages if not each.is_installed()]
    installed = [
        name for name in adapters if adapters[name].installed(lambda each: each.module not in absent)
    ]
    return installed, [name for name in adapters if name not in installed]


def _check_comparable(earlier: Run | None, path: Path | None, results: Results, *, any_op: bool) -> None:
    """`any_op` is for the time when the targets' ops are not yet known."""
    if earlier is None:
        return
    timed = {
        (each.cell._replace(op="layer") if any_op else each.cell, each.target)
        for each in earlier.timings
        if each.outcome == "timed"
    }
    if timed.isdisjoint((each.name, target) for each in results.configs for target in results.targets):
        raise InvalidInput(f"--against: {path} timed none of these targets on any of these configs")


def _hardware(run: Run) -> str:
    facts = run.environment
    return facts.get("gpu") or f"{facts.get('processor')} with {facts.get('threads')} threads"


def _finish(run: Run, benchmark: Benchmark, earlier: Run | None, folder: Path) -> None:
    run.notes += benchmark.notes
    if benchmark.roofline is not None:
        run.environment |= benchmark.roofline.environment
        run.notes.append(
            f"{_hardware(run)}: " + ", ".join(map(" ".join, benchmark.roofline.environment.items()))
        )
        for timing in run.timings:
            timing.floor = benchmark.roofline.floor(timing) if timing.outcome == "timed" else None
    if earlier is not None:
        hold_against(run.timings, earlier.timings)
    run.counts.judged = sum(each.outcome != "refused" for each in run.timings)
    run.counts.failed = sum(each.outcome == "failed" for each in run.timings)
    run.counts.passed_with_tokens = sum(each.outcome == "timed" and each.tokens > 0 for each in run.timings)
    run.counts.refused = len(run.timings) - run.counts.judged
    print(*timing_lines(run.timings), *text.summary(run), sep="\n", flush=True)
    write_run(run, folder)
    print(f"report: {folder / 'report.html'}", flush=True)


_TIMEOUT_SECONDS = 600.0  # a first call may compile for minutes
AllPeers = Annotated[
    bool, Option("--all-peers", help=f"Also time those that are installed of {', '.join(registry.PEERS)}.")
]


@app.command("bench")
def command(
    targets: Annotated[
        list[str] | None,
        Argument(
            help="Names from `moehunt targets`, or your own file.py:name. "
            "The others are compared with the first. [default: triton]"
        ),
    ] = None,
    all_peers: AllPeers = False,
    shape: Shapes = None,
    model: Annotated[str | None, Option(help=f"In place of --shape and --format: {MODEL}")] = None,
    tp: Tp = 1,
    format: Formats = None,
    tokens: Tokens = None,
    routing: Annotated[list[str] | None, Option(help="even, skewed or grouped. [default: even]")] = None,
    op: Annotated[
        list[str] | None,
        Option(
            help=f"layer, or its stages: {', '.join(STAGES)}. "
            "[default: the first target's layer, or else its stages]"
        ),
    ] = None,
    backward: Annotated[
        bool,
        Option("--backward", help="Time a forward and a backward pass together, with the gradients judged."),
    ] = False,
    against: Annotated[
        Path | None, Option(metavar="RUN", help="An earlier run's folder. A confirmed slowdown is exit 1.")
    ] = None,
    sustained: Annotated[bool, Option(help="Also time the calls with no pause between them.")] = True,
    profile: Annotated[bool, Option(help="Also take each GPU kernel's time.")] = True,
    workers: Annotated[
        int | None,
        Option(min=1, max=256, help="Layers to prepare at once. [default: as cores and memory allow]"),
    ] = None,
    device: Device = "auto",
    timeout: Annotated[
        str | None, Option(help="One call that takes longer is a hang. [default: 10m]")
    ] = None,
    python: Python = None,
    out: Out = None,
) -> int:
    """Judge targets on real model shapes, then time them side by side.

    --shape, --format, --tokens, --routing and --op take several values, with commas between them or repeated.
    """
    if model is not None:
        if shape or format:
            raise InvalidInput("--model decides the shape and the format; leave out --shape and --format")
        shape, format = [model], [benchmarks.MODEL_FORMAT]
    chosen = benchmarks.cells(
        listed(shape) or benchmarks.DEFAULT_SHAPES,
        listed(format) or benchmarks.DEFAULT_FORMATS,
        listed(tokens) or benchmarks.DEFAULT_TOKENS,
        listed(routing) or benchmarks.DEFAULT_ROUTINGS,
        tp,
    )
    seconds = parse_duration("--timeout", timeout) or _TIMEOUT_SECONDS
    settings = Settings(
        device=device,
        workers=workers,
        timeout=seconds,
        profile=profile,
        sustained=sustained,
        python=python,
        infer_ops=not op,
    )
    chosen = benchmarks.of_ops(
        benchmarks.with_backward(chosen) if backward else chosen, listed(op) or ["layer"]
    )
    return bench(targets or ["triton"], chosen, settings, against=against, out=out, all_peers=all_peers)
