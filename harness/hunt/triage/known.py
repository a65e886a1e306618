"""A known finding excuses only itself. A failure that is wider, worse or of another kind is new."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from math import inf
from statistics import median
from threading import RLock
from typing import Any

from moehunt.cases.case import DEFAULTS, SIZES, Case
from moehunt.cases.fields import DISTRIBUTIONS, INCIDENTAL, VARIANTS, active_options, flatten
from moehunt.cases.search.space import Space
from moehunt.harness.hunt.baseline import is_shipped
from moehunt.harness.hunt.triage.attempts import (
    GROSS_ERROR,
    INEXACT,
    VALUES,
    Attempt,
    AttemptRunner,
    Clock,
    OutOfTime,
    can_cause,
    code_options,
    has_magnitudes,
    symptom_of,
)
from moehunt.harness.hunt.triage.conditions import ConditionSearch
from moehunt.harness.hunt.triage.dedupe import is_as_recorded
from moehunt.harness.jobs import STATISTICAL_CHECKS, CheckJob, Verdict
from moehunt.reports.records.extent import SHOWN_VALUES, SMALLEST_TILE, Condition, Extent, FailureRate
from moehunt.reports.records.findings import CAST, NONDETERMINISM, Failure
from moehunt.reports.records.known import KnownFinding

UNMEASURED_RETRIES = 66  # an entry may not say if it is flaky; one failure in ten gives 0.9^66 < 0.001
_SEEDS = 4
# How much larger an error may be, and still be the same bug's. On one case, only the order of sums varies.
# From case to case, a wrong factor keeps its size; other errors were seen to vary by less than this.
_SAME_CASE, _SAME_FACTOR, _SAME_NOISE = 1.25, 2, 16
_MARGINAL = 8  # times the budget: an error that other values of the same case may hide
_LOST = 0.5  # a relative error; on an H200, layers that ran without their weights were off by 0.6 or more
_EPSILON = {"fp32": 2**-23, "fp16": 2**-10, "bf16": 2**-7}
_READABLE_WIDTH = 32  # in narrower layers, cancellation leaves rows inconclusive


@dataclass
class KnownBug:
    """A known finding as one of the target's functions shows it in this run: `attempt` gave `failure`."""

    known: KnownFinding
    attempt: Attempt
    failure: Failure
    runner: AttemptRunner
    rate: FailureRate | None  # set if it is flaky
    extent: Extent | None  # None until it is needed, if the entry has none for this function
    has_changed: bool = False  # it was accepted as a cast, and its error is no longer one

    @property
    def conditions(self) -> Sequence[Condition]:
        return self.extent.conditions if self.extent else ()


