"""The `megatron` target: Megatron-Core's unfused router, permute and unpermute."""

import torch
from megatron.core.transformer.moe import moe_utils
from torch import Tensor

from moehunt.harness.adapters.declaring import supporting


def _top_k(dense: Tensor, routing_map: Tensor, top_k: int) -> tuple[Tensor, Tensor]:
    """Unlike `nonzero`, it does not wait for the GPU. A token with another number of experts gets -1."""
    ids = routing_map.byte().topk(top_k, sorted=False).indices
    return dense.gather(1, ids), ids.where(routing_map.sum(1, keepdim=True) == top_k, -1)


def _routing_map(topk_ids: Tensor, experts: int) -> Tensor:
    return topk_ids.new_zeros(len(topk_ids), experts, dtype=torch.bool).scatter(1, topk_ids.long(), True)


def _row_of_slot(topk_ids: Tensor, routing_map: Tensor, token_of_row: Tensor) -> Tensor:
    """Megatron names each row's token. Its expert follows from the groups' sizes."""
    rows = torch.full(routing_map.shape, -1, device=topk_ids.device)
    expert_of_row = torch.repeat_interleave(routing_map.sum(0))
    rows[token_of_row, expert_of_row] = torch.arange(len(token_of_row), device=topk_ids.device)
    return rows.gather(1, topk_ids.long())


def softmax_router(
    router_logits: Tensor, top_k: int, renormalize: bool, routed_scaling_factor: float
) -> tuple[Tensor, Tensor]:
    dense, routing_map = moe_utils.topk_routing_with_score_function(
        router_logits, top_k, use_pre_softmax=not renormalize, scaling_factor=routed_scaling_factor
    )
    return _top_k(dense, routing_map, top_k)


_SIGMOID = {"scoring_func": "sigmoid", "renormalize": True}  # it renormalizes whenever it chooses several


@supporting(**_SIGMOID, top_k={"min": 2})
def sigmoid_router(
    router_logits: Tensor, top_k: int, e_score_correction_bias: Tensor | None, routed_scaling_factor: float
) -> tuple[Tensor, Tensor]:
    return grouped_router(router_logits, top_k, None, None, e_score_correction_bias, routed_scaling_factor)


# A group's score is the sum of its best `top_k // topk_group`, which is two at DeepSeek V3's sizes.
@supporting(**_SIGMOID, top_k=[8, 9], topk_group=4, group_score="top2")
def grouped_router(
    router_logits: Tensor,
    top_k: int,
    num_expert_group: int | None,
    topk_group: int | None,
    e_score_correction_bias: Tensor | None,
    routed_scaling_factor: float,
) -> tuple[Tensor, Tensor]:
    dense, routing_map = moe_utils.topk_routing_with_score_function(
        router_logits,
        top_k,
        num_groups=num_expert_group,
        group_topk=topk_group,
        scaling_factor=routed_scaling_factor,
        score_function="sigmoid",
        expert_bias=e_score_correction_bias,
    )
    return _top_k(dense, routing_map, top_k)


def permute(hidden_states: Tensor, topk_ids: Tensor, num_experts: int) -> tuple[Tensor, Tensor, Tensor]:
    routing_map = _routing_map(topk_ids, num_experts)
    permuted, _, token_of_row = moe_utils.permute(hidden_states, routing_map, num_out_tokens=topk_ids.numel())
    return permuted, _row_of_slot(topk_ids, routing_map, token_of_row), routing_map.sum(0)


@supporting(tokens={"min": 1}, topk_weights_dtype=["fp32", "bf16", "fp16"], atomics=True)  # `scatter_add_`
def unpermute(expert_outputs: Tensor, topk_weights: Tensor, topk_ids: Tensor) -> Tensor:
    routing_map = _routing_map(topk_ids, int(topk_ids.max()) + 1)
    dense = topk_weights.new_zeros(routing_map.shape).scatter(1, topk_ids.long(), topk_weights)
    slots = topk_ids.flatten().argsort(stable=True)
    rows, token_of_row = expert_outputs.flatten(0, 1)[slots], slots // topk_ids.shape[1]
    out: Tensor = moe_utils.unpermute(rows, token_of_row, expert_outputs[:, 0].shape, dense, routing_map)
    return out


ENTRIES = (softmax_router, sigmoid_router, grouped_router, permute, unpermute)
