"""The command that reruns what was saved."""

from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Option, Typer

from moehunt.harness.cli.arguments import Contract, Device, Known, Out, Python, TargetOption, Timeout

app = Typer()


@app.command()
def replay(
    cases: Annotated[
        list[Path] | None,
        Argument(
            help="Case files, folders of them, a run's folder, a file of known findings, or the id of one. "
            "[default: the target's known findings]"
        ),
    ] = None,
    target: TargetOption = "triton",
    device: Device = "auto",
    tensors: Annotated[
        Path | None, Option(help="In place of cases: a safetensors file with the tensors of one real call.")
    ] = None,
    script: Annotated[
        bool, Option("--script", help="Also write each failure as a script that needs no moehunt.")
    ] = False,
    python: Python = None,
    contract: Contract = None,
    known: Known = None,
    timeout: Timeout = None,
    out: Out = None,
) -> int:
    """Rerun saved cases: fixed, or still failing."""
    from moehunt.harness.commands import replay
    from moehunt.harness.commands.options import Setup, parse_duration

    seconds = parse_duration("--timeout", timeout)
    setup = Setup(
        target=target,
        device=device,
        workers=1,
        timeout=seconds,
        out=out,
        contract=contract,
        known=known,
        python=python,
    )
    if tensors is not None:
        if cases:
            raise BadParameter("give either cases or --tensors, not both")
        from moehunt.harness.commands.tensors import replay_tensors

        return replay_tensors(setup, tensors, script=script)
    return replay.replay(setup, cases or [], script=script)
