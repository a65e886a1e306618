"""The `torch` target: slots sorted by expert, and `torch._grouped_mm` for both projections."""

import torch
from torch import Tensor


def grouped_mm(
    hidden_states: Tensor, w1: Tensor, w2: Tensor, router_logits: Tensor, top_k: int, renormalize: bool
) -> Tensor:
    weights, ids = router_logits.softmax(1, dtype=torch.float32).topk(top_k, sorted=False)
    if renormalize:
        weights = weights / weights.sum(1, keepdim=True)
    experts, order = ids.flatten().sort(stable=True)
    every_expert = torch.arange(len(w1), device=ids.device)
    ends = torch.searchsorted(experts, every_expert, right=True, out_int32=True)
    gate, up = torch._grouped_mm(hidden_states[order // top_k], w1.mT, ends).chunk(2, dim=1)
    # Weighting the narrower side costs less, and in place the fp32 weights make no fp32 copy.
    inner = (torch.nn.functional.silu(gate) * up).mul_(weights.flatten()[order, None])
    results = torch._grouped_mm(inner, w2.mT, ends)
    by_token = torch.empty_like(results).index_copy_(0, order, results)
    return by_token.view(len(hidden_states), top_k, -1).sum(1)


# torch's kernel asks for rows of whole 16 bytes. On a GPU, dtypes other than bf16 loop over the experts.
grouped_mm.supports = {  # type: ignore[attr-defined]
    "tokens": {"min": 1},
    "experts": {"max": 1023},
    "hidden": {"multiple_of": 8},
    "intermediate": {"multiple_of": 8},
}
