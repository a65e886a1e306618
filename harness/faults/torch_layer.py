"""A correct layer with a hand-written backward pass, in which the gradient faults are planted.

It is built as training kernels are, on rows sorted by expert, and keeps only the first GEMM's result. Each
step works in fp32 and stores in the layer's dtype. It is plain torch, so a fault costs no compiling.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Activation(NamedTuple):
    kind: str
    limit: float
    alpha: float
    beta: float

    def with_slopes(self, gate_up: Tensor) -> tuple[Tensor, list[Tensor]]:
        """h, and its slope in each half of `gate_up`. At a kink it takes the side that torch does not."""
        if self.kind == "relu2":
            return gate_up.float().relu().square(), [2 * gate_up.float().relu()]
        raw_gate, raw_up = gate_up.float().chunk(2, dim=1)
        gate, up = raw_gate.clamp(max=self.limit), raw_up.clamp(-self.limit, self.limit) + self.beta
        if self.kind == "silu":
            factor = torch.sigmoid(self.alpha * gate)
            slope = self.alpha * factor * (1 - factor)
        elif self.kind == "gelu":
            factor = (1 + torch.erf(gate / math.sqrt(2))) / 2
            slope = torch.exp(-gate * gate / 2) / math.sqrt(2 * math.pi)
        else:
            tanh = torch.tanh(math.sqrt(2 / math.pi) * (gate + 0.044715 * gate**3))
            factor = (1 + tanh) / 2
            slope = (1 - tanh * tanh) * math.sqrt(0.5 / math.pi) * (1 + 3 * 0.044715 * gate * gate)
        passes = raw_gate < self.limit, raw_up.abs() < self.limit
        return gate * factor * up, [up * (factor + gate * slope) * passes[0], gate * factor * passes[1]]


def _runs(sizes: list[int]) -> list[tuple[int, slice]]:
    ends = torch.tensor(sizes).cumsum(0).tolist()
    return [
        (at, slice(end - size, end)) for at, (size, end) in enumerate(zip(sizes, ends, strict=True)) if size
    ]


def _grouped_gemm(rows: Tensor, w: Tensor, sizes: list[int]) -> Tensor:
    """rows @ w[e].T in fp32. The rows after the last group are left unwritten."""
    out = torch.empty(len(rows), w.shape[1], dtype=torch.float32, device=rows.device)
    for expert, run in _runs(sizes):
        out[run] = rows[run].float() @ w[expert].float().T
    return out


def _weight_gradient(d: Tensor, rows: Tensor, w: Tensor, sizes: list[int]) -> Tensor:
    out = torch.zeros_like(w)
    for expert, run in _runs(sizes):
        out[expert] = d[run].float().T @ rows[run].float()
    return out


def _bias_gradient(d: Tensor, bias: Tensor, sizes: list[int]) -> Tensor:
    out = torch.zeros_like(bias)
    for expert, run in _runs(sizes):
        out[expert] = d[run].float().sum(0)
    return out


class _Experts(torch.autograd.Function):
    """`ids` are local, and `len(w1)` marks a slot that is empty or another rank's."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weights: Tensor,
        w1: Tensor,
        w2: Tensor,
        b1: Tensor | None,
        b2: Tensor | None,
        ids: Tensor,
        activation: Activation,
        on_input: bool,
    ) -> Tensor:
        experts, order = ids.flatten().sort(stable=True)
        sizes, live = experts.bincount(minlength=len(w1))[: len(w1)].tolist(), (experts < len(w1))[:, None]
        experts, share = experts.clamp(max=len(w1) - 1), weights.flatten()[order, None]
        gate_up = _grouped_gemm(x[order // ids.shape[1]], w1, sizes) * (share if on_input else 1)
        gate_up = (gate_up if b1 is None else gate_up + b1[experts]).where(live, 0).to(x.dtype)
        y = _grouped_gemm(activation.with_slopes(gate_up)[0].to(x.dtype), w2, sizes)
        y = (y if b2 is None else y + b2[experts]) * (1 if on_input else share)
        ctx.save_for_backward(x, share, w1, w2, b1, b2, gate_up, experts, order, live)
        ctx.options = sizes, ids.shape, activation, on_input
        by_token = y.where(live, 0).to(x.dtype)[order.argsort()].view(*ids.shape, x.shape[1])
        return by_token.float().sum(1).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Any:
        x, share, w1, w2, b1, b2, gate_up, experts, order, live = ctx.saved_tensors
        sizes, shape, activation, on_input = ctx.options
        tokens, places = order // shape[1], order.argsort()
        g, rows = grad_output[tokens].float(), x[tokens].float()
        before, after = (share, 1) if on_input else (1, share)
        h, slopes = activation.with_slopes(gate_up)
        dh = _grouped_gemm(g, w2.mT, sizes)
        d_gate_up = torch.cat([dh * after * each for each in slopes], 1).to(x.dtype)
        d_rows = _grouped_gemm(d_gate_up, w1.mT, sizes)
        d_share = (d_rows * rows if on_input else dh * h).sum(1, keepdim=True)
        if b2 is not None and not on_input:
            d_share += (g * b2[experts]).sum(1, keepdim=True)
        d_weights = d_share.where(live, 0)[places].view(shape)
        by_slot = (d_rows * before).where(live, 0).to(x.dtype)[places]
        dx = by_slot.view(*shape, x.shape[1]).float().sum(1).to(x.dtype)
        needs_w1, needs_w2, needs_b1, needs_b2 = ctx.needs_input_grad[2:6]
        dw1 = _weight_gradient(d_gate_up, (rows * before).to(x.dtype), w1, sizes) if needs_w1 else None
        dw2 = _weight_gradient(g, (h * after).to(x.dtype), w2, sizes) if needs_w2 else None
        db1 = _bias_gradient(d_gate_up, b1, sizes) if needs_b1 else None
        db2 = _bias_gradient(g * after, b2, sizes) if needs_b2 else None
        return dx, d_weights, dw1, dw2, db1, db2, None, None, None


class _Router(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, bias: Tensor | None, top_k: int, sigmoid: bool, renormalize: bool
    ) -> tuple[Tensor, Tensor]:
        scores = logits.float().sigmoid() if sigmoid else logits.float().softmax(1)
        ids = (scores if bias is None else scores + bias).topk(top_k).indices
        weights = scores.gather(1, ids)
        if renormalize:
            weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
        ctx.save_for_backward(scores, ids, weights)
        ctx.options = sigmoid, renormalize
        return weights, ids

    @staticmethod
    def backward(ctx: Any, d: Tensor, _: Tensor) -> Any:
        (scores, ids, weights), (sigmoid, renormalize) = ctx.saved_tensors, ctx.options
        mean = (d * weights).sum(1, keepdim=True)
        by_log_score = torch.zeros_like(scores).scatter(1, ids, weights * (d - mean if renormalize else d))
        if sigmoid:
            return by_log_score * (1 - scores), None, None, None, None
        return by_log_score if renormalize else by_log_score - scores * mean, None, None, None, None


_experts: Callable[..., Tensor] = _Experts.apply
_router: Callable[..., tuple[Tensor, Tensor]] = _Router.apply


def layer(
    hidden_states: Tensor,
    w1: Tensor,
    w2: Tensor,
    router_logits: Tensor | None,
    top_k: int,
    topk_weights: Tensor,
    topk_ids: Tensor,
    renormalize: bool,
    scoring_func: str,
    e_score_correction_bias: Tensor | None,
    routed_scaling_factor: float,
    apply_router_weight_on_input: bool,
    activation: str,
    swiglu_limit: float | None,
    swiglu_alpha: float | None,
    swiglu_beta: float | None,
    w1_bias: Tensor | None,
    w2_bias: Tensor | None,
    expert_map: Tensor | None,
    shared_w1: Tensor | None,
    shared_w2: Tensor,
    shared_gate: Tensor | None,
) -> Tensor:
    x, act = (
        hidden_states,
        Activation(activation, swiglu_limit or math.inf, swiglu_alpha or 1, swiglu_beta or 0),
    )
    if router_logits is not None:
        options = top_k, scoring_func == "sigmoid", renormalize or scoring_func == "topk_softmax"
        topk_weights, topk_ids = _router(router_logits, e_score_correction_bias, *options)
    local = topk_ids.long() if expert_map is None else expert_map[topk_ids].long()
    local = local.where((topk_ids >= 0) & (local >= 0), len(w1))
    weights = topk_weights.float() * routed_scaling_factor
    out = _experts(x, weights, w1, w2, w1_bias, w2_bias, local, act, apply_router_weight_on_input)
    if shared_w1 is None:
        return out
    first = torch.zeros_like(local[:, :1])
    share = 1.0 + first if shared_gate is None else (x.float() @ shared_gate.float()[:, None]).sigmoid()
    shared = _experts(x, share, shared_w1[None], shared_w2[None], None, None, first, act, False)
    return out + shared


layer.supports = {  # type: ignore[attr-defined]
    "scoring_func": ["softmax", "sigmoid", "topk_softmax"],
    "topk_weights_dtype": ["fp32", "bf16", "fp16"],
    "repeated_ids": [False, True],
}
