"""From logits to each token's experts and their weights."""

from typing import get_args

import torch
import triton
import triton.language as tl
from torch import Tensor

from moehunt.cases.spec import Routing, Score
from moehunt.kernels.launch import kernel, or_empty
from moehunt.kernels.scores import MINUS_INF, sigmoid, softmax, sqrt_softplus
from moehunt.kernels.tiles import Tiling, cdiv, power_of_two

_SCORES = get_args(Score)
SIGMOID = tl.constexpr(_SCORES.index("sigmoid"))
SQRT_SOFTPLUS = tl.constexpr(_SCORES.index("sqrtsoftplus"))
TOPK_SOFTMAX = tl.constexpr(_SCORES.index("topk_softmax"))
SPARSEMIXER = tl.constexpr(_SCORES.index("sparsemixer"))


@triton.jit
def _nan_last(rank: tl.tensor) -> tl.tensor:
    return tl.where(rank == rank, rank, MINUS_INF)


@triton.jit
def _best(rank: tl.tensor, among: tl.tensor, lane: tl.tensor) -> tl.tensor:
    """Each row's lowest lane with the highest rank. A lane outside `among` loses even to -inf."""
    highest = tl.max(tl.where(among, rank, MINUS_INF), 1, keep_dims=True)
    return tl.min(tl.where(among & (rank == highest), lane, lane.shape[1]), 1, keep_dims=True)


@triton.jit
def _in_best_groups(
    rank: tl.tensor, real: tl.tensor, lane: tl.tensor, group_size: int, kept_groups: int, top2: int
) -> tl.tensor:
    """Which lanes lie in the `kept_groups` groups with the best member, or the best sum of two."""
    member = lane % group_size
    first = rank
    second = tl.full(rank.shape, MINUS_INF, tl.float32)
    # Each round doubles the run of lanes that `first` and `second` cover, up to the end of the group.
    reach = 1
    while reach < group_size:
        partner = tl.minimum(lane + reach, lane.shape[1] - 1)
        same_group = member + reach < group_size
        other_first = tl.where(same_group, tl.gather(first, partner, 1), MINUS_INF)
        other_second = tl.where(same_group, tl.gather(second, partner, 1), MINUS_INF)
        second = tl.maximum(tl.minimum(first, other_first), tl.maximum(second, other_second))
        first = tl.maximum(first, other_first)
        reach *= 2
    if top2:
        first = _nan_last(first + second)
    leaders = real & (member == 0)
    kept = lane < 0
    for _ in range(kept_groups):
        kept |= lane - member == _best(first, leaders & ~kept, lane)
    return kept


@triton.jit
def _sparsemixer_share(z: tl.tensor, pick: tl.tensor, remaining: tl.tensor, jitter: float) -> tl.tensor:
    """Softmax over the remaining i with (z_pick - z_i) / max(|z_i|, z_pick) <= 2 jitter."""
    picked = tl.max(tl.where(pick, z, MINUS_INF), 1, keep_dims=True)
    far = tl.div_rn(picked - z, tl.maximum(tl.abs(z), picked)) > 2 * jitter
    return softmax(z, remaining & ~far)


@kernel
def _top_k(
    logits: tl.tensor,
    bias: tl.tensor,
    expert_scale: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    tokens: int,
    experts: int,
    logits_stride: int,
    top_k: int,
    score: int,
    has_bias: int,
    has_expert_scale: int,
    group_size: int,
    kept_groups: int,
    top2: int,
    renormalize: int,
    min_sum: float,
    jitter: float,
    TOKENS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """ids = top-k of (score + bias) within the best groups, best first; weights = the unbiased scores."""
    token = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None]
    lane = tl.broadcast_to(tl.arange(0, LANES)[None, :], (TOKENS, LANES))
    real = lane < experts
    live = token < tokens
    z = tl.load(logits + token * logits_stride + lane, mask=live & real, other=0.0).to(tl.float32)

    if score == SIGMOID:
        scores = sigmoid(z)
    elif score == SQRT_SOFTPLUS:
        scores = sqrt_softplus(z)
    else:
        scores = softmax(z, real)

    rank = z  # in the order of the scores, and still distinct where those saturate
    if has_bias:
        rank = scores + tl.load(bias + lane, mask=real, other=0.0)
    remaining = real
    if group_size < experts:
        member_rank = tl.where((top2 != 0) & (has_bias == 0), scores, rank)
        remaining = _in_best_groups(_nan_last(member_rank), real, lane, group_size, kept_groups, top2)
    rank = _nan_last(rank)

    position = tl.full((TOKENS, LANES), -1, tl.int32)
    for choice in range(top_k):
        pick = lane == _best(rank, remaining, lane)
        if score == SPARSEMIXER:
            scores = tl.where(pick, _sparsemixer_share(z, pick, remaining, jitter), scores)
        position = tl.where(pick, choice, position)
        remaining &= ~pick
    chosen = position >= 0

    if score == TOPK_SOFTMAX:
        scores = softmax(z, chosen)
    if renormalize:
        total = tl.sum(tl.where(chosen, scores, 0.0), 1, keep_dims=True)
        scores = tl.div_rn(scores, tl.where(total == 0, 1.0, tl.maximum(total, min_sum)))
    if has_expert_scale:
        scores *= tl.load(expert_scale + lane, mask=real, other=0.0)
    slot = token * top_k + position
    tl.store(ids + slot, lane, mask=live & chosen)
    tl.store(weights + slot, scores, mask=live & chosen)


def route(
    logits: Tensor, routing: Routing, bias: Tensor | None, expert_scale: Tensor | None, tiling: Tiling
) -> tuple[Tensor, Tensor]:
    """fp32 weights and int32 ids, [tokens, top_k] each. `routing.scale` is left to the sort."""
    (tokens, experts), device = logits.shape, logits.device
    ids = torch.empty((tokens, routing.top_k), dtype=torch.int32, device=device)
    weights = torch.empty((tokens, routing.top_k), dtype=torch.float32, device=device)
    lanes = power_of_two(experts, least=32)
    per_program, _ = tiling.block(tokens, lanes, on_card=(1, lanes))
    _top_k[(cdiv(tokens, per_program),)](
        logits,
        or_empty(bias, device),
        or_empty(expert_scale, device),
        ids,
        weights,
        tokens=tokens,
        experts=experts,
        logits_stride=logits.stride(0),
        top_k=routing.top_k,
        score=_SCORES.index(routing.score),
        has_bias=int(bias is not None),
        has_expert_scale=int(expert_scale is not None),
        group_size=experts // (routing.groups or 1),
        kept_groups=routing.kept_groups or 1,
        top2=int(routing.group_score == "top2"),
        renormalize=int(routing.renormalize),
        min_sum=float(routing.min_sum),
        jitter=float(routing.jitter),
        TOKENS=per_program,
        LANES=lanes,
        num_warps=cdiv(lanes, 256),  # reductions within one warp need no shared memory
    )
    return weights, ids
