"""Before its first sample, a target is loaded, called, judged, captured in a graph and checked again."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from moehunt.cases.benchmarks import BenchConfig
from moehunt.cases.case import Case
from moehunt.harness.execute.timing.jobs import CAPTURE, choose_function
from moehunt.harness.execute.timing.timers import Calls, Timer, call_count, timer_for
from moehunt.harness.execute.timing.workloads import Batches, Loaded, TimedTarget, Workload
from moehunt.harness.jobs import INCONCLUSIVE_REASON, Refusal
from moehunt.harness.judge.guards import output_reader, outputs_of
from moehunt.harness.judge.op import Op
from moehunt.harness.judge.outputs import Outputs, first_difference, same_bits
from moehunt.harness.judge.raised import Failed, Refused
from moehunt.harness.targets.target import Target
from moehunt.reports.records.findings import Check, Failure


def judge_output(op: Op, result: Any) -> float:
    """The worst ratio of error to budget in `result`. Raises `Failed` unless it passes conclusively."""
    return _judged(op, outputs_of(op, result))


@torch.no_grad()
def _judged(op: Op, outputs: Outputs) -> float:
    comparison = op.compare([outputs])
    if comparison.failure:
        raise Failed(comparison.failure)
    _require(
        comparison.conclusive, "budget", "no signal", f"{INCONCLUSIVE_REASON}, so nothing can be checked"
    )
    return comparison.error_ratio


@dataclass(frozen=True)
class Verified:
    """A target whose outputs on one config have passed, both before and after graph capture."""

    target: TimedTarget
    case: Case
    read: Callable[[Any], Outputs]  # a call's result, in canonical order
    judged: Outputs | None  # the bits that every later call must give; None with atomics
    calls: Calls
    timer: Timer
    error_ratio: float
    peak_bytes: int | None
    weight_bytes: int

    def sample(self) -> float:
        with self.target.watch("timing"):
            return self.timer.sample()

    def check(self) -> None:
        """Raises `Failed` if the timer's latest outputs are wrong. A race may show only in some replays."""
        results = self.timer.outputs
        repeats = self.judged is None or first_difference([self.read(results[-1])], [self.judged]) is None
        _require(repeats, "repeat", "nondeterminism", "the timed call gives other bits than the judged one")
        finite = all(each.isfinite().all() for result in results for each in self.read(result).values())
        _require(finite, "finite", "not finite", "a timed call's output is not finite")


class Preparation:
    """Prepares targets on one config. Those with the same routing share their inputs and one reference."""

    def __init__(self, workload: Workload, config: BenchConfig) -> None:
        self._workload, self._config, self._on_gpu = workload, config, workload.device != "cpu"
        self._shared: dict[tuple[str, bool], Batches] = {}
        self._called: dict[TimedTarget, tuple[Target, Case, Loaded, Outputs]] = {}

    def first_call(self, target: TimedTarget) -> None:
        """Here the target loads and compiles what it needs. Raises `Refused` or `Failed`."""
        choice = choose_function([each.signature for each in target.functions], self._config)
        if isinstance(choice, Refusal):
            raise Refused(choice.reason)
        function, case = target.functions[choice[0]], choice[1]
        loaded = self._workload.load(target, function, case)
        batches = self._batches(function, case)
        inputs = {name: each for name, each in batches.inputs[0].items() if isinstance(each, Tensor)}
        copies = {name: each.clone() for name, each in inputs.items()}
        call = loaded.call_on(batches.inputs[0] | copies)
        held = self._bytes("current")
        with target.watch("forward"):
            result = call()
        outputs = outputs_of(batches.op, result)
        del result  # `outputs` has copies
        kept = sum(each.untyped_storage().nbytes() for each in outputs.values())
        grown = max(0, self._bytes("current") - held - kept)
        loaded.kept_bytes = 0 if loaded.kept_bytes is None else loaded.kept_bytes + grown
        for name, original in inputs.items():
            _require(same_bits(copies[name], original), "inputs", "changed input", f"it changed {name}")
        self._called[target] = function, case, loaded, outputs

    def verify(self, target: TimedTarget) -> Verified:
        """Raises `Failed` unless the output of `first_call` passes, and the timer's own outputs too."""
        function, case, loaded, outputs = self._called.pop(target)
        batches = self._batches(function, case)
        op, weight_bytes = batches.op, batches.weight_bytes
        error_ratio, peak_bytes = _judged(op, outputs), None
        # The judged input comes last, so that its output is still there if all calls return one buffer.
        calls = [loaded.call_on(each) for each in reversed(batches.inputs)]
        if self._on_gpu:
            torch.cuda.reset_peak_memory_stats()
            held = self._bytes("current")
            with target.watch("forward"):
                calls[-1]()
            peak_bytes = self._bytes("peak") - held + (loaded.kept_bytes or 0)
        with target.watch(CAPTURE):
            timer = timer_for(calls, self._workload.device, backward=case.backward)
        judged = None if function.signature.has_atomics(case) else outputs
        if judged is None:
            error_ratio = max(error_ratio, judge_output(op, timer.outputs[-1]))
        verified = Verified(
            target, case, output_reader(op), judged, calls, timer, error_ratio, peak_bytes, weight_bytes
        )
        verified.check()
        return verified

    def release(self) -> None:
        """Frees the float64 references now. The traceback of a remembered refusal keeps this object alive."""
        self._shared.clear()
        self._called.clear()

    def _batches(self, function: Target, case: Case) -> Batches:
        key = case.routing, function.signature.takes_grad_output
        if key not in self._shared:
            count = call_count(self._config.name.tokens, backward=case.backward)
            self._shared[key] = self._workload.batches(case, count).for_function(function)
        return self._shared[key]

    def _bytes(self, which: str) -> int:
        """As requested from torch's allocator, before it rounds them up to its blocks."""
        return int(torch.cuda.memory_stats()[f"requested_bytes.all.{which}"]) if self._on_gpu else 0


def _require(condition: bool, check: Check, kind: str, summary: str) -> None:
    if not condition:
        raise Failed(Failure(check=check, kind=kind, summary=summary))
