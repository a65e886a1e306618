"""The layer's output against the reference, under whichever valid routing and conventions fit it best."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from moehunt.cases.scheme import InputQuant
from moehunt.cases.tensors.problem import Problem, dtype_of
from moehunt.harness.judge.elementwise import (
    RowErrors,
    element_failure,
    index_ranges,
    measure,
    statistical_failure,
)
from moehunt.harness.judge.op import Comparison
from moehunt.reference.arithmetic.estimate import Estimate
from moehunt.reference.arithmetic.floats import FLOATS
from moehunt.reference.decode import Decoder
from moehunt.reference.expectation import Expectation
from moehunt.reference.layer import USUAL, Conventions
from moehunt.reference.stages.routing_ties import Routings
from moehunt.reports.records.findings import Failure

# Elements of one float64 activation. The reference works on so many tokens at a time.
_CHUNK_ELEMENTS = {"cpu": 2**21, "cuda": 2**24}
_SMALLEST_CHUNK, _LARGEST_CHUNK = 2**21, {"cpu": 2**23, "cuda": 2**26}
_BYTES_PER_ELEMENT = 32 * 8  # some thirty activations are alive at once
_FREE_MEMORY_FRACTION = 1 / 3  # other processes may be judging too
_FIRST_BATCH = 4  # tokens whose other routings are tried first; a wrong kernel is known after those


@dataclass(frozen=True, kw_only=True)
class LayerComparison(Comparison):
    rows: RowErrors
    ids: Tensor  # [T, k]: the routing that each token was judged under
    conventions: Conventions


class LayerOracle:
    """Compares outputs with one problem's reference, in chunks of tokens that fit in memory.

    The expectation is kept for the next output if it is one chunk, or if `keep` is set. A chunk that runs out
    of GPU memory is retried smaller.
    """

    def __init__(
        self,
        problem: Problem,
        conventions: Conventions = USUAL,
        decoder: Decoder | None = None,
        *,
        keep: bool = False,
    ) -> None:
        self.problem, self._conventions, self._keep = problem, conventions, keep
        self.decoder = decoder or Decoder(problem.hidden_states.device)
        self._elements = 0
        self._expectations: dict[tuple[int, float, bool], Expectation] = {}

    def compare(self, outputs: Sequence[Tensor]) -> LayerComparison:
        """`outputs` has one tensor for each rank; their sum is judged."""
        device = self.problem.hidden_states.device
        self._elements = self._elements or (
            _largest_chunk(device) if self._keep else _CHUNK_ELEMENTS[device.type]
        )
        while True:
            try:
                return self._best([output.to(device) for output in outputs])
            except torch.OutOfMemoryError:
                if self._elements <= _SMALLEST_CHUNK:
                    raise
                self._elements //= 4
                self._expectations.clear()

    def chunks(self, conventions: Conventions) -> Iterator[tuple[slice, Expectation]]:
        count = len(self.problem.hidden_states)
        step = max(1, count) if shares_a_scale(self.problem, conventions) else self.chunk_rows
        for start in range(0, count, step):
            chunk = slice(start, start + step)
            key = start, conventions.int8_divisor, conventions.quantize_before_weighting
            expectation = self._expectations.get(key) or Expectation(
                self.problem.of_tokens(chunk), conventions, self.decoder
            )
            if self._keep or count <= self.chunk_rows:
                self._expectations[key] = expectation
            yield chunk, expectation

    @property
    def chunk_rows(self) -> int:
        spec, problem = self.problem.layer.spec, self.problem
        per_token = spec.routing.top_k * max(spec.hidden * problem.tp_size, spec.intermediate)
        elements = self._elements or _CHUNK_ELEMENTS[problem.hidden_states.device.type]
        return max(1, elements // max(per_token, spec.shared_intermediate, spec.experts))

    def accepted_conventions(self) -> Iterator[Conventions]:
        """Each way in which correct kernels differ on this problem by more than a rounding."""
        kinds = input_quants(self.problem) - {None}
        for before in (
            (False, True) if kinds and self.problem.layer.spec.routing.weight_on_input else (False,)
        ):
            for divisor in (127.5, 127.0) if "int8_token" in kinds else (127.5,):
                yield replace(self._conventions, int8_divisor=divisor, quantize_before_weighting=before)

    def _best(self, outputs: Sequence[Tensor]) -> LayerComparison:
        tried = []
        for conventions in self.accepted_conventions():
            tried.append(self._under(conventions, outputs))
            if tried[-1].error_ratio <= 1:
                break
        return min(tried, key=lambda each: each.error_ratio)

    def _under(self, conventions: Conventions, outputs: Sequence[Tensor]) -> LayerComparison:
        problem, hidden = self.problem, self.problem.layer.spec.hidden
        empty = problem.hidden_states.new_zeros(0, hidden, dtype=torch.float64)
        chunks, routings, undecidable = [], [], False
        bad_columns = empty.new_zeros(hidden, dtype=torch.bool)
        for chunk, expectation in self.chunks(conventions):
            got, slack = _summed([output[chunk] for output in outputs], problem)
            rows, bad = measure(expectation.output, got, slack)
            ids = expectation.ids.clone()
            if expectation.ties is not None:
                contested = expectation.ties.contested
                rows.regular &= ~contested
                if not shares_a_scale(problem, conventions):
                    _try_other_routings(expectation, rows, ids, got, slack, self.chunk_rows)
                elif contested.any() and (rows.error_ratio > 1).any() and rows.finite.all():
                    undecidable = True  # a tie changes the scale of every token
                    rows.error_ratio.zero_()
            bad_columns |= bad[rows.error_ratio > 1].any(0)
            chunks.append(rows)
            routings.append(ids)
        rows = RowErrors.concatenated(chunks or [measure(Estimate.exactly(empty), empty)[0]])
        ids = torch.cat(routings or [empty.long()])
        return LayerComparison(
            failure=_failure(rows, ids, bad_columns),
            error_ratio=rows.worst_ratio,
            conclusive=not undecidable and (not len(ids) or bool(rows.conclusive.any())),
            all_conclusive=bool((rows.conclusive | (rows.expected == 0)).all()),
            excused_overflow=int(rows.overflows.sum()),
            excused_ties=int(rows.too_tied.sum()),
            rows=rows,
            ids=ids,
            conventions=conventions,
        )


def input_quants(problem: Problem) -> set[InputQuant | None]:
    experts = problem.layer.experts
    mlps = filter(None, (experts[0], experts[-1], problem.layer.shared))
    return {projection.scheme.inputs for mlp in mlps for projection in mlp.projections.values()}


def shares_a_scale(problem: Problem, conventions: Conventions = USUAL) -> bool:
    """Whether one dynamic scale covers all tokens, so that no token can be computed without the others."""
    return "fp8_tensor" in {*input_quants(problem), *conventions.input_quant.values()}


def _largest_chunk(device: torch.device) -> int:
    """Each chunk decodes every expert again, so a real layer is judged fastest in large ones."""
    if device.type == "cpu":
        return _LARGEST_CHUNK["cpu"]
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    room = (torch.cuda.mem_get_info(device)[0] + cached) * _FREE_MEMORY_FRACTION
    return min(max(int(room) // _BYTES_PER_ELEMENT, _SMALLEST_CHUNK), _LARGEST_CHUNK["cuda"])


def _failure(rows: RowErrors, ids: Tensor, bad_columns: Tensor) -> Failure | None:
    wrong = rows.error_ratio > 1
    if not wrong.any():
        return statistical_failure(rows, len(bad_columns))
    places = [index_ranges("token", wrong), index_ranges("column", bad_columns)]
    right = ids[~wrong & rows.conclusive]
    suspects = set.intersection(*map(set, ids[wrong].tolist())) - set(right.flatten().tolist())
    if len(right) and suspects:
        places.append(f"all and only the tokens of expert {min(suspects)}")
    token = int(rows.error_ratio.argmax())
    element = f"token {token}, column {rows.column[token]}"
    return element_failure(rows, "the output", element, "wrong: " + "; ".join(places))


def _summed(parts: Sequence[Tensor], problem: Problem) -> tuple[Tensor, Tensor]:
    """The ranks' sum, and what each rank's own last roundings may have added to it."""
    stacked = torch.stack([part.double() for part in parts])
    if len(parts) == 1:
        return stacked[0], stacked.new_zeros(len(stacked[0]), 1)
    steps = FLOATS[problem.dtype].half_step(stacked) + FLOATS[dtype_of(parts[0])].half_step(stacked)
    # A part that is 0 counts too: it may have underflowed, by up to half of the smallest subnormal.
    return stacked.sum(0), steps.nan_to_num(0, 0).sum(0)


def _try_other_routings(
    expectation: Expectation, tokens: RowErrors, ids: Tensor, got: Tensor, slack: Tensor, rows: int
) -> None:
    """Gives each failing token with tied experts its best valid routing. Stops once one token fits none."""
    ties = expectation.ties
    assert ties is not None
    failing = tokens.error_ratio > 1
    waiting = (failing & ties.contested).nonzero()[:, 0].tolist()
    batch_size = _FIRST_BATCH
    while waiting:
        if (tokens.error_ratio > 1).sum() > len(waiting):  # some token is wrong whatever these are
            tokens.error_ratio[waiting], tokens.conclusive[waiting] = 0, False
            return
        batch: dict[int, Routings] = {}
        while waiting and len(batch) < batch_size and sum(len(each.ids) for each in batch.values()) < rows:
            token = waiting.pop(0)
            batch[token] = ties.of(token)
        batch_size *= 8
        owners = ids.new_tensor([token for token, routings in batch.items() for _ in routings.ids])
        others = ids.new_tensor([each for routings in batch.values() for each in routings.ids])
        tried, _ = measure(expectation.rerouted(owners, others).output, got[owners], slack[owners])
        tried.regular.zero_()
        ends = torch.tensor([len(routings.ids) for routings in batch.values()]).cumsum(0).tolist()
        best = [
            start + int(tried.error_ratio[start:end].argmin())
            for start, end in zip([0, *ends], ends, strict=False)
        ]
        chosen = tried[ids.new_tensor(best)]
        chosen.too_tied = (
            (chosen.error_ratio > 1)
            & chosen.finite
            & chosen.finite.new_tensor([not each.complete for each in batch.values()])
        )
        chosen.error_ratio.masked_fill_(chosen.too_tied, 0)
        chosen.conclusive &= ~chosen.too_tied
        tokens[ids.new_tensor(list(batch))] = chosen
        ids[list(batch)] = others[best]
