"""The history of each finding: what became of its case in each run that tried it.

A finding is open from a failure until each of its cases has passed, or it is accepted. That a hunt did not
find it again is no evidence.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Literal, NamedTuple

from moehunt.reports.history.nights import History, Night, StoredFinding, StoredRun, is_same_bug
from moehunt.reports.records.findings import Finding
from moehunt.reports.records.run import Recheck, Run

Outcome = Literal["failed", "failed_otherwise", "refused", "inconclusive", "passed", "accepted", "not_tried"]

# Completes "Its case ...". Of several cases in one run, the first in this order speaks for the finding.
OUTCOME_TEXTS: dict[Outcome, str] = {
    "failed": "failed",
    "failed_otherwise": "failed in another way",
    "refused": "was refused",
    "inconclusive": "could not be judged",
    "passed": "passed",
    "accepted": "was accepted",
    "not_tried": "was not tried",
}


class Attempt(NamedTuple):
    """What became of one of a finding's cases in one run."""

    stored: StoredFinding
    outcome: Outcome
    run: Run
    night: Night  # the run's own, or for a plain `moehunt replay` that of the last run before it
    detail: str = ""  # the other failure, or the reason for the refusal


@dataclass(eq=False)
class FindingHistory:
    """One bug. Other seeds shrink it to other cases, and it is fixed only when all of them pass."""

    attempts: list[Attempt] = field(default_factory=list)  # oldest first
    cases: list[StoredFinding] = field(default_factory=list)  # the last sighting of each, the latest last
    failing: list[Attempt] = field(default_factory=list)  # the last attempt at each case that has not passed
    accepted: StoredFinding | None = None  # the case that is among the known findings
    opened_at: int = 0  # in `attempts`: the failure since which it is open, or was when it was closed
    closed_at: int | None = None  # the pass or the acceptance that closed it

    @property
    def is_open(self) -> bool:
        return bool(self.failing)

    @property
    def opened(self) -> Attempt:
        return self.attempts[self.opened_at]

    @property
    def closed(self) -> Attempt | None:
        return None if self.closed_at is None else self.attempts[self.closed_at]

    @property
    def latest(self) -> Attempt:
        """The attempt that describes it now: the worst of the last run that left a case failing."""
        if not self.failing:
            return self.attempts[-1]
        return _worst([each for each in self.failing if each.run is self.failing[-1].run])

    def add(self, attempt: Attempt) -> None:
        """Records `attempt`, which must be later than all others."""
        was_open = self.is_open
        others = [each for each in self.failing if not each.stored.has_case_of(attempt.stored.finding)]
        was_failing = len(others) < len(self.failing)
        if attempt.outcome == "accepted":
            self.failing, self.accepted = [], attempt.stored
        elif attempt.outcome == "passed":
            self.failing = others
        elif was_failing or attempt.outcome in ("failed", "failed_otherwise"):  # a refusal undoes no fix
            self.failing, self.accepted = [*others, attempt], None
        if self.is_open and not was_open:
            self.opened_at, self.closed_at = len(self.attempts), None
        elif was_open and not self.is_open:
            self.closed_at = len(self.attempts)
        self.attempts.append(attempt)

    def case_like(self, finding: Finding) -> StoredFinding | None:
        """Its case that is also that of `finding`, and fails in the same way."""
        candidates = [self.accepted] if self.accepted else self.cases  # accepting one case excuses no other
        same = (each for each in candidates if each.has_case_of(finding))
        return next((each for each in same if _fails_alike(each.finding, finding)), None)

    def timeline(self, nights: Sequence[Night]) -> list[list[Attempt]]:
        """An attempt for each run, and "not_tried" for `nights` with none, in stretches of one outcome."""
        first, tried = self.attempts[0], {each.run.started for each in self.attempts}
        rows = [_worst(list(same)) for _, same in groupby(self.attempts, key=lambda each: id(each.run))]
        rows += [
            Attempt(first.stored, "not_tried", night.runs[0], night)
            for night in nights
            if night.started > first.run.started and tried.isdisjoint(run.started for run in night.runs)
        ]
        rows.sort(key=lambda each: each.run.started)
        return [list(same) for _, same in groupby(rows, key=lambda each: each.outcome)]


