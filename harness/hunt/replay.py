"""Judging a saved case or a dumped call again, and writing a standalone script that reproduces it."""

import re
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from moehunt.cases.case import Case
from moehunt.cases.errors import InvalidInput
from moehunt.cases.fields import DISTRIBUTIONS
from moehunt.cases.search.space import Space
from moehunt.cases.shapes import peak_bytes
from moehunt.harness.hunt.baseline import MISSING_SITE, refusal_of_pinned_path
from moehunt.harness.hunt.engine import Engine
from moehunt.harness.hunt.tasks import Task, earlier_calls, supporting_functions
from moehunt.harness.hunt.triage.dedupe import is_as_recorded
from moehunt.harness.hunt.triage.known import UNMEASURED_RETRIES
from moehunt.harness.jobs import (
    Captured,
    CheckJob,
    Refusal,
    RoundingQuery,
    Script,
    ScriptJob,
    TargetInfo,
    Verdict,
)
from moehunt.harness.workers.pool import Result
from moehunt.reports.records.findings import NONDETERMINISM, CaseFile, Failure
from moehunt.reports.records.run import Recheck

_WORST_FIRST = ("failed", "passed", "inconclusive", "refused")


def functions_for(saved: CaseFile, info: TargetInfo, spaces: Sequence[Space | None]) -> list[int]:
    """The indices of the target's functions that can run the saved case."""
    if saved.source and saved.case.family:  # a real checkpoint may have values that no hunt draws
        return [index for index, signature in enumerate(info.signatures) if signature.is_loader]
    return supporting_functions(spaces, saved.case)


def lack_of_memory(saved: CaseFile, info: TargetInfo) -> str | None:
    """A message if a generated case is clearly too large for the device."""
    needed = max(map(peak_bytes, (saved.case, *saved.after)))
    if saved.source or needed <= 2 * info.memory:  # the estimate is rough
        return None
    return f"it needs about {needed / 2**30:,.0f} GiB, and the device has {info.memory / 2**30:,.0f}"


def still_missing(engine: Engine, saved: CaseFile) -> Failure | None:
    """The failure, if `saved` is about a pinned function or parameter that the target still lacks."""
    missing = (failure for failure, _ in engine.baseline.losses(engine.info))
    return next((each for each in missing if saved.failure and each.site == saved.failure.site), None)


def tries(saved: CaseFile) -> int:
    """How often the case must pass to count as fixed."""
    if saved.extent and saved.extent.rate:
        return saved.extent.rate.tries_to_rule_out()
    is_race = saved.failure is not None and saved.failure.kind == NONDETERMINISM
    return UNMEASURED_RETRIES if saved.flaky or is_race else 1


def fails_as_saved(saved: CaseFile, verdict: Verdict) -> bool:
    return bool(saved.failure and verdict.failure and is_as_recorded(saved.failure, verdict.failure))


def recheck(name: str, saved: CaseFile, verdict: Verdict) -> Recheck:
    """The record of `verdict` on the case of the finding `name`."""
    result = partial(Recheck, finding=name, case=saved.case, after=saved.after)
    if verdict.failure and not fails_as_saved(saved, verdict):
        return result(outcome="failed_otherwise", detail=verdict.failure.summary)
    return result(outcome=verdict.outcome, detail=verdict.refusal)


def hang_timeout(saved: CaseFile) -> float | None:
    """For a saved hang, the seconds that its call exceeded. A case file has them only in this sentence."""
    summary = saved.failure.summary if saved.failure and saved.failure.check == "hang" else ""
    match = re.search(r"no answer in (\d+(\.\d+)?(e[-+]\d+)?) s", summary)
    return float(match[1]) if match else None


