"""The operations that a target can compute: which parameters and case fields each one has.

This half of an op needs no torch. Its inputs and its check are in `moehunt.harness.ops`.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from moehunt.cases.case import FIELD_TABLE


@dataclass(frozen=True, kw_only=True)
class OpSpec:
    required: tuple[str, ...]  # a function that names all of these parameters computes this op
    sizes: tuple[str, ...]  # the sizes of a case that it has; the others are 1
    dtype: str  # the case field with the dtype of its main input
    fields: tuple[str, ...] | None = None  # the other case fields that it has; None: all of them
    optional: tuple[str, ...] = ()  # its parameters besides the required ones and those named as its fields
    needs: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # a parameter, and any one of others
    as_layer: Mapping[str, str] = field(default_factory=dict)  # a parameter, and the layer's name for it
    drawn: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)  # fields with fewer values than usual
    # Sizes of its own, with the values to draw. A case keeps them among its knobs, and not as fields,
    # because a layer may have a knob of the same name.
    knobs: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)
    grouped: str | None = None  # the size that is a multiple of `QUANT_GROUP`
    claims: tuple[str, ...] | None = None  # those that can be tested on it; None: all
    gradients: tuple[str, ...] = ()  # the parameters that have one

    @property
    def is_layer(self) -> bool:
        return self.fields is None

    @property
    def freezable(self) -> tuple[str | None, ...]:
        """The values of `Case.grad_frozen` that leave some of its gradients, but not all."""
        own = set(self.gradients)
        return None, *(each for each, names in FROZEN.items() if own & set(names) and own - set(names))


ACTIVATION_OPTIONS = tuple(each.name for each in FIELD_TABLE if each.stage == "activation" and each.passed)
QUANT_GROUP = "quant_group_size"
_QUANT_GROUPS = (16, 32, 64, 128)
# Where the logits only decide which experts get the rows.
_LOADS = {"logit_values": ("normal", "skewed", "last_win")}
_IDS = ("topk_ids_dtype", "empty_slots", "repeated_ids", "logit_values")
_ROW_CLAIMS = ("independent_tokens", "token_order", "cuda_graph", "compile", "bounded_compiles")
_WEIGHTS = ("w1", "w2", "w1_bias", "w2_bias", "shared_w1", "shared_w2", "shared_gate")
# The parameters that get no gradient, for each value of `Case.grad_frozen`.
FROZEN: dict[str | None, tuple[str, ...]] = {
    None: (),
    "weights": (*_WEIGHTS, "w", "bias"),
    "w1": ("w1",),
    "w2": ("w2",),
    "inputs": ("hidden_states", "x", "expert_outputs"),
    "routing": ("router_logits", "topk_weights"),
}

# A function's op is the first one here whose required parameters it names.
OPS = {
    "layer": OpSpec(
        required=("hidden_states", "w1", "w2"),
        sizes=("tokens", "experts", "top_k", "hidden", "intermediate"),
        dtype="dtype",
        gradients=("hidden_states", *_WEIGHTS, "router_logits", "topk_weights"),
    ),
    "router": OpSpec(
        required=("router_logits", "top_k"),
        sizes=("tokens", "experts", "top_k"),
        dtype="logits_dtype",
        fields=(
            "scoring_func",
            "renormalize",
            "num_expert_group",
            "topk_group",
            "group_score",
            "e_score_correction_bias",
            "routed_scaling_factor",
            "router_jitter_noise",
            "logit_values",
            "row_padding",
            "claim",
        ),
        gradients=("router_logits",),
    ),
    "align": OpSpec(
        required=("topk_ids", "num_experts", "block_size"),
        sizes=("tokens", "experts", "top_k"),
        dtype="topk_ids_dtype",
        fields=(*_IDS, "expert_map"),
        drawn=_LOADS,
        knobs={"block_size": (16, 4, 8, 32, 64, 128, 256)},
        claims=(),
    ),
    "permute": OpSpec(
        required=("hidden_states", "topk_ids", "num_experts"),
        sizes=("tokens", "experts", "top_k", "hidden"),
        dtype="dtype",
        fields=(*_IDS, "hidden_values", "row_padding"),
        # A checkpoint around it alone would fail a valid order that varies from call to call.
        drawn=_LOADS | {"grad_schedule": (None, "two_forwards", "accumulation")},
        claims=(),
        gradients=("hidden_states",),
    ),
    "grouped_gemm": OpSpec(
        required=("x", "w", "group_sizes"),
        sizes=("tokens", "experts", "hidden", "intermediate"),  # M, E, K and N
        dtype="dtype",
        fields=(
            "out_dtype",
            "w1_bias",
            "format",
            "weight_bits",
            "weight_scales",
            "group_size",
            "block_rows",
            "zero_points",
            "input_quant",
            "hidden_values",
            "logit_values",
            "weight_values",
            "row_padding",
            "claim",
        ),
        optional=("bias", "x_scale", "w_scale", "block_shape", "w_zp"),
        needs={
            "x_scale": ("w_scale",),
            "block_shape": ("x_scale",),
            "weight_bits": ("w_scale",),
            "w_zp": ("weight_bits",),
            "w_scale": ("x_scale", "weight_bits"),
        },
        as_layer={"bias": "w1_bias", "w_scale": "w1_scale", "w_zp": "w1_zp"},
        drawn=_LOADS | {"weight_values": ("normal", "uneven", "small")},
        claims=("weight_updates",),
        gradients=("x", "w", "bias"),
    ),
    "activation": OpSpec(
        required=("gate_up",),
        sizes=("tokens", "intermediate"),
        dtype="dtype",
        fields=(*ACTIVATION_OPTIONS, "hidden_values", "row_padding", "claim"),
        optional=(QUANT_GROUP,),
        knobs={QUANT_GROUP: (None, *_QUANT_GROUPS)},
        grouped="intermediate",
        gradients=("gate_up",),
        claims=_ROW_CLAIMS,
    ),
    "quantize": OpSpec(
        required=("x", QUANT_GROUP),
        sizes=("tokens", "hidden"),
        dtype="dtype",
        fields=("hidden_values", "row_padding", "claim"),
        knobs={QUANT_GROUP: _QUANT_GROUPS},
        grouped="hidden",
        claims=_ROW_CLAIMS,
    ),
    "combine": OpSpec(
        required=("expert_outputs", "topk_weights"),
        sizes=("tokens", "experts", "top_k", "hidden"),
        dtype="dtype",
        fields=(*_IDS, "topk_weights_dtype", "expert_map", "routed_scaling_factor", "hidden_values", "claim"),
        optional=("topk_ids",),
        needs={"expert_map": ("topk_ids",)},
        drawn=_LOADS,
        claims=_ROW_CLAIMS,
        gradients=("expert_outputs", "topk_weights"),
    ),
}


def with_article(op: str) -> str:
    return f"{'an' if op[0] in 'aeiou' else 'a'} {op}"
