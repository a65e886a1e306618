"""Before its first sample, a target is loaded, called, judged, captured in a graph and checked again."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from moehunt.cases.benchmarks import BenchConfig
from moehunt.cases.case import Case
from moehunt.harness.adapters.autotuning import Family, Tactic, call_with, collecting_tactics
from moehunt.harness.execute.timing import tactics
from moehunt.harness.execute.timing.jobs import CAPTURE, choose_function
from moehunt.harness.execute.timing.timers import (
    Calls,
    EagerTimer,
    GraphTimer,
    Timer,
    TrialTimer,
    call_count,
    timer_for,
)
from moehunt.harness.execute.timing.workloads import Batches, Loaded, TimedTarget, Workload
from moehunt.harness.jobs import INCONCLUSIVE_REASON, Refusal
from moehunt.harness.judge.guards import output_reader, outputs_of
from moehunt.harness.judge.op import Op
from moehunt.harness.judge.outputs import Outputs, first_difference, same_bits
from moehunt.harness.judge.raised import Failed, Refused
from moehunt.harness.targets.target import Arguments, Target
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
    tactic: Tactic | None

    def sample(self) -> float:
        with self.target.watch("timing"):
            return self.timer.sample()

    def sustained(self) -> float:
        assert isinstance(self.timer, GraphTimer)
        with self.target.watch("timing"):
            return self.timer.sustained()

    def check(self) -> None:
        """Raises `Failed` if the timer's latest outputs are wrong. A race may show only in some replays."""
        results = self.timer.outputs
        repeats = self.judged is None or first_difference([self.read(results[-1])], [self.judged]) is None
        _require(repeats, "repeat", "nondeterminism", "the timed call gives other bits than the judged one")
        finite = all(each.isfinite().all() for result in results for each in self.read(result).values())
        _require(finite, "finite", "not finite", "a timed call's output is not finite")


@dataclass
class _Called:
    """A target between its first call on a config and its verdict."""

    function: Target
    case: Case
    loaded: Loaded
    outputs: Outputs = field(default_factory=dict)
    kept_bytes: int = 0  # as after this call: a workspace may grow for a larger config before the verdict
    families: list[Family] = field(default_factory=list)
    tactic: Tactic | None = None

    def call_on(self, inputs: Arguments) -> Callable[[], Any]:
        call = self.loaded.call_on(inputs)
        return call if self.tactic is None else partial(call_with, self.tactic, call)


class Preparation:
    """Prepares targets on one config. Those with the same routing share their inputs and one reference."""

    def __init__(self, workload: Workload, config: BenchConfig) -> None:
        self._workload, self._config, self._on_gpu = workload, config, workload.device != "cpu"
        self._shared: dict[tuple[str, bool], Batches] = {}
        self._called: dict[TimedTarget, _Called] = {}

    def first_call(self, target: TimedTarget) -> None:
        """Here the target loads and compiles what it needs. Raises `Refused` or `Failed`."""
        choice = choose_function([each.signature for each in target.functions], self._config)
        if isinstance(choice, Refusal):
            raise Refused(choice.reason)
        function, case = target.functions[choice[0]], choice[1]
        loaded = self._workload.load(target, function, case)
        called = _Called(function, case, loaded)
        with collecting_tactics() as called.families:
            grown = self._call(target, called)
        called.kept_bytes = loaded.kept_bytes = 0 if loaded.kept_bytes is None else loaded.kept_bytes + grown
        self._called[target] = called

    def compile_tactics(self, target: TimedTarget) -> bool:
        """After `first_call`. True if the target has tactics, so that it is to be tuned."""
        called = self._called[target]
        call = called.call_on(self._batches(called.function, called.case).inputs[0])
        for tactic in tactics.covering(called.families):
            with target.watch("forward"):
                call_with(tactic, call)
        return bool(called.families)

    def tune(self, target: TimedTarget) -> None:
        """Needs the GPU alone. The output that is judged is then that of the fastest tactic."""
        called, trials = self._called[target], TrialTimer() if self._on_gpu else None
        calls = [called.call_on(each) for each in self._batches(called.function, called.case).inputs]

        def time_of(tactic: Tactic) -> float:
            own = [partial(call_with, tactic, each) for each in calls]
            return trials.time(own) if trials else EagerTimer(own).sample()

        with target.watch(CAPTURE):
            called.tactic = tactics.fastest(called.families, time_of)
        self._call(target, called)

    def _call(self, target: TimedTarget, called: _Called) -> int:
        """Keeps the outputs for the first input. Returns the bytes that the target has kept besides."""
        batches = self._batches(called.function, called.case)
        inputs = {name: each for name, each in batches.inputs[0].items() if isinstance(each, Tensor)}
        copies = {name: each.clone() for name, each in inputs.items()}
        call = called.call_on(batches.inputs[0] | copies)
        held = self._bytes("current")
        with target.watch("forward"):
            result = call()
        outputs = outputs_of(batches.op, result)
        del result  # `outputs` has copies
        kept = sum(each.untyped_storage().nbytes() for each in outputs.values())
        grown = max(0, self._bytes("current") - held - kept)
        for name, original in inputs.items():
            _require(same_bits(copies[name], original), "inputs", "changed input", f"it changed {name}")
        called.outputs = outputs
        return grown

    def verify(self, target: TimedTarget) -> Verified:
        """Raises `Failed` unless the output of `first_call` passes, and the timer's own outputs too."""
        called = self._called.pop(target)
        function, case, outputs = called.function, called.case, called.outputs
        batches = self._batches(function, case)
        op, peak_bytes = batches.op, None
        try:
            error_ratio = _judged(op, outputs)
        except Failed:  # only now, since a reference under a convention serves no other target
            if (op := op.allowing(function.signature.conventions_for(case))) is batches.op:
                raise
            error_ratio = _judged(op, outputs)
        # The judged input comes last, so that its output is still there if all calls return one buffer.
        calls = [called.call_on(each) for each in reversed(batches.inputs)]
        if self._on_gpu:
            torch.cuda.reset_peak_memory_stats()
            held = self._bytes("current")
            with target.watch("forward"):
                calls[-1]()
            peak_bytes = self._bytes("peak") - held + called.kept_bytes
        with target.watch(CAPTURE):
            timer = timer_for(calls, self._workload.device, backward=case.backward)
        judged = None if function.signature.has_atomics(case) else outputs
        if judged is None:
            error_ratio = max(error_ratio, judge_output(op, timer.outputs[-1]))
        figures = error_ratio, peak_bytes, batches.weight_bytes
        verified = Verified(target, case, output_reader(op), judged, calls, timer, *figures, called.tactic)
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
