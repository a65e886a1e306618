"""What a benchmark calls its targets on: weights that are generated once, and batches of inputs."""

import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from moehunt.cases.benchmarks import BenchConfig
from moehunt.cases.case import Case
from moehunt.cases.checkpoints.write import LAYER, write_checkpoint
from moehunt.cases.ops import OPS
from moehunt.cases.tensors.generate import generate
from moehunt.cases.tensors.problem import Problem
from moehunt.cases.tensors.rng import HashRng
from moehunt.cases.tensors.stored_layer import StoredLayer
from moehunt.cases.tensors.weights import generate_layer
from moehunt.harness.execute import triton_usage
from moehunt.harness.judge.op import Op, reseeded
from moehunt.harness.judge.raised import Failed, Refused, failure_of, first_line
from moehunt.harness.judge.watch import TargetDefaults
from moehunt.harness.ops.layer.arguments import call_arguments
from moehunt.harness.ops.layer.op import LayerOp
from moehunt.harness.ops.registry import OP_CLASSES, with_backward
from moehunt.harness.ops.stages.stage import StageOp
from moehunt.harness.targets.signature import GRAD_OUTPUT
from moehunt.harness.targets.target import Arguments, Bound, BuilderTarget, Checkpoint, Target
from moehunt.reference.expectation import Expectation

_MINIATURE = {"tokens": 1, "experts": 16, "top_k": 2, "hidden": 128, "intermediate": 128}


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
class Loaded:
    bound: Bound
    kept_bytes: int | None = None  # what it has kept since its first call, which may repack weights

    def call_on(self, inputs: Arguments) -> Callable[[], Any]:
        return partial(self.bound.ranks[0], self.bound.arguments | inputs)


@dataclass(frozen=True)
class Batches:
    """The inputs of the calls that are timed together. `op` judges the output for the first of them."""

    op: Op
    inputs: list[Arguments]
    weight_bytes: int  # of the experts that one call uses, on average

    def for_function(self, function: Target) -> "Batches":
        """With the backward pass, if the case has one."""
        if not self.op.case.backward:
            return self
        op = _op_for(function, self.op)
        gradient = {GRAD_OUTPUT: op.call_arguments()[GRAD_OUTPUT]}
        return Batches(op, [each | gradient for each in self.inputs], self.weight_bytes)


def _op_for(function: Target, forward: Op) -> Op:
    return with_backward(forward, explicit=function.signature.takes_grad_output)


class Workload(ABC):
    """One op of one layer, for all of its configs. `case` is any of those, and gives the weights."""

    def __init__(self, case: Case, device: str, scratch: Path | None = None) -> None:
        self.device, self._case, self._scratch = device, case, scratch
        self._loaded: dict[tuple[Target, Hashable], Loaded | Refused | Failed] = {}

    @abstractmethod
    def batches(self, case: Case, count: int) -> Batches: ...

    @abstractmethod
    def _load(self, target: TimedTarget, function: Target, case: Case) -> Loaded: ...

    @abstractmethod
    def _form(self, case: Case) -> Hashable:
        """Equal for the cases that one `Loaded` serves."""

    def load(self, target: TimedTarget, function: Target, case: Case) -> Loaded:
        """A refusal or a failure is remembered too, and raised again for the next config."""
        key = function, self._form(case)
        if key not in self._loaded:
            try:
                if case.backward and isinstance(function, BuilderTarget):
                    raise Refused("for gradients a builder is built anew in each call, which would be timed")
                if triton_usage.is_interpreting():
                    self._refuse_interpreted(target, function, _miniature(case))
                self._loaded[key] = self._load(target, function, case)
            except (Refused, Failed) as error:
                self._loaded[key] = error
        if isinstance(loaded := self._loaded[key], Exception):
            raise loaded
        return loaded

    def _refuse_interpreted(self, target: TimedTarget, function: Target, small: Case) -> None:
        """A small layer shows a Triton launch at once. A real one takes minutes to generate on a CPU."""
        if function.signature.space().why_unsupported(small) is not None:
            return
        workload = type(self)(_miniature(self._case), self.device, self._scratch)
        try:
            with suppress(Failed):  # any other fault is for the real sizes to show
                inputs = workload.batches(small, 1).for_function(function).inputs[0]
                call = workload._load(target, function, small).call_on(inputs)
                with target.watch("forward"):
                    call()
        except Refused as refusal:
            if str(refusal) == triton_usage.INTERPRETED:
                raise


