"""What the backward pass needs of each differentiable op: its gradients, and the routing that they follow."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Sequence
from functools import cached_property
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from moehunt.cases.ranks import tokens_by_rank
from moehunt.cases.spec import DType
from moehunt.cases.tensors.problem import dtype_of
from moehunt.harness.judge.op import Op
from moehunt.harness.judge.outputs import Outputs
from moehunt.harness.ops.layer.op import LayerOp
from moehunt.harness.ops.router import RouterOp
from moehunt.harness.ops.stages.activation import ActivationOp
from moehunt.harness.ops.stages.combine import CombineOp
from moehunt.harness.ops.stages.grouped_gemm import GroupedGemmOp
from moehunt.harness.ops.stages.permute import PermuteOp
from moehunt.harness.ops.stages.stage import StageOp
from moehunt.reference.arithmetic.floats import FLOATS
from moehunt.reference.backward import stages
from moehunt.reference.backward.arithmetic import CHUNK_ELEMENTS, GradientBudget, Piece
from moehunt.reference.backward.layer import LayerGradients
from moehunt.reference.expectation import Expectation

Forward = TypeVar("Forward", bound=Op)
Stage = TypeVar("Stage", bound=StageOp)

_MOST_ROUTINGS = 512  # of tied tokens, whose outputs are compared with each other; it limits the time


class Derivative(ABC, Generic[Forward]):
    """The reference's backward pass for one forward `op`."""

    def __init__(self, op: Forward) -> None:
        self.op = op

    @property
    @abstractmethod
    def main_input(self) -> Tensor:
        """In its dtype the steps may be stored, and on its device the reference works."""

    @property
    def dtype(self) -> DType:
        return dtype_of(self.main_input)

    def upstream(self) -> tuple[Sequence[int], torch.dtype]:
        """The shape and dtype of grad_output."""
        spec = next(iter(self.op.output_specs().values()))
        return [size or 0 for size in spec.shape], spec.dtypes[0]

    def unreadable(self, *, has_outputs: bool) -> Tensor | None:
        """The tokens that have several valid routings, between which the outputs cannot decide."""
        return None

    def routing(self, outputs: Sequence[Outputs]) -> Tensor | None:
        """The experts [T, k] under which these outputs passed, if the op chooses any."""
        return None

    @abstractmethod
    def pieces(
        self, grad_output: Tensor, ids: Tensor | None, wanted: Collection[str], a: GradientBudget
    ) -> Iterable[Piece]:
        """At least the `wanted` gradients, under the routing `ids`; by default the exact one."""


class _Layer(Derivative[LayerOp]):
    @property
    def main_input(self) -> Tensor:
        return self.op.problem.hidden_states

    @cached_property
    def _exact(self) -> Expectation:
        return Expectation(self.op.problem)

    def unreadable(self, *, has_outputs: bool) -> Tensor | None:
        ties, spec = self._exact.ties, self.op.problem.layer.spec
        if ties is None or not has_outputs:
            return None if ties is None else ties.contested
        width = spec.routing.top_k * max(spec.hidden, spec.intermediate)
        room = min(_MOST_ROUTINGS, CHUNK_ELEMENTS[self.main_input.device.type] // width)
        routings: dict[int, list[tuple[int, ...]]] = {}
        unreadable = ties.contested.clone()
        for token in ties.contested.nonzero()[: room // 2, 0].tolist():
            found = ties.of(token)
            if (room := room - len(found.ids)) < 0:
                break
            routings |= {token: found.ids} if found.complete else {}
        if not routings:
            return unreadable
        owners = self._exact.ids.new_tensor([token for token, each in routings.items() for _ in each])
        ids = owners.new_tensor([ids for each in routings.values() for ids in each])
        outputs, sizes = self._exact.rerouted(owners, ids).output, [len(each) for each in routings.values()]
        runs = zip(routings, outputs.value.split(sizes), outputs.allowed.split(sizes), strict=True)
        for token, values, allowed in runs:
            apart = ((values[:, None] - values).abs() > allowed[:, None] + allowed).any(2)
            unreadable[token] = ~(apart.fill_diagonal_(True).all() & allowed.isfinite().all())
        return unreadable

    def routing(self, outputs: Sequence[Outputs]) -> Tensor:
        return self.op.compare(outputs).ids

    def pieces(
        self, grad_output: Tensor, ids: Tensor | None, wanted: Collection[str], a: GradientBudget
    ) -> Iterable[Piece]:
        forward = self._exact
        if ids is not None and not torch.equal(ids, forward.ids):
            forward = Expectation(self.op.problem, decoder=forward.budget.decode, ids=ids)
        ranks = tokens_by_rank(self.op.case) if self.op.case.rank_tokens else ()
        return LayerGradients(forward, grad_output, wanted, a, ranks)


class _Router(Derivative[RouterOp]):
    @property
    def main_input(self) -> Tensor:
        return self.op.logits

    def upstream(self) -> tuple[Sequence[int], torch.dtype]:
        return self.main_input.shape, self.main_input.dtype

    def unreadable(self, *, has_outputs: bool) -> Tensor | None:
        """The ids show the experts, but not the order of sparsemixer's picks."""
        is_shown = has_outputs and self.op.budget.routing.score != "sparsemixer"
        return None if is_shown else self.op.ties.contested

    def routing(self, outputs: Sequence[Outputs]) -> Tensor:
        ids = outputs[0]["topk_ids"].to(self.main_input.device).long()
        return ids.gather(1, self.op.ties.pick_orders(ids)[0])

    def pieces(
        self, grad_output: Tensor, ids: Tensor | None, wanted: Collection[str], a: GradientBudget
    ) -> Iterable[Piece]:
        return stages.router(self.op.budget, self.op.budget.ids() if ids is None else ids, grad_output, a)


class _Stage(Derivative[Stage]):
    @property
    def main_input(self) -> Tensor:
        tensor: Tensor = self.op.arguments[self.op.per_call[0]]
        return tensor


class _Permute(_Stage[PermuteOp]):
    def upstream(self) -> tuple[Sequence[int], torch.dtype]:
        return [*self.op.arguments["topk_ids"].shape, self.main_input.shape[1]], self.main_input.dtype

    def pieces(
        self, grad_output: Tensor, ids: Tensor | None, wanted: Collection[str], a: GradientBudget
    ) -> Iterable[Piece]:
        return stages.permute(self.op.arguments["topk_ids"], grad_output, a)


class _GroupedGemm(_Stage[GroupedGemmOp]):
    def pieces(
        self, grad_output: Tensor, ids: Tensor | None, wanted: Collection[str], a: GradientBudget
    ) -> Iterable[Piece]:
        return stages.grouped_gemm(self.op.gemm, grad_output, a)


class _Activation(_Stage[ActivationOp]):
    def pieces(
        self, grad_output: Tensor, ids: Tensor | None, wanted: Collection[str], a: GradientBudget
    ) -> Iterable[Piece]:
        return stages.activation(self.main_input, self.op.activation, grad_output, a)


class _Combine(_Stage[CombineOp]):
    def pieces(
        self, grad_output: Tensor, ids: Tensor | None, wanted: Collection[str], a: GradientBudget
    ) -> Iterable[Piece]:
        rows, weights, live, scale = self.op.given
        return stages.combine(rows, weights, live, scale, FLOATS[dtype_of(weights)], grad_output, a)


DERIVATIVES: dict[str, type[Derivative[Any]]] = {
    "layer": _Layer,
    "router": _Router,
    "permute": _Permute,
    "grouped_gemm": _GroupedGemm,
    "activation": _Activation,
    "combine": _Combine,
}
