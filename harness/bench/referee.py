"""The judge, for many outputs of one problem."""

import torch
from torch import Tensor

from moehunt.cases.tensors.problem import Problem
from moehunt.harness.jobs import INCONCLUSIVE_REASON
from moehunt.harness.judge.calls import check_output
from moehunt.harness.judge.compare import Chunking, Comparison, compare
from moehunt.harness.judge.explain import wrong_values
from moehunt.harness.judge.poison import same_bits
from moehunt.harness.judge.raised import Failed
from moehunt.reference.decode import Decoder
from moehunt.reference.expectation import Expectation
from moehunt.reference.layer import Conventions
from moehunt.reports.records.findings import Failure

# Each chunk of tokens decodes every expert again, so chunks are as large as memory allows.
_FEWEST_ELEMENTS, _CPU_ELEMENTS, _MOST_ELEMENTS = 2**21, 2**23, 2**26
_BYTES_PER_ELEMENT = 32 * 8  # so many float64 activations are alive at once
_FREE_MEMORY_SHARE = 1 / 3  # other processes may be judging too
_REMEMBERED = 4  # outputs that passed

_NO_SIGNAL = Failure(
    check="budget", kind="no signal", summary=f"{INCONCLUSIVE_REASON}, so nothing can be checked"
)


class Referee:
    """Judges every row. The float64 expectation is computed for the first output, and then kept."""

    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self._decoder = Decoder(problem.hidden_states.device)
        self._elements = 0
        self._expectations: dict[tuple[int, float, bool], Expectation] = {}
        self._passed: list[tuple[Tensor, float]] = []

    @torch.no_grad()
    def judge(self, output: Tensor) -> tuple[Failure | None, float]:
        """What is wrong with it, if anything, and the share of the budget that its worst element uses."""
        try:
            check_output(output, self._problem)
        except Failed as failed:
            return failed.failure, 0.0
        for passed, share in self._passed:
            if same_bits(passed, output):
                return None, share
        comparison = self._compare(output)
        failure = wrong_values(comparison) or (None if comparison.has_signal else _NO_SIGNAL)
        if failure is None:
            self._passed = [(output.clone(), comparison.error_ratio), *self._passed][:_REMEMBERED]
        return failure, comparison.error_ratio

    def _compare(self, output: Tensor) -> Comparison:
        self._elements = self._elements or _elements_for(self._problem.hidden_states.device)
        while True:
            try:
                return compare(self._problem, [output], chunking=Chunking(self._elements, self._expect))
            except torch.OutOfMemoryError:
                if self._elements <= _FEWEST_ELEMENTS:
                    raise
                self._elements //= 4
                self._expectations.clear()

    def _expect(self, chunk: slice, conventions: Conventions) -> Expectation:
        key = chunk.start, conventions.int8_divisor, conventions.quantize_before_weighting
        if key not in self._expectations:
            self._expectations[key] = Expectation(self._problem.of_tokens(chunk), conventions, self._decoder)
        return self._expectations[key]


def _elements_for(device: torch.device) -> int:
    if device.type == "cpu":
        return _CPU_ELEMENTS
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    room = (torch.cuda.mem_get_info(device)[0] + cached) * _FREE_MEMORY_SHARE
    return min(max(int(room) // _BYTES_PER_ELEMENT, _FEWEST_ELEMENTS), _MOST_ELEMENTS)
