"""The handlers for jobs that call the target on one case."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import torch
from msgspec import structs

from moehunt.cases.captured.problem import problem_of
from moehunt.cases.captured.reading import read_dump
from moehunt.cases.checkpoints.read import locate, read_layer
from moehunt.cases.errors import InvalidInput
from moehunt.cases.tensors.generate import generate
from moehunt.harness.execute.kept_layer import KeptLayer
from moehunt.harness.execute.output_log import OutputLog
from moehunt.harness.jobs import (
    REPEATED_CALLS,
    SECOND_CALL,
    STATISTICAL_CHECKS,
    AllcloseJob,
    Captured,
    CheckJob,
    RoundingQuery,
    ScriptJob,
    Verdict,
)
from moehunt.harness.judge.claims import CLAIMS, ClaimTest, broken_claim
from moehunt.harness.judge.diagnose import blamed_on_masked_load, blamed_on_stride, diagnosed, proven_options
from moehunt.harness.judge.guards import GuardedCalls, outputs_of
from moehunt.harness.judge.op import STALE, Op, RoundingReport, reseeded, small_batches
from moehunt.harness.judge.outputs import Outputs, by_name, in_batches
from moehunt.harness.judge.raised import Failed, Refused
from moehunt.harness.judge.watch import Watcher
from moehunt.harness.ops.layer.edits import with_options_of
from moehunt.harness.ops.layer.op import LayerOp
from moehunt.harness.ops.registry import OP_CLASSES, with_backward
from moehunt.harness.targets.target import PADDED_INPUTS, Bound, Checkpoint, Target
from moehunt.kernels.interpreter.masked_loads import poisoning
from moehunt.reference.arithmetic.emulation import Emulation
from moehunt.reports.records.findings import LOADING_STAGE, Failure, Source
from moehunt.reports.records.run import NOT_RUN

_CONFIRMATIONS = 2  # fresh seeds on which a statistical check must fail too
_ALWAYS_EXPLAINED = ("exception", "bounds")
_EXPLAINED = (*_ALWAYS_EXPLAINED, "repeat", "finite", "budget")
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
        self._kept, self._backend_used = KeptLayer(device), ""
        self._log = OutputLog()

    @torch.no_grad()
    def run(self, job: CheckJob) -> Verdict:
        self.watch.longest, self._backend_used = 0.0, ""
        verdict = self._confirmed(job)
        if job.digest:
            log, self._log = self._log, OutputLog()
            verdict = replace(verdict, digest=log.digest(), distance=log.distance() if verdict.failure else 0)
        # Wrong values are common while shrinking, so their cause is sought only on request.
        if (failure := verdict.failure) and failure.check in (
            _EXPLAINED if job.explain else _ALWAYS_EXPLAINED
        ):
            verdict = replace(verdict, failure=self._with_cause(job, failure))
        asked = self.targets[job.function_index].backend_asked(job.case)
        return replace(verdict, seconds=self.watch.longest, backend=asked, backend_used=self._backend_used)

    @torch.no_grad()
    def write_script(self, job: ScriptJob) -> Path:
        from moehunt.harness.execute.reproducer.script import write_script  # a hunt does without it

        write_script(job.check, job.script, self.targets, self.op_for, self.watch)
        return job.script.path

    def op_for(self, job: CheckJob) -> Op:
        signature = self.targets[job.function_index].signature
        forward = self._op(job).allowing(signature.conventions_for(job.case))
        return with_backward(forward, explicit=signature.takes_grad_output)

    def _op(self, job: CheckJob) -> Op:
        """With generated tensors, a real checkpoint's weights, or a captured call's tensors."""
        if job.captured:
            dump = _read_dump(job.captured.path)
            problem = problem_of(job.case, dump.tensors, self._device).of_tokens(_tokens(job.captured))
            return LayerOp(
                job.case, replace(problem, target_device=dump.device) if job.captured.output else problem
            )
        if job.case.weights_seed is not None and job.case.op == "layer" and not job.source:
            return LayerOp(job.case, generate(job.case, self._device, layer=self._kept.weights(job.case)))
        if job.source:
            return self._real_layer(job, job.source)
        return OP_CLASSES[job.case.op].generate(job.case, self._device)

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

    def _with_cause(self, job: CheckJob, failure: Failure) -> Failure:
        """Reruns the case without padded rows, then without the interpreter's poison, to find the cause."""

        def fails(padded: Sequence[str] = PADDED_INPUTS) -> bool:
            return (
                self._verdict(replace(job, explain=False, rounding=None, digest=False), padded).failure
                is not None
            )

        blamed = failure
        if job.case.row_padding and self.watch.device_works():
            given = self.op_for(job).call_arguments()
            blamed = blamed_on_stride(
                failure, [name for name in PADDED_INPUTS if given.get(name) is not None], fails
            )
        zeroed = self.targets[job.function_index].signature.zero_masked_loads
        interpreted = self._device == "cpu" and "triton" in sys.modules
        if blamed is failure and failure.check != "exception" and interpreted and not zeroed:
            blamed = blamed_on_masked_load(failure, fails)
        return blamed

    def _verdict(self, job: CheckJob, padded: Sequence[str] = PADDED_INPUTS) -> Verdict:
        """A loader passes a corrupted checkpoint by raising."""
        try:
            with (
                poisoning(False)
                if self.targets[job.function_index].signature.zero_masked_loads
                else nullcontext()
            ):
                return self._judge(job, padded)
        except Refused as refusal:
            is_rejection = job.case.damage and not str(refusal).startswith(NOT_RUN)
            return Verdict("passed") if is_rejection else Verdict("refused", refusal=str(refusal))
        except Failed as failed:
            rejected = (failed.failure.check, failed.failure.stage) == ("exception", LOADING_STAGE)
            return Verdict("passed") if job.case.damage and rejected else Verdict("failed", failed.failure)

    def _judge(self, job: CheckJob, padded: Sequence[str]) -> Verdict:
        op, target = self.op_for(job), self.targets[job.function_index]
        atomics = target.signature.has_atomics(job.case)
        if job.captured and job.captured.output:
            captured = _read_dump(job.captured.path).tensors["output"][_tokens(job.captured)]
            return _values(job, op, [{"output": captured}])
        with self._kept.bind(target, op, self.watch) as bound, self._noting_backend(bound):
            if job.case.damage:
                return Verdict("failed", _accepted_corruption(job.case.damage))
            calls = GuardedCalls(bound, op, self.watch, padded)
            distinct = calls.repeated(atomics=atomics)
            self._log.calls += [(op, distinct[0])] if job.digest else []
            for outputs in distinct:
                verdict = _values(job, op, outputs)
            latest = op
            if job.case.tokens and not job.captured:
                latest = op.next_call()
                with _reported_as(
                    SECOND_CALL, "the first call passes; a second has the same shapes and new values"
                ):
                    second = calls.with_values(latest.call_arguments())
                    self._log.calls += [(latest, second)] if job.digest else []
                    _values(job, latest, second)
            if job.case.claim == "weight_updates":
                _check_weight_updates(latest, calls, target)
            elif job.case.claim:
                self._check_claim(job.case.claim, op, bound, atomics)
            report = (
                self._rounding(job, job.rounding, op, outputs, bound)
                if job.rounding and not atomics
                else None
            )
        if report:
            verdict = replace(
                verdict,
                rounding=report.rounding,
                hint=report.hint,
                rounding_unidentified=report.rounding is None,
            )
        if report and report.failure:
            verdict = replace(verdict, outcome="failed", failure=report.failure)
        return replace(verdict, proven_options=proven_options(job.options_to_prove, op, outputs))

    @contextmanager
    def _noting_backend(self, bound: Bound) -> Iterator[None]:
        try:
            yield
        finally:
            self._backend_used = bound.backend_used

    def _rounding(
        self, job: CheckJob, query: RoundingQuery, op: Op, outputs: list[Outputs], bound: Bound
    ) -> RoundingReport | None:
        if query.repeat_small and not job.captured and (whole := small_batches(op)):
            ranks = [in_batches(rank, job.case.tokens, op.per_token()) for rank in bound.ranks]
            with _reported_as(
                REPEATED_CALLS, "the first call passes; this is over several calls of its size"
            ):
                with self.watch(REPEATED_CALLS):
                    results = [rank(bound.arguments | whole.call_arguments()) for rank in ranks]
                op, outputs = whole, [outputs_of(whole, each) for each in results]
                _values(job, op, outputs)
        return op.read_rounding(outputs, query)

    def _check_claim(self, claim: str, op: Op, bound: Bound, atomics: bool) -> None:
        names = list(op.output_specs())
        test = ClaimTest(
            ranks=bound.ranks,
            arguments=bound.arguments,
            per_token=op.per_token(),
            experts=op.case.experts,
            atomics=atomics,
            watch=self.watch,
            read=lambda result: op.canonical(by_name(result, names)),
            is_right=lambda outputs: op.compare(outputs).error_ratio <= 1,
        )
        if summary := broken_claim(claim, test):
            raise _broken(claim, CLAIMS[claim][0], summary)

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
    """Raises `Failed` for wrong ones."""
    comparison = op.compare(outputs)
    if failure := comparison.failure:
        raise Failed(diagnosed(failure, op, outputs, job.suspect) if job.explain else failure)
    return Verdict(
        "passed" if comparison.conclusive else "inconclusive",
        error_ratio=comparison.error_ratio,
        excused_overflow=comparison.excused_overflow,
        excused_ties=comparison.excused_ties,
        convention=comparison.convention,
        convention_cost=comparison.convention_cost,
    )


