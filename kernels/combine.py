"""The last launch: the weighted sum of each token's expert outputs, plus the shared expert."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from moehunt.kernels.hopper import pdl_wait
from moehunt.kernels.launch import TRITON_DTYPES, Rows, alignment, kernel, or_empty
from moehunt.kernels.routing.metadata import CombineInputs
from moehunt.kernels.routing.scores import sigmoid
from moehunt.kernels.tiles import Tiling, cdiv, next_power_of_2


class SharedExpert(NamedTuple):
    """What is added to the routed experts' sum: sigmoid(logits) * values, without the parts that are None."""

    values: Tensor | None = None  # [tokens, width]
    logits: Tensor | None = None  # fp32 [tokens, 1]

    def arguments(self, device: torch.device, dtype: torch.dtype) -> dict[str, Any]:
        """For a kernel that calls `add_shared`."""
        return {
            "shared": or_empty(self.values, device, dtype),
            "shared_logits": or_empty(self.logits, device),
            "has_shared": int(self.values is not None),
            "has_shared_gate": int(self.logits is not None),
        }


NO_SHARED_EXPERT = SharedExpert()


@triton.jit
def add_shared(
    total: tl.tensor,
    values: tl.tensor,
    logits: tl.tensor,
    inside: tl.tensor,
    live: tl.tensor,
    has_shared: int,
    has_shared_gate: int,
) -> tl.tensor:
    """`values` and `logits` are pointers, and `inside` and `live` their masks."""
    if has_shared:
        extra = tl.load(values, mask=inside, other=0.0).to(tl.float32)
        if has_shared_gate:
            extra *= sigmoid(tl.load(logits, mask=live, other=0.0))
        total += extra
    return total


@kernel
def _combine(
    y: tl.tensor,
    row_of_slot: tl.tensor,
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
    launch_dependents: int,
    DTYPE: tl.constexpr,
    SPLIT_K: tl.constexpr,
    BLOCK_TOP_K: tl.constexpr,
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
    for first in range(0, top_k, BLOCK_TOP_K):
        choice = first + tl.arange(0, BLOCK_TOP_K)[:, None, None]
        slot, live = token * top_k + choice, (token < tokens) & (choice < top_k)
        sorted_row = tl.where(
            routed != 0, tl.load(row_of_slot + slot, mask=live & (routed != 0), other=0), slot
        )
        weight = tl.load(slot_weights + slot, mask=live & (weighted != 0), other=1.0)
        pdl_wait(launch_dependents)  # the loads above are safe: the sort ended before the last GEMM began
        written = live & (sorted_row >= 0)
        result = tl.load(y + sorted_row * width + column, mask=inside & written, other=0.0)
        for k_split in tl.static_range(1, SPLIT_K):
            result += tl.load(
                y + (k_split * tokens * top_k + sorted_row) * width + column, mask=inside & written, other=0.0
            )
        total += tl.sum(weight * result.to(DTYPE).to(tl.float32), 0, keep_dims=True)
    pdl_wait(launch_dependents)
    values, logits = shared + token * width + column, shared_logits + token
    total = add_shared(total, values, logits, inside, token < tokens, has_shared, has_shared_gate)
    tl.store(out + token * width + column, total.to(out.dtype.element_ty), mask=inside)


def combine(
    y: Rows,
    metadata: CombineInputs | None,
    x: Tensor,
    out_dtype: torch.dtype,
    tiling: Tiling,
    *,
    weighted: bool = False,
    shared: SharedExpert = NO_SHARED_EXPERT,
) -> Tensor:
    """Sum `y` over each token's slots. `x` gives the result's shape and the layer's dtype.

    Without `metadata`, `y` has one row per token, or no rows if this rank has no experts. If `weighted`, each
    row is multiplied by its routing weight.
    """
    (tokens, width), device = x.shape, x.device
    out = torch.empty(x.shape, dtype=out_dtype, device=device)
    top_k = len(y) // tokens
    columns, warps = tiling.combine(tokens)
    choices = next_power_of_2(top_k, minimum=2, maximum=8)
    per_program, columns = tiling.block(tokens, width, on_gpu=(1, columns))
    _combine[(cdiv(tokens, per_program) * cdiv(width, columns),)](
        y.values,
        or_empty(None if metadata is None else metadata.row_of_slot, device, torch.int32),
        or_empty(None if metadata is None else metadata.weights, device),
        out=out,
        **shared.arguments(device, x.dtype),
        tokens=tokens,
        width=width,
        top_k=top_k,
        routed=int(metadata is not None),
        weighted=int(metadata is not None and weighted),
        launch_dependents=int(tiling.overlaps_launches),
        DTYPE=TRITON_DTYPES[x.dtype],
        SPLIT_K=y.split_k,
        BLOCK_TOP_K=choices,
        ALIGN=alignment(width),
        TOKENS=per_program,
        COLUMNS=columns,
        num_warps=warps,
        **tiling.gpu.pdl_options,
    )
    return out
