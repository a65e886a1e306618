"""A case: sizes, dtypes, options, value regimes and a seed, never tensors.

The defaults are the neutral values, and a stored case leaves them out, so a default never changes.
"""

from sys import float_info
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field, structs

from moehunt.cases.formats.table import FORMATS
from moehunt.cases.scheme import DENSE, Granularity, InputQuant, Scheme
from moehunt.cases.spec import (
    MAX_EXPERTS,
    Activation,
    ActivationKind,
    DType,
    GroupScore,
    LayerSpec,
    Routing,
    Score,
)

MAX_TOKENS = 2**22
MAX_WIDTH = 2**16

Count = Annotated[int, Meta(ge=1, le=MAX_EXPERTS)]
Width = Annotated[int, Meta(ge=1, le=MAX_WIDTH)]
Positive = Annotated[float, Meta(gt=0, le=1e6)]
Knob = str | int | float | bool | None


class Case(
    Struct, frozen=True, kw_only=True, omit_defaults=True, repr_omit_defaults=True, forbid_unknown_fields=True
):
    tokens: Annotated[int, Meta(ge=0, le=MAX_TOKENS)]
    experts: Count
    top_k: Count
    hidden: Width
    intermediate: Width
    seed: Annotated[int, Meta(ge=0, le=2**63 - 1)] = 0

    dtype: DType = "fp32"
    logits_dtype: DType = "fp32"
    out_dtype: DType | None = None  # None: as `dtype`
    topk_weights_dtype: DType = "fp32"
    topk_ids_dtype: Literal["int32", "int64"] = "int32"

    # What the target is handed: logits; ids and weights; logits and a function; nothing (it has the router).
    routing: Literal["logits", "given", "custom", "router"] = "logits"
    scoring_func: Score = "softmax"
    renormalize: bool = False
    num_expert_group: Count | None = None
    topk_group: Count | None = None
    group_score: GroupScore | None = None  # None: "top2" with a bias, "max" without
    e_score_correction_bias: Literal["small", "negative", "large"] | None = None
    routed_scaling_factor: Positive = 1.0
    router_jitter_noise: Annotated[float, Meta(ge=0, le=1)] = 0.01
    apply_router_weight_on_input: bool = False
    empty_slots: bool = False  # some given ids are -1
    repeated_ids: bool = False  # some tokens name one expert twice

    activation: ActivationKind = "silu"
    swiglu_limit: Positive | None = None
    swiglu_alpha: Positive | None = None
    swiglu_beta: Annotated[float, Meta(ge=-float_info.max, le=float_info.max)] | None = None
    w1_bias: bool = False
    w2_bias: bool = False
    shared_experts: Annotated[int, Meta(ge=0, le=16)] = 0
    shared_intermediate: Width | None = None  # of each shared expert; None: as `intermediate`
    shared_gate: bool = False
    latent: Width | None = None
    expert_map: Literal["first", "last", "scattered"] | None = None  # which experts are local

    format: str = "unquantized"
    weight_bits: Literal[4, 8] | None = None
    weight_scales: Granularity | None = None
    group_size: Width | None = None  # also the columns of a block
    block_rows: Width | None = None  # None: a block is square
    zero_points: bool = False
    act_order: bool = False
    joint_order: bool = False  # gate and up have the same act-order, as they do from a real quantizer
    scale_dtype: Literal["fp32", "e8m0"] | None = None
    input_quant: InputQuant | None = None
    static_scales: Literal["fitted", "tight", "one"] = "fitted"
    left_unquantized: Literal["shared", "down", "gate_up", "one_up"] | None = None

    family: str | None = None  # set: the layer is written as a checkpoint for the target to load
    fused_layout: bool = False  # two tensors for all experts, in a family that mostly has three for each
    files: Annotated[int, Meta(ge=1, le=64)] = 1
    other_layers: bool = False  # the checkpoint also has layers 0 and 10, with other values
    tp_size: Annotated[int, Meta(ge=1, le=64)] = 1
    ep_size: Annotated[int, Meta(ge=1, le=64)] = 1
    damage: (
        Literal["missing_expert", "missing_scale", "wrong_shape", "cut_file", "g_idx", "input_scales"] | None
    ) = None

    hidden_values: Literal[
        "normal", "large", "outliers", "uneven_rows", "zero_rows", "tiny_rows", "positive"
    ] = "normal"
    logit_values: Literal[
        "normal", "skewed", "last_win", "huge", "negative", "very_negative", "tied", "near_tied"
    ] = "normal"
    weight_values: Literal["normal", "uneven", "small"] = "normal"
    row_padding: Annotated[int, Meta(ge=0, le=MAX_WIDTH)] = 0

    claim: (
        Literal[
            "independent_tokens", "token_order", "expert_order", "cuda_graph", "compile", "bounded_compiles"
        ]
        | None
    ) = None
    knobs: dict[str, Knob] = field(default_factory=dict)  # the target's own choices, such as its tile
    op: Literal["layer", "router"] = "layer"  # what is computed; `moehunt.cases.ops` has a row for each

    def replace(self, **changes: Any) -> "Case":
        return structs.replace(self, **changes)

    @property
    def output_dtype(self) -> DType:
        return self.out_dtype or self.dtype

    @property
    def block_shape(self) -> list[int] | None:
        scheme = self.scheme
        return [scheme.group_rows, scheme.group_columns] if self.weight_scales == "block" else None

    @property
    def spec(self) -> LayerSpec:
        biased = self.e_score_correction_bias is not None
        return LayerSpec(
            experts=self.experts,
            hidden=self.hidden,
            intermediate=self.intermediate,
            routing=Routing(
                top_k=self.top_k,
                score=self.scoring_func,
                renormalize=self.renormalize,
                groups=self.num_expert_group,
                kept_groups=self.topk_group,
                group_score=self.group_score or ("top2" if biased else "max"),
                scale=self.routed_scaling_factor,
                jitter=self.router_jitter_noise,
                weight_on_input=self.apply_router_weight_on_input,
            ),
            activation=Activation(
                kind=self.activation,
                limit=self.swiglu_limit,
                alpha=self.swiglu_alpha or 1.0,
                beta=self.swiglu_beta or 0.0,
            ),
            shared_intermediate=self.shared_experts * (self.shared_intermediate or self.intermediate),
            latent=self.latent,
        )

    @property
    def scheme(self) -> Scheme:
        if self.weight_bits is None or self.weight_scales is None:
            return DENSE
        group = self.group_size or 1
        return Scheme(
            storage=FORMATS[self.format].storage,
            bits=self.weight_bits,
            granularity=self.weight_scales,
            group_rows=(self.block_rows or group) if self.weight_scales == "block" else 1,
            group_columns=group,
            symmetric=not self.zero_points,
            inputs=self.input_quant,
            input_group=group if self.input_quant == "fp8_group" else 1,
        )


SIZES = ("tokens", "experts", "top_k", "hidden", "intermediate")
DEFAULTS: dict[str, Any] = {
    each.name: each.default for each in structs.fields(Case) if each.name not in (*SIZES, "seed", "knobs")
}
