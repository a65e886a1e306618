"""Generates a backward case's grad_output. Saved cases are replayed through this, so it must never change."""

from collections.abc import Sequence

import torch
from torch import Tensor

from moehunt.cases.case import Case
from moehunt.cases.tensors.rng import HashRng

# A mean over a long batch gives gradients that fp16 cannot hold. Training in fp16 scales its loss up.
_SMALL, _SMALL_IN_FP16 = 2.0**-24, 2.0**-6


def grad_output(case: Case, shape: Sequence[int], dtype: torch.dtype, device: str) -> Tensor:
    """Contiguous. For the "expanded" layout it has a single value. Half of each value is exact in `dtype`."""
    rng, columns = HashRng(str(case.seed), device) / "grad_output", torch.Size(shape[1:]).numel()
    has_fp16 = "fp16" in (case.dtype, case.output_dtype, case.logits_dtype, case.topk_weights_dtype)
    size = 1.0 if case.grad_values == "normal" else _SMALL_IN_FP16 if has_fp16 else _SMALL

    def make(rng: HashRng, rows: int) -> dict[str, Tensor]:
        if case.grad_layout == "expanded":
            values = (HashRng(rng.name, device).uniform(1, 1) + 0.5).expand(rows, columns)
        else:
            values = rng.normal(rows, columns)
        return {"rows": (values * (size / 2)).to(dtype) * 2}

    return rng.in_chunks(shape[0], columns, make)["rows"].reshape(*shape).contiguous()
