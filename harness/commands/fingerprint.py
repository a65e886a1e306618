"""`moehunt fingerprint`."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import chain
from pathlib import Path

from moehunt.harness.commands.options import Setup, parse_only
from moehunt.harness.commands.running import ProgressBar, exit_code, running
from moehunt.harness.hunt.engine import Engine, Limits
from moehunt.harness.hunt.schedule import Task, narrowed
from moehunt.harness.hunt.terms import Terms, own_file
from moehunt.harness.workers.pool import Result
from moehunt.reports.contracts import PinnedContract, PinnedFunction, PinnedPath, save_contract
from moehunt.reports.text import counted, roundings_text


def fingerprint(setup: Setup, *, only: Sequence[str], pin: bool) -> int:
    file = setup.contract or own_file(setup.target, "contract")
    # A user's own file replaces the one shipped with an adapter, so it starts from that one.
    is_new = setup.contract is not None and not file.exists()
    before = (None if is_new else Terms.of(setup.target, setup.contract).contract) or PinnedContract({})
    terms = (
        Terms.for_pinning(setup.target, setup.known)
        if pin
        else Terms.of(setup.target, setup.contract, setup.known)
    )
    read: dict[int, dict[str, PinnedPath]] = defaultdict(dict)
    with running("fingerprint", setup, terms) as engine:
        spaces = narrowed(engine.spaces, parse_only(only, engine.spaces))
        with ProgressBar(engine, Limits()) as bar:

            def on_result(task: Task, result: Result) -> None:
                if task.path is not None:
                    engine.tally.add(task.case, result.verdict)
                    if result.verdict.outcome in ("passed", "without_signal"):
                        read[task.entry][task.path] = PinnedPath(task.case, result.verdict.rounding)
                    elif result.verdict.failure and (
                        kept := Terms(before).paths(engine.pool.description, task.entry).get(task.path)
                    ):
                        read[task.entry][task.path] = kept  # a path that fails today is still promised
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
    description, here = engine.pool.description, engine.pool.description.architecture
    earlier = Terms(before)
    functions = {
        name: PinnedFunction(each.parameters, elsewhere)
        for name, each in before.functions.items()
        if len(before.functions) > 1
        and (elsewhere := {card: paths for card, paths in each.paths.items() if card != here})
    }
    for entry, interface in enumerate(description.interfaces):
        function = earlier.pinned(description, entry)
        paths = (earlier.paths(description, entry) if partly else {}) | read[entry]
        functions[interface.name] = PinnedFunction(
            interface.parameters, (function.paths if function else {}) | {here: paths}
        )
    save_contract(PinnedContract(functions), file)
    print(f"pinned {counted(sum(map(len, read.values())), 'path')} for {here} in {file}")
