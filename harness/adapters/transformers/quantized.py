"""The quantized checkpoints that transformers loads by itself. It is asked to dequantize them."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

from safetensors import safe_open

from moehunt.harness.adapters.declaring import not_run, require

_FORMATS = "unquantized fp8 fp8_deepseek int packed_int mxfp8 mxfp4 mxfp4_gpt_oss mxfp4_deepseek nvfp4"
SUPPORTS = {
    "format": _FORMATS.split(),
    "act_order": False,  # compressed-tensors has dropped it
    "left_unquantized": [None, "shared"],  # it converts all of a layer's experts in one way
    "conventions": ["unquantized_inputs"],
}
# Each method that it can dequantize, and the modules that it needs for that.
_METHODS = {"compressed-tensors": ["compressed_tensors"], "fp8": ["accelerate"], "mxfp4": []}
_SIDE_FILES = ("quantize_config.json", "hf_quant_config.json")
# It reads these families' experts only as stacked tensors, and the tools quantize them one by one.
_STACKED = """
    aria_text diffusion_gemma_text gemma4_text gpt_oss granitemoe granitemoe_swa granitemoehybrid
    granitemoeshared hy_v4 hy_v4_vl_text lara_mini mistral4 openai_privacy_filter qwen3_vl_moe_text step3p5
""".split()
_STACKED_BY_METHOD = {
    "compressed-tensors": [*_STACKED, "minimax_m3_vl_text"],  # its shared expert's gate and up are joined
    "fp8": [*_STACKED, "llama4_text"],
}
_SHOWS_PARTIAL_BLOCKS = "olmoe"  # so that the known finding excuses no wrong value in another family


def dequantizing(settings: dict[str, Any], checkpoint: Path) -> dict[str, Any]:
    """The model's `settings`, with those that make transformers dequantize its weights as it loads them."""
    if not (quantization := settings.get("quantization_config")):
        has_side_file = any((checkpoint / name).exists() for name in _SIDE_FILES)
        require(
            not (has_side_file or settings.get("compression_config")),
            "transformers reads a quantization only from config.json's quantization_config",
        )
        return settings
    method, family = quantization.get("quant_method"), settings["model_type"]
    require(method in _METHODS, f"transformers cannot dequantize a checkpoint of the method {method}")
    require(
        family not in _STACKED_BY_METHOD.get(method, ()),
        "transformers has no conversion for this family's quantized experts",
    )
    if method == "fp8" and family != _SHOWS_PARTIAL_BLOCKS:
        require(
            not _has_partial_block(checkpoint, quantization.get("weight_block_size") or (1, 1)),
            "transformers takes the FP8 blocks to divide each weight, which is a known finding",
        )
    for module in _METHODS[method]:
        if not find_spec(module):
            raise not_run(f"{module} is not installed")
    return settings | {"quantization_config": quantization | {"dequantize": True}}


def _has_partial_block(checkpoint: Path, block: tuple[int, int]) -> bool:
    """In an FP8 weight of an expert, after a whole block."""
    for path in checkpoint.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            weights = (file.get_slice(name) for name in file.keys() if "expert" in name)  # noqa: SIM118
            for shape in (each.get_shape() for each in weights if each.get_dtype() == "F8_E4M3"):
                if any(size > side and size % side for size, side in zip(shape[-2:], block, strict=False)):
                    return True
    return False
