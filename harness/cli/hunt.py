"""`moehunt hunt`."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Option, Typer

from moehunt.cases.errors import InvalidInput
from moehunt.cases.models.find import Model, find_model
from moehunt.harness.cli.common import arguments as args
from moehunt.harness.cli.common.running import exit_code, running, show, with_progress
from moehunt.harness.config.options import RunOptions, choose_seed, parse_duration, parse_shard
from moehunt.harness.hunt import session
from moehunt.harness.hunt.baseline import Baseline
from moehunt.harness.hunt.engine import Limits
from moehunt.harness.hunt.schedule.shards import shard_of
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
    if not large and limits == Limits():
        limits = session.DEFAULT_LIMITS
    if limits.examples and options.shard:
        limits = replace(limits, examples=len(shard_of(options.shard, range(limits.examples), "--examples")))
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
    examples: Annotated[int | None, Option(min=1, help="Stop after judging this many cases.")] = None,
    time: Annotated[
        str | None, Option(help="Stop after this long, as in 90s or 5m. [default: a minute]")
    ] = None,
    seed: args.Seed = None,
    workers: args.Workers = None,
    device: args.Device = "auto",
    only: args.Only = None,
    cases: Annotated[list[Path] | None, Option(help="Saved cases of your own, to run first.")] = None,
    large: Annotated[bool, Option("--large", help="Instead, a few cases past 2^31 elements.")] = False,
    model: Annotated[str | None, Option(help=f"Instead, only this model's layer: {args.MODEL}")] = None,
    tp: Annotated[int, Option(min=1, max=64, help="With --model: judge one of so many ranks' share.")] = 1,
    ep: Annotated[int, Option(min=1, max=64, help="With --model: the expert-parallel size.")] = 1,
    contract: args.Contract = None,
    known: args.Known = None,
    timeout: args.Timeout = None,
    python: args.Python = None,
    ray: args.Ray = None,
    shard: args.Shard = None,
    out: args.Out = None,
) -> int:
    """Generate cases, judge them, and shrink and save what fails."""
    if model is None and (tp > 1 or ep > 1):
        raise InvalidInput("--tp and --ep need --model; without it, use --only tp_size=N or ep_size=N")
    if model is not None and large:
        raise InvalidInput("--model and --large exclude each other")
    layer = None if model is None else find_model(model).on_ranks(tp, ep)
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
    return hunt(options, limits, seed=seed, only=only or (), saved=cases or (), large=large, model=layer)
