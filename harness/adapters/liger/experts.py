"""The `liger` target: Liger-Kernel's fused experts, as its `LigerExperts` module calls them."""

import os

from torch import Tensor

from moehunt.harness.adapters.autotuning import AUTOTUNE
from moehunt.harness.adapters.declaring import supporting

# Read on import. Its autotuner would compile and time 104 tiles for each new shape, and needs a GPU.
os.environ.setdefault("LIGER_FUSED_MOE_AUTOTUNE", "1" if AUTOTUNE else "0")

from liger_kernel.ops import LigerFusedMoEFunction


@supporting(topk_weights_dtype=["fp32", "bf16", "fp16"], repeated_ids=[False, True], atomics="backward")
def fused_experts(
    hidden_states: Tensor, w1: Tensor, w2: Tensor, topk_weights: Tensor, topk_ids: Tensor
) -> Tensor:
    output: Tensor = LigerFusedMoEFunction.apply(hidden_states, w1, w2, topk_ids, topk_weights)
    return output
