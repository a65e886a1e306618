"""What a run reports while it works. The terminal, the pytest plugin, faults and bisect consume these."""

from dataclasses import dataclass
from pathlib import Path

from moehunt.cases.case import Case
from moehunt.harness.hunt.tasks import Task
from moehunt.harness.jobs import CheckJob, Verdict
from moehunt.harness.workers.pool import Result
from moehunt.reports.records.findings import Failure, Finding
from moehunt.reports.records.run import Counts, Run


@dataclass(frozen=True)
class TaskFinished:
    task: Task
    verdict: Verdict
    counts: Counts  # a copy of the run's totals, this task included


@dataclass(frozen=True)
class CaseFinished(TaskFinished):
    """A generated case has its verdict. If it passed or failed, it counts towards --examples."""


@dataclass(frozen=True)
class ProbeFinished(TaskFinished):
    """A saved case, a known finding's case or a code path's rounding probe has its verdict."""


@dataclass(frozen=True)
class FailureSeen:
    """No finding explains this failure, so its investigation has begun."""

    failure: Failure
    case: Case


@dataclass(frozen=True)
class FindingFound:
    """A bug that the run had not seen before, be it new or accepted, has been explained and saved."""

    finding: Finding
    origin: Result[CheckJob] | None = None  # the failure that was shrunk to it, if one was


@dataclass(frozen=True)
class FindingSeenAgain:
    """Another failure was attributed to an earlier finding."""

    finding: Finding


@dataclass(frozen=True)
class Note:
    """A line for the summary, such as what was not checked."""

    text: str


@dataclass(frozen=True)
class RunFinished:
    run: Run
    folder: Path  # has the findings' case files; the reports belong beside them


Event = TaskFinished | FailureSeen | FindingFound | FindingSeenAgain | Note | RunFinished
