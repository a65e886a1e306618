"""The command that reruns what was saved."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Typer

from moehunt.harness.cli.arguments import Contract, Device, Out, TargetOption, Timeout

app = Typer()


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
