"""One cell: each target is called, judged, captured and judged again before it may be timed."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from statistics import fmean

import torch
from torch import Tensor

from moehunt.cases.case import Case
from moehunt.cases.tensors.problem import Problem
from moehunt.harness.bench.cells import BenchConfig
from moehunt.harness.bench.clock import Loop, Replay, call_count, clock_for
from moehunt.harness.bench.contender import Contender
from moehunt.harness.bench.referee import Referee
from moehunt.harness.bench.rig import Loaded, Rig
from moehunt.harness.judge.guards import outputs_of
from moehunt.harness.judge.outputs import same_bits
from moehunt.harness.judge.raised import Failed
from moehunt.harness.ops.layer.arguments import PER_TOKEN
from moehunt.harness.ops.layer.op import LayerOp
from moehunt.reference.expectation import Expectation
from moehunt.reports.records.findings import Check, Failure

CAPTURE = "capture"


@dataclass(frozen=True)
class Entrant:
    """A target that has been called once, and not yet judged."""

    contender: Contender
    case: Case
    loaded: Loaded
    atomics: bool
    output: Tensor


@dataclass(frozen=True)
class Runner:
    """A target whose outputs have passed."""

    contender: Contender
    case: Case
    judged: Tensor | None  # the bits that every later call must give; None with atomics
    calls: list[Callable[[], Tensor]]
    clock: Replay | Loop
    share: float
    peak_bytes: int | None
    weight_bytes: int

    def sample(self) -> float:
        with self.contender.watch("timing"):
            return self.clock.sample()

    def check(self) -> None:
        """The clock's latest outputs. A race may show only in some replays."""
        repeats = self.judged is None or same_bits(self.clock.outputs[-1], self.judged)
        _require(repeats, "repeat", "nondeterminism", "the timed call gives other bits than the judged one")
        finite = all(output.isfinite().all() for output in self.clock.outputs)
        _require(finite, "finite", "not finite", "a timed call's output is not finite")


class Heat:
    """Targets that route alike share their inputs and one reference. A `Runner` keeps only the inputs."""

    def __init__(self, rig: Rig, cell: BenchConfig) -> None:
        self._rig, self._cell = rig, cell
        self._problems: dict[str, list[Problem]] = {}
        self._referees: dict[str, Referee] = {}
        self._touched_bytes: dict[str, int] = {}

    def enter(self, contender: Contender) -> Entrant:
        """Whatever the target has to load and compile, it does here. Raises `Refused` or `Failed`."""
        entry, case = contender.entry_for(self._cell)
        loaded = self._rig.load(contender, entry, case)
        if case.routing not in self._problems:
            problems = [self._rig.problem(case, seed) for seed in range(call_count(case.tokens))]
            self._problems[case.routing], self._referees[case.routing] = problems, Referee(problems[0])
            self._touched_bytes[case.routing] = _touched_bytes(problems)
        problem = self._problems[case.routing][0]
        inputs = {name: each for name in PER_TOKEN if (each := getattr(problem, name)) is not None}
        copies = {name: each.clone() for name, each in inputs.items()}
        call = loaded.call_on(case, replace(problem, **copies))
        held = self._bytes("current")
        with contender.watch("forward"):
            output = call()
        output = outputs_of(LayerOp(case, problem), output)["output"]
        grown = max(0, self._bytes("current") - held - output.nbytes)
        loaded.kept_bytes = 0 if loaded.kept_bytes is None else loaded.kept_bytes + grown
        for name, original in inputs.items():
            _require(same_bits(copies[name], original), "inputs", "changed input", f"it changed {name}")
        return Entrant(contender, case, loaded, entry.signature.atomics, output)

    def qualify(self, entrant: Entrant) -> Runner:
        """Raises `Failed` unless the eager output passes, and the clock's own outputs too."""
        case, problems = entrant.case, self._problems[entrant.case.routing]
        share = self._judge(case, entrant.output)
        # The judged input comes last, so that it is still there if all calls return one buffer.
        calls = [entrant.loaded.call_on(case, problem) for problem in reversed(problems)]
        peak_bytes = self._peak_bytes(entrant, calls[-1])
        with entrant.contender.watch(CAPTURE):
            clock = clock_for(calls, self._rig.device)
        judged = None if entrant.atomics else entrant.output
        if judged is None:
            share = max(share, self._judge(case, clock.outputs[-1]))
        touched = self._touched_bytes[case.routing]
        runner = Runner(entrant.contender, case, judged, calls, clock, share, peak_bytes, touched)
        runner.check()
        return runner

    def dismiss_referees(self) -> None:
        """They hold the float64 expectation."""
        self._referees.clear()

    def _judge(self, case: Case, output: Tensor) -> float:
        failure, share = self._referees[case.routing].judge(output)
        if failure is not None:
            raise Failed(failure)
        return share

    def _peak_bytes(self, entrant: Entrant, call: Callable[[], Tensor]) -> int | None:
        if self._rig.device == "cpu":
            return None
        torch.cuda.reset_peak_memory_stats()
        held = self._bytes("current")
        with entrant.contender.watch("forward"):
            call()
        return self._bytes("peak") - held + (entrant.loaded.kept_bytes or 0)

    def _bytes(self, which: str) -> int:
        """As asked of torch's allocator, before it rounds them to its blocks."""
        return 0 if self._rig.device == "cpu" else torch.cuda.memory_stats()[f"requested_bytes.all.{which}"]


def _require(condition: bool, check: Check, kind: str, summary: str) -> None:
    if not condition:
        raise Failed(Failure(check=check, kind=kind, summary=summary))


def _touched_bytes(problems: list[Problem]) -> int:
    projections = problems[0].layer.experts[0].projections.values()
    each_expert = sum(part.nbytes for projection in projections for part in projection.parts.values())
    return round(each_expert * fmean(len(Expectation(problem).ids.unique()) for problem in problems))