class KnownBugs:
    """The known findings that still fail as they were accepted. Investigations use it from their threads.

    `names` has those of the target's functions, and `spaces` what each supports.
    """

    def __init__(self, clock: Clock, spaces: Sequence[Space], names: Sequence[str]) -> None:
        self._clock, self._spaces, self._names = clock, spaces, names
        self._bugs: list[KnownBug] = []
        self._tried_in: set[tuple[str, int]] = set()  # each finding's id, and a function's index
        self._lock = RLock()
        self.unverified: set[str] = set()  # the ids that excused a failure with no time left to test it

    def recheck(
        self, known: KnownFinding, attempt: Attempt, job: CheckJob, verdict: Verdict
    ) -> tuple[Verdict, str | None]:
        """Judges the `verdict` of `job`, the finding's own case, and retries a pass that may be luck.

        Returns the deciding verdict, and why its failure is not the accepted one. That is None if it is.
        """
        self._tried_in.add((known.id, attempt.job.function_index))
        rate = known.extent.rate if known.extent else None
        runner, passes = AttemptRunner(self._clock, self._spaces, known.failure), 0
        while verdict.outcome == "passed" and passes < _retries(known):
            passes += 1
            (verdict,) = runner.verdicts([Attempt(job, attempt.after, passes)])
        if (failure := verdict.failure) is None:
            return verdict, verdict.refusal
        if not rate and (passes or known.flaky or known.failure.kind == NONDETERMINISM):
            rate = FailureRate(1, passes) if passes else FailureRate(4, 4)
        is_same = symptom_of(failure) == runner.symptom and (rate or is_as_recorded(known.failure, failure))
        if not (is_same or _differs_by_device(known, failure)):
            return verdict, failure.summary
        before, now = known.failure.error_ratio, failure.error_ratio or inf
        if not rate and before and has_grown(before, now):
            return verdict, f"its error has grown from {before:.3g} to {now:.3g} times the budget"
        if not self._may_be_in(known, attempt.job.function_index):
            return verdict, f"it now fails in {self._names[attempt.job.function_index]} too"
        try:
            if rate and not passes and not runner.is_flaky_too(attempt, failure, rate):
                return verdict, "it was flaky, and now fails every time"
        except OutOfTime:
            self.unverified.add(known.id)
        self.add(known, attempt, failure, rate)
        return verdict, None

    def add(
        self,
        known: KnownFinding,
        attempt: Attempt,
        failure: Failure,
        rate: FailureRate | None = None,
        extent: Extent | None = None,
    ) -> KnownBug:
        names = known.extent.functions[:1] if known.extent and len(self._names) > 1 else ()
        is_original = attempt.case == known.case and names in ((), (self._names[attempt.job.function_index],))
        runner = AttemptRunner(self._clock, self._spaces, failure, budgeted=False)
        bug = KnownBug(
            known, attempt, failure, runner, rate, extent or (known.extent if is_original else None)
        )
        self._bugs.append(bug)
        return bug

    def neighbors(self, known: KnownFinding, index: int) -> list[Case]:
        """Cases that differ from the finding's in one field, and passed when it was accepted."""
        runner, attempt = (
            AttemptRunner(self._clock, self._spaces, known.failure),
            Attempt(CheckJob(known.case, index)),
        )
        if known.after or is_shipped(known) or (known.flaky and not known.extent):
            return []
        conditions = known.extent.conditions if known.extent else self._implied(known, attempt)
        varied = [
            _with_value(runner, attempt, each.name, value)
            for each in conditions
            if each.confirmed and not each.only_when_larger
            for value in each.passing[:SHOWN_VALUES]
        ]
        return [each.case for each in varied if each]

    def excusing(
        self,
        attempt: Attempt,
        failure: Failure,
        earlier: Sequence[CheckJob] = (),
        without: Collection[str] = (),
    ) -> KnownBug | None:
        """The known bug, other than those with the ids `without`, that `attempt`'s failure is shown to be.

        `earlier` is what its process had run before.
        """
        with self._lock:
            candidates = [each for each in self._candidates(attempt, failure) if each.known.id not in without]
            for bug in candidates:
                try:
                    if self._is_cause(bug, attempt, failure, earlier):
                        return bug
                    # Two bugs at once look like neither, so take this one away.
                    for other in _without_bug(bug, attempt) if candidates[1:] else ():
                        rest = bug.runner.failure_of(other)
                        if rest and self.excusing(other, rest, (), [*without, bug.known.id]):
                            return bug
                except OutOfTime:
                    is_grossly_worse = (
                        (failure.relative_error or 0) > GROSS_ERROR > (bug.failure.relative_error or inf)
                    )
                    if bug.rate or (can_cause(bug.failure, failure, attempt.case) and not is_grossly_worse):
                        self.unverified.add(bug.known.id)
                        if is_shipped(bug.known) or all(c.is_met_by(attempt.case) for c in bug.conditions):
                            return bug
            return None

    def with_cast_in(self, stage: str, attempt: Attempt) -> list[KnownBug]:
        """The known casts in `stage` whose conditions `attempt` meets, whatever its sizes."""
        return [
            bug
            for bug in self._bugs
            if (bug.known.failure.kind, bug.known.failure.stage) == (CAST, stage)
            and bug.attempt.job.function_index == attempt.job.function_index
            and all(
                each.name in SIZES or each.is_met_by(attempt.case) for each in self._extent(bug).conditions
            )
        ]

    def _may_be_in(self, known: KnownFinding, index: int) -> bool:
        """A target's only function may be renamed."""
        names = known.extent.functions if known.extent else ()
        return not names or len(self._names) == 1 or self._names[index] in names

    def _candidates(self, attempt: Attempt, failure: Failure) -> Iterator[KnownBug]:
        """The bugs in this function that have the symptom, and need no option that the case lacks."""
        index, options = attempt.job.function_index, code_options(attempt.case)
        for bug in (each for each in self._bugs if each.runner.symptom == symptom_of(failure)):
            if bug.attempt.job.function_index != index:
                self._look_for(bug, index)
            elif bug.attempt.after:
                if set(code_options(bug.attempt.case)) <= set(options):
                    yield bug
            elif (
                not any(_rules_out(each, attempt.case) for each in self._extent(bug).conditions)
                and not bug.has_changed
            ):
                yield bug

    def _look_for(self, bug: KnownBug, index: int) -> None:
        """Adds the bug for a function that does not take its case, if that fails the nearest one alike."""
        known, failure = bug.known, bug.known.failure
        # Without a list of functions, a wrong value that nothing identifies may be any other bug.
        is_identified = bool(
            code_options(known.case) or failure.mistake or failure.kind == CAST or failure.site
        )
        is_listed = known.extent is not None and self._names[index] in known.extent.functions
        if (known.id, index) not in self._tried_in and (is_listed or (is_identified and not known.extent)):
            self._tried_in.add((known.id, index))
            there = bug.runner.moved(bug.attempt, index)
            try:
                found = there and bug.runner.diagnosis(there, failure.mistake_code)
            except OutOfTime:
                found = bug.failure
                self.unverified.add(known.id)
            if there and found and is_as_recorded(failure, found):
                self.add(known, there, found, bug.rate)

    def _extent(self, bug: KnownBug) -> Extent:
        """The stored one. Failing that today's, less the values that are known to have passed before."""
        if bug.extent:
            return bug.extent
        runner, attempt = AttemptRunner(self._clock, self._spaces, bug.failure), bug.attempt
        before = list(self._implied(bug.known, attempt))
        search = ConditionSearch(runner, attempt, unstated=True)
        try:
            today = {each.name: each for each in search.run()}
            if (
                search.by_chance
                and not bug.rate
                and (rate := runner.rate(runner.repeated(attempt, 12))).passed
            ):
                bug.rate = rate
            for each in () if bug.rate else before:  # a flaky case was not shrunk
                if lost := [
                    value for value in each.passing if _always_fails(runner, attempt, each.name, value)
                ]:
                    now = today.get(each.name, each)
                    failing = tuple(
                        value for value in now.failing if value not in lost and each.name not in SIZES
                    )
                    today[each.name] = Condition(each.name, each.value, failing, (*lost, *now.passing))
            if bug.known.failure.kind == CAST and runner.symptom == VALUES and not is_shipped(bug.known):
                found = runner.diagnosis(search.enlarged)
                bug.has_changed = bool(found and found.kind != CAST and (found.relative_error or 0) > 0.5)
        except OutOfTime:
            self.unverified.add(bug.known.id)
            today = {each.name: each for each in before if each.name not in SIZES or each.is_edge}
        bug.extent = Extent(conditions=tuple(today.values()), by_chance=search.by_chance)
        return bug.extent

    def _implied(self, known: KnownFinding, attempt: Attempt) -> Iterator[Condition]:
        """What a shrunk case shows by itself: the simpler cases that shrinking tried did not fail.

        Shipped cases were chosen to be read, and not all were shrunk. Neither was one moved to this function.
        """
        case, space = attempt.case, self._spaces[attempt.job.function_index]
        is_shrunk = case == known.case and not is_shipped(known)
        for name, value in active_options(case).items():
            values = space.options.get(name, ())
            simpler = values[: values.index(value)] if value in values else values[:1]
            simpler = simpler[: 1 if not is_shrunk else None if name in VARIANTS else 2]
            if simpler and (is_shrunk or name in code_options(case)):
                yield Condition(name, value, (), simpler)
        for name in SIZES if is_shrunk and known.failure.check not in STATISTICAL_CHECKS else ():
            if (size := getattr(case, name)) != 1:
                yield Condition(name, size, (), (size - 1 if size else 1,))

    def _is_cause(
        self, bug: KnownBug, attempt: Attempt, failure: Failure, earlier: Sequence[CheckJob]
    ) -> bool:
        runner, case, known = bug.runner, attempt.case, bug.known
        if bug.attempt.after:
            histories = (tuple(each) for each in (bug.attempt.after, earlier[-1:], earlier) if each)
            after_them = (runner.in_fresh_process(replace(attempt, after=each)) for each in histories)
            is_stale = can_cause(bug.failure, failure, case) and not runner.in_fresh_process(attempt)
            return is_stale and any(after_them)
        unmet = [each for each in bug.conditions if not each.is_met_by(case)]
        if bug.rate:
            return not unmet and runner.is_flaky_too(attempt, failure, bug.rate)
        # Rounding or luck can hide a wrong value from the search for conditions, but not an exception.
        if failure.check == "exception" and is_shipped(known) and any(_passes(each, case) for each in unmet):
            return False
        if unmet and not _are_hidden(bug, unmet, attempt, failure):
            return False
        if not (is_shipped(known) or (bug.extent and bug.extent.by_chance)):
            # Between the sizes that were tried, a condition is a guess: the bug's own case must bear it out.
            for each in (each for each in bug.conditions if each.passing_above and each not in unmet):
                resized = _with_value(runner, bug.attempt, each.name, getattr(case, each.name))
                if resized and runner.passes(runner.verdicts([resized])[0]):
                    return False
        mistake = known.failure.mistake_code
        if mistake and (found := runner.diagnosis(attempt, mistake)) and found.code == mistake:
            return True
        if not can_cause(known.failure.with_evidence_of(bug.failure), failure, case):
            return _is_loose(known) and _may_look_like(bug, failure, case)
        if mistake and failure.check != "finite":
            if _is_loose(known) and known.failure.kind == "precision":
                return False  # its mistake matches inconclusive rows too, so the diagnosis was final
            widths = {name: max(getattr(case, name), _READABLE_WIDTH) for name in ("hidden", "intermediate")}
            plain = runner.varied(attempt, widths | {name: DEFAULTS[name] for name in DISTRIBUTIONS}, ())
            if plain and (found := runner.diagnosis(plain, mistake)):
                return found.code == mistake
            # An entry for a stage excuses only what its mistake reproduces.
            if is_shipped(known) and not _is_loose(known):
                return False
        return failure.check != "budget" or not _is_worse(bug, attempt, failure)


