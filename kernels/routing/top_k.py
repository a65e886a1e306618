"""Top-k selection: from logits to each token's experts and their weights.

Blocks have the shape [tokens, groups, members], so that an expert group is a row and a token stays within one
warp. Without grouped routing, a row is just consecutive experts.
"""

import triton
import triton.language as tl

from moehunt.kernels.routing.scores import (
    MINUS_INF,
    exp_of_negative,
    sigmoid,
    softmax,
    sqrt_softplus,
    token_max,
    token_sum,
)

# What the kernel implements.
SCORES = ("softmax", "sigmoid", "sqrtsoftplus", "topk_softmax", "sparsemixer")
GROUP_SCORES = ("max", "top2")

_EXCLUDED = tl.constexpr(-(2**31))  # the key of an expert that cannot be selected; below that of -inf


@triton.jit
def _flip_negatives(bits: tl.tensor) -> tl.tensor:
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def _to_key(rank: tl.tensor, among: tl.tensor) -> tl.tensor:
    """Map floats to integers of the same order, NaN as -inf. A warp finds their max in one instruction."""
    rank = tl.where(rank == rank, tl.where(rank == 0, 0.0, rank), MINUS_INF)
    return tl.where(among, _flip_negatives(rank.to(tl.int32, bitcast=True)), _EXCLUDED)


@triton.jit
def _from_key(key: tl.tensor) -> tl.tensor:
    return _flip_negatives(key).to(tl.float32, bitcast=True)


@triton.jit
def _in_best_groups(key: tl.tensor, real_group: tl.tensor, kept_groups: int, TOP2: tl.constexpr) -> tl.tensor:
    """A mask of the `kept_groups` best groups, ranked by their best member or, if TOP2, their best two."""
    group = tl.arange(0, key.shape[1])[None, :, None]
    best = tl.max(key, 2, keep_dims=True)
    if TOP2:
        member = tl.arange(0, key.shape[2])[None, None, :]
        leader = tl.min(tl.where(key == best, member, key.shape[2]), 2, keep_dims=True)
        second = tl.max(tl.where(member == leader, _EXCLUDED, key), 2, keep_dims=True)
        best = _to_key(_from_key(best) + _from_key(second), real_group)
    for _ in range(kept_groups):
        winner = tl.min(
            tl.where(best == tl.max(best, 1, keep_dims=True), group, key.shape[1]), 1, keep_dims=True
        )
        best = tl.where(group == winner, _EXCLUDED, best)
    return best == _EXCLUDED


@triton.jit
def _sparsemixer_weight(z: tl.tensor, pick: tl.tensor, remaining: tl.tensor, jitter: float) -> tl.tensor:
    """Softmax over the remaining i with (z_pick - z_i) / max(|z_i|, z_pick) <= 2 jitter."""
    picked = token_max(tl.where(pick, z, MINUS_INF))
    far = tl.div_rn(picked - z, tl.maximum(tl.abs(z), picked)) > 2 * jitter
    return softmax(z, remaining & ~far)


@triton.jit
def _score(z: tl.tensor, among: tl.tensor, SCORE: tl.constexpr) -> tl.tensor:
    if SCORE == "sigmoid":
        scores = sigmoid(z)
    elif SCORE == "sqrtsoftplus":
        scores = sqrt_softplus(z)
    else:
        tl.static_assert(SCORE == "softmax" or SCORE == "sparsemixer", "unknown scoring function")
        scores = softmax(z, among)
    return scores


@triton.jit
def choose(
    z: tl.tensor,
    bias: tl.tensor | None,
    expert: tl.tensor,
    real: tl.tensor,
    top_k: int,
    groups: int,
    kept_groups: int,
    renormalize: int,
    min_sum: float,
    jitter: float,
    SCORE: tl.constexpr,
    GROUP_SCORE: tl.constexpr,
    BLOCK_TOP_K: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """ids = top-k of (score + bias) within the best groups, best first; weights = the unbiased scores.

    Both are [tokens, 1, BLOCK_TOP_K].
    """
    # Logits rank like their scores, and stay distinct where the scores saturate. So without a bias, select
    # by logit and compute only the selected experts' scores.
    SCORE_AFTER_TOP_K: tl.constexpr = bias is None and SCORE != "sparsemixer"
    rank = z if bias is None else _score(z, real, SCORE) + bias
    remaining = real
    if GROUP_SCORE is not None:
        tl.static_assert(GROUP_SCORE == "max" or GROUP_SCORE == "top2", "unknown group score")
        member_rank = _score(z, real, SCORE) if GROUP_SCORE == "top2" and bias is None else rank
        real_group = tl.arange(0, z.shape[1])[None, :, None] < groups
        remaining &= _in_best_groups(
            _to_key(member_rank, real), real_group, kept_groups, GROUP_SCORE == "top2"
        )
    key = _to_key(rank, remaining)
    if not SCORE_AFTER_TOP_K:
        weight = z if SCORE == "topk_softmax" else _score(z, real, SCORE)

    column = tl.arange(0, BLOCK_TOP_K)[None, None, :]
    ids = tl.zeros((z.shape[0], 1, BLOCK_TOP_K), tl.int32)
    picked = tl.zeros_like(ids)
    for choice in range(top_k):
        best = token_max(key)
        winner = -token_max(tl.where(key == best, -expert, _EXCLUDED))
        pick = expert == winner
        if not SCORE_AFTER_TOP_K:
            if SCORE == "sparsemixer":
                weight = _sparsemixer_weight(z, pick & real, key != _EXCLUDED, jitter)
            best = token_max(
                tl.where(pick & real, _flip_negatives(weight.to(tl.int32, bitcast=True)), _EXCLUDED)
            )
        ids, picked = tl.where(column == choice, winner, ids), tl.where(column == choice, best, picked)
        key = tl.where(pick, _EXCLUDED, key)

    weights, used = _from_key(picked), column < top_k
    if SCORE == "topk_softmax":
        weights = softmax(weights, used)
    elif SCORE_AFTER_TOP_K and SCORE == "softmax":
        highest = _from_key(token_max(_to_key(z, real)))
        weights = tl.where(used, exp_of_negative(weights - highest), 0.0)
        # Where the best logit is among the chosen, renormalizing cancels the softmax's own sum.
        if (renormalize == 0) | (GROUP_SCORE == "top2"):
            weights /= token_sum(tl.where(real, exp_of_negative(z - highest), 0.0))
    elif SCORE_AFTER_TOP_K:
        weights = tl.where(used, _score(weights, used, SCORE), 0.0)
    if SCORE_AFTER_TOP_K:  # the keys dropped NaN, but a NaN logit must show in the output
        is_nan = (real if SCORE == "softmax" else remaining & (key == _EXCLUDED)) & (z != z)
        weights = tl.where(token_max(is_nan.to(tl.int32)) > 0, float("nan"), weights)
    if renormalize:
        total = token_sum(weights)
        weights = tl.div_rn(weights, tl.where(total == 0, 1.0, tl.maximum(total, min_sum)))
    return ids, weights
