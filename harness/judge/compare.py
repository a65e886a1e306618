"""An output against the reference and its error budget, under whichever valid routing fits it best."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields, replace

import torch
from torch import Tensor

from moehunt.cases.scheme import InputQuant
from moehunt.cases.tensors.problem import Problem, dtype_of
from moehunt.reference.arithmetic.estimate import SIGMAS, Estimate
from moehunt.reference.arithmetic.floats import FLOATS
from moehunt.reference.decode import Decoder
from moehunt.reference.expectation import Expectation
from moehunt.reference.layer import USUAL, Conventions
from moehunt.reference.stages.routing_ties import Routings

_CHUNK_ELEMENTS = {"cpu": 2**21, "cuda": 2**24}  # of one float64 activation; some thirty are alive at once
_FEWEST_TOKENS = 16  # for a statistic: below it, their spread says too little about the next one
_FIRST_BATCH = 4  # tokens whose other routings are tried first; a wrong kernel is known after those


@dataclass(frozen=True)
class Chunking:
    """How many elements an activation of the reference may have, and where a chunk's expectation is from."""

    elements: int
    expect: Callable[[slice, Conventions], Expectation]


@dataclass
class Tokens:
    """How each token's output compares. Every field is [T]."""

    error_ratio: Tensor  # of the budget, by the worst element; 0 where excused
    column: Tensor  # of that element
    got: Tensor
    expected: Tensor
    allowed: Tensor
    finite: Tensor
    overflows: Tensor  # a correct kernel may overflow fp16
    too_tied: Tensor
    has_signal: Tensor
    regular: Tensor  # one routing, and a signal: it counts in the statistics
    square: Tensor  # mean square of the error beyond the bound, in deviations
    drift: Tensor  # mean of the error signed by the reference, in deviations
    drift_bound: Tensor
    identity: Tensor  # equal for tokens with equal references, whose errors are equal too

    def __getitem__(self, index: Tensor | int) -> "Tokens":
        return Tokens(*(getattr(self, each.name)[index] for each in fields(self)))

    def __setitem__(self, index: Tensor | int, other: "Tokens") -> None:
        for each in fields(self):
            getattr(self, each.name)[index] = getattr(other, each.name)


@dataclass(frozen=True)
class Comparison:
    tokens: Tokens
    ids: Tensor  # [T, k]: the routing that each token was judged under
    bad_columns: Tensor  # [H]
    conventions: Conventions
    undecidable: bool = False  # tied routings change a scale that all tokens share

    @property
    def error_ratio(self) -> float:
        return float(self.tokens.error_ratio.max()) if len(self.ids) else 0.0

    @property
    def has_signal(self) -> bool:
        return not self.undecidable and (not len(self.ids) or bool(self.tokens.has_signal.any()))

    def rms_error_ratio(self) -> float:
        """Of its limit. A token's errors may be fully correlated, so each token is one draw."""
        square = self._distinct().square
        if len(square) < _FEWEST_TOKENS:
            return 0.0
        tail = SIGMAS**2 / 2 / len(square)  # Laurent and Massart's chi-square bound, at the odds of SIGMAS
        return math.sqrt(float(square.mean()) / (1 + 2 * math.sqrt(tail) + 2 * tail))

    def mean_error_ratio(self) -> float:
        """Of its limit, with its sign: negative if the output leans towards zero."""
        tokens = self._distinct()
        if (count := len(tokens.drift)) < _FEWEST_TOKENS:
            return 0.0
        spread = max(float(tokens.drift.std()), 1 / math.sqrt(len(self.bad_columns)))
        return float(tokens.drift.mean()) / (
            float(tokens.drift_bound.mean()) + SIGMAS * spread / math.sqrt(count)
        )

    def _distinct(self) -> Tokens:
        regular = self.tokens.regular.nonzero()[:, 0]
        identities, order = self.tokens.identity[regular].sort()
        return self.tokens[regular[order[identities.diff(prepend=identities[:1] - math.inf) != 0]]]


def compare(
    problem: Problem,
    outputs: Sequence[Tensor],
    conventions: Conventions = USUAL,
    decoder: Decoder | None = None,
    chunking: Chunking | None = None,
) -> Comparison:
    """`outputs` has one tensor for each rank; their sum is judged."""
    decoder = decoder or Decoder(problem.hidden_states.device)
    chunking = chunking or Chunking(
        _CHUNK_ELEMENTS[problem.hidden_states.device.type],
        lambda chunk, conventions: Expectation(problem.of_tokens(chunk), conventions, decoder),
    )
    outputs = [output.to(problem.hidden_states.device) for output in outputs]
    best = None
    for each in accepted_conventions(problem, conventions):
        comparison = _compare(problem, outputs, each, chunking)
        best = comparison if best is None or comparison.error_ratio < best.error_ratio else best
        if best.error_ratio <= 1:
            break
    assert best is not None
    return best


def input_quants(problem: Problem) -> set[InputQuant | None]:
    experts = problem.layer.experts
    mlps = filter(None, (experts[0], experts[-1], problem.layer.shared))
    return {projection.scheme.inputs for mlp in mlps for projection in mlp.projections.values()}


def accepted_conventions(problem: Problem, base: Conventions) -> Iterator[Conventions]:
    kinds = input_quants(problem) - {None}
    for before in (False, True) if kinds and problem.layer.spec.routing.weight_on_input else (False,):
        for divisor in (127.5, 127.0) if "int8_token" in kinds else (127.5,):
            yield replace(base, int8_divisor=divisor, quantize_before_weighting=before)


