"""Before its first sample, a target is loaded, called, judged, captured in a graph and checked again."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from statistics import fmean

import torch
from torch import Tensor

from moehunt.cases.benchmarks import BenchConfig
from moehunt.cases.case import Case
from moehunt.cases.checkpoints.write import LAYER, write_checkpoint
from moehunt.cases.tensors.generate import generate
from moehunt.cases.tensors.problem import Problem
from moehunt.cases.tensors.rng import HashRng
from moehunt.cases.tensors.stored_layer import StoredLayer
from moehunt.cases.tensors.weights import generate_layer
from moehunt.harness.execute import triton_usage
from moehunt.harness.execute.timing.jobs import CAPTURE, choose_function
from moehunt.harness.execute.timing.timers import Calls, EagerTimer, GraphTimer, call_count, timer_for
from moehunt.harness.jobs import INCONCLUSIVE_REASON, Refusal
from moehunt.harness.judge.guards import outputs_of
from moehunt.harness.judge.outputs import same_bits
from moehunt.harness.judge.raised import Failed, Refused, failure_of, first_line
from moehunt.harness.judge.watch import TargetDefaults
from moehunt.harness.ops.layer.arguments import PER_TOKEN, call_arguments
from moehunt.harness.ops.layer.op import LayerOp
from moehunt.harness.targets.target import Bound, Checkpoint, Target
from moehunt.reference.expectation import Expectation
from moehunt.reports.records.findings import Check, Failure

_MINIATURE = {"tokens": 1, "experts": 16, "top_k": 2, "hidden": 128, "intermediate": 128}


@torch.no_grad()
def judge_output(op: LayerOp, output: Tensor) -> float:
    """The worst ratio of error to budget in `output`. Raises `Failed` unless it passes, and conclusively."""
    comparison = op.compare([outputs_of(op, output)])
    if comparison.failure:
        raise Failed(comparison.failure)
    _require(
        comparison.conclusive, "budget", "no signal", f"{INCONCLUSIVE_REASON}, so nothing can be checked"
    )
    return comparison.error_ratio


class TimedTarget:
    """A target's functions. Make it right after their import, to keep the torch defaults that it set."""

    def __init__(
        self,
        functions: Sequence[Target],
        device: str,
        on_stage: Callable[[str | None], None] = lambda _: None,
    ) -> None:
        self.functions, self._device, self._on_stage = functions, device, on_stage
        self._defaults = TargetDefaults()

    @contextmanager
    def watch(self, stage: str) -> Iterator[None]:
        """Like the hunt's `Watcher`, but it allocates and launches nothing, which would be measured."""
        self._on_stage(stage)
        try:
            with torch.no_grad(), self._defaults.applied(), triton_usage.launches_refused():
                yield
            if self._device != "cpu":
                torch.cuda.synchronize()
        except NotImplementedError as error:
            raise Refused(first_line(error) or "NotImplementedError") from error
        except (Exception, SystemExit) as error:
            raise Failed(failure_of(error, stage)) from error
        self._on_stage(None)  # not after an error: the target is also to blame if the clean-up crashes


@dataclass
class _Loaded:
    bound: Bound
    kept_bytes: int | None = None  # what it has kept since its first call, which may repack weights

    def call_on(self, case: Case, problem: Problem) -> Callable[[], Tensor]:
        return partial(self.bound.ranks[0], self.bound.arguments | call_arguments(case, problem))


class LayerWeights:
    """One layer's weights, generated once and loaded once by each target, for all of the layer's configs."""

    def __init__(self, layer: Case, device: str, scratch: Path | None = None) -> None:
        self.device, self._case, self._scratch = device, layer, scratch
        self._loaded: dict[tuple[Target, str], _Loaded | Refused | Failed] = {}

    @cached_property
    def _layer(self) -> StoredLayer:
        return self._generate(self._case)

    def problem(self, case: Case, seed: int = 0) -> Problem:
        return generate(case.replace(seed=seed), self.device, layer=self._layer).on_target_device()

    def load(self, target: TimedTarget, function: Target, case: Case) -> _Loaded:
        """A refusal or a failure is remembered too, and raised again for the next config."""
        key = function, case.routing
        if key not in self._loaded:
            try:
                if triton_usage.is_interpreting():
                    self._refuse_interpreted(target, function, case.replace(**_MINIATURE))
                self._loaded[key] = self._load(target, function, case)
            except (Refused, Failed) as error:
                self._loaded[key] = error
        if isinstance(loaded := self._loaded[key], Exception):
            raise loaded
        return loaded

    def _generate(self, case: Case) -> StoredLayer:
        return generate_layer(case, HashRng(str(case.seed), self.device))

    def _load(self, target: TimedTarget, function: Target, case: Case) -> _Loaded:
        problem = self.problem(case.replace(tokens=1))
        if case.format != self._case.format:  # the same numbers, in the layout that a function is given
            problem = replace(problem, layer=self._generate(case))
        with tempfile.TemporaryDirectory(prefix="moehunt-", dir=self._scratch) as folder:
            if function.signature.is_loader:
                write_checkpoint(case, problem.layer, Path(folder))
            with function.bind(
                LayerOp(case, problem, Checkpoint(Path(folder), LAYER)), target.watch
            ) as bound:
                return _Loaded(bound)

    def _refuse_interpreted(self, target: TimedTarget, function: Target, small: Case) -> None:
        """A small layer shows a Triton launch at once. A real one takes minutes to generate on a CPU."""
        if function.signature.space().why_unsupported(small) is not None:
            return
        weights = LayerWeights(self._case.replace(**_MINIATURE), self.device, self._scratch)
        try:
            with suppress(Failed):  # any other fault is for the real sizes to show
                call = weights._load(target, function, small).call_on(small, weights.problem(small))
                with target.watch("forward"):
                    call()
        except Refused as refusal:
            if str(refusal) == triton_usage.INTERPRETED:
                raise


