"""For adapters whose library multiplies with torch."""

import torch


def sum_split_k_in_fp32() -> None:
    """By default torch lets cuBLAS round the partial sums of a long K to 16 bits, which no budget allows."""
    torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
