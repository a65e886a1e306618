"""`moehunt check`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from moehunt.cases.checkpoints.corruption import check_values
from moehunt.cases.checkpoints.read import first_layer, locate, read_layer
from moehunt.cases.fields import describe
from moehunt.harness.cli.arguments import (
    Device,
    Out,
    Python,
    TargetOption,
    Timeout,
)
from moehunt.harness.cli.running import ProgressBar, exit_code, running
from moehunt.harness.config.options import RunOptions, parse_duration
from moehunt.harness.config.table import find_settings
from moehunt.harness.hunt.baseline import Baseline
from moehunt.harness.hunt.engine import Limits
from moehunt.harness.hunt.schedule.real_layers import case_of, tasks_for
from moehunt.harness.ops.layer.recorded import against_record
from moehunt.reports.records.findings import Finding, Source

app = Typer(add_completion=False, rich_markup_mode=None)


def check(setup: RunOptions, checkpoint: str, *, layer: int | None, expect: Path | None) -> int:
    folder = locate(checkpoint, layer)
    layer = first_layer(folder) if layer is None else layer
    stored = read_layer(folder, layer)
    check_values(stored)
    case = case_of(folder, stored)
    source = Source(str(folder.resolve()) if Path(checkpoint).is_dir() else checkpoint, layer)
    print(f"layer {layer} of {checkpoint}: {describe(case).partition(', ')[2]}")
    records = [] if expect is None else list(against_record(stored, expect))
    # It has no --contract, but a rounding that is pinned is no finding here either.
    setup = replace(setup, contract=setup.contract or find_settings(Path.cwd()).contract_of(setup.target))
    with running("check", setup, Baseline.of(setup.target, setup.contract)) as engine:
        for index, (line, failure) in enumerate(records):
            print(line)
            if failure is not None:
                engine.triage.keep(
                    Finding(id=f"expected-{index + 1}", failure=failure, case=case, source=source),
                    replayable=False,
                )
        tasks, notes = tasks_for(case, source, engine.pool.info, engine.spaces)
        engine.run.notes += notes
        with ProgressBar(engine, Limits(examples=len(tasks))) as bar:
            engine.work(tasks, Limits(), bar.update)
    return exit_code(engine.run)


@app.command("check")
def command(
    checkpoint: Annotated[str, Argument(help="A folder, or a model's id on the Hugging Face Hub.")],
    layer: Annotated[int | None, Option(min=0, help="[default: the first MoE layer]")] = None,
    target: TargetOption = "triton",
    expect: Annotated[
        Path | None, Option(help="Also hold the reference to this file's input and output.")
    ] = None,
    device: Device = "auto",
    timeout: Timeout = None,
    python: Python = None,
    out: Out = None,
) -> int:
    """Put one layer of a real checkpoint through the target and the reference."""

    setup = RunOptions(
        target=target,
        device=device,
        workers=1,
        timeout=parse_duration("--timeout", timeout),
        out=out,
        python=python,
    )
    return check(setup, checkpoint, layer=layer, expect=expect)