@dataclass(frozen=True)
class Verified:
    """A target whose outputs on one config have passed, both before and after graph capture."""

    target: TimedTarget
    case: Case
    judged: Tensor | None  # the bits that every later call must give; None with atomics
    calls: Calls
    timer: GraphTimer | EagerTimer
    error_ratio: float
    peak_bytes: int | None
    weight_bytes: int

    def sample(self) -> float:
        with self.target.watch("timing"):
            return self.timer.sample()

    def check(self) -> None:
        """Raises `Failed` if the timer's latest outputs are wrong. A race may show only in some replays."""
        repeats = self.judged is None or same_bits(self.timer.outputs[-1], self.judged)
        _require(repeats, "repeat", "nondeterminism", "the timed call gives other bits than the judged one")
        finite = all(output.isfinite().all() for output in self.timer.outputs)
        _require(finite, "finite", "not finite", "a timed call's output is not finite")


class Preparation:
    """Prepares targets on one config. Those with the same routing share their inputs and one reference."""

    def __init__(self, weights: LayerWeights, config: BenchConfig) -> None:
        self._weights, self._config, self._on_gpu = weights, config, weights.device != "cpu"
        self._shared: dict[str, tuple[list[Problem], LayerOp, int]] = {}  # inputs, reference, weight bytes
        self._called: dict[TimedTarget, tuple[Target, Case, _Loaded, Tensor]] = {}

    def first_call(self, target: TimedTarget) -> None:
        """Here the target loads and compiles what it needs. Raises `Refused` or `Failed`."""
        choice = choose_function([each.signature for each in target.functions], self._config)
        if isinstance(choice, Refusal):
            raise Refused(choice.reason)
        function, case = target.functions[choice[0]], choice[1]
        loaded = self._weights.load(target, function, case)
        if case.routing not in self._shared:
            problems = [self._weights.problem(case, seed) for seed in range(call_count(case.tokens))]
            op = LayerOp(case, problems[0], keep_reference=True)
            self._shared[case.routing] = problems, op, _touched_bytes(problems)
        op = self._shared[case.routing][1]
        inputs = {name: each for name in PER_TOKEN if (each := getattr(op.problem, name)) is not None}
        copies = {name: each.clone() for name, each in inputs.items()}
        call = loaded.call_on(case, replace(op.problem, **copies))
        held = self._bytes("current")
        with target.watch("forward"):
            output = call()
        output = outputs_of(op, output)["output"]  # a copy, so the target's own tensor is freed
        grown = max(0, self._bytes("current") - held - output.nbytes)
        loaded.kept_bytes = 0 if loaded.kept_bytes is None else loaded.kept_bytes + grown
        for name, original in inputs.items():
            _require(same_bits(copies[name], original), "inputs", "changed input", f"it changed {name}")
        self._called[target] = function, case, loaded, output

    def verify(self, target: TimedTarget) -> Verified:
        """Raises `Failed` unless the output of `first_call` passes, and the timer's own outputs too."""
        function, case, loaded, output = self._called.pop(target)
        problems, op, weight_bytes = self._shared[case.routing]
        error_ratio, peak_bytes = judge_output(op, output), None
        # The judged input comes last, so that its output is still there if all calls return one buffer.
        calls = [loaded.call_on(case, problem) for problem in reversed(problems)]
        if self._on_gpu:
            torch.cuda.reset_peak_memory_stats()
            held = self._bytes("current")
            with target.watch("forward"):
                calls[-1]()
            peak_bytes = self._bytes("peak") - held + (loaded.kept_bytes or 0)
        with target.watch(CAPTURE):
            timer = timer_for(calls, self._weights.device)
        judged = None if function.signature.atomics else output
        if judged is None:
            error_ratio = max(error_ratio, judge_output(op, timer.outputs[-1]))
        verified = Verified(target, case, judged, calls, timer, error_ratio, peak_bytes, weight_bytes)
        verified.check()
        return verified

    def release(self) -> None:
        """Frees the float64 references now. The traceback of a remembered refusal keeps this object alive."""
        self._shared.clear()
        self._called.clear()

    def _bytes(self, which: str) -> int:
        """As requested from torch's allocator, before it rounds them up to its blocks."""
        return int(torch.cuda.memory_stats()[f"requested_bytes.all.{which}"]) if self._on_gpu else 0


def _require(condition: bool, check: Check, kind: str, summary: str) -> None:
    if not condition:
        raise Failed(Failure(check=check, kind=kind, summary=summary))


def _touched_bytes(problems: list[Problem]) -> int:
    """Of the experts that one call uses, on average."""
    projections = problems[0].layer.experts[0].projections.values()
    each_expert = sum(part.nbytes for projection in projections for part in projection.parts.values())
    return round(each_expert * fmean(len(Expectation(problem).ids.unique()) for problem in problems))
