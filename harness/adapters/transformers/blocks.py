"""The `transformers` target: each family's own MoE block, filled by `from_pretrained`."""

import importlib
import inspect
import re
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoConfig, PreTrainedConfig, conversion_mapping
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES, model_type_to_module_name
from transformers.utils import logging

from moehunt.harness.adapters.cublas import sum_split_k_in_fp32
from moehunt.harness.adapters.transformers.limits import check_batched_mm, check_grouped_mm
from moehunt.harness.adapters.transformers.model_types import ALIASES, CORE, HOLDERS, OTHERS
from moehunt.harness.adapters.transformers.quantized import SUPPORTS, dequantizing

logging.disable_progress_bar()
sum_split_k_in_fp32()

_FAMILIES = [name for name in (*CORE, *OTHERS) if name in CONFIG_MAPPING_NAMES]
_PREFIXES = r"^(?:language_model\.model|model\.language_model|{})\.layers\."

_GRANITE = {"block_sparse_moe": "MoE", "shared_mlp": "MLP"}
_GEMMA = {"router": "TextRouter", "experts": "TextExperts"}
# The MoE modules of a decoder layer: each attribute, and how its class's name ends.
_USUAL_BLOCK = {"mlp": "SparseMo[eE]Block|Mo[eE]|MoELayer"}
BLOCKS = {
    "diffusion_gemma_text": _GEMMA,
    "gemma4_text": _GEMMA,
    "gpt_oss": {"mlp": "MLP"},
    "granitemoe": {"block_sparse_moe": "MoE"},
    "granitemoe_swa": _GRANITE,
    "granitemoehybrid": _GRANITE,
    "granitemoeshared": _GRANITE,
    "jamba": {"feed_forward": "SparseMoeBlock"},
    "lfm2_moe": {"feed_forward": "SparseMoeBlock"},
    "llama4_text": {"feed_forward": "TextMoe"},
    "nemotron_h": {"mixer": "MoE"},
    "openai_privacy_filter": {"mlp": "MLP"},
    "qwen3_omni_moe_talker_text": {"mlp": "TalkerTextSparseMoeBlock"},
    "qwen3_omni_moe_text": {"mlp": "ThinkerTextSparseMoeBlock"},
}
# Where transformers files some of a text model's weight conversions under another name.
_CONVERSIONS = {
    "deepseek_ocr2_text": "deepseek_ocr2",
    "dots3_note_text": "Dots3NoteTextModel",
    "glm4v_moe_text": "glm4v_moe",
    "minimax_m3_vl_text": "minimax_m3_vl",
    "mistral_large4_text": "mistral_large4",
    "qwen3_omni_moe_talker_text": "qwen3_omni_moe",
    "qwen3_vl_moe_text": "qwen3_vl_moe",
    "step3p5": "step3p7",
    "unlimited_ocr_text": "UnlimitedOcrTextModel",
}


def _class_in(modeling: Any, ending: str) -> Any:
    """The language model's class with the shortest name that has this `ending`."""
    names = [
        name
        for name, each in vars(modeling).items()
        if re.fullmatch(rf"(?!.*(Vision|Audio)).+({ending})", name) and each.__module__ == modeling.__name__
    ]
    return getattr(modeling, min(names, key=len))


def _build(modeling: Any, config: Any, layer: int) -> nn.ModuleDict:
    modules = nn.ModuleDict()
    for attribute, ending in BLOCKS.get(config.model_type, _USUAL_BLOCK).items():
        if attribute != "shared_mlp" or config.shared_intermediate_size:
            make = _class_in(modeling, ending)
            takes_layer = "layer_idx" in inspect.signature(make).parameters
            modules[attribute] = make(config, layer) if takes_layer else make(config)
    if config.model_type == "axk1":  # its checkpoints have this norm in the decoder layer, after the block
        modules["mlp"].post_mlp_layernorm = nn.Identity()
    return modules


def _forward(modules: Any, hidden_states: Tensor, input_ids: Tensor | None = None) -> Any:
    """Calls the modules as their decoder layer does."""
    if "router" in modules:
        _, weights, ids = modules.router(hidden_states)
        return modules.experts(hidden_states, ids, weights)
    batch = [each[None] for each in (hidden_states, input_ids) if each is not None]
    results = [module(*batch) for module in modules.values()]
    first, *others = (each[0] if isinstance(each, tuple) else each for each in results)  # some add the scores
    output = sum(others, first)
    return output[0] if output.dim() == 3 else output


