"""Bisecting a change of rounding: one step of the layer, on one code path."""

from collections.abc import Sequence

from moehunt.cases.case import Case
from moehunt.cases.fields import describe
from moehunt.harness.bisect.history import Checkouts
from moehunt.harness.bisect.search import Inconclusive, Predicate, RevisionResult
from moehunt.harness.config.options import parse_only
from moehunt.harness.hunt.schedule.paths import code_paths, plain_layer
from moehunt.harness.hunt.tasks import narrowed
from moehunt.harness.jobs import CheckJob, RoundingQuery, Verdict
from moehunt.harness.workers.pool import Pool
from moehunt.reports.records.contracts import Rounding
from moehunt.reports.render.text import contract_text, counted

_CodePath = tuple[str, Case]  # a function's name, and the case that takes the path
_UNIDENTIFIED = "the rounding is not identified"


class RoundingPredicate(Predicate):
    """Treats the rounding at --good as pinned, and follows the first step in which --bad differs from it."""

    def __init__(self, checkouts: Checkouts, pool: Pool, only: Sequence[str], good_pool: Pool | None) -> None:
        self._checkouts, self._pool = checkouts, pool
        with checkouts.at_end("good") as revision:
            good_pool = checkouts.start(good_pool or pool, revision)
        paths = _code_paths(good_pool, only)
        with checkouts.at_end("good"):
            verdicts = _fingerprint(good_pool, [(path, RoundingQuery(accepted=None)) for path in paths])
        pins = [(path, v.rounding) for path, v in zip(paths, verdicts, strict=True) if v.rounding is not None]
        with checkouts.at_end("bad") as revision:
            queries = [(path, RoundingQuery(pinned=rounding)) for path, rounding in pins]
            verdicts = _fingerprint(checkouts.start(pool, revision), queries)
        changed = [(*pin, now) for pin, now in zip(pins, verdicts, strict=True) if _has_changed(now)]
        if not changed:
            same = (
                f"{sum(each.rounding is not None for each in verdicts)} of {counted(len(paths), 'code path')}"
            )
            raise Inconclusive(f"the ends round alike where both can be read: {same}")
        self._path, self._before, verdict = min(changed, key=lambda each: each[2].rounding is None)
        self._after = verdict.rounding
        self.ends = self._result(Verdict("passed", rounding=self._before)), self._result(verdict)
        change = _change_text(self._before, self._after)
        extent = f"{len(changed)} of {counted(len(pins), 'code path')} changed"
        if others := sum(_change_text(before, now.rounding) != change for _, before, now in changed):
            extent += f", {others} in other ways; --only picks among them"
        self.subject = f"changed rounding: {change}\non {describe(self._path[1])}\n{extent}"

    def test(self, revision: str) -> RevisionResult:
        query = RoundingQuery(() if self._after is None else (self._after,), pinned=self._before)
        return self._result(*_fingerprint(self._checkouts.start(self._pool, revision), [(self._path, query)]))

    def _result(self, verdict: Verdict) -> RevisionResult:
        rounding, failure = verdict.rounding, verdict.failure
        evidence = (
            f"{failure.evidence}\n(the pin is --good's rounding)" if failure else contract_text(rounding)
        )
        if rounding is None and not _has_changed(verdict):
            reason = failure.summary if failure else verdict.refusal or "its output cannot show a rounding"
            return RevisionResult("skip", self._checkouts.relative_paths(reason))
        if rounding is None:  # that is the change which is followed only if --bad's is unidentified too
            return RevisionResult("bad" if self._after is None else "skip", _UNIDENTIFIED, evidence)
        if self._after is None:
            return RevisionResult("good", "the rounding is identified", evidence)
        step = _changed_step(self._before, self._after)
        summary = f"{step} is rounded to {rounding[step]}" if step in rounding else f"{step} is not rounded"
        if rounding.get(step) == self._before.get(step):
            return RevisionResult("good", summary, evidence)
        return RevisionResult(
            "bad" if rounding.get(step) == self._after.get(step) else "skip", summary, evidence
        )


def _code_paths(pool: Pool, only: Sequence[str]) -> list[_CodePath]:
    """The same paths as `moehunt fingerprint` probes."""
    spaces = [signature.space() for signature in pool.info.signatures]
    return [
        (pool.info.signatures[index].name, case)
        for index, space in enumerate(narrowed(spaces, parse_only(only, spaces)))
        if space
        for case in code_paths(space, plain_layer(pool, index, space)).values()
    ]


def _fingerprint(pool: Pool, queries: Sequence[tuple[_CodePath, RoundingQuery]]) -> list[Verdict]:
    """A verdict for each query. Functions are matched by name, but a target's only one may be renamed."""
    indices = {signature.name: index for index, signature in enumerate(pool.info.signatures)}
    spaces = [signature.space() for signature in pool.info.signatures]
    futures, refusals = {}, {}
    for at, ((function, case), query) in enumerate(queries):
        index = indices.get(function, 0 if len(spaces) == 1 else None)
        reason = f"it has no {function}" if index is None else spaces[index].why_unsupported(case)
        if reason or index is None:
            refusals[at] = Verdict("refused", refusal=str(reason))
        else:
            futures[at] = pool.submit(CheckJob(case, index, rounding=query))
    return [refusals.get(at) or futures[at].result().verdict for at in range(len(queries))]


def _has_changed(verdict: Verdict) -> bool:
    return verdict.failure is not None and verdict.failure.check == "contract"


def _changed_step(before: Rounding, after: Rounding) -> str:
    """The first step with a new rounding, or else the first that lost one."""
    return next(step for step in after | before if before.get(step) != after.get(step))


def _change_text(before: Rounding, after: Rounding | None) -> str:
    if after is None:
        return f"{_UNIDENTIFIED} any more"
    step = _changed_step(before, after)
    return f"{step} is now rounded to {after[step]}" if step in after else f"{step} is no longer rounded"
