"""The command that measures speed."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from moehunt.harness.cli.arguments import Device, Formats, Out, Shapes, Tokens, Tp, listed

app = Typer()

_TIMEOUT_SECONDS = 600.0  # a first call may compile for minutes


@app.command()
def bench(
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
    from moehunt.harness.bench import cells
    from moehunt.harness.bench.meet import Settings
    from moehunt.harness.commands import bench
    from moehunt.harness.commands.options import parse_duration

    chosen = cells.cells(
        listed(shape) or cells.DEFAULT_SHAPES,
        listed(format) or cells.DEFAULT_FORMATS,
        listed(tokens) or cells.DEFAULT_TOKENS,
        listed(routing) or cells.DEFAULT_ROUTINGS,
        tp,
    )
    seconds = parse_duration("--timeout", timeout) or _TIMEOUT_SECONDS
    settings = Settings(device=device, workers=workers, timeout=seconds, profile=profile)
    return bench.bench(targets or ["triton"], chosen, settings, against=against, out=out)
