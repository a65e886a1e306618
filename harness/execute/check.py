"""The handlers for jobs that call the target on one case."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import torch
from torch import Tensor

from moehunt.cases.checkpoints.read import locate, read_layer
from moehunt.cases.errors import InvalidInput
from moehunt.cases.tensors.generate import generate
from moehunt.harness.execute.dumps.problem import problem_of
from moehunt.harness.execute.dumps.reading import read_dump
from moehunt.harness.jobs import STATISTICAL_CHECKS, AllcloseJob, Captured, CheckJob, ScriptJob, Verdict
from moehunt.harness.judge.claims import CLAIMS, ClaimTest, broken_claim
from moehunt.harness.judge.diagnose import diagnosed, proven_options
from moehunt.harness.judge.guards import GuardedCalls
from moehunt.harness.judge.op import Op
from moehunt.harness.judge.outputs import Outputs, by_name
from moehunt.harness.judge.raised import Failed, Refused
from moehunt.harness.judge.watch import Watcher
from moehunt.harness.ops.layer.edits import with_options_of
from moehunt.harness.ops.layer.op import LayerOp
from moehunt.harness.ops.registry import generate_op
from moehunt.harness.targets.target import Bound, Checkpoint, Target
from moehunt.reference.arithmetic.emulation import Emulation
from moehunt.reports.records.findings import LOADING_STAGE, Failure, Source

_CONFIRMATIONS = 2  # fresh seeds on which a statistical check must fail too
_CORRUPTIONS = {
    "missing_expert": "lacks an expert",
    "missing_scale": "lacks a scale",
    "wrong_shape": "has a tensor of the wrong shape",
    "cut_file": "is truncated",
    "g_idx": "has a g_idx out of range",
    "input_scales": "has unequal input scales for gate and up",
}

_locate = lru_cache(maxsize=1)(locate)
_read_dump = lru_cache(maxsize=1)(read_dump)
_read_layer = lru_cache(maxsize=1)(read_layer)


class CaseRunner:
    """Runs one case at a time: builds the inputs, calls the target under memory guards, and compares the
    result with the float64 reference.

    Args:
        targets: The target's functions, which a job names by index.
        device: Where the target runs.
        on_stage: Gets the stage when the target's code starts, and None when it ends.
    """

    def __init__(
        self,
        targets: Sequence[Target],
        device: str,
        on_stage: Callable[[str | None], None] = lambda stage: None,
    ) -> None:
        self.targets, self._device, self.watch = targets, device, Watcher(device, on_stage)

    @torch.no_grad()
    def run(self, job: CheckJob) -> Verdict:
        self.watch.longest = 0.0
        return replace(self._confirmed(job), seconds=self.watch.longest)

    @torch.no_grad()
    def write_script(self, job: ScriptJob) -> Path:
        from moehunt.harness.execute.reproducer.script import write_script  # a hunt does without it

        write_script(job.check, job.script, self.targets, self.op_for, self.watch)
        return job.script.path

    def op_for(self, job: CheckJob) -> Op:
        """With generated tensors, a real checkpoint's weights, or a captured call's tensors."""
        if job.captured:
            dump = _read_dump(job.captured.path)
            problem = problem_of(job.case, dump.tensors, self._device).of_tokens(_tokens(job.captured))
            return LayerOp(
                job.case, replace(problem, target_device=dump.device) if job.captured.output else problem
            )
        return self._real_layer(job, job.source) if job.source else generate_op(job.case, self._device)

    def _real_layer(self, job: CheckJob, source: Source) -> Op:
        case, folder = job.case, _locate(source.checkpoint, source.layer)
        layer = _read_layer(folder, source.layer)
        for size in ("experts", "hidden", "intermediate"):
            if getattr(layer.spec, size) != getattr(case, size):
                raise InvalidInput(
                    f"the case's {size} is not that of {source.checkpoint}; run moehunt check again"
                )
        problem = generate(case, self._device, layer=layer)
        if not self.targets[job.function_index].signature.is_loader:
            problem = with_options_of(case, problem)
        return LayerOp(case, problem, Checkpoint(folder, source.layer))

    def _confirmed(self, job: CheckJob) -> Verdict:
        """A correct kernel fails a statistical check now and then, so that must fail on other values too."""
        verdict = self._verdict(job)
        if verdict.failure and verdict.failure.check in STATISTICAL_CHECKS:
            for step in range(1, _CONFIRMATIONS + 1):
                again = self._verdict(_on_other_values(job, step))
                # Half of a captured output is no answer to half of the tokens, if they share a scale.
                if again.failure is None or (job.captured and again.failure.check not in STATISTICAL_CHECKS):
                    return replace(
                        verdict, outcome="passed", failure=None, rounding=again.rounding, hint=again.hint
                    )
        return verdict

    def _verdict(self, job: CheckJob) -> Verdict:
        """A loader passes a corrupted checkpoint by raising."""
        try:
            return self._judge(job)
        except Refused as refusal:
            return Verdict("passed") if job.case.damage else Verdict("refused", refusal=str(refusal))
        except Failed as failed:
            rejected = (failed.failure.check, failed.failure.stage) == ("exception", LOADING_STAGE)
            return Verdict("passed") if job.case.damage and rejected else Verdict("failed", failed.failure)

    def _judge(self, job: CheckJob) -> Verdict:
        op, target = self.op_for(job), self.targets[job.function_index]
        atomics = target.signature.atomics
        if job.captured and job.captured.output:
            captured = _read_dump(job.captured.path).tensors["output"][_tokens(job.captured)]
            return _values(job, op, [{"output": captured}])
        with target.bind(op, self.watch) as bound:
            if job.case.damage:
                return Verdict("failed", _accepted_corruption(job.case.damage))
            for outputs in GuardedCalls(bound, op, self.watch).repeated(atomics=atomics):
                verdict = _values(job, op, outputs)
                if verdict.failure:
                    return verdict
            failure = self._check_claim(op, bound, atomics)
        if job.rounding and not (failure or atomics) and (report := op.read_rounding(outputs, job.rounding)):
            failure = report.failure
            verdict = replace(
                verdict, rounding=report.rounding, hint=report.hint, unread=report.rounding is None
            )
        if failure:
            verdict = replace(verdict, outcome="failed", failure=failure)
        return replace(verdict, proven_options=proven_options(job.options_to_prove, op, outputs))

    def _check_claim(self, op: Op, bound: Bound, atomics: bool) -> Failure | None:
        if (claim := op.case.claim) is None:
            return None
        names = list(op.output_specs())
        test = ClaimTest(
            ranks=bound.ranks,
            arguments=bound.arguments,
            per_token=[name for name, value in op.call_arguments().items() if isinstance(value, Tensor)],
            experts=op.case.experts,
            atomics=atomics,
            watch=self.watch,
            read=lambda result: op.canonical(by_name(result, names)),
            is_right=lambda outputs: op.compare(outputs).error_ratio <= 1,
        )
        if summary := broken_claim(claim, test):
            evidence = f"it claims {claim}"
            return Failure(
                check="claim", kind=CLAIMS[claim][0], summary=summary, site=claim, evidence=evidence
            )
        return None

    @torch.no_grad()
    def allclose(self, job: AllcloseJob) -> bool:
        op = LayerOp.generate(job.case, self._device)
        expected = Emulation(
            op.problem, {"product": op.problem.dtype}
        ).run()  # as a test's PyTorch model would
        try:
            with self.targets[job.function_index].bind(op, self.watch) as bound, self.watch("forward"):
                output = torch.stack([rank(bound.arguments).to(expected) for rank in bound.ranks]).sum(0)
        except (Failed, Refused):
            return False
        return torch.allclose(output, expected, atol=job.atol)


def _values(job: CheckJob, op: Op, outputs: Sequence[Outputs]) -> Verdict:
    comparison = op.compare(outputs)
    failure = comparison.failure
    if failure and job.explain:
        failure = diagnosed(failure, op, outputs, job.suspect)
    return Verdict(
        "failed" if failure else "passed" if comparison.conclusive else "inconclusive",
        failure,
        error_ratio=comparison.error_ratio,
        excused_overflow=comparison.excused_overflow,
        excused_ties=comparison.excused_ties,
    )


def _on_other_values(job: CheckJob, step: int) -> CheckJob:
    """A fresh seed. A dump has no other values, so there each half of the tokens must fail by itself."""
    if job.captured:
        return replace(job, captured=replace(job.captured, half=step % 2), explain=False)
    fresh = job.case.replace(seed=(job.case.seed + step * 1_000_003) % 2**63)
    return replace(job, case=fresh, explain=False)


def _tokens(captured: Captured) -> slice:
    return slice(None) if captured.half is None else slice(captured.half, None, 2)


def _accepted_corruption(damage: str) -> Failure:
    summary = f"it loads a checkpoint that {_CORRUPTIONS[damage]}"
    return Failure(
        check="damage", kind="wrongly accepted input", stage=LOADING_STAGE, summary=summary, site=damage
    )
