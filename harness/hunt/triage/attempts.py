"""Running variations of a failing case, to see which of them fail in the same way."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import msgspec

from moehunt.cases.case import Case
from moehunt.cases.fields import flatten
from moehunt.cases.search.space import Space
from moehunt.harness.jobs import CheckJob, Verdict
from moehunt.harness.workers.pool import Pool
from moehunt.reports.records.findings import Failure
from moehunt.reports.records.run import Counts

Symptom = tuple[str, str]
# These checks share a symptom: one bug may give NaN here, a wrong number there, and vary between calls.
VALUES: Symptom = ("values", "")
_VALUE_CHECKS = ("finite", "budget", "rms", "mean", "repeat")
# The parts of an error message that vary from case to case: numbers, shapes, dotted names and dtypes.
_VARYING = re.compile(
    r"\[[^]]*\]|\([\d, ]*\)|\S*(?:\d|\w[./]\w|::)\S*|\b(?:float|half|double|long|int|none)\b"
)


def symptom_of(failure: Failure) -> Symptom:
    """What must stay the same while a case is shrunk. Finding ids hash it, so it never changes."""
    if failure.check == "exception":  # the site is not enough: a C++ extension has one for all its errors
        return failure.check, f"{failure.site}: {_VARYING.sub('#', failure.summary.lower())}"
    return VALUES if failure.check in _VALUE_CHECKS else (failure.check, failure.site)


@dataclass(frozen=True)
class Attempt:
    """One try at reproducing a failure."""

    job: CheckJob
    after: tuple[CheckJob, ...] = ()  # run first, in the same fresh process

    @property
    def case(self) -> Case:
        return self.job.case

    def with_case(self, case: Case, **changes: Any) -> "Attempt":
        return replace(self, job=replace(self.job, case=case, **changes))


class AttemptRunner:
    """Runs attempts ahead of the hunt's own tasks, each only once, and tests them for `symptom`."""

    def __init__(self, pool: Pool, spaces: Sequence[Space], counts: Counts, symptom: Symptom) -> None:
        self.spaces, self.symptom = spaces, symptom
        self._pool, self._counts, self._fresh = pool, counts, False
        self._verdicts: dict[bytes, Verdict] = {}

    def use_fresh_processes(self) -> None:
        """From now on, start a process for each attempt. That is slower, but no earlier call can matter."""
        self._fresh, self._verdicts = True, {}

    def varied(self, attempt: Attempt, changes: Mapping[str, Any], keep: Collection[str]) -> Attempt | None:
        """`attempt` with `changes`, made valid without touching the fields in `keep`."""
        case = self.spaces[attempt.job.function_index].nearest_valid(
            flatten(attempt.case) | dict(changes), keep
        )
        return None if case is None else attempt.with_case(case)

    def fails(self, verdict: Verdict) -> bool:
        return verdict.failure is not None and symptom_of(verdict.failure) == self.symptom

    def passes(self, verdict: Verdict) -> bool:
        """Stricter than `not fails`: the case must have been able to show the failure."""
        return verdict.outcome == "passed" and (self.symptom[0] != "rounding" or verdict.rounding is not None)

    def verdicts(self, attempts: Sequence[Attempt]) -> list[Verdict]:
        keys = [msgspec.json.encode(each) for each in attempts]
        unseen = {key: each for key, each in zip(keys, attempts, strict=True) if key not in self._verdicts}
        futures = {
            key: self._pool.submit(
                each.job, after=each.after if each.after or self._fresh else None, urgent=True
            )
            for key, each in unseen.items()
        }
        self._counts.probes += len(futures)
        self._verdicts |= {key: future.result().verdict for key, future in futures.items()}
        return [self._verdicts[key] for key in keys]

    def first_failing(self, attempts: Iterable[Attempt]) -> Attempt | None:
        waiting = iter(attempts)
        while batch := list(islice(waiting, self._pool.size)):
            for attempt, verdict in zip(batch, self.verdicts(batch), strict=True):
                if self.fails(verdict):
                    return attempt
        return None

    def in_fresh_process(self, attempt: Attempt) -> Failure | None:
        """The attempt's failure, if it has the symptom. The result is not cached."""
        self._counts.probes += 1
        verdict = self._pool.submit(attempt.job, after=attempt.after, urgent=True).result().verdict
        return verdict.failure if self.fails(verdict) else None
