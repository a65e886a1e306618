"""The `transformers` target: each family's own MoE block, filled by `from_pretrained`."""

import importlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AutoConfig, PreTrainedConfig
from transformers.utils import logging

logging.disable_progress_bar()

_ALIGNMENT = 16  # bytes; torch's grouped_mm asks it of every row stride
_QUANTIZATION_FILES = ("quantize_config.json", "hf_quant_config.json")  # of older GPTQ and ModelOpt releases
_MOST_COPIED_GIB = 2  # by batched_mm, which would ask for hundreds on a real layer's batch
_MULTIMODAL_PREFIXES = {r"^(?:language_model\.model|model\.language_model)\.layers\.": "model.layers."}
# A one-layer config leaves out the rest of the model, and these defaults of transformers' do not fit it.
_UNSTATED: dict[str, dict[str, Any]] = {
    "deepseek_v2": {"num_attention_heads": 1},
    "deepseek_v4": {"num_hash_layers": 0},
}


class Block(NamedTuple):
    """Where transformers keeps a family's block."""

    stem: str  # what its class names start with
    name: str = "SparseMoeBlock"
    attribute: str = "mlp"  # of the decoder layer
    package: str | None = None  # None: as the model type


BLOCKS = {
    "qwen3_moe": Block("Qwen3Moe"),
    "mixtral": Block("Mixtral"),
    "olmoe": Block("Olmoe"),
    "qwen2_moe": Block("Qwen2Moe"),
    "qwen3_next": Block("Qwen3Next"),
    "deepseek_v2": Block("DeepseekV2", "Moe"),
    "deepseek_v3": Block("DeepseekV3", "MoE"),
    "glm4_moe": Block("Glm4Moe", "MoE"),
    "deepseek_v4": Block("DeepseekV4"),
    "llama4_text": Block("Llama4", "TextMoe", "feed_forward", "llama4"),
    "gpt_oss": Block("GptOss", "MLP"),
    "granitemoe": Block("GraniteMoe", "MoE", "block_sparse_moe"),
    "phimoe": Block("Phimoe"),
    "minimax_m2": Block("MiniMaxM2"),
    "ernie4_5_moe": Block("Ernie4_5_Moe"),
    "nemotron_h": Block("NemotronH", "MoE", "mixer"),
    "gemma4_text": Block("Gemma4", "", "", "gemma4"),
}


class _Gemma4Block(nn.Module):
    """Gemma 4 has no block class: its decoder layer calls the router and the experts itself."""

    def __init__(self, modeling: Any, config: Any) -> None:
        super().__init__()
        self.router = modeling.Gemma4TextRouter(config)
        self.experts = modeling.Gemma4TextExperts(config)

    def forward(self, hidden_states: Tensor) -> Any:
        _, weights, ids = self.router(hidden_states[0])
        return self.experts(hidden_states[0], ids, weights)


def _build(modeling: Any, config: Any, layer: int) -> Any:
    block = BLOCKS[config.model_type]
    if config.model_type == "gemma4_text":
        return _Gemma4Block(modeling, config)
    make = getattr(modeling, block.stem + block.name)
    return make(config, layer) if config.model_type == "deepseek_v4" else make(config)


@cache
def _model_class(model_type: str) -> Any:
    """The family's model, with nothing in it but one block under its usual name."""
    block = BLOCKS[model_type]
    package = block.package or model_type
    modeling = importlib.import_module(f"transformers.models.{package}.modeling_{package}")
    base = getattr(modeling, f"{block.stem}PreTrainedModel")

    def initialize(self: Any, config: Any, layer: int) -> None:
        base.__init__(self, config)
        built = _build(modeling, config, layer)
        held = nn.ModuleDict({block.attribute: built}) if block.attribute else built
        self.model = nn.ModuleDict({"layers": nn.ModuleDict({str(layer): held})})
        self.post_init()

    members = {
        "__init__": initialize,
        "__module__": modeling.__name__,  # a class from elsewhere gets none of the family's conversions
        "base_model_prefix": "model",
        "_keys_to_ignore_on_load_unexpected": [".*"],  # the rest of the model
    }
    return type(f"{block.stem}OneBlock", (base,), members)


def _read_config(checkpoint: Path, layer: int) -> Any:
    whole, _ = PreTrainedConfig.get_config_dict(checkpoint)  # it has a spelling of its own for infinity
    settings = whole.get("text_config") or whole
    model_type = settings.get("model_type")
    if model_type not in BLOCKS:
        raise NotImplementedError(f"the adapter has no block for {model_type}")
    has_side_file = any((checkpoint / name).exists() for name in _QUANTIZATION_FILES)
    if has_side_file or whole.get("quantization_config") or settings.get("quantization_config"):
        raise NotImplementedError("the adapter loads unquantized checkpoints only")
    config = AutoConfig.for_model(**_UNSTATED.get(model_type, {}) | settings)
    if config.model_type == "deepseek_v4" and config.mlp_layer_types[layer] == "hash_moe":
        raise NotImplementedError("a hash_moe layer routes by token ids, not by hidden states")
    return config


def _check_alignment(experts: nn.Module) -> None:
    matrices = [each for each in experts.parameters() if each.dim() == 3]
    if any(size * each.element_size() % _ALIGNMENT for each in matrices for size in each.shape[1:]):
        raise NotImplementedError(f"grouped_mm needs widths that are multiples of {_ALIGNMENT} bytes")


def _check_copies(experts: nn.Module, arguments: tuple[Tensor, ...]) -> None:
    slots = arguments[1].numel()
    if slots * sum(each[0].nbytes for each in experts.parameters()) > _MOST_COPIED_GIB * 2**30:
        raise NotImplementedError(f"batched_mm copies an expert for each slot: over {_MOST_COPIED_GIB} GiB")


def load(
    checkpoint: Path, layer: int, device: str, dtype: torch.dtype, experts_implementation: str = "eager"
) -> Callable[[Tensor], Tensor]:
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
        key_mapping=_MULTIMODAL_PREFIXES,
        use_safetensors=True,
        output_loading_info=True,
    )
    if report["missing_keys"]:  # transformers would go on with random values
        raise ValueError(f"transformers found no tensor for {min(report['missing_keys'])}")
    block = model.model.layers[str(layer)].get_submodule(BLOCKS[config.model_type].attribute).to(device)
    if experts_implementation == "grouped_mm":
        _check_alignment(block.experts)
    if experts_implementation == "batched_mm":
        block.experts.register_forward_pre_hook(_check_copies)

    def forward(hidden_states: Tensor) -> Tensor:
        result = block(hidden_states[None])
        output: Tensor = result[0] if isinstance(result, tuple) else result  # some add the router's scores
        return output[0] if output.dim() == 3 else output

    return forward


load.supports = {  # type: ignore[attr-defined]
    "format": "unquantized",
    "knobs": {"experts_implementation": ["eager", "batched_mm", "grouped_mm"]},
}
