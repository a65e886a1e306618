"""The router's GEMM. Its logits stay in fp32."""

import torch
import triton.language as tl
from torch import Tensor

from moehunt.kernels.hopper import pdl_wait
from moehunt.kernels.launch import alignment, kernel, or_empty
from moehunt.kernels.tiles import Mainloop, Tiling, cdiv


@kernel
def _logits(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    tokens: int,
    experts: int,
    hidden: int,
    x_stride: int,
    has_bias: int,
    norm_eps: float,
    NORMED: tl.constexpr,
    ALIGN: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """out = x W^T + bias; if NORMED, x / sqrt(hidden (mean x^2 + eps)) replaces x."""
    pdl_wait()
    hidden, x_stride = hidden // ALIGN * ALIGN, x_stride // ALIGN * ALIGN
    token = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    expert = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    squares = tl.zeros((BLOCK_M, 1), tl.float32)
    for start in range(0, hidden, BLOCK_K):
        k = start + tl.arange(0, BLOCK_K)[None, :]
        rows = tl.load(x + token * x_stride + k, mask=(token < tokens) & (k < hidden), other=0.0)
        inside = (expert[:, None] < experts) & (k < hidden)
        w = tl.load(weight + expert[:, None] * hidden + k, mask=inside, other=0.0)
        total = tl.dot(rows.to(w.dtype), w.T, total, input_precision="ieee")
        if NORMED:
            squares += tl.sum(rows.to(tl.float32) * rows.to(tl.float32), 1, keep_dims=True)
    if NORMED:
        total /= tl.sqrt_rn(squares + hidden * norm_eps)
    if has_bias:
        total += tl.load(bias + expert, mask=expert < experts, other=0.0)[None, :]
    tl.store(
        out + token * experts + expert[None, :], total, mask=(token < tokens) & (expert[None, :] < experts)
    )


def logits(
    x: Tensor, weight: Tensor, tiling: Tiling, bias: Tensor | None = None, norm_eps: float | None = None
) -> Tensor:
    """fp32 [tokens, experts]. `weight` is contiguous, and in fp32 or x's dtype."""
    (tokens, hidden), experts = x.shape, weight.shape[0]
    out = torch.empty((tokens, experts), dtype=torch.float32, device=x.device)
    if tokens == 0:
        return out
    align = alignment(hidden, x.stride(0))
    loop: Mainloop = (
        "16bit" if weight.element_size() == 2 and align > 1 and x.data_ptr() % 16 == 0 else "scalar"
    )
    tile = tiling.logits(loop, tokens, experts, hidden)
    _logits[(cdiv(tokens, tile.block_m), cdiv(experts, tile.block_n))](
        x,
        weight,
        or_empty(bias, x.device),
        out,
        tokens=tokens,
        experts=experts,
        hidden=hidden,
        x_stride=x.stride(0),
        has_bias=int(bias is not None),
        norm_eps=float(norm_eps or 0.0),
        NORMED=norm_eps is not None,
        ALIGN=align,
        BLOCK_M=tile.block_m,
        BLOCK_N=tile.block_n,
        BLOCK_K=tile.block_k,
        num_warps=tile.warps,
        num_stages=tile.stages,
        **tiling.gpu.pdl_options,
    )
    return out
