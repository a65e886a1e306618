"""`moehunt fingerprint`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from typer import Option, Typer

from moehunt.harness.cli.common import arguments as args
from moehunt.harness.cli.common.running import exit_code, running, show, with_progress
from moehunt.harness.config.options import RunOptions, parse_duration
from moehunt.harness.hunt import session
from moehunt.harness.hunt.baseline import Baseline, own_file
from moehunt.harness.hunt.engine import Limits
from moehunt.harness.hunt.events import ProbeFinished
from moehunt.harness.jobs import TargetInfo
from moehunt.harness.targets import registry
from moehunt.reports.records.contracts import PinnedPath, save_contract
from moehunt.reports.render.text import counted, roundings_text

app = Typer(add_completion=False, rich_markup_mode=None)


def _pin(
    target: str, probes: Sequence[ProbeFinished], info: TargetInfo, before: Baseline, file: Path, partly: bool
) -> None:
    """Write the probes' roundings to `file`. With `partly`, the paths that were not probed stay pinned."""
    earlier = [before.paths(info, index) for index in range(len(info.signatures))]
    paths = {index: dict(each) if partly else {} for index, each in enumerate(earlier)}
    pinned = 0
    for probe in probes:
        index, name = probe.task.function_index, str(probe.task.path)
        if probe.verdict.outcome in ("passed", "inconclusive"):
            paths[index][name] = PinnedPath(probe.task.case, probe.verdict.rounding)
        elif probe.verdict.failure and name in earlier[index]:  # a path that fails today keeps its pin
            paths[index][name] = earlier[index][name]
        else:
            continue
        pinned += 1
    if pinned:
        adapter = registry.find(target) if target != "triton" else None  # its kernels ship with their pins
        packages = [each.module for each in adapter.packages] if adapter else []
        save_contract(before.repinned(info, paths, None if partly and any(earlier) else packages), file)
        print(f"pinned {counted(pinned, 'path')} for {info.architecture} in {file}")


@app.command("fingerprint")
def command(
    target: args.Target = "triton",
    pin: Annotated[bool, Option("--pin", help="Write the contract that later hunts check.")] = False,
    workers: args.Workers = None,
    device: args.Device = "auto",
    only: args.Only = None,
    contract: args.Contract = None,
    known: args.Known = None,
    timeout: args.Timeout = None,
    python: args.Python = None,
    out: args.Out = None,
) -> int:
    """Read from its outputs where the target rounds, on each code path."""
    options = RunOptions(
        target=target,
        device=device,
        workers=workers,
        timeout=parse_duration("--timeout", timeout),
        out=out,
        contract=contract,
        known=known,
        python=python,
        only=only or (),
    )
    file = contract or own_file(target, "contract")
    # A user's own file replaces the one shipped with an adapter, so it starts as a copy of that one.
    before = Baseline() if contract and not contract.exists() else Baseline.of(target, contract)
    baseline = Baseline.for_pinning(target, known) if pin else Baseline.of(target, contract, known)
    with running("fingerprint", options, baseline) as engine:
        probes = []
        for event in with_progress(session.fingerprint(engine, options.only), Limits()):
            show([event])
            if isinstance(event, ProbeFinished) and event.task.path is not None:
                probes.append(event)
        print(roundings_text(engine.run.roundings), end="\n\n")
        if pin:
            _pin(target, probes, engine.info, before, file, partly=bool(only))
    return exit_code(engine.run)
