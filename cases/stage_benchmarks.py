"""The single stages that a benchmark can time, each with the sizes and options that it has in a layer."""

from moehunt.cases.case import SIZES, Case
from moehunt.cases.errors import InvalidInput
from moehunt.cases.fields import Values
from moehunt.cases.ops import OPS, QUANT_GROUP
from moehunt.cases.search.constraints import validate

# The op of each stage, in the layer's order. The names are stored. The layer has two grouped GEMMs.
STAGES = {
    "router": "router",
    "align": "align",
    "permute": "permute",
    "quantize": "quantize",
    "gemm1": "grouped_gemm",
    "activation": "activation",
    "gemm2": "grouped_gemm",
    "combine": "combine",
}
_QUANT_GROUPS = (128, 64, 32, 16)  # where the layer's format has none, the first that fits
_BLOCK_SIZES = (16, 32, 64, 128)


def stage_case(stage: str, layer: Case) -> Case:
    """`layer` is as a plain function gets it. Raises `InvalidInput` if the op cannot hold that stage."""
    spec, slots, width = OPS[STAGES[stage]], layer.tokens * layer.top_k, layer.spec.expert_width
    names = (*spec.sizes, spec.dtype, *(spec.fields or ()))
    values: Values = dict.fromkeys(SIZES, 1) | {name: getattr(layer, name) for name in names}
    group = layer.group_size if layer.input_quant == "fp8_group" else None
    block_size = next((each for each in _BLOCK_SIZES if each * layer.experts >= slots), _BLOCK_SIZES[-1])
    fitting = next((each for each in _QUANT_GROUPS if width % each == 0), _QUANT_GROUPS[-1])
    gate_up = layer.intermediate * (2 if layer.spec.activation.gated else 1)
    changes: dict[str, Values] = {
        "align": {"knobs": {"block_size": block_size}},
        "permute": {"hidden": width},
        "quantize": {"hidden": width, "knobs": {QUANT_GROUP: group or fitting}},
        "gemm1": {"tokens": slots, "hidden": width, "intermediate": gate_up},
        "activation": {"tokens": slots, "knobs": {QUANT_GROUP: group} if group else {}},
        "gemm2": {
            "tokens": slots,
            "hidden": layer.intermediate,
            "intermediate": width,
            "w1_bias": layer.w2_bias,
        },
        "combine": {"hidden": width, "routed_scaling_factor": 1.0},  # the router has applied it
    }
    if STAGES[stage] == "grouped_gemm":
        if layer.format not in ("unquantized", "fp8", "int") or layer.act_order:
            what = "act-order" if layer.act_order else f"{layer.format} weights"
            raise InvalidInput(f"not a valid case: a grouped_gemm takes no {what}")
        if layer.input_quant and layer.input_quant.endswith("_static"):
            raise InvalidInput("not a valid case: a grouped_gemm has no static input scale")
    return validate(
        Case(**values | changes.get(stage, {})).replace(op=STAGES[stage], backward=layer.backward)
    )
