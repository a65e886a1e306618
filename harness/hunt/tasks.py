"""A unit of a run's work, and which of a target's functions support a case.

A target has one `Space` for each of its functions. In a list of them, None is one that --only excludes.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from msgspec import structs

from moehunt.cases.case import SIZES, Case
from moehunt.cases.errors import InvalidInput
from moehunt.cases.fields import FIELDS, active_options, flatten
from moehunt.cases.ops import with_article
from moehunt.cases.search.parameters import has_field
from moehunt.cases.search.space import PLAIN_SIZES, Space
from moehunt.harness.jobs import CheckJob
from moehunt.reports.records.contracts import PinnedPath
from moehunt.reports.records.findings import CaseFile, Source
from moehunt.reports.records.known import KnownFinding


@dataclass(frozen=True)
class Task:
    """One case for one of the target's functions, and why it is run."""

    function_index: int
    case: Case
    source: Source | None = None
    after: tuple[Case, ...] = ()  # calls that come first, in a fresh process
    path: str | None = None  # set for a probe of this code path's rounding
    pinned: PinnedPath | None = None
    counted: bool = True  # towards --examples
    known: KnownFinding | None = None
    follows: int | None = None  # how many failed or refused cases led to this one; None: derive none from it
    decode: bool = False  # one of `decode_cases`


def supporting_functions(spaces: Sequence[Space | None], case: Case) -> list[int]:
    return [index for index, space in enumerate(spaces) if space and space.why_unsupported(case) is None]


def earlier_calls(spaces: Sequence[Space], cases: Sequence[Case]) -> list[CheckJob]:
    """A job for each of `cases`, on the first function that supports it."""
    return [CheckJob(case, index) for case in cases for index in supporting_functions(spaces, case)[:1]]


def adapted(spaces: Sequence[Space | None], shipped: CaseFile) -> CaseFile:
    """The shipped case with its op, sizes and options, but routing and weights passed this target's way."""
    case = shipped.case
    if shipped.after or supporting_functions(spaces, case):
        return shipped
    kept = [*SIZES, *active_options(case).keys() - {"routing", "family"}]
    nearest = (each.nearest_valid(flatten(case), kept) for each in spaces if each and each.op == case.op)
    return structs.replace(shipped, case=next(filter(None, nearest), case))


def narrowed(spaces: Sequence[Space], only: Mapping[str, tuple[Any, ...]]) -> list[Space | None]:
    """`spaces`, restricted to the values that `only` lists for each field. Raises if no case is left."""
    kept = [space.narrowed(only) for space in spaces]
    kept = [space if space and space.nearest_valid(PLAIN_SIZES) else None for space in kept]
    if any(kept):
        return kept
    if not only:
        raise InvalidInput("the target's `supports` admits no valid case")
    asked = " and ".join(f"{name}={','.join(map(str, values))}" for name, values in only.items())
    lacking = [name for name in only if name in FIELDS and not any(has_field(s.op, name) for s in spaces)]
    why = f": {with_article(spaces[0].op)} has no {lacking[0]}" if lacking else ""
    raise InvalidInput(f"the target takes no case with {asked}{why}")


def require_layer(spaces: Sequence[Space | None], what: str) -> None:
    ops = dict.fromkeys(space.op for space in spaces if space)
    if "layer" not in ops:
        raise InvalidInput(f"{what} needs a whole layer, and the target computes only {', '.join(ops)}")
