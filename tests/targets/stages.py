"""Two correct implementations of each stage, which tests edit to plant a bug.

The first works in fp32 on whole tensors. The second goes another way: it loops, rounds
every step, or uses each freedom that the op leaves.
"""

import torch
import torch.nn.functional as F

IDS = {"topk_ids_dtype": ["int32", "int64"], "empty_slots": [False, True], "repeated_ids": [False, True]}
FP8 = torch.float8_e4m3fn


def supporting(**supports):
    def declare(function):
        function.supports = supports
        return function

    return declare


@supporting(**IDS)
def align(topk_ids, num_experts, block_size, expert_map):
    """As vLLM by default: every expert gets its blocks, and the map is applied last."""
    ids = topk_ids.flatten().long()
    slots = (ids >= 0).nonzero()[:, 0]
    ids, order = ids[slots].sort(stable=True)
    counts = ids.bincount(minlength=num_experts)
    blocks = (counts + block_size - 1) // block_size
    starts = (blocks.cumsum(0) - blocks) * block_size
    listed = torch.full((topk_ids.numel() + num_experts * (block_size - 1),), topk_ids.numel()).to(ids)
    listed[starts[ids] + torch.arange(len(ids)).to(ids) - (counts.cumsum(0) - counts)[ids]] = slots[order]
    experts = torch.repeat_interleave(blocks)
    if expert_map is not None:
        experts = expert_map[experts]
    return listed.int(), experts.int(), (blocks.sum() * block_size).int().view(1)


