"""vLLM's router, and `fused_experts` on unquantized weights."""

from torch import Tensor
from vllm.model_executor.layers.fused_moe.config import biased_moe_quant_config

from moehunt.harness.adapters.declaring import require
from moehunt.harness.adapters.prepared import interleaved
from moehunt.harness.adapters.vllm.common import in_vllm, options, run_experts
from moehunt.harness.adapters.vllm.routing import route


@in_vllm(scoring_func=["softmax", "sigmoid", "sqrtsoftplus"], topk_ids_dtype=["int32", "int64"])
def unquantized(
    hidden_states: Tensor,
    w1: Tensor,
    w2: Tensor,
    router_logits: Tensor | None,
    top_k: int,
    topk_weights: Tensor,
    topk_ids: Tensor,
    renormalize: bool,
    scoring_func: str,
    num_expert_group: int | None,
    topk_group: int | None,
    e_score_correction_bias: Tensor | None,
    routed_scaling_factor: float,
    activation: str,
    swiglu_limit: float | None,
    w1_bias: Tensor | None,
    w2_bias: Tensor | None,
    apply_router_weight_on_input: bool,
    expert_map: Tensor | None,
) -> Tensor:
    require(swiglu_limit is None or activation == "silu", "vLLM clamps only SiLU")
    topk_weights, topk_ids = route(
        hidden_states,
        router_logits,
        (topk_weights, topk_ids),
        top_k,
        renormalize,
        scoring_func,
        num_expert_group,
        topk_group,
        e_score_correction_bias,
        routed_scaling_factor,
    )
    config = biased_moe_quant_config(w1_bias, w2_bias, gemm1_clamp_limit=swiglu_limit)
    keywords = options(activation, apply_router_weight_on_input, expert_map)
    return run_experts(hidden_states, w1, w2, topk_weights, topk_ids, config=config, **keywords)


@in_vllm(swiglu_limit=7.0, swiglu_alpha=1.702, swiglu_beta=1.0)
def swigluoai(
    hidden_states: Tensor,
    w1: Tensor,
    w2: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    w1_bias: Tensor | None,
    w2_bias: Tensor | None,
    expert_map: Tensor | None,
) -> Tensor:
    """gpt-oss's activation. Its constants are fixed in the kernel, which has gate and up alternate."""
    config = biased_moe_quant_config(None if w1_bias is None else interleaved(w1_bias), w2_bias)
    keywords = options("swigluoai", False, expert_map)
    return run_experts(hidden_states, interleaved(w1), w2, topk_weights, topk_ids, config=config, **keywords)
