"""The `vllm` target: vLLM's router, `fused_experts` and Marlin, one function for each kind of weights."""

from importlib.util import find_spec

import torch

# Before vLLM is imported: without a GPU that is slow, and fails on something unrelated.
if find_spec("vllm") is not None and not torch.cuda.is_available():
    raise ImportError("vLLM's kernels need a GPU, and torch sees none")

from moehunt.harness.adapters.vllm.dense import swigluoai, unquantized
from moehunt.harness.adapters.vllm.marlin import marlin
from moehunt.harness.adapters.vllm.quantized import fp8, fp8_block, int4_weights, int8, int8_weights

ENTRIES = (unquantized, swigluoai, fp8, fp8_block, int8, int4_weights, int8_weights, marlin)
