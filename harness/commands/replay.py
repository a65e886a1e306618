"""`moehunt replay`."""

import re
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from moehunt.cases.errors import InvalidInput, unknown
from moehunt.cases.jsonfile import read_object
from moehunt.harness.commands.options import Setup
from moehunt.harness.commands.running import exit_code, running
from moehunt.harness.commands.saved import is_same, outcome_text, worst_verdict
from moehunt.harness.hunt.terms import Terms
from moehunt.harness.protocol import Verdict
from moehunt.harness.reproducer.ordering import write_script
from moehunt.reports.findings import CaseFile, Finding, case_file_of, case_files
from moehunt.reports.known import KNOWN_FORMAT, load_known
from moehunt.reports.run import load_run
from moehunt.reports.text import counted


def replay(setup: Setup, paths: Sequence[Path], *, script: bool = False) -> int:
    terms = Terms.of(setup.target, setup.contract, setup.known)
    chosen = _chosen(setup.target, terms, paths)
    if not chosen:
        if not paths:
            raise InvalidInput(f"target {setup.target} has no known findings; name the cases to replay")
        if not all((path / "run.json").exists() for path in paths):
            raise InvalidInput(f"{paths[0]} holds no case files; name a case, or a run's folder")
        print("that run has no findings to replay")
        return 0
    unproven = 0  # findings that were not judged are not fixed
    with running("replay", setup, replace(terms, known=())) as engine:
        for label, name, saved in chosen:
            verdict, request = worst_verdict(engine, saved, trusting=script)
            print(engine.pool.printed(), end="", file=sys.stderr)
            engine.tally.add(saved.case, verdict)
            print(f"{label}: {_outcome(saved, verdict)}")
            if script:
                print(write_script(engine, name, saved, verdict, request))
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
                    needs=saved.needs if is_same(saved, verdict) else (),
                    flaky=saved.flaky,
                )
            )
        engine.run.notes += [f"{counted(unproven, 'finding')} could not be judged"] * bool(unproven)
    return exit_code(engine.run) or int(bool(unproven))


def _chosen(target: str, terms: Terms, paths: Sequence[Path]) -> list[tuple[str, str, CaseFile]]:
    """Each case, with what the user calls it and a name of its own in this run."""
    found: dict[str, tuple[str, CaseFile]] = {}
    known = {each.id: each for each in terms.known}
    for path in paths or map(Path, known):
        if str(path) in known and not (paths and path.exists()):
            found[str(path)] = str(path), known[str(path)].as_case_file()
        elif known and not path.exists() and re.fullmatch(r"F-\w+", str(path)):
            raise InvalidInput(unknown(f"finding of {target}", str(path), known))
        else:
            _check_has_cases(path)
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


def _check_has_cases(path: Path) -> None:
    """A dump's finding has no case file, and its run is not to look like one that found nothing."""
    if (path / "run.json").exists() and not case_files(path):
        for finding in load_run(path).findings:
            if finding.replay:
                raise InvalidInput(f"{path} holds no case file of {finding.id}; run: {finding.replay}")


def _outcome(saved: CaseFile, verdict: Verdict) -> str:
    if saved.failure is None:
        return outcome_text(verdict, failed="fails", passed="passes")
    failing = "still fails" if is_same(saved, verdict) else "fails in another way"
    return outcome_text(verdict, failed=failing, passed="fixed")
