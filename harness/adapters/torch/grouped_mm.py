"""`torch._grouped_mm`: for both projections of a layer (`torch`), and alone (`torch-stages`)."""

import torch
from torch import Tensor

from moehunt.harness.adapters.cublas import sum_split_k_in_fp32
from moehunt.harness.adapters.declaring import require, supporting

sum_split_k_in_fp32()

_MOST_EXPERTS = {"max": 1023}  # on a GPU, one block of threads lays out the groups


def _route(router_logits: Tensor, top_k: int, renormalize: bool) -> tuple[Tensor, Tensor]:
    weights, ids = router_logits.softmax(1, dtype=torch.float32).topk(top_k, sorted=False)
    return weights / weights.sum(1, keepdim=True) if renormalize else weights, ids


def _sort(ids: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """The slots in their experts' order, and the offset at which each expert's rows end."""
    in_order, order = ids.flatten().sort(stable=True)
    every_expert = torch.arange(experts, device=ids.device)
    return order, torch.searchsorted(in_order, every_expert, right=True, out_int32=True)


# torch's kernel asks for rows of whole 16 bytes. On a GPU, dtypes other than bf16 loop over the experts.
@supporting(
    tokens={"min": 1}, experts=_MOST_EXPERTS, hidden={"multiple_of": 8}, intermediate={"multiple_of": 8}
)
def grouped_mm(
    hidden_states: Tensor, w1: Tensor, w2: Tensor, router_logits: Tensor, top_k: int, renormalize: bool
) -> Tensor:
    weights, ids = _route(router_logits, top_k, renormalize)
    order, ends = _sort(ids, len(w1))
    gate, up = torch._grouped_mm(hidden_states[order // top_k], w1.mT, ends).chunk(2, dim=1)
    # Weighting the narrower side costs less, and in place the fp32 weights make no fp32 copy.
    inner = (torch.nn.functional.silu(gate) * up).mul_(weights.flatten()[order, None])
    results = torch._grouped_mm(inner, w2.mT, ends)
    by_token = torch.empty_like(results).index_copy_(0, order, results)
    return by_token.view(len(hidden_states), top_k, -1).sum(1)


def _laid_out(matrices: Tensor, order: str) -> Tensor:
    """Stored by rows or by columns, each padded with NaN to whole 16 bytes."""
    if order == "columns":
        return _laid_out(matrices.mT, "rows").mT
    width = matrices.shape[-1]
    padding = -width % (16 // matrices.element_size())
    stored = matrices.new_full((*matrices.shape[:-1], width + padding), torch.nan)
    return stored[..., :width].copy_(matrices)


@supporting(
    tokens={"min": 1},
    experts=_MOST_EXPERTS,
    knobs={"input_order": ["rows", "columns"], "weight_order": ["rows", "columns"]},
)
def any_layout(
    hidden_states: Tensor,
    w1: Tensor,
    w2: Tensor,
    router_logits: Tensor,
    top_k: int,
    renormalize: bool,
    expert_map: Tensor | None,
    input_order: str,
    weight_order: str,
) -> Tensor:
    """Any width, either order of either operand, and rows after the last group that belong to none."""
    require(
        input_order == "rows" or not hidden_states.is_cuda,
        "on a GPU, groups along the contiguous dimension must be whole 16 bytes",
    )
    weights, ids = _route(router_logits, top_k, renormalize)
    if expert_map is not None:
        ids = expert_map.where(expert_map >= 0, len(w1))[ids].long()
    order, ends = _sort(ids, len(w1))
    is_local = (ids.flatten()[order] < len(w1))[:, None]

    def project(rows: Tensor, w: Tensor) -> Tensor:
        """The rows after the last group are left unwritten, in the result and in the input's gradient."""
        rows = rows.where(is_local, 0)
        product = torch._grouped_mm(_laid_out(rows, input_order), _laid_out(w, weight_order).mT, ends)
        if product.requires_grad:  # torch asks the same strides of a gradient, and does not pad it itself
            product.register_hook(lambda gradient: _laid_out(gradient, "rows"))
        return product.where(is_local, 0)

    gate, up = project(hidden_states[order // top_k], w1).chunk(2, dim=1)
    results = project(torch.nn.functional.silu(gate) * up, w2) * weights.flatten()[order, None]
    return results[order.argsort()].view(*ids.shape, -1).sum(1).to(hidden_states.dtype)


@supporting(
    tokens={"min": 1},
    experts=_MOST_EXPERTS,
    hidden={"multiple_of": 8},
    intermediate={"multiple_of": 8},
    contiguous=True,
    claims=["weight_updates"],
)
def grouped_gemm(x: Tensor, w: Tensor, group_sizes: Tensor) -> Tensor:
    return torch._grouped_mm(x, w.mT, group_sizes.cumsum(0, dtype=torch.int32))


ENTRIES = (grouped_mm, any_layout)  # the benchmark times the first that takes its layer
