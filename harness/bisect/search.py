"""The search itself, whatever is followed and whatever the revisions are."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Protocol

from moehunt.cases.errors import InvalidInput
from moehunt.harness.bisect.history import Mark
from moehunt.harness.bisect.rig import Rig
from moehunt.harness.jobs import InternalError

_MOST_SKIPS = 25  # in a row; git would go on through every commit that is left
_MOST_UNDECIDED = 3


@dataclass(frozen=True)
class Look:
    """What one revision showed."""

    mark: Mark
    summary: str
    evidence: str = ""
    undecided: bool = False  # skipped for noise, which the next revision will have too


class Inconclusive(Exception):
    """No one revision can be blamed."""


class Question(Protocol):
    """What is followed. It has checked both ends by the time it exists."""

    subject: str
    ends: tuple[Look, Look]

    def look(self, revision: str) -> Look: ...

    def confirm(self, before: str, culprit: str, seen: Look) -> tuple[Look, Look]:
        """A harder look at the last step. `seen` is what the culprit showed."""


class Search:
    """Its fields hold what is known so far, also if `run` is interrupted."""

    def __init__(self, rig: Rig, question: Question, show: Callable[[str, Look], None]) -> None:
        self._rig, self._history, self._question, self._show = rig, rig.history, question, show
        self.looks: dict[str, Look] = {}
        for revision, look in zip((self._history.good, self._history.bad), question.ends, strict=True):
            self._note(revision, look)

    @property
    def suspects(self) -> list[str]:
        return self._history.suspects(self._marks)

    @property
    def _marks(self) -> dict[str, Mark]:
        return {revision: look.mark for revision, look in self.looks.items()}

    def run(self) -> tuple[str, Look, Look]:
        """The culprit, and the evidence before and after it."""
        while True:
            culprit = self._narrow()
            parent = self._history.before(culprit)
            before, after = self._confirm(parent, culprit)
            if before.mark == "skip":  # at a fork, a parent can count as good without having run
                parent = self._history.good
                before, after = self._confirm(parent, culprit)
            if (before.mark, after.mark) == ("good", "bad"):
                return culprit, before, after
            if before.mark != "bad" or parent == self._history.good:
                doubt = after if before.mark == "good" else before
                raise Inconclusive(f"the last step does not hold up: {doubt.summary}")
            # It had passed by luck, and so may others have.
            self.looks = {name: look for name, look in self.looks.items() if look.mark != "good"}
            self.looks[self._history.good] = self._question.ends[0]
            self._note(parent, before)

    def _confirm(self, before: str, culprit: str) -> tuple[Look, Look]:
        try:
            return self._question.confirm(before, culprit, self.looks[culprit])
        except (InvalidInput, InternalError) as error:
            return self._skipped(error), self.looks[culprit]

    def _narrow(self) -> str:
        skips = undecided = 0
        while revision := self._history.next(self._marks):
            try:
                look = self._question.look(revision)
            except (InvalidInput, InternalError) as error:
                look = self._skipped(error)
            self._note(revision, look)
            skips, undecided = skips + 1 if look.mark == "skip" else 0, undecided + look.undecided
            if undecided >= _MOST_UNDECIDED:
                raise Inconclusive("the timings are too noisy to decide")
            if skips >= _MOST_SKIPS:
                raise Inconclusive(f"{skips} {self._history.noun}s in a row could not be tested")
        if len(suspects := self.suspects) > 1:
            raise Inconclusive(f"the {self._history.noun}s that would tell were skipped")
        return suspects[0]

    def _skipped(self, error: Exception) -> Look:
        return Look("skip", self._rig.without_folders(str(error)))

    def _note(self, revision: str, look: Look) -> None:
        self.looks.pop(revision, None)
        self.looks[revision] = look
        self._show(revision, look)
        latest = {each.mark: name for name, each in self.looks.items() if each.mark != "skip"}
        self._rig.keep_only({self._history.good, self._history.bad, *latest.values()})


@contextmanager
def at_end(rig: Rig, revision: str) -> Iterator[None]:
    """An end cannot be skipped, so what would skip another revision is the user's to mend."""
    try:
        yield
    except InvalidInput as error:
        option = "--good" if revision == rig.history.good else "--bad"
        raise InvalidInput(
            f"at {option} ({rig.history.title(revision)}): {rig.without_folders(str(error))}"
        ) from error
