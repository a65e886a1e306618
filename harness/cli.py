"""The `moehunt` command. Each command imports its own code, so that `--help` stays quick."""

import signal
import sys
from pathlib import Path
from typing import Annotated, NoReturn

import typer
from typer import Argument, Option

app = typer.Typer(
    help="A differential tester and regression hunter for fused Mixture-of-Experts layers.\n\n"
    "Exit 0: nothing found. 1: findings. 2: wrong usage, bad input or a fault of moehunt's own.",
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

_TARGET = "triton, transformers, vllm, or your own: file.py:name or package.module:name."
Target = Annotated[str, Argument(help=_TARGET)]
TargetOption = Annotated[str, Option(help=_TARGET)]
Device = Annotated[str, Option(help="cpu, cuda or cuda:N; auto takes a GPU if there is one.")]
Workers = Annotated[
    int | None, Option(min=1, max=256, help="Worker processes. [default: one a core, up to 16]")
]
Timeout = Annotated[
    str | None, Option(help="One call that takes longer is a hang. [default: 30s; 3m on a GPU]")
]
Out = Annotated[Path | None, Option(help="The run's folder. [default: a new one under .moehunt/runs]")]
Only = Annotated[
    list[str] | None, Option(metavar="KEY=VALUE", help="Only such cases, as in dtype=bf16,fp16.")
]
Contract = Annotated[Path | None, Option(help="The pinned contract. [default: the target's .contract.json]")]
Known = Annotated[Path | None, Option(help="The known findings. [default: the target's .known.json]")]
Seed = Annotated[int | None, Option(min=0, max=2**63 - 1, help="The same seed draws the same cases.")]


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
    out: Out = None,
) -> int:
    """Generate cases, judge them, and shrink and save what fails."""
    from moehunt.harness.commands import hunt
    from moehunt.harness.commands.options import Setup, parse_duration
    from moehunt.harness.hunt.engine import Limits

    setup = Setup(
        target=target,
        device=device,
        workers=workers or (2 if large else None),
        timeout=parse_duration("--timeout", timeout),
        out=out,
        contract=contract,
        known=known,
    )
    limits = Limits(examples, parse_duration("--time", time))
    return hunt.hunt(setup, limits, seed=seed, only=only or (), saved=cases or (), large=large)


@app.command()
def replay(
    cases: Annotated[list[Path], Argument(help="Case files, folders of them, or a run's folder.")],
    target: TargetOption = "triton",
    device: Device = "auto",
    contract: Contract = None,
    timeout: Timeout = None,
    out: Out = None,
) -> int:
    """Rerun saved cases: fixed, or still failing."""
    from moehunt.harness.commands import replay
    from moehunt.harness.commands.options import Setup, parse_duration

    seconds = parse_duration("--timeout", timeout)
    return replay.replay(
        Setup(target=target, device=device, workers=1, timeout=seconds, out=out, contract=contract), cases
    )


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
    out: Out = None,
) -> int:
    """Put one layer of a real checkpoint through the target and the reference."""
    from moehunt.harness.commands import check
    from moehunt.harness.commands.options import Setup, parse_duration

    setup = Setup(
        target=target, device=device, workers=1, timeout=parse_duration("--timeout", timeout), out=out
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
    out: Out = None,
) -> int:
    """Plant known bugs in a copy of the built-in kernels, and show which the hunt catches."""
    from moehunt.harness.commands import faults
    from moehunt.harness.commands.options import Setup

    setup = Setup(target="triton", device=device, workers=workers, out=out)
    return faults.faults(setup, names or (), examples=examples, seed=seed, save=save)


def main() -> NoReturn:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # a CI job's timeout keeps the findings too
    try:
        sys.exit(app(sys.argv[1:] or ["--help"], prog_name="moehunt", standalone_mode=False))
    except (KeyboardInterrupt, typer.Abort):
        sys.exit(130)
    except Exception as error:  # noqa: BLE001 (exit 1 means findings, so nothing may leave by Python's default)
        _fail(error)


def _fail(error: Exception) -> NoReturn:
    import traceback

    from moehunt.cases.errors import InvalidInput

    if hasattr(error, "format_message"):  # a usage error, of whichever click typer has
        message = error.format_message()
    elif isinstance(error, InvalidInput | OSError):
        message = str(error)
    else:
        traceback.print_exception(error)
        message = f"a fault of moehunt's own: {error}"
    print(f"moehunt: {' '.join(message.split())}", file=sys.stderr)
    sys.exit(2)