@cache
def _model_class(model_type: str) -> Any:
    """The family's model, with nothing in it but one block under its usual name."""
    package = model_type_to_module_name(model_type)
    modeling = importlib.import_module(f"transformers.models.{package}.modeling_{package}")
    base, name = _class_in(modeling, "PreTrainedModel"), f"OneBlockOf_{model_type}"
    if model_type in _CONVERSIONS:
        whole = conversion_mapping.get_checkpoint_conversion_mapping(_CONVERSIONS[model_type]) or []
        own = [each for each in whole if re.search("expert|moe|gate_proj", str(each.source_patterns))]
        own += conversion_mapping.get_checkpoint_conversion_mapping(model_type) or []
        conversion_mapping.register_checkpoint_conversion_mapping(name, own, overwrite=True)

    def initialize(self: Any, config: Any, layer: int) -> None:
        base.__init__(self, config)
        self.model = nn.ModuleDict({"layers": nn.ModuleDict({str(layer): _build(modeling, config, layer)})})
        self.post_init()

    members = {
        "__init__": initialize,
        "__module__": modeling.__name__,  # a class from elsewhere gets none of the family's conversions
        "base_model_prefix": "model",
        "_keys_to_ignore_on_load_unexpected": [".*"],  # the rest of the model
    }
    return type(name, (base,), members)


def _read_config(checkpoint: Path, layer: int) -> Any:
    whole, _ = PreTrainedConfig.get_config_dict(checkpoint)  # it has a spelling of its own for infinity
    settings = dict(whole)
    for name in ("thinker_config", "text_config", "llm_config", "language_config"):
        nested = settings.pop(name, None) or {}
        settings |= {key: value for key, value in nested.items() if value is not None or key not in settings}
    model_type = settings["model_type"] = ALIASES.get(settings["model_type"], settings["model_type"])
    if model_type not in _FAMILIES:
        raise NotImplementedError(f"the adapter has no block for {model_type}")
    settings = dequantizing(settings, checkpoint)
    if model_type == "dots3_note_text" and settings.get("n_routed_experts") == 1:
        raise NotImplementedError("the config of Dots 3 Note asks for at least two experts")
    if "num_attention_heads" in settings:
        config = AutoConfig.for_model(**settings)
    else:  # a config of the MoE layer alone, whose hidden size need not fit the default attention
        hidden = settings.pop("hidden_size")
        config = AutoConfig.for_model(**{"num_hash_layers": 0} | settings)
        config.hidden_size = hidden
    if model_type == "qwen3_vl_moe_text" and config.hidden_size / config.moe_intermediate_size in (1, 2):
        raise NotImplementedError(
            "transformers tells Qwen3-VL's layout by its shapes, and one here is square"
        )
    is_hash = model_type == "deepseek_v4" and config.mlp_layer_types[layer : layer + 1] == ["hash_moe"]
    if is_hash and "vocab_size" not in settings:
        raise NotImplementedError("transformers sizes a hash layer's table by vocab_size, which is missing")
    return config


def load(
    checkpoint: Path, layer: int, device: str, dtype: torch.dtype, experts_implementation: str = "eager"
) -> Callable[..., Tensor]:
    config = _read_config(checkpoint, layer)
    if config.model_type == "llama4_text" and experts_implementation != "eager":
        raise NotImplementedError("Llama 4 has only the eager experts implementation")
    model, report = _model_class(config.model_type).from_pretrained(
        checkpoint,
        layer,
        config=config,
        dtype=dtype,
        experts_implementation=experts_implementation,
        attn_implementation="eager",
        key_mapping={_PREFIXES.format(HOLDERS.get(config.model_type, "model")): "model.layers."},
        use_kernels=False,  # on a GPU it would otherwise fetch other code from the Hub
        use_safetensors=True,
        output_loading_info=True,
    )
    if report["missing_keys"]:  # transformers would go on with random values
        raise ValueError(f"transformers found no tensor for {min(report['missing_keys'])}")
    modules = model.model.layers[str(layer)].to(device)
    experts = next(module for name, module in modules.named_modules() if name.rpartition(".")[2] == "experts")
    if any(each.dim() == 3 and each.dtype != dtype for each in experts.parameters()):
        raise TypeError("transformers left the experts in another dtype than the model's")
    # The known findings show this fault in the core families. The others have copies of the same router.
    is_grouped = any(getattr(each, "num_group", None) for each in modules.modules())
    if is_grouped and experts.num_experts == 1 and config.model_type not in CORE:
        raise NotImplementedError("transformers takes the two best of each group, even of a single expert")
    if experts_implementation == "grouped_mm":
        check_grouped_mm(experts.parameters())
    if experts_implementation == "batched_mm":
        experts.register_forward_pre_hook(
            lambda own, given: check_batched_mm(own.parameters(), given[1].numel())
        )
    return partial(_forward, modules)


load.supports = {  # type: ignore[attr-defined]
    "family": _FAMILIES,
    **SUPPORTS,
    "hash_routing": [False, True],
    "knobs": {"experts_implementation": ["eager", "batched_mm", "grouped_mm"]},
}
