"""The `vllm-deepgemm` target: DeepGEMM's grouped GEMMs between vLLM's permute and unpermute."""

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe import deep_gemm_utils
from vllm.model_executor.layers.fused_moe.config import fp8_w8a8_moe_quant_config
from vllm.model_executor.layers.fused_moe.experts.deep_gemm_moe import DeepGemmExperts
from vllm.utils import deep_gemm

from moehunt.harness.adapters.declaring import not_run
from moehunt.harness.adapters.vllm_backends.layer import FP8_BLOCK, LIMITS, Modular, Routed, require_hopper


def _require_deep_gemm() -> None:
    require_hopper()
    if not deep_gemm.is_deep_gemm_supported():
        raise not_run("vLLM has turned DeepGEMM off; it needs nvcc 12.9 or newer")


class Fp8Block(Modular):
    """At every size, although vLLM hands fewer than 128 tokens, and narrow experts, to its Triton kernel."""

    supports = LIMITS | FP8_BLOCK

    def __init__(
        self,
        w1: Tensor,
        w2: Tensor,
        w1_scale: Tensor,
        w2_scale: Tensor,
        block_shape: list[int],
        top_k: int,
        renormalize: bool,
    ) -> None:
        _require_deep_gemm()
        super().__init__(w1, w2, top_k, renormalize)
        quantization = fp8_w8a8_moe_quant_config(w1_scale, w2_scale, block_shape=list(block_shape))
        self._use(DeepGemmExperts(self.moe_config, quantization), w1, w2)


class Bf16(Routed):
    """vLLM has no such backend. These are the steps of its FP8 one, without the quantizers."""

    supports = LIMITS

    def __init__(self, w1: Tensor, w2: Tensor, top_k: int, renormalize: bool) -> None:
        _require_deep_gemm()
        super().__init__(top_k, renormalize)
        self._w1, self._w2 = w1, w2
        self._gemm = deep_gemm._import_deep_gemm().m_grouped_bf16_gemm_nt_contiguous

    def _experts(self, hidden_states: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
        (tokens, hidden), (experts, _, intermediate) = hidden_states.shape, self._w2.shape
        rows, _, ends, row_of_slot, alignment = deep_gemm_utils.deepgemm_moe_permute(
            hidden_states,
            weights.new_empty(tokens, 1),  # it also moves scales: as few as it takes, and never read
            ids,
            experts,
            expert_map=None,
            expert_tokens_meta=None,
            block_size=hidden,
            use_psum_layout=True,
        )
        gate_up, inner = (rows.new_empty(len(rows), width) for width in (2 * intermediate, intermediate))
        with deep_gemm.mk_alignment_scope(alignment):
            self._gemm(rows, self._w1, gate_up, ends, use_psum_layout=True)
            torch.ops._C.silu_and_mul(inner, gate_up)
            self._gemm(inner, self._w2, rows, ends, use_psum_layout=True)
        output = torch.empty_like(hidden_states)
        deep_gemm_utils.deepgemm_unpermute_and_reduce(rows, ids, weights, row_of_slot, None, output)
        return output


ENTRIES = (Bf16, Fp8Block)
