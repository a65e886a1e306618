"""The MoE layers of published models, by name, as their configs are read."""

from typing import NamedTuple

from moehunt.cases.checkpoints.summary import HASH_LAYERS
from moehunt.cases.fields import Values
from moehunt.cases.shapes import MODEL_ROUTINGS


class Row(NamedTuple):
    """One model's layer. `fields` are those of a `Case` in bf16."""

    repo: str  # on the Hugging Face Hub
    fields: Values
    notes: tuple[str, ...] = ()  # how the generated layer differs from the model's


def _layer(family: str, routing: str, hidden: int, intermediate: int, **options: object) -> Values:
    fields = MODEL_ROUTINGS[routing] | {"family": family, "hidden": hidden, "intermediate": intermediate}
    if fields.get("num_expert_group") == 1:  # one group is none
        del fields["num_expert_group"], fields["topk_group"]
    return fields | options


def _shared(width: int | None = None) -> Values:
    return {"shared_experts": 1, "shared_intermediate": width}


def _quantized(format: str, bits: int, scales: str, group: int | None, inputs: str | None) -> Values:
    weights = {"format": format, "weight_bits": bits, "weight_scales": scales, "group_size": group}
    return weights | {"input_quant": inputs}


_FP8 = _quantized("fp8_deepseek", 8, "block", 128, "fp8_group")
_NVFP4 = _quantized("nvfp4_modelopt", 4, "group", 16, "nvfp4")
_INT4 = _quantized("packed_int", 4, "group", 32, None)
_MXFP4 = _quantized("mxfp4_gpt_oss", 4, "group", 32, None)
_UE8M0: Values = {"scale_fmt": "ue8m0"}
_V4_FP4 = _quantized("mxfp4_deepseek", 4, "group", 32, "fp8_group") | _UE8M0
_PLAIN_SHARED: Values = {"left_unquantized": "shared"}
_CLAMPED: Values = {"swiglu_limit": 7.0, "swiglu_alpha": 1.702, "swiglu_beta": 1.0}

_DEEPSEEK_V3 = _layer("deepseek_v3", "deepseek-v3", 7168, 2048, **_shared())
_DEEPSEEK_V32 = _DEEPSEEK_V3 | {"family": "deepseek_v32"}
_V4_FLASH = _layer("deepseek_v4", "deepseek-v4-flash", 4096, 2048, swiglu_limit=10.0, **_shared())
_V4_PRO = _layer("deepseek_v4", "deepseek-v4-pro", 7168, 3072, swiglu_limit=10.0, **_shared())
_KIMI_K2 = _layer("deepseek_v3", "kimi-k2", 7168, 2048, **_shared())
_GLM_5 = _layer("glm_moe_dsa", "glm-5", 6144, 2048, **_shared())
_MINIMAX_M3 = _layer("minimax_m3_vl_text", "glm-4.5-air", 6144, 3072, top_k=4, routed_scaling_factor=2.0)
_QWEN3_30B = _layer("qwen3_moe", "qwen3", 2048, 768)
_QWEN3_235B = _layer("qwen3_moe", "qwen3", 4096, 1536)
_QWEN35 = _layer("qwen3_5_moe_text", "qwen3-next", 4096, 1024, shared_gate=True, **_shared(1024))
_GPT_OSS = _CLAMPED | _MXFP4 | {"w1_bias": True, "w2_bias": True}
_NEMOTRON_NANO = _layer("nemotron_h", "nemotron-3-nano", 2688, 1856, activation="relu2", **_shared(3712))
_NEMOTRON_SUPER = _layer("nemotron_h", "nemotron-3-super", 4096, 2688, activation="relu2", **_shared(5376))
_NEMOTRON_ULTRA = _NEMOTRON_SUPER | {"hidden": 8192, "intermediate": 5120, "latent": 2048} | _shared(10240)
_STEP = _layer("step3p5", "step-3.5-flash", 4096, 1280, routed_scaling_factor=3.0, **_shared(1280))

OTHER_SHARED_FORMAT = "the shared expert is generated in the routed experts' format, and not in its own"
OTHER_INPUT_GROUP = "the inputs are quantized in groups of {}, and the model's in groups of {}"
_V4_NOTES = (HASH_LAYERS.format("0, 1, 2"), OTHER_INPUT_GROUP.format(32, 128), OTHER_SHARED_FORMAT)

