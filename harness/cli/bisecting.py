"""The command that finds the guilty commit."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option, Typer
from typer.core import TyperCommand

from moehunt.harness.cli.arguments import Contract, Device, Known, Only, Seed, Target, Timeout, Workers

app = Typer()


class _BareBench(TyperCommand):
    """Typer has no option whose value may be left out."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        following = [*args[1:], "--"]
        filled = [
            "--bench=" if word == "--bench" and after.startswith("-") else word
            for word, after in zip(args, following, strict=False)
        ]
        return super().parse_args(ctx, filled)


@app.command(cls=_BareBench)
def bisect(
    target: Target = "triton",
    *,
    good: Annotated[str, Option(metavar="REV", help="A commit or a release from before the change.")],
    bad: Annotated[
        str | None, Option(metavar="REV", help="One from after it. [default: HEAD, or the installed release]")
    ] = None,
    case: Annotated[Path | None, Option(help="Follow this saved finding.")] = None,
    rounding: Annotated[bool, Option("--rounding", help="Follow a change of rounding contract.")] = False,
    bench: Annotated[
        str | None, Option(metavar="[CELL]", help="Follow a slowdown, as on qwen3-30b:bf16:16:even.")
    ] = None,
    repo: Annotated[Path | None, Option(help="[default: the repository that holds the target]")] = None,
    package: Annotated[str | None, Option(metavar="NAME", help="Search this package's releases.")] = None,
    setup: Annotated[str | None, Option(metavar="CMD", help="A shell command that builds each one.")] = None,
    only: Only = None,
    examples: Annotated[int | None, Option(min=1, help="Hunt for this many cases at most.")] = None,
    time: Annotated[str | None, Option(help="Hunt for this long at most. [default: a minute]")] = None,
    seed: Seed = None,
    workers: Workers = None,
    device: Device = "auto",
    contract: Contract = None,
    known: Known = None,
    timeout: Timeout = None,
    out: Annotated[Path | None, Option(help="Keep the log and a hunted case in this folder.")] = None,
) -> int:
    """Find the commit or release that brought a finding, a changed rounding or a slowdown.

    With none of --case, --rounding and --bench, it hunts for a case that passes at --good and fails at --bad,
    and then for a changed rounding. Exit 0: the culprit is on the last line. 3: inconclusive.
    """
    from moehunt.harness.commands import bisect
    from moehunt.harness.commands.options import Setup, parse_duration
    from moehunt.harness.hunt.engine import Limits

    limits = Limits(examples, parse_duration("--time", time) or (None if examples else 60))
    return bisect.bisect(
        Setup(
            target=target,
            device=device,
            workers=workers,
            timeout=parse_duration("--timeout", timeout),
            out=out,
            contract=contract,
            known=known,
        ),
        bisect.Span(good=good, bad=bad, repo=repo, package=package, setup=setup),
        bisect.Trail(case=case, rounding=rounding, bench=bench, only=only or (), limits=limits, seed=seed),
    )
