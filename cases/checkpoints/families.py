"""Model families: one row each, for reading checkpoints, writing them and drawing cases."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from moehunt.cases.spec import GroupScore

REQUIRED: Any = object()

PROJ_NAMES = ("gate_proj", "up_proj", "down_proj")
W_NAMES = ("w1", "w3", "w2")
SELECTION_BIAS = "gate.e_score_correction_bias"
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

    Attributes:
        keys: From a `Case` field to its key in config.json. A hunt varies these fields.
        fixed: From a `Case` field to the value that the family's published models have.
        optional_keys: Keys that override `fixed` if a config has them. They are never written.
        engine_keys: The same, for keys that vLLM obeys and transformers ignores.
        spec_keys: Keys for `LayerSpec` settings that no case varies.
        written: Entries of every config that is written.
        topk_method: The default, where `topk_method` decides on the groups and the selection bias.
        layers: The prefix of the decoder layers' tensors.
        block: The MoE block within a layer. Empty if its modules belong to the layer itself.
        tensors: From a `StoredLayer` field to its tensor's name within the block.
        names: The gate, up and down projections of an expert.
        fused: When unquantized, each of `fused_names` holds all experts.
        fused_names: (gate and up, down), or (gate, up, down).
        input_major: Fused tensors are [E, K, N].
        interleaved: In a fused tensor, gate and up alternate.
        shared: The shared expert's module.
        shared_names: Its projections, where they are not `names`: (gate, up, down) or (gate and up, down).
        clamps_shared: `swiglu_limit` also applies to the shared expert.
        zero_experts_key: The key that counts its zero experts, which return their input.
        token_table: In its hash layers, the tensor that gives the experts of each token id.
        group_score: How groups are ranked, where the selection bias does not decide that.
        sum_epsilon: What transformers, but not vLLM, adds to the sum before it renormalizes.
        activation_key: The key that names the activation, or None if the model's code ignores it.
        activation: What its published models use.
    """

    keys: Mapping[str, Key]
    fixed: Mapping[str, Any] = field(default_factory=dict)
    optional_keys: Mapping[str, str] = field(default_factory=dict)
    engine_keys: Mapping[str, str] = field(default_factory=dict)
    spec_keys: Mapping[str, Key] = field(default_factory=dict)
    written: Mapping[str, Any] = field(default_factory=dict)
    topk_method: str | None = None
    layers: str = "model.layers"
    block: str = "mlp"
    tensors: Mapping[str, str] = field(default_factory=lambda: {"router": "gate.weight"})
    names: tuple[str, str, str] = PROJ_NAMES
    fused: bool = False
    fused_names: tuple[str, ...] = FUSED_NAMES
    input_major: bool = False
    interleaved: bool = False
    shared: str | None = None
    shared_names: tuple[str, ...] | None = None
    clamps_shared: bool = True
    zero_experts_key: str | None = None
    token_table: str | None = None
    group_score: GroupScore | None = None
    sum_epsilon: float = 0.0
    activation_key: str | None = "hidden_act"
    activation: str = "silu"

    @property
    def modules(self) -> set[str]:
        """The names directly under `block` that belong to the MoE layer."""
        names = (*self.tensors.values(), *self.fused_names, self.shared, "experts")
        return {name.partition(".")[0] for name in names if name}

    @property
    def hash_layer_tensors(self) -> dict[str, str]:
        """`tensors`, in a hash layer. It has the table in place of the selection bias."""
        kept = {field: name for field, name in self.tensors.items() if field != "selection_bias"}
        return kept | {"token_table": str(self.token_table)}


def _sizes(experts: str, width: str, top_k: str = "num_experts_per_tok") -> dict[str, Key]:
    # transformers 5 saves some families' expert count under another name than 4.x did.
    aliases = [name for name in ("num_local_experts", "num_experts") if name != experts]
    return {
        "hidden": key("hidden_size"),
        "experts": key(experts, *aliases),
        "intermediate": key(width),
        "top_k": key(top_k),
    }


def _scale(default: float, name: str = "routed_scaling_factor") -> dict[str, Key]:
    return {"routed_scaling_factor": key(name, default=default)}


def _groups(count: int | None = 1, kept: int | None = 1) -> dict[str, Key]:
    return {
        "num_expert_group": key("n_group", "num_expert_group", default=count),
        "topk_group": key("topk_group", default=kept),
    }


def _shared_count(default: int | None, *names: str) -> dict[str, Key]:
    return {"shared_experts": key(*(names or ["n_shared_experts"]), default=default)}


