"""The messages between the parent process and its workers. None holds a tensor or needs torch."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar, Generic, Literal, TypeVar

from moehunt.cases.benchmarks import BenchConfig
from moehunt.cases.case import Case
from moehunt.cases.errors import InvalidInput
from moehunt.harness.targets.signature import Signature
from moehunt.reports.records.contracts import Rounding
from moehunt.reports.records.findings import Failure, Source

# A correct kernel fails these now and then by chance, so a failure must repeat on other seeds.
STATISTICAL_CHECKS = ("rms", "mean", "rounding", "contract")
# A run records the version of each of these that the target has imported.
LIBRARIES = (
    "torch",
    "triton",
    "numpy",
    "transformers",
    "vllm",
    "sglang",
    "liger_kernel",
    "megatron.core",
    "deep_gemm",
    "sonicmoe",
    "quack",
    "flashinfer",
    "humming",
    "unsloth",
)
FEWEST_ROUNDING_TOKENS = 4  # to identify a rounding from, since errors cluster by token

# The stages of a failure that the first call did not show.
SECOND_CALL, REPEATED_CALLS = "second call", "repeated calls"

TIMEOUTS = {"cpu": 30.0, "cuda": 180.0}  # seconds, for one call; a GPU's first call compiles

INCONCLUSIVE_REASON = "the error budget exceeds the output"

R = TypeVar("R")


class InternalError(RuntimeError):
    """moehunt itself failed, not the target."""


def check_device_name(device: str) -> None:
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", device):
        raise InvalidInput(f"unknown device {device!r}; use cpu, cuda or cuda:N")


def device_of(index: int, asked: str, gpus: int) -> str:
    """The device of worker `index`. Unless `asked` names one GPU, workers go round-robin over all `gpus`."""
    if asked == "auto":
        asked = "cuda" if gpus else "cpu"
    return f"cuda:{index % gpus}" if asked == "cuda" and gpus > 1 else asked


def check_gpu_exists(device: str, gpus: int, torch_version: str) -> None:
    if device != "cpu" and int(device.partition(":")[2] or 0) >= gpus:
        fix = (
            f"name one up to cuda:{gpus - 1}" if gpus else "install a GPU build of torch, or use --device cpu"
        )
        seen = f"{gpus} GPUs" if gpus > 1 else f"{gpus or 'no'} GPU"
        raise InvalidInput(f"--device {device}: torch {torch_version} sees {seen}; {fix}")


@dataclass(frozen=True, kw_only=True)
class Revision:
    """One revision of the target's code, which a worker imports in place of the installed one."""

    home: Path  # holds all of the revision's files
    site: Path  # what pip installed for it
    cwd: Path
    roots: tuple[Path, ...] = ()  # more folders to import from
    moves: dict[Path, Path] = field(default_factory=dict)  # folders of the user's, and their replacements
    caller: Path | None = None  # the target's own file, if it only calls the revision and is not part of it

    @property
    def path(self) -> tuple[Path, ...]:
        return self.site, *self.roots


@dataclass(frozen=True)
class WorkerSetup:
    """What a forked worker takes from its pool, and not from the fork server, which may be older."""

    device: str  # as the user asked for it
    index: int  # among this machine's workers; it decides the GPU
    threads: int
    cwd: Path
    variables: dict[str, str]  # the whole of os.environ
    version: str  # of moehunt, which is not installed in a target's own environment

    @property
    def python_path(self) -> list[Path]:
        entries = self.variables.get("PYTHONPATH", "").split(os.pathsep)
        return [Path(os.path.normpath(self.cwd / each)) for each in entries if entries != [""]]


@dataclass(frozen=True)
class TargetInfo:
    """What a worker reports once it has imported the target."""

    signatures: tuple[Signature, ...]
    device: str
    environment: dict[str, str]
    memory: int  # of the device, in bytes
    interpreted: bool  # it has Triton kernels and no GPU, so large cases would take minutes

    @property
    def architecture(self) -> str:
        """What a rounding contract holds for: "cpu", "sm_90" and so on."""
        return self.environment.get("architecture", "cpu")


@dataclass(frozen=True)
class Job(Generic[R]):
    """One unit of a worker's work, whose handler returns an `R`.

    `handler` names a method as "module:factory.method". A worker calls the factory, usually a class, once
    with its `execute.loop.Context`, and keeps the object for later jobs. If the handler raises `Failed` or
    `Refused`, or the target crashes or hangs, the caller gets a `Failure` or a `Refusal` in place of the `R`.
    """

    handler: ClassVar[str]
    # False skips the usual clean-up after a success. Between timing samples, it would let the GPU cool down.
    cleans_up: ClassVar[bool] = True


@dataclass(frozen=True)
class CaseJob(Job[R]):
    """A job on one case. Its size decides the timeout, the threads and the memory that is reserved."""

    case: Case
    function_index: int  # which of the target's functions


