"""A loader as a user would write one: no import of moehunt, no `supports`, and refusals for the rest."""

import json
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import load_file


def unpack(words, bits):
    """int32 words as their fields, along the last axis."""
    shifts = torch.arange(0, 32, bits)
    return ((words[..., None].long() >> shifts) & (2**bits - 1)).flatten(-2)


def weight(tensors, name, settings):
    if f"{name}.weight" in tensors:
        return tensors[f"{name}.weight"].float()
    bits, groups = settings["bits"], tensors[f"{name}.g_idx"].long()
    codes = unpack(tensors[f"{name}.qweight"].T, bits)
    zeros = unpack(tensors[f"{name}.qzeros"], bits)
    return (codes - zeros[groups].T) * tensors[f"{name}.scales"].float()[groups].T


def load(checkpoint, layer, device, dtype, tp_rank, tp_size):
    config = json.loads(Path(checkpoint, "config.json").read_text())
    settings = config.get("quantization_config")
    if config["model_type"] != "qwen3_moe":
        raise NotImplementedError("only Qwen3-MoE")
    if settings and settings.get("checkpoint_format") != "gptq_v2":
        raise NotImplementedError("only GPTQ v2")
    prefix = f"model.layers.{layer}.mlp."
    tensors = {
        name.removeprefix(prefix): tensor
        for file in Path(checkpoint).glob("*.safetensors")
        for name, tensor in load_file(file).items()
        if name.startswith(prefix)
    }
    if "experts.down_proj" in tensors:
        raise NotImplementedError("only a tensor for each expert")

    def expert(index):
        gate, up, down = (
            weight(tensors, f"experts.{index}.{role}_proj", settings) for role in ("gate", "up", "down")
        )
        return [
            each.chunk(tp_size, axis)[tp_rank].to(device) for each, axis in ((gate, 0), (up, 0), (down, 1))
        ]

    experts = [expert(index) for index in range(config["num_experts"])]
    router = tensors["gate.weight"].to(device).float()

    def forward(hidden_states):
        x = hidden_states.float()
        weights, ids = (x @ router.T).softmax(1).topk(config["num_experts_per_tok"])
        if config["norm_topk_prob"]:
            weights = weights / weights.sum(1, keepdim=True)
        out = torch.zeros_like(x)
        for index in ids.unique().tolist():
            (gate, up, down), (tokens, choices) = experts[index], torch.where(ids == index)
            out[tokens] += (
                (F.silu(x[tokens] @ gate.T) * (x[tokens] @ up.T)) @ down.T * weights[tokens, choices, None]
            )
        return out.to(dtype)

    return forward
