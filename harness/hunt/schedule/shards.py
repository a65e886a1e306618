"""`--shard`: each shard works out the same list of cases from the seed, and takes every Nth."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import TypeVar

from moehunt.cases.case import Case
from moehunt.cases.errors import InvalidInput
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
    return case.replace(seed=case.seed % (2**63 // shard.count) * shard.count + shard.index - 1)
