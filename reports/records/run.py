"""The record of one run: what `run.json` holds, and what every other output is rendered from."""

from datetime import datetime
from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from moehunt.cases.case import Case
from moehunt.cases.errors import InvalidInput
from moehunt.cases.versioned import load, store
from moehunt.reports.records.comparison import Comparison
from moehunt.reports.records.findings import Finding
from moehunt.reports.records.timings import Timing

RUN_FORMAT = "moehunt-run"
NOT_RUN = "not run: "  # starts a refusal that is due to the machine, such as a missing GPU or compiler
# One of several functions makes a run red if it passes none of so many cases. One that passes half of all
# cases has such a streak once in a million runs; in a shorter run it is only listed as not checked.
_FAIR_TRIAL = 20
# "running" is what a run writes until it ends, so it is also what a killed run leaves.
StopReason = Literal["done", "examples", "time", "refusals", "interrupt", "error", "running"]
# Why a run did not compare a code path's rounding with its pin.
PinGap = Literal["not_reached", "outside_only", "atomics", "unreadable", "failed"]


class Counts(Struct, kw_only=True):
    judged: int = 0  # passed or failed
    failed: int = 0
    # Passed, and had an output to compare: not an empty batch, nor a corrupted checkpoint that was refused.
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


class BackendResult(Struct, kw_only=True, omit_defaults=True):
    """The cases of one format for one value of the target's `backend` knob."""

    format: str
    input_quant: str | None
    backend: str  # the one that was asked for
    passed: int = 0
    failed: int = 0
    refused: int = 0
    not_run: int = 0
    used: dict[str, int] = field(default_factory=dict)  # the backends that really ran the judged cases
    reasons: dict[str, int] = field(default_factory=dict)  # of the refusals and the cases not run


class ConventionResult(Struct, kw_only=True):
    """The cases that passed only under conventions that the target declares."""

    name: str  # "one+another"
    cases: int = 0
    # How far they move the exact output, relative to it, in the 2-norm.
    mean_cost: float = 0.0
    max_cost: float = 0.0


class OptionResult(Struct, kw_only=True):
    option: str
    value: str
    judged: int = 0
    failed: int | None = None  # None: the run is from before this, and default values, were recorded
    covered: bool = False  # in some judged case, ignoring it would have failed
    excluded: bool = False  # by --only


class FunctionResult(Struct, kw_only=True, omit_defaults=True):
    """How far a run got with one of the target's functions. Saved cases and rounding probes count too."""

    name: str
    tried: int = 0  # cases with tokens, whatever their verdict
    passed: int = 0  # of those
    not_run: int = 0  # of those
    largest: dict[str, int] = field(default_factory=dict)  # each size's maximum over the judged cases
    constant: dict[str, str] = field(default_factory=dict)  # parameters with one value in all judged cases
    ignored: tuple[str, ...] = ()  # parameters that moehunt does not know
    untested_claims: tuple[str, ...] = ()  # they need a GPU
    arrays: Literal["numpy", "jax"] | None = None  # the library whose arrays it takes in place of tensors
    # The architectures for which the contract pins it, if this machine's is not among them.
    pinned_elsewhere: tuple[str, ...] | None = None  # empty: the contract lacks the function
    unchecked_pins: dict[str, PinGap] = field(default_factory=dict)  # by code path
    must_pass: bool = False  # the run says that it judges this function, so it is red unless a case passed

    @property
    def cannot_run(self) -> bool:
        """Whether this machine lacks something that the function needs, so that no case of it was judged."""
        return bool(self.not_run) and not self.largest