def _biased(selection_bias: str, router: str = "gate.weight") -> dict[str, str]:
    return {"router": router, "selection_bias": selection_bias}


# Every default is that of the family's config class in transformers.
_LOCAL = _sizes("num_local_experts", "intermediate_size")
_QWEN = _sizes("num_experts", "moe_intermediate_size")
_ROUTED = _sizes("n_routed_experts", "moe_intermediate_size")
_NORM_OFF = {"renormalize": key("norm_topk_prob", default=False)}
_NORM_ON = {"renormalize": key("norm_topk_prob", default=True)}
_SHARED_WIDTH = {"shared_intermediate": key("shared_expert_intermediate_size")}
_LIMIT_10 = {"swiglu_limit": key("swiglu_limit", default=10.0)}
_SIGMOID = {"scoring_func": "sigmoid"}
_NORMED_SIGMOID = {"scoring_func": "sigmoid", "renormalize": True}
_ONE_SHARED = {"shared_experts": 1}
_OPENAI_SWIGLU = {"swiglu_limit": 7.0, "swiglu_alpha": 1.702, "swiglu_beta": 1.0}
_SWIGLU_KEYS = {"swiglu_limit": "swiglu_limit", "swiglu_alpha": "swiglu_alpha"}


def _like_deepseek_v3(*keys: Mapping[str, Key], sizes: Mapping[str, Key] = _ROUTED, **changes: Any) -> Family:
    """Sigmoid scores, a selection bias, groups and shared experts. `keys` override the usual ones."""
    merged = {**sizes, **_scale(1.0), **_groups(), **_NORM_ON, **_shared_count(1)}
    for each in keys:
        merged |= each
    usual = Family(keys=merged, fixed=_SIGMOID, tensors=_biased(SELECTION_BIAS), shared="shared_experts")
    return replace(usual, **changes)


_QWEN2 = Family(
    keys=_QWEN | _NORM_OFF | _SHARED_WIDTH,
    fixed={"shared_experts": 1, "shared_gate": True},
    tensors={"router": "gate.weight", "shared_gate": "shared_expert_gate.weight"},
    shared="shared_expert",
)
_QWEN3_NEXT = replace(_QWEN2, keys={**_QWEN2.keys, **_NORM_ON})
_DEEPSEEK_V2 = Family(
    keys=_ROUTED | _scale(1.0) | _groups(None, None) | _shared_count(2),
    engine_keys={"scoring_func": "scoring_func", "renormalize": "norm_topk_prob"},
    topk_method="greedy",
    shared="shared_experts",
)
# vLLM serves these with the code of DeepSeek V2, which reads `scoring_func` and `topk_method`.
_AS_V2: dict[str, Any] = {"engine_keys": {"scoring_func": "scoring_func"}, "topk_method": "noaux_tc"}
_DEEPSEEK_V3 = _like_deepseek_v3(_scale(2.5), _groups(8, 4), **_AS_V2)

