"""`moehunt hunt`."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from typer import Typer

from moehunt.cases.models.find import Model
from moehunt.harness.cli.common import arguments as args
from moehunt.harness.cli.common.running import exit_code, running, show, with_progress
from moehunt.harness.config.options import RunOptions, choose_seed, parse_duration, parse_shard
from moehunt.harness.hunt import session
from moehunt.harness.hunt.baseline import Baseline
from moehunt.harness.hunt.engine import Limits
from moehunt.reports.records.findings import case_files, load_case

app = Typer(add_completion=False, rich_markup_mode=None)


def hunt(
    options: RunOptions,
    limits: Limits,
    *,
    seed: int | None,
    only: Sequence[str],
    saved: Sequence[Path],
    large: bool,
    model: Model | None = None,
) -> int:
    """Run a hunt in the terminal, and return the exit code. `saved` has case files or folders."""
    seed = choose_seed(seed, options.shard)
    limits = session.hunt_limits(limits, options.shard, large=large)
    cases = {file: load_case(file) for path in saved for file in case_files(path)}
    baseline = Baseline.of(options.target, options.contract, options.known)
    with running("hunt", replace(options, only=only), baseline, seed=seed, limits=limits) as engine:
        if model:
            if cases:
                engine.note(f"{len(cases)} of --cases not run: --model runs only the model's layer")
            events = session.hunt_model(engine, limits, seed, only, model)
        else:
            events = session.hunt(engine, limits, seed, only, cases, large)
        show(with_progress(events, limits))
    return exit_code(engine.run)


@app.command("hunt")
def command(
    target: args.Target = "triton",
    examples: args.Examples = None,
    time: args.Time = None,
    seed: args.Seed = None,
    workers: args.Workers = None,
    device: args.Device = "auto",
    only: args.Only = None,
    backward: args.Backward = False,
    cases: args.Cases = None,
    large: args.Large = False,
    model: args.Model = None,
    tp: args.ModelTp = 1,
    ep: args.ModelEp = 1,
    contract: args.Contract = None,
    known: args.Known = None,
    timeout: args.Timeout = None,
    python: args.Python = None,
    ray: args.Ray = None,
    shard: args.Shard = None,
    out: args.Out = None,
) -> int:
    """Generate cases, judge them, and shrink and save what fails."""
    layer = args.chosen_model(model, tp, ep, large=large)
    if not workers and not ray:
        workers = layer.workers if layer else 2 if large else None
    options = RunOptions(
        target=target,
        device=device,
        workers=workers,
        timeout=parse_duration("--timeout", timeout),
        out=out,
        contract=contract,
        known=known,
        python=python,
        ray=ray,
        shard=parse_shard(shard),
    )
    limits = Limits(examples, parse_duration("--time", time))
    return hunt(
        options,
        limits,
        seed=seed,
        only=args.narrowing(only, backward),
        saved=cases or (),
        large=large,
        model=layer,
    )
