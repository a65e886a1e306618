"""Which experts a token takes, and with what weights."""

from collections.abc import Callable
from typing import assert_never, cast

import torch
from torch import Tensor

from moehunt.cases.spec import Routing

Stored = Callable[[str, Tensor], Tensor]  # a named step's result, as some kernel keeps it


def unrounded(step: str, values: Tensor) -> Tensor:
    return values


def choose(logits: Tensor, routing: Routing, bias: Tensor | None, stored: Stored = unrounded) -> Tensor:
    """ids = top-k of (score + bias) within the best groups, the best first."""
    return top_k(within_best_groups(ranks(logits, routing, bias, stored), routing), routing.top_k)


def weigh(logits: Tensor, ids: Tensor, routing: Routing, stored: Stored = unrounded) -> Tensor:
    """weights = the unbiased scores of the chosen experts, before the scaling factor."""
    if routing.score == "sparsemixer":
        return sparsemixer(logits, ids, candidates(logits, ids, 2 * routing.jitter))
    weights = stored("scores", scores(logits, routing).gather(1, ids))
    if not normalizes(routing):
        return weights
    total = stored("score_sum", weights.sum(1, keepdim=True))
    return weights / total.clamp(min=routing.min_sum or torch.finfo(total.dtype).tiny)


def normalizes(routing: Routing) -> bool:
    return routing.renormalize or routing.score == "topk_softmax"


def scores(logits: Tensor, routing: Routing) -> Tensor:
    match routing.score:
        case "softmax" | "topk_softmax" | "sparsemixer":
            return logits.softmax(1)
        case "sigmoid":
            return logits.sigmoid()
        case "sqrtsoftplus":
            return softplus(logits).sqrt()
        case unknown:
            assert_never(unknown)


def softplus(logits: Tensor) -> Tensor:
    return torch.logaddexp(logits, torch.zeros_like(logits))


def ranks(logits: Tensor, routing: Routing, bias: Tensor | None, stored: Stored = unrounded) -> Tensor:
    """[T, E]: the values that top-k selects by."""
    exact = scores(logits, routing)
    kept = stored("scores", exact)
    if bias is not None:
        return kept + bias
    # Every score rises with its logit, and logits do not saturate, so they rank wherever they can.
    return logits if kept is exact and not (routing.groups and routing.group_score == "top2") else kept


def group_scores(ranks: Tensor, routing: Routing) -> Tensor:
    members = ranks.unflatten(1, (routing.groups, -1))
    return cast(Tensor, members.topk(2 if routing.group_score == "top2" else 1).values.sum(2))


def within_best_groups(ranks: Tensor, routing: Routing) -> Tensor:
    if routing.groups is None or routing.kept_groups is None:
        return ranks
    groups = group_scores(ranks, routing)
    kept = mask_of(top_k(groups, routing.kept_groups), routing.groups)
    return ranks.masked_fill(~kept.repeat_interleave(ranks.shape[1] // routing.groups, 1), -torch.inf)


def top_k(ranks: Tensor, k: int) -> Tensor:
    """A tie goes to the lower index."""
    return ranks.argsort(dim=1, descending=True, stable=True)[:, :k]


def mask_of(ids: Tensor, count: int) -> Tensor:
    return torch.zeros(len(ids), count, dtype=torch.bool, device=ids.device).scatter(1, ids, True)


def candidates(logits: Tensor, ids: Tensor, threshold: float, slack: Tensor | float = 0.0) -> Tensor:
    """[T, k, E]: for each pick, the experts whose logit is within the threshold of it, less earlier picks."""
    picked, every = logits.gather(1, ids)[:, :, None], logits[:, None, :]
    near = picked - every <= threshold * torch.maximum(every.abs(), picked) + slack
    own = torch.nn.functional.one_hot(ids, logits.shape[1])
    return (near | own.bool()) & (own.cumsum(1) == own)


def sparsemixer(logits: Tensor, ids: Tensor, candidates: Tensor) -> Tensor:
    """Each pick's softmax weight among its candidates."""
    return (
        logits[:, None, :].masked_fill(~candidates, -torch.inf).softmax(2).gather(2, ids[:, :, None])[:, :, 0]
    )
