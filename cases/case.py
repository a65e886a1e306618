"""`Case`, one test input without its tensors, and the table that says what each of its fields means.

To add an option, add a field at the end of `Case`, a row to `FIELD_TABLE`, and its line in `Case.spec`.
A stored case leaves out the fields that have their default, so a default must never change.
"""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from sys import float_info
from typing import Annotated, Any, Literal, NamedTuple, get_args, get_type_hints

from msgspec import Meta, Struct, field, structs

from moehunt.cases.checkpoints.families import CORE_FAMILIES, FAMILIES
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
    is_gated,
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
    """The sizes, dtypes, options, value distributions and seed from which a test's tensors are generated.

    The same case always gives the same tensors. An option at its default is switched off.
    """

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

    # What the target gets: router logits; ids and weights (given); logits and a routing function (custom);
    # or nothing, because it loaded the router's weights itself (router).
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
        "normal",
        "large",
        "outliers",
        "uneven_rows",
        "zero_rows",
        "tiny_rows",
        "positive",
        "underflowing",
        "underflowing_rows",
        "subnormal",
    ] = "normal"
    logit_values: Literal[
        "normal", "skewed", "last_win", "huge", "negative", "very_negative", "tied", "near_tied"
    ] = "normal"
    weight_values: Literal["normal", "uneven", "small", "larger_gate", "larger_up"] = "normal"
    row_padding: Annotated[int, Meta(ge=0, le=MAX_WIDTH)] = 0

    claim: (
        Literal[
            "independent_tokens",
            "token_order",
            "expert_order",
            "cuda_graph",
            "compile",
            "bounded_compiles",
            "weight_updates",
        ]
        | None
    ) = None
    knobs: dict[str, Knob] = field(default_factory=dict)  # the target's own choices, such as its tile
    # What is computed; `moehunt.cases.ops` has a row for each.
    op: Literal[
        "layer", "router", "align", "permute", "grouped_gemm", "activation", "quantize", "combine"
    ] = "layer"
    scale_fmt: Literal["ue8m0"] | None = None  # fp8_group inputs' scales are rounded up to powers of two
    # Set: the weights come from this seed and the inputs from `seed`, so that many cases can share one layer.
    weights_seed: Annotated[int, Meta(ge=0, le=2**63 - 1)] | None = None
    local_experts: Count | None = None  # how many `expert_map` makes local; None: half of them
    hash_routing: bool = False  # a table in the checkpoint gives the experts of each token id

    backward: bool = False  # the backward pass is run too, and the gradients are judged
    grad_layout: Literal["transposed", "expanded"] | None = None  # of grad_output in memory
    grad_values: Literal["normal", "small"] = "normal"
    grad_frozen: Literal["weights", "w1", "w2", "inputs", "routing"] | None = None  # these get no gradient
    grad_schedule: Literal["two_forwards", "accumulation", "checkpoint", "reentrant_checkpoint"] | None = None
    # Set: the `ep_size` ranks are a process group, and this is how the tokens are divided among them.
    rank_tokens: Literal["equal", "uneven", "first_empty", "last_empty", "last_only"] | None = None
    # No token chooses an expert of this rank (idle), or every token chooses only among its experts.
    rank_load: Literal["first_idle", "last_idle", "first_only", "last_only"] | None = None
    two_layers: bool = False  # on each rank, another layer runs straight before and after the judged one

    def replace(self, **changes: Any) -> "Case":
        """A copy with the given fields changed."""
        return structs.replace(self, **changes)

    @property
    def without_inputs(self) -> "Case":
        """Equal for the cases with a `weights_seed` that one loaded layer serves."""
        return self.replace(
            tokens=0,
            seed=0,
            routing="custom" if self.routing == "custom" else "logits",
            logits_dtype="fp32",
            hidden_values="normal",
            logit_values="normal",
        )

    @property
    def output_dtype(self) -> DType:
        return self.out_dtype or self.dtype

    @property
    def block_shape(self) -> list[int] | None:
        scheme = self.scheme
        return [scheme.group_rows, scheme.group_columns] if self.weight_scales == "block" else None

    @property
    def spec(self) -> LayerSpec:
        """What the layer computes, without the settings that only its model family has."""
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
        """How the experts' projections are quantized."""
        storage = FORMATS[self.format].storage
        if self.weight_bits is None or self.weight_scales is None:
            return DENSE
        group = self.group_size or 1
        return Scheme(
            storage=storage,
            bits=self.weight_bits,
            granularity=self.weight_scales,
            group_rows=(self.block_rows or group) if self.weight_scales == "block" else 1,
            group_columns=group,
            symmetric=not self.zero_points,
            inputs=self.input_quant,
            input_group=group if self.input_quant == "fp8_group" else 1,
            # The config that goes with e8m0 weight scales always has this `scale_fmt`.
            ue8m0=self.input_quant == "fp8_group" and (bool(self.scale_fmt) or self.scale_dtype == "e8m0"),
        )

    @property
    def shared_scheme(self) -> Scheme:
        """How the shared expert's projections are quantized, in a checkpoint."""
        return FORMATS[self.format].shared or self.scheme


