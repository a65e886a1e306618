"""`moehunt describe`. It does not import torch."""

from typing import Annotated

from typer import Argument, Option, Typer

from moehunt.cases.checkpoints.summary import summarize

app = Typer(add_completion=False, rich_markup_mode=None)


@app.command("describe")
def command(
    model: Annotated[str, Argument(help="A config.json, or a folder or a hub id that has one.")],
    json: Annotated[bool, Option("--json", help="Print the case fields as one object.")] = False,
) -> int:
    """Say how a model's MoE layers are read: sizes, routing, activation and quantization."""
    summary = summarize(model)
    print(summary.as_json() if json else summary.as_text())
    return 0
