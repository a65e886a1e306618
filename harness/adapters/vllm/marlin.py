"""vLLM's Marlin kernel, on integer weights repacked by vLLM's own functions."""

from inspect import signature
from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm import _custom_ops as ops
from vllm.model_executor.layers.fused_moe import activation as activations
from vllm.model_executor.layers.fused_moe.experts.marlin_moe import fused_marlin_moe
from vllm.model_executor.layers.quantization.utils import marlin_utils
from vllm.scalar_type import scalar_types

from moehunt.harness.adapters.declaring import HALVES, refusing, require
from moehunt.harness.adapters.prepared import once_per_weight
from moehunt.harness.adapters.vllm.common import in_vllm, options, require_gpu
from moehunt.harness.adapters.vllm.routing import route

# By bits, and whether there are zero points.
_TYPES = {(4, False): scalar_types.uint4b8, (4, True): scalar_types.uint4, (8, False): scalar_types.uint8b128}
_BLOCKS_PER_SM = 4  # as `fused_marlin_moe` takes when it makes the workspace
_TAKES_ORDER = "perm" in signature(ops.gptq_marlin_moe_repack).parameters
_TAKES_ACTIVATION_CONFIG = "activation_config" in signature(fused_marlin_moe).parameters


class _Packed(NamedTuple):
    weight: Tensor
    scale: Tensor
    zeros: Tensor | None
    bias: Tensor | None
    locks: Tensor  # the kernel leaves them at zero, so one set serves every call


@once_per_weight
def _repack(
    codes: Tensor, scale: Tensor, zeros: Tensor | None, bias: Tensor | None, bits: int, group: int | None
) -> _Packed:
    experts, rows, groups = scale.shape
    columns = codes.shape[2] * 8 // bits
    words = codes.view(torch.int32).mT.contiguous()  # as GPTQ stores them
    no_order = [words.new_empty(experts, 0)] * _TAKES_ORDER
    if zeros is not None:
        zeros = torch.stack(
            [marlin_utils.marlin_zero_points(each.T, groups, rows, bits) for each in zeros.int()]
        )
    return _Packed(
        ops.gptq_marlin_moe_repack(words, *no_order, columns, rows, bits),
        marlin_utils.marlin_moe_permute_scales(scale.mT.contiguous(), columns, rows, group or -1),
        zeros,
        None if bias is None else marlin_utils.marlin_permute_bias(bias),
        marlin_utils.marlin_make_workspace_new(codes.device, _BLOCKS_PER_SM),
    )


def _sum_slots(results: Tensor, output: Tensor, ids: Tensor, expert_map: Tensor | None) -> Tensor:
    """By vLLM's own kernel, as its layer does. Left to itself, `fused_marlin_moe` takes `torch.sum`."""
    ops.moe_sum(results, output, *(() if expert_map is None else (ids, expert_map)))
    return output


def _clamp(limit: float | None, alpha: float, beta: float) -> dict[str, Any]:
    if _TAKES_ACTIVATION_CONFIG:
        return {"activation_config": activations.ApplyMoEActivationConfig(limit, alpha, beta)}
    return {"clamp_limit": limit, "gemm1_alpha": alpha, "gemm1_beta": beta}


# Its split of K depends on a slot's row within its expert, and vLLM sorts the slots with atomics.
@in_vllm(
    atomics=True,
    dtype=HALVES,
    input_quant=None,
    group_size=[None, 32, 64, 128],
    hidden={"multiple_of": 128},
    intermediate={"multiple_of": 64},
)
def marlin(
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
    swiglu_limit: float | None,
    swiglu_alpha: float | None,
    swiglu_beta: float | None,
    w1_bias: Tensor | None,
    w2_bias: Tensor | None,
    apply_router_weight_on_input: bool,
    expert_map: Tensor | None,
) -> Tensor:
    require_gpu(hidden_states)
    kind = (weight_bits, w1_zp is not None)
    require(kind in _TYPES, "Marlin takes zero points only with 4 bits")
    require(swiglu_limit is None or activation == "silu", "vLLM clamps only SiLU")
    if swiglu_alpha is not None or swiglu_beta is not None:
        require(swiglu_limit is not None, "vLLM takes swiglu_alpha and swiglu_beta only with a limit")
        activation = "swigluoai_uninterleave"
    topk_weights, topk_ids = route(hidden_states, router_logits, (topk_weights, topk_ids), top_k, renormalize)
    with refusing("unsupported toolchain", "this vLLM's Marlin is PTX that needs a newer CUDA driver"):
        first = _repack(w1, w1_scale, w1_zp, w1_bias, weight_bits, group_size)
        second = _repack(w2, w2_scale, w2_zp, w2_bias, weight_bits, group_size)
        output: Tensor = fused_marlin_moe(
            hidden_states,
            w1=first.weight,
            w2=second.weight,
            bias1=first.bias,
            bias2=second.bias,
            w1_scale=first.scale,
            w2_scale=second.scale,
            w1_zeros=first.zeros,
            w2_zeros=second.zeros,
            topk_weights=topk_weights,
            topk_ids=topk_ids,
            moe_sum=_sum_slots,
            workspace=first.locks,
            quant_type_id=_TYPES[kind].id,
            **options(activation, apply_router_weight_on_input, expert_map),
            **_clamp(swiglu_limit, swiglu_alpha or 1.0, swiglu_beta or 0.0),
        )
    return output
