"""The `vllm-cutlass` target: vLLM's CUTLASS grouped GEMM, on FP8 with a scale for each channel and token."""

from torch import Tensor
from vllm.model_executor.layers.fused_moe.config import fp8_w8a8_moe_quant_config
from vllm.model_executor.layers.fused_moe.experts.cutlass_moe import CutlassExpertsFp8

from moehunt.harness.adapters.vllm_backends.layer import FP8_CHANNEL, LIMITS, Modular, require_hopper


class Fp8Channel(Modular):
    supports = LIMITS | FP8_CHANNEL

    def __init__(
        self,
        w1: Tensor,
        w2: Tensor,
        w1_scale: Tensor,
        w2_scale: Tensor,
        per_act_token: bool,
        top_k: int,
        renormalize: bool,
    ) -> None:
        require_hopper()
        super().__init__(w1, w2, top_k, renormalize)
        quantization = fp8_w8a8_moe_quant_config(
            w1_scale, w2_scale, per_act_token_quant=per_act_token, per_out_ch_quant=True
        )
        self._use(CutlassExpertsFp8(self.moe_config, quantization), w1, w2)
