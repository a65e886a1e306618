"""One correct layer, in each of the ways in which a target can be called."""

import numpy as np
import torch


def experts(x, w1, w2, weights, ids, limit):
    gate, up = torch.einsum("th,tknh->tkn", x.float(), w1.float()[ids]).chunk(2, 2)
    if limit is not None:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    y = torch.einsum("tkn,tkhn->tkh", torch.nn.functional.silu(gate) * up, w2.float()[ids])
    return (y * weights[..., None]).sum(1).to(x.dtype)


def build(w1, w2, swiglu_limit):
    return lambda hidden_states, topk_weights, topk_ids: experts(
        hidden_states, w1, w2, topk_weights, topk_ids, swiglu_limit
    )


class Experts(torch.nn.Module):
    def __init__(self, w1, w2, swiglu_limit):
        super().__init__()
        self.w1, self.w2, self.limit = torch.nn.Parameter(w1), torch.nn.Parameter(w2), swiglu_limit

    def forward(self, hidden_states, topk_weights, topk_ids):
        return experts(hidden_states, self.w1, self.w2, topk_weights, topk_ids, self.limit)


class Router(torch.nn.Module):
    def __init__(self, top_k):
        super().__init__()
        self.top_k = top_k

    def forward(self, router_logits):
        ids = router_logits.topk(self.top_k).indices
        return router_logits.float().softmax(1).gather(1, ids), ids


def overwriting(hidden_states, w1, w2, topk_weights, topk_ids, swiglu_limit):
    result = experts(hidden_states, w1, w2, topk_weights, topk_ids, swiglu_limit)
    hidden_states.copy_(result)


overwriting.supports = {"inplace": True, "claims": ["token_order"], "atomics": True}


def on_numpy(hidden_states, w1, w2, topk_weights, topk_ids, swiglu_limit):
    x, limit = hidden_states, swiglu_limit
    first, second = w1.astype(np.float32)[topk_ids], w2.astype(np.float32)[topk_ids]
    gate, up = np.split(np.einsum("th,tknh->tkn", x.astype(np.float32), first), 2, 2)
    if limit is not None:
        gate, up = np.minimum(gate, limit), up.clip(-limit, limit)
    with np.errstate(over="ignore"):
        y = np.einsum("tkn,tkhn->tkh", gate / (1 + np.exp(-gate)) * up, second)
    out = (y * topk_weights[..., None]).sum(1)
    return out.astype(x.dtype)


def build_on_numpy(w1, w2, swiglu_limit):
    return lambda hidden_states, topk_weights, topk_ids: on_numpy(
        hidden_states, w1, w2, topk_weights, topk_ids, swiglu_limit
    )


on_numpy.supports = build_on_numpy.supports = {"arrays": "numpy"}


def explicit(hidden_states, w1, w2, router_logits, top_k, swiglu_limit, grad_output):
    """Returns the gradients itself, those of the weights in fp32."""
    leaves = {
        "hidden_states": hidden_states,
        "w1": w1.float(),
        "w2": w2.float(),
        "router_logits": router_logits,
    }
    x, w1, w2, logits = (each.detach().requires_grad_() for each in leaves.values())
    with torch.enable_grad():
        output = experts(x, w1, w2, *logits.float().softmax(1).topk(top_k), swiglu_limit)
    return dict(zip(leaves, torch.autograd.grad(output, (x, w1, w2, logits), grad_output), strict=True))
