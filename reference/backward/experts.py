"""The backward pass of some experts, on their rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from operator import add

import torch
from torch import Tensor

from moehunt.cases.spec import Activation
from moehunt.cases.tensors.stored_layer import Mlp, Projection
from moehunt.reference.arithmetic import gemm_budget
from moehunt.reference.arithmetic.budget import Budget
from moehunt.reference.arithmetic.estimate import Estimate
from moehunt.reference.backward.activations import activation_gradients
from moehunt.reference.backward.arithmetic import GradientBudget
from moehunt.reference.decode import Decoded, Decoder
from moehunt.reference.stages.permute import GroupedWeights


class _Transposing(Decoder):
    def __init__(self, decode: Decoder) -> None:
        super().__init__(decode.device)
        self._decode = decode

    def __call__(self, projection: Projection) -> Decoded:
        each = self._decode(projection)
        return Decoded(each.codes.T, None if each.scales is None else each.scales.T, each.factor)


def input_gradient(d: Estimate, weights: GroupedWeights, forward: Budget, a: GradientBudget) -> Estimate:
    """d @ W, stored: the forward's GEMM, over the transposed weights."""
    transposed = replace(weights, width=weights.projections[0].columns)
    decode = _Transposing(forward.decode)
    return gemm_budget.product(d, transposed, decode, a.dtype, tensor_cores=a.tensor_cores).rounded(a.dtype)


