"""The `transformers-ranks` target: Qwen3's experts under transformers' expert-parallel implementations."""

from collections.abc import Callable
from functools import cache
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from transformers import Qwen3MoeConfig
from transformers.distributed.expert_parallel import EpDispatchExpertsParallel
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

from moehunt.harness.adapters.cublas import sum_split_k_in_fp32
from moehunt.harness.adapters.declaring import not_run, supporting
from moehunt.harness.adapters.transformers.limits import check_batched_mm, check_grouped_mm

sum_split_k_in_fp32()

_EXPERTS = {"experts_implementation": ["eager", "batched_mm", "grouped_mm"]}


@cache
def _meshes(process_group: dist.ProcessGroup, device_type: str) -> tuple[DeviceMesh, DeviceMesh]:
    """Of all ranks, and of this one alone."""
    alone = dist.new_subgroups(1)[0]
    return DeviceMesh.from_group(process_group, device_type), DeviceMesh.from_group(alone, device_type)


@cache
def _own_group(process_group: dist.ProcessGroup) -> dist.ProcessGroup:
    """For the adapter's exchanges, so that none is paired with a collective that another rank has skipped."""
    return cast(dist.ProcessGroup, dist.new_group(dist.get_process_group_ranks(process_group)))


def _run(
    x: Tensor, w1: Tensor, w2: Tensor, weights: Tensor, ids: Tensor, implementation: str, **plan: Any
) -> Tensor:
    """One rank's experts as `MoEParamShard` leaves them, but on the caller's tensors, for their gradients."""
    config = Qwen3MoeConfig(
        num_experts=len(w1),
        hidden_size=w2.shape[1],
        moe_intermediate_size=w2.shape[2],
        experts_implementation=implementation,
    )
    with torch.device("meta"):
        experts = Qwen3MoeExperts(config)
    experts._parameters.update(gate_up_proj=w1, down_proj=w2)
    experts._is_expert_parallel = True
    if implementation == "grouped_mm":
        check_grouped_mm((w1, w2))
    if implementation == "batched_mm":
        check_batched_mm((w1, w2), ids.numel() * plan["ep_mesh"].size())
    EpDispatchExpertsParallel().install_forward(experts, **plan)
    return cast(Tensor, experts(x, ids.long(), weights))


@supporting(knobs=_EXPERTS, atomics=True)  # the eager experts have an `index_add_`
def own_batches(
    hidden_states: Tensor,
    w1: Tensor,
    w2: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    process_group: dist.ProcessGroup,
    experts_implementation: str,
) -> Tensor:
    """Data parallelism around the experts, for which there is only `all_to_all`."""
    everyone, alone = _meshes(process_group, hidden_states.device.type)
    plan = {"ep_mesh": everyone, "tp_mesh": alone, "ep_implementation": "all_to_all"}
    return _run(hidden_states, w1, w2, topk_weights, topk_ids, experts_implementation, **plan)


class _Exchange(torch.autograd.Function):
    """From each rank's own rows to the whole batch on every rank, or back. Each is the other's backward."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, counts: list[int], group: dist.ProcessGroup, gather: bool) -> Tensor:
        ctx.back = counts, group, not gather
        if not gather:
            return cast(Tensor, rows.split(counts)[group.rank()].clone())
        whole: Tensor = rows.new_zeros(sum(counts), *rows.shape[1:])
        whole.split(counts)[group.rank()].copy_(rows)
        dist.all_reduce(whole, group=group)
        return whole

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return _exchange(grad, *ctx.back), None, None, None


_exchange: Callable[[Tensor, list[int], dist.ProcessGroup, bool], Tensor] = _Exchange.apply


@supporting(knobs=_EXPERTS | {"ep_implementation": ["all_reduce", "all_to_all"]}, atomics=True)
def shared_batch(
    hidden_states: Tensor,
    w1: Tensor,
    w2: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    process_group: dist.ProcessGroup,
    experts_implementation: str,
    ep_implementation: str,
) -> Tensor:
    """Tensor parallelism around the experts: every rank has all tokens, so they are gathered first."""
    if (
        ep_implementation == "all_to_all"
        and hidden_states.is_cuda
        and dist.get_backend(process_group) == "gloo"
    ):
        raise not_run(
            "DTensor's all-gather of CUDA tensors crashes under gloo, so this needs a GPU for each rank"
        )
    everyone, _ = _meshes(process_group, hidden_states.device.type)
    group = _own_group(process_group)
    counts = _exchange(topk_ids.new_full((1,), len(topk_ids)), [1] * group.size(), group, True).tolist()
    x, weights, ids = (
        _exchange(each, counts, group, True) for each in (hidden_states, topk_weights, topk_ids)
    )
    plan = {"ep_mesh": everyone, "tp_mesh": everyone, "ep_implementation": ep_implementation}
    out = _run(x, w1, w2, weights, ids, experts_implementation, **plan)
    # In a model, the residual takes every rank through the backward pass, whatever its experts return.
    out = out + sum(each[:0].sum() for each in (x, weights, w1, w2))
    return _exchange(out, counts, group, False)


ENTRIES = (own_batches, shared_batch)
