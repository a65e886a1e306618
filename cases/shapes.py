"""Sizes and routing of real models' layers, and sizes that pass 2^31 elements."""

from moehunt.cases.case import Case
from moehunt.cases.fields import Values


def _shape(experts: int, top_k: int, hidden: int, intermediate: int) -> Values:
    return {"experts": experts, "top_k": top_k, "hidden": hidden, "intermediate": intermediate}


REAL_SHAPES = {
    "qwen3-30b": _shape(128, 8, 2048, 768),
    "mixtral-tp2": _shape(8, 2, 4096, 7168),
    "deepseek-v3-tp8": _shape(256, 8, 7168, 256),
    "deepseek-v3": _shape(256, 8, 7168, 2048),
}

# Whole layers, by the names that `moehunt bench` takes. Llama 4 is Scout, and gpt-oss the 120b.
MODEL_SHAPES = {
    "mixtral": _shape(8, 2, 4096, 14336),
    "qwen3-30b": REAL_SHAPES["qwen3-30b"],
    "qwen3-235b": _shape(128, 8, 4096, 1536),
    "deepseek-v3": REAL_SHAPES["deepseek-v3"],
    "gpt-oss": _shape(128, 4, 2880, 2880),
    "gpt-oss-20b": _shape(32, 4, 2880, 2880),
    "llama4": _shape(16, 1, 5120, 8192),
    "llama4-maverick": _shape(128, 1, 5120, 8192),
}


def _routing(experts: int, top_k: int, **options: object) -> Values:
    return {"experts": experts, "top_k": top_k, **options}


def _biased(experts: int, top_k: int, groups: tuple[int, int] | None = None, **options: object) -> Values:
    """DeepSeek-V3's way: sigmoid scores, a selection bias, renormalized weights, and `groups` (all, kept)."""
    usual: Values = {"scoring_func": "sigmoid", "e_score_correction_bias": "small", "renormalize": True}
    grouped = {"num_expert_group": groups[0], "topk_group": groups[1]} if groups else {}
    return _routing(experts, top_k, **(usual | grouped | options))


# One published model for each combination of experts, top-k and groups.
MODEL_ROUTINGS = {
    "deepseek-v3": _biased(256, 8, (8, 4), routed_scaling_factor=2.5),
    "qwen3": _routing(128, 8, renormalize=True),
    "kimi-k2": _biased(384, 8, (1, 1), routed_scaling_factor=2.827),
    "qwen3-next": _routing(512, 10, renormalize=True),
    "nemotron-3-super": _biased(512, 22, (1, 1), routed_scaling_factor=5.0),
    "deepseek-v2": _routing(160, 6, num_expert_group=8, topk_group=3, routed_scaling_factor=16.0),
    "gpt-oss-120b": _routing(128, 4, scoring_func="topk_softmax"),
    "llama4-maverick": _routing(128, 1, scoring_func="sigmoid", apply_router_weight_on_input=True),
    "kimi-k3": _biased(896, 16, (1, 1)),
    "minimax-m2": _biased(256, 8),
    "qwen1.5-moe": _routing(60, 4),
    "glm-4.5": _biased(160, 8, (1, 1), routed_scaling_factor=2.5),
    "glm-4.5-air": _biased(128, 8, (1, 1)),
    "glm-5": _biased(256, 8, (1, 1), routed_scaling_factor=2.5),
    "deepseek-v4-flash": _biased(256, 6, scoring_func="sqrtsoftplus", routed_scaling_factor=1.5),
    "deepseek-v4-pro": _biased(384, 6, scoring_func="sqrtsoftplus", routed_scaling_factor=2.5),
    "nemotron-3-nano": _biased(128, 6, (1, 1), routed_scaling_factor=2.5),
    "step-3.5-flash": _biased(288, 8),
    "longcat-flash": _routing(768, 12, e_score_correction_bias="small", routed_scaling_factor=6.0),
    "deepseek-v2-lite": _routing(64, 6, num_expert_group=1, topk_group=1),
    "olmoe": _routing(64, 8),
    "granite-4-small": _routing(72, 10, scoring_func="topk_softmax"),
    "granite-3-3b": _routing(40, 8, scoring_func="topk_softmax"),
    "granite-3-1b": _routing(32, 8, scoring_func="topk_softmax"),
    "gpt-oss-20b": _routing(32, 4, scoring_func="topk_softmax"),
    "glm-4.7-flash": _biased(64, 4, (1, 1), routed_scaling_factor=1.8),
    "step-3": _routing(48, 3, renormalize=True),
    "minimax-text-01": _routing(32, 2, renormalize=True),
    "arctic": _routing(128, 2, renormalize=True),
    "dbrx": _routing(16, 4, renormalize=True),
    "phi-3.5-moe": _routing(16, 2, scoring_func="sparsemixer"),
    "llama4-scout": _routing(16, 1, scoring_func="sigmoid", apply_router_weight_on_input=True),
    "mixtral": _routing(8, 2, renormalize=True),
}
# The widths of published models, from where the random cases' widths end.
REAL_HIDDEN = (1536, 2048, 2560, 2688, 2816, 2880, 3072, 4096, 5120, 6144, 7168, 8192)
REAL_INTERMEDIATE = (1280, 1408, 1536, 1856, 2048, 2688, 2880, 3072, 5120, 6400, 8192, 10752, 14336, 16384)

# Races show only at real sizes, and from about a thousand tokens.
REAL_SIZE_CASES = [
    REAL_SHAPES[name] | {"tokens": tokens, "dtype": "bf16"}
    for name, tokens in (("qwen3-30b", 2048), ("mixtral-tp2", 1024), ("deepseek-v3-tp8", 128))
]

# Casting the selection bias changes the routing only with a large bias, a 16-bit dtype and close scores.
BIAS_CASE = _shape(32, 4, 8, 8) | {"tokens": 32, "dtype": "bf16", "e_score_correction_bias": "large"}

# Races are likeliest where weights are dequantized in registers, in a long and full pipeline.
_PIPELINED = _shape(4, 2, 2048, 1024) | {"dtype": "bf16", "weight_bits": 4, "weight_scales": "group"}
RACE_CASES = [
    _PIPELINED | {"format": name, "group_size": group, "tokens": tokens}
    for name, group, tokens in (("int", 128, 4096), ("packed_int", 128, 4096), ("mxfp4", 32, 96))
]

# Each takes the named buffers past 2^31 elements, where a 32-bit offset wraps.
LARGE_SIZES = {
    "weights": _shape(544, 8, 4096, 1024) | {"tokens": 64, "dtype": "bf16"},
    "input, output and down results": _shape(4, 1, 4096, 32) | {"tokens": 2**19 + 64, "dtype": "bf16"},
    "gate and up results": _shape(8, 8, 32, 4096) | {"tokens": 2**16 + 64, "dtype": "bf16"},
}


def peak_bytes(case: Case) -> int:
    """Roughly the memory that judging `case` takes: three copies of the weights, and the activations.

    With a backward pass, the judge holds the gradients of several calls too.
    """
    shared = case.shared_experts * (case.shared_intermediate or case.intermediate)
    weights = 3 * case.experts * case.hidden * case.intermediate
    weights += 3 * (case.experts * (case.latent or 0) * case.intermediate + case.hidden * shared)
    per_slot = case.hidden + (case.latent or 0) + 3 * case.intermediate
    activations = case.tokens * (
        6 * case.hidden + case.top_k * per_slot + 3 * shared + case.experts + case.row_padding
    )
    return (3 * weights + activations) * (4 if case.dtype == "fp32" else 2) * (3 if case.backward else 1)
