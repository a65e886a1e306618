"""What keeps the first release's failures comparable: fields that it did not store, and its file names."""

import re
from pathlib import PurePath

# These sentences are in users' files, so this table never changes.
_CODES = {
    r"(\w+) has no effect": r"ignored:\1",
    r"(\w+) and (\w+) have no effect": r"ignored:\1+\2",
    "the routing weights have no effect": "ignored:topk_weights",
    "the static input scales have no effect": "ignored:input_scale",
    "weights are renormalized without being asked": "unasked:renormalize",
    "the routing weight is on the input": "unasked:apply_router_weight_on_input",
    "groups are ranked by their best member": "group_score:max",
    "groups are ranked by their two best members": "group_score:top2",
    r"experts are chosen with the (logits|scores) cast to (\w+)": r"selection_cast:\1:\2",
    r"experts are chosen with the selection bias cast to (\w+)": r"selection_cast:selection_bias:\1",
    "the selection bias is in the weights": "bias_in_weights",
    "excluded groups are hidden with 0, which beats a negative score": "groups_masked_with_zero",
    "routed_scaling_factor is applied twice": "repeated:routed_scaling_factor",
    "w2_bias is added more than once": "repeated:w2_bias",
    r"\w+ is computed as (\w+)": r"activation:\1",
    "gate and up are swapped": "gate_up_swapped",
    r"the inputs are quantized as (\w+), not (\w+)": r"input_quant:both:\2:\1",
    r"the inputs are left unquantized, not (\w+)": r"input_quant:both:\1:none",
    r"the inputs of (\w+) are quantized as (\w+), not (\w+)": r"input_quant:\1:\3:\2",
    r"the inputs of (\w+) are left unquantized, not (\w+)": r"input_quant:\1:\2:none",
    r"(\w+) uses (\w+)'s weight scales": r"scales_of:\2",
    r"zero points are read as (\w+)'s, off by one": r"zero_points_as:\1",
}
# An exception's `site` has the name of its file, so these keep the ones that they had.
_FILE_NAMES = {
    "adapters/builtin/layer.py": "builtin.py",
    "adapters/liger/experts.py": "liger_experts.py",
    "adapters/sglang/calls.py": "sglang_calls.py",
    "adapters/sglang/functions.py": "sglang_kernels.py",
    "adapters/torch/grouped_mm.py": "torch_grouped.py",
    "adapters/transformers/blocks.py": "transformers_blocks.py",
    "adapters/triton_kernels/matmul_ogs.py": "triton_kernels_ogs.py",
    "adapters/triton_kernels/package.py": "triton_kernels_package.py",
    "adapters/vllm/common.py": "vllm_common.py",
    "adapters/vllm/dense.py": "vllm_dense.py",
    "adapters/vllm/functions.py": "vllm_kernels.py",
    "adapters/vllm/marlin.py": "vllm_marlin.py",
    "adapters/vllm/quantized.py": "vllm_quantized.py",
    "adapters/vllm/routing.py": "vllm_routing.py",
}


def file_name_of_v1(path: PurePath) -> str:
    return _FILE_NAMES.get("/".join(path.parts[-3:]), path.name)


def mistake_code_of_v1(sentence: str) -> str:
    """A sentence that no release wrote is its own code, and so matches only itself."""
    for pattern, code in _CODES.items():
        if match := re.fullmatch(pattern, sentence):
            return match.expand(code)
    return sentence


def relative_error_of_v1(evidence: str) -> float | None:
    match = re.search(r" is (-?\d[\d.e+-]*), not (-?\d[\d.e+-]*) \+- ", evidence)
    got, expected = map(float, match.groups()) if match else (0, 0)
    return abs(got / expected - 1) if expected else None


def error_ratio_of_v1(evidence: str) -> float | None:
    match = re.match(r"(\d[\d,]*(?:\.\d+)?(?:e\+\d+)?)x over budget: ", evidence)
    return float(match[1].replace(",", "")) if match else None
