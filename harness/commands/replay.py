"""`moehunt replay`."""

import re
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from moehunt.cases.errors import InvalidInput, unknown
from moehunt.cases.jsonfile import read_object
from moehunt.cases.shapes import peak_bytes
from moehunt.harness.commands.options import Setup
from moehunt.harness.commands.running import exit_code, running
from moehunt.harness.hunt.engine import Engine
from moehunt.harness.hunt.identity import is_as_recorded
from moehunt.harness.hunt.investigation import FLAKY_TRIES
from moehunt.harness.hunt.schedule import admitting
from moehunt.harness.hunt.terms import Terms, refusal_of_pinned_path
from moehunt.harness.protocol import Request, RoundingQuestion, Verdict
from moehunt.harness.reproducer.ordering import write_script
from moehunt.harness.workers.pool import Result
from moehunt.reports.findings import CaseFile, Finding, case_file_of, case_files
from moehunt.reports.known import KNOWN_FORMAT, load_known
from moehunt.reports.text import counted


def replay(setup: Setup, paths: Sequence[Path], *, script: bool = False) -> int:
    chosen = _chosen(setup, paths)
    if not chosen:
        if not paths:
            raise InvalidInput(f"target {setup.target} has no known findings; name the cases to replay")
        if not all((path / "run.json").exists() for path in paths):
            raise InvalidInput(f"{paths[0]} holds no case files; name a case, or a run's folder")
        print("that run has no findings to replay")
        return 0
    unproven = 0  # findings that were not judged are not fixed
    terms = replace(Terms.of(setup.target, setup.contract, setup.known), known=())
    with running("replay", setup, terms) as engine:
        for label, name, saved in chosen:
            verdict, request = _verdict(engine, saved, trusting=script)
            print(engine.pool.printed(), end="", file=sys.stderr)
            engine.tally.add(saved.case, verdict)
            print(f"{label}: {_outcome(saved, verdict)}")
            if script:
                print(write_script(engine, name, saved, verdict, request, setup.timeout))
            if verdict.failure is None:
                unproven += saved.failure is not None and verdict.outcome != "passed"
                continue
            engine.triage.keep(
                Finding(
                    id=name,
                    failure=verdict.failure,
                    case=saved.case,
                    after=saved.after,
                    source=saved.source,
                    needs=saved.needs if _is_same(saved, verdict) else (),
                    flaky=saved.flaky,
                )
            )
        engine.run.notes += [f"{counted(unproven, 'finding')} could not be judged"] * bool(unproven)
    return exit_code(engine.run) or int(bool(unproven))


def _chosen(setup: Setup, paths: Sequence[Path]) -> list[tuple[str, str, CaseFile]]:
    """Each case, with what the user calls it and a name of its own in this run."""
    found: dict[str, tuple[str, CaseFile]] = {}
    known = {each.id: each for each in Terms.of(setup.target, setup.contract, setup.known).known}
    for path in paths or map(Path, known):
        if str(path) in known and not (paths and path.exists()):
            found[str(path)] = str(path), known[str(path)].as_case_file()
        elif known and not path.exists() and re.fullmatch(r"F-\w+", str(path)):
            raise InvalidInput(unknown(f"finding of {setup.target}", str(path), known))
        else:
            for file in case_files(path):
                content = read_object(file)
                if content.get("format") == KNOWN_FORMAT:
                    found |= {
                        f"{file}: {each.id}": (each.id, each.as_case_file()) for each in load_known(file)
                    }
                else:
                    found[str(file)] = file.stem, case_file_of(content, file)
    taken: Counter[str] = Counter()
    chosen = []
    for label, (name, saved) in found.items():
        name = name.replace("/", "_")  # it becomes a file's
        taken[name] += 1
        chosen.append((label, name if taken[name] == 1 else f"{name}-{taken[name]}", saved))
    return chosen


def _is_same(saved: CaseFile, verdict: Verdict) -> bool:
    return bool(saved.failure and verdict.failure and is_as_recorded(saved.failure, verdict.failure))


def _outcome(saved: CaseFile, verdict: Verdict) -> str:
    failing = "still fails" if _is_same(saved, verdict) else "fails in another way"
    return {
        "failed": failing if saved.failure else "fails",
        "passed": "fixed" if saved.failure else "passes",
        "refused": f"refused: {verdict.refusal}",
        "without_signal": "not judged: the budget exceeds the signal",
    }[verdict.outcome]


def _verdict(engine: Engine, saved: CaseFile, *, trusting: bool) -> tuple[Verdict, Request | None]:
    """The worst among the target's functions that take the case, and the request that gave it."""
    description, failure = engine.pool.description, saved.failure
    for lost, _ in engine.terms.losses(description):
        if failure is not None and lost.site == failure.site:
            return Verdict("failed", lost), None
    needed = max(map(peak_bytes, (saved.case, *saved.after)))
    if not saved.source and needed > 2 * description.memory:  # the estimate is rough
        sizes = f"about {needed / 2**30:,.0f} GiB, and the device has {description.memory / 2**30:,.0f}"
        return Verdict("refused", refusal=f"it needs {sizes}"), None
    entries = admitting(engine.spaces, saved.case)
    if saved.source and saved.case.family:  # a real layer may have values that no hunt draws
        entries = [entry for entry, each in enumerate(description.interfaces) if each.is_loader]
    results = [_run(engine, saved, entry, trusting) for entry in entries]
    if results:
        order = ("failed", "passed", "without_signal", "refused")
        worst = min(results, key=lambda each: order.index(each.verdict.outcome))
        if worst.verdict.outcome != "refused":
            return worst.verdict, worst.request
    refusal = worst.verdict.refusal if results else str(engine.spaces[-1].objection(saved.case))
    pinned = (
        path.case
        for entry in range(len(engine.spaces))
        for path in engine.terms.paths(description, entry).values()
    )
    if saved.case in pinned:
        return Verdict("failed", refusal_of_pinned_path(refusal)), None
    return Verdict("refused", refusal=refusal), None


def _run(engine: Engine, saved: CaseFile, entry: int, trusting: bool) -> Result:
    """`trusting`: a failure as recorded needs no fresh process, as its script will be one."""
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
        if result.earlier and not after and not (trusting and _is_same(saved, result.verdict)):
            # Another saved case is not to be the cause.
            result = engine.pool.submit(request, after=()).result()
        if result.verdict.failure:
            break
    return result