@dataclass(frozen=True)
class Refusal:
    """The target does not support what the job asked for."""

    reason: str


@dataclass(frozen=True)
class RoundingQuery:
    """Asks where the target rounds on a case, if the case can show it."""

    hints: tuple[Rounding, ...] = ()  # tried before any search
    # The (step, how) pairs that are allowed beyond the default policy. None allows all.
    accepted: frozenset[tuple[str, str]] | None = frozenset()
    pinned: Rounding | None = None  # replaces the default policy
    repeat_small: bool = True  # a batch too small to show a rounding is run several times, on new values


@dataclass(frozen=True)
class Captured:
    """A dump, whose tensors replace the case's."""

    path: Path
    output: bool = False  # the dump's own output is judged, and the target is not called
    half: int | None = None  # 0 or 1: only its even or its odd tokens


@dataclass(frozen=True)
class Verdict:
    """The result of a `CheckJob`."""

    outcome: Literal["passed", "failed", "refused", "inconclusive"]
    failure: Failure | None = None
    refusal: str = ""
    error_ratio: float = 0.0  # error over budget, of the worst element
    excused_overflow: int = 0
    excused_ties: int = 0
    proven_options: frozenset[str] = frozenset()
    rounding: Rounding | None = None
    hint: Rounding | None = None  # `rounding`, completed from the nearest hint for steps that this case lacks
    rounding_unidentified: bool = False  # the case could show its rounding, but no profile fits
    backend: str = ""  # the value of the target's knob of that name
    backend_used: str = ""  # as the loaded layer names it
    convention: str = ""  # the declared ones that the case passed under, as "one+another"
    convention_cost: float = 0.0  # how far they move the exact output, relative to it
    digest: str = ""  # of the bits of the outputs that were judged, if the job asked for it
    distance: float = 0.0  # of failed outputs from the exact result; it comes with the digest
    seconds: float = field(default=0.0, compare=False)  # of the longest call into the target

    @property
    def is_judged(self) -> bool:
        return self.outcome in ("passed", "failed")


@dataclass(frozen=True)
class CheckJob(CaseJob[Verdict]):
    """Call the target on the case, and judge what it returns."""

    handler = "moehunt.harness.execute.loop:case_runner.run"
    source: Source | None = None
    explain: bool = False
    suspect: str = ""  # the code of the mistake to try first
    options_to_prove: frozenset[str] = frozenset()  # options for which to see if ignoring them would fail
    rounding: RoundingQuery | None = None
    captured: Captured | None = None
    digest: bool = False


@dataclass(frozen=True)
class OutputsJob(CaseJob[bytes]):
    """The target's outputs, unjudged, for another target's `SameErrorJob`."""

    handler = "moehunt.harness.execute.differences:DifferenceHandlers.outputs"


@dataclass(frozen=True)
class SameErrorJob(CaseJob[bool]):
    """Whether the target's outputs have no error that these `outputs` of another target lack."""

    handler = "moehunt.harness.execute.differences:DifferenceHandlers.same_error"
    outputs: bytes


@dataclass(frozen=True)
class AllcloseJob(CaseJob[bool]):
    """Whether the target passes a plain `torch.allclose`, to compare that with the judge."""

    handler = "moehunt.harness.execute.loop:case_runner.allclose"
    atol: float


@dataclass(frozen=True)
class TimeJob(CaseJob[float]):
    """One sample of the target's time for a call, in microseconds. The first also judges the output."""

    handler = "moehunt.harness.execute.timing.handlers:TimingHandlers.time"
    cleans_up = False
    config: BenchConfig


@dataclass(frozen=True, kw_only=True)
class Script:
    """A standalone reproducer to write."""

    path: Path
    name: str
    target: str
    failure: Failure
    note: str = ""
    after: tuple[CheckJob, ...] = ()
    flaky: bool = False
    environment: dict[str, str]
    interpreted: bool = False
    seconds: float = 30.0  # a call that takes longer hangs


@dataclass(frozen=True)
class ScriptJob(CaseJob[Path]):
    """Write a standalone reproducer of a check, and return its path."""

    handler = "moehunt.harness.execute.loop:case_runner.write_script"
    check: CheckJob
    script: Script


def failure_in(answer: object) -> Failure | None:
    """The failure in a worker's answer to any job."""
    if isinstance(answer, Verdict):
        return answer.failure
    return answer if isinstance(answer, Failure) else None


@dataclass(frozen=True)
class StageChanged:
    """The worker is about to run the target's code, or with no stage has left it."""

    stage: str | None


@dataclass(frozen=True)
class Done:
    """The answer to a job, or to the worker's start."""

    answer: object
    exiting: bool = False  # the worker's device is unusable, so it ends


@dataclass(frozen=True)
class Preloaded:
    """The revision replaces a library that was imported before the fork, so it needs its own fork server."""

    module: str