class LayerWeights(Workload):
    """The whole layer. Each target loads it once for all token counts."""

    @cached_property
    def _layer(self) -> StoredLayer:
        return self._generate(self._case)

    def problem(self, case: Case, seed: int = 0) -> Problem:
        return generate(case.replace(seed=seed), self.device, layer=self._layer).on_target_device()

    def batches(self, case: Case, count: int) -> Batches:
        problems = [self.problem(case, seed) for seed in range(count)]
        projections = self._layer.experts[0].projections.values()
        each_expert = sum(part.nbytes for projection in projections for part in projection.parts.values())
        used = fmean(len(Expectation(problem).ids.unique()) for problem in problems)
        op = LayerOp(case, problems[0], keep_reference=True)
        return Batches(op, [call_arguments(case, each) for each in problems], round(each_expert * used))

    def _form(self, case: Case) -> Hashable:
        return case.routing

    def _generate(self, case: Case) -> StoredLayer:
        return generate_layer(case, HashRng(str(case.seed), self.device))

    def _load(self, target: TimedTarget, function: Target, case: Case) -> Loaded:
        problem = self.problem(case.replace(tokens=1))
        if case.format != self._case.format:  # the same numbers, in the layout that a function is given
            problem = replace(problem, layer=self._generate(case))
        with tempfile.TemporaryDirectory(prefix="moehunt-", dir=self._scratch) as folder:
            if function.signature.is_loader:
                write_checkpoint(case, problem.layer, Path(folder))
            op = _op_for(function, LayerOp(case, problem, Checkpoint(Path(folder), LAYER)))
            with function.bind(op, target.watch) as bound:
                return Loaded(bound)


class StageWeights(Workload):
    """One stage. It is bound anew for each case, since an option such as block_size follows the tokens."""

    @cached_property
    def _weights(self) -> Arguments:
        kind = OP_CLASSES[self._case.op]
        return kind.draw_weights(self._case, self.device) if issubclass(kind, StageOp) else {}

    def _op(self, case: Case) -> Op:
        kind = OP_CLASSES[case.op]
        if issubclass(kind, StageOp):
            return kind.build(case, self.device, kind.draw(case, self.device) | self._weights)
        return kind.generate(case, self.device)

    def batches(self, case: Case, count: int) -> Batches:
        ops = [self._op(reseeded(case, step)) for step in range(count)]
        inputs = [each.call_arguments() for each in ops]
        if not (stored := sum(each.nbytes for each in self._weights.values() if isinstance(each, Tensor))):
            return Batches(ops[0], inputs, 0)
        used = fmean(int(each["group_sizes"].count_nonzero()) for each in inputs)
        return Batches(ops[0], inputs, round(stored * used / case.experts))

    def _form(self, case: Case) -> Hashable:
        return str(case)

    def _load(self, target: TimedTarget, function: Target, case: Case) -> Loaded:
        with function.bind(_op_for(function, self._op(case)), target.watch) as bound:
            return Loaded(bound)


def workload_of(config: BenchConfig, device: str, scratch: Path | None = None) -> Workload:
    """It also serves the configs of the same `layer` and op. Checkpoints are written under `scratch`."""
    if config.whole is None:
        return LayerWeights(config.layer, device, scratch)
    return StageWeights(config.case, device, scratch)


def _miniature(case: Case) -> Case:
    return case.replace(**{name: _MINIATURE[name] for name in OPS[case.op].sizes})
