"""Following a change of rounding contract: one step, on one code path."""

from collections.abc import Sequence
from dataclasses import dataclass

from moehunt.cases.case import Case
from moehunt.cases.fields import describe
from moehunt.harness.bisect.rig import Rig
from moehunt.harness.bisect.search import Inconclusive, Look, at_end
from moehunt.harness.config.options import parse_only
from moehunt.harness.hunt.schedule.paths import code_paths, plain_layer
from moehunt.harness.hunt.tasks import narrowed
from moehunt.harness.jobs import CheckJob, RoundingQuery, Verdict
from moehunt.harness.workers.pool import Pool
from moehunt.reports.records.contracts import Rounding
from moehunt.reports.render.text import contract_text, counted


@dataclass(frozen=True)
class _Path:
    function: str
    case: Case


class RoundingChange:
    """Each revision is held to the good end's rounding, as a hunt holds a target to a pinned contract."""

    def __init__(self, rig: Rig, pool: Pool, only: Sequence[str], baseline: Pool | None = None) -> None:
        self._rig, self._pool = rig, pool
        with at_end(rig, rig.history.good):
            baseline = rig.start(baseline or pool, rig.history.good)
        paths = _paths(baseline, only)
        with at_end(rig, rig.history.good):
            verdicts = _read(baseline, [(path, RoundingQuery(accepted=None)) for path in paths])
        read = [
            (path, each.rounding)
            for path, each in zip(paths, verdicts, strict=True)
            if each.rounding is not None
        ]
        with at_end(rig, rig.history.bad):
            asked = [(path, RoundingQuery(pinned=rounding)) for path, rounding in read]
            verdicts = _read(rig.start(pool, rig.history.bad), asked)
        changed = [(*each, now) for each, now in zip(read, verdicts, strict=True) if _has_changed(now)]
        if not changed:
            same = sum(each.rounding is not None for each in verdicts)
            raise Inconclusive(
                f"the ends round alike where both can be read: {same} of {counted(len(paths), 'code path')}"
            )
        self._path, self._before, verdict = min(changed, key=lambda each: each[2].rounding is None)
        self._after = verdict.rounding
        # With no contract that fits the bad end, any change is the one.
        self._step = None if self._after is None else _changed_step(self._before, self._after)
        self.ends = self._as_look(Verdict("passed", rounding=self._before)), self._as_look(verdict)
        change = _change(self._before, self._after)
        extent = f"{len(changed)} of {counted(len(read), 'code path')} changed"
        if others := sum(_change(before, now.rounding) != change for _, before, now in changed):
            extent += f", {others} in other ways; --only picks among them"
        self.subject = f"changed rounding: {change}\non {describe(self._path.case)}\n{extent}"

    def look(self, revision: str) -> Look:
        question = RoundingQuery(() if self._after is None else (self._after,), pinned=self._before)
        return self._as_look(*_read(self._rig.start(self._pool, revision), [(self._path, question)]))

    def confirm(self, before: str, culprit: str, seen: Look) -> tuple[Look, Look]:
        return self.look(before), seen

    def _as_look(self, verdict: Verdict) -> Look:
        rounding, step, failure = verdict.rounding, self._step, verdict.failure
        evidence = (
            failure.evidence.replace("the pinned ", "--good's: ") if failure else contract_text(rounding)
        )
        if not (_has_changed(verdict) or rounding is not None):
            reason = failure.summary if failure else verdict.refusal or "its output cannot show a rounding"
            return Look("skip", self._rig.without_folders(reason))
        if step is None:
            summary = "no contract fits" if rounding is None else "a contract fits"
            return Look("bad" if rounding is None else "good", summary, evidence)
        if rounding is None:
            return Look("skip", "no contract fits")
        how = rounding.get(step)
        summary = f"{step} is rounded to {how}" if how else f"{step} is not rounded"
        is_before, is_after = (how == (each or {}).get(step) for each in (self._before, self._after))
        return Look("good" if is_before else "bad" if is_after else "skip", summary, evidence)


def _paths(pool: Pool, only: Sequence[str]) -> list[_Path]:
    """Those that `moehunt fingerprint` reads."""
    interfaces = pool.info.signatures
    spaces = [interface.space() for interface in interfaces]
    return [
        _Path(interfaces[entry].name, case)
        for entry, space in enumerate(narrowed(spaces, parse_only(only, spaces)))
        if space
        for case in code_paths(space, plain_layer(pool, entry, space)).values()
    ]


def _read(pool: Pool, asked: Sequence[tuple[_Path, RoundingQuery]]) -> list[Verdict]:
    """A target's only function may be renamed; one of several is known by its name."""
    interfaces = pool.info.signatures
    entries = {interface.name: entry for entry, interface in enumerate(interfaces)}
    spaces = [interface.space() for interface in interfaces]
    futures, verdicts = {}, {}
    for at, (path, question) in enumerate(asked):
        entry = entries.get(path.function, 0 if len(interfaces) == 1 else None)
        objection = (
            f"it has no {path.function}" if entry is None else spaces[entry].why_unsupported(path.case)
        )
        if objection or entry is None:
            verdicts[at] = Verdict("refused", refusal=str(objection))
        else:
            futures[at] = pool.submit(CheckJob(path.case, entry, rounding=question))
    return [futures[at].result().verdict if at in futures else verdicts[at] for at in range(len(asked))]


def _has_changed(verdict: Verdict) -> bool:
    return verdict.failure is not None and verdict.failure.check == "contract"


def _changed_step(before: Rounding, after: Rounding) -> str:
    """The first new rounding, or else the first lost one."""
    return next(step for step in after | before if before.get(step) != after.get(step))


def _change(before: Rounding, after: Rounding | None) -> str:
    if after is None:
        return "no contract fits any more"
    step = _changed_step(before, after)
    return f"{step} is now rounded to {after[step]}" if step in after else f"{step} is no longer rounded"
