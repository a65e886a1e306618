"""The backends that vLLM has besides its Triton kernel, each as a layer from logits to output."""

import os

import torch

# Before vLLM is imported: without a GPU that is slow, and fails on something unrelated.
if not torch.cuda.is_available():
    raise ImportError("its kernels need a GPU, and torch sees none")

# Otherwise vLLM rounds block FP8's scales to powers of two, which gives another layer than the checkpoint's.
os.environ.setdefault("VLLM_USE_DEEP_GEMM_E8M0", "0")
