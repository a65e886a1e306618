"""One case through the target, the reference and the judge."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from time import monotonic

import msgspec
import torch

from moehunt.cases.case import Case
from moehunt.cases.checkpoints.read import locate, read_layer
from moehunt.cases.errors import InvalidInput
from moehunt.cases.tensors.generate import generate
from moehunt.cases.tensors.problem import Problem
from moehunt.harness.execute.dumps.problem import problem_of
from moehunt.harness.execute.dumps.reading import read_dump
from moehunt.harness.jobs import (
    STATISTICAL_CHECKS,
    AllcloseJob,
    Captured,
    CheckJob,
    Job,
    Script,
    ScriptJob,
    Verdict,
)
from moehunt.harness.judge.calls import GuardedCalls
from moehunt.harness.judge.claims import ClaimTest, broken_claim
from moehunt.harness.judge.compare import Comparison, compare
from moehunt.harness.judge.defaults import TargetDefaults
from moehunt.harness.judge.edits import with_options_of
from moehunt.harness.judge.error_map import error_map
from moehunt.harness.judge.explain import explained, powered, wrong_values
from moehunt.harness.judge.fingerprint import RoundingSearch
from moehunt.harness.judge.policy import judge_rounding
from moehunt.harness.judge.raised import Failed, Refused, failure_of, first_line
from moehunt.harness.targets.entry import Entry
from moehunt.reference.arithmetic.emulation import Emulation
from moehunt.reference.decode import Decoder
from moehunt.reports.records.findings import Failure

_CONFIRMATIONS = 2
_DAMAGES = {
    "missing_expert": "lacks an expert",
    "missing_scale": "lacks a scale",
    "wrong_shape": "has a tensor of the wrong shape",
    "cut_file": "is cut short",
    "g_idx": "has a g_idx out of range",
    "input_scales": "has unequal input scales for gate and up",
}

_locate = lru_cache(maxsize=1)(locate)
_read_dump = lru_cache(maxsize=1)(read_dump)
_read_layer = lru_cache(maxsize=1)(read_layer)


class CaseRunner:
    """`announce` is told the stage when the target's code starts, and None when it ends."""

    def __init__(
        self,
        entries: Sequence[Entry],
        device: str,
        announce: Callable[[str | None], None] = lambda stage: None,
    ) -> None:
        self._entries, self._device, self._announce = entries, device, announce
        self._longest, self._defaults = 0.0, TargetDefaults()

    def run(self, job: Job) -> Verdict:
        self._longest = 0.0
        if isinstance(job, ScriptJob):
            return self._write(job.check, job.script)
        if isinstance(job, AllcloseJob):
            return self._allclose(job)
        assert isinstance(job, CheckJob)
        verdict = self._run_once(job)
        if verdict.failure and verdict.failure.check in STATISTICAL_CHECKS:
            for step in range(1, _CONFIRMATIONS + 1):
                again = self._run_once(_on_other_values(job, step))
                # Half of a captured output is no answer to half of the tokens, if they share a scale.
                if again.failure is None or (job.captured and again.failure.check not in STATISTICAL_CHECKS):
                    verdict = replace(
                        verdict, outcome="passed", failure=None, rounding=again.rounding, hint=again.hint
                    )
                    break
        return replace(verdict, seconds=self._longest)

    def _write(self, job: CheckJob, script: Script) -> Verdict:
        from moehunt.harness.execute.reproducer.script import write_script  # a hunt's workers do without it

        try:
            with torch.no_grad():
                write_script(job, script, self._entries, self._pose, self._watch)
        except Refused as refusal:
            return Verdict("refused", refusal=str(refusal))
        return Verdict("passed")

    def _run_once(self, job: CheckJob) -> Verdict:
        try:
            with torch.no_grad():
                return self._judge(job)
        except Refused as refusal:
            return Verdict("passed") if job.case.damage else Verdict("refused", refusal=str(refusal))
        except Failed as failed:
            if job.case.damage and failed.failure.check == "exception" and failed.failure.stage == "loading":
                return Verdict("passed")
            return Verdict("failed", failed.failure)

    def _pose(self, job: CheckJob) -> tuple[Problem, tuple[Path, int] | None]:
        """Also the folder and the layer of a real checkpoint."""
        case, source = job.case, job.source
        if job.captured:
            problem = problem_of(case, _read_dump(job.captured.path).tensors, self._device)
            return problem.of_tokens(_tokens(job.captured)), None
        folder = (_locate(source.checkpoint, source.layer), source.layer) if source else None
        layer = _read_layer(*folder) if folder else None
        for size in ("experts", "hidden", "intermediate"):
            if source and layer and getattr(layer.spec, size) != getattr(case, size):
                raise InvalidInput(
                    f"the case has another {size} than {source.checkpoint}; run moehunt check anew"
                )
        problem = generate(case, self._device, layer=layer)
        if source and not self._entries[job.function_index].signature.is_loader:
            problem = with_options_of(case, problem)
        return problem, folder

    def _judge(self, job: CheckJob) -> Verdict:
        case, entry = job.case, self._entries[job.function_index]
        problem, folder = self._pose(job)
        decoder = Decoder(problem.hidden_states.device)
        if job.captured and job.captured.output:
            dump = _read_dump(job.captured.path)
            recorded = [dump.tensors["output"][_tokens(job.captured)]]
            comparison, failure = _values(job, replace(problem, target_device=dump.device), recorded, decoder)
            return _verdict(comparison, failure)
        with entry.ready(case, problem, self._watch, folder) as ready:
            if case.damage:
                return Verdict("failed", _accepted_damage(case))
            for outputs in GuardedCalls(ready, case, problem, self._watch).repeated(
                atomics=entry.signature.atomics
            ):
                comparison, failure = _values(job, problem, outputs, decoder)
                if failure:
                    return Verdict("failed", failure)
            if case.claim:
                failure = broken_claim(
                    case.claim, ClaimTest(ready, problem, self._watch, entry.signature.atomics)
                )
        reading = None
        if job.rounding is not None and failure is None and len(outputs) == 1 and not entry.signature.atomics:
            reader = RoundingSearch(problem, outputs[0], comparison, decoder)
            if reader.is_readable:
                reading = judge_rounding(reader, job.rounding)
                failure = reading.failure
        return replace(
            _verdict(comparison, failure),
            rounding=reading and reading.rounding,
            hint=reading and reading.hint,
            unread=reading is not None and reading.rounding is None,
            proven_options=powered(job.options_to_prove, case, problem, outputs, decoder)
            if job.options_to_prove
            else frozenset(),
        )

    def _allclose(self, job: AllcloseJob) -> Verdict:
        problem = generate(job.case, self._device)
        expected = Emulation(problem, {"product": problem.dtype}).run()  # as a test's own PyTorch twin would
        try:
            with (
                self._entries[job.function_index].ready(job.case, problem, self._watch) as ready,
                self._watch("forward"),
            ):
                output = torch.stack([rank(ready.arguments).to(expected) for rank in ready.ranks]).sum(0)
        except (Failed, Refused):
            return Verdict("failed")
        return Verdict("passed" if torch.allclose(output, expected, atol=job.atol) else "failed")

    @contextmanager
    def _watch(self, stage: str) -> Iterator[None]:
        self._synchronize()
        self._announce(stage)
        started = monotonic()
        try:
            with self._defaults.applied():
                yield
            self._synchronize()
        except NotImplementedError as error:
            raise Refused(first_line(error) or "NotImplementedError") from error
        except (Exception, SystemExit) as error:
            raise Failed(failure_of(error, stage)) from error
        finally:
            self._longest = max(self._longest, monotonic() - started)
            self._announce(None)

    def _synchronize(self) -> None:
        if self._device != "cpu":
            torch.zeros(1, device=self._device)  # a launch that failed is reported by the next one
            torch.cuda.synchronize()


