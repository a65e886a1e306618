"""Expert parallelism: tokens go to their experts' ranks (dispatch), and partial sums come back (combine).

A token goes to a rank once, however many of its experts are there. Dispatch and combine are each other's
backward pass.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from moehunt.cases.errors import InvalidInput
from moehunt.kernels import launch
from moehunt.kernels.gemm.launcher import project
from moehunt.kernels.layer import Layer
from moehunt.kernels.tiles import Tiling
from moehunt.kernels.training.layer import select_experts
from moehunt.kernels.weights.stack import Experts, WeightStack

RunLayer = Callable[[Layer, Tensor, Tensor | None, Tensor | None, Tensor | None, torch.dtype], Tensor]


@dataclass(frozen=True)
class _Plan:
    """Which of this rank's tokens go to each rank, and how many rows come from each."""

    group: "dist.ProcessGroup"
    tokens: int
    token_of_row: Tensor  # of the rows that are sent, in the order of their ranks
    sent: list[int]
    received: list[int]

    @classmethod
    def of(cls, ids: Tensor, experts: int, group: "dist.ProcessGroup") -> "_Plan":
        """Exchanges the counts, and waits for them on the host. An id outside [0, `experts`) goes nowhere."""
        size, ids = group.size(), ids.long()
        holder = ((ids + 1) * size - 1) // experts  # the inverse of `Shard.local_experts`
        holder = holder.where((ids >= 0) & (ids < experts), size)
        goes = ids.new_zeros(size + 1, len(ids), dtype=torch.bool).scatter_(0, holder.T, True)[:size]
        sent = goes.sum(1)
        received = torch.empty_like(sent)
        dist.all_to_all_single(received, sent, group=group)
        return cls(group, len(ids), goes.nonzero()[:, 1], sent.tolist(), received.tolist())

    def dispatch(self, by_token: Tensor) -> Tensor:
        return self._exchange(by_token.index_select(0, self.token_of_row), self.sent, self.received)

    def combine(self, rows: Tensor) -> Tensor:
        """Each token's sum in fp32. It adds one rank at a time, so that the order is fixed."""
        returned = self._exchange(rows, self.received, self.sent).float()
        total = returned.new_zeros(self.tokens, rows.shape[1])
        for tokens, terms in zip(self.token_of_row.split(self.sent), returned.split(self.sent), strict=True):
            total.index_add_(0, tokens, terms)
        return total

    def _exchange(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        out = rows.new_empty(sum(received), rows.shape[1])
        dist.all_to_all_single(out, rows.contiguous(), received, sent, group=self.group)
        return out


class _Dispatch(torch.autograd.Function):
    """One node for both tensors, so that every rank's backward pass has its collectives in one order."""

    @staticmethod
    def forward(ctx: Any, plan: _Plan, x: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        ctx.plan = plan
        return plan.dispatch(x), plan.dispatch(weights)

    @staticmethod
    def backward(ctx: Any, grad_x: Tensor, grad_weights: Tensor) -> tuple[None, Tensor, Tensor]:
        return None, ctx.plan.combine(grad_x), ctx.plan.combine(grad_weights)


class _Combine(torch.autograd.Function):
    """It saves a tensor that it does not need, for `torch.utils.checkpoint`.

    That reruns the layer when a saved tensor is first read, and only as far as the last one. A rank without
    rows saves no other, and would leave out the collectives that the rest repeat.
    """

    @staticmethod
    def forward(ctx: Any, plan: _Plan, partial_sums: Tensor) -> Tensor:
        ctx.plan = plan
        ctx.save_for_backward(partial_sums.new_zeros(0))
        return plan.combine(partial_sums)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        _ = ctx.saved_tensors
        return None, ctx.plan.dispatch(grad)


def _latent(x: Tensor, stacks: list[WeightStack], layer: Layer) -> Tensor:
    if len(x) == 0:
        return x.new_zeros(0, stacks[0].rows)
    tiling = Tiling(launch.gpu_info(x.device), layer.tile, len(x), rows_per_expert=len(x))
    with launch.on_device_of(x):
        return project(launch.Rows(launch.with_unit_column_stride(x)), stacks, None, tiling, x.dtype).values


def name_of(group: object) -> str | None:
    """An op takes a group by its name. A group of one rank needs no exchange, and so has none."""
    if group is None:
        return None
    if not isinstance(group, dist.ProcessGroup):
        raise InvalidInput(
            f"process_group must be a torch.distributed.ProcessGroup, not {type(group).__name__}"
        )
    return group.group_name if group.size() > 1 else None


def group_named(name: str | None) -> "dist.ProcessGroup | None":
    return None if name is None else dist.distributed_c10d._resolve_process_group(name)  # type: ignore[attr-defined, arg-type]


def expert_map_of(
    group: "dist.ProcessGroup", local: int, device: torch.device, given: Tensor | None
) -> Tensor:
    """This rank's, where each has `local` experts. One that is `given` must agree."""
    index = torch.arange(local * group.size(), dtype=torch.int32, device=device) - local * group.rank()
    expert_map = index.where((index >= 0) & (index < local), -1)
    if given is not None and given.tolist() != expert_map.tolist():
        raise InvalidInput("with a process_group, rank r has the r-th run of experts: leave out expert_map")
    return expert_map


def on_ranks(run: RunLayer, group: "dist.ProcessGroup | None") -> RunLayer:
    """`run_layer` or `train_layer`, for a layer whose other experts are on the other ranks of `group`."""
    return run if group is None else partial(_run_on_ranks, run, group)


def _run_on_ranks(
    run: RunLayer,
    group: "dist.ProcessGroup",
    layer: Layer,
    x: Tensor,
    router_logits: Tensor | None,
    weights: Tensor | None,
    ids: Tensor | None,
    out_dtype: torch.dtype,
) -> Tensor:
    """The whole layer on this rank's own tokens. Every rank of `group` must call it, even with none.

    `layer` has this rank's routed experts with their `expert_map`, and everything else whole.
    """
    if router_logits is not None:
        weights, ids = select_experts(router_logits, layer.routing, layer.selection_bias, layer.tile)
        if layer.expert_scale is not None:
            weights = weights * layer.expert_scale[ids]
    assert weights is not None and ids is not None and layer.expert_map is not None
    plan = _Plan.of(ids, layer.first_zero_expert or len(layer.expert_map), group)
    layer, latent_in, latent_out = (
        replace(layer, latent_in=None, latent_out=None),
        layer.latent_in,
        layer.latent_out,
    )

    inner = _latent(x, latent_in, layer) if latent_in else x
    rows, row_weights = _Dispatch.apply(plan, inner, weights)  # type: ignore[no-untyped-call]
    routed = replace(layer, shared=None, shared_gate=None, first_zero_expert=None)
    partial_sums = run(routed, rows, None, row_weights, plan.dispatch(ids), torch.float32)
    out: Tensor = _Combine.apply(plan, partial_sums)  # type: ignore[no-untyped-call]
    if latent_out:
        out = _latent(out.to(x.dtype), latent_out, layer).float()

    if layer.shared is not None or layer.first_zero_expert is not None:
        unrouted = replace(layer, experts=Experts(count=0, up=[], down=[]))
        out = out + run(unrouted, x, None, weights.detach(), ids, torch.float32)
    return out.to(out_dtype)