class FaultResult(Struct, kw_only=True):
    name: str
    bug: str
    expected_kind: str | None = None
    planted: bool = False  # if not, it needs a GPU
    finding: Finding | None = None
    cases: int = 0  # run until it was caught, or up to the limit
    caught_by_allclose: bool | None = False  # None: that test cannot reach the fault, and was not run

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
    stuck: Case | None = None  # its call seemed to hang, but the time was up before --timeout
    sweep_finished: bool | None = None  # every pair of options was tried; None: the run has no sweep
    environment: dict[str, str] = field(default_factory=dict)
    counts: Counts = field(default_factory=Counts)
    paths: list[PathResult] = field(default_factory=list)
    backends: list[BackendResult] = field(default_factory=list)
    conventions: list[ConventionResult] = field(default_factory=list)
    options: list[OptionResult] = field(default_factory=list)
    functions: list[FunctionResult] = field(default_factory=list)
    refusals: dict[str, int] = field(default_factory=dict)
    # By code path. None: the rounding was not identified.
    roundings: dict[str, dict[str, str] | None] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)
    fixed: list[str] = field(default_factory=list)  # known findings that no longer fail
    rechecks: list[Recheck] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # what was left out, and why
    faults: list[FaultResult] = field(default_factory=list)
    timings: list[Timing] = field(default_factory=list)
    comparison: Comparison | None = None

    @property
    def new_findings(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.known is None]

    @property
    def has_results(self) -> bool:
        return bool(self.counts.judged or self.findings or self.faults)

    @property
    def found_a_problem(self) -> bool:
        """Whether it has a new finding, a missed fault, or a benchmark config that is wrong or slower."""
        missed = any(fault.missed for fault in self.faults)
        wrong_or_slow = any(timing.outcome == "failed" or timing.slower for timing in self.timings)
        return bool(self.new_findings) or missed or wrong_or_slow

    @property
    def why_unproven(self) -> str | None:
        """Why this run cannot vouch for its target, apart from any problem that it found. None if it can."""
        if self.stopped_by == "running":
            return "the run did not finish: it was killed, or is still running"
        if self.stopped_by == "error":
            return "the run ended with an error"
        if self.found_a_problem:
            return None
        if self.stuck:
            return "a call seemed to hang when the time was up; raise --time or lower --timeout"
        if self.stopped_by == "interrupt" and self.shard and self.counts.judged:
            return "the shard was interrupted"
        if self.faults:
            return None if any(fault.planted for fault in self.faults) else "no fault could be planted"
        timed = {timing.target for timing in self.timings if timing.outcome == "timed"}
        if timed:  # `target` lists the one under test, and then its peers
            is_timed = any(f"{self.target} ".startswith(f"{name} ") for name in timed)
            return None if is_timed else "only the peers could be timed"
        if not self.counts.judged:
            interrupted = self.stopped_by == "interrupt"
            return "interrupted before any case was judged" if interrupted else "no case could be judged"
        if self.comparison and self.comparison.why_unproven:
            return self.comparison.why_unproven
        return self._why_replay_unproven() if self.command == "replay" else self._why_search_unproven()

    def _why_replay_unproven(self) -> str | None:
        """The user chose these cases, so an empty batch is enough if none of the others was left unjudged."""
        if unjudged := [
            each.finding for each in self.rechecks if each.outcome in ("refused", "inconclusive")
        ]:
            more = f" and {len(unjudged) - 1} more" if len(unjudged) > 1 else ""
            return f"finding {unjudged[0]}{more} could not be judged"
        left_unjudged = self.counts.refused or self.counts.inconclusive
        if self.functions and left_unjudged and not any(each.passed for each in self.functions):
            return "the target passed no case with tokens"
        return None

    def _why_search_unproven(self) -> str | None:
        counts = self.counts
        if counts.passed_with_tokens is None or self.asks_for_no_output:
            return None if counts.judged > counts.failed else "no case passed"
        if not counts.passed_with_tokens and not any(each.passed for each in self.functions):
            return "no case with tokens passed"
        if unreached := [each.name for each in self.functions if each.must_pass and not each.tried]:
            return f"no case was judged for {', '.join(unreached)}; raise --time or --examples"
        never_passed = [
            each.name
            for each in self.functions
            if not each.passed and (each.must_pass or (each.tried >= _FAIR_TRIAL and not each.cannot_run))
        ]
        return f"no case with tokens passed for {', '.join(never_passed)}" if never_passed else None

    @property
    def only_values(self) -> dict[str, list[str]]:
        """The values that `only` allows for each key, as they were typed."""
        values: dict[str, list[str]] = {}
        for name, _, listed in (each.partition("=") for each in self.only):
            values.setdefault(name.strip(), []).extend(value.strip() for value in listed.split(","))
        return values

    @property
    def is_backward(self) -> bool:
        """Whether every case that it drew has a backward pass."""
        return [each.lower() for each in self.only_values.get("backward", ())] == ["true"]

    @property
    def asks_for_no_output(self) -> bool:
        """Whether `only` leaves nothing but empty batches, or nothing but corrupted checkpoints."""
        only = self.only_values
        empty = all(not value.strip("0") for value in only.get("tokens", ["any"]))
        return empty or all(value.lower() not in ("none", "null") for value in only.get("damage", ["none"]))

    @property
    def failed(self) -> bool:
        """Whether the run is red."""
        return self.found_a_problem or self.why_unproven is not None


def save_run(run: Run, folder: Path) -> None:
    store(folder / "run.json", RUN_FORMAT, run)


def load_run(folder: Path) -> Run:
    if not (folder / "run.json").exists():
        raise InvalidInput(f"{folder} holds no run.json; name the folder that a run wrote")
    return load(folder / "run.json", RUN_FORMAT, Run)
