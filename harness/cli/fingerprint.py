"""`moehunt fingerprint`."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Annotated

from typer import Option, Typer

from moehunt.harness.cli.arguments import (
    Contract,
    Device,
    Known,
    Only,
    Out,
    Python,
    Target,
    Timeout,
    Workers,
)
from moehunt.harness.cli.running import ProgressBar, exit_code, running
from moehunt.harness.config.options import RunOptions, parse_duration, parse_only
from moehunt.harness.hunt.baseline import Baseline, own_file
from moehunt.harness.hunt.engine import Engine, Limits
from moehunt.harness.hunt.tasks import Task, narrowed
from moehunt.harness.jobs import CheckJob
from moehunt.harness.workers.pool import Result
from moehunt.reports.records.contracts import PinnedContract, PinnedFunction, PinnedPath, save_contract
from moehunt.reports.render.text import counted, roundings_text

app = Typer(add_completion=False, rich_markup_mode=None)


def fingerprint(setup: RunOptions, *, only: Sequence[str], pin: bool) -> int:
    file = setup.contract or own_file(setup.target, "contract")
    # A user's own file replaces the one shipped with an adapter, so it starts from that one.
    is_new = setup.contract is not None and not file.exists()
    before = (None if is_new else Baseline.of(setup.target, setup.contract).contract) or PinnedContract({})
    terms = (
        Baseline.for_pinning(setup.target, setup.known)
        if pin
        else Baseline.of(setup.target, setup.contract, setup.known)
    )
    read: dict[int, dict[str, PinnedPath]] = defaultdict(dict)
    with running("fingerprint", setup, terms) as engine:
        spaces = narrowed(engine.spaces, parse_only(only, engine.spaces))
        with ProgressBar(engine, Limits()) as bar:

            def on_result(task: Task, result: Result[CheckJob]) -> None:
                if task.path is not None:
                    engine.tally.add(task.case, result.verdict)
                    if result.verdict.outcome in ("passed", "inconclusive"):
                        read[task.function_index][task.path] = PinnedPath(task.case, result.verdict.rounding)
                    elif result.verdict.failure and (
                        kept := Baseline(before).paths(engine.pool.info, task.function_index).get(task.path)
                    ):
                        read[task.function_index][task.path] = (
                            kept  # a path that fails today is still promised
                        )
                bar.update()

            engine.work(
                chain(engine.known_tasks(), engine.probes(spaces, every_path=True)), Limits(), on_result
            )
        print(roundings_text(engine.run.roundings), end="\n\n")
        if pin and read:
            _pin(engine, before, read, file, partly=bool(only))
    return exit_code(engine.run)


def _pin(
    engine: Engine,
    before: PinnedContract,
    read: dict[int, dict[str, PinnedPath]],
    file: Path,
    *,
    partly: bool,
) -> None:
    """What was pinned on other cards stays, and under --only so do this card's other paths."""
    description, here = engine.pool.info, engine.pool.info.architecture
    earlier = Baseline(before)
    functions = {
        name: PinnedFunction(each.parameters, elsewhere)
        for name, each in before.functions.items()
        if len(before.functions) > 1
        and (elsewhere := {card: paths for card, paths in each.paths.items() if card != here})
    }
    for entry, interface in enumerate(description.signatures):
        function = earlier.pinned(description, entry)
        paths = (earlier.paths(description, entry) if partly else {}) | read[entry]
        functions[interface.name] = PinnedFunction(
            interface.parameters, (function.paths if function else {}) | {here: paths}
        )
    save_contract(PinnedContract(functions), file)
    print(f"pinned {counted(sum(map(len, read.values())), 'path')} for {here} in {file}")


@app.command("fingerprint")
def command(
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

    seconds = parse_duration("--timeout", timeout)
    setup = RunOptions(
        target=target,
        device=device,
        workers=workers,
        timeout=seconds,
        out=out,
        contract=contract,
        known=known,
        python=python,
    )
    return fingerprint(setup, only=only or (), pin=pin)
