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
from moehunt.harness.targets.signature import Signature
from moehunt.harness.testing.local import (
    INTERPRETER_FIRST,
    defaults_restored,
    device_named,
    functions_of,
    valid_case,
)
from moehunt.harness.testing.naming import Target, name_of
from moehunt.reports.records.findings import Failure

_COMPILED_WITHOUT_GPU = re.compile(r"active drivers|cannot be accessed from Triton")


def failure_message(target: Target, case: Case, device: str) -> str | None:
    """The failure message for the case, or None if it passed."""
    case, device = valid_case(case), device_named(device)
    functions = functions_of(target, device)
    signatures = [each.signature for each in functions]
    spaces, queries = [each.space() for each in signatures], _rounding_queries(target, signatures, device)
    # Hypothesis shows only its last run, and would pass over an explicit example that was rejected.
    is_searching = hypothesis.currently_in_test_context() and not current_build_context().is_final
    verdicts = []
    with defaults_restored(device):
        runner = CaseRunner(functions, device)
        for index in supporting_functions(spaces, case):
            job = CheckJob(case, index, rounding=queries[index])
            verdicts.append(runner.run(job))
            if failure := verdicts[-1].failure:
                if device == "cpu" and _COMPILED_WITHOUT_GPU.search(failure.summary):
                    raise InvalidInput(f"a Triton kernel cannot be compiled for the CPU: {INTERPRETER_FIRST}")
                if not is_searching and symptom_of(failure) == VALUES:
                    failure = _explained(failure, runner, job, spaces[index])
                return failure_text(failure, case)
    if any(verdict.outcome == "passed" for verdict in verdicts):
        return None
    verdict = verdicts[0] if verdicts else Verdict("refused", refusal=str(spaces[-1].why_unsupported(case)))
    why = f"refused: {verdict.refusal}" if verdict.outcome == "refused" else INCONCLUSIVE_REASON
    if is_searching:
        hypothesis.event(f"not judged: {why}")
        hypothesis.reject()
    return f"not judged: {why}\n  case            {describe(case)}"


def _rounding_queries(target: Target, signatures: list[Signature], device: str) -> list[RoundingQuery]:
    """A rounding that the target's contract pins is no finding."""
    settings = find_settings(Path.cwd())
    name = target if isinstance(target, str) else name_of(target, settings.options.get("target"))
    baseline = (
        Baseline() if name is None else Baseline.of(name, settings.contract_of(name), settings=settings)
    )
    info = TargetInfo(tuple(signatures), device, {}, 0, False)
    return [RoundingQuery(accepted=baseline.accepted(info, index)) for index in range(len(signatures))]


def _explained(failure: Failure, runner: CaseRunner, job: CheckJob, space: Space) -> Failure:
    """On a few numbers several mistakes give the same output, so a larger case decides."""
    values = flatten(job.case)
    enlarged = space.nearest_valid(
        values | {name: max(size, values[name]) for name, size in PLAIN_SIZES.items()}
    )
    wide = runner.run(replace(job, case=enlarged or job.case, explain=True)).failure
    if wide is None or wide.check != failure.check:
        return runner.run(replace(job, explain=True)).failure or failure
    narrow = wide.mistake_code and runner.run(replace(job, explain=True, suspect=wide.mistake_code)).failure
    shown = narrow if narrow and narrow.mistake_code == wide.mistake_code else failure
    return msgspec.structs.replace(wide, evidence=shown.evidence)


def failure_text(failure: Failure, case: Case | None = None) -> str:
    fields = msgspec.to_builtins(case) if case else {}
    spelled = ", ".join(f"{name}={value!r}" for name, value in fields.items())
    rows = {
        "stage": failure.stage,
        "case": case and describe(case),
        "evidence": failure.evidence.replace("\n", "\n" + " " * 18),
        "again": case and f"@example(Case({spelled}))",
    }
    lines = (f"  {label:<15} {text}" for label, text in rows.items() if text)
    return "\n".join([f"{failure.kind}: {failure.summary}", *lines])
