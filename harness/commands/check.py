"""`moehunt check`."""

from dataclasses import replace
from pathlib import Path

from moehunt.cases.checkpoint import first_layer, locate, read_layer
from moehunt.cases.damage import check_values
from moehunt.cases.dimensions import describe
from moehunt.harness.commands.options import Setup
from moehunt.harness.commands.running import ProgressBar, exit_code, running
from moehunt.harness.hunt.engine import Limits
from moehunt.harness.hunt.real_layers import case_of, tasks_for
from moehunt.harness.hunt.terms import Terms
from moehunt.harness.judge.recorded import against_record
from moehunt.harness.settings.table import find_settings
from moehunt.reports.findings import Finding, Source


def check(setup: Setup, checkpoint: str, *, layer: int | None, expect: Path | None) -> int:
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
    with running("check", setup, Terms.of(setup.target, setup.contract)) as engine:
        for index, (line, failure) in enumerate(records):
            print(line)
            if failure is not None:
                engine.triage.keep(
                    Finding(id=f"expected-{index + 1}", failure=failure, case=case, source=source),
                    replayable=False,
                )
        tasks, notes = tasks_for(case, source, engine.pool.description, engine.spaces)
        engine.run.notes += notes
        with ProgressBar(engine, Limits(examples=len(tasks))) as bar:
            engine.work(tasks, Limits(), bar.update)
    return exit_code(engine.run)
