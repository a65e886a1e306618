"""Expert parallelism in plain PyTorch: each slot goes to its expert's rank, and its result comes back."""

import json

import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch.nn.functional import silu


class AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx, rows, received, sent, group):
        ctx.back = sent, received, group
        out = rows.new_empty(sum(received), *rows.shape[1:])
        dist.all_to_all_single(out, rows.contiguous(), received, sent, group=group)
        return out

    @staticmethod
    def backward(ctx, grad):
        return AllToAll.apply(grad, *ctx.back), None, None, None


def mlp(x, w1, w2):
    gate, up = (x @ w1.float().T).chunk(2, 1)
    return (silu(gate) * up) @ w2.float().T


def moe(hidden_states, w1, w2, topk_weights, topk_ids, process_group, shared_w1=None, shared_w2=None):
    size, local, x = process_group.size(), len(w1), hidden_states.float()
    ids, order = topk_ids.flatten().long().sort(stable=True)
    counts = ids.bincount(minlength=size * local)
    incoming = AllToAll.apply(counts, [local] * size, [local] * size, process_group)
    sent, received = (each.view(size, local).sum(1).tolist() for each in (counts, incoming))
    slots = x[:, None].expand(-1, topk_ids.shape[1], -1).flatten(0, 1)
    rows = AllToAll.apply(slots[order], received, sent, process_group)

    experts, by_expert = (torch.repeat_interleave(incoming) % local).sort(stable=True)
    groups = rows[by_expert].split(experts.bincount(minlength=local).tolist())
    y = torch.cat([mlp(*each) for each in zip(groups, w1, w2, strict=True)])[by_expert.argsort()]

    back = AllToAll.apply(y, sent, received, process_group)[order.argsort()]
    out = (back.view(*topk_ids.shape, x.shape[1]) * topk_weights.float()[:, :, None]).sum(1)
    if shared_w1 is not None:
        out = out + mlp(x, shared_w1, shared_w2)
    return out.to(hidden_states.dtype)


def builder(w1, w2, process_group):
    return lambda hidden_states, topk_weights, topk_ids: moe(
        hidden_states, w1, w2, topk_weights, topk_ids, process_group
    )


def loader(checkpoint, layer, device, process_group):
    tensors, prefix = load_file(checkpoint / "model.safetensors", device), f"model.layers.{layer}.mlp.experts"
    local = json.loads((checkpoint / "config.json").read_text())["num_experts"] // process_group.size()
    own = range(process_group.rank() * local, (process_group.rank() + 1) * local)
    gate, up, down = (
        torch.stack([tensors[f"{prefix}.{expert}.{name}_proj.weight"] for expert in own])
        for name in ("gate", "up", "down")
    )
    return builder(torch.cat([gate, up], 1), down, process_group)


loader.supports = {
    "family": "qwen3_moe",
    "format": "unquantized",
    "routing": "given",
    "fused_layout": False,
    "files": 1,
}