def has_grown(before: float, now: float) -> bool:
    """For two error ratios on one case. The rounding of a correct kernel adds up to one budget to either."""
    return now > _SAME_CASE * before + 2


def _is_loose(known: KnownFinding) -> bool:
    """A shipped entry for a layer, whose many other roundings change its look from device to device."""
    return is_shipped(known) and known.case.op == "layer"


def _may_look_like(bug: KnownBug, failure: Failure, case: Case) -> bool:
    """Whether a bug that failed one check of the values may fail another on other inputs or devices."""
    if bug.failure.check in INEXACT:
        return has_magnitudes(case)
    return bug.failure.check != "finite" or _is_garbage(failure)


def _is_garbage(failure: Failure) -> bool:
    """Unwritten memory gives NaN, 0 or any other number, but not one near the right value."""
    return failure.check not in INEXACT or (failure.relative_error or 0) >= _LOST


def _retries(known: KnownFinding) -> int:
    """How many more passes show that the finding is fixed."""
    if known.extent:
        return known.extent.rate.tries_to_rule_out() if known.extent.rate else 0
    return 0 if is_shipped(known) or (known.after and not known.flaky) else UNMEASURED_RETRIES


def _with_value(runner: AttemptRunner, attempt: Attempt, name: str, value: Any) -> Attempt | None:
    """None if the target takes no such case."""
    kept = active_options(attempt.case) if name in SIZES else ()
    return runner.varied(attempt, {name: value}, [name, *kept])


