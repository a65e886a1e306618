"""The `sglang` target: SGLang's router and Triton experts, one function for each kind of weights."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from moehunt.harness.adapters.declaring import HALVES, require, supporting
from moehunt.harness.adapters.prepared import paired_zeros, signed_codes
from moehunt.harness.adapters.sglang.calls import route, run_experts

_takes = partial(
    supporting,
    backward=False,
    contiguous=True,  # asserted
    tokens={"min": 1},  # its models skip the kernels without tokens
    empty_slots=False,  # -1 comes only from an expert_map, or in padding that is thrown away
    intermediate={"multiple_of": 8},  # its activation kernel asks for whole 16 bytes
)
_quantized = partial(_takes, dtype=HALVES, hidden={"multiple_of": 8})


@_takes(scoring_func=["softmax", "sigmoid", "sqrtsoftplus"], swiglu_limit=[None, 10.0])  # 10 is asserted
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
    can_clamp = activation == "silu" and hidden_states.dtype == torch.bfloat16 and hidden_states.is_cuda
    require(swiglu_limit is None or can_clamp, "SGLang clamps only SiLU, in bf16, on a GPU")
    require(
        routed_scaling_factor == 1 or not apply_router_weight_on_input,
        "SGLang's scaling factor multiplies the sum, which differs once the weights scale the input",
    )
    if router_logits is not None:
        scores = (scoring_func, num_expert_group, topk_group, e_score_correction_bias)
        topk_weights, topk_ids = route(hidden_states, router_logits, top_k, renormalize, *scores)
    runner = {
        "routed_scaling_factor": routed_scaling_factor,
        "swiglu_limit": swiglu_limit,
        "apply_router_weight_on_input": apply_router_weight_on_input,
    }
    tensors = (hidden_states, w1, w2, topk_weights, topk_ids, expert_map)
    return run_experts(*tensors, activation, runner, b1=w1_bias, b2=w2_bias)


@_takes(dtype=HALVES, swiglu_limit=[1.5, 7.0], swiglu_alpha=1.702, swiglu_beta=1.0)
def swigluoai(
    hidden_states: Tensor,
    w1: Tensor,
    w2: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    swiglu_limit: float,
    swiglu_alpha: float,
    w1_bias: Tensor | None,
    w2_bias: Tensor | None,
    expert_map: Tensor | None,
) -> Tensor:
    """gpt-oss's activation."""
    runner = {"gemm1_alpha": swiglu_alpha, "gemm1_clamp_limit": swiglu_limit, "gate_up_interleaved": False}
    tensors = (hidden_states, w1, w2, topk_weights, topk_ids, expert_map)
    return run_experts(*tensors, "silu", runner, b1=w1_bias, b2=w2_bias)


def _w8a8(name: str, **supports: Any) -> Any:
    def function(
        hidden_states: Tensor,
        w1: Tensor,
        w2: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        w1_scale: Tensor,
        w2_scale: Tensor,
        a1_scale: Tensor | None,
        a2_scale: Tensor | None,
        per_act_token: bool,
        block_shape: list[int] | None,
        activation: str,
        w1_bias: Tensor | None,
        w2_bias: Tensor | None,
        apply_router_weight_on_input: bool,
        expert_map: Tensor | None,
    ) -> Tensor:
        per_channel = block_shape is None and w2_scale.shape[1] > 1
        if block_shape is not None:
            require(hidden_states.shape[1] % block_shape[1] == 0, "SGLang quantizes inputs in whole blocks")
            require(w2.shape[2] % block_shape[1] == 0, "SGLang quantizes inputs in whole blocks")
        elif w1.dtype != torch.int8:
            require(hidden_states.is_cuda, "without blocks, SGLang quantizes to FP8 only on a GPU")
        require(
            a1_scale is not None or per_channel == per_act_token,
            "SGLang pairs per-channel weights with per-token or static inputs, and the others with neither",
        )
        return run_experts(
            *(hidden_states, w1, w2, topk_weights, topk_ids, expert_map, activation),
            {"apply_router_weight_on_input": apply_router_weight_on_input},
            use_fp8_w8a8=w1.dtype != torch.int8,
            use_int8_w8a8=w1.dtype == torch.int8,
            per_channel_quant=per_channel,
            block_shape=block_shape and list(block_shape),
            w1_scale=w1_scale,
            w2_scale=w2_scale,
            a1_scale=a1_scale,
            a2_scale=a2_scale,
            b1=w1_bias,
            b2=w2_bias,
        )

    function.__name__ = name
    return _quantized(weight_bits=8, **supports)(function)


fp8 = _w8a8("fp8", weight_scales=["tensor", "channel"])
# A block is also the kernel's tile: a power of two, and at least the 32 columns of an FP8 dot.
fp8_block = _w8a8(
    "fp8_block",
    weight_scales="block",
    group_size=[32, 64, 128],
    hidden={"multiple_of": 32},
    intermediate={"multiple_of": 32},
)
int8 = _w8a8("int8", format="int", weight_scales="channel", input_quant="int8_token")


@_quantized(input_quant=None)
def integer_weights(
    hidden_states: Tensor,
    w1: Tensor,
    w2: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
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
        require(weight_bits == 8 and w1_zp is None, "SGLang takes 4 bits and zero points only with groups")
        w1, w2 = signed_codes(w1), signed_codes(w2)
    if weight_bits == 4:
        w1_zp, w2_zp = paired_zeros(w1_zp), paired_zeros(w2_zp)
    return run_experts(
        *(hidden_states, w1, w2, topk_weights, topk_ids, expert_map, activation),
        {"apply_router_weight_on_input": apply_router_weight_on_input},
        use_int4_w4a16=weight_bits == 4,
        use_int8_w8a16=weight_bits == 8,
        block_shape=group_size and [0, group_size],
        w1_scale=w1_scale,
        w2_scale=w2_scale,
        w1_zp=w1_zp,
        w2_zp=w2_zp,
    )


ENTRIES = (unquantized, swigluoai, fp8, fp8_block, int8, integer_weights)
