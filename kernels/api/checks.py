"""Checks of the arguments that `fused_moe` and `FusedMoE` share. None reads a tensor's values."""

from collections.abc import Callable, Collection, Sequence

import torch
from torch import Tensor

from moehunt.cases.errors import InvalidInput, unknown
from moehunt.cases.spec import MAX_EXPERTS, Routing
from moehunt.kernels.api.dispatch import DTYPE_NAMES
from moehunt.kernels.routing.top_k import GROUP_SCORES, SCORES

FLOATS = tuple(DTYPE_NAMES)
RoutingFunction = Callable[[Tensor, int], tuple[Tensor, Tensor]]
_MAX_SLOTS = 2**30  # slot numbers are 32-bit, with room for the last tile's overhang


def check_tensor(
    name: str,
    tensor: object,
    shape: Sequence[int | str],
    dtypes: Collection[torch.dtype],
    device: torch.device,
) -> None:
    """Check a tensor's type, dtype, shape and device. A string in `shape` matches any size."""
    if not isinstance(tensor, Tensor):
        raise InvalidInput(f"{name} must be a tensor, not {type(tensor).__name__}")
    if tensor.dtype not in dtypes:
        raise InvalidInput(f"{name} is {tensor.dtype}, not {' or '.join(map(str, dtypes))}")
    sizes = zip(shape, tensor.shape, strict=False)
    if tensor.ndim != len(shape) or any(not isinstance(want, str) and want != got for want, got in sizes):
        raise InvalidInput(f"{name} has shape {list(tensor.shape)}, not [{', '.join(map(str, shape))}]")
    if tensor.device != device:
        raise InvalidInput(f"{name} is on {tensor.device}, not {device}")


def check_out_dtype(out_dtype: torch.dtype) -> None:
    if out_dtype not in FLOATS:
        raise InvalidInput(f"out_dtype is {out_dtype}, not {' or '.join(map(str, FLOATS))}")


def check_routing(routing: Routing, experts: int, has_bias: bool) -> None:
    """Raise InvalidInput for routing options that the top-k kernel does not implement."""
    if routing.score not in SCORES:
        raise InvalidInput(unknown("scoring_func", routing.score, SCORES))
    if routing.group_score not in GROUP_SCORES:
        raise InvalidInput(unknown("group_score", routing.group_score, GROUP_SCORES))
    if not 1 <= routing.top_k <= experts:
        raise InvalidInput(f"top_k is {routing.top_k}, but must lie between 1 and the {experts} experts")
    if (routing.groups is None) != (routing.kept_groups is None):
        raise InvalidInput("num_expert_group and topk_group must be given together")
    if routing.score in ("topk_softmax", "sparsemixer") and (has_bias or routing.groups is not None):
        raise InvalidInput(
            f"{routing.score} chooses by the logits, and takes no selection bias and no groups"
        )
    if routing.jitter < 0:
        raise InvalidInput(f"router_jitter_noise is {routing.jitter}, but must not be negative")
    if routing.groups is None or routing.kept_groups is None:
        return
    if routing.groups < 1 or experts % routing.groups:
        raise InvalidInput(f"num_expert_group is {routing.groups}, which does not divide {experts} experts")
    if not 1 <= routing.kept_groups <= routing.groups:
        raise InvalidInput(f"topk_group is {routing.kept_groups}, but there are {routing.groups} groups")
    size = experts // routing.groups
    if routing.top_k > routing.kept_groups * size:
        raise InvalidInput(f"top_k is {routing.top_k}, but the kept groups hold {routing.kept_groups * size}")
    if routing.group_score == "top2" and size < 2:
        raise InvalidInput("group_score 'top2' needs groups of two or more experts")


def check_expert_count(experts: int) -> None:
    if experts > MAX_EXPERTS:
        raise NotImplementedError(f"{experts} experts are more than the {MAX_EXPERTS} that are supported")


def check_one_routing(
    router_logits: Tensor | None, weights: Tensor | None, ids: Tensor | None, function: RoutingFunction | None
) -> None:
    """Check that the caller gave the routing in only one way."""
    if (weights is None) != (ids is None):
        raise InvalidInput("topk_weights and topk_ids must be given together")
    if ids is not None and (router_logits is not None or function is not None):
        raise InvalidInput("topk_weights and topk_ids leave no use for router_logits or a routing_function")


def check_topk_tensors(x: Tensor, weights: Tensor | None, ids: Tensor | None) -> int:
    """Check the caller's `topk_weights` and `topk_ids`, and return their top-k."""
    check_tensor("topk_ids", ids, (x.shape[0], "top_k"), (torch.int32, torch.int64), x.device)
    assert ids is not None
    check_tensor("topk_weights", weights, ids.shape, FLOATS, x.device)
    if ids.shape[1] == 0:
        raise InvalidInput("topk_ids has no columns")
    return ids.shape[1]


def check_slot_count(tokens: int, top_k: int) -> None:
    if tokens * top_k > _MAX_SLOTS:
        raise NotImplementedError(f"{tokens} tokens times top_k {top_k} is over 2^30: split the batch")
