"""`moehunt replay`."""

import sys
from collections.abc import Sequence
from pathlib import Path

from moehunt.cases.errors import InvalidInput
from moehunt.harness.commands.options import Setup
from moehunt.harness.commands.running import exit_code, running
from moehunt.harness.hunt.engine import Engine
from moehunt.harness.hunt.identity import is_as_recorded
from moehunt.harness.hunt.investigation import FLAKY_TRIES
from moehunt.harness.hunt.schedule import admitting
from moehunt.harness.hunt.terms import Terms, refusal_of_pinned_path
from moehunt.harness.protocol import Request, RoundingQuestion, Verdict
from moehunt.reports.findings import CaseFile, Finding, case_files, load_case
from moehunt.reports.text import counted


def replay(setup: Setup, paths: Sequence[Path]) -> int:
    files = {file: load_case(file) for path in paths for file in case_files(path)}
    if not files:
        if not all((path / "run.json").exists() for path in paths):
            raise InvalidInput(f"{paths[0]} holds no case files")
        print("that run has no findings to replay")
        return 0
    unproven = 0  # findings that were not judged are not fixed
    with running("replay", setup, Terms.of(setup.target, setup.contract)) as engine:
        for file, saved in files.items():
            verdict = _verdict(engine, saved)
            print(engine.pool.printed(), end="", file=sys.stderr)
            engine.tally.add(saved.case, verdict)
            if verdict.failure is None:
                unproven += saved.failure is not None and verdict.outcome != "passed"
                outcomes = {
                    "passed": "fixed" if saved.failure else "passes",
                    "refused": f"refused: {verdict.refusal}",
                }
                print(f"{file}: {outcomes.get(verdict.outcome, 'not judged: the budget exceeds the signal')}")
                continue
            same = saved.failure is not None and is_as_recorded(saved.failure, verdict.failure)
            print(
                f"{file}: {'still fails' if same else 'fails in another way' if saved.failure else 'fails'}"
            )
            needs = saved.needs if same else ()
            engine.triage.keep(
                Finding(
                    id=file.stem,
                    failure=verdict.failure,
                    case=saved.case,
                    after=saved.after,
                    source=saved.source,
                    needs=needs,
                    flaky=saved.flaky,
                )
            )
        engine.run.notes += [f"{counted(unproven, 'finding')} could not be judged"] * bool(unproven)
    return exit_code(engine.run) or int(bool(unproven))


def _verdict(engine: Engine, saved: CaseFile) -> Verdict:
    """The worst among the target's functions that take the case."""
    description, failure = engine.pool.description, saved.failure
    for lost, _ in engine.terms.losses(description):
        if failure is not None and lost.site == failure.site:
            return Verdict("failed", lost)
    entries = admitting(engine.spaces, saved.case)
    if saved.source and saved.case.family:  # a real layer may have values that no hunt draws
        entries = [entry for entry, each in enumerate(description.interfaces) if each.is_loader]
    verdicts = [_run(engine, saved, entry) for entry in entries]
    verdicts = verdicts or [Verdict("refused", refusal=str(engine.spaces[-1].objection(saved.case)))]
    verdict = min(
        verdicts, key=lambda each: ("failed", "passed", "without_signal", "refused").index(each.outcome)
    )
    pinned = (
        path.case
        for entry in range(len(engine.spaces))
        for path in engine.terms.paths(description, entry).values()
    )
    if verdict.outcome == "refused" and saved.case in pinned:
        return Verdict("failed", refusal_of_pinned_path(verdict.refusal))
    return verdict


def _run(engine: Engine, saved: CaseFile, entry: int) -> Verdict:
    description, failure = engine.pool.description, saved.failure
    pinned = next(
        (path.rounds for path in engine.terms.paths(description, entry).values() if path.case == saved.case),
        None,
    )
    hints = () if failure is None or failure.rounds is None else (failure.rounds,)
    question = RoundingQuestion(hints, engine.terms.accepted(description, entry), pinned)
    request = Request(
        saved.case,
        entry,
        saved.source,
        explain=True,
        suspect=failure.mistake if failure else "",
        rounding=question,
    )
    after = engine.earlier_calls(saved.after)
    for _ in range(2 * FLAKY_TRIES if saved.flaky else 1):
        result = engine.pool.submit(request, after=after).result()
        if result.earlier and not after:  # another saved case is not to be the cause
            result = engine.pool.submit(request, after=()).result()
        if result.verdict.failure:
            break
    return result.verdict