@dataclass(frozen=True, kw_only=True)
class Experts:
    """`counts[i]` consecutive rows of `x` went through `mlps[i]`, and the results have the gradient `g`.

    The routing weight's error scales a whole row. So the steps take the largest weight that a kernel may
    hold as exact, and their results are multiplied by `_share`, which has that error.

    Attributes:
        weight: [rows, 1], with the scaling factor in it.
        scale: That factor, which a kernel may also apply by itself.
        on_input: The weight multiplies x, and not the result.
        copies: How many of an expert's rows may come from one token.
    """

    forward: Budget
    a: GradientBudget
    mlps: Sequence[Mlp]
    counts: Sequence[int]
    activation: Activation
    x: Estimate
    g: Estimate
    weight: Estimate
    scale: float = 1.0
    on_input: bool = False
    copies: int = 1

    def of_x(self) -> Estimate:
        return self.a.product(self._through_w1(self._weighted), self._share, roundings=1, beside=self._later)

    def of_weight(self) -> Estimate:
        """[rows, 1]. A kernel may take the dot product on either side of a GEMM, so both count."""
        a, dtype = self.a, self.a.dtype
        if self.on_input:
            plain = [self.forward.linear(self.x, replace(each, with_bias=False)) for each in self._w1]
            inner = reduce(add, map(a.dot, self._gate_up, plain))
            return inner.with_errors_of(a.dot(self._input_roundings(), self.x)).rounded(dtype)
        g = self.g if self.scale == 1 else a.product(self.g, roundings=1, beside=self._scale_sizes)
        inner = a.dot(input_gradient(self.g, self._w2, self.forward, a), self._h)
        y = Estimate.exactly(torch.cat([self._h.value[run] @ w.T for w, run in self._matrices(self._w2)]))
        y = y.rounded(dtype)
        if (biases := self._w2.biases(y.value)) is not None and a.mistake != "w2_bias":
            y = (y + Estimate.exactly(biases)).rounded(dtype)
        return a.dot(g, y).with_errors_of(inner).rounded(dtype)

    def of_matrix(self, which: int, *, bias: bool) -> Iterator[tuple[slice, Estimate]]:
        """That of w1 or w2, [experts, N, K], in slices of N. A bias is a matrix with K = 1."""
        if which == 1:
            is_weighted = not (self.on_input and bias)
            d, rows = self.forward.joined(self._weighted if is_weighted else self._gate_up), self.x
        else:
            is_weighted, d, rows = not self.on_input, self._dy, self._h
        if bias:
            rows = Estimate.exactly(torch.ones_like(self._largest))
        elif is_weighted and self.on_input == (which == 1):  # a kernel may store these rows weighted instead
            rows = self.forward.before_down(rows, Estimate.exactly(self._largest))
        d = d * self._share if is_weighted else d
        return self.a.of_weights(d, rows, self.counts, copies=self.copies)

    @cached_property
    def _largest(self) -> Tensor:
        if self.a.mistake == "routing_weights":
            return torch.ones_like(self.weight.value)
        return self.weight.max_magnitude.clamp(min=torch.finfo(torch.float64).tiny ** 0.25)

    @cached_property
    def _share(self) -> Estimate:
        value = self._largest if self.a.mistake == "routing_weights" else self.weight.value
        return Estimate.exactly(value / self._largest).add_error(bound=self.weight.allowed / self._largest)

    @property
    def _later(self) -> list[Tensor]:
        """The largest factor that a kernel may apply after any step."""
        return [self._largest.clamp(min=self.scale)]

    @property
    def _scale_sizes(self) -> list[Tensor]:
        return [self._largest.new_tensor(max(self.scale, 1 / self.scale))]

    def _grouped(self, role: str) -> GroupedWeights:
        projections = [mlp.projections[role] for mlp in self.mlps]
        stage = "down" if role == "down" else "gate_up"
        return GroupedWeights(stage, projections, self.counts, projections[0].rows)

    @cached_property
    def _w1(self) -> list[GroupedWeights]:
        return [self._grouped(role) for role in (("gate", "up") if self.activation.gated else ("up",))]

    @cached_property
    def _w2(self) -> GroupedWeights:
        return self._grouped("down")

    @cached_property
    def _projected(self) -> tuple[Estimate | None, Estimate]:
        x = self.forward.weighted_input(self.x, self.weight) if self.on_input else self.x
        *gate, up = (self.forward.linear(x, each) for each in self._w1)
        return gate[0] if gate else None, up

    @cached_property
    def _h(self) -> Estimate:
        return self.forward.activated(*self._projected, self.activation)

    def _times_weight(self, d: Estimate, *, correlated: bool = False) -> Estimate:
        return self.a.product(
            d,
            Estimate.exactly(self._largest),
            roundings=1 + (self.scale != 1),
            beside=self._scale_sizes,
            correlated=correlated,
        )

    @cached_property
    def _dy(self) -> Estimate:
        return self.g if self.on_input else self._times_weight(self.g, correlated=self.a.repeats)

    @cached_property
    def _gate_up(self) -> list[Estimate]:
        """The gradients of the first GEMM's results."""
        dh = input_gradient(self._dy, self._w2, self.forward, self.a)
        return activation_gradients(dh, *self._projected, self.activation, self.a, self._later)

    @cached_property
    def _weighted(self) -> list[Estimate]:
        """Those of the first GEMM's results, if it had the unweighted x."""
        return [self._times_weight(each) for each in self._gate_up] if self.on_input else self._gate_up

    def _through_w1(self, halves: Sequence[Estimate]) -> Estimate:
        pairs = zip(halves, self._w1, strict=True)
        total = reduce(add, (input_gradient(d, w, self.forward, self.a) for d, w in pairs))
        return total.rounded(self.a.dtype) if len(halves) > 1 else total

    def _input_roundings(self) -> Estimate:
        """The gradient of the weighted x at the size that a kernel may hold, with only its own roundings.

        At a kink the exact gradient of gate or up may be 0, where a kernel holds and rounds a term as large
        as that gradient's budget.
        """

        def held(value: Tensor, square: Tensor) -> Estimate:
            return Estimate.exactly((value.square() + square).sqrt().copysign(value))

        values, squares = [], []
        for d, weights in zip(self._gate_up, self._w1, strict=True):
            runs = [
                (d.value[run] @ w, d.allowed[run].square() @ w.square()) for w, run in self._matrices(weights)
            ]
            values.append(torch.cat([value for value, _ in runs]))
            squares.append(torch.cat([square for _, square in runs]))
        total = held(reduce(add, values), reduce(add, squares))
        for part in map(held, values, squares):
            total = total.with_errors_of(part.rounded(self.a.dtype))
        return total.rounded(self.a.dtype)

    def _matrices(self, weights: GroupedWeights) -> Iterator[tuple[Tensor, slice]]:
        return ((self.forward.decode(projection).weight, run) for projection, run in weights)
