"""Finding where a target rounds: an emulation that rounds at the same steps gives the same bits.

The steps at which a kernel rounds, each with its format, are its rounding profile.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from moehunt.cases.tensors.problem import Problem, dtype_of
from moehunt.harness.jobs import FEWEST_ROUNDING_TOKENS
from moehunt.harness.ops.layer.compare import LayerComparison, shares_a_scale
from moehunt.reference.arithmetic.emulation import Emulation, rounded
from moehunt.reference.arithmetic.floats import FP32
from moehunt.reference.decode import Decoder
from moehunt.reference.layer import router_logits
from moehunt.reference.stages import routing
from moehunt.reference.stages.routing_budget import LARGEST_EPSILON
from moehunt.reports.records.contracts import Rounding

ROUTING_STEPS = ("logits", "scores", "score_sum", "unscaled_weights", "routing_weights")
OUTPUT = "output"

# Measured on vLLM's kernel at hidden 512: the true profile gives 93 to 100% of the bits, the runner-up 67%.
FITS = 0.9
_WIDEST = 512
_SURELY_FITS = 0.98  # it ends the search; at hidden 64 the true profile gives 99.6% and more
_FEWEST_OUTPUTS = 64  # the search tries a hundred profiles, and one would fit fewer by chance
_MOST_TOKENS, _MOST_SLOTS = 16, 48  # limits on the search's time
_BLOCKS = (16, 32, 64, 128, 256)  # usual values of BLOCK_K
_PASSES, _FARTHEST_MOVE = 3, 4
# Where most kernels round. With requantized inputs the search gains nothing step by step, so these go first.
_USUAL = (
    "product gemm2",
    "gemm1 product weighted_result",
    "gemm1 activation product weighted_result",
    "gemm1 activation product gemm2 weighted_result",
    "dequantized_inputs dequantized_weights product gemm2",
    "dequantized_inputs dequantized_weights gemm1 activation product gemm2 weighted_result",
)

Allowed = Callable[[str, str], bool]


class Fit(NamedTuple):
    misses: int  # outputs with other bits
    square: float  # the mean square error
    noise: float  # the mean over tokens of the logarithm of their mean square error


class RoundingSearch:
    """Searches for the rounding profile that reproduces a sample of one output's rows."""

    def __init__(
        self,
        problem: Problem,
        output: Tensor,
        comparison: LayerComparison,
        decoder: Decoder,
        among: Tensor | bool = True,
    ) -> None:
        tokens = (comparison.rows.regular & among & _has_plain_scores(problem, comparison.ids)).nonzero()[
            :, 0
        ]
        most = max(FEWEST_ROUNDING_TOKENS, min(_MOST_TOKENS, _MOST_SLOTS // comparison.ids.shape[1]))
        if len(tokens) > most:
            tokens = tokens[torch.linspace(0, len(tokens) - 1, most, device=tokens.device).long()]
        self._got = output.to(problem.hidden_states.device)[tokens].double()
        self._rows: Tensor | slice = tokens
        self._ids = comparison.ids
        if not shares_a_scale(problem):
            problem, self._ids, self._rows = problem.of_tokens(tokens), self._ids[tokens], slice(None)
        self.problem, self._conventions, self._decoder = problem, comparison.conventions, decoder
        self._fits: dict[frozenset[tuple[str, str]], Fit] = {}
        self._steps: list[str] = []

    @property
    def outputs(self) -> int:
        """How many sampled elements are not 0. A zero matches under any profile."""
        return int(self._got.count_nonzero())

    @property
    def is_readable(self) -> bool:
        return (
            shows_rounding(self.problem)
            and len(self._got) >= FEWEST_ROUNDING_TOKENS
            and self.outputs >= _FEWEST_OUTPUTS
            and self._ids.numel() <= 4 * _MOST_SLOTS
        )

    @property
    def steps(self) -> list[str]:
        """The steps that this problem goes through, in order."""
        self.fit({})
        return self._steps

    def fit(self, rounding: Rounding) -> Fit:
        key = frozenset(rounding.items())
        if key not in self._fits:
            inner = {step: how for step, how in rounding.items() if step != OUTPUT}
            emulation = Emulation(self.problem, inner, self._conventions, self._decoder)
            value = emulation.run(self._ids)[self._rows]
            bits = rounded(value, rounding.get(OUTPUT, self.problem.out_dtype))
            squares = (value - self._got).square().mean(1).nan_to_num(torch.inf)
            noise = squares.clamp(min=torch.finfo(value.dtype).tiny).log().mean()
            self._fits[key] = Fit(int((bits != self._got).sum()), float(squares.mean()), float(noise))
            self._steps = self._steps or list(emulation.steps)
        return self._fits[key]

    def match_rate(self, rounding: Rounding) -> float:
        return 1 - self.fit(rounding).misses / self.outputs

    def best(self, hints: Sequence[Rounding], allowed: Allowed = lambda step, how: True) -> Rounding:
        """The best profile found among those with `allowed` roundings alone. It may not fit."""
        best: Rounding = {}
        for candidate in self._candidates(hints, allowed):
            best = self._better(best, candidate(best))
            if self.match_rate(best) >= _SURELY_FITS:
                break
        return best

    def _candidates(
        self, hints: Sequence[Rounding], allowed: Allowed
    ) -> Iterator[Callable[[Rounding], Rounding]]:
        """Ways to a better profile from the best so far, the cheapest first."""

        def ways(step: str, *, rare: bool) -> list[str]:
            return [how for how in self._ways(step, rare=rare) if allowed(step, how)]

        def from_hint(hint: Rounding, best: Rounding) -> Rounding:
            return {step: how for step, how in hint.items() if step in self.steps and allowed(step, how)}

        usual = [dict.fromkeys(steps.split(), str(self.problem.dtype)) for steps in _USUAL]
        yield from (partial(from_hint, hint) for hint in (*hints, *usual))
        plain, any_way = partial(ways, rare=False), partial(ways, rare=True)
        yield partial(self._descend, ways=plain)
        yield lambda best: self._descend(self.first_to_last(plain), plain)
        yield lambda best: self._descend(self._moved(best, plain), plain)
        yield partial(self._descend, ways=any_way)
        yield lambda best: self._descend(self.first_to_last(any_way), any_way)

    def _moved(self, rounding: Rounding, ways: Callable[[str], Iterable[str]]) -> Rounding:
        """Tries each rounding at a nearby step: one that is a step off is a local optimum of the search."""
        free = [step for step in self.steps if step not in rounding and ways(step)]
        moves = (
            _with(rounding, step, None) | {other: how}
            for step, how in rounding.items()
            for other in free
            if how in ways(other) and abs(self.steps.index(other) - self.steps.index(step)) <= _FARTHEST_MOVE
        )
        return self._better(rounding, *moves)

    def blocks(self, accumulator: str) -> list[int]:
        """The BLOCK_K at which it may be rounded. One whole K would be a rounding of the result."""
        spec = self.problem.layer.spec
        k = spec.intermediate if accumulator == "gemm2_accumulator" else spec.hidden
        return [block for block in _BLOCKS if block < k]

    def first_to_last(self, ways: Callable[[str], Iterable[str]]) -> Rounding:
        """A greedy search by error size: bits match only once all steps are right, but each lowers it."""
        rounding: Rounding = {}
        for step in self.steps:
            rounding = min(
                [rounding, *(rounding | {step: how} for how in ways(step))],
                key=lambda each: self.fit(each).noise,
            )
        return rounding

    def pruned(self, rounding: Rounding) -> Rounding:
        """Drops the roundings that change no bit here. Of two that round one value, the later stays."""
        for step in self.steps:
            rounding = self._better(_with(rounding, step, None), rounding) if step in rounding else rounding
        for step in ("scores", "unscaled_weights"):
            if step in rounding and "routing_weights" not in rounding:
                rounding = self._better(
                    _with(rounding, step, None) | {"routing_weights": rounding[step]}, rounding
                )
        return {step: rounding[step] for step in self.steps if step in rounding}

    def _descend(self, rounding: Rounding, ways: Callable[[str], Iterable[str]]) -> Rounding:
        for _ in range(_PASSES):
            before = rounding
            for step in self.steps:
                if self.fit(rounding).misses == 0:
                    return rounding
                rounding = self._better(
                    rounding, *(_with(rounding, step, how) for how in (None, *ways(step)))
                )
            if rounding == before:
                break
        return rounding

    def _better(self, *roundings: Rounding) -> Rounding:
        return min(roundings, key=lambda each: self.fit(each).misses)

    def _ways(self, step: str, *, rare: bool) -> list[str]:
        problem, dtype = self.problem, self.problem.dtype
        other = "fp16" if dtype == "bf16" else "bf16"
        if step == OUTPUT:
            return [f"{dtype} truncated"]
        if step.endswith("_accumulator"):
            blocks = self.blocks(step) if rare else []
            return [f"{dtype} {terms}every {block}" for block in blocks for terms in ("", "terms ")]
        if re.fullmatch("(gemm.|router|shared_gate)_(inputs|weights)|latent_weights", step):
            return []  # they are in the layer's dtype, or a step of their own rounds them
        ways: list[str] = [dtype]
        if step == "partial_sums":
            ways.append(f"{dtype} by expert")
        if rare:
            ways.append(f"{dtype} truncated")
        if step in ROUTING_STEPS and (
            rare or (problem.router_logits is not None and dtype_of(problem.router_logits) == other)
        ):
            ways.append(other)
        return ways


def shows_rounding(problem: Problem) -> bool:
    """Whether outputs of this dtype and width keep enough of a rounding's trace in their bits."""
    spec = problem.layer.spec
    return problem.dtype == problem.out_dtype != "fp32" and max(spec.hidden, spec.intermediate) <= _WIDEST


def _has_plain_scores(problem: Problem, ids: Tensor) -> Tensor | bool:
    """Scores that underflow fp32 or meet an epsilon are not emulated, and would look as if cast to fp16."""
    if problem.topk_ids is not None:
        return True
    scores = routing.scores(router_logits(problem, Emulation(problem)), problem.layer.spec.routing)
    return scores.gather(1, ids).sum(1) > LARGEST_EPSILON / FP32.unit


def _with(rounding: Rounding, step: str, how: str | None) -> Rounding:
    return {name: each for name, each in (rounding | {step: how or ""}).items() if each}
