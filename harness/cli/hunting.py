"""The commands that judge results."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from moehunt.harness.cli.arguments import (
    Contract,
    Device,
    Known,
    Only,
    Out,
    Python,
    Ray,
    Seed,
    Shard,
    Target,
    TargetOption,
    Timeout,
    Workers,
)

app = Typer()


@app.command()
def hunt(
    target: Target = "triton",
    examples: Annotated[int | None, Option(min=1, help="Stop after judging this many cases.")] = None,
    time: Annotated[
        str | None, Option(help="Stop after this long, as in 90s or 5m. [default: a minute]")
    ] = None,
    seed: Seed = None,
    workers: Workers = None,
    device: Device = "auto",
    only: Only = None,
    cases: Annotated[list[Path] | None, Option(help="Saved cases of your own, to run first.")] = None,
    large: Annotated[bool, Option("--large", help="Instead, a few cases past 2^31 elements.")] = False,
    contract: Contract = None,
    known: Known = None,
    timeout: Timeout = None,
    python: Python = None,
    ray: Ray = None,
    shard: Shard = None,
    out: Out = None,
) -> int:
    """Generate cases, judge them, and shrink and save what fails."""
    from moehunt.harness.commands import hunt
    from moehunt.harness.commands.options import Setup, parse_duration, parse_shard
    from moehunt.harness.hunt.engine import Limits

    setup = Setup(
        target=target,
        device=device,
        workers=workers or (2 if large and not ray else None),
        timeout=parse_duration("--timeout", timeout),
        out=out,
        contract=contract,
        known=known,
        python=python,
        ray=ray,
        shard=parse_shard(shard),
    )
    limits = Limits(examples, parse_duration("--time", time))
    return hunt.hunt(setup, limits, seed=seed, only=only or (), saved=cases or (), large=large)


@app.command()
def check(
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
    from moehunt.harness.commands import check
    from moehunt.harness.commands.options import Setup, parse_duration

    setup = Setup(
        target=target,
        device=device,
        workers=1,
        timeout=parse_duration("--timeout", timeout),
        out=out,
        python=python,
    )
    return check.check(setup, checkpoint, layer=layer, expect=expect)


@app.command()
def fingerprint(
    target: Target = "triton",
    pin: Annotated[
        bool, Option("--pin", help="Write the contract that later hunts hold the target to.")
    ] = False,
    workers: Workers = None,
    device: Device = "auto",
    only: Only = None,
    contract: Contract = None,
    known: Known = None,
    timeout: Timeout = None,
    python: Python = None,
    out: Out = None,
) -> int:
    """Read from its outputs where the target rounds, on each code path."""
    from moehunt.harness.commands import fingerprint
    from moehunt.harness.commands.options import Setup, parse_duration

    seconds = parse_duration("--timeout", timeout)
    setup = Setup(
        target=target,
        device=device,
        workers=workers,
        timeout=seconds,
        out=out,
        contract=contract,
        known=known,
        python=python,
    )
    return fingerprint.fingerprint(setup, only=only or (), pin=pin)


@app.command()
def accept(
    finding: Annotated[Path, Argument(help="A finding's case file.")],
    reason: Annotated[str, Option(help="Why it is accepted.")],
    target: TargetOption = "triton",
    known: Known = None,
) -> int:
    """Add a finding to the known ones, which are shown but do not fail a run."""
    from moehunt.harness.commands import accept

    return accept.accept(finding, target=target, reason=reason, known=known)


@app.command()
def faults(
    names: Annotated[list[str] | None, Argument(help="Only these faults.")] = None,
    examples: Annotated[int, Option(min=1, help="A fault that survives this many cases is missed.")] = 500,
    seed: Seed = None,
    workers: Workers = None,
    device: Device = "auto",
    save: Annotated[Path | None, Option(help="Keep each fault's shrunk case in this folder.")] = None,
    ray: Ray = None,
    shard: Shard = None,
    out: Out = None,
) -> int:
    """Plant known bugs in a copy of the built-in kernels, and show which the hunt catches."""
    from moehunt.harness.commands import faults
    from moehunt.harness.commands.options import Setup, parse_shard

    setup = Setup(target="triton", device=device, workers=workers, out=out, ray=ray, shard=parse_shard(shard))
    return faults.faults(setup, names or (), examples=examples, seed=seed, save=save)
