"""Judging a saved case again, for the commands and the pytest plugin."""

from collections.abc import Sequence

from moehunt.cases.search.space import Space
from moehunt.cases.shapes import peak_bytes
from moehunt.harness.hunt.baseline import refusal_of_pinned_path
from moehunt.harness.hunt.engine import Engine
from moehunt.harness.hunt.tasks import supporting_functions
from moehunt.harness.hunt.triage.dedupe import is_as_recorded
from moehunt.harness.hunt.triage.investigation import FLAKY_TRIES
from moehunt.harness.jobs import CheckJob, RoundingQuery, TargetInfo, Verdict
from moehunt.harness.workers.pool import Result
from moehunt.reports.records.findings import CaseFile, Failure


def entries_for(saved: CaseFile, description: TargetInfo, spaces: Sequence[Space | None]) -> list[int]:
    if saved.source and saved.case.family:  # a real layer may have values that no hunt draws
        return [entry for entry, each in enumerate(description.signatures) if each.is_loader]
    return supporting_functions(spaces, saved.case)


def lack_of_memory(saved: CaseFile, description: TargetInfo) -> str | None:
    """Why a drawn case is not even to be tried on this device."""
    needed = max(map(peak_bytes, (saved.case, *saved.after)))
    if saved.source or needed <= 2 * description.memory:  # the estimate is rough
        return None
    return f"it needs about {needed / 2**30:,.0f} GiB, and the device has {description.memory / 2**30:,.0f}"


def still_lost(engine: Engine, saved: CaseFile) -> Failure | None:
    """If the finding is that a pinned function or parameter is gone, and it has not come back."""
    losses = (lost for lost, _ in engine.baseline.losses(engine.pool.info))
    return next((lost for lost in losses if saved.failure and lost.site == saved.failure.site), None)


def tries(saved: CaseFile) -> int:
    return 2 * FLAKY_TRIES if saved.flaky else 1


def is_same(saved: CaseFile, verdict: Verdict) -> bool:
    return bool(saved.failure and verdict.failure and is_as_recorded(saved.failure, verdict.failure))


def outcome_text(verdict: Verdict, *, failed: str, passed: str) -> str:
    return {
        "failed": failed,
        "passed": passed,
        "refused": f"refused: {verdict.refusal}",
        "inconclusive": "not judged: the budget exceeds the signal",
    }[verdict.outcome]


def worst_verdict(engine: Engine, saved: CaseFile, *, trusting: bool) -> tuple[Verdict, CheckJob | None]:
    """Among the target's functions that take the case, with the job that gave it."""
    description = engine.pool.info
    if lost := still_lost(engine, saved):
        return Verdict("failed", lost), None
    if lack := lack_of_memory(saved, description):
        return Verdict("refused", refusal=lack), None
    entries = entries_for(saved, description, engine.spaces)
    results = [_run(engine, saved, entry, trusting) for entry in entries]
    if results:
        order = ("failed", "passed", "inconclusive", "refused")
        worst = min(results, key=lambda each: order.index(each.verdict.outcome))
        if worst.verdict.outcome != "refused":
            return worst.verdict, worst.job
    refusal = worst.verdict.refusal if results else str(engine.spaces[-1].why_unsupported(saved.case))
    pinned = (
        path.case
        for entry in range(len(engine.spaces))
        for path in engine.baseline.paths(description, entry).values()
    )
    if saved.case in pinned:
        return Verdict("failed", refusal_of_pinned_path(refusal)), None
    return Verdict("refused", refusal=refusal), None


def _run(engine: Engine, saved: CaseFile, entry: int, trusting: bool) -> Result[CheckJob]:
    """`trusting`: a failure as recorded needs no fresh process, as its script will be one."""
    description, failure = engine.pool.info, saved.failure
    pinned = next(
        (
            path.rounds
            for path in engine.baseline.paths(description, entry).values()
            if path.case == saved.case
        ),
        None,
    )
    hints = () if failure is None or failure.rounds is None else (failure.rounds,)
    question = RoundingQuery(hints, engine.baseline.accepted(description, entry), pinned)
    job = CheckJob(
        saved.case,
        entry,
        saved.source,
        explain=True,
        suspect=failure.mistake_code if failure else "",
        rounding=question,
    )
    after = engine.earlier_calls(saved.after)
    for _ in range(tries(saved)):
        result = engine.pool.submit(job, after=after).result()
        if result.earlier and not after and not (trusting and is_same(saved, result.verdict)):
            # Another saved case is not to be the cause.
            result = engine.pool.submit(job, after=()).result()
        if result.verdict.failure:
            break
    return result