FIELD_TYPES = get_type_hints(Case, include_extras=True)
SIZES = ("tokens", "experts", "top_k", "hidden", "intermediate")
# Set only by a hunt of one model. The search does not know them, so a case that it varies loses them.
MODEL_ONLY = ("weights_seed", "local_experts")
# The default of each option: every field but the sizes, the seed, the knobs, the op and `MODEL_ONLY`.
DEFAULTS: dict[str, Any] = {
    each.name: each.default
    for each in structs.fields(Case)
    if each.name not in (*SIZES, "seed", "knobs", "op", *MODEL_ONLY)
}

Stage = Literal["routing", "gate and up", "activation", "down", "combine", "quantizing", "loading"]
Role = Literal[
    "code",  # selects code in the target
    "variant",  # selects code, and each of its values brings other options with it
    "detail",  # a dtype or a secondary size: more often it makes a bug visible than causes it
    "size",
    "distribution",  # shapes the random values
    "magnitude",  # a distribution that mainly changes how large the values are
    "other",  # never varied as an option
]
FailureKind = Literal["routing", "activation", "quantization", "sharding", "layout", "cast"]


class Condition(NamedTuple):
    """Something that a case may satisfy. The parameters of `holds` name the case fields that it reads."""

    description: str
    holds: Callable[..., object]


@dataclass(frozen=True)
class Field:
    """What one field of `Case` means to the search, the targets and the judge.

    Attributes:
        name: The field's name in `Case`.
        stage: The stage of the layer that it acts in, or None if it acts in several.
        role: Whether it selects code, is a size, or shapes the values.
        drawn: The values to draw besides the default. Not needed for a `bool` or a `Literal`.
        draw_weight: In how many of eight drawn cases it differs from the default.
        requires: It keeps its default unless this condition holds.
        passed: A target that has a parameter of this name gets the value as it is.
        parameter: It is not passed itself, but can be set only for a target that names this parameter.
        drawn_with: It is drawn for a target that names this parameter. Others can ask for it in `supports`.
        always_drawn: It is drawn for every function, whichever parameters that names.
        loader_opt_in: It is drawn for a checkpoint loader only if its `supports` asks for it.
        set_by_family: In a checkpoint, the model family decides which values it can have.
        in_router: It acts only where the target chooses the experts itself.
        in_backward: It is drawn only in a hunt of the backward pass.
        adds_weights: Switching it on adds tensors to the layer.
        needs_proof: A target could ignore it and still return a tensor, so a case counts as coverage
            only if ignoring it would have failed.
        recompiles: Another value usually compiles other kernels.
        own_path: Changing it alone gives a code path whose rounding is fingerprinted.
        failure_kind: The kind of an undiagnosed wrong result that needs this option.
    """

    name: str
    stage: Stage | None
    role: Role = "code"
    _: KW_ONLY
    drawn: tuple[Any, ...] = ()
    draw_weight: int = 3
    requires: Condition | None = None
    passed: bool = False
    parameter: str | None = None
    drawn_with: str | None = None
    always_drawn: bool = False
    loader_opt_in: bool = False
    set_by_family: bool = False
    in_router: bool = False
    in_backward: bool = False
    adds_weights: bool = False
    needs_proof: bool = False
    recompiles: bool = False
    own_path: bool = True
    failure_kind: FailureKind | None = None

    @property
    def default(self) -> Any:
        """None for a field that is not an option."""
        return DEFAULTS.get(self.name)

    @cached_property
    def values(self) -> tuple[Any, ...]:
        """The values that a hunt draws, the default first. Empty for a field that is not an option."""
        if self.name not in DEFAULTS:
            return ()
        return tuple(dict.fromkeys([self.default, *(self.drawn or _literals(FIELD_TYPES[self.name]))]))


def _literals(annotation: Any) -> list[Any]:
    """Every value of a `bool`, a `Literal` or an optional `Literal`."""
    if annotation is bool:
        return [False, True]
    nested = [_literals(each) if get_args(each) else [each] for each in get_args(annotation)]
    return [value for values in nested for value in values if value is not type(None)]


