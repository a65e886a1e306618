"""What the functions of the `vllm` target share."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.fused_moe import fused_experts

from moehunt.harness.adapters.declaring import Function, require, supporting

_ACTIVATION_NAMES = {"relu2": "relu2_no_mul"}  # vLLM's "relu2" is gated
_LIMITS: dict[str, Any] = {
    "backward": False,
    "contiguous": True,  # asserted
    "tokens": {"min": 1},  # vLLM's layer returns before the kernels, which would launch an empty grid
    "experts": {"max": 992},  # moe_align_block_size pads them to 32, and wants fewer than 1,024
}


def in_vllm(**supports: Any) -> Callable[[Function], Function]:
    """`supporting`, within the limits that all of vLLM's functions have."""
    return supporting(**_LIMITS | supports)


def require_gpu(hidden_states: Tensor) -> None:
    require(hidden_states.is_cuda, "vLLM's kernels need a GPU")


def options(activation: str, weight_on_input: bool, expert_map: Tensor | None) -> dict[str, Any]:
    """The keywords that `fused_experts` and `fused_marlin_moe` both take."""
    return {
        "activation": MoEActivation(_ACTIVATION_NAMES.get(activation, activation)),
        "apply_router_weight_on_input": weight_on_input,
        "global_num_experts": -1 if expert_map is None else len(expert_map),
        "expert_map": expert_map,
    }


def run_experts(hidden_states: Tensor, *tensors: Tensor, config: Any, **keywords: Any) -> Tensor:
    require_gpu(hidden_states)
    output: Tensor = fused_experts(hidden_states, *tensors, quant_config=config, **keywords)
    return output
