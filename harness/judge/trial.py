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
from moehunt.cases.checkpoint import locate, read_layer
from moehunt.cases.errors import InvalidInput
from moehunt.cases.generate import generate
from moehunt.cases.problem import Problem
from moehunt.harness.dumps.problem import problem_of
from moehunt.harness.dumps.reading import read_dump
from moehunt.harness.judge.calls import GuardedCalls
from moehunt.harness.judge.claims import ClaimTest, broken_claim
from moehunt.harness.judge.compare import Comparison, compare
from moehunt.harness.judge.defaults import TargetDefaults
from moehunt.harness.judge.edits import with_options_of
from moehunt.harness.judge.error_map import error_map
from moehunt.harness.judge.explain import explained, powered, wrong_values
from moehunt.harness.judge.fingerprint import Reader
from moehunt.harness.judge.policy import judge_rounding
from moehunt.harness.judge.raised import Failed, Refused, failure_of, first_line
from moehunt.harness.protocol import STATISTICAL_CHECKS, Captured, Request, Script, Verdict
from moehunt.harness.targets.entry import Entry, Ready
from moehunt.reference.decode import Decoder
from moehunt.reference.emulation import Emulation
from moehunt.reports.findings import Failure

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


class Trials:
    """`announce` is told the stage when the target's code starts, and None when it ends."""

    def __init__(
        self,
        entries: Sequence[Entry],
        device: str,
        announce: Callable[[str | None], None] = lambda stage: None,
    ) -> None:
        self._entries, self._device, self._announce = entries, device, announce
        self._longest, self._defaults = 0.0, TargetDefaults()

    def run(self, request: Request) -> Verdict:
        self._longest = 0.0
        if request.script is not None:
            return self._write(request, request.script)
        verdict = self._run_once(request)
        if verdict.failure and verdict.failure.check in STATISTICAL_CHECKS:
            for step in range(1, _CONFIRMATIONS + 1):
                again = self._run_once(_on_other_values(request, step))
                # Half of a captured output is no answer to half of the tokens, if they share a scale.
                if again.failure is None or (
                    request.captured and again.failure.check not in STATISTICAL_CHECKS
                ):
                    verdict = replace(
                        verdict, outcome="passed", failure=None, rounding=again.rounding, hint=again.hint
                    )
                    break
        return replace(verdict, seconds=self._longest)

    def _write(self, request: Request, script: Script) -> Verdict:
        from moehunt.harness.reproducer.script import write_script  # a hunt's workers do without it

        try:
            with torch.no_grad():
                write_script(request, script, self._entries, self._pose, self._watch)
        except Refused as refusal:
            return Verdict("refused", refusal=str(refusal))
        return Verdict("passed")

    def _run_once(self, request: Request) -> Verdict:
        try:
            with torch.no_grad():
                return self._judge(request)
        except Refused as refusal:
            return Verdict("passed") if request.case.damage else Verdict("refused", refusal=str(refusal))
        except Failed as failed:
            if (
                request.case.damage
                and failed.failure.check == "exception"
                and failed.failure.stage == "loading"
            ):
                return Verdict("passed")
            return Verdict("failed", failed.failure)

    def _pose(self, request: Request) -> tuple[Problem, tuple[Path, int] | None]:
        """Also the folder and the layer of a real checkpoint."""
        case, source = request.case, request.source
        if request.captured:
            problem = problem_of(case, _read_dump(request.captured.path).tensors, self._device)
            return problem.of_tokens(_tokens(request.captured)), None
        folder = (_locate(source.checkpoint, source.layer), source.layer) if source else None
        layer = _read_layer(*folder) if folder else None
        for size in ("experts", "hidden", "intermediate"):
            if source and layer and getattr(layer.spec, size) != getattr(case, size):
                raise InvalidInput(
                    f"the case has another {size} than {source.checkpoint}; run moehunt check anew"
                )
        problem = generate(case, self._device, layer=layer)
        if source and not self._entries[request.entry].interface.is_loader:
            problem = with_options_of(case, problem)
        return problem, folder

    def _judge(self, request: Request) -> Verdict:
        case, entry = request.case, self._entries[request.entry]
        problem, folder = self._pose(request)
        decoder = Decoder(problem.hidden_states.device)
        if request.captured and request.captured.output:
            dump = _read_dump(request.captured.path)
            recorded = [dump.tensors["output"][_tokens(request.captured)]]
            comparison, failure = _values(
                request, replace(problem, target_device=dump.device), recorded, decoder
            )
            return _verdict(comparison, failure)
        with entry.ready(case, problem, self._watch, folder) as ready:
            if case.damage:
                return Verdict("failed", _accepted_damage(case))
            if request.atol is not None:
                return self._allclose(ready, problem, request.atol)
            for outputs in GuardedCalls(ready, case, problem, self._watch).repeated(
                atomics=entry.interface.atomics
            ):
                comparison, failure = _values(request, problem, outputs, decoder)
                if failure:
                    return Verdict("failed", failure)
            if case.claim:
                failure = broken_claim(
                    case.claim, ClaimTest(ready, problem, self._watch, entry.interface.atomics)
                )
        reading = None
        if (
            request.rounding is not None
            and failure is None
            and len(outputs) == 1
            and not entry.interface.atomics
        ):
            reader = Reader(problem, outputs[0], comparison, decoder)
            if reader.is_readable:
                reading = judge_rounding(reader, request.rounding)
                failure = reading.failure
        return replace(
            _verdict(comparison, failure),
            rounding=reading and reading.rounding,
            hint=reading and reading.hint,
            unread=reading is not None and reading.rounding is None,
            powered=powered(request.power_of, case, problem, outputs, decoder)
            if request.power_of
            else frozenset(),
        )

    def _allclose(self, ready: Ready, problem: Problem, atol: float) -> Verdict:
        expected = Emulation(problem, {"product": problem.dtype}).run()  # as a test's own PyTorch twin would
        with self._watch("forward"):
            output = torch.stack([rank(ready.arguments).to(expected) for rank in ready.ranks]).sum(0)
        return Verdict("passed" if torch.allclose(output, expected, atol=atol) else "failed")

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