MODELS = {
    "deepseek-v3": Row("deepseek-ai/DeepSeek-V3", _DEEPSEEK_V3 | _FP8),
    "deepseek-v3.2": Row("deepseek-ai/DeepSeek-V3.2", _DEEPSEEK_V32 | _FP8 | _UE8M0),
    "deepseek-v3.2-nvfp4": Row("nvidia/DeepSeek-V3.2-NVFP4", _DEEPSEEK_V32 | _NVFP4),
    "deepseek-v4-flash": Row("deepseek-ai/DeepSeek-V4-Flash", _V4_FLASH | _V4_FP4, _V4_NOTES),
    "deepseek-v4-pro": Row("deepseek-ai/DeepSeek-V4-Pro", _V4_PRO | _V4_FP4, _V4_NOTES),
    "glm-5": Row("zai-org/GLM-5", _GLM_5),
    "glm-5.2-fp8": Row("zai-org/GLM-5.2-FP8", _GLM_5 | _FP8),
    "glm-5.2-nvfp4": Row("nvidia/GLM-5.2-NVFP4", _GLM_5 | _NVFP4 | _PLAIN_SHARED),
    "gpt-oss": Row("openai/gpt-oss-120b", _layer("gpt_oss", "gpt-oss-120b", 2880, 2880) | _GPT_OSS),
    "gpt-oss-20b": Row("openai/gpt-oss-20b", _layer("gpt_oss", "gpt-oss-20b", 2880, 2880) | _GPT_OSS),
    "kimi-k2": Row("moonshotai/Kimi-K2-Instruct", _KIMI_K2 | _FP8),
    "kimi-k2.5": Row("moonshotai/Kimi-K2.5", _KIMI_K2 | _INT4 | _PLAIN_SHARED),
    "kimi-k2.6-nvfp4": Row("nvidia/Kimi-K2.6-NVFP4", _KIMI_K2 | _NVFP4 | _PLAIN_SHARED),
    "llama4": Row(
        "meta-llama/Llama-4-Scout-17B-16E-Instruct",
        _layer("llama4_text", "llama4-scout", 5120, 8192) | _shared(),
    ),
    "llama4-maverick": Row(
        "meta-llama/Llama-4-Maverick-17B-128E-Instruct",
        _layer("llama4_text", "llama4-maverick", 5120, 8192) | _shared(),
    ),
    "mimo-v2-flash": Row(
        "XiaomiMiMo/MiMo-V2-Flash", _layer("mimo_v2_flash", "minimax-m2", 4096, 2048) | _FP8
    ),
    "minimax-m2.5": Row("MiniMaxAI/MiniMax-M2.5", _layer("minimax_m2", "minimax-m2", 3072, 1536) | _FP8),
    "minimax-m3": Row("MiniMaxAI/MiniMax-M3", _MINIMAX_M3 | _CLAMPED | _shared(3072)),
    "mixtral-8x22b": Row("mistralai/Mixtral-8x22B-v0.1", _layer("mixtral", "mixtral", 6144, 16384)),
    "nemotron-3-nano": Row("nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16", _NEMOTRON_NANO),
    "nemotron-3-super-nvfp4": Row(
        "nvidia/NVIDIA-Nemotron-3-Super-120B-A12B-NVFP4", _NEMOTRON_SUPER | {"latent": 1024} | _NVFP4
    ),
    "nemotron-3-ultra": Row("nvidia/NVIDIA-Nemotron-3-Ultra-550B-A55B-BF16", _NEMOTRON_ULTRA),
    "qwen3-30b": Row("Qwen/Qwen3-30B-A3B", _QWEN3_30B),
    "qwen3-30b-fp8": Row("Qwen/Qwen3-30B-A3B-FP8", _QWEN3_30B | _FP8),
    "qwen3-235b": Row("Qwen/Qwen3-235B-A22B", _QWEN3_235B),
    "qwen3-vl-235b": Row("Qwen/Qwen3-VL-235B-A22B-Instruct", _QWEN3_235B | {"family": "qwen3_vl_moe_text"}),
    "qwen3.5": Row("Qwen/Qwen3.5-397B-A17B", _QWEN35),
    "qwen3.5-122b": Row("Qwen/Qwen3.5-122B-A10B", _QWEN35 | {"experts": 256, "top_k": 8, "hidden": 3072}),
    "step-3.7-flash": Row("stepfun-ai/Step-3.7-Flash", _STEP),
    "step-3.7-flash-fp8": Row("stepfun-ai/Step-3.7-Flash-FP8", _STEP | _FP8),
}
