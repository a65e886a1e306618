"""The commands that read and add to the history."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from moehunt.harness.cli.arguments import Contract, Device, Known, Only, Target, Timeout, Workers, listed

app = Typer()

Page = Annotated[Path | None, Option(help="The page, or a folder for it. [default: .moehunt/report.html]")]
Summary = Annotated[Path | None, Option(help="Append the verdict to this file, as Markdown.")]
Cells = Annotated[list[str] | None, Option(help="As for `moehunt bench`.")]

_NIGHT_SECONDS = 20 * 60
_CPU_SHAPES, _CPU_TOKENS = ("16x4x512x256",), (1, 16, 128)  # a real model's would take a CPU hours


@app.command()
def report(
    runs: Annotated[
        list[Path] | None, Argument(help="Folders of runs, at any depth. [default: .moehunt/runs]")
    ] = None,
    out: Page = None,
    summary: Summary = None,
) -> int:
    """Write one offline page from the stored runs: the last night's verdict, and the history."""
    from moehunt.harness.commands import report

    return report.report(runs or (), out=out, summary=summary)


@app.command()
def nightly(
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
    """Hunt with a new seed, time the target, plant the faults, add all to the history and write its page.

    Exit 1: a finding that is not a known one, or a confirmed slowdown. 2: a part could not run.
    """
    from moehunt.harness.bench import cells
    from moehunt.harness.commands import nightly
    from moehunt.harness.commands.options import Setup, parse_duration
    from moehunt.harness.hunt.engine import Limits

    shapes, formats, counts, routings, peers, names = map(
        listed, (shape, format, tokens, routing, peer, fault)
    )
    on_gpu, on_cpu = (
        cells.cells(
            shapes or usual_shapes,
            formats or cells.DEFAULT_FORMATS,
            counts or usual_counts,
            routings or cells.DEFAULT_ROUTINGS,
        )
        for usual_shapes, usual_counts in (
            (cells.DEFAULT_SHAPES, cells.DEFAULT_TOKENS),
            (_CPU_SHAPES, _CPU_TOKENS),
        )
    )
    plants = (bool(names) or target == "triton") if faults is None else faults
    plan = nightly.Plan(
        limits=Limits(examples, parse_duration("--time", time) or (None if examples else _NIGHT_SECONDS)),
        only=only or (),
        faults=names if plants else None,
        gpu_cells=on_gpu if bench else (),
        cpu_cells=on_cpu if bench else (),
        peers=peers,
        repeats=repeats,
    )
    seconds = parse_duration("--timeout", timeout)
    setup = Setup(
        target=target, device=device, workers=workers, timeout=seconds, contract=contract, known=known
    )
    return nightly.nightly(setup, plan, runs=runs, out=out, summary=summary)
