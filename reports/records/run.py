"""The record of one run: what `run.json` holds, and what every other output is rendered from."""

from datetime import datetime
from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from moehunt.cases.case import Case
from moehunt.cases.errors import InvalidInput
from moehunt.cases.versioned import load, store
from moehunt.reports.records.findings import Finding
from moehunt.reports.records.timings import Timing

RUN_FORMAT = "moehunt-run"
StopReason = Literal["done", "examples", "time", "refusals", "interrupt", "error"]


class Counts(Struct, kw_only=True):
    judged: int = 0  # passed or failed
    failed: int = 0
    passed_with_tokens: int | None = None  # None: the run is from before this was recorded
    refused: int = 0
    inconclusive: int = field(default=0, name="without_signal")  # the budget was larger than the output
    probes: int = 0  # saved cases, and those run to shrink, explain or fingerprint
    tokens: int = 0
    excused_overflow: int = 0  # tokens on which a correct kernel may overflow fp16
    excused_ties: int = 0  # tokens with too many valid routings to try


class PathResult(Struct, kw_only=True):
    """The cases of one (format, input quantization, dtype, output dtype)."""

    format: str
    input_quant: str | None
    dtype: str
    out_dtype: str
    judged: int = 0
    failed: int = 0
    refused: int = 0
    # Error over budget, among the cases that passed.
    max_error_ratio: float = field(default=0.0, name="worst_share")
    mean_error_ratio: float = field(default=0.0, name="mean_share")


class OptionResult(Struct, kw_only=True):
    option: str
    value: str
    judged: int = 0
    covered: bool = False  # in some judged case, ignoring it would have failed


class FaultResult(Struct, kw_only=True):
    name: str
    bug: str
    expected_kind: str | None = None
    planted: bool = False  # if not, it needs a GPU
    finding: Finding | None = None
    cases: int = 0  # run until it was caught, or up to the limit
    caught_by_allclose: bool = False

    @property
    def missed(self) -> bool:
        caught = self.finding is not None and self.expected_kind in (None, self.finding.failure.kind)
        return self.planted and not caught


class Recheck(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What became of a saved or a known finding's case when a run tried it again."""

    finding: str
    case: Case
    after: tuple[Case, ...] = ()
    outcome: Literal["passed", "failed", "failed_otherwise", "refused", "inconclusive"]
    detail: str = ""  # the other failure, or the reason for the refusal


class Shard(Struct, frozen=True):
    """One of `count` runs that split the cases of a seed between them."""

    index: Annotated[int, Meta(ge=1)]
    count: Annotated[int, Meta(ge=1, le=9999)]

    def __str__(self) -> str:
        return f"{self.index}/{self.count}"


class Run(Struct, kw_only=True):
    command: str
    target: str
    started: datetime
    seed: int | None = None
    shard: Shard | None = None
    directory: str = ""  # where it was started, and where its commands are to be run
    flags: list[str] = field(default_factory=list)  # of the command line: those that a verdict depends on
    only: list[str] = field(default_factory=list)  # the KEY=VALUE filters that narrowed it
    seconds: float = 0.0
    stopped_by: StopReason = "done"
    sweep_finished: bool | None = None  # every pair of options was tried; None: the run has no sweep
    environment: dict[str, str] = field(default_factory=dict)
    counts: Counts = field(default_factory=Counts)
    paths: list[PathResult] = field(default_factory=list)
    options: list[OptionResult] = field(default_factory=list)
    refusals: dict[str, int] = field(default_factory=dict)
    # By code path. None: the rounding was not identified.
    roundings: dict[str, dict[str, str] | None] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)
    fixed: list[str] = field(default_factory=list)  # known findings that no longer fail
    rechecks: list[Recheck] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # what was left out, and why
    faults: list[FaultResult] = field(default_factory=list)
    timings: list[Timing] = field(default_factory=list)

    @property
    def new_findings(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.known is None]

    @property
    def judged_nothing(self) -> bool:
        timed = any(timing.outcome != "refused" for timing in self.timings)
        judged = self.counts.judged or self.findings or timed or any(fault.planted for fault in self.faults)
        return not judged and self.stopped_by != "interrupt"

    @property
    def failed(self) -> bool:
        missed = any(fault.missed for fault in self.faults)
        wrong_or_slow = any(timing.outcome == "failed" or timing.slower for timing in self.timings)
        return bool(self.new_findings) or self.judged_nothing or missed or wrong_or_slow


def save_run(run: Run, folder: Path) -> None:
    store(folder / "run.json", RUN_FORMAT, run)


def load_run(folder: Path) -> Run:
    if not (folder / "run.json").exists():
        raise InvalidInput(f"{folder} holds no run.json; name the folder that a run wrote")
    return load(folder / "run.json", RUN_FORMAT, Run)
