"""Model families: one row each, for reading checkpoints, writing them and drawing cases."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

REQUIRED: Any = object()

PROJ_NAMES = ("gate_proj", "up_proj", "down_proj")
W_NAMES = ("w1", "w3", "w2")
FUSED_NAMES = ("experts.gate_up_proj", "experts.down_proj")


class Key(NamedTuple):
    """Where config.json keeps a setting. The first name is the one written."""

    names: tuple[str, ...]
    default: Any = REQUIRED


def key(*names: str, default: Any = REQUIRED) -> Key:
    return Key(names, default)


@dataclass(frozen=True, kw_only=True)
class Family:
    """How a model family names its config keys and tensors.

    `keys` maps a `Case` field to its key in config.json, and `fixed` to the value that it always has.
    `tensors` maps a `StoredLayer` field to its tensor's name within the block.
    """

    keys: Mapping[str, Key]
    fixed: Mapping[str, Any] = field(default_factory=dict)
    layers: str = "model.layers"
    block: str = "mlp"
    tensors: Mapping[str, str] = field(default_factory=lambda: {"router": "gate.weight"})
    names: tuple[str, str, str] = PROJ_NAMES  # gate, up, down
    fused: bool = False  # all experts in two tensors, when unquantized
    fused_names: tuple[str, str] = FUSED_NAMES
    input_major: bool = False  # fused tensors are [E, K, N]
    interleaved: bool = False  # fused gate and up alternate
    shared: str | None = None
    activation_key: str | None = "hidden_act"
    activation: str = "silu"  # what its published models use
    spec_keys: Mapping[str, Key] = field(default_factory=dict)  # settings that no case varies


def _sizes(experts: str, width: str, top_k: str = "num_experts_per_tok") -> dict[str, Key]:
    # transformers 5 saves some families' expert count under another name than 4.x did.
    aliases = [name for name in ("num_local_experts", "num_experts") if name != experts]
    return {
        "hidden": key("hidden_size"),
        "experts": key(experts, *aliases),
        "intermediate": key(width),
        "top_k": key(top_k),
    }


_LOCAL = _sizes("num_local_experts", "intermediate_size")
_QWEN = _sizes("num_experts", "moe_intermediate_size")
_ROUTED = _sizes("n_routed_experts", "moe_intermediate_size") | {
    "routed_scaling_factor": key("routed_scaling_factor")
}
_GROUPS = {"num_expert_group": key("n_group"), "topk_group": key("topk_group")}
_SHARED_COUNT = {"shared_experts": key("n_shared_experts")}
_NORM_OFF = {"renormalize": key("norm_topk_prob", default=False)}
_NORM_ON = {"renormalize": key("norm_topk_prob", default=True)}

_QWEN2 = Family(
    keys=_QWEN | _NORM_OFF | {"shared_intermediate": key("shared_expert_intermediate_size")},
    fixed={"shared_experts": 1, "shared_gate": True},
    tensors={"router": "gate.weight", "shared_gate": "shared_expert_gate.weight"},
    shared="shared_expert",
)
_DEEPSEEK_V3 = Family(
    keys=_ROUTED | _GROUPS | _NORM_ON | _SHARED_COUNT,
    fixed={"scoring_func": "sigmoid"},
    tensors={"router": "gate.weight", "selection_bias": "gate.e_score_correction_bias"},
    shared="shared_experts",
)

FAMILIES: dict[str, Family] = {
    "qwen3_moe": Family(keys=_QWEN | _NORM_OFF),
    "mixtral": Family(keys=_LOCAL, fixed={"renormalize": True}, block="block_sparse_moe", names=W_NAMES),
    "olmoe": Family(keys=_sizes("num_experts", "intermediate_size") | _NORM_OFF),
    "qwen2_moe": _QWEN2,
    "qwen3_next": replace(_QWEN2, keys={**_QWEN2.keys, **_NORM_ON}),
    "deepseek_v2": Family(keys=_ROUTED | _GROUPS | _SHARED_COUNT, shared="shared_experts"),
    "deepseek_v3": _DEEPSEEK_V3,
    "glm4_moe": _DEEPSEEK_V3,
    "deepseek_v4": Family(
        keys=_ROUTED
        | {"scoring_func": key("scoring_func", default="sqrtsoftplus"), "swiglu_limit": key("swiglu_limit")},
        fixed={"renormalize": True, "shared_experts": 1},
        block="ffn",
        tensors={"router": "gate.weight", "selection_bias": "gate.bias"},
        names=W_NAMES,
        shared="shared_experts",
    ),
    "llama4_text": Family(
        keys=_LOCAL,
        fixed={"scoring_func": "sigmoid", "apply_router_weight_on_input": True, "shared_experts": 1},
        block="feed_forward",
        tensors={"router": "router.weight"},
        fused=True,
        input_major=True,
        shared="shared_expert",
    ),
    "gpt_oss": Family(
        keys=_LOCAL,
        fixed={
            "scoring_func": "topk_softmax",
            "swiglu_limit": 7.0,
            "swiglu_alpha": 1.702,
            "swiglu_beta": 1.0,
            "w1_bias": True,
            "w2_bias": True,
        },
        tensors={"router": "router.weight", "router_bias": "router.bias"},
        fused=True,
        input_major=True,
        interleaved=True,
        activation_key=None,
    ),
    "granitemoe": Family(
        keys=_LOCAL,
        fixed={"scoring_func": "topk_softmax"},
        block="block_sparse_moe",
        tensors={"router": "router.layer.weight"},
        fused=True,
        fused_names=("input_linear.weight", "output_linear.weight"),
    ),
    "phimoe": Family(
        keys={name: each for name, each in _LOCAL.items() if name != "top_k"}
        | {"router_jitter_noise": key("router_jitter_noise", default=0.01)},
        fixed={"scoring_func": "sparsemixer", "top_k": 2},
        block="block_sparse_moe",
        names=W_NAMES,
    ),
    "minimax_m2": Family(
        keys=_LOCAL,
        fixed={"scoring_func": "sigmoid", "renormalize": True},
        block="block_sparse_moe",
        tensors={"router": "gate.weight", "selection_bias": "e_score_correction_bias"},
        names=W_NAMES,
    ),
    "ernie4_5_moe": Family(
        keys=_sizes("moe_num_experts", "moe_intermediate_size", "moe_k")
        | {"shared_experts": key("moe_num_shared_experts")},
        fixed={"renormalize": True},
        tensors={"router": "gate.weight", "selection_bias": "moe_statics.e_score_correction_bias"},
        shared="shared_experts",
        spec_keys={"min_sum": key("moe_norm_min", default=1e-12)},
    ),
    "nemotron_h": replace(
        _DEEPSEEK_V3,
        keys=_ROUTED
        | _GROUPS
        | _NORM_ON
        | {
            "shared_intermediate": key("moe_shared_expert_intermediate_size"),
            "latent": key("moe_latent_size", default=None),
        },
        fixed={"scoring_func": "sigmoid", "shared_experts": 1},
        layers="backbone.layers",
        block="mixer",
        activation_key="mlp_hidden_act",
        activation="relu2",
    ),
    "gemma4_text": Family(
        keys=_sizes("num_experts", "moe_intermediate_size", "top_k_experts"),
        fixed={"renormalize": True},
        block="",
        tensors={
            "router": "router.proj.weight",
            "router_input_scale": "router.scale",
            "expert_scale": "router.per_expert_scale",
        },
        fused=True,
        activation_key="hidden_activation",
        activation="gelu_tanh",
        spec_keys={"router_norm_eps": key("rms_norm_eps", default=1e-6)},
    ),
}

LATENT_NAMES = {"latent_in": "fc1_latent_proj", "latent_out": "fc2_latent_proj"}

# config.json's names for activations. The first of each kind is the one written.
ACTIVATION_NAMES = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "relu2": "relu2",
}
