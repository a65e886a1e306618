"""The module and the model class that SGLang serves each family with."""

MODELS = {
    "qwen3_moe": ("qwen3_moe", "Qwen3MoeForCausalLM"),
    "mixtral": ("mixtral", "MixtralForCausalLM"),
    "olmoe": ("olmoe", "OlmoeForCausalLM"),
    "qwen2_moe": ("qwen2_moe", "Qwen2MoeForCausalLM"),
    "qwen3_next": ("qwen3_next", "Qwen3NextForCausalLM"),
    "deepseek_v2": ("deepseek_v2", "DeepseekV2ForCausalLM"),
    "deepseek_v3": ("deepseek_v2", "DeepseekV3ForCausalLM"),
    "glm4_moe": ("glm4_moe", "Glm4MoeForCausalLM"),
    "gpt_oss": ("gpt_oss", "GptOssForCausalLM"),
    "granitemoe": ("granitemoe", "GraniteMoeForCausalLM"),
    "phimoe": ("phimoe", "PhiMoEForCausalLM"),
    "minimax_m2": ("minimax_m2", "MiniMaxM2ForCausalLM"),
    "ernie4_5_moe": ("ernie4", "Ernie4_5_MoeForCausalLM"),
    "nemotron_h": ("nemotron_h", "NemotronHForCausalLM"),
    "gemma4_text": ("gemma4_causal", "Gemma4ForCausalLM"),
}