class FindingHistories:
    """The findings of one history, followed through its runs in the order in which they started."""

    def __init__(self, history: History) -> None:
        self.all: list[FindingHistory] = []
        self.nights_with_open: set[Night] = set()  # those that ended with an open finding
        self._history = history
        runs: list[tuple[StoredRun, Night | None]] = [(each, None) for each in history.replays]
        runs += [(each, night) for night in history.nights for each in night.stored]
        latest = history.nights[0]
        for stored, night in sorted(runs, key=lambda each: each[0].run.started):
            if night is None:
                self._read_replay(stored.run, latest)
                continue
            self._read(stored, latest := night)
            if stored is night.stored[-1]:
                self._accept_listed(night)
                if self.open:
                    self.nights_with_open.add(night)

    @property
    def open(self) -> list[FindingHistory]:
        return [each for each in self.all if each.is_open]

    def cases_to_replay(self) -> list[StoredFinding]:
        """The cases of the findings that each pass's last hunt did not find, and no night has seen pass.

        A pass in a plain `moehunt replay` is checked again, since that fix may never have been committed.
        """
        cases, hunts = [], {run.is_backward: run for run in self._history.tonight.runs_of("hunt")}
        for each in self.all:
            nightly = [one for one in each.attempts if any(one.run is run for run in one.night.runs)]
            if each.accepted or any(nightly[-1].run is hunt for hunt in hunts.values()):
                continue
            for case in each.cases:
                last = next(one for one in reversed(nightly) if one.stored.has_case_of(case.finding))
                if last.outcome != "passed" or any(
                    one.stored.has_case_of(case.finding) for one in each.failing
                ):
                    cases.append(case)
        return cases

    def _read(self, stored: StoredRun, night: Night) -> None:
        run, findings = stored.run, [each for each in stored.findings if not each.is_from_dump]
        if run.command == "replay":
            rechecks = run.rechecks or list(self._passes_of_first_release(stored, night))
            followed = self._read_replay(run, night, rechecks)
            findings = [
                each for each in findings if not any(one.has_case_of(each.finding) for one in followed)
            ]
        new = [each for each in findings if each.finding.known is None]
        if run.command != "replay":
            self._read_known(run, night, new)
        # The findings of one run are different bugs, so each takes a history of its own, by its case first.
        taken = {id(each): self._history_with_case(each.finding) for each in new}
        for each in new:
            others = [one for one in self.all if not one.accepted and one not in taken.values()]
            similar = (one for one in reversed(others) if is_same_bug(one.cases[-1].finding, each.finding))
            history = taken[id(each)] = taken[id(each)] or next(similar, None) or FindingHistory()
            if not history.attempts:
                self.all.append(history)
            history.cases = [*(one for one in history.cases if not one.has_case_of(each.finding)), each]
            history.add(Attempt(each, "failed", run, night))

    def _history_with_case(self, finding: Finding) -> FindingHistory | None:
        return next((each for each in reversed(self.all) if each.case_like(finding)), None)

    def _read_known(self, run: Run, night: Night, new: Sequence[StoredFinding]) -> None:
        """A hunt tries the case of each known finding, which shows that the finding has been accepted."""
        others = [
            each for each in run.rechecks if each.outcome != "failed"
        ]  # these are not in `run.findings`
        for history in self.open:
            listed = [history.case_like(each) for each in run.findings if each.known is not None]
            if not any(is_same_bug(history.cases[-1].finding, each.finding) for each in new):
                listed += [case for case in history.cases for each in others if _is_recheck_of(each, case)]
            # A case that has become worse than what was accepted is reported as a new finding.
            worse = [history.case_like(each.finding) for each in new]
            if case := next(
                (each for each in listed if each and not any(each is one for one in worse)), None
            ):
                history.add(Attempt(case, "accepted", run, night))

    def _accept_listed(self, night: Night) -> None:
        """A known finding whose case is refused or fails in another way is listed only by its id."""
        listed = {name for run in night.runs for name in run.fixed}
        for history in self.open:
            if all(each.outcome != "failed" for each in history.failing):
                for each in (each for each in history.failing if each.stored.finding.id in listed):
                    history.add(Attempt(each.stored, "accepted", night.runs[-1], night))
                    break

    def _read_replay(self, run: Run, night: Night, rechecks: Sequence[Recheck] = ()) -> list[StoredFinding]:
        """Adds what `run` saw of each case that is followed, and returns those cases."""
        followed = []
        for history in self.all:
            for case in history.cases:
                if result := self._replayed(case, run, rechecks or run.rechecks):
                    followed.append(case)
                    if not history.accepted:  # a replay does not look at the known findings
                        history.add(Attempt(case, result[0], run, night, result[1]))
        return followed

    def _replayed(
        self, case: StoredFinding, run: Run, rechecks: Sequence[Recheck]
    ) -> tuple[Outcome, str] | None:
        """The outcome of `case` in the replay `run`, with its detail. None if that says nothing about it."""
        own = [each for each in rechecks if _is_recheck_of(each, case)]
        failures = [each for each in run.findings if case.has_case_of(each) and (own or not run.rechecks)]
        if failures:
            # Two bugs may share an id and a case, and then only the failure tells which one was replayed.
            twins = sum(_is_recheck_of(each, one) for each in own[:1] for it in self.all for one in it.cases)
            if twins == 1:
                return own[0].outcome, own[0].detail
            if any(_fails_alike(case.finding, each) for each in failures):
                return "failed", ""
            return "failed_otherwise", failures[0].failure.summary
        if not own or (own[0].outcome == "passed" and not case.is_judged_alike_by(run)):
            return None
        # Refusing a pinned path is a failure, so this one was unpinned, which is how it is accepted.
        is_unpinned = own[0].outcome == "refused" and case.finding.failure.check == "contract"
        return "accepted" if is_unpinned and case.is_judged_alike_by(run) else own[0].outcome, own[0].detail

    def _passes_of_first_release(self, stored: StoredRun, night: Night) -> Iterator[Recheck]:
        """The first release recorded only a replay's failures, and how many cases it judged.

        Its nightly replayed the last hunt's findings that it had not found again. If the count is theirs,
        each of them that has no failure has passed.
        """
        run, nights = stored.run, self._history.nights
        hunts = [each for each in night.stored if each.folder == stored.folder.with_name("hunt")]
        last = next((each for each in reversed(nights[: nights.index(night)]) if each.hunted), None)
        if not (hunts and last and stored.folder.name == "replay" and run.stopped_by == "done"):
            return
        missed = [
            finding
            for finding in (each.finding for each in last.findings if each.finding.known is None)
            if not any(finding.id == each.id or is_same_bug(finding, each) for each in hunts[0].run.findings)
        ]
        passed = [one for one in missed if not any(each.case == one.case for each in run.findings)]
        if (run.counts.judged, run.counts.failed) == (len(missed), len(missed) - len(passed)):
            for each in passed:
                if each.failure.check == "hang":  # the replay's timeout is not known
                    continue
                yield Recheck(finding=each.id, case=each.case, after=each.after, outcome="passed")


def _worst(attempts: Sequence[Attempt]) -> Attempt:
    return min(reversed(attempts), key=lambda each: list(OUTCOME_TEXTS).index(each.outcome))


def _is_recheck_of(recheck: Recheck, case: StoredFinding) -> bool:
    """A replay names a case after its file, and numbers the names that repeat."""
    is_named = re.fullmatch(rf"{re.escape(case.finding.id)}(-\d+)?", recheck.finding)
    return bool(is_named) and case.has_case_of(recheck)


def _fails_alike(saved: Finding, other: Finding) -> bool:
    """For two failures of one case. A source line may move, and a mistake is not always diagnosed."""
    one, two = saved.failure, other.failure
    sites = {re.sub(r"\d+", "N", each.site) for each in (one, two)}
    return one.check == two.check and len(sites) == 1 and one.mistake_code == two.mistake_code
