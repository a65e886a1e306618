"""One failing case, taken to the end: shrunk, confirmed in a fresh process, and explained."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from msgspec.structs import replace as changed

from moehunt.harness.hunt.triage.attempts import VALUES, Attempt, Prober
from moehunt.harness.hunt.triage.conditions import Need, find_needs, held_to_smallest
from moehunt.harness.hunt.triage.dedupe import kind_from_needs
from moehunt.harness.hunt.triage.shrink import Shrinker
from moehunt.harness.jobs import CheckJob
from moehunt.reports.records.findings import Failure

FLAKY_TRIES = 5


class Investigation:
    """Its fields hold what is known so far, also if `run` is interrupted.

    Shrinking does not move the case to the `avoided` functions of the target.
    """

    def __init__(self, prober: Prober, attempt: Attempt, failure: Failure, avoided: Collection[int]) -> None:
        self.failure, self.flaky = failure, False
        self.needs: list[Need] = []
        self._prober, self._first, self._avoided = prober, attempt, avoided
        self._shrinker = Shrinker(prober, attempt)

    @property
    def smallest(self) -> Attempt:
        return self._shrinker.best

    def run(self, earlier: Sequence[CheckJob]) -> None:
        """`earlier` is what the process had run before the case failed."""
        # Earlier calls can also hide a failure, as when they have grown a workspace already.
        if self.failure.check != "hang" and not self._prober.fails(self._prober.verdicts([self._first])[0]):
            self._prober.use_fresh_processes()
        if not self._shrink_and_confirm(self._first):
            self._without_luck(earlier)
        if self.flaky:
            return
        roomy = self.smallest
        if not (roomy.after or roomy.job.source):
            self.needs, roomy = find_needs(self._prober, roomy, self.failure.check)
            if roomy != self.smallest:
                self.needs = held_to_smallest(self._prober, self.smallest, self.needs)
        if self._prober.symptom == VALUES:
            self._explain(roomy)
        kind = "stale state" if roomy.after else kind_from_needs(self.failure, self.needs)
        self.failure = changed(self.failure, kind=kind)

    def _shrink_and_confirm(self, attempt: Attempt) -> bool:
        self._shrinker = Shrinker(self._prober, attempt)
        if attempt.job.source is None:
            self._shrinker.run(self._avoided)
        if self.failure.check == "hang":  # it ends its process each time, and is too dear to repeat
            return True
        confirmed = self._prober.alone(self.smallest)
        self.failure = confirmed or self.failure
        return confirmed is not None

    def _without_luck(self, earlier: Sequence[CheckJob]) -> None:
        """The small case passes in a fresh process, so chance or earlier calls had a part."""
        first, prober = self._first, self._prober
        self._shrinker = Shrinker(prober, first)
        failures = sum(prober.alone(first) is not None for _ in range(FLAKY_TRIES))
        with_history = replace(first, after=tuple(earlier))
        start = (
            first
            if failures == FLAKY_TRIES
            else with_history
            if not failures and earlier and prober.alone(with_history)
            else None
        )
        prober.use_fresh_processes()
        if start is None or not self._shrink_and_confirm(start):
            self._shrinker, self.flaky = Shrinker(prober, start or first), True

    def _explain(self, roomy: Attempt) -> None:
        """On a few numbers several mistakes give the same output, so the larger case decides."""
        wide = self._prober.verdicts([roomy.with_case(roomy.case, explain=True)])[0].failure
        if wide is None or wide.check != self.failure.check:
            return
        small = self.smallest.with_case(
            self.smallest.case, explain=bool(wide.mistake_code), suspect=wide.mistake_code
        )
        narrow = self._prober.verdicts([small])[0].failure
        self.failure = changed(
            wide,
            evidence=(
                narrow if narrow and narrow.mistake_code == wide.mistake_code else self.failure
            ).evidence,
        )
