"""One case through the judge in the user's own process, and what to say of its verdict."""

import re
from dataclasses import replace
from pathlib import Path

import hypothesis
import msgspec
from hypothesis.control import current_build_context

from moehunt.cases.case import Case
from moehunt.cases.errors import InvalidInput
from moehunt.cases.fields import describe, flatten
from moehunt.cases.search.space import PLAIN_SIZES, Space
from moehunt.harness.config.table import find_settings
from moehunt.harness.execute.check import CaseRunner
from moehunt.harness.hunt.baseline import Baseline
from moehunt.harness.hunt.tasks import supporting_functions
from moehunt.harness.hunt.triage.attempts import VALUES, symptom_of
from moehunt.harness.jobs import INCONCLUSIVE_REASON, CheckJob, RoundingQuery, TargetInfo, Verdict
from moehunt.harness.targets.entry import Entry
from moehunt.harness.testing.local import (
    INTERPRETER_FIRST,
    defaults_restored,
    device_named,
    entries_of,
    valid_case,
)
from moehunt.harness.testing.naming import Target, name_of
from moehunt.reports.records.findings import Failure

_COMPILED_WITHOUT_GPU = re.compile(r"active drivers|cannot be accessed from Triton")


def complaint(target: Target, case: Case, device: str) -> str | None:
    """None: it passed."""
    case, device = valid_case(case), device_named(device)
    entries = entries_of(target, device)
    spaces, questions = [entry.signature.space() for entry in entries], _questions(target, entries, device)
    # Hypothesis shows only its last run, and would pass over an explicit example that was rejected.
    is_searching = hypothesis.currently_in_test_context() and not current_build_context().is_final
    verdicts = []
    with defaults_restored(device):
        trials = CaseRunner(entries, device)
        for entry in supporting_functions(spaces, case):
            job = CheckJob(case, entry, rounding=questions[entry])
            verdicts.append(trials.run(job))
            if failure := verdicts[-1].failure:
                if device == "cpu" and _COMPILED_WITHOUT_GPU.search(failure.summary):
                    raise InvalidInput(f"a Triton kernel cannot be compiled for the CPU: {INTERPRETER_FIRST}")
                if not is_searching and symptom_of(failure) == VALUES:
                    failure = _explained(failure, trials, job, spaces[entry])
                return _text(failure, case)
    if any(verdict.outcome == "passed" for verdict in verdicts):
        return None
    verdict = verdicts[0] if verdicts else Verdict("refused", refusal=str(spaces[-1].why_unsupported(case)))
    why = f"refused: {verdict.refusal}" if verdict.outcome == "refused" else INCONCLUSIVE_REASON
    if is_searching:
        hypothesis.event(f"not judged: {why}")
        hypothesis.reject()
    return f"not judged: {why}\n  case            {describe(case)}"


def _questions(target: Target, entries: list[Entry], device: str) -> list[RoundingQuery]:
    """A rounding that the target's contract pins is no finding."""
    settings = find_settings(Path.cwd())
    name = target if isinstance(target, str) else name_of(target, settings.options.get("target"))
    terms = Baseline() if name is None else Baseline.of(name, settings.contract_of(name), settings=settings)
    description = TargetInfo(tuple(entry.signature for entry in entries), device, {}, 0, False)
    return [RoundingQuery(accepted=terms.accepted(description, entry)) for entry in range(len(entries))]


def _explained(failure: Failure, trials: CaseRunner, job: CheckJob, space: Space) -> Failure:
    """On a few numbers several mistakes give the same output, so a larger case decides."""
    values = flatten(job.case)
    roomy = space.nearest_valid(
        values | {name: max(size, values[name]) for name, size in PLAIN_SIZES.items()}
    )
    wide = trials.run(replace(job, case=roomy or job.case, explain=True)).failure
    if wide is None or wide.check != failure.check:
        return trials.run(replace(job, explain=True)).failure or failure
    narrow = wide.mistake_code and trials.run(replace(job, explain=True, suspect=wide.mistake_code)).failure
    shown = narrow if narrow and narrow.mistake_code == wide.mistake_code else failure
    return msgspec.structs.replace(wide, evidence=shown.evidence)


def _text(failure: Failure, case: Case) -> str:
    spelt = ", ".join(f"{name}={value!r}" for name, value in msgspec.to_builtins(case).items())
    rows = {
        "stage": failure.stage,
        "case": describe(case),
        "evidence": failure.evidence.replace("\n", "\n" + " " * 18),
        "again": f"@example(Case({spelt}))",
    }
    lines = (f"  {label:<15} {text}" for label, text in rows.items() if text)
    return "\n".join([f"{failure.kind}: {failure.summary}", *lines])
