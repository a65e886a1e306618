"""vLLM's router in front of one backend's experts."""

from typing import Any

import torch
from torch import Tensor
from vllm.forward_context import ForwardContext, override_forward_context
from vllm.model_executor.layers.fused_moe import config
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEKernel
from vllm.model_executor.layers.fused_moe.prepare_finalize.no_dp_ep import (
    MoEPrepareAndFinalizeNoDPEPModular,
)
from vllm.model_executor.layers.fused_moe.router.fused_topk_router import fused_topk
from vllm.v1.worker import workspace

from moehunt.harness.adapters.declaring import not_run

LIMITS: dict[str, Any] = {
    "backward": False,
    "contiguous": True,
    "dtype": "bf16",
    "tokens": {"min": 1},
    "experts": {"max": 992},  # moe_align_block_size pads them to 32, and wants fewer than 1,024
    "hidden": {"multiple_of": 128},
    "intermediate": {"multiple_of": 128},
}
FP8_BLOCK: dict[str, Any] = {
    "weight_scales": "block",
    "input_quant": "fp8_group",
    "group_size": 128,
    "block_rows": None,
    "conventions": ["power_of_two_scales"],  # if the user asks vLLM for them
}
FP8_CHANNEL: dict[str, Any] = {"weight_scales": "channel", "input_quant": "fp8_token"}


def require_hopper() -> None:
    if torch.cuda.get_device_capability()[0] != 9:
        raise not_run("these kernels need a Hopper GPU")


class Routed:
    """A layer whose subclass has the experts. Its router is vLLM's softmax top-k."""

    def __init__(self, top_k: int, renormalize: bool) -> None:
        self._top_k, self._renormalize = top_k, renormalize

    def __call__(self, hidden_states: Tensor, router_logits: Tensor) -> Tensor:
        weights, ids, _ = fused_topk(hidden_states, router_logits, self._top_k, self._renormalize)
        return self._experts(hidden_states, weights, ids)

    def _experts(self, hidden_states: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
        raise NotImplementedError


class Modular(Routed):
    """One of vLLM's classes of experts, driven as its layer drives it on one GPU."""

    def __init__(self, w1: Tensor, w2: Tensor, top_k: int, renormalize: bool) -> None:
        super().__init__(top_k, renormalize)
        self.moe_config = config.FusedMoEConfig(
            num_experts=len(w2),
            num_local_experts=len(w2),
            num_logical_experts=len(w2),
            experts_per_token=top_k,
            hidden_dim=w2.shape[1],
            intermediate_size=w1.shape[1] // 2,
            activation=MoEActivation.SILU,
            device=w2.device,
            routing_method=config.RoutingMethodType.Renormalize,
            moe_parallel_config=config.FusedMoEParallelConfig.make_no_parallel(),
            in_dtype=torch.bfloat16,
        )
        # A workspace of its own, so that its memory is not counted for another target in this process.
        self._workspace, self._context = workspace.WorkspaceManager(w2.device), ForwardContext({}, {}, {})

    def _use(self, experts: Any, w1: Tensor, w2: Tensor) -> None:
        self._kernel, self._weights = FusedMoEKernel(MoEPrepareAndFinalizeNoDPEPModular(), experts), (w1, w2)

    def _experts(self, hidden_states: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
        others, workspace._manager = workspace._manager, self._workspace
        try:
            with override_forward_context(self._context):
                output: Tensor = self._kernel.apply(
                    hidden_states,
                    *self._weights,
                    weights,
                    ids,
                    activation=MoEActivation.SILU,
                    global_num_experts=self.moe_config.num_experts,
                    expert_map=None,
                    apply_router_weight_on_input=False,
                )
        finally:
            workspace._manager = others
        return output
