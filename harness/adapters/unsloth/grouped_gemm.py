"""The `unsloth` target: a layer around Unsloth's Triton grouped GEMM, called as its MoE models call it."""

import os
from typing import Any

import torch
from torch import Tensor

from moehunt.harness.adapters.autotuning import AUTOTUNE
from moehunt.harness.adapters.declaring import HALVES, supporting
from moehunt.harness.adapters.unsloth.package import make_importable

make_importable()
os.environ.setdefault("UNSLOTH_MOE_DISABLE_AUTOTUNE", "0" if AUTOTUNE else "1")

from unsloth.kernels.moe.autotune_cache import get_or_autotune_moe_kernels  # noqa: E402
from unsloth.kernels.moe.grouped_gemm.interface import grouped_gemm  # noqa: E402
from unsloth.kernels.moe.grouped_gemm.reference.moe_ops import get_routing_indices  # noqa: E402


def _tiles(w: Tensor, top_k: int) -> dict[str, Any]:
    """Its choice for this matrix. It doubles the size that it is given for the rows."""
    experts, rows, columns = w.shape
    configs = get_or_autotune_moe_kernels(experts, columns, rows // 2, top_k, w.dtype)
    return dict(
        zip(("kernel_config_fwd", "kernel_config_bwd_dX", "kernel_config_bwd_dW"), configs, strict=True)
    )


# Unsloth itself takes another path for other widths.
@supporting(dtype=HALVES, hidden={"multiple_of": 16}, intermediate={"multiple_of": 16}, tokens={"min": 1})
def experts(hidden_states: Tensor, w1: Tensor, w2: Tensor, topk_weights: Tensor, topk_ids: Tensor) -> Tensor:
    """The first GEMM gathers its rows, and the second scatters its own."""
    top_k = topk_ids.shape[1]
    sizes, order = get_routing_indices(topk_ids.long().contiguous(), len(w1))
    both = grouped_gemm(hidden_states, w1, sizes, top_k, order, permute_x=True, **_tiles(w1, top_k))
    gate, up = both.chunk(2, dim=1)
    inner = torch.nn.functional.silu(gate) * up
    results: Tensor = grouped_gemm(
        inner, w2, sizes, top_k, order, permute_y=True, is_first_gemm=False, **_tiles(w2, top_k)
    )
    return (results.view(*topk_ids.shape, -1) * topk_weights[..., None]).sum(1).to(hidden_states.dtype)
