"""vLLM's `fused_experts` on FP8 and integer weights."""

from inspect import signature
from typing import Any

from torch import Tensor
from vllm.model_executor.layers.fused_moe.config import (
    FusedMoEQuantConfig,
    int4_w4a16_moe_quant_config,
    int8_w8a16_moe_quant_config,
)
from vllm.model_executor.layers.fused_moe.fused_moe import fused_experts_impl

from moehunt.harness.adapters.declaring import HALVES, require
from moehunt.harness.adapters.prepared import paired_zeros, signed_codes
from moehunt.harness.adapters.vllm.common import in_vllm, options, run_experts
from moehunt.harness.adapters.vllm.routing import route

# Older releases have one switch for per-token inputs and per-channel weights.
_SEPARATE_SWITCHES = "per_out_ch_quant" in signature(fused_experts_impl).parameters


def _w8a8(name: str, **supports: Any) -> Any:
    def function(
        hidden_states: Tensor,
        w1: Tensor,
        w2: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        router_logits: Tensor | None,
        top_k: int,
        renormalize: bool,
        w1_scale: Tensor,
        w2_scale: Tensor,
        a1_scale: Tensor | None,
        a2_scale: Tensor | None,
        per_act_token: bool,
        activation: str,
        w1_bias: Tensor | None,
        w2_bias: Tensor | None,
        apply_router_weight_on_input: bool,
        expert_map: Tensor | None,
    ) -> Tensor:
        per_channel = max(w1_scale.shape[1], w2_scale.shape[1]) > 1
        require(
            _SEPARATE_SWITCHES or per_channel == per_act_token,
            "this vLLM pairs per-channel weights with per-token inputs, and with no others",
        )
        config = FusedMoEQuantConfig.make(
            w1.dtype,
            per_act_token_quant=per_act_token,
            per_out_ch_quant=per_channel,
            w1_scale=w1_scale,
            w2_scale=w2_scale,
            a1_scale=a1_scale,
            a2_scale=a2_scale,
            w1_bias=w1_bias,
            w2_bias=w2_bias,
        )
        keywords = options(activation, apply_router_weight_on_input, expert_map)
        choices = route(hidden_states, router_logits, (topk_weights, topk_ids), top_k, renormalize)
        return run_experts(hidden_states, w1, w2, *choices, config=config, **keywords)

    function.__name__ = name
    return in_vllm(weight_bits=8, **supports)(function)


fp8 = _w8a8("fp8")
int8 = _w8a8("int8", format="int", input_quant=["int8_token", "int8_static"])


# A block is also the kernel's tile: a power of two, and at least the 32 columns of an FP8 dot.
@in_vllm(
    weight_scales="block",
    input_quant="fp8_group",
    group_size=[32, 64, 128],
    hidden={"multiple_of": 32},
    intermediate={"multiple_of": 32},
    conventions=["power_of_two_scales"],  # wherever DeepGEMM is on, although these kernels are Triton's
)
def fp8_block(
    hidden_states: Tensor,
    w1: Tensor,
    w2: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    router_logits: Tensor | None,
    top_k: int,
    renormalize: bool,
    scoring_func: str,
    num_expert_group: int | None,
    topk_group: int | None,
    e_score_correction_bias: Tensor | None,
    routed_scaling_factor: float,
    w1_scale: Tensor,
    w2_scale: Tensor,
    block_shape: list[int],
    activation: str,
    w1_bias: Tensor | None,
    w2_bias: Tensor | None,
    apply_router_weight_on_input: bool,
    expert_map: Tensor | None,
) -> Tensor:
    whole_blocks = all(weight.shape[2] % block_shape[1] == 0 for weight in (w1, w2))
    require(whole_blocks, "vLLM quantizes inputs in whole blocks only")
    require(
        e_score_correction_bias is not None or (num_expert_group is None and routed_scaling_factor == 1),
        "with FP8 blocks, the adapter takes groups and a scaling factor only with a bias, as in DeepSeek-V3",
    )
    config = FusedMoEQuantConfig.make(
        w1.dtype,
        block_shape=block_shape,
        w1_scale=w1_scale,
        w2_scale=w2_scale,
        w1_bias=w1_bias,
        w2_bias=w2_bias,
    )
    keywords = options(activation, apply_router_weight_on_input, expert_map)
    choices = route(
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
    return run_experts(hidden_states, w1, w2, *choices, config=config, **keywords)


def _weight_only(name: str, **supports: Any) -> Any:
    def function(
        hidden_states: Tensor,
        w1: Tensor,
        w2: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        router_logits: Tensor | None,
        top_k: int,
        renormalize: bool,
        w1_scale: Tensor,
        w2_scale: Tensor,
        weight_bits: int,
        group_size: int | None,
        w1_zp: Tensor | None,
        w2_zp: Tensor | None,
        activation: str,
        apply_router_weight_on_input: bool,
        expert_map: Tensor | None,
    ) -> Tensor:
        if group_size is None:
            require(w1_zp is None, "vLLM takes zero points only with group scales")
            w1, w2 = signed_codes(w1), signed_codes(w2)
        if weight_bits == 4:
            w1_zp, w2_zp = paired_zeros(w1_zp), paired_zeros(w2_zp)
        make = int4_w4a16_moe_quant_config if weight_bits == 4 else int8_w8a16_moe_quant_config
        config = make(w1_scale, w2_scale, w1_zp, w2_zp, block_shape=group_size and [0, group_size])
        keywords = options(activation, apply_router_weight_on_input, expert_map)
        choices = route(hidden_states, router_logits, (topk_weights, topk_ids), top_k, renormalize)
        return run_experts(hidden_states, w1, w2, *choices, config=config, **keywords)

    function.__name__ = name
    return in_vllm(dtype=HALVES, input_quant=None, **supports)(function)


# With few tokens an expert, int4 goes to a CUDA kernel that adds the slices of K atomically.
int4_weights = _weight_only("int4_weights", weight_bits=4, weight_scales="group", atomics=True)
int8_weights = _weight_only("int8_weights", weight_bits=8)
