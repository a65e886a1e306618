"""The cases that OLD's signature and `supports` admit, and NEW's do not. A hunt of NEW would draw none."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

from moehunt.cases.case import SIZES, Case
from moehunt.cases.ops import OPS
from moehunt.cases.search.space import PLAIN_SIZES, Range, Space
from moehunt.cases.search.strategies import draw_partial_cases
from moehunt.cases.search.sweep import Sweep
from moehunt.harness.compare.pairs import PairedPool, refusal
from moehunt.harness.hunt.tasks import Task, supporting_functions

_TRIES = 3  # cases for each reason, since OLD may refuse one when it is called
_SWEPT = 200  # cases that combine options, for limits that tie one field to another
_SMALL_SIZES = range(1, 66)


def dropped_cases(pool: PairedPool, only: Mapping[str, tuple[Any, ...]], seed: int) -> list[Task]:
    """A few for each op and each reason that NEW gives, the plainest first, within the filters `only`."""
    names = [each.name for each in pool.info.signatures]
    by_reason: dict[tuple[str, str], list[Task]] = defaultdict(list)
    for signature, whole in zip(pool.old.info.signatures, pool.old_spaces, strict=True):
        space = whole.narrowed({name: only[name] for name in only.keys() & {*SIZES, *whole.options}})
        if space is None or signature in pool.info.signatures:
            continue
        alike = [index for index, each in enumerate(pool.spaces) if each.op == space.op]
        index = names.index(signature.name) if signature.name in names else min(alike, default=0)
        for case in _candidates(space, pool.spaces, seed):
            if not supporting_functions(pool.spaces, case):
                tasks = by_reason[case.op, refusal(pool.why_dropped(index, case)).site]
                if (task := Task(index, case, counted=False)) not in tasks:
                    tasks.append(task)
    return [task for tasks in by_reason.values() for task in tasks[:_TRIES]]


def _candidates(old: Space, new: Sequence[Space], seed: int) -> Iterator[Case]:
    """A plain case with each value of each option and size, and then the start of a sweep."""
    changes = [{name: value} for name, values in old.options.items() for value in values]
    changes += [{name: size} for name in OPS[old.op].sizes for size in _sizes(name, old, new)]
    yield from filter(None, (old.nearest_valid(PLAIN_SIZES | each, each) for each in [{}, *changes]))
    yield from islice(Sweep(old, draw_partial_cases(old, seed), seed).round(), _SWEPT)


def _sizes(name: str, old: Space, new: Sequence[Space]) -> list[int]:
    """Those of OLD that one of NEW's functions lacks: small ones, and the first past each of its limits."""
    limit = old.limits[name]
    if isinstance(limit, Range):
        tops = [each.high if isinstance(each, Range) else max(each) for each in (s.limits[name] for s in new)]
        starts = (limit.low, *(top + 1 for top in tops))
        near = [
            (-(-start // limit.multiple) + step) * limit.multiple for start in starts for step in range(3)
        ]
        limit = tuple(size for size in {*_SMALL_SIZES, *near} if size in limit)
    return sorted(size for size in limit if not all(space.allows(name, size) for space in new))
