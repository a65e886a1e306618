"""From logits to weights and ids, by the router that vLLM would pick for a model."""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.router.router_factory import create_fused_moe_router

from moehunt.harness.adapters.declaring import refusing, require
from moehunt.harness.adapters.vllm.common import require_gpu


def route(
    hidden_states: Tensor,
    logits: Tensor | None,
    given: tuple[Tensor, Tensor],
    top_k: int,
    renormalize: bool,
    scoring_func: str = "softmax",
    groups: int | None = None,
    kept_groups: int | None = None,
    bias: Tensor | None = None,
    scale: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """`given` are the weights and ids where there are no logits."""
    require_gpu(hidden_states)
    if logits is None:
        require(scale == 1, "only vLLM's router takes a routed_scaling_factor")
        return given
    require(
        scoring_func != "sqrtsoftplus" or (bias is not None and not groups),
        "vLLM routes by sqrtsoftplus only with a bias and without groups",
    )
    router = _router(logits.shape[1], top_k, renormalize, scoring_func, groups, kept_groups, bias, scale)
    if groups is None and bias is None:  # one CUDA kernel, so the eager time includes nothing extra
        return router.select_experts(hidden_states, logits)  # type: ignore[no-any-return]
    # grouped_topk is compiled for its first few settings only, so its bits would depend on earlier cases.
    with (
        torch.compiler.set_stance("force_eager"),
        refusing("Unsupported expert number", "vLLM's sqrtsoftplus router is built for a few expert counts"),
    ):
        return router.select_experts(hidden_states, logits)  # type: ignore[no-any-return]


@lru_cache(maxsize=1)  # a tensor hashes by its identity
def _router(
    experts: int,
    top_k: int,
    renormalize: bool,
    scoring_func: str,
    groups: int | None,
    kept_groups: int | None,
    bias: Tensor | None,
    scale: float,
) -> Any:
    return create_fused_moe_router(
        top_k=top_k,
        global_num_experts=experts,
        renormalize=renormalize,
        use_grouped_topk=groups is not None,
        num_expert_group=groups,
        topk_group=kept_groups,
        scoring_func=scoring_func,
        routed_scaling_factor=scale,
        e_score_correction_bias=bias,
    )
