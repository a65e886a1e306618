"""The router's backward pass: from the gradient of the selected experts' weights to that of the logits.

The selection itself has no gradient, so the selection bias and the groups play no part here.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moehunt.cases.spec import Routing
from moehunt.kernels.launch import kernel
from moehunt.kernels.routing.scores import sigmoid, softmax, sqrt_softplus, token_sum
from moehunt.kernels.routing.top_k import _sparsemixer_weight
from moehunt.kernels.tiles import Tiling, cdiv, next_power_of_2


@triton.jit
def _log_score_slope(z: tl.tensor, SCORE: tl.constexpr) -> tl.tensor:
    """d log(score) / dz, for a score that depends on its own logit alone."""
    if SCORE == "sigmoid":
        slope = sigmoid(-z)
    else:
        z = tl.where(z < -20.0, -20.0, z)  # the slope is 1/2 from here down, where both terms underflow
        root = sqrt_softplus(z)
        slope = 0.5 * sigmoid(z) / (root * root)
    return slope


@kernel
def _logits_grad(
    logits: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    grad_weights: tl.tensor,
    out: tl.tensor,
    tokens: int,
    experts: int,
    logits_stride: int,
    top_k: int,
    normalized: int,
    jitter: float,
    SCORE: tl.constexpr,
    TOKENS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """Goes through the log of each selected score, which needs no division by a score or by their sum."""
    token = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None, None]
    expert = tl.arange(0, LANES)[None, None, :]
    live, real = token < tokens, expert < experts
    z = tl.load(logits + token * logits_stride + expert, mask=live & real, other=0.0).to(tl.float32)
    mean = tl.zeros((TOKENS, 1, 1), tl.float32)
    if normalized:
        for choice in range(top_k):
            slot = token * top_k + choice
            mean += tl.load(weights + slot, mask=live, other=0.0) * tl.load(
                grad_weights + slot, mask=live, other=0.0
            )

    grad, chosen = tl.zeros(z.shape, tl.float32), tl.zeros(z.shape, tl.int1)
    for choice in range(top_k):
        slot = token * top_k + choice
        pick = expert == tl.load(ids + slot, mask=live, other=0)
        weight = tl.load(weights + slot, mask=live, other=0.0)
        grad_log_score = weight * (tl.load(grad_weights + slot, mask=live, other=0.0) - mean)
        grad += tl.where(pick, grad_log_score, 0.0)
        if SCORE == "sparsemixer":
            grad -= grad_log_score * _sparsemixer_weight(z, pick, real & ~chosen, jitter)
        chosen |= pick
    if SCORE == "sigmoid" or SCORE == "sqrtsoftplus":
        grad = tl.where(chosen, grad * _log_score_slope(z, SCORE), 0.0)
    elif SCORE == "softmax":  # noqa: SIM102 (only the outer condition is known at compile time)
        if normalized == 0:  # else the softmax's own sum cancels
            grad -= softmax(z, real) * token_sum(grad)
    tl.store(out + token * experts + expert, grad.to(out.dtype.element_ty), mask=live & real)


def logits_grad(
    logits: Tensor, ids: Tensor, weights: Tensor, grad_weights: Tensor, routing: Routing, tiling: Tiling
) -> Tensor:
    """`ids` and `weights` are the router's results without the scaling factor. All three are contiguous."""
    (tokens, experts), lanes = logits.shape, next_power_of_2(logits.shape[1], minimum=32)
    out = torch.empty(logits.shape, dtype=logits.dtype, device=logits.device)
    per_program = tiling.rows_per_program(tokens, lanes, elements_on_gpu=4 * lanes)
    _logits_grad[(cdiv(tokens, per_program),)](
        logits,
        ids,
        weights,
        grad_weights,
        out,
        tokens=tokens,
        experts=experts,
        logits_stride=logits.stride(0),
        top_k=routing.top_k,
        normalized=int(routing.renormalize or routing.score == "topk_softmax"),
        jitter=float(routing.jitter),
        SCORE=routing.score,
        TOKENS=per_program,
        LANES=lanes,
    )
    return out
