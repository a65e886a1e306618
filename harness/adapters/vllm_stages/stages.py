"""The `vllm-stages` target: each of vLLM's kernels around the GEMMs, by itself."""

import torch
from torch import Tensor
from vllm import _custom_ops as ops
from vllm.model_executor.layers.fused_moe.activation import (
    ApplyMoEActivationConfig,
    MoEActivation,
    apply_moe_activation,
)
from vllm.model_executor.layers.fused_moe.moe_align_block_size import moe_align_block_size
from vllm.model_executor.layers.fused_moe.moe_fused_mul_sum import moe_fused_mul_sum
from vllm.model_executor.layers.fused_moe.moe_permute_unpermute import moe_permute
from vllm.model_executor.layers.quantization.utils import fp8_utils

from moehunt.harness.adapters.declaring import HALVES, require, supporting
from moehunt.harness.adapters.vllm.common import require_gpu
from moehunt.harness.adapters.vllm.routing import route

_TOKENS = {"min": 1}  # vLLM's layer returns before the kernels, which would launch an empty grid
_DENSE = {"tokens": _TOKENS, "contiguous": True}  # the CUDA kernels take no strides
_IDS = {"topk_ids_dtype": ["int32", "int64"], "repeated_ids": [False, True]}
_ROWS = {"claims": ["independent_tokens", "token_order"]}


@supporting(**_DENSE, **_ROWS, scoring_func=["softmax", "sigmoid", "sqrtsoftplus"])
def router(
    router_logits: Tensor,
    top_k: int,
    renormalize: bool,
    scoring_func: str,
    num_expert_group: int | None,
    topk_group: int | None,
    e_score_correction_bias: Tensor | None,
    routed_scaling_factor: float,
) -> tuple[Tensor, Tensor]:
    """The logits stand in for the hidden states, of which a router reads only the length and the device."""
    options = num_expert_group, topk_group, e_score_correction_bias, routed_scaling_factor
    unused = router_logits, router_logits
    return route(router_logits, router_logits, unused, top_k, renormalize, scoring_func, *options)