def _always_fails(runner: AttemptRunner, attempt: Attempt, name: str, value: Any) -> bool:
    varied, seeds = _with_value(runner, attempt, name, value), 1 if runner.failure.check == "hang" else _SEEDS
    return varied is not None and all(runner.failure_of(varied.reseeded(step)) for step in range(seeds))


def _rules_out(condition: Condition, case: Case) -> bool:
    """Whether `case` runs other code than the bug needs. A number or a bias may only be too small."""
    value = flatten(case).get(condition.name)
    is_degree = not isinstance(value, str) or condition.name == "e_score_correction_bias"
    is_off = value == DEFAULTS.get(condition.name)
    return condition.is_option and not condition.is_met_by(case) and (is_off or not is_degree)


def _differs_by_device(known: KnownFinding, failure: Failure) -> bool:
    """Whether `failure`, on a shipped finding's own case, is how the finding may look on another device.

    Unwritten memory is NaN on one and a number on another. The finding's conditions then bound what it
    excuses, so it must have some.
    """
    is_bounded = bool(is_shipped(known) and known.extent and known.extent.conditions)
    is_nan = known.failure.check == "finite"
    return is_bounded and is_nan and symptom_of(failure) == VALUES and _is_garbage(failure)


def _passes(condition: Condition, case: Case) -> bool:
    """Whether `case` has a value that is recorded to pass, so that no guess is needed."""
    return condition.name not in SIZES and flatten(case).get(condition.name) in condition.passing


