"""Whether a failure is one that an earlier or a known finding already stands for."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import chain

from moehunt.cases.dimensions import active_options
from moehunt.harness.hunt.attempts import Attempt, Prober, symptom_of
from moehunt.harness.hunt.identity import Shape, has_options_of
from moehunt.harness.hunt.needs import find_needs
from moehunt.reports.findings import Failure


class Recognition:
    """`prober_for` gives a prober over all that the target takes."""

    def __init__(self, prober_for: Callable[[Failure], Prober]) -> None:
        self.shapes: list[Shape] = []
        self.unstudied: list[tuple[Shape, Attempt]] = []  # known findings whose needs nothing has asked for
        self._prober_for = prober_for

    def of(self, failure: Failure, attempt: Attempt) -> Shape | Attempt | None:
        """The finding that explains it, or the attempt without another function's bug, if that fails too.

        On a GPU each probe may compile, so what takes the fewest comes first.
        """
        case, entry = attempt.case, attempt.request.entry
        likely = [each for each in self.unstudied if has_options_of(each[0].case, case)]
        elsewhere = []
        for shape in chain(list(self.shapes), self._studied(failure, likely)):
            if shape.explains(failure, case, entry):
                return shape
            if shape.may_also_lie_in(entry, failure, case):
                elsewhere.append(shape)
        for shape in elsewhere:
            if found := self._if_shared(shape, failure, attempt):
                return found
        self.study_known(failure, entry)
        return next((shape for shape in self.shapes if shape.explains(failure, case, entry)), None)

    def lookalikes(self, failure: Failure, attempt: Attempt) -> set[int]:
        """The other functions in which a different bug would make this case fail too."""
        case, entry = attempt.case, attempt.request.entry
        return {
            at for each in self.shapes if each.may_also_lie_in(entry, failure, case) for at in each.entries
        }

    def study_known(self, failure: Failure, entry: int) -> None:
        list(self._studied(failure, [each for each in self.unstudied if entry in each[0].entries]))

    def _studied(self, failure: Failure, unstudied: Sequence[tuple[Shape, Attempt]]) -> Iterator[Shape]:
        for shape, attempt in unstudied:
            if shape.symptom == symptom_of(failure):
                self.unstudied.remove((shape, attempt))
                needs, _ = find_needs(self._prober_for(failure), attempt, shape.failure.check)
                self.shapes.append(replace(shape, needs=needs))
                yield self.shapes[-1]

    def _if_shared(self, shape: Shape, failure: Failure, attempt: Attempt) -> Shape | Attempt | None:
        """This function has the bug too if the case needs each of its options, and makes the same mistake."""
        prober, mistake = self._prober_for(failure), shape.failure.mistake
        options = (need for need in shape.needs if need.is_option)
        cures = [prober.varied(attempt, {need.name: need.passing[0]}, [need.name]) for need in options]
        cured = [each for each in cures if each and each.case != attempt.case]
        verdicts = prober.verdicts(cured)
        for each, verdict in zip(cured, verdicts, strict=True):
            if prober.fails(verdict):
                return each if len(active_options(each.case)) < len(active_options(attempt.case)) else None
        if not any(map(prober.passes, verdicts)):
            return None
        if mistake:
            named = prober.verdicts([attempt.with_case(attempt.case, explain=True, suspect=mistake)])[0]
            if named.failure is None or named.failure.mistake != mistake:
                return None
        self.shapes.append(replace(shape, entries=frozenset([attempt.request.entry])))
        return self.shapes[-1]
