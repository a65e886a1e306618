"""A unit of a run's work, and which of a target's functions can do it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from msgspec import structs

from moehunt.cases.case import SIZES, Case
from moehunt.cases.errors import InvalidInput
from moehunt.cases.fields import active_options, flatten
from moehunt.cases.search.space import PLAIN_SIZES, Space
from moehunt.reports.records.contracts import PinnedPath
from moehunt.reports.records.findings import CaseFile, Source
from moehunt.reports.records.known import KnownFinding


@dataclass(frozen=True)
class Task:
    function_index: int
    case: Case
    source: Source | None = None
    after: tuple[Case, ...] = ()  # calls that come first, in a fresh process
    path: str | None = None  # set for a probe, which reads this code path's rounding
    pinned: PinnedPath | None = None
    counted: bool = True  # towards --examples
    known: KnownFinding | None = None
    follows: int | None = None  # how many failed or refused cases led to this one; None: none may follow it


def supporting_functions(spaces: Sequence[Space | None], case: Case) -> list[int]:
    return [entry for entry, space in enumerate(spaces) if space and space.why_unsupported(case) is None]


def adapted(spaces: Sequence[Space | None], shipped: CaseFile) -> CaseFile:
    """A shipped case was found on the built-in layer. It is handed over as this target takes it."""
    case = shipped.case
    if shipped.after or supporting_functions(spaces, case):
        return shipped
    kept = [*SIZES, *active_options(case).keys() - {"routing", "family"}]
    settled = (space.nearest_valid(flatten(case), kept) for space in spaces if space)
    return structs.replace(shipped, case=next(filter(None, settled), case))


def narrowed(spaces: Sequence[Space], only: Mapping[str, tuple[Any, ...]]) -> list[Space | None]:
    kept = [space.narrowed(only) for space in spaces]
    kept = [space if space and space.nearest_valid(PLAIN_SIZES) else None for space in kept]
    if not any(kept):
        asked = " and ".join(f"{name}={','.join(map(str, values))}" for name, values in only.items())
        raise InvalidInput(
            f"the target takes no case with {asked}"
            if only
            else "the target's `supports` admits no valid case"
        )
    return kept
