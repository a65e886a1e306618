"""From a row for each slot back to a row for each token."""

import torch
import triton.language as tl
from torch import Tensor

from moehunt.kernels.launch import alignment, kernel, or_empty
from moehunt.kernels.scores import sigmoid
from moehunt.kernels.sort import Plan
from moehunt.kernels.tiles import Tiling, cdiv


@kernel
def _combine(
    y: tl.tensor,
    slot_experts: tl.tensor,
    slot_weights: tl.tensor,
    shared: tl.tensor,
    shared_logits: tl.tensor,
    out: tl.tensor,
    tokens: int,
    width: int,
    top_k: int,
    routed: int,
    weighted: int,
    has_shared: int,
    has_shared_gate: int,
    ALIGN: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """out[token] = sum of weight * y over its slots, in their order, + sigmoid(logit) * shared[token]."""
    width = width // ALIGN * ALIGN
    token = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    live = token < tokens
    inside = live & (column < width)
    total = tl.zeros((TOKENS, COLUMNS), tl.float32)
    for choice in tl.range(0, top_k, loop_unroll_factor=4):
        slot = token * top_k + choice
        written = tl.load(slot_experts + slot, mask=live & (routed != 0), other=0) >= 0
        weight = tl.load(slot_weights + slot, mask=live & (weighted != 0), other=1.0)
        total += weight * tl.load(y + slot * width + column, mask=inside & written, other=0.0).to(tl.float32)
    if has_shared:
        extra = tl.load(shared + token * width + column, mask=inside, other=0.0).to(tl.float32)
        if has_shared_gate:
            extra *= sigmoid(tl.load(shared_logits + token, mask=live, other=0.0))
        total += extra
    tl.store(out + token * width + column, total.to(out.dtype.element_ty), mask=inside)


def combine(
    y: Tensor,
    plan: Plan | None,
    out: Tensor,
    tiling: Tiling,
    *,
    weighted: bool = False,
    shared: Tensor | None = None,
    shared_logits: Tensor | None = None,
) -> Tensor:
    """Fill `out` [tokens, width]. Without a plan `y` has one row for each token, or no rows at all."""
    (tokens, width), device = out.shape, out.device
    per_program, columns = tiling.block(tokens, width, on_card=(4, 256))
    _combine[(cdiv(tokens, per_program), cdiv(width, columns))](
        y,
        or_empty(None if plan is None else plan.experts, device, torch.int32),
        or_empty(None if plan is None else plan.weights, device),
        or_empty(shared, device, y.dtype),
        or_empty(shared_logits, device),
        out,
        tokens=tokens,
        width=width,
        top_k=len(y) // tokens,
        routed=int(plan is not None),
        weighted=int(plan is not None and weighted),
        has_shared=int(shared is not None),
        has_shared_gate=int(shared_logits is not None),
        ALIGN=alignment(width),
        TOKENS=per_program,
        COLUMNS=columns,
    )
    return out
