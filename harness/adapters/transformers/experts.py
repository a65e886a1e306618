"""The `transformers-experts` target: the experts' modules on plain tensors, so that their weights train."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.func import functional_call
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts
from transformers.models.mixtral.modeling_mixtral import MixtralExperts

from moehunt.harness.adapters.cublas import sum_split_k_in_fp32
from moehunt.harness.adapters.declaring import supporting
from moehunt.harness.adapters.prepared import interleaved
from moehunt.harness.adapters.transformers.limits import check_batched_mm, check_grouped_mm

sum_split_k_in_fp32()

_ACTIVATIONS = {"silu": "silu", "gelu": "gelu", "gelu_tanh": "gelu_pytorch_tanh"}
_SUPPORTS: dict[str, Any] = {
    "tokens": {"min": 1},
    "topk_ids_dtype": "int64",
    "topk_weights_dtype": ["fp32", "bf16", "fp16"],
    "empty_slots": False,
    "knobs": {"experts_implementation": ["eager", "batched_mm", "grouped_mm"]},
}


def _run(
    kind: Any,
    settings: dict[str, Any],
    parameters: dict[str, Tensor],
    inputs: tuple[Tensor, Tensor, Tensor],
    expert_map: Tensor | None,
    implementation: str,
) -> Tensor:
    hidden_states, ids, weights = inputs
    down, hidden = parameters["down_proj"], hidden_states.shape[1]
    experts, intermediate = len(down), down[0].numel() // hidden
    if implementation == "grouped_mm":
        check_grouped_mm(parameters.values())
    if implementation == "batched_mm":
        check_batched_mm(parameters.values(), ids.numel(), backward=True)
    sizes = {"num_local_experts": experts, "hidden_size": hidden, "intermediate_size": intermediate}
    with torch.device("meta"):
        module = kind(SimpleNamespace(**sizes, **settings, _experts_implementation=implementation))
    if expert_map is not None:  # as under expert parallelism: another rank's slot has the id E, and weight 0
        local, module._is_expert_parallel = expert_map[ids].long(), True
        ids, weights = local.masked_fill(local < 0, experts), weights.masked_fill(local < 0, 0)
    output: Tensor = functional_call(module, parameters, (hidden_states, ids, weights))
    return output


@supporting(**_SUPPORTS, activation=list(_ACTIVATIONS))
def mixtral(
    hidden_states: Tensor,
    w1: Tensor,
    w2: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    activation: str,
    expert_map: Tensor | None,
    experts_implementation: str,
) -> Tensor:
    """Most families' experts are copies of these."""
    settings, parameters = {"hidden_act": _ACTIVATIONS[activation]}, {"gate_up_proj": w1, "down_proj": w2}
    inputs = hidden_states, topk_ids, topk_weights
    return _run(MixtralExperts, settings, parameters, inputs, expert_map, experts_implementation)


@supporting(
    **_SUPPORTS, w1_bias=True, w2_bias=True, swiglu_limit=[7.0, 1.5], swiglu_alpha=1.702, swiglu_beta=1
)
def gpt_oss(
    hidden_states: Tensor,
    w1: Tensor,
    w2: Tensor,
    w1_bias: Tensor,
    w2_bias: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    swiglu_limit: float,
    swiglu_alpha: float,
    expert_map: Tensor | None,
    experts_implementation: str,
) -> Tensor:
    """With biases, and with transposed weights whose gate and up columns alternate."""
    parameters = {
        "gate_up_proj": interleaved(w1).mT.contiguous(),
        "gate_up_proj_bias": interleaved(w1_bias),
        "down_proj": w2.mT.contiguous(),
        "down_proj_bias": w2_bias,
    }
    settings = {"swiglu_limit": swiglu_limit, "swiglu_alpha": swiglu_alpha}
    inputs = hidden_states, topk_ids, topk_weights
    return _run(GptOssExperts, settings, parameters, inputs, expert_map, experts_implementation)


ENTRIES = (mixtral, gpt_oss)