def _without_bug(bug: KnownBug, attempt: Attempt) -> Iterator[Attempt]:
    """`attempt` with one of the bug's conditions broken."""
    for each in bug.conditions:
        varied = _with_value(bug.runner, attempt, each.name, each.passing[0])
        if varied and each.is_met_by(attempt.case) and not each.is_met_by(varied.case):
            yield varied


def _are_hidden(bug: KnownBug, unmet: Sequence[Condition], attempt: Attempt, failure: Failure) -> bool:
    """Whether the bug is there without the `unmet` conditions too, and only did not show in its own case.

    That is plausible if it depends on luck, on a distribution, or on an error as small as the rounding.
    Its own case must still pass with those values, and this failure must need another of its conditions.
    """
    runner, case, error = (
        bug.runner,
        attempt.case,
        bug.failure.relative_error or _EPSILON[bug.attempt.case.dtype],
    )
    is_marginal = failure.check in INEXACT and (failure.error_ratio or inf) <= _MARGINAL
    is_marginal &= _EPSILON[case.dtype] / 4 <= error < GROSS_ERROR
    is_marginal &= not any(each.name in SIZES for each in unmet)
    is_unbounded = _is_loose(bug.known) and bug.known.extent is None  # its conditions are today's guess
    is_lucky = is_unbounded or (bug.extent is not None and bug.extent.by_chance)
    if not (is_marginal or is_lucky or all(each.name in DISTRIBUTIONS or each.is_option for each in unmet)):
        return False
    for each in () if _is_loose(bug.known) else unmet:
        is_checkable = each.confirmed and not each.only_when_larger
        if is_checkable and _always_fails(runner, bug.attempt, each.name, flatten(case).get(each.name)):
            return False
    others = list(_without_bug(bug, attempt))
    if not others:
        return is_marginal or all(each.name in DISTRIBUTIONS for each in unmet) or is_unbounded
    return not all(map(runner.failure_of, others))


def _is_worse(bug: KnownBug, attempt: Attempt, failure: Failure) -> bool:
    """Whether `failure`'s error is more than the bug gives, both relative to the value and to the budget.

    The budget depends on the case, so the bug is measured again with this case's dtypes and distributions.
    """
    runner, case = bug.runner, attempt.case

    def samples(start: Attempt | None) -> list[Failure]:
        failures = (runner.failure_of(start.reseeded(step)) for step in range(_SEEDS)) if start else ()
        return [each for each in failures if each and each.check == "budget"]

    def relative(each: Failure, rounding: int = -1) -> float:
        """Give or take what a correct kernel's rounding may have added."""
        return (each.relative_error or inf) * (1 + rounding / (each.error_ratio or inf))

    own = samples(bug.attempt)
    limit = _SAME_CASE * max((relative(each, +1) for each in own), default=0)
    if relative(failure) <= limit:
        return False
    is_factor = len(own) == _SEEDS and all((each.error_ratio or 0) > _MARGINAL for each in own)
    is_factor = is_factor and max(map(relative, own)) <= min(relative(each, +1) for each in own)
    if not is_factor and own and median(map(relative, own)) > GROSS_ERROR:
        return False  # it may give any value at all
    like = {name: value for name, value in flatten(case).items() if name in INCIDENTAL and name not in SIZES}
    if is_factor:
        like |= {"hidden": case.hidden, "intermediate": case.intermediate}
    else:  # at extreme magnitudes, a cast can lose the whole value
        limit, like["tokens"] = (
            inf if has_magnitudes(case) else 0.5,
            max(bug.attempt.case.tokens, SMALLEST_TILE),
        )
    similar = samples(runner.varied(bug.attempt, like, code_options(bug.attempt.case)))
    ratio = max((each.error_ratio or inf for each in similar if relative(each) <= limit), default=1)
    return (failure.error_ratio or inf) > (_SAME_FACTOR if is_factor else _SAME_NOISE) * ratio