@supporting(**IDS)
def align_shuffled(topk_ids, num_experts, block_size, expert_map):
    """Local experts only, the last first, each in a new random order, and junk past the count."""
    ids, listed, experts = topk_ids.flatten(), [], []
    for expert in reversed(ids[ids >= 0].unique().tolist()):
        local = expert if expert_map is None else int(expert_map[expert])
        if local >= 0:
            slots = (ids == expert).nonzero()[:, 0]
            slots = F.pad(slots, (0, -len(slots) % block_size), value=len(ids))
            listed.append(slots[torch.randperm(len(slots))])
            experts += [local] * (len(slots) // block_size)
    junk = torch.empty(5, dtype=torch.int64, device=ids.device)
    count = junk.new_tensor([len(experts) * block_size])
    return torch.cat([*listed, junk]), torch.cat([junk.new_tensor(experts), junk]), count


@supporting(**IDS)
def permute(hidden_states, topk_ids, num_experts):
    ids = topk_ids.flatten().long()
    order = ids.where(ids >= 0, num_experts).argsort(stable=True)
    rows = hidden_states[order // topk_ids.shape[1]]
    return rows, order.argsort().view(topk_ids.shape), ids[ids >= 0].bincount(minlength=num_experts)


@supporting(**IDS)
def permute_scattered(hidden_states, topk_ids, num_experts):
    """Each expert's rows in a new random order, as atomics give them, and the rest left unwritten."""
    rows = hidden_states.new_empty(topk_ids.numel(), hidden_states.shape[1])
    places, sizes, used = torch.full_like(topk_ids, -1), topk_ids.new_zeros(num_experts), 0
    for expert in topk_ids[topk_ids >= 0].unique().tolist():
        tokens, choices = (topk_ids == expert).nonzero().T
        own = (used + torch.randperm(len(tokens))).to(places)
        rows[own], places[tokens, choices], sizes[expert] = hidden_states[tokens], own, len(tokens)
        used += len(tokens)
    return rows, places, sizes


def spread(scales, rows, columns, shape):
    whole = scales.float().repeat_interleave(rows, 0).repeat_interleave(columns, 1)
    return whole[: shape[0], : shape[1]]


def codes_of(w, weight_bits):
    return torch.stack([w & 15, w >> 4], 2).flatten(1).float() if weight_bits == 4 else w.float()


GEMM = {
    "format": ["unquantized", "fp8", "int"],
    "input_quant": [None, "fp8_tensor", "fp8_token", "fp8_group"],
}


@supporting(**GEMM, claims=["weight_updates"])
def grouped_gemm(
    x, w, group_sizes, bias, x_scale, w_scale, weight_bits, group_size, w_zp, out_dtype, block_shape=None
):
    k, rows = x.shape[1], x.float()
    down, across = block_shape or (1, group_size or k)
    if x_scale is not None:
        rows = rows * spread(x_scale, 1, across, x.shape)
    results = [rows.new_zeros(0, w.shape[1])]
    for expert, part in enumerate(rows.split(group_sizes.tolist())):
        if not len(part):
            continue
        weight = codes_of(w[expert], weight_bits)
        if w.dtype == torch.uint8:
            zeros = 2 ** (weight_bits - 1) if w_zp is None else spread(w_zp[expert], 1, across, weight.shape)
            weight = weight - zeros
        if w_scale is not None:
            weight = weight * spread(w_scale[expert], down, across, weight.shape)
        results.append(part @ weight.T + (0 if bias is None else bias[expert].float()))
    return torch.cat(results).to(out_dtype or x.dtype)


@supporting(**GEMM)
def grouped_gemm_narrow(
    x, w, group_sizes, bias, x_scale, w_scale, weight_bits, group_size, w_zp, out_dtype, block_shape=None
):
    """Dequantizes into the working dtype, steps through K in tiles, and rounds before it adds the bias."""
    k, dtype = x.shape[1], x.dtype if x_scale is None else out_dtype
    down, across = block_shape or (1, group_size or k)
    if x_scale is not None:
        x = (x.float() * spread(x_scale, 1, across, x.shape)).to(dtype)
    out, end = x.new_empty(len(x), w.shape[1]), 0
    for expert in group_sizes.nonzero()[:, 0].tolist():
        start, end = end, end + int(group_sizes[expert])
        weight = codes_of(w[expert], weight_bits)
        if w_scale is not None:
            scales = spread(w_scale[expert], down, across, weight.shape)
            if w.dtype == torch.uint8:
                weight -= (
                    2 ** (weight_bits - 1) if w_zp is None else spread(w_zp[expert], 1, across, weight.shape)
                )
            weight = (weight * scales).to(dtype).float()
        total = weight.new_zeros(end - start, len(weight))
        for tile in range(0, k, 32):
            total += x[start:end, tile : tile + 32].float() @ weight[:, tile : tile + 32].T
        out[start:end] = total.to(dtype) if bias is None else total.to(dtype) + bias[expert]
    return out.to(out_dtype or dtype)


ROWS = {"claims": ["independent_tokens", "token_order"]}


@supporting(**ROWS)
def quantize(x, quant_group_size):
    groups = x.float().unflatten(1, (-1, quant_group_size))
    scales = groups.abs().amax(2).clamp(min=1e-10) / 448
    return (groups / scales[:, :, None]).clamp(-448, 448).flatten(1).to(FP8), scales


def quantize_by_reciprocal(x, quant_group_size):
    """Multiplies by reciprocals, has a high floor, and stores its scales column by column."""
    codes = torch.empty(x.shape, dtype=FP8, device=x.device)
    scales = torch.empty(x.shape[1] // quant_group_size, len(x), device=x.device).T
    for index, group in enumerate(x.split(quant_group_size, 1)):
        scale = (group.abs().amax(1).float() * (1 / 448)).clamp(min=1 / (448 * 512))
        columns = slice(index * quant_group_size, (index + 1) * quant_group_size)
        codes[:, columns], scales[:, index] = (group.float() * (1 / scale)[:, None]).to(FP8), scale
    return codes, scales


def activation(gate_up, activation, swiglu_limit, swiglu_alpha, swiglu_beta, quant_group_size):
    if activation == "relu2":
        h = gate_up.float().relu().square()
    else:
        gate, up = gate_up.float().chunk(2, dim=1)
        if swiglu_limit is not None:
            gate, up = gate.clamp(max=swiglu_limit), up.clamp(-swiglu_limit, swiglu_limit)
        if activation == "silu":
            gate = gate * torch.sigmoid((swiglu_alpha or 1) * gate)
        else:
            gate = F.gelu(gate, approximate="tanh" if activation == "gelu_tanh" else "none")
        h = gate * (up + (swiglu_beta or 0))
    return h.to(gate_up.dtype) if quant_group_size is None else quantize(h, quant_group_size)


def activation_eager(gate_up, activation, swiglu_limit, swiglu_alpha, swiglu_beta, quant_group_size):
    """Every step in the input's dtype."""
    half = gate_up.shape[1] // 2
    gate, up = gate_up[:, :half], gate_up[:, half:]
    if swiglu_limit:
        gate, up = gate.clamp(max=swiglu_limit), up.clamp(min=-swiglu_limit, max=swiglu_limit)
    if activation == "relu2":
        h = F.relu(gate_up) ** 2
    elif activation == "silu":
        h = (up + (swiglu_beta or 0)) * (gate * (gate * (swiglu_alpha or 1)).sigmoid())
    else:
        h = (
            F.gelu(gate.float(), approximate="tanh" if activation == "gelu_tanh" else "none").to(up.dtype)
            * up
        )
    return quantize_by_reciprocal(h, quant_group_size) if quant_group_size else h


WEIGHTS = {"topk_weights_dtype": ["fp32", "bf16", "fp16"]}


@supporting(**IDS, **WEIGHTS, **ROWS)
def combine(expert_outputs, topk_weights, topk_ids, expert_map, routed_scaling_factor):
    live = topk_ids >= 0
    if expert_map is not None:
        live &= expert_map[topk_ids] >= 0
    weights = topk_weights.float() * routed_scaling_factor
    terms = expert_outputs.float().where(live[:, :, None], 0) * weights[:, :, None]
    return terms.sum(1).to(expert_outputs.dtype)


@supporting(**IDS, **WEIGHTS)
def combine_in_place(expert_outputs, topk_weights, topk_ids, expert_map, routed_scaling_factor):
    """Adds one choice at a time into the output, and scales that last."""
    out = torch.zeros_like(expert_outputs[:, 0])
    for choice in range(topk_ids.shape[1]):
        ids = topk_ids[:, choice]
        tokens = ids >= 0 if expert_map is None else (ids >= 0) & (expert_map[ids] >= 0)
        term = expert_outputs[tokens, choice] * topk_weights[tokens, choice, None].float()
        out[tokens] += term.to(out.dtype)
    return out * routed_scaling_factor