def _on_other_values(request: Request, step: int) -> Request:
    """A fresh seed. A dump has no other values, so there each half of the tokens must fail by itself."""
    if request.captured:
        return replace(request, captured=replace(request.captured, half=step % 2), explain=False)
    fresh = request.case.replace(seed=(request.case.seed + step * 1_000_003) % 2**63)
    return replace(request, case=fresh, explain=False)


def _tokens(captured: Captured) -> slice:
    return slice(None) if captured.half is None else slice(captured.half, None, 2)


def _values(
    request: Request, problem: Problem, outputs: Sequence[torch.Tensor], decoder: Decoder
) -> tuple[Comparison, Failure | None]:
    comparison = compare(problem, outputs, decoder=decoder)
    failure = wrong_values(comparison)
    if failure and request.explain and failure.check != "finite":
        failure = explained(failure, comparison, request.case, problem, outputs, decoder, request.suspect)
    if failure and request.explain and comparison.share > 1:
        failure = msgspec.structs.replace(failure, errors=error_map(comparison, problem, outputs, decoder))
    return comparison, failure


def _verdict(comparison: Comparison, failure: Failure | None) -> Verdict:
    return Verdict(
        "failed" if failure else "passed" if comparison.has_signal else "without_signal",
        failure,
        share=comparison.share,
        excused_overflow=int(comparison.tokens.overflows.sum()),
        excused_ties=int(comparison.tokens.too_tied.sum()),
    )


def _accepted_damage(case: Case) -> Failure:
    summary = f"it loads a checkpoint that {_DAMAGES[str(case.damage)]}"
    return Failure(
        check="damage", kind="wrongly accepted input", stage="loading", summary=summary, site=str(case.damage)
    )
