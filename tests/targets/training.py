"""Correct differentiable layers that round their backward passes in different places."""

import math

import torch
import torch.nn.functional as F

SUPPORTS = {
    "routing": ["logits", "given"],
    "scoring_func": ["softmax", "sigmoid", "topk_softmax"],
    "topk_weights_dtype": ["fp32", "bf16", "fp16"],
    "repeated_ids": [False, True],
}


def route(logits, top_k, scoring_func, renormalize, bias, dtype):
    """Every step's result, and so its gradient, is stored in `dtype`."""
    logits = logits.to(dtype)
    if scoring_func == "topk_softmax":
        best, ids = logits.topk(top_k)
        return best.softmax(1), ids
    scores = logits.softmax(1) if scoring_func == "softmax" else logits.sigmoid()
    ids = (scores if bias is None else scores + bias).topk(top_k).indices
    weights = scores.gather(1, ids)
    if renormalize:
        weights = (weights.float() / (weights.float().sum(1, keepdim=True) + 1e-20)).to(dtype)
    return weights, ids


def activate(y, activation, limit, alpha, beta):
    if activation == "relu2":
        return y.relu().square()
    gate, up = y.chunk(2, dim=1)
    if limit is not None:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    if activation != "silu":
        return F.gelu(gate, approximate="tanh" if activation == "gelu_tanh" else "none") * up
    return (gate * torch.sigmoid(gate * alpha) if alpha else F.silu(gate)) * (up + beta if beta else up)


def slots_by_expert(ids, expert_map):
    for expert in ids[ids >= 0].unique().tolist():
        if (local := expert if expert_map is None else int(expert_map[expert])) >= 0:
            yield local, *torch.where(ids == expert)


def linear(x, weight, bias=None):
    """An fp32 accumulator. The result and each gradient are stored in their tensor's dtype."""
    y = (x.float() @ weight.float().T).to(x.dtype)
    return y if bias is None else (y.float() + bias.float()).to(x.dtype)


def layer(experts, *, wide, **supports):
    """A target around `experts`, which gives the routed sum. With `wide`, the rest is computed in fp32."""

    def target(
        hidden_states,
        w1,
        w2,
        router_logits,
        top_k,
        topk_weights,
        topk_ids,
        renormalize,
        scoring_func,
        e_score_correction_bias,
        routed_scaling_factor,
        apply_router_weight_on_input,
        activation,
        swiglu_limit,
        swiglu_alpha,
        swiglu_beta,
        w1_bias,
        w2_bias,
        expert_map,
        shared_w1,
        shared_w2,
        shared_gate,
    ):
        if topk_ids is None:
            precision = torch.float32 if wide else router_logits.dtype
            topk_weights, topk_ids = route(
                router_logits, top_k, scoring_func, renormalize, e_score_correction_bias, precision
            )
        x = hidden_states.float() if wide else hidden_states
        weights = (topk_weights.float() if wide else topk_weights) * routed_scaling_factor
        settings = activation, swiglu_limit, swiglu_alpha, swiglu_beta
        slots = list(slots_by_expert(topk_ids, expert_map))
        out = experts(x, weights, w1, w2, w1_bias, w2_bias, slots, settings, apply_router_weight_on_input)
        if shared_w1 is not None:
            shared = linear(activate(linear(x, shared_w1), *settings), shared_w2)
            out = out + (shared if shared_gate is None else shared * linear(x, shared_gate[None]).sigmoid())
        return out.to(hidden_states.dtype)

    target.supports = SUPPORTS | supports
    return target


def by_autograd(x, weights, w1, w2, b1, b2, slots, settings, on_input):
    """As model code does it: one expert at a time, with every step in the dtype of x."""
    results = x.new_zeros(*weights.shape, x.shape[1])
    w1, w2, b1, b2 = ([None] * len(w1) if each is None else each.unbind() for each in (w1, w2, b1, b2))
    for expert, tokens, choices in slots:
        rows, share = x[tokens], weights[tokens, choices, None]
        h = activate(
            linear((rows * share).to(x.dtype) if on_input else rows, w1[expert], b1[expert]), *settings
        )
        y = linear(h, w2[expert], b2[expert])
        results[tokens, choices] = y if on_input else (y * share).to(x.dtype)
    return results.sum(1)