@contextmanager
def _reported_as(stage: str, remark: str) -> Iterator[None]:
    try:
        yield
    except Failed as failed:
        evidence = f"{failed.failure.evidence}\n{remark}".strip()
        raise Failed(structs.replace(failed.failure, stage=stage, evidence=evidence)) from failed


def _check_weight_updates(op: Op, calls: GuardedCalls, target: Target) -> None:
    updated = op.next_call(new_weights=True)
    outputs = calls.with_values(updated.fixed_arguments(target.signature.parameters), silently=True)
    if updated.compare(outputs).error_ratio > 1:
        what = (
            "the old weights"
            if op.compare(outputs).error_ratio <= 1
            else "neither the old nor the new weights"
        )
        raise _broken(
            "weight_updates", STALE, f"after the weights change in place, the output is that of {what}"
        )


def _broken(claim: str, kind: str, summary: str) -> Failed:
    return Failed(
        Failure(check="claim", kind=kind, summary=summary, site=claim, evidence=f"it claims {claim}")
    )


def _on_other_values(job: CheckJob, step: int) -> CheckJob:
    """A fresh seed. A dump has no other values, so there each half of the tokens must fail by itself."""
    if job.captured:
        return replace(job, captured=replace(job.captured, half=step % 2), explain=False)
    return replace(job, case=reseeded(job.case, step), explain=False, digest=False)


def _tokens(captured: Captured) -> slice:
    return slice(None) if captured.half is None else slice(captured.half, None, 2)


def _accepted_corruption(damage: str) -> Failure:
    summary = f"it loads a checkpoint that {_CORRUPTIONS[damage]}"
    return Failure(
        check="damage", kind="wrongly accepted input", stage=LOADING_STAGE, summary=summary, site=damage
    )