def _scalar(name: str, stage: Stage, role: Role = "code", **settings: Any) -> Field:
    """A row for an option that a target takes as a plain argument, and a checkpoint from its config."""
    usual: dict[str, Any] = {"passed": True, "set_by_family": True, "needs_proof": True}
    kinds: dict[Stage, FailureKind] = {"routing": "routing", "activation": "activation"}
    return Field(name, stage, role, failure_kind=kinds.get(stage), **(usual | settings))


def _tensor(name: str, stage: Stage, **settings: Any) -> Field:
    """A row for an option that adds a tensor, which a target takes under the same name."""
    usual: dict[str, Any] = {"parameter": name, "adds_weights": True}
    return Field(name, stage, set_by_family=True, needs_proof=True, **(usual | settings))


def _quantization(name: str, role: Role = "code", *, stage: Stage = "loading", **settings: Any) -> Field:
    """A row for a setting of the quantized format."""
    return Field(name, stage, role, recompiles=True, failure_kind="quantization", **settings)


def _training(name: str, role: Role = "code", **settings: Any) -> Field:
    """A row for a choice of how the backward pass is run."""
    usual: dict[str, Any] = {"always_drawn": True, "requires": _BACKWARD, "draw_weight": 2}
    return Field(name, None, role, in_backward=True, own_path=False, **(usual | settings))


def _on_ranks(name: str, stage: Stage | None, **settings: Any) -> Field:
    """A row for an option that only a process group has."""
    usual: dict[str, Any] = {"parameter": "process_group", "loader_opt_in": True, "own_path": False}
    return Field(name, stage, failure_kind="sharding", **(usual | settings))


def _distribution(name: str, stage: Stage | None, role: Role, **settings: Any) -> Field:
    """A row for a choice of how values are generated."""
    return Field(name, stage, role, always_drawn=True, own_path=False, **settings)


_GATED = Condition("a gated activation", lambda activation: is_gated(activation))
_DEEPSEEK_FP8 = Condition(
    "fp8_group inputs, and in a checkpoint one of DeepSeek's formats",
    lambda format, input_quant, family: (
        FORMATS[format].tool == "fp8" if family else input_quant == "fp8_group"
    ),
)
_HAS_HASH_LAYERS = Condition(
    "a family with hash layers, and routing by the layer itself",
    lambda family, routing: family and FAMILIES[family].token_table and routing in ("router", "logits"),
)
_IN_A_GROUP = Condition("a process group", lambda rank_tokens: rank_tokens)
_SILU = Condition("silu", lambda activation: activation == "silu")
_BACKWARD = Condition("backward", lambda backward: backward)

