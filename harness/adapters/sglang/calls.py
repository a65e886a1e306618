"""SGLang's router and its Triton `fused_experts`, called without a server."""

from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from sglang.srt.layers.moe.moe_runner import MoeRunnerConfig
from sglang.srt.layers.moe.moe_runner.triton_utils import fused_moe, fused_moe_triton_config
from sglang.srt.layers.moe.topk import StandardTopKOutput, TopKConfig, select_experts
from sglang.srt.runtime_context import get_context
from torch import Tensor

from moehunt.harness.adapters.declaring import refusing, require

get_context().override_server_args().install()  # the defaults; its kernels read them

# torch.compile keeps only the first few settings of a function, so bits would depend on earlier cases.
_eager = partial(torch.compiler.set_stance, "force_eager")


@cache
def _allow_cpu() -> None:
    """Without a GPU, selects SGLang's torch fallbacks. That of the sort is in its LoRA code."""
    moved = find_spec("sglang.kernels.ops.moe.virtual_experts") is None
    lora = import_module(f"sglang.kernels.ops.{'lora.moe' if moved else 'moe'}.virtual_experts")
    fused_moe.moe_align_block_size = lambda ids, block, experts, **_: lora._align_block_size_torch(
        ids, block, experts
    )
    fused_moe_triton_config.get_device_name = lambda: "cpu"  # to look for tuned tiles; it has none
    # The operator is a Python function, registered for CUDA alone.
    as_cuda = torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA)
    operator = torch.ops.sglang.inplace_fused_experts.default
    fused_moe.inplace_fused_experts = partial(operator.redispatch, as_cuda)


def route(
    hidden_states: Tensor,
    logits: Tensor,
    top_k: int,
    renormalize: bool,
    scoring_func: str,
    groups: int | None,
    kept_groups: int | None,
    bias: Tensor | None,
) -> tuple[Tensor, Tensor]:
    require(
        not groups or scoring_func == "sigmoid" or (scoring_func == "softmax" and bias is None),
        "SGLang's groups take sigmoid scores, or softmax without a bias",
    )
    require(
        groups or scoring_func == "softmax" or bias is not None,
        "without groups, SGLang's sigmoid and sqrtsoftplus scores need a bias",
    )
    config = TopKConfig(
        top_k=top_k,
        renormalize=renormalize,
        scoring_func=scoring_func,
        use_grouped_topk=groups is not None,
        num_expert_group=groups,
        topk_group=kept_groups,
        correction_bias=bias,
        torch_native=scoring_func == "softmax" and not logits.is_cuda,  # its softmax kernel asks for CUDA
    )
    with _eager():
        chosen = select_experts(hidden_states, logits, config)
    return chosen.topk_weights, chosen.topk_ids


def run_experts(
    hidden_states: Tensor,
    w1: Tensor,
    w2: Tensor,
    weights: Tensor,
    ids: Tensor,
    expert_map: Tensor | None,
    activation: str,
    runner: dict[str, Any],
    **keywords: Any,
) -> Tensor:
    """`runner` has fields of `MoeRunnerConfig`, and `keywords` go to `fused_experts`."""
    if not hidden_states.is_cuda:
        require(ids.shape[1] > 1, "off a GPU, SGLang's sum has no branch for a top_k of 1")
        _allow_cpu()
    config = MoeRunnerConfig(
        num_experts=len(w1 if expert_map is None else expert_map),
        num_local_experts=len(w1),
        activation=activation,
        is_gated=activation != "relu2",
        inplace=True,  # as its layer does; the other way needs a process group
        **runner,
    )
    # The map is applied as its dispatcher does.
    chosen = StandardTopKOutput(weights, ids if expert_map is None else expert_map[ids], None)
    with _eager(), refusing("Unsupported activation", f"this SGLang has no {activation}"):
        output: Tensor = fused_moe.fused_experts(hidden_states.clone(), w1, w2, chosen, config, **keywords)
    return output
