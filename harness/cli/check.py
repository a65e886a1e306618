"""`moehunt check`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from moehunt.cases.checkpoints.corruption import check_values
from moehunt.cases.checkpoints.read import first_layer, locate, read_layer
from moehunt.cases.errors import InvalidInput
from moehunt.cases.fields import describe
from moehunt.harness.cli.common import arguments as args
from moehunt.harness.cli.common.running import exit_code, running, show, with_progress
from moehunt.harness.config.options import RunOptions, parse_duration
from moehunt.harness.config.table import find_settings
from moehunt.harness.hunt.baseline import Baseline
from moehunt.harness.hunt.engine import Limits
from moehunt.harness.hunt.schedule.real_layers import case_of, on_backends, tasks_for
from moehunt.harness.hunt.session import LOADER_NOTE
from moehunt.harness.hunt.tasks import require_layer
from moehunt.harness.ops.layer.recorded import against_record
from moehunt.reports.records.findings import Finding, Source

app = Typer(add_completion=False, rich_markup_mode=None)


@app.command("check")
def command(
    checkpoint: Annotated[str, Argument(help="A folder, or a model's id on the Hugging Face Hub.")],
    layer: Annotated[int | None, Option(min=0, help="[default: the first MoE layer]")] = None,
    target: args.TargetOption = "triton",
    expect: Annotated[
        Path | None, Option(help="Also compare the reference with this file's input and output.")
    ] = None,
    backend: Annotated[
        str | None, Option(help="Values of the target's backend knob, with commas between them, or all.")
    ] = None,
    backward: args.Backward = False,
    device: args.Device = "auto",
    timeout: args.Timeout = None,
    python: args.Python = None,
    out: args.Out = None,
) -> int:
    """Put one layer of a real checkpoint through the target and the reference."""
    seconds = parse_duration("--timeout", timeout)
    folder = locate(checkpoint, layer)
    layer = first_layer(folder) if layer is None else layer
    stored = read_layer(folder, layer)
    check_values(stored)
    case = case_of(folder, stored)
    if backward and case.input_quant:
        raise InvalidInput(
            f"--backward: this layer quantizes its inputs ({case.input_quant}), which has no gradient"
        )
    source = Source(str(folder.resolve()) if Path(checkpoint).is_dir() else checkpoint, layer)
    print(f"layer {layer} of {checkpoint}: {describe(case).partition(', ')[2]}")
    comparisons = [] if expect is None else list(against_record(stored, expect))
    # This command has no --contract, but a rounding that the settings' contract pins is no finding here.
    contract = find_settings(Path.cwd()).contract_of(target)
    options = RunOptions(
        target=target, device=device, workers=1, timeout=seconds, out=out, contract=contract, python=python
    )
    with running("check", options, Baseline.of(target, contract)) as engine:
        require_layer(engine.spaces, "check")
        for number, (line, failure) in enumerate(comparisons, 1):
            print(line)
            if failure is not None:
                finding = Finding(id=f"expected-{number}", failure=failure, case=case, source=source)
                engine.add_finding(finding, save=False)
                show(engine.events())
        tasks, notes = tasks_for(case.replace(backward=backward), source, engine.info, engine.spaces)
        tasks = on_backends(tasks, backend, engine.spaces) if backend else tasks
        if backward and any(task.case.family for task in tasks):
            notes.append(LOADER_NOTE)
        for note in notes:
            engine.note(note)
        show(with_progress(engine.execute(tasks, Limits()), Limits(examples=len(tasks))))
    return exit_code(engine.run)
