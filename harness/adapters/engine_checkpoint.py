"""One layer of a checkpoint, as an engine's model loader would get it."""

import json
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from moehunt.harness.adapters.declaring import require

Config = dict[str, Any]

_SIDE_FILES = ("quantize_config.json", "hf_quant_config.json")
_WRAPPED = re.compile(r"(?:language_model\.model|model\.language_model)\.layers\.")
_MOE_MODULES = "mlp|block_sparse_moe|feed_forward|ffn|mixer|moe|router|experts|shared_mlp|share_expert"
_WIDTH = 768  # of the vocabulary and the dense layers; two to four ranks divide it into whole blocks

# An engine divides these families' heads among the ranks even without an attention module.
_DIVIDE_HEADS = ("olmoe", "qwen2_moe", "qwen3_next")
# The engines read these before they build the attention, and transformers does not always save them.
_ATTENTION: dict[str, Config] = {
    "glm4_moe": {"head_dim": 128},
    "hunyuan_v1_moe": {"head_dim": 128},
    "minimax_m2": {"rotary_dim": 64},
}


def read_config(checkpoint: Path) -> Config:
    """The text model's config. A multimodal model's layers are renamed to those of its text model."""
    whole: Config = json.loads(_WRAPPED.sub("model.layers.", (checkpoint / "config.json").read_text("utf-8")))
    text: Config | None = whole.get("text_config")
    if not text:
        return whole
    return {key: whole[key] for key in ("quantization_config", "compression_config") if key in whole} | text


def with_expert_dtype(config: Config, tensors: Iterator[tuple[str, Tensor]]) -> Config:
    """The `fp8` method's config does not say whether the experts are FP4. DeepSeek V4 has a key for that."""
    if (config.get("quantization_config") or {}).get("quant_method") != "fp8":
        return config
    weights = (tensor for name, tensor in tensors if re.search(r"\.experts\.\d+\.\w+\.weight$", name))
    is_fp4 = any(each.dtype == torch.int8 for each in islice(weights, 3))
    if config["model_type"] == "deepseek_v4":
        return {"expert_dtype": "fp4" if is_fp4 else "fp8"} | config
    require(not is_fp4, "only DeepSeek V4's config can say that the fp8 method's experts are FP4")
    return config


def completed(config: Config, architecture: str, ranks: int) -> Config:
    """A whole model's config stays as it is. One of the MoE layer alone gets the least that makes a model."""
    config = _ATTENTION.get(config["model_type"], {}) | config
    if "num_attention_heads" in config:
        return config | {"architectures": config.get("architectures") or [architecture]}
    heads = ranks if config["model_type"] in _DIVIDE_HEADS else 1
    rest = {
        "architectures": [architecture],
        "num_attention_heads": heads,
        "num_key_value_heads": heads,
        "vocab_size": _WIDTH,
        "pad_token_id": 0,
        "tie_word_embeddings": False,
        "intermediate_size": _WIDTH,
        "first_k_dense_replace": 0,
    }
    if config["model_type"] == "deepseek_v4":  # there it is another name for the experts' width
        del rest["intermediate_size"]
    return rest | _as_published(config) | config


def _as_published(config: Config) -> Config:
    """What the engines read from a family's published configs, where transformers has it in its code."""
    layers, width = config["num_hidden_layers"], config.get("moe_intermediate_size")
    biased = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}
    by_family: dict[str, Config] = {
        **dict.fromkeys(("deepseek_v3", "deepseek_v32", "glm_moe_dsa", "glm4_moe_lite"), biased),
        "afmoe": {
            "num_dense_layers": 0,
            "score_func": "sigmoid",
            "route_norm": True,
            "n_group": 1,
            "topk_group": 1,
        },
        "bailing_hybrid": {
            "moe_shared_expert_intermediate_size": width,
            "score_function": "sigmoid",
            "moe_router_enable_expert_bias": True,
            "layer_group_size": 1,
            "use_bias": False,
        },
        "deepseek_v2": {"scoring_func": "softmax", "norm_topk_prob": False, "moe_layer_freq": 1},
        "deepseek_v4": {
            "num_hash_layers": 0,
            "topk_method": "noaux_tc",
            "norm_topk_prob": True,
            "n_shared_experts": 1,
        },
        "ernie4_5_moe": {"moe_layer_start_index": 0},
        "gemma4_text": {"enable_moe_block": True, "hidden_size_per_layer_input": 0},
        "glm5_next_text": biased
        | {"mlp_layer_types": ["sparse"] * layers, "mhc": False, "mla_use_nope": True},
        "granitemoehybrid": {"mamba_n_heads": 1},
        "hy_v3": {"expert_hidden_dim": width, "route_norm": True},
        "lfm2_moe": {"num_dense_layers": 0, "layer_types": ["full_attention"] * layers},
        "mimo_v2_flash": biased
        | {"moe_layer_freq": [1] * layers, "hybrid_layer_pattern": [0] * layers, "layernorm_epsilon": 1e-5},
        "minimax_m2": {"scoring_func": "sigmoid", "use_routing_bias": True},
        "qwen3_next": {"full_attention_interval": 1},
        "nemotron_h": {"hybrid_override_pattern": "E" * layers},
    }
    return by_family.get(config["model_type"], {})


@contextmanager
def config_folder(checkpoint: Path, config: Config) -> Iterator[str]:
    """A folder with `config` and links to the checkpoint's other files, for the engine's own readers."""
    with tempfile.TemporaryDirectory(prefix="moehunt-") as folder:
        Path(folder, "config.json").write_text(json.dumps(config), "utf-8")
        for file in checkpoint.iterdir():  # the tensors' names tell it which modules GPTQ left out
            if file.name in _SIDE_FILES or ".safetensors" in file.suffixes:
                Path(folder, file.name).symlink_to(file.resolve())
        yield folder


def is_in_moe_block(name: str, layer: int, family: str) -> bool:
    """Gemma 4 has a dense `mlp` beside its experts."""
    modules = "router|experts|moe" if family == "gemma4_text" else _MOE_MODULES
    return re.search(rf"(^|\.)layers\.{layer}\.({modules})(\.|$)", name) is not None


def moe_tensors(checkpoint: Path, layer: int, family: str) -> Iterator[tuple[str, Tensor]]:
    """File by file and by name within a file, as both engines read them."""
    for path in sorted(checkpoint.glob("*.safetensors")):
        with safe_open(path, "pt") as file:
            for stored in file.keys():  # noqa: SIM118 (it is no mapping)
                name = _WRAPPED.sub("model.layers.", stored)
                if name.startswith(("model.", "backbone.", "layers.")) and is_in_moe_block(
                    name, layer, family
                ):
                    yield name, file.get_tensor(stored)


def other_values(tensors: Iterator[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    """A valid checkpoint of the same shapes. Shapes and column orders, which are integer vectors, stay."""
    for name, tensor in tensors:
        if tensor.dtype in (torch.float32, torch.float16, torch.bfloat16):
            yield name, tensor * 0.5
        elif tensor.ndim > 1:
            yield name, tensor.view(torch.uint8).roll(1, 0).view(tensor.dtype)
        else:
            yield name, tensor
