"""Correct layers in plain PyTorch that round in different places. Tests break copies of this file."""

import torch
import torch.nn.functional as F

FP8 = torch.float8_e4m3fn


def route(logits, top_k, scoring_func, renormalize, groups, kept_groups, bias, dtype=torch.float32):
    logits = logits.float()
    scores = (logits.softmax(1) if scoring_func == "softmax" else logits.sigmoid()).to(dtype)
    ranks = scores if bias is None else scores + bias
    if groups is not None:
        members = ranks.float().unflatten(1, (groups, -1))
        group_scores = members.amax(2) if bias is None else members.topk(2).values.sum(2)
        best = group_scores.topk(kept_groups).indices
        kept = torch.zeros_like(group_scores, dtype=torch.bool).scatter(1, best, True)
        ranks = members.masked_fill(~kept[:, :, None], -torch.inf).flatten(1)
    ids = ranks.topk(top_k).indices
    weights = scores.gather(1, ids)
    if renormalize:
        weights = (weights.float() / (weights.float().sum(1, keepdim=True) + 1e-20)).to(dtype)
    return weights, ids


def activate(y, activation, limit):
    if activation == "relu2":
        return y.relu().square()
    gate, up = y.chunk(2, dim=1)
    if limit is not None:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    if activation == "silu":
        return F.silu(gate) * up
    return F.gelu(gate, approximate="tanh" if activation == "gelu_tanh" else "none") * up


def slots_by_expert(ids, expert_map):
    for expert in ids[ids >= 0].unique().tolist():
        local = expert if expert_map is None else int(expert_map[expert])
        if local >= 0:
            yield local, *torch.where(ids == expert)


def linear(x, weights, biases, expert):
    y = x.float() @ weights[expert].float().T
    return y if biases is None else y + biases[expert]


def in_fp32(
    hidden_states,
    w1,
    w2,
    router_logits,
    top_k,
    renormalize,
    scoring_func,
    num_expert_group,
    topk_group,
    e_score_correction_bias,
    routed_scaling_factor,
    activation,
    swiglu_limit,
    w1_bias,
    w2_bias,
    apply_router_weight_on_input,
    expert_map,
):
    """Only the output is rounded."""
    weights, ids = route(
        router_logits, top_k, scoring_func, renormalize, num_expert_group, topk_group, e_score_correction_bias
    )
    weights = weights * routed_scaling_factor
    out = torch.zeros(hidden_states.shape, device=hidden_states.device)
    for expert, tokens, choices in slots_by_expert(ids, expert_map):
        x, weight = hidden_states[tokens].float(), weights[tokens, choices, None]
        if apply_router_weight_on_input:
            x, weight = x * weight, 1.0
        h = activate(linear(x, w1, w1_bias, expert), activation, swiglu_limit)
        out[tokens] += linear(h, w2, w2_bias, expert) * weight
    return out.to(hidden_states.dtype)


def eager(
    hidden_states,
    w1,
    w2,
    router_logits,
    top_k,
    renormalize,
    scoring_func,
    num_expert_group,
    topk_group,
    e_score_correction_bias,
    routed_scaling_factor,
    activation,
    swiglu_limit,
    w1_bias,
    w2_bias,
    apply_router_weight_on_input,
):
    """As model code does it: every step in the layer's dtype, and the weights in the logits'."""
    dtype, bias = hidden_states.dtype, e_score_correction_bias
    weights, ids = route(
        router_logits,
        top_k,
        scoring_func,
        renormalize,
        num_expert_group,
        topk_group,
        bias,
        router_logits.dtype,
    )
    out = torch.zeros(hidden_states.shape, dtype=dtype, device=hidden_states.device)
    for expert, tokens, choices in slots_by_expert(ids, None):
        rows, share = hidden_states[tokens], weights[tokens, choices, None] * routed_scaling_factor
        if apply_router_weight_on_input:
            rows = (rows * share).to(dtype)
        y = linear(rows, w1, None, expert).to(dtype)
        y = activate(y if w1_bias is None else y + w1_bias[expert], activation, swiglu_limit)
        y = linear(y, w2, None, expert).to(dtype)
        y = y if w2_bias is None else y + w2_bias[expert]
        out[tokens] += y if apply_router_weight_on_input else (y * share).to(dtype)
    return out


def like_a_kernel(hidden_states, w1, w2, topk_weights, topk_ids, activation, swiglu_limit, expert_map):
    """Each GEMM's epilogue works in fp32 and stores in the layer's dtype; the slots are summed in fp32."""
    dtype = hidden_states.dtype
    results = hidden_states.new_zeros(*topk_ids.shape, hidden_states.shape[1])
    for expert, tokens, choices in slots_by_expert(topk_ids, expert_map):
        gate_up = linear(hidden_states[tokens], w1, None, expert).to(dtype)
        product = activate(gate_up.float(), activation, swiglu_limit).to(dtype)
        weighted = linear(product, w2, None, expert) * topk_weights[tokens, choices, None]
        results[tokens, choices] = weighted.to(dtype)
    return results.float().sum(1).to(dtype)


def quantized(x, static_scale, per_token, block_shape):
    """x as e4m3 codes times their scales."""
    x = x.float()
    if static_scale is not None:
        scale = static_scale
    elif block_shape is not None:
        peaks = [group.abs().amax(1, keepdim=True).expand_as(group) for group in x.split(block_shape[1], 1)]
        scale = torch.cat(peaks, 1) / 448
    else:
        scale = (x.abs().amax(1, keepdim=True) if per_token else x.abs().amax()) / 448
    scale = scale.clamp(min=1 / (448 * 512))
    return (x / scale).clamp(-448, 448).to(FP8).float() * scale


def dequantized(weights, scales, block_shape):
    if block_shape is not None:
        scales = scales.repeat_interleave(block_shape[0], 1).repeat_interleave(block_shape[1], 2)
    return weights.float() * scales[:, : weights.shape[1], : weights.shape[2]]


def fp8(
    hidden_states,
    w1,
    w2,
    topk_weights,
    topk_ids,
    w1_scale,
    w2_scale,
    a1_scale,
    a2_scale,
    per_act_token,
    block_shape,
    activation,
):
    dtype, (tokens, top_k) = hidden_states.dtype, topk_ids.shape
    if tokens == 0:
        return hidden_states.clone()

    def grouped(x, weights):
        y = x.new_zeros(len(x), weights.shape[1])
        for expert, rows in slots_by_expert(topk_ids.flatten(), None):
            y[rows] = x[rows] @ weights[expert].T
        return y

    x = quantized(hidden_states, a1_scale, per_act_token, block_shape).repeat_interleave(top_k, 0)
    h = activate(grouped(x, dequantized(w1, w1_scale, block_shape)).to(dtype), activation, None)
    y = grouped(quantized(h, a2_scale, per_act_token, block_shape), dequantized(w2, w2_scale, block_shape))
    return (y.unflatten(0, (tokens, top_k)) * topk_weights[:, :, None]).to(dtype).float().sum(1).to(dtype)


def minimal(hidden_states, w1, w2, topk_weights, topk_ids):
    return like_a_kernel(hidden_states, w1, w2, topk_weights, topk_ids, "silu", None, None)
