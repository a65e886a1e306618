"""`moehunt faults`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from moehunt.cases.errors import InvalidInput
from moehunt.harness.cli.common import arguments as args
from moehunt.harness.cli.common.running import exit_code, running
from moehunt.harness.config.options import RunOptions, choose_seed, parse_shard
from moehunt.harness.faults.planting import faults_named, unplantable
from moehunt.harness.faults.scoring import score_faults
from moehunt.harness.hunt.baseline import Baseline
from moehunt.reports.folder import write_unfinished
from moehunt.reports.records.findings import save_finding
from moehunt.reports.render.text import fault_text

app = Typer(add_completion=False, rich_markup_mode=None)


def faults(
    options: RunOptions,
    names: Sequence[str],
    *,
    examples: int,
    seed: int | None,
    save: Path | None,
    shrink: bool = True,
) -> int:
    """Run `score_faults` in the terminal, and return the exit code. Shrunk cases go to the folder `save`."""
    chosen, seed = faults_named(names), choose_seed(seed, options.shard)
    with running("faults", options, Baseline(), seed=seed) as engine:
        for result in score_faults(engine.pool, engine.run, chosen, examples, seed, shrink=shrink):
            print(fault_text(result), end="\n\n", flush=True)
            if result.finding is not None:
                file = (save or engine.folder / "findings") / f"{result.name}.json"
                save_finding(result.finding, file, note=result.bug)
            write_unfinished(engine.run, engine.folder)
        for name, reason in () if names else unplantable().items():
            print(f"{name}: cannot be planted. {reason}")
    return exit_code(engine.run)


@app.command("faults")
def command(
    names: Annotated[list[str] | None, Argument(help="Only these faults.")] = None,
    examples: Annotated[int, Option(min=1, help="A fault that survives this many cases is missed.")] = 500,
    seed: args.Seed = None,
    workers: args.Workers = None,
    device: args.Device = "auto",
    save: Annotated[Path | None, Option(help="Keep each fault's shrunk case in this folder.")] = None,
    shrink: Annotated[
        bool, Option(help="Shrink and explain each catch, which takes most of the time.")
    ] = True,
    ray: args.Ray = None,
    shard: args.Shard = None,
    out: args.Out = None,
) -> int:
    """Plant known bugs in a copy of the built-in kernels, and show which the hunt catches."""
    if save and not shrink:
        raise InvalidInput("--save keeps shrunk cases, so it cannot go with --no-shrink")
    options = RunOptions(
        target="triton", device=device, workers=workers, out=out, ray=ray, shard=parse_shard(shard)
    )
    return faults(options, names or (), examples=examples, seed=seed, save=save, shrink=shrink)