@supporting(
    **_IDS,
    tokens=_TOKENS,
    experts={"max": 992},  # it pads them to 32, and wants fewer than 1,024
    knobs={"pad_sorted_ids": [False, True], "ignore_invalid_experts": [False, True]},
)
def align(
    topk_ids: Tensor,
    num_experts: int,
    block_size: int,
    expert_map: Tensor | None,
    pad_sorted_ids: bool,
    ignore_invalid_experts: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    require_gpu(topk_ids)
    result: tuple[Tensor, Tensor, Tensor] = moe_align_block_size(
        topk_ids, block_size, num_experts, expert_map, pad_sorted_ids, ignore_invalid_experts
    )
    return result


@supporting(**_DENSE, **_IDS, hidden={"multiple_of": 8})  # it asserts rows of whole 16 bytes
def permute(hidden_states: Tensor, topk_ids: Tensor, num_experts: int) -> tuple[Tensor, Tensor, Tensor]:
    require_gpu(hidden_states)
    permuted, _, offsets, row_of_slot, _ = moe_permute(hidden_states, None, topk_ids, num_experts)
    return permuted, row_of_slot.view(topk_ids.shape), offsets.diff()


def _activated(kind: MoEActivation, gate_up: Tensor, masked: bool, **config: float | None) -> Tensor:
    """`masked` takes the kernel for a batch whose length is on the GPU."""
    require_gpu(gate_up)
    out = gate_up.new_empty(len(gate_up), gate_up.shape[1] // (2 if kind.is_gated else 1))
    counts = gate_up.new_full([1], len(gate_up), dtype=torch.int32) if masked else None
    settings = ApplyMoEActivationConfig(**config)
    apply_moe_activation(kind, out, gate_up, activation_config=settings, valid_token_counts=counts)
    return out


@supporting(**_DENSE, **_ROWS, activation=["silu", "gelu", "gelu_tanh"], knobs={"masked": [False, True]})
def gated(
    gate_up: Tensor,
    activation: str,
    swiglu_limit: float | None,
    swiglu_alpha: float | None,
    swiglu_beta: float | None,
    masked: bool,
) -> Tensor:
    require(swiglu_limit is None or activation == "silu", "vLLM clamps only SiLU")
    if swiglu_alpha is None and swiglu_beta is None:
        return _activated(MoEActivation(activation), gate_up, masked, clamp_limit=swiglu_limit)
    require(swiglu_limit is not None, "vLLM takes alpha and beta only with a limit")
    config = {"clamp_limit": swiglu_limit, "alpha": swiglu_alpha or 1.0, "beta": swiglu_beta or 0.0}
    return _activated(MoEActivation.SWIGLUOAI_UNINTERLEAVE, gate_up, masked, **config)


@supporting(**_DENSE, activation="relu2", inplace=True, knobs={"masked": [False, True]})
def relu2(gate_up: Tensor, masked: bool) -> Tensor:
    return _activated(MoEActivation.RELU2_NO_MUL, gate_up, masked)


@supporting(**_DENSE, **_ROWS, dtype=HALVES, quant_group_size=[128, 64])
def silu_quantized(gate_up: Tensor, quant_group_size: int) -> tuple[Tensor, Tensor]:
    require_gpu(gate_up)
    codes, scales = ops.silu_and_mul_per_block_quant(gate_up, quant_group_size, torch.float8_e4m3fn)
    return codes, scales


@supporting(tokens={"min": 128, "multiple_of": 128}, contiguous=True, quant_group_size=128)
def silu_quantized_for_deepgemm(
    gate_up: Tensor,
    quant_group_size: int,
    swiglu_limit: float | None,
    swiglu_alpha: float | None,
    swiglu_beta: float | None,
) -> tuple[Tensor, Tensor]:
    require_gpu(gate_up)
    codes, scales = fp8_utils.silu_mul_per_token_group_quant_fp8_colmajor(
        gate_up,
        use_ue8m0=False,
        clamp_limit=swiglu_limit,
        group_size=quant_group_size,
        alpha=swiglu_alpha or 1.0,
        beta=swiglu_beta or 0.0,
    )
    return codes, scales


@supporting(**_ROWS, tokens=_TOKENS, knobs={"scale_order": ["rows", "columns", "aligned columns"]})
def quantize(x: Tensor, quant_group_size: int, scale_order: str) -> tuple[Tensor, Tensor]:
    """Padded rows take a Triton kernel, and the others a CUDA one."""
    require_gpu(x)
    codes, scales = fp8_utils.per_token_group_quant_fp8(
        x,
        quant_group_size,
        column_major_scales=scale_order != "rows",
        tma_aligned_scales=scale_order == "aligned columns",
        use_ue8m0=False,
    )
    return codes, scales


@supporting(tokens=_TOKENS)
def fused_mul_sum(expert_outputs: Tensor, topk_weights: Tensor) -> Tensor:
    require_gpu(expert_outputs)
    out: Tensor = moe_fused_mul_sum(expert_outputs, topk_weights)
    return out


@supporting(**_IDS, **_ROWS, tokens=_TOKENS, topk_weights_dtype=["fp32", *HALVES])
def fused_mul_sum_with_ids(
    expert_outputs: Tensor, topk_weights: Tensor, topk_ids: Tensor, expert_map: Tensor | None
) -> Tensor:
    """By its own account it leaves a token with only empty slots unwritten, so the output starts as 0."""
    require_gpu(expert_outputs)
    out = torch.zeros_like(expert_outputs[:, 0], memory_format=torch.contiguous_format)
    moe_fused_mul_sum(expert_outputs, topk_weights, out, topk_ids, expert_map)
    return out


@supporting(**_IDS, **_ROWS, tokens=_TOKENS)
def moe_sum(
    expert_outputs: Tensor, topk_weights: Tensor, topk_ids: Tensor, expert_map: Tensor | None
) -> Tensor:
    """It takes rows that the GEMM has weighted, so torch weights them here."""
    require_gpu(expert_outputs)
    weighted = torch.mul(expert_outputs, topk_weights[:, :, None], out=torch.empty_like(expert_outputs))
    out = expert_outputs.new_empty(len(expert_outputs), expert_outputs.shape[2])
    ops.moe_sum(weighted, out, topk_ids, expert_map)
    return out


ENTRIES = (
    router,
    align,
    permute,
    gated,
    relu2,
    silu_quantized,
    silu_quantized_for_deepgemm,
    quantize,
    fused_mul_sum,
    fused_mul_sum_with_ids,
    moe_sum,
)
