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
    """The items of `work` that belong to `shard`."""
    return islice(work, shard.index - 1, None, shard.count)


def shard_of(shard: Shard, work: Sequence[T], what: str) -> Sequence[T]:
    """As `sharded`, but raises if a shard would get none of the `work`, which the error calls `what`."""
    if len(work) < shard.count:
        raise InvalidInput(f"--shard {shard}: there are more shards than {what} ({len(work)}); use fewer")
    return work[shard.index - 1 :: shard.count]


def shard_seed(shard: Shard, seed: int) -> int:
    """The seed of this shard's random search. Sharing one stream would cost N draws for each case."""
    return seed if shard == WHOLE else (seed + 1) * shard.count + shard.index - 1


def shard_case(shard: Shard, case: Case) -> Case:
    """`case`, with a seed whose remainder is the shard's index, so that no two shards run the same case."""
    return case.replace(seed=case.seed * shard.count + shard.index - 1)


class ShardedSweep(Sweep):
    """Every shard computes the same first round and runs its part. It retries only the goals of that part."""

    def __init__(self, space: Space, partials: Iterator[Values], seed: int, shard: Shard) -> None:
        super().__init__(space, partials, seed)
        self._shard, self._has_begun = shard, False

    def judged(self, case: Case) -> None:
        if self._has_begun:  # saved cases differ between shards, and must not change the first round
            super().judged(case)

    def round(self) -> Iterator[Case]:
        if self._has_begun:
            yield from super().round()
            return
        self._has_begun, unclaimed = True, dict(self._unjudged)
        for turn, case in enumerate(super().round()):
            before = set(unclaimed)
            self._remove_met(case, unclaimed)
            if turn % self._shard.count == self._shard.index - 1:
                yield case
            else:
                for goal in before.difference(unclaimed):
                    self._unjudged.pop(goal, None)
