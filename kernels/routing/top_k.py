"""From logits to each token's experts and their weights.

Experts lie in blocks [tokens, groups, members], so that a group is a row and a token stays within one
warp. Without grouped routing the rows are merely runs of experts.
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

_OUT = tl.constexpr(-(2**31))  # the key of what cannot be chosen, which loses even to -inf


@triton.jit
def _flipped(bits: tl.tensor) -> tl.tensor:
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def _key(rank: tl.tensor, among: tl.tensor) -> tl.tensor:
    """Integers in the floats' order, with NaN as -inf. A warp finds their maximum in one instruction."""
    rank = tl.where(rank == rank, tl.where(rank == 0, 0.0, rank), MINUS_INF)
    return tl.where(among, _flipped(rank.to(tl.int32, bitcast=True)), _OUT)


@triton.jit
def _rank(key: tl.tensor) -> tl.tensor:
    return _flipped(key).to(tl.float32, bitcast=True)


@triton.jit
def _in_best_groups(key: tl.tensor, real_group: tl.tensor, kept_groups: int, TOP2: tl.constexpr) -> tl.tensor:
    """Which groups are the `kept_groups` with the best member, or with the best sum of two."""
    group = tl.arange(0, key.shape[1])[None, :, None]
    best = tl.max(key, 2, keep_dims=True)
    if TOP2:
        member = tl.arange(0, key.shape[2])[None, None, :]
        leader = tl.min(tl.where(key == best, member, key.shape[2]), 2, keep_dims=True)
        second = tl.max(tl.where(member == leader, _OUT, key), 2, keep_dims=True)
        best = _key(_rank(best) + _rank(second), real_group)
    for _ in range(kept_groups):
        winner = tl.min(
            tl.where(best == tl.max(best, 1, keep_dims=True), group, key.shape[1]), 1, keep_dims=True
        )
        best = tl.where(group == winner, _OUT, best)
    return best == _OUT


@triton.jit
def _sparsemixer_share(z: tl.tensor, pick: tl.tensor, remaining: tl.tensor, jitter: float) -> tl.tensor:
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
    CHOICES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """ids = top-k of (score + bias) within the best groups, best first; weights = the unbiased scores.

    Both are [tokens, 1, CHOICES]. The third result says which experts were chosen.
    """
    # Logits are in the order of the scores, and still distinct where those saturate. So without a bias
    # it is enough to compute the scores of the chosen experts.
    LATE: tl.constexpr = bias is None and SCORE != "sparsemixer"
    rank = z if bias is None else _score(z, real, SCORE) + bias
    remaining = real
    if GROUP_SCORE is not None:
        member_rank = _score(z, real, SCORE) if GROUP_SCORE == "top2" and bias is None else rank
        real_group = tl.arange(0, z.shape[1])[None, :, None] < groups
        remaining &= _in_best_groups(_key(member_rank, real), real_group, kept_groups, GROUP_SCORE == "top2")
    key = _key(rank, remaining)
    if not LATE:
        weight = z if SCORE == "topk_softmax" else _score(z, real, SCORE)

    column = tl.arange(0, CHOICES)[None, None, :]
    ids = tl.zeros((z.shape[0], 1, CHOICES), tl.int32)
    picked = tl.zeros_like(ids)
    for choice in range(top_k):
        best = token_max(key)
        winner = -token_max(tl.where(key == best, -expert, _OUT))
        pick = expert == winner
        if not LATE:
            if SCORE == "sparsemixer":
                weight = _sparsemixer_share(z, pick & real, key != _OUT, jitter)
            best = token_max(tl.where(pick & real, _flipped(weight.to(tl.int32, bitcast=True)), _OUT))
        ids, picked = tl.where(column == choice, winner, ids), tl.where(column == choice, best, picked)
        key = tl.where(pick, _OUT, key)

    weights, used = _rank(picked), column < top_k
    if SCORE == "topk_softmax":
        weights = softmax(weights, used)
    elif LATE and SCORE == "softmax":
        highest = _rank(token_max(_key(z, real)))
        weights = tl.where(used, exp_of_negative(weights - highest), 0.0)
        # Where the best logit is among the chosen, renormalizing cancels the softmax's own sum.
        if (renormalize == 0) | (GROUP_SCORE == "top2"):
            weights /= token_sum(tl.where(real, exp_of_negative(z - highest), 0.0))
    elif LATE:
        weights = tl.where(used, _score(weights, used, SCORE), 0.0)
    chosen = remaining & (key == _OUT)
    if LATE:  # keys have no NaN, and a broken router must show in the output
        spoilt = (real if SCORE == "softmax" else chosen) & (z != z)
        weights = tl.where(token_max(spoilt.to(tl.int32)) > 0, float("nan"), weights)
    if renormalize:
        total = token_sum(weights)
        weights = tl.div_rn(weights, tl.where(total == 0, 1.0, tl.maximum(total, min_sum)))
    return ids, weights, chosen
