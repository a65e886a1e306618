"""Correct layers whose backward pass is autograd's. harness/faults/torch_layer.py has a third, by hand."""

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


def layer(*, wide):
    """With `wide`, only the output and the gradients are rounded. Otherwise every step is."""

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

    target.supports = SUPPORTS
    return target


def experts(x, weights, w1, w2, b1, b2, slots, settings, on_input):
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


in_fp32 = layer(wide=True)
eager = layer(wide=False)