def _on_other_values(job: CheckJob, step: int) -> CheckJob:
    """A fresh seed. A dump has no other values, so there each half of the tokens must fail by itself."""
    if job.captured:
        return replace(job, captured=replace(job.captured, half=step % 2), explain=False)
    fresh = job.case.replace(seed=(job.case.seed + step * 1_000_003) % 2**63)
    return replace(job, case=fresh, explain=False)


def _tokens(captured: Captured) -> slice:
    return slice(None) if captured.half is None else slice(captured.half, None, 2)


def _values(
    job: CheckJob, problem: Problem, outputs: Sequence[torch.Tensor], decoder: Decoder
) -> tuple[Comparison, Failure | None]:
    comparison = compare(problem, outputs, decoder=decoder)
    failure = wrong_values(comparison)
    if failure and job.explain and failure.check != "finite":
        failure = explained(failure, comparison, job.case, problem, outputs, decoder, job.suspect)
    if failure and job.explain and comparison.error_ratio > 1:
        failure = msgspec.structs.replace(failure, errors=error_map(comparison, problem, outputs, decoder))
    return comparison, failure


def _verdict(comparison: Comparison, failure: Failure | None) -> Verdict:
    return Verdict(
        "failed" if failure else "passed" if comparison.has_signal else "inconclusive",
        failure,
        error_ratio=comparison.error_ratio,
        excused_overflow=int(comparison.tokens.overflows.sum()),
        excused_ties=int(comparison.tokens.too_tied.sum()),
    )


def _accepted_damage(case: Case) -> Failure:
    summary = f"it loads a checkpoint that {_DAMAGES[str(case.damage)]}"
    return Failure(
        check="damage", kind="wrongly accepted input", stage="loading", summary=summary, site=str(case.damage)
    )