# One row for each field of `Case`, in the same order. `moehunt.cases.fields` has the queries.
FIELD_TABLE = (
    Field("tokens", None, "size"),
    Field("experts", None, "size", recompiles=True),
    Field("top_k", "routing", "size", passed=True),
    Field("hidden", None, "size", recompiles=True),
    Field("intermediate", None, "size", recompiles=True),
    Field("seed", None, "other"),
    # Dtypes
    Field("dtype", None, "detail", draw_weight=5, always_drawn=True, recompiles=True, own_path=False),
    Field("logits_dtype", "routing", "detail", draw_weight=4, drawn_with="router_logits"),
    Field(
        "out_dtype",
        "combine",
        draw_weight=2,
        drawn_with="out_dtype",
        loader_opt_in=True,
        recompiles=True,
        failure_kind="cast",
    ),
    Field("topk_weights_dtype", "routing", loader_opt_in=True, failure_kind="cast"),
    Field("topk_ids_dtype", "routing", loader_opt_in=True, failure_kind="cast"),
    # Routing
    Field("routing", "routing", draw_weight=4),
    _scalar("scoring_func", "routing", draw_weight=4, in_router=True),
    _scalar("renormalize", "routing", draw_weight=4, in_router=True),
    _scalar("num_expert_group", "routing", drawn=(2, 3, 4, 8, 1), in_router=True),
    _scalar(
        "topk_group",
        "routing",
        "detail",
        drawn=(1, 2, 3, 4),
        draw_weight=8,
        in_router=True,
        set_by_family=False,
        own_path=False,
    ),
    _scalar("group_score", "routing", in_router=True),
    _tensor("e_score_correction_bias", "routing", in_router=True, failure_kind="routing"),
    _scalar("routed_scaling_factor", "routing", drawn=(2.5, 0.3, 16.0)),
    _scalar("router_jitter_noise", "routing", drawn=(0.25,), in_router=True, set_by_family=False),
    _scalar("apply_router_weight_on_input", "gate and up", draw_weight=2),
    Field("empty_slots", "routing", drawn_with="expert_map", loader_opt_in=True, failure_kind="routing"),
    Field("repeated_ids", "routing", loader_opt_in=True, failure_kind="routing"),
    # Experts
    _scalar("activation", "activation"),
    _scalar("swiglu_limit", "activation", drawn=(0.5, 1.5, 7.0), requires=_GATED),
    _scalar("swiglu_alpha", "activation", drawn=(1.702,), requires=_SILU),
    _scalar("swiglu_beta", "activation", drawn=(1.0,), requires=_SILU),
    _tensor("w1_bias", "gate and up"),
    _tensor("w2_bias", "down"),
    _tensor("shared_experts", "combine", drawn=(1, 2), parameter="shared_w1"),
    Field(
        "shared_intermediate",
        "combine",
        "detail",
        drawn=(24, 33, 64, 128),
        parameter="shared_w1",
        set_by_family=True,
        recompiles=True,
    ),
    _tensor("shared_gate", "combine"),
    Field("latent", None, drawn=(24, 32, 128), set_by_family=True, adds_weights=True),
    _tensor("expert_map", "routing", adds_weights=False, failure_kind="routing"),
    # Quantization
    _quantization(
        "format", "variant", drawn=tuple(FORMATS), draw_weight=6, parameter="w1_scale", own_path=False
    ),
    _quantization("weight_bits", passed=True),
    _quantization("weight_scales"),
    _quantization("group_size", "detail", drawn=(32, 16, 48, 64, 128), draw_weight=8, always_drawn=True),
    _quantization("block_rows", drawn=(16, 64), always_drawn=True),
    _quantization("zero_points", parameter="w1_zp", needs_proof=True),
    _quantization("act_order", needs_proof=True),
    _quantization("joint_order"),
    _quantization("scale_dtype"),
    _quantization("input_quant", stage="quantizing", needs_proof=True, own_path=False),
    _distribution("static_scales", "quantizing", "magnitude"),
    _quantization("left_unquantized", draw_weight=2),
    # Checkpoints
    Field("family", "loading", "variant", drawn=tuple(CORE_FAMILIES)),
    Field("fused_layout", "loading", failure_kind="layout"),
    Field("files", "loading", drawn=(3,), own_path=False, failure_kind="layout"),
    Field("other_layers", "loading", draw_weight=1, own_path=False, failure_kind="layout"),
    Field(
        "tp_size",
        "loading",
        drawn=(2, 3, 4),
        draw_weight=2,
        parameter="tp_size",
        recompiles=True,
        failure_kind="sharding",
    ),
    Field("ep_size", "loading", drawn=(2, 3), draw_weight=1, parameter="ep_size", failure_kind="sharding"),
    Field("damage", "loading", draw_weight=1, loader_opt_in=True, own_path=False),
    # Values and memory layout
    _distribution("hidden_values", None, "magnitude", draw_weight=4),
    _distribution("logit_values", "routing", "distribution", draw_weight=4, failure_kind="routing"),
    _distribution("weight_values", None, "magnitude", draw_weight=2),
    Field("row_padding", None, drawn=(8, 3), always_drawn=True, recompiles=True, failure_kind="layout"),
    Field("claim", None, draw_weight=1, loader_opt_in=True, own_path=False),
    Field("knobs", None, "other"),
    Field("op", None, "other"),  # never varied: a target's signature decides it
    _quantization("scale_fmt", stage="quantizing", requires=_DEEPSEEK_FP8, own_path=False),
    Field("weights_seed", None, "other"),
    Field("local_experts", "routing", "other"),
    Field(
        "hash_routing",
        "routing",
        draw_weight=4,
        requires=_HAS_HASH_LAYERS,
        loader_opt_in=True,
        in_router=True,
        needs_proof=True,
        failure_kind="routing",
    ),
    # The backward pass
    _training("backward", requires=None),
    _training("grad_layout", failure_kind="layout"),
    _training("grad_values", "magnitude", draw_weight=1),
    _training("grad_frozen", recompiles=True),
    _training("grad_schedule", draw_weight=3),
    # Process groups
    _on_ranks("rank_tokens", None, draw_weight=6),
    _on_ranks("rank_load", "routing", requires=_IN_A_GROUP),
    _on_ranks("two_layers", None, draw_weight=2, requires=_IN_A_GROUP),
)
