"""Sizes of real models' layers, and sizes that pass 2^31 elements."""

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

# Past the sizes at which kernels change their method, cut a batch into chunks or overflow a 16-bit count.
LONG_SIZES = [
    _shape(*sizes) | {"tokens": tokens}
    for tokens, *sizes in (
        (2049, 4, 2, 8, 8),
        (2, 2, 2, 4096, 16),
        (150, 160, 6, 8, 8),
        (4099, 8, 3, 8, 8),
        (2, 2, 2, 16, 2880),
        (8195, 3, 1, 8, 8),
        (70, 32, 4, 256, 256),
        (8300, 264, 8, 4, 4),
        (100, 384, 8, 8, 8),
        (65539, 2, 1, 4, 4),
    )
]

# Each takes the named buffers past 2^31 elements, where a 32-bit offset wraps.
LARGE_SIZES = {
    "weights": _shape(544, 8, 4096, 1024) | {"tokens": 64, "dtype": "bf16"},
    "input, output and down results": _shape(4, 1, 4096, 32) | {"tokens": 2**19 + 64, "dtype": "bf16"},
    "gate and up results": _shape(8, 8, 32, 4096) | {"tokens": 2**16 + 64, "dtype": "bf16"},
}


def peak_bytes(case: Case) -> int:
    """Roughly the memory that judging `case` takes: three copies of the weights, and the activations."""
    shared = case.shared_experts * (case.shared_intermediate or case.intermediate)
    weights = 3 * case.experts * case.hidden * case.intermediate
    weights += 3 * (case.experts * (case.latent or 0) * case.intermediate + case.hidden * shared)
    per_slot = case.hidden + (case.latent or 0) + 3 * case.intermediate
    activations = case.tokens * (
        6 * case.hidden + case.top_k * per_slot + 3 * shared + case.experts + case.row_padding
    )
    return (3 * weights + activations) * (4 if case.dtype == "fp32" else 2)
