"""The layer's backward pass: `reference.layer.forward`, step by step in reverse."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from itertools import product

import torch
from torch import Tensor

from moehunt.cases.tensors.stored_layer import Projection
from moehunt.reference.arithmetic.estimate import Estimate
from moehunt.reference.backward.arithmetic import (
    CHUNK_ELEMENTS,
    GradientBudget,
    Piece,
    RowSums,
    masked,
    negated,
    selected,
    zeros,
)
from moehunt.reference.backward.experts import Experts, input_gradient
from moehunt.reference.backward.routing import logits_gradient
from moehunt.reference.expectation import Expectation
from moehunt.reference.layer import dense
from moehunt.reference.stages.permute import GroupedWeights, is_local

_ALL = slice(None)
_MATRICES = {f"w{which}{'_bias' * bias}": (which, bias) for bias, which in product((False, True), (1, 2))}


class LayerGradients:
    """The gradients of the parameters in `wanted`, by the names that a plain function has for them.

    Args:
        expectation: The forward pass, with the routing to follow.
        grad_output: [T, H], with T > 0.
        a: The arithmetic, in the layer's dtype.
        ranks: In a process group, how many of the tokens each rank has. The shared expert's gradients then
            have a first axis for the ranks, each of which has only its own tokens' terms.
    """

    def __init__(
        self,
        expectation: Expectation,
        grad_output: Tensor,
        wanted: Collection[str],
        a: GradientBudget,
        ranks: Sequence[int] = (),
    ) -> None:
        self._ranks = ranks
        self._expectation, self._problem, self._forward = expectation, expectation.problem, expectation.budget
        self._layer, self._wanted, self._a = expectation.problem.layer, wanted, a
        self._x, self._g = Estimate.exactly(self._problem.hidden_states), a.upstream(grad_output)
        self._weights = expectation.weights()

    def __iter__(self) -> Iterator[Piece]:
        layer, ids = self._layer, self._expectation.ids
        dx, d_weights = (RowSums(each, self._a.dtype) for each in (self._x.value, ids.reshape(-1, 1)))
        if layer.latent_in is None or layer.latent_out is None:
            yield from self._routed(self._x, self._g, dx, d_weights)
        else:
            x = self._forward.linear(self._x, self._single(layer.latent_in))
            inner = RowSums(x.value, self._a.dtype)
            yield from self._routed(x, self._back(self._g, layer.latent_out), inner, d_weights)
            dx.add(self._back(inner.total(), layer.latent_in))
        if layer.spec.zero_experts:
            self._zero_experts(dx, d_weights)
        if layer.shared is not None:
            yield from self._shared(dx)
        yield from self._routing(d_weights.total().moved(lambda each: each.view(ids.shape)), dx)
        if "hidden_states" in self._wanted:
            yield Piece("hidden_states", (_ALL,), dx.total())

    def _single(self, projection: Projection, stage: str = "latent") -> GroupedWeights:
        return GroupedWeights.single(stage, projection, len(self._x.value))

    def _back(self, d: Estimate, projection: Projection) -> Estimate:
        return input_gradient(d, self._single(projection), self._forward, self._a)

    def _routed(self, x: Estimate, g: Estimate, dx: RowSums, d_weights: RowSums) -> Iterator[Piece]:
        spec, ids, expert_map = self._layer.spec, self._expectation.ids, self._problem.expert_map
        experts = ids.where(is_local(ids, expert_map), spec.experts).clamp(max=spec.experts)
        order = experts.flatten().argsort(stable=True)
        counts = experts.flatten().bincount(minlength=spec.experts)[: spec.experts]
        places = torch.arange(spec.experts, device=ids.device) if expert_map is None else expert_map.long()
        same = (experts[:, :, None] == experts[:, None, :]) & (experts < spec.experts)[:, None, :]
        copies, start = int(same.sum(2).max()), 0
        matrices = {name: how for name, how in _MATRICES.items() if name in self._wanted}
        for batch in self._batches(counts.tolist()):
            slots = order[start : (start := start + sum(batch.values()))]
            tokens = slots // ids.shape[1]
            some = Experts(
                forward=self._forward,
                a=self._a,
                mlps=[self._layer.experts[index] for index in batch],
                counts=list(batch.values()),
                activation=spec.activation,
                x=selected(x, tokens),
                g=selected(g, tokens),
                weight=selected(self._weights.moved(torch.flatten), slots, None),
                scale=spec.routing.scale,
                on_input=spec.routing.weight_on_input,
                copies=copies,
            )
            terms = some.of_x()
            dx.add(terms.add_error(variance=terms.variance * (copies - 1)), tokens)
            d_weights.add(some.of_weight(), slots)
            for name, (which, bias) in matrices.items():
                for rows, each in some.of_matrix(which, bias=bias):
                    yield Piece(
                        name, (places[list(batch)], rows), selected(each, _ALL, _ALL, 0) if bias else each
                    )
        for name, (which, bias) in matrices.items():
            height = spec.hidden if which == 2 else spec.intermediate * (1 + spec.activation.gated)
            shape = [height] if bias else [height, spec.intermediate if which == 2 else spec.hidden]
            yield from zeros(name, places[(counts == 0) & (places >= 0)], shape)

    def _batches(self, counts: list[int]) -> Iterator[dict[int, int]]:
        """The experts that have rows, with their counts, as many at a time as fit in memory."""
        spec, most = self._layer.spec, CHUNK_ELEMENTS[self._x.value.device.type]
        width, size = max(spec.expert_width, 2 * spec.intermediate), 0
        batch: dict[int, int] = {}
        for expert, count in enumerate(counts):
            elements = max(count * width, 2 * spec.intermediate * spec.expert_width)
            if count and batch and size + elements > most:
                yield batch
                batch, size = {}, 0
            if count:
                batch[expert], size = count, size + elements
        if batch:
            yield batch

    def _zero_experts(self, dx: RowSums, d_weights: RowSums) -> None:
        ids, a = self._expectation.ids, self._a
        slots = (ids.flatten() >= self._layer.spec.experts).nonzero()[:, 0]
        tokens, weight = slots // ids.shape[1], selected(self._weights.moved(torch.flatten), slots, None)
        g = selected(self._g, tokens)
        dx.add(a.product(g, weight, roundings=2), tokens)
        d_weights.add(a.dot(g, selected(self._x, tokens)).rounded(a.dtype), slots)

    def _shared(self, dx: RowSums) -> Iterator[Piece]:
        layer, a, tokens = self._layer, self._a, len(self._x.value)
        assert layer.shared is not None
        weight = one = Estimate.exactly(torch.ones_like(self._x.value[:, :1]))
        if layer.shared_gate is not None:
            logit = self._forward.linear(self._x, self._single(dense(layer.shared_gate[None]), "shared_gate"))
            weight = self._forward.gated(one, logit)
        counts = [each for each in self._ranks if each] or [tokens]
        shared = Experts(
            forward=self._forward,
            a=a,
            mlps=[layer.shared] * len(counts),
            counts=counts,
            activation=layer.spec.shared_activation,
            x=self._x,
            g=self._g,
            weight=weight,
        )
        if a.mistake != "shared_expert":
            dx.add(shared.of_x())
        for which in (each for each in (1, 2) if f"shared_w{each}" in self._wanted):
            for rows, each in shared.of_matrix(which, bias=False):
                yield from self._by_rank(f"shared_w{which}", rows, each)
        if layer.shared_gate is None:
            return
        d_logit = a.product(shared.of_weight(), weight, one + negated(weight), roundings=3)
        if a.mistake not in ("shared_expert", "shared_gate"):
            dx.add(self._back(d_logit, dense(layer.shared_gate[None])))
        if "shared_gate" in self._wanted:
            ((_, each),) = a.of_weights(d_logit, self._x, counts)
            yield from self._by_rank("shared_gate", _ALL, selected(each, _ALL, 0))

    def _by_rank(self, name: str, rows: slice, runs: Estimate) -> Iterator[Piece]:
        """`runs` has an entry for each rank that has tokens."""
        if not self._ranks:
            yield Piece(name, (rows,), selected(runs, 0))
            return
        busy = torch.tensor(self._ranks, device=runs.value.device).nonzero()[:, 0]
        yield Piece(
            name,
            (_ALL, rows),
            runs.moved(
                lambda each: each.new_zeros(len(self._ranks), *each.shape[1:]).index_copy(0, busy, each)
            ),
        )

    def _routing(self, d: Estimate, dx: RowSums) -> Iterator[Piece]:
        """From the gradient [T, k] of the weights that the experts' results were multiplied by."""
        expectation, layer, problem = self._expectation, self._layer, self._problem
        ids, router, a = expectation.ids, expectation.router, replace(self._a, dtype=expectation.precision)
        factors = [d.value.new_tensor(layer.spec.routing.scale)] if layer.spec.routing.scale != 1 else []
        if router is not None and layer.expert_scale is not None:
            factors.append(layer.expert_scale.to(d.value)[ids])
        for factor in factors:
            d = self._a.product(d.rounded(a.dtype), Estimate.exactly(factor), roundings=1)
        d = masked(d.rounded(a.dtype), is_local(ids, problem.expert_map))
        if router is None:
            yield from [Piece("topk_weights", (_ALL,), d)] if "topk_weights" in self._wanted else ()
        elif problem.router_logits is None:
            if a.mistake != "router":
                dx.add(self._through_router(logits_gradient(router, ids, d, a)))
        elif "router_logits" in self._wanted:
            yield Piece("router_logits", (_ALL,), logits_gradient(router, ids, d, a))

    def _through_router(self, d_logits: Estimate) -> Estimate:
        """The hidden states' share, where the layer computes its own logits."""
        layer, a, x = self._layer, self._a, self._x.value
        assert layer.router is not None
        # A token's logits all have the error of one sum, so theirs count as equal terms.
        matrix = a.upstream(layer.router.to(x.device))
        d = a.contracted(d_logits, matrix, torch.matmul, len(matrix.value), equal=True).rounded(a.dtype)
        if layer.router_input_scale is None:
            return d
        rms = (x.square().mean(1, keepdim=True) + (layer.spec.router_norm_eps or 0)).sqrt()
        normed, factor = self._forward.normed(x / rms), layer.router_input_scale.to(x) / x.shape[1] ** 0.5
        d = a.product(d, Estimate.exactly(factor), roundings=3)
        along = a.product(
            a.dot(d, normed), normed, Estimate.exactly(1 / x.new_tensor(x.shape[1])), roundings=2
        )
        return a.product(d + negated(along), Estimate.exactly(1 / rms), roundings=2)
