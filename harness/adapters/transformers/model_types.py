"""The model types that the adapter loads. Scripts copy this file, so it cannot import moehunt's own table."""

CORE = """
    qwen3_moe mixtral olmoe qwen2_moe qwen3_next deepseek_v2 deepseek_v3 glm4_moe deepseek_v4
    llama4_text gpt_oss granitemoe phimoe minimax_m2 ernie4_5_moe nemotron_h gemma4_text
""".split()
OTHERS = """
    afmoe aria_text axk1 axk2 bailing_hybrid beam cohere2_moe deepseek_ocr2_text deepseek_v32
    diffusion_gemma_text dots1 dots3_note_text exaone_moe flex_olmo flint glm4_moe_lite glm4v_moe_text
    glm5_next_text glm_moe_dsa granitemoe_swa granitemoehybrid granitemoeshared hunyuan_v1_moe hy_v3
    hy_v4 hy_v4_vl_text jamba kimi_linear laguna lara_mini lfm2_moe longcat_flash mellum mimo_v2_flash
    minicpm5_moe minimax minimax_m3_vl_text mistral4 mistral_large4_text openai_privacy_filter
    qwen3_5_moe_text qwen3_omni_moe_talker_text qwen3_omni_moe_text qwen3_vl_moe_text qwen4_exp_text
    qwen4_moe_text solar_open step3p5 unlimited_ocr_text
""".split()
# The text model of a multimodal or renamed model type.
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
# What holds the decoder layers, where that is not `model`.
HOLDERS = {
    "nemotron_h": "backbone",
    "diffusion_gemma_text": "model.decoder",
    "qwen3_omni_moe_talker_text": "talker.model",
    "qwen3_omni_moe_text": "thinker.model",
}
