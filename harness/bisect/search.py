"""The binary search, for any predicate and any kind of revision."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from moehunt.cases.errors import InvalidInput
from moehunt.harness.bisect.history import Checkouts, Mark
from moehunt.harness.jobs import InternalError

_MAX_SKIPS = 25  # in a row; git would go on through every commit that is left
_MAX_NOISY = 3


@dataclass(frozen=True)
class RevisionResult:
    mark: Mark
    summary: str
    evidence: str = ""
    noisy: bool = False  # skipped because of timing noise, which the next revision will have too


ResultPair = tuple[RevisionResult, RevisionResult]  # of an older revision and a newer one


class Inconclusive(Exception):
    """No single revision can be blamed."""


class Predicate(Protocol):
    """Decides whether a revision is good or bad. Its constructor tests --good and --bad, and sets `ends`."""

    subject: str  # what is being followed, for the log
    ends: ResultPair

    def test(self, revision: str) -> RevisionResult: ...

    def confirm(self, parent: str, culprit: str, result: RevisionResult) -> ResultPair:
        """Test the last step again: from `parent` to `culprit`, whose earlier result is `result`."""
        return self.test(parent), result


def find_good(checkouts: Checkouts, predicate: Predicate, show: Callable[[str, RevisionResult], None]) -> str:
    """Tries 1, 2, 4 and so on revisions before --bad, and then halves the gap behind the oldest bad one."""
    line, tried, oldest_bad = checkouts.history.lineage(), {0}, 0
    doubling = [min(2**power, len(line) - 1) for power in range(len(line).bit_length() + 1)]
    while True:
        behind = min((each for each in tried if each > oldest_bad), default=oldest_bad)
        index = next((each for each in (*doubling, (oldest_bad + behind) // 2) if each not in tried), None)
        if index is None:
            title = checkouts.history.title(line[oldest_bad])
            raise Inconclusive(f"the case passes nowhere that was tried; it fails as far back as {title}")
        result = _tested(checkouts, predicate, line[index])
        if result.mark == "good":
            return line[index]
        show(line[index], result)
        checkouts.keep_only({line[0]})
        tried.add(index)
        oldest_bad = index if result.mark == "bad" else oldest_bad


def _tested(checkouts: Checkouts, predicate: Predicate, revision: str) -> RevisionResult:
    try:
        return predicate.test(revision)
    except (InvalidInput, InternalError) as error:
        return RevisionResult("skip", checkouts.relative_paths(str(error)))


class Search:
    """One bisection. `suspects` stays valid if `run` is interrupted; `show` is called with each result."""

    def __init__(
        self, checkouts: Checkouts, predicate: Predicate, show: Callable[[str, RevisionResult], None]
    ) -> None:
        self._checkouts, self._history, self._predicate, self._show = (
            checkouts,
            checkouts.history,
            predicate,
            show,
        )
        self._results: dict[str, RevisionResult] = {}
        self._record(self._history.good, predicate.ends[0])
        self._record(self._history.bad, predicate.ends[1])

    @property
    def suspects(self) -> list[str]:
        return self._history.suspects(self._marks)

    @property
    def _marks(self) -> dict[str, Mark]:
        return {revision: result.mark for revision, result in self._results.items()}

    def run(self) -> tuple[str, RevisionResult, RevisionResult]:
        """The first bad revision, its parent's result and its own."""
        while True:
            culprit = self._narrow()
            parent = self._history.parent(culprit)
            before, after = self._confirm(parent, culprit)
            if before.mark == "skip":  # at a fork, a parent can count as good without having run
                parent = self._history.good
                before, after = self._confirm(parent, culprit)
            if (before.mark, after.mark) == ("good", "bad"):
                return culprit, before, after
            if before.mark != "bad" or parent == self._history.good:
                doubt = after if before.mark == "good" else before
                raise Inconclusive(f"the last step does not hold up: {doubt.summary}")
            # The parent had passed by luck, so no other pass can be trusted either.
            self._results = {name: result for name, result in self._results.items() if result.mark != "good"}
            self._results[self._history.good] = self._predicate.ends[0]
            self._record(parent, before)

    def _confirm(self, parent: str, culprit: str) -> ResultPair:
        try:
            return self._predicate.confirm(parent, culprit, self._results[culprit])
        except (InvalidInput, InternalError) as error:
            return RevisionResult("skip", self._checkouts.relative_paths(str(error))), self._results[culprit]

    def _narrow(self) -> str:
        skips = noisy = 0
        while revision := self._history.next(self._marks):
            result = _tested(self._checkouts, self._predicate, revision)
            self._record(revision, result)
            skips = skips + 1 if result.mark == "skip" else 0
            if (noisy := noisy + result.noisy) >= _MAX_NOISY:
                raise Inconclusive("the timings are too noisy to decide")
            if skips >= _MAX_SKIPS:
                raise Inconclusive(f"{skips} {self._history.noun}s in a row could not be tested")
        if len(suspects := self.suspects) > 1:
            raise Inconclusive(f"the {self._history.noun}s that would tell were skipped")
        return suspects[0]

    def _record(self, revision: str, result: RevisionResult) -> None:
        self._results.pop(revision, None)  # so that it moves to the end
        self._results[revision] = result
        self._show(revision, result)
        latest = {each.mark: name for name, each in self._results.items() if each.mark != "skip"}
        self._checkouts.keep_only({self._history.good, self._history.bad, *latest.values()})