def activation_backward(y, dh, activation, limit, alpha, beta):
    """In fp32, from the formulas. At a kink it takes the side that torch does not."""
    if activation == "relu2":
        return dh * 2 * y.relu()
    raw_gate, raw_up = y.chunk(2, dim=1)
    limit, alpha = limit or math.inf, alpha or 1.0
    gate, up = raw_gate.clamp(max=limit), raw_up.clamp(-limit, limit) + (beta or 0.0)
    if activation == "silu":
        factor = torch.sigmoid(alpha * gate)
        slope = factor * (1 + alpha * gate * (1 - factor))
    elif activation == "gelu":
        factor = (1 + torch.erf(gate / math.sqrt(2))) / 2
        slope = factor + gate * torch.exp(-gate * gate / 2) / math.sqrt(2 * math.pi)
    else:
        scale = math.sqrt(2 / math.pi)
        tanh = torch.tanh(scale * (gate + 0.044715 * gate**3))
        factor = (1 + tanh) / 2
        slope = factor + gate * (1 - tanh * tanh) * scale * (1 + 3 * 0.044715 * gate * gate) / 2
    return torch.cat([dh * up * slope * (raw_gate < limit), dh * gate * factor * (raw_up.abs() < limit)], 1)


class Fused(torch.autograd.Function):
    """As training kernels do it: only the first GEMM's result is kept, and each epilogue works in fp32.

    The routing weight is applied after grad_output's GEMM, and to h for the gradient of w2.
    """

    @staticmethod
    def forward(ctx, x, weights, w1, w2, b1, b2, slots, settings, on_input):
        results, kept = x.new_zeros(*weights.shape, x.shape[1]), []
        for expert, tokens, choices in slots:
            share = weights[tokens, choices, None].float()
            y = x[tokens].float() @ w1[expert].float().T * (share if on_input else 1)
            kept.append((y if b1 is None else y + b1[expert]).to(x.dtype))
            y = activate(kept[-1].float(), *settings).to(x.dtype).float() @ w2[expert].float().T
            y = y if b2 is None else y + b2[expert]
            results[tokens, choices] = (y if on_input else y * share).to(x.dtype)
        ctx.save_for_backward(x, weights, w1, w2, b1, b2, *kept)
        ctx.options = slots, settings, on_input
        return results.float().sum(1).to(x.dtype)

    @staticmethod
    def backward(ctx, grad_output):
        x, weights, w1, w2, b1, b2, *kept = ctx.saved_tensors
        slots, settings, on_input = ctx.options

        def stored(values):
            return values.to(x.dtype).float()

        dx = x.new_zeros(*weights.shape, x.shape[1])
        d_weights, dw1, dw2, db1, db2 = (
            None if each is None else torch.zeros_like(each) for each in (weights, w1, w2, b1, b2)
        )
        for (expert, tokens, choices), gate_up in zip(slots, kept, strict=True):
            g, rows, share = (
                grad_output[tokens].float(),
                x[tokens].float(),
                weights[tokens, choices, None].float(),
            )
            before, after = (share, 1) if on_input else (1, share)
            h, dh = activate(gate_up.float(), *settings), g @ w2[expert].float()
            d_gate_up = stored(activation_backward(gate_up.float(), dh * after, *settings))
            d_rows = d_gate_up @ w1[expert].float()
            d_share = (d_rows * rows if on_input else dh * h).sum(1)
            dx[tokens, choices] = (d_rows * before).to(x.dtype)
            dw1[expert], dw2[expert] = d_gate_up.T @ stored(rows * before), g.T @ stored(h * after)
            if b1 is not None:
                db1[expert] = d_gate_up.sum(0)
            if b2 is not None:
                db2[expert] = (g * after).sum(0)
                d_share = d_share if on_input else d_share + g @ b2[expert].float()
            d_weights[tokens, choices] = d_share.to(weights.dtype)
        return dx.float().sum(1).to(x.dtype), d_weights, dw1, dw2, db1, db2, None, None, None


in_fp32 = layer(by_autograd, wide=True)
eager = layer(by_autograd, wide=False)
fused = layer(Fused.apply, wide=False)
