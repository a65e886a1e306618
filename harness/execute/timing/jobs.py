"""The jobs of a benchmark, in the order in which they are sent. This module needs no torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from moehunt.cases.benchmarks import BenchConfig
from moehunt.cases.case import Case
from moehunt.harness.jobs import Job, R, Refusal, TargetInfo
from moehunt.harness.targets.signature import Signature
from moehunt.reports.records.timings import Timing

CAPTURE = "capture"  # the stage in which a CUDA graph is captured
_HANDLERS = "moehunt.harness.execute.timing.handlers:TimingHandlers"
_COPIES = "a target that takes arrays or overwrites its input is called through copies, which would be timed"
_MATRICES = {"layer": 3, "grouped_gemm": 1}  # of hidden by intermediate, for each expert
_FAIREST_FIRST = ("logits", "given", "router")


def choose_function(signatures: Sequence[Signature], config: BenchConfig) -> tuple[int, Case] | Refusal:
    """Which of a target's functions to time on `config`, and on which case.

    One that takes logits comes first, and among those a loader, which may repack its weights.
    """
    options = []
    if all(each.op != config.case.op for each in signatures):
        return Refusal(f"it computes only {', '.join(dict.fromkeys(each.op for each in signatures))}")
    if config.case.backward and all(each.is_loader for each in signatures if each.op == config.case.op):
        return Refusal("a loader's weights get no gradients, so it would do less work than a function")
    for index, signature in enumerate(signatures):
        if signature.op != config.case.op or (signature.is_loader and config.case.backward):
            continue
        space = signature.space()
        for case in config.forms(loader=signature.is_loader):
            # The first two only put the most useful reason for a refusal first.
            misfit = not space.allows("routing", case.routing), not space.allows("format", case.format)
            rank = *misfit, _FAIREST_FIRST.index(case.routing), not signature.is_loader
            options.append(
                (rank, index, case, _COPIES if signature.is_wrapped else space.why_unsupported(case))
            )
    _, index, case, reason = min(options, key=lambda option: (option[3] is not None, option[0]))
    return (index, case) if reason is None else Refusal(reason)


@dataclass(frozen=True)
class Roofline:
    """What the GPU was measured to do in a microsecond."""

    bytes_read: float
    flops: dict[str, float]  # "bf16", and "fp8" where the GPU has it

    def floor(self, timing: Timing) -> float | None:
        """No kernel is much faster than reading the touched weights once, or than multiplying by them.

        A backward pass does the same again for the input's gradient, and again to write the weights'.
        None for a stage without weights, whose inputs may be in the cache.
        """
        case = timing.case
        if case.op not in _MATRICES:
            return None
        flops = 2 * _MATRICES[case.op] * case.tokens * case.top_k * case.hidden * case.intermediate
        rate = self.flops.get("fp8" if case.input_quant else "bf16", self.flops["bf16"])
        passes = 1 if not case.backward else 2 if case.weight_bits else 3  # quantized weights are frozen
        return passes * max(timing.weight_bytes / self.bytes_read, flops / rate)

    @property
    def environment(self) -> dict[str, str]:
        rates = {f"{name} matmul": f"{rate / 1e6:.0f} TFLOP/s" for name, rate in self.flops.items()}
        return {"streaming read": f"{self.bytes_read / 1e6:.2f} TB/s"} | rates


class _BenchJob(Job[R]):
    cleans_up = False  # `ReleaseJob` says when


@dataclass(frozen=True)
class ImportJob(_BenchJob[list[Signature]]):
    handler = f"{_HANDLERS}.import_target"
    target: str


class DescribeJob(_BenchJob[TargetInfo]):
    handler = f"{_HANDLERS}.describe"


@dataclass(frozen=True)
class TargetJob(_BenchJob[R]):
    """One step for one target on one config, so that a crash is blamed on just that pair."""

    target: str
    config: BenchConfig


@dataclass(frozen=True)
class FirstCallJob(TargetJob[bool]):
    """Answers whether the target is to be tuned."""

    handler = f"{_HANDLERS}.first_call"
    scratch: Path  # for checkpoints, since a worker that is killed cannot remove them


class TuneJob(TargetJob[None]):
    handler = f"{_HANDLERS}.tune"


class VerifyJob(TargetJob[None]):
    handler = f"{_HANDLERS}.verify"


@dataclass(frozen=True)
class ReleaseJob(_BenchJob[None]):
    handler = f"{_HANDLERS}.release"
    judged: BenchConfig | None = None
    layer_is_prepared: bool = False


class SampleJob(TargetJob[float]):
    handler = f"{_HANDLERS}.sample"


class FinishJob(TargetJob[Timing]):
    handler = f"{_HANDLERS}.finish"


class RooflineJob(_BenchJob[Roofline]):
    handler = f"{_HANDLERS}.roofline"


class SustainJob(TargetJob[float]):
    handler = f"{_HANDLERS}.sustain"


class CheckAgainJob(TargetJob[None]):
    handler = f"{_HANDLERS}.check_again"


class StartProfilerJob(_BenchJob[None]):
    handler = f"{_HANDLERS}.start_profiler"


class ProfileJob(TargetJob[dict[str, float]]):
    handler = f"{_HANDLERS}.profile"