# Between them these have every kind of routing and activation, so a hunt crosses each with every option.
CORE_FAMILIES: dict[str, Family] = {
    "qwen3_moe": Family(keys=_QWEN | _NORM_OFF),
    "mixtral": Family(keys=_LOCAL, fixed={"renormalize": True}, block="block_sparse_moe", names=W_NAMES),
    "olmoe": Family(keys=_sizes("num_experts", "intermediate_size") | _NORM_OFF),
    "qwen2_moe": _QWEN2,
    "qwen3_next": _QWEN3_NEXT,
    "deepseek_v2": _DEEPSEEK_V2,
    "deepseek_v3": _DEEPSEEK_V3,
    "glm4_moe": _like_deepseek_v3(),
    "deepseek_v4": Family(
        keys=_ROUTED
        | _scale(1.5)
        | {"scoring_func": key("scoring_func", default="sqrtsoftplus")}
        | _LIMIT_10,
        fixed={"renormalize": True, "shared_experts": 1},
        engine_keys={"renormalize": "norm_topk_prob", "shared_experts": "n_shared_experts"},
        block="ffn",
        tensors={"router": "gate.weight", "selection_bias": "gate.bias"},
        token_table="gate.tid2eid",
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
        fixed={"scoring_func": "topk_softmax", "w1_bias": True, "w2_bias": True} | _OPENAI_SWIGLU,
        optional_keys=_SWIGLU_KEYS,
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
        fixed=_NORMED_SIGMOID,
        engine_keys={"scoring_func": "scoring_func"},
        block="block_sparse_moe",
        tensors={"router": "gate.weight", "selection_bias": "e_score_correction_bias"},
        names=W_NAMES,
    ),
    "ernie4_5_moe": Family(
        keys=_sizes("moe_num_experts", "moe_intermediate_size", "moe_k")
        | _shared_count(2, "moe_num_shared_experts"),
        fixed={"renormalize": True},
        tensors={"router": "gate.weight", "selection_bias": "moe_statics.e_score_correction_bias"},
        shared="shared_experts",
        spec_keys={"min_sum": key("moe_norm_min", default=1e-12)},
    ),
    "nemotron_h": Family(
        keys=_ROUTED
        | _scale(1.0)
        | _groups()
        | _NORM_ON
        | {
            "shared_intermediate": key("moe_shared_expert_intermediate_size"),
            "latent": key("moe_latent_size", default=None),
        },
        fixed=_SIGMOID | _ONE_SHARED,
        tensors=_biased(SELECTION_BIAS),
        shared="shared_experts",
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

_PLAIN_SHARED = Family(keys=_QWEN | _NORM_ON | _SHARED_WIDTH, fixed=_ONE_SHARED, shared="shared_expert")
_GRANITE_SHARED = Family(
    keys=_LOCAL | {"shared_intermediate": key("shared_intermediate_size", default=0)},
    fixed={"scoring_func": "topk_softmax"} | _ONE_SHARED,
    block="",
    tensors={"router": "block_sparse_moe.router.layer.weight"},
    fused=True,
    fused_names=("block_sparse_moe.input_linear.weight", "block_sparse_moe.output_linear.weight"),
    shared="shared_mlp",
    shared_names=("input_linear", "output_linear"),
)
_KIMI_KEYS = {
    "top_k": key("num_experts_per_token", "num_experts_per_tok"),
    "renormalize": key("moe_renormalize", "norm_topk_prob", default=True),
} | _shared_count(1, "num_shared_experts", "n_shared_experts")
_HY_V4 = _like_deepseek_v3(_scale(2.827), _LIMIT_10, fused=True, clamps_shared=False, activation_key=None)
_MISTRAL_KEYS = _ROUTED | _scale(1.0) | _groups() | _shared_count(1)

FAMILIES: dict[str, Family] = CORE_FAMILIES | {
    "afmoe": Family(
        keys=_QWEN | _scale(1.0, "route_scale") | _shared_count(2, "num_shared_experts"),
        fixed=_NORMED_SIGMOID,
        tensors=_biased("expert_bias", "router.gate.weight"),
        shared="shared_experts",
    ),
    "aria_text": Family(
        keys=_sizes("moe_num_experts", "intermediate_size", "moe_topk")
        | _shared_count(2, "moe_num_shared_experts"),
        fixed={"scoring_func": "topk_softmax"},
        tensors={"router": "router.weight"},
        fused=True,
        fused_names=("experts.fc1.weight", "experts.fc2.weight"),
        input_major=True,
        shared="shared_experts",
        activation_key=None,
    ),
    "axk1": _like_deepseek_v3(_scale(2.5), _groups(8, 4)),
    "axk2": _like_deepseek_v3(_scale(2.5), _groups(None, None)),
    "bailing_hybrid": _like_deepseek_v3(
        _scale(2.5), _groups(8, 4), _KIMI_KEYS, sizes=_QWEN, tensors=_biased("gate.expert_bias")
    ),
    "beam": Family(
        keys=_QWEN | _scale(2.5) | _groups(8, 4) | _NORM_ON, fixed=_SIGMOID, tensors=_biased(SELECTION_BIAS)
    ),
    "cohere2_moe": Family(
        keys=_sizes("num_experts", "intermediate_size") | _NORM_ON | _shared_count(0, "num_shared_experts"),
        fixed=_SIGMOID,
        written={"expert_selection_fn": "sigmoid", "shared_expert_combination_strategy": "sum"},
        shared="shared_experts",
    ),
    "deepseek_ocr2_text": _DEEPSEEK_V2,
    "deepseek_v32": _DEEPSEEK_V3,
    "diffusion_gemma_text": replace(CORE_FAMILIES["gemma4_text"], layers="model.decoder.layers"),
    "dots1": _like_deepseek_v3(_NORM_OFF, _shared_count(None)),
    "dots3_note_text": _like_deepseek_v3(
        {
            "shared_intermediate": key(
                "shared_experts_intermediate_size", "moe_shared_expert_intermediate_size", default=1536
            )
        }
    ),
    "exaone_moe": _like_deepseek_v3(
        _scale(2.5),
        _shared_count(1, "num_shared_experts"),
        sizes=_QWEN,
        tensors=_biased("e_score_correction_bias"),
    ),
    "flex_olmo": CORE_FAMILIES["olmoe"],
    "flint": replace(_PLAIN_SHARED, fixed=_SIGMOID | _ONE_SHARED),
    "glm4_moe_lite": _like_deepseek_v3(_scale(1.8)),
    "glm4v_moe_text": _like_deepseek_v3(),
    "glm5_next_text": _like_deepseek_v3(_scale(2.5), _LIMIT_10, activation_key=None),
    "glm_moe_dsa": _like_deepseek_v3(_scale(2.5), **_AS_V2),
    "granitemoe_swa": replace(
        _GRANITE_SHARED,
        tensors={"router": "block_sparse_moe.router.weight"},
        fused_names=("block_sparse_moe.experts.gate_up_proj", "block_sparse_moe.experts.down_proj"),
    ),
    "granitemoehybrid": replace(
        _GRANITE_SHARED, keys=_LOCAL | {"shared_intermediate": key("shared_intermediate_size", default=1024)}
    ),
    "granitemoeshared": _GRANITE_SHARED,
    "hunyuan_v1_moe": Family(
        keys=_sizes("num_experts", "intermediate_size", "moe_topk"),
        fixed={"renormalize": True} | _ONE_SHARED,
        tensors={"router": "gate.wg.weight"},
        shared="shared_mlp",
    ),
    "hy_v3": Family(
        keys=_QWEN | _scale(2.826, "router_scaling_factor") | _shared_count(1, "num_shared_experts"),
        fixed=_NORMED_SIGMOID,
        tensors=_biased("expert_bias", "router.gate.weight"),
        shared="shared_mlp",
    ),
    "hy_v4": _HY_V4,
    "hy_v4_vl_text": _HY_V4,
    "jamba": Family(
        keys=_sizes("num_experts", "intermediate_size"),
        block="feed_forward",
        tensors={"router": "router.weight"},
    ),
    "kimi_linear": _like_deepseek_v3(
        _scale(2.446),
        _KIMI_KEYS,
        sizes=_QWEN,
        block="block_sparse_moe",
        names=W_NAMES,
        shared_names=PROJ_NAMES,
    ),
    "laguna": Family(
        keys=_QWEN | _scale(1.0, "moe_routed_scaling_factor") | _SHARED_WIDTH,
        fixed=_NORMED_SIGMOID | _ONE_SHARED,
        tensors=_biased("experts.e_score_correction_bias"),
        shared="shared_expert",
    ),
    "lara_mini": replace(_PLAIN_SHARED, fused=True),
    "lfm2_moe": Family(
        keys=_QWEN | _scale(1.0) | _NORM_ON,
        fixed=_SIGMOID,
        block="feed_forward",
        tensors=_biased("expert_bias"),
        names=W_NAMES,
        sum_epsilon=1e-6,
        activation_key=None,
    ),
    "longcat_flash": Family(
        keys=_sizes("n_routed_experts", "expert_ffn_hidden_size", "moe_topk") | _scale(6.0),
        tensors=_biased("router.e_score_correction_bias", "router.classifier.weight"),
        zero_experts_key="zero_expert_num",
    ),
    "mellum": Family(keys=_QWEN | _NORM_ON),
    "mimo_v2_flash": Family(
        keys=_ROUTED | _scale(1.0) | _groups() | _NORM_ON, fixed=_SIGMOID, tensors=_biased(SELECTION_BIAS)
    ),
    "minicpm5_moe": _like_deepseek_v3(_scale(3.66)),
    "minimax": CORE_FAMILIES["mixtral"],
    "minimax_m3_vl_text": Family(
        keys=_LOCAL | _scale(2.0) | {"shared_intermediate": key("shared_intermediate_size")},
        fixed=_NORMED_SIGMOID | _ONE_SHARED | _OPENAI_SWIGLU,
        optional_keys=_SWIGLU_KEYS,
        block="block_sparse_moe",
        tensors=_biased("e_score_correction_bias"),
        names=W_NAMES,
        shared="shared_experts",
        shared_names=PROJ_NAMES,
        activation_key=None,
    ),
    "mistral4": Family(
        keys=_MISTRAL_KEYS | _NORM_ON, fused=True, shared="shared_experts", group_score="top2"
    ),
    "mistral_large4_text": Family(
        keys=_MISTRAL_KEYS,
        fixed={"renormalize": True},
        block="",
        names=W_NAMES,
        shared="shared_experts",
        group_score="top2",
    ),
    "openai_privacy_filter": replace(CORE_FAMILIES["gpt_oss"], interleaved=False),
    "qwen3_5_moe_text": replace(
        _QWEN2, keys=_QWEN | _SHARED_WIDTH, fixed={**_QWEN2.fixed, "renormalize": True}, fused=True
    ),
    "qwen3_omni_moe_talker_text": replace(_QWEN2, layers="talker.model.layers"),
    "qwen3_omni_moe_text": Family(keys=_QWEN | _NORM_ON, layers="thinker.model.layers"),
    "qwen3_vl_moe_text": Family(keys=_QWEN, fixed={"renormalize": True}, fused=True, input_major=True),
    "qwen4_exp_text": _QWEN3_NEXT,
    "qwen4_moe_text": _QWEN3_NEXT,
    "solar_open": _like_deepseek_v3(),
    "step3p5": Family(
        keys=_QWEN
        | _scale(1.0, "moe_router_scaling_factor")
        | {
            "experts": key("moe_num_experts", "n_routed_experts", "num_experts"),
            "top_k": key("moe_top_k", "num_experts_per_tok"),
            "shared_intermediate": key("share_expert_dim", "share_expert_dims"),
        },
        fixed=_NORMED_SIGMOID | _ONE_SHARED,
        block="",
        tensors=_biased("moe.router_bias", "moe.gate.weight"),
        fused=True,
        fused_names=("moe.gate_proj.weight", "moe.up_proj.weight", "moe.down_proj.weight"),
        shared="share_expert",
        activation_key=None,
    ),
    "unlimited_ocr_text": replace(_DEEPSEEK_V2, keys={**_DEEPSEEK_V2.keys, **_groups()}),
}

# Other model types of a family: multimodal wrappers, and the names that a model's own code uses.
ALIASES = {
    "aria": "aria_text",
    "deepseek_ocr2": "deepseek_ocr2_text",
    "deepseek_ref": "deepseek_v4",
    "diffusion_gemma": "diffusion_gemma_text",
    "dots3_note": "dots3_note_text",
    "gemma4": "gemma4_text",
    "glm4v_moe": "glm4v_moe_text",
    "glm5_next": "glm5_next_text",
    "hy_v4_vl": "hy_v4_vl_text",
    "kimi_k2": "deepseek_v3",
    "kimi_k25": "deepseek_v3",
    "llama4": "llama4_text",
    "mimo_v2": "mimo_v2_flash",
    "minimax_m3": "minimax_m3_vl_text",
    "minimax_m3_vl": "minimax_m3_vl_text",
    "mistral_large4": "mistral_large4_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
    "qwen3_omni_moe": "qwen3_omni_moe_text",
    "qwen3_omni_moe_thinker": "qwen3_omni_moe_text",
    "qwen3_vl_moe": "qwen3_vl_moe_text",
    "qwen4_exp": "qwen4_exp_text",
    "qwen4_moe": "qwen4_moe_text",
    "step3p7": "step3p5",
    "unlimited_ocr": "unlimited_ocr_text",
}

# The MoE model types that are refused, by the feature that they need.
UNSUPPORTED = {
    name: feature
    for feature, names in {
        "experts stacked along the rows of one matrix": ("dbrx",),
        "product-key routing over rank-one experts": ("doge",),
        "a norm on each expert's output": ("ergo", "muse_spark", "muse_spark_text"),
        "separate experts for text and image tokens": ("ernie4_5_vl_moe", "ernie4_5_vl_moe_text"),
        "shared experts that the router weights": ("inkling_mm_model", "inkling_text"),
        "a soft-capped SwiGLU": ("inkling2", "inkling2_text", "inkling2_loop", "inkling2_loop_text"),
        "a bias on the layer's output": ("jetmoe",),
        "a selection bias on the logits, not the scores": ("kolibri1", "kolibri1_1"),
        "an expert capacity, beyond which tokens are dropped": ("nllb-moe", "switch_transformers"),
        "experts chosen by data set, with no router": ("vitpose", "vitpose_backbone"),
        "a router that is an MLP with state from the layer before": ("zaya",),
    }.items()
    for name in names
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
