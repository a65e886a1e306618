"""The layer's forward pass, written once over an `Arithmetic`: exact, rounded, or with an error budget."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Protocol, TypeVar

import torch
from torch import Tensor

from moehunt.cases.scheme import DENSE, InputQuant
from moehunt.cases.spec import Activation
from moehunt.cases.tensors.problem import Problem
from moehunt.cases.tensors.stored_layer import Mlp, Projection
from moehunt.reference.stages.permute import GroupedWeights, Slots

N = TypeVar("N")


@dataclass(frozen=True)
class Conventions:
    """Choices on which correct kernels differ by more than a rounding."""

    int8_divisor: float = 127.5  # compressed-tensors'; vLLM divides by 127
    quantize_before_weighting: bool = False  # with the weight on the input: w * q(x), not q(w * x)
    input_quant: Mapping[str, InputQuant | None] = field(default_factory=dict)  # by stage; overrides scheme
    score_error: float = 0  # see `RouterBudget`; like `input_quant`, it is for mistakes alone


USUAL = Conventions()
WEIGHTS_ONLY = Conventions(input_quant=dict.fromkeys(("gate_up", "down", "latent")))


class Arithmetic(Protocol[N]):
    """The steps of the layer, on numbers of type N. `Emulation` and `Budget` implement it."""

    conventions: Conventions

    def exact(self, values: Tensor) -> N: ...
    def moved(self, x: N, move: Callable[[Tensor], Tensor]) -> N:
        """Select, reorder or zero elements."""

    def joined(self, terms: Sequence[N]) -> N:
        """Concatenate along axis 1."""

    def quantized(self, x: N, weights: GroupedWeights) -> N:
        """x, quantized and dequantized as the scheme of each row's projection asks."""

    def linear(self, x: N, weights: GroupedWeights) -> N: ...
    def activated(self, gate: N | None, up: N, activation: Activation) -> N: ...
    def weighted_input(self, x: N, weight: N) -> N: ...
    def before_down(self, h: N, weight: N) -> N:
        """h, with its value unchanged: the step at which some kernels store it already weighted."""

    def weighted(self, y: N, weight: N) -> N:
        """An expert's output times its routing weight."""

    def combined(self, terms: N, ids: Tensor) -> N:
        """Sum [T, n, H] over n."""

    def normed(self, values: Tensor) -> N:
        """The router's input, after the steps of a norm."""

    def gated(self, y: N, logit: N) -> N:
        """The shared expert's output times sigmoid(logit)."""

    def added(self, routed: N, shared: N) -> N: ...
    def output(self, y: N) -> N: ...


def router_logits(problem: Problem, a: Arithmetic[N]) -> N:
    """The logits [T, E]: the problem's own, or else those of the layer's router, in arithmetic `a`."""
    layer, x = problem.layer, problem.hidden_states.double()
    if problem.router_logits is not None or layer.router is None:
        assert problem.router_logits is not None
        return a.exact(problem.router_logits)
    inputs = a.exact(x)
    if layer.router_input_scale is not None:
        rms = (x.square().mean(1, keepdim=True) + (layer.spec.router_norm_eps or 0)).sqrt()
        inputs = a.normed(x / rms * layer.router_input_scale.to(x) / layer.spec.hidden**0.5)
    return a.linear(inputs, GroupedWeights.single("router", dense(layer.router, layer.router_bias), len(x)))


def table_ids(problem: Problem) -> Tensor | None:
    """In a hash layer, each token's experts, [T, k]."""
    table = problem.layer.token_table
    if problem.input_ids is None or table is None:
        return None
    return table.to(problem.input_ids.device)[problem.input_ids].long()


def forward(problem: Problem, ids: Tensor, weights: N, a: Arithmetic[N]) -> N:
    """The layer's output [T, H]: the sum over slots of weight * expert(x), plus the shared expert.

    Args:
        problem: The layer and its inputs.
        ids: Each token's experts, [T, k].
        weights: Their routing weights, [T, k], with the routed scaling factor in them.
        a: The arithmetic to compute in.
    """
    layer, tokens = problem.layer, len(ids)
    x = a.exact(problem.hidden_states)
    out = _latent(
        _routed(problem, _latent(x, layer.latent_in, tokens, a), ids, weights, a), layer.latent_out, tokens, a
    )
    if layer.spec.zero_experts:
        out = a.added(out, _zero_experts(x, ids, layer.spec.experts, weights, a))
    if layer.shared is not None:
        parts = _mlp(problem, x, [layer.shared], [tokens], layer.shared, a)
        shared = a.combined(a.joined([a.moved(part, lambda y: y[:, None]) for part in parts]), ids[:, :1])
        if layer.shared_gate is not None:
            shared = a.gated(
                shared,
                a.linear(x, GroupedWeights.single("shared_gate", dense(layer.shared_gate[None]), tokens)),
            )
        out = a.added(out, shared)
    return a.output(out)


