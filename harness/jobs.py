"""What the hunt and its workers say to each other. Tensors never cross, so the hunt needs no torch."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from moehunt.cases.case import Case
from moehunt.cases.errors import InvalidInput
from moehunt.harness.bench.cells import BenchConfig
from moehunt.harness.targets.signature import Signature
from moehunt.reports.records.contracts import Rounding
from moehunt.reports.records.findings import Failure, Source

# These pass a correct kernel only nearly always, so they must fail on fresh seeds too.
STATISTICAL_CHECKS = ("rms", "mean", "rounding", "contract")
# A target could ignore these and still return a tensor, so a case covers one only if that would have failed.
IGNORABLE_OPTIONS = frozenset(
    (
        "scoring_func renormalize num_expert_group topk_group group_score e_score_correction_bias "
        "routed_scaling_factor router_jitter_noise apply_router_weight_on_input activation "
        "swiglu_limit swiglu_alpha swiglu_beta w1_bias w2_bias shared_experts shared_gate expert_map "
        "zero_points act_order input_quant"
    ).split()
)
# A worker's environment has the version of each of these that is imported.
LIBRARIES = ("torch", "triton", "numpy", "transformers", "vllm", "sglang", "liger_kernel")
INCONCLUSIVE_REASON = "the error budget exceeds the output"


class InternalError(RuntimeError):
    """moehunt itself failed, not the target."""


@dataclass(frozen=True, kw_only=True)
class Revision:
    """One revision of the target's code, which a worker imports in place of the one that is installed."""

    home: Path  # all of the revision lies under it
    site: Path  # what pip installed for it
    cwd: Path
    roots: tuple[Path, ...] = ()  # more folders to import from
    moves: dict[Path, Path] = field(default_factory=dict)  # a folder of the user's, and what stands in for it
    packages: dict[str, Path] = field(default_factory=dict)  # namespace packages that are imported already
    caller: Path | None = None  # the target's own file, where it is not of the revision but only calls it

    @property
    def path(self) -> tuple[Path, ...]:
        return self.site, *self.roots


@dataclass(frozen=True)
class Preloaded:
    """The revision replaces a library that was imported before the fork, so it needs a nursery of its own."""

    module: str


@dataclass(frozen=True)
class WorkerSetup:
    """What a forked worker takes from its pool, and not from the fork server, which may be older."""

    device: str  # as the user asked for it
    index: int  # among this machine's workers; it decides the GPU
    threads: int
    cwd: Path
    variables: dict[str, str]  # the whole of os.environ

    @property
    def python_path(self) -> list[Path]:
        entries = self.variables.get("PYTHONPATH")
        return (
            [Path(os.path.normpath(self.cwd / each)) for each in entries.split(os.pathsep)] if entries else []
        )


def device_of(index: int, asked: str, gpus: int) -> str:
    """The device of worker `index`. Unless `asked` names one GPU, workers go round-robin over all `gpus`."""
    if asked == "auto":
        asked = "cuda" if gpus else "cpu"
    return f"cuda:{index % gpus}" if asked == "cuda" and gpus > 1 else asked


def check_device_name(device: str) -> None:
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", device):
        raise InvalidInput(f"unknown device {device!r}; use cpu, cuda or cuda:N")


def missing_gpu(device: str, gpus: int, torch_version: str) -> InvalidInput | None:
    """The error for a CUDA device that is not among so many GPUs."""
    if int(device.partition(":")[2] or 0) < gpus:
        return None
    cure = f"name one up to cuda:{gpus - 1}" if gpus else "install a GPU build of torch, or use --device cpu"
    seen = f"{gpus or 'no'} GPU{'s' * (gpus > 1)}"
    return InvalidInput(f"--device {device}: torch {torch_version} sees {seen}; {cure}")


@dataclass(frozen=True)
class TargetInfo:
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
class RoundingQuery:
    """Asks where the target rounds on a case, if the case can show it."""

    hints: tuple[Rounding, ...] = ()  # tried before any search
    accepted: frozenset[tuple[str, str]] | None = (
        frozenset()
    )  # (step, how) beyond the default policy; None: all
    pinned: Rounding | None = None  # in place of the default policy


@dataclass(frozen=True)
class Captured:
    """A dump, whose tensors stand in place of the case's."""

    path: Path
    output: bool = False  # the dump's own output is judged, and the target is not called
    half: int | None = None  # set: only its even or its odd tokens


@dataclass(frozen=True)
class Job:
    """One unit of a worker's work. `execute.loop` has a handler for each subclass."""

    case: Case
    function_index: int  # which of the target's functions


@dataclass(frozen=True)
class CheckJob(Job):
    """Call the target on the case, and judge what it returns."""

    source: Source | None = None
    explain: bool = False
    suspect: str = ""  # the code of the mistake to try first
    options_to_prove: frozenset[str] = frozenset()  # options for which to see if ignoring them would fail
    rounding: RoundingQuery | None = None
    captured: Captured | None = None


@dataclass(frozen=True)
class AllcloseJob(Job):
    """`allclose` decides in place of the judge, to compare the two."""

    atol: float


@dataclass(frozen=True)
class TimeJob(Job):
    """One sample of the target's speed."""

    config: BenchConfig


@dataclass(frozen=True)
class ScriptJob(Job):
    """Write a standalone reproducer of a check."""

    check: CheckJob
    script: "Script"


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
class Verdict:
    outcome: Literal["passed", "failed", "refused", "inconclusive"]
    failure: Failure | None = None
    refusal: str = ""
    error_ratio: float = 0.0  # error over budget, of the worst element
    excused_overflow: int = 0
    excused_ties: int = 0
    proven_options: frozenset[str] = frozenset()
    rounding: Rounding | None = None
    hint: Rounding | None = (
        None  # `rounding`, and what the nearest hint said of the steps that this case lacks
    )
    unread: bool = False  # the case could show its rounding, but no contract fits
    seconds: float = field(default=0.0, compare=False)  # of the longest stretch in the target's code
    microseconds: float = 0.0  # of one call, if it was timed

    @property
    def is_judged(self) -> bool:
        return self.outcome in ("passed", "failed")


@dataclass(frozen=True)
class StageChanged:
    """The worker is about to run the target's code, or with no stage has left it."""

    stage: str | None


@dataclass(frozen=True)
class WorkerExiting:
    """The worker's device is unusable, so this verdict is its last."""

    verdict: Verdict
