"""Correct routers, which tests edit to plant a bug."""

import torch


def route(
    router_logits,
    top_k,
    scoring_func,
    renormalize,
    num_expert_group,
    topk_group,
    e_score_correction_bias,
    routed_scaling_factor,
):
    logits, bias = router_logits.float(), e_score_correction_bias
    scores = logits.sigmoid() if scoring_func == "sigmoid" else logits.softmax(1)
    ranks = scores if bias is None else scores + bias
    if num_expert_group:
        members = ranks.unflatten(1, (num_expert_group, -1))
        groups = members.amax(2) if bias is None else members.topk(2).values.sum(2)
        kept = torch.zeros_like(groups, dtype=torch.bool).scatter(1, groups.topk(topk_group).indices, True)
        ranks = members.masked_fill(~kept[:, :, None], -torch.inf).flatten(1)
    ids = ranks.topk(top_k).indices
    weights = scores.gather(1, ids)
    if renormalize:
        weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
    return weights * routed_scaling_factor, ids.int()


route.supports = {"claims": ["independent_tokens", "expert_order"]}


def eager(router_logits, top_k, scoring_func, renormalize, routed_scaling_factor):
    """Every step in the logits' dtype, the last expert first, and a tie to the higher id."""
    if scoring_func == "topk_softmax":
        ids = router_logits.argsort(dim=1, stable=True)[:, -top_k:]
        return router_logits.gather(1, ids).softmax(1) * routed_scaling_factor, ids
    if scoring_func == "sqrtsoftplus":
        scores = torch.nn.functional.softplus(router_logits).sqrt()
    else:
        scores = router_logits.sigmoid() if scoring_func == "sigmoid" else router_logits.softmax(1)
    ids = scores.argsort(dim=1, stable=True)[:, -top_k:]
    weights = scores.gather(1, ids)
    if renormalize:
        weights = (weights / (weights.float().sum(1, keepdim=True) + 1e-20)).to(scores.dtype)
    return weights * routed_scaling_factor, ids


eager.supports = {"scoring_func": ["softmax", "sigmoid", "sqrtsoftplus", "topk_softmax"]}