def _routed(problem: Problem, x: N, ids: Tensor, weights: N, a: Arithmetic[N]) -> N:
    slots = Slots(ids, problem.layer.experts, problem.expert_map)
    weight = a.moved(weights, slots.of_choices)
    parts = _mlp(
        problem, a.moved(x, slots.of_tokens), slots.experts, slots.counts, problem.layer.experts[0], a, weight
    )
    if not problem.layer.spec.routing.weight_on_input:
        parts = [a.weighted(part, weight) for part in parts]
    return a.combined(a.joined([a.moved(part, slots.by_token) for part in parts]), ids)


def _zero_experts(x: N, ids: Tensor, first: int, weights: N, a: Arithmetic[N]) -> N:
    """The sum of weight * x over the slots whose id is `first` or more."""
    chosen = (ids >= first)[:, :, None]
    inputs = a.moved(x, lambda rows: torch.where(chosen, rows[:, None], 0))
    return a.combined(a.weighted(inputs, a.moved(weights, lambda each: each[:, :, None])), ids)


def _mlp(
    problem: Problem,
    x: N,
    experts: Sequence[Mlp],
    counts: Sequence[int],
    template: Mlp,
    a: Arithmetic[N],
    weight: N | None = None,
) -> list[N]:
    """down(act(gate x) * up x), as a partial result for each rank. The shared expert has no `weight`."""
    spec = problem.layer.spec
    on_input = weight if spec.routing.weight_on_input else None

    def grouped(role: str) -> GroupedWeights:
        projections = [expert.projections[role] for expert in experts]
        return GroupedWeights(
            "down" if role == "down" else "gate_up", projections, counts, template.projections[role].rows
        )

    gate = _project(x, grouped("gate"), a, on_input) if spec.activation.gated else None
    activation = spec.shared_activation if weight is None else spec.activation
    h = a.activated(gate, _project(x, grouped("up"), a, on_input), activation)
    if weight is not None and on_input is None:
        h = a.before_down(h, weight)
    if problem.tp_size == 1:
        return [_project(h, grouped("down"), a)]
    down, scheme = grouped("down"), template.down.scheme
    slices = [partial(_slice_of, rank, problem.tp_size) for rank in range(problem.tp_size)]
    if scheme.inputs == "fp8_group" and template.down.columns // problem.tp_size % scheme.input_group:
        # A loader may move the ranks' boundaries to whole groups, which quantizes as the unsplit layer does.
        whole = a.quantized(h, replace(down, cut_groups=True))
        inputs = [a.moved(whole, each) for each in slices]
    else:
        inputs = [a.quantized(a.moved(h, each), down) for each in slices]
    return [a.linear(each, replace(down, with_bias=rank == 0)) for rank, each in enumerate(inputs)]


def _project(x: N, weights: GroupedWeights, a: Arithmetic[N], weight: N | None = None) -> N:
    if weight is None:
        return a.linear(a.quantized(x, weights), weights)
    if a.conventions.quantize_before_weighting:
        return a.linear(a.weighted_input(a.quantized(x, weights), weight), weights)
    return a.linear(a.quantized(a.weighted_input(x, weight), weights), weights)


def _latent(x: N, projection: Projection | None, tokens: int, a: Arithmetic[N]) -> N:
    return x if projection is None else _project(x, GroupedWeights.single("latent", projection, tokens), a)


def _slice_of(rank: int, size: int, h: Tensor) -> Tensor:
    """h with the other ranks' columns zeroed, so that a dynamic scale sees only this rank's."""
    return torch.where(torch.arange(h.shape[1], device=h.device) * size // h.shape[1] == rank, h, 0)


def dense(weight: Tensor, bias: Tensor | None = None) -> Projection:
    parts = {"weight": weight} if bias is None else {"weight": weight, "bias": bias}
    return Projection("router", weight.shape[0], weight.shape[1], DENSE, parts)
