"""`moehunt bisect`."""

from pathlib import Path
from typing import Annotated

from typer import Option, Typer

from moehunt.cases.errors import InvalidInput
from moehunt.harness.bisect.session import BisectOptions, bisect
from moehunt.harness.cli.common.arguments import (
    Backward,
    BareBench,
    Contract,
    Device,
    Known,
    Only,
    Python,
    Seed,
    Target,
    Timeout,
    Workers,
    narrowing,
)
from moehunt.harness.cli.common.running import with_progress
from moehunt.harness.config.options import parse_duration

app = Typer(add_completion=False, rich_markup_mode=None)


@app.command("bisect", cls=BareBench)
def command(
    target: Target = "triton",
    *,
    good: Annotated[
        str | None,
        Option(metavar="REV", help="A commit or a release from before the change. --case can find one."),
    ] = None,
    bad: Annotated[
        str | None,
        Option(metavar="REV", help="One from after the change. [default: HEAD, or the installed release]"),
    ] = None,
    case: Annotated[Path | None, Option(help="Follow this saved finding.")] = None,
    rounding: Annotated[bool, Option("--rounding", help="Follow a change of rounding.")] = False,
    bench: Annotated[
        str | None, Option(metavar="[CONFIG]", help="Follow a slowdown, as on qwen3-30b:bf16:16:even.")
    ] = None,
    repo: Annotated[Path | None, Option(help="Search this repository. [default: the target's]")] = None,
    package: Annotated[str | None, Option(metavar="NAME", help="Search this package's releases.")] = None,
    setup: Annotated[
        str | None, Option(metavar="CMD", help="A shell command that builds a revision.")
    ] = None,
    only: Only = None,
    backward: Backward = False,
    examples: Annotated[int | None, Option(min=1, help="Hunt for this many cases at most.")] = None,
    time: Annotated[str | None, Option(help="Hunt for this long at most. [default: a minute]")] = None,
    seed: Seed = None,
    workers: Workers = None,
    device: Device = "auto",
    python: Python = None,
    contract: Contract = None,
    known: Known = None,
    timeout: Timeout = None,
    out: Annotated[Path | None, Option(help="Keep the log and a hunted case in this folder.")] = None,
) -> int:
    """Find the commit or release that brought a finding, a changed rounding or a slowdown.

    With none of --case, --rounding and --bench, it hunts for a case that passes at --good and fails at --bad,
    and then for a changed rounding. Exit 0: the culprit is on the last line. 3: inconclusive.
    """
    if backward and (rounding or bench is not None):
        raise InvalidInput(
            "--backward hunts for a wrong gradient, so it goes with neither --rounding nor --bench"
        )
    options = BisectOptions(
        target=target, good=good or "", bad=bad, repo=repo, package=package, setup=setup,
        case=case, rounding=rounding, bench=bench, only=narrowing(only, backward and case is None),
        examples=examples, seconds=parse_duration("--time", time), seed=seed,
        workers=workers, device=device, python=python, timeout=parse_duration("--timeout", timeout),
        contract=contract, known=known, out=out, progress=with_progress,
    )  # fmt: skip
    return bisect(options)