def _compare(
    problem: Problem, outputs: Sequence[Tensor], conventions: Conventions, chunking: Chunking
) -> Comparison:
    spec, count = problem.layer.spec, len(problem.hidden_states)
    widest = max(
        spec.routing.top_k * max(spec.hidden * problem.tp_size, spec.intermediate),
        spec.shared_intermediate,
        spec.experts,
    )
    coupled = "fp8_tensor" in {*input_quants(problem), *conventions.input_quant.values()}
    rows = max(1, chunking.elements // widest)
    step = max(1, count) if coupled else rows
    chunks, routings, undecidable = [], [], False
    bad_columns = torch.zeros(spec.hidden, dtype=torch.bool, device=problem.hidden_states.device)
    if not count:
        nothing = problem.hidden_states.new_zeros(0, spec.hidden, dtype=torch.float64)
        return Comparison(
            _measure(Estimate.exactly(nothing), nothing, nothing)[0], nothing.long(), bad_columns, conventions
        )
    for start in range(0, count, step):
        chunk = slice(start, start + step)
        expectation = chunking.expect(chunk, conventions)
        got, slack = _summed([output[chunk] for output in outputs], problem)
        tokens, bad = _measure(expectation.output, got, slack)
        ids = expectation.ids.clone()
        if expectation.ties is not None:
            contested = expectation.ties.contested
            tokens.regular &= ~contested
            if not coupled:
                _try_other_routings(expectation, tokens, ids, got, slack, rows)
            elif contested.any() and (tokens.error_ratio > 1).any() and tokens.finite.all():
                undecidable = True
                tokens.error_ratio.zero_()
        bad_columns |= bad[tokens.error_ratio > 1].any(0)
        chunks.append(tokens)
        routings.append(ids)
    whole = Tokens(*(torch.cat([getattr(chunk, each.name) for chunk in chunks]) for each in fields(Tokens)))
    return Comparison(whole, torch.cat(routings), bad_columns, conventions, undecidable)


def _summed(parts: Sequence[Tensor], problem: Problem) -> tuple[Tensor, Tensor]:
    """The ranks' sum, and what each rank's own last roundings may have added to it."""
    stacked = torch.stack([part.double() for part in parts])
    if len(parts) == 1:
        return stacked[0], stacked.new_zeros(len(stacked[0]), 1)
    steps = FLOATS[problem.dtype].half_step(stacked) + FLOATS[dtype_of(parts[0])].half_step(stacked)
    return stacked.sum(0), (steps * (stacked != 0)).nan_to_num(0, 0).sum(0)


def _measure(expected: Estimate, got: Tensor, slack: Tensor) -> tuple[Tokens, Tensor]:
    """Also which elements are over budget."""
    value, allowed, bound = expected.value, expected.allowed + slack, expected.bound + slack
    error = got - value
    overflows = ~allowed.isfinite().all(1)
    shares = torch.where(error == 0, 0, error.abs() / allowed).nan_to_num(math.inf, math.inf)
    share, column = shares.max(1)
    has_signal = ~overflows & ((allowed.norm(dim=1) < value.norm(dim=1)) | (value == 0).all(1))
    per_deviation = torch.where(expected.variance > 0, expected.variance.rsqrt(), 0)

    def worst(values: Tensor) -> Tensor:
        return values.gather(1, column[:, None])[:, 0]

    tokens = Tokens(
        error_ratio=share.masked_fill(overflows, 0),
        column=column,
        got=worst(got),
        expected=worst(value),
        allowed=worst(allowed),
        finite=got.isfinite().all(1) | overflows,
        overflows=overflows,
        too_tied=torch.zeros_like(overflows),
        has_signal=has_signal,
        regular=has_signal & (value != 0).any(1),
        square=((error.abs() - bound).clamp(min=0) * per_deviation).square().mean(1),
        drift=(error * value.sign() * per_deviation).mean(1),
        drift_bound=(bound * per_deviation).mean(1),
        identity=value.sum(1),
    )
    return tokens, shares > 1


def _try_other_routings(
    expectation: Expectation, tokens: Tokens, ids: Tensor, got: Tensor, slack: Tensor, rows: int
) -> None:
    """A contested token that fails gets the best of its valid routings, until one has none that fits."""
    ties = expectation.ties
    assert ties is not None
    failing = tokens.error_ratio > 1
    waiting = (failing & ties.contested).nonzero()[:, 0].tolist()
    batch_size = _FIRST_BATCH
    while waiting:
        if (tokens.error_ratio > 1).sum() > len(waiting):  # some token is wrong whatever these are
            tokens.error_ratio[waiting], tokens.has_signal[waiting] = 0, False
            return
        batch: dict[int, Routings] = {}
        while waiting and len(batch) < batch_size and sum(len(each.ids) for each in batch.values()) < rows:
            token = waiting.pop(0)
            batch[token] = ties.of(token)
        batch_size *= 8
        owners = ids.new_tensor([token for token, routings in batch.items() for _ in routings.ids])
        others = ids.new_tensor([each for routings in batch.values() for each in routings.ids])
        tried, _ = _measure(expectation.rerouted(owners, others).output, got[owners], slack[owners])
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
        chosen.has_signal &= ~chosen.too_tied
        tokens[ids.new_tensor(list(batch))] = chosen
        ids[list(batch)] = others[best]
