"""What the hunt and its workers say to each other. Tensors never cross, so the hunt needs no torch."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from moehunt.cases.case import Case
from moehunt.harness.targets.interface import Interface
from moehunt.reports.findings import Failure, Source


class HarnessFault(RuntimeError):
    """moehunt itself failed, not the target."""


@dataclass(frozen=True)
class Description:
    interfaces: tuple[Interface, ...]
    device: str
    environment: dict[str, str]
    device_memory: int  # bytes; 0 on the CPU


@dataclass(frozen=True)
class Request:
    case: Case
    entry: int  # which of the target's functions
    source: Source | None = None
    explain: bool = False
    power_of: frozenset[str] = frozenset()  # options for which to see if ignoring them would fail
    read_rounding: bool = False
    contract: Mapping[str, str] | None = None  # pinned for the case's code path; None: the default policy


@dataclass(frozen=True)
class Verdict:
    outcome: Literal["passed", "failed", "refused", "without_signal"]
    failure: Failure | None = None
    refusal: str = ""
    share: float = 0.0  # of the error budget, by the worst element
    excused_overflow: int = 0
    excused_ties: int = 0
    powered: frozenset[str] = frozenset()
    rounding: Mapping[str, str] | None = None  # None: not asked for, or unread
    seconds: float = field(default=0.0, compare=False)  # of the longest stretch in the target's code


@dataclass(frozen=True)
class Entering:
    """The worker is about to run the target's code, or with no stage has left it."""

    stage: str | None


@dataclass(frozen=True)
class Retiring:
    """The worker's device is unusable, so this verdict is its last."""

    verdict: Verdict