def worst_verdict(engine: Engine, saved: CaseFile, *, confirm: bool) -> tuple[Verdict, CheckJob | None]:
    """The worst verdict among the functions that support the case, and its job if the target was called.

    A failure in a worker that has run other cases is repeated in a fresh one, in case they were the cause.
    Without `confirm`, that is skipped for a failure that matches the saved one.
    """
    if failure := still_missing(engine, saved):
        return Verdict("failed", failure), None
    if reason := lack_of_memory(saved, engine.info):
        return Verdict("refused", refusal=reason), None
    functions = functions_for(saved, engine.info, engine.spaces)
    results = [_run(engine, saved, index, confirm) for index in functions]
    for each in results:
        engine.functions.add(Task(each.job.function_index, saved.case), each.verdict)
    worst = min(results, key=lambda each: _WORST_FIRST.index(each.verdict.outcome), default=None)
    if worst and worst.verdict.outcome == "passed" and saved.extent:  # another function's pass is no fix
        names, unjudged = saved.extent.functions, (each for each in results if not each.verdict.is_judged)
        worst = next(
            (each for each in unjudged if engine.info.signatures[each.job.function_index].name in names),
            worst,
        )
    if worst and worst.verdict.outcome != "refused":
        return worst.verdict, worst.job
    refusal = worst.verdict.refusal if worst else str(engine.spaces[-1].why_unsupported(saved.case))
    if any(engine.baseline.path_of(engine.info, index, saved.case) for index in range(len(engine.spaces))):
        return Verdict("failed", refusal_of_pinned_path(refusal)), None
    return Verdict("refused", refusal=refusal), None


def _run(engine: Engine, saved: CaseFile, index: int, confirm: bool) -> Result[CheckJob]:
    baseline, failure = engine.baseline, saved.failure
    name = baseline.path_of(engine.info, index, saved.case)
    pinned = baseline.paths(engine.info, index)[name].rounds if name else None
    hints = () if failure is None or failure.rounds is None else (failure.rounds,)
    query = RoundingQuery(hints, baseline.accepted(engine.info, index), pinned)
    suspect = failure.mistake_code if failure else ""
    job = CheckJob(saved.case, index, saved.source, explain=True, suspect=suspect, rounding=query)
    after = earlier_calls(engine.spaces, saved.after) or None
    for _ in range(tries(saved)):
        result = engine.pool.submit(job, after=after).result()
        if result.earlier and not after and (confirm or not fails_as_saved(saved, result.verdict)):
            result = engine.pool.submit(job, after=()).result()
        if result.verdict.failure:
            break
    return result


def dump_jobs(engine: Engine, case: Case, captured: Captured) -> Iterator[CheckJob | str]:
    """For each plain function: the job that calls it on the dump `captured`, or why it rejects `case`."""
    if all(signature.is_loader for signature in engine.info.signatures):
        raise InvalidInput(f"target {engine.pool.target} loads checkpoints; a captured call needs a function")
    for index, (signature, space) in enumerate(zip(engine.info.signatures, engine.spaces, strict=True)):
        if signature.is_loader:
            continue
        casts = {"topk_weights_dtype": "fp32", "topk_ids_dtype": "int32"}  # these are lossless
        needed = {name: dtype for name, dtype in casts.items() if not space.allows(name, getattr(case, name))}
        cast = case.replace(**needed)
        # `supports` may exclude some kinds of values, but the target must handle those that production made.
        exempt = ("empty_slots", "repeated_ids", *DISTRIBUTIONS, "row_padding")
        if reason := space.why_unsupported(cast.replace(**{name: space.simplest(name) for name in exempt})):
            yield f"{signature.name}: {reason}"
        else:
            query = RoundingQuery(accepted=engine.baseline.accepted(engine.info, index))
            yield CheckJob(cast, index, captured=captured, explain=True, rounding=query)


def write_script(engine: Engine, name: str, saved: CaseFile, verdict: Verdict, job: CheckJob | None) -> str:
    """Write a script for the failure in `verdict`, or else for the saved one. Returns a line for the user."""
    failure = verdict.failure or saved.failure
    if failure is None:
        return "no script: nothing fails"
    if job is None or failure.site.startswith(MISSING_SITE):
        return "no script: the target does not take this case, so there is no call to show"
    file = "scripts/" + re.sub(r"\W", "_", f"repro_{name}") + ".py"
    script = Script(
        path=engine.folder.resolve() / file,
        name=name,
        target=engine.pool.target,
        failure=failure,
        note=saved.note,
        after=tuple(earlier_calls(engine.spaces, saved.after)),
        flaky=saved.flaky,
        environment=engine.info.environment,
        interpreted=engine.info.interpreted,
        seconds=engine.pool.timeout,
    )
    written = engine.pool.submit(ScriptJob(job.case, job.function_index, job, script)).result().answer
    if not isinstance(written, Path):
        return f"no script: {written.reason if isinstance(written, Refusal) else written.summary}"
    remark = " (it needs moehunt's interpreter; one that is written on a GPU does not)"
    return f"script: {engine.folder / file}{remark if script.interpreted else ''}"
