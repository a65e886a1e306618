"""The command that searches the built-in kernels' tiles."""

from pathlib import Path
from typing import Annotated

from typer import Option, Typer

from moehunt.harness.cli.arguments import Device, Formats, Shapes, Tokens, Tp, listed

app = Typer()


@app.command()
def tune(
    shape: Shapes = None,
    tp: Tp = 1,
    format: Formats = None,
    tokens: Tokens = None,
    time: Annotated[str | None, Option(help="Stop after this long. [default: when no tile gains]")] = None,
    workers: Annotated[
        int | None, Option(min=1, max=256, help="Compiling processes. [default: all cores but one]")
    ] = None,
    device: Device = "auto",
    table: Annotated[
        Path | None,
        Option(help="The table to add to. [default: $MOEHUNT_TILES, or ~/.config/moehunt/tiles.json]"),
    ] = None,
) -> int:
    """Search the built-in kernels' tiles on this GPU, and write the table that the layer reads."""
    from moehunt.harness.bench import cells
    from moehunt.harness.commands import tune
    from moehunt.harness.commands.options import parse_duration

    chosen = cells.cells(
        listed(shape) or cells.DEFAULT_SHAPES,
        listed(format) or cells.DEFAULT_FORMATS,
        listed(tokens) or cells.DEFAULT_TOKENS,
        tp_size=tp,
    )
    return tune.tune(
        chosen, device=device, workers=workers, seconds=parse_duration("--time", time), table=table
    )
