"""`--shard`: each shard works out the same list of cases from the seed, and takes every Nth."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import TypeVar

from moehunt.cases.case import Case
from moehunt.cases.errors import InvalidInput
from moehunt.cases.fields import Values
from moehunt.cases.search.space import Space
from moehunt.cases.search.sweep import Sweep
from moehunt.reports.records.run import Shard

WHOLE = Shard(1, 1)
T = TypeVar("T")


def sharded(shard: Shard, work: Iterable[T]) -> Iterator[T]:
    return islice(work, shard.index - 1, None, shard.count)


def shard_of(shard: Shard, work: Sequence[T], what: str) -> Sequence[T]:
    """Of work that must leave no shard idle, since a run that judges nothing fails."""
    if len(work) < shard.count:
        raise InvalidInput(f"--shard {shard}: there are more shards than {what} ({len(work)}); use fewer")
    return work[shard.index - 1 :: shard.count]


def own_seed(shard: Shard, seed: int) -> int:
    """Random search is not sharded out, which would cost N draws a case: each shard has its own stream."""
    return seed if shard == WHOLE else (seed + 1) * shard.count + shard.index - 1


def own_case(shard: Shard, case: Case) -> Case:
    """The remainder of a drawn case's seed names its shard, so no two meet the same case even by chance."""
    return case.replace(seed=case.seed * shard.count + shard.index - 1)


class DealtSweep(Sweep):
    """The first round is the same in every shard. A goal is retried by the shard whose case first had it."""

    def __init__(self, space: Space, wishes: Iterator[Values], seed: int, shard: Shard) -> None:
        super().__init__(space, wishes, seed)
        self._shard, self._has_begun = shard, False

    def judged(self, case: Case) -> None:
        if self._has_begun:  # the other shards know nothing of this one's saved cases
            super().judged(case)

    def round(self) -> Iterator[Case]:
        if self._has_begun:
            yield from super().round()
            return
        self._has_begun, unclaimed = True, dict(self._unjudged)
        for turn, case in enumerate(super().round()):
            before = set(unclaimed)
            self._strike(case, unclaimed)
            if turn % self._shard.count == self._shard.index - 1:
                yield case
            else:
                for goal in before.difference(unclaimed):
                    self._unjudged.pop(goal, None)
