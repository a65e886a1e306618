"""From a row for each place back to a row for each token."""

import torch
import triton.language as tl
from torch import Tensor

from moehunt.kernels.hopper import await_inputs
from moehunt.kernels.launch import TRITON_DTYPES, alignment, kernel, or_empty
from moehunt.kernels.routing.metadata import Choices
from moehunt.kernels.routing.scores import sigmoid
from moehunt.kernels.rows import Rows
from moehunt.kernels.tiles import Tiling, cdiv, power_of_two


@kernel
def _combine(
    y: tl.tensor,
    places: tl.tensor,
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
    hand_on: int,
    DTYPE: tl.constexpr,
    PARTS: tl.constexpr,
    CHOICES: tl.constexpr,
    ALIGN: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """out[token] = sum of weight * y over its slots, in a fixed order, + sigmoid(logit) * shared[token]."""
    width = width // ALIGN * ALIGN
    blocks = (width + COLUMNS - 1) // COLUMNS
    token = (tl.program_id(0) // blocks).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[None, :, None]
    column = tl.program_id(0) % blocks * COLUMNS + tl.arange(0, COLUMNS)[None, None, :]
    inside = (token < tokens) & (column < width)
    total = tl.zeros((1, TOKENS, COLUMNS), tl.float32)
    for first in range(0, top_k, CHOICES):
        choice = first + tl.arange(0, CHOICES)[:, None, None]
        slot, live = token * top_k + choice, (token < tokens) & (choice < top_k)
        place = tl.where(routed != 0, tl.load(places + slot, mask=live & (routed != 0), other=0), slot)
        weight = tl.load(slot_weights + slot, mask=live & (weighted != 0), other=1.0)
        await_inputs(hand_on)  # the plan is older than the GEMM that may still be running
        written = live & (place >= 0)
        result = tl.load(y + place * width + column, mask=inside & written, other=0.0)
        for part in tl.static_range(1, PARTS):
            result += tl.load(
                y + (part * tokens * top_k + place) * width + column, mask=inside & written, other=0.0
            )
        total += tl.sum(weight * result.to(DTYPE).to(tl.float32), 0, keep_dims=True)
    await_inputs(hand_on)
    if has_shared:
        extra = tl.load(shared + token * width + column, mask=inside, other=0.0).to(tl.float32)
        if has_shared_gate:
            extra *= sigmoid(tl.load(shared_logits + token, mask=token < tokens, other=0.0))
        total += extra
    tl.store(out + token * width + column, total.to(out.dtype.element_ty), mask=inside)


def combine(
    y: Rows,
    plan: Choices | None,
    x: Tensor,
    out_dtype: torch.dtype,
    tiling: Tiling,
    *,
    weighted: bool = False,
    shared: Tensor | None = None,
    shared_logits: Tensor | None = None,
) -> Tensor:
    """The result has x's shape. Without a plan `y` has one row for each token, or no rows at all."""
    (tokens, width), device = x.shape, x.device
    out = torch.empty(x.shape, dtype=out_dtype, device=device)
    top_k = len(y) // tokens
    columns, warps = tiling.combine(tokens)
    choices = power_of_two(top_k, least=2, most=8)
    per_program, columns = tiling.block(tokens, width, on_card=(1, columns))
    _combine[(cdiv(tokens, per_program) * cdiv(width, columns),)](
        y.values,
        or_empty(None if plan is None else plan.places, device, torch.int32),
        or_empty(None if plan is None else plan.weights, device),
        or_empty(shared, device, x.dtype),
        or_empty(shared_logits, device),
        out,
        tokens=tokens,
        width=width,
        top_k=top_k,
        routed=int(plan is not None),
        weighted=int(plan is not None and weighted),
        has_shared=int(shared is not None),
        has_shared_gate=int(shared_logits is not None),
        hand_on=int(tiling.overlaps),
        DTYPE=TRITON_DTYPES[x.dtype],
        PARTS=y.parts,
        CHOICES=choices,
        ALIGN=alignment(width),
        TOKENS=per_program,
        COLUMNS=columns,
        num_warps=warps,
        **tiling.card.chained,
    )
    return out
