"""The parameters that a target may name, and the cases that naming each one asks for."""

from collections.abc import Collection, Iterator
from difflib import get_close_matches
from typing import Any

from moehunt.cases.case import DEFAULTS, SIZES
from moehunt.cases.errors import InvalidInput, unknown
from moehunt.cases.fields import LOADER_OPT_IN, OPTIONS, PASSED, TRAINING, drawn_for
from moehunt.cases.formats.table import FORMATS, UNQUANTIZED
from moehunt.cases.ops import OPS, with_article
from moehunt.cases.ranks import RANK_COUNTS
from moehunt.cases.search.constraints import Rule, for_layers, rule

Limits = dict[str, tuple[Any, ...]]

_TOGETHER = (
    ("topk_weights", "topk_ids"),
    ("num_expert_group", "topk_group"),
    ("shared_w1", "shared_w2"),
    ("w1_scale", "w2_scale"),
    ("a1_scale", "a2_scale"),
    ("w1_zp", "w2_zp"),
    ("tp_rank", "tp_size"),
    ("ep_rank", "ep_size"),
)
_REQUIRES = {
    "router_logits": "top_k",
    "routing_function": "router_logits",
    "shared_gate": "shared_w1",
    "w1_zp": "weight_bits",
    "group_size": "weight_bits",
    **dict.fromkeys(("a1_scale", "per_act_token", "block_shape", "weight_bits"), "w1_scale"),
}
_INPUTS = (
    "hidden_states",
    "w1",
    "w2",
    "router_logits",
    "topk_weights",
    "topk_ids",
    "routing_function",
    "out_dtype",
)
_OPTIONAL_TENSORS = (
    "e_score_correction_bias",
    "w1_bias",
    "w2_bias",
    "expert_map",
    "shared_w1",
    "shared_w2",
    "shared_gate",
)
_QUANTIZATION = (
    "w1_scale",
    "w2_scale",
    "a1_scale",
    "a2_scale",
    "per_act_token",
    "block_shape",
    "w1_zp",
    "w2_zp",
    "group_size",
)
FUNCTION_PARAMETERS = (*_INPUTS, *PASSED, *_OPTIONAL_TENSORS, *_QUANTIZATION)
LOADER_PARAMETERS = (
    "checkpoint",
    "layer",
    "device",
    "dtype",
    "tp_rank",
    "tp_size",
    "ep_rank",
    "ep_size",
    "input_quant",
)


def op_of(declared: Collection[str], unfilled: Collection[str], asked: object) -> str:
    """The op of a function. Raises `InvalidInput`, with the op that it comes nearest to, if it has none.

    Args:
        declared: Its parameters.
        unfilled: Those that have no default and are no knobs.
        asked: Its `supports["op"]`, or None.
    """
    if asked is not None and (not isinstance(asked, str) or asked not in OPS):
        raise InvalidInput(unknown("op in supports", asked, OPS))
    if "checkpoint" in declared and asked in (None, "layer"):
        for name in (name for name in unfilled if name not in LOADER_PARAMETERS):
            raise InvalidInput(unknown("parameter", name, LOADER_PARAMETERS))
        return "layer"
    # Naming one of the layer's inputs rules out each op that does not take it.
    inputs = set(OPS["layer"].required).intersection(declared)
    possible = [asked] if asked else [op for op in OPS if inputs <= set(parameters_of(op))]
    complete = [op for op in possible if set(OPS[op].required) <= set(declared)]
    if fitting := [op for op in complete if set(unfilled) <= set(parameters_of(op))]:
        return fitting[0]
    nearest = max(complete or possible, key=lambda op: _nearness(op, declared))
    if not asked and not _nearness(nearest, declared):
        ops = "; ".join(f"{with_article(op)} names {', '.join(spec.required)}" for op, spec in OPS.items())
        raise InvalidInput(f"its parameters are those of no op ({ops}; a loader names checkpoint)")
    known, required = parameters_of(nearest), OPS[nearest].required
    for name in (name for name in unfilled if name not in known):
        raise InvalidInput(
            f"it is nearest to {with_article(nearest)}, which names {', '.join(required)}: "
            + unknown(f"{nearest} parameter", name, known)
        )
    missing = " and ".join(name for name in required if name not in declared)
    raise InvalidInput(f"as {with_article(nearest)}, it must name {missing}")


def _nearness(op: str, declared: Collection[str]) -> float:
    """How many of the op's parameters are named. A required one counts double, and a similar name half."""
    known, required = parameters_of(op), OPS[op].required
    matches = ((name, match) for name in declared for match in get_close_matches(name, known, n=1))
    return sum((1 + (match in required)) / (1 + (name != match)) for name, match in matches)


def parameters_of(op: str) -> tuple[str, ...]:
    """Those that a plain function of this op may name."""
    spec = OPS[op]
    if spec.fields is None:
        return FUNCTION_PARAMETERS
    plain = set(FUNCTION_PARAMETERS).difference(spec.as_layer.values())
    return *spec.required, *spec.optional, *(name for name in spec.fields if name in plain)


def as_layer(op: str, named: Collection[str]) -> list[str]:
    """The parameters by the layer's names for them, which the table of case fields uses."""
    return [OPS[op].as_layer.get(name, name) for name in named]


def has_field(op: str, name: str) -> bool:
    spec = OPS[op]
    if name in TRAINING:
        return bool(spec.gradients)
    return spec.fields is None or name in (*spec.sizes, spec.dtype, *spec.fields)


def check_companions(op: str, named: Collection[str]) -> None:
    spec = OPS[op]
    pairs = [*_REQUIRES.items(), *_TOGETHER, *(pair[::-1] for pair in _TOGETHER)]
    needs = [(name, [other]) for name, other in pairs if name not in (*spec.required, *spec.needs)]
    for name, companions in (*needs, *spec.needs.items()):
        if name in named and not any(each in named for each in companions):
            raise InvalidInput(f"it names {name}, so it must name {' or '.join(companions)} too")
    if spec.is_layer and "checkpoint" not in named and not routings(named):
        raise InvalidInput("it must name router_logits and top_k, or topk_weights and topk_ids")


def routings(named: Collection[str]) -> tuple[str, ...]:
    ways = {"router_logits": "logits", "topk_ids": "given", "routing_function": "custom"}
    return tuple(way for name, way in ways.items() if name in named)


def function_limits(op: str, named: Collection[str], optional: Collection[str]) -> Limits:
    """The values of each case field that a function gets. What it does not name stays at its default."""
    spec, named = OPS[op], as_layer(op, named)
    free = [name for name in drawn_for(named) if has_field(op, name)]
    limits: Limits = {name: (default,) for name, default in DEFAULTS.items() if name not in free}
    limits |= {name: (1,) for name in SIZES if name not in spec.sizes} | dict(spec.drawn)
    limits |= {name: values if name in named else (None,) for name, values in spec.knobs.items()}
    limits["grad_frozen"] = spec.freezable
    if spec.is_layer:
        limits["routing"] = routings(named)
    if "scoring_func" in named:
        limits["scoring_func"] = ("softmax", "sigmoid")
    if "w1_scale" in named:
        del limits["weight_scales"], limits["input_quant"]
        limits.pop("weight_bits", None)
        limits["format"] = ("int",) if "weight_bits" in named else ("fp8",)
        limits |= _scale_limits(named, optional)
    if "x_scale" in named:
        limits |= _given_scale_limits(named, optional)
    return limits


def _given_scale_limits(named: Collection[str], optional: Collection[str]) -> Limits:
    """For an input that comes quantized. It has one scale for all rows only if `supports` asks for that."""
    blocks, others = "block_shape" in named, "block_shape" not in named or "block_shape" in optional
    scales = {"tensor": others, "channel": others, "group": "group_size" in named, "block": blocks}
    inputs = {"fp8_token": others, "int8_token": others, "fp8_group": blocks}
    return {
        "format": ("fp8", "int") if "weight_bits" in named else ("fp8",),
        "weight_scales": (None, *filter(scales.get, scales)),
        "input_quant": (None, *filter(inputs.get, inputs)),
    }


def _scale_limits(named: Collection[str], optional: Collection[str]) -> Limits:
    """The kinds of weight scale and input quantization for which a function has the parameters."""
    takes_other_scales = "block_shape" in optional or "per_act_token" in named or "a1_scale" in named
    if "block_shape" in named and not takes_other_scales:
        return {"weight_scales": (None, "block"), "input_quant": (None, "fp8_group")}
    scales = {"block": "block_shape", "group": "group_size"}
    inputs = {
        "fp8_static": "a1_scale",
        "int8_static": "a1_scale",
        "fp8_token": "per_act_token",
        "fp8_group": "block_shape",
    }
    return {
        "weight_scales": tuple(each for each in OPTIONS["weight_scales"] if scales.get(each, "w1") in named),
        "input_quant": (
            None,
            *(each for each in OPTIONS["input_quant"][1:] if inputs.get(each, "w1") in named),
        ),
    }


def function_rules(named: Collection[str], op: str = "layer") -> Iterator[Rule]:
    """Which cases of `op` can be passed through these parameters."""
    is_layer = OPS[op].is_layer
    yield from (each for each in _tensor_rules(named) if is_layer or not each.layer_only)
    if not is_layer:
        yield from _stage_rules(named)


def _stage_rules(named: Collection[str]) -> Iterator[Rule]:
    def has_parameters(input_quant: str | None, weight_scales: str | None) -> bool:
        is_given = input_quant in ("fp8_tensor", "fp8_token", "fp8_group", "int8_token")
        needed = {"x_scale": is_given, "block_shape": weight_scales == "block"}
        return (is_given or not input_quant) and all(name in named for name in needed if needed[name])

    yield rule("an 8-bit input comes with dynamic scales, in x_scale and block_shape", has_parameters)
    yield rule(
        "with an 8-bit input the result is in the case's dtype, which is bf16 unless out_dtype is named",
        lambda input_quant, out_dtype, dtype: (
            not input_quant or (not out_dtype and (dtype == "bf16" or "out_dtype" in named))
        ),
    )
    if "topk_ids" not in named:
        yield Rule(
            "only topk_ids can mark a slot empty", ("empty_slots",), lambda case: not case["empty_slots"]
        )


def _tensor_rules(named: Collection[str]) -> Iterator[Rule]:
    """Which quantized weights can be passed as plain tensors."""
    weight_only = "weight_bits" in named

    def takes_inputs(format: str, input_quant: str | None) -> bool:
        if format == "int":
            return input_quant is None if weight_only else input_quant in ("int8_token", "int8_static")
        return format == UNQUANTIZED or (format == "fp8" and input_quant is not None)

    yield rule(
        "a function takes unquantized, FP8 W8A8, INT8 W8A8 or weight-only integer weights", takes_inputs
    )
    yield rule(
        "block scales and fp8_group inputs come together",
        lambda weight_scales, input_quant: (weight_scales == "block") == (input_quant == "fp8_group"),
    )
    yield rule(
        "integer weights have a scale per channel, or per group if weight-only, or else per tensor",
        lambda format, weight_scales: (
            format != "int" or weight_scales != ("tensor" if weight_only else "group")
        ),
    )
    yield rule("W8A8 weights have 8 bits", lambda format, weight_bits: weight_only or weight_bits != 4)
    yield for_layers(
        rule(
            "a block of w1 does not straddle gate and up",
            lambda weight_scales, intermediate, group_size, block_rows: (
                weight_scales != "block" or intermediate % (block_rows or group_size or 1) == 0
            ),
        )
    )
    for width in ("hidden", "intermediate"):
        even = rule(
            "4-bit rows fill whole bytes",
            lambda width, bits: bits != 4 or width % 2 == 0,
            width,
            "weight_bits",
        )
        yield for_layers(even, width != "hidden")


def loader_limits(named: Collection[str]) -> Limits:
    """A loader gets the core families and the usual formats, and the rest only if its `supports` asks."""
    unnamed = [name for name in ("tp_size", "ep_size") if name not in named]
    unused = ("expert_map", "group_score", "grad_frozen")
    fixed = {name: (DEFAULTS[name],) for name in (*LOADER_OPT_IN, *unused, *unnamed)}
    formats = tuple(name for name, row in FORMATS.items() if not row.loader_opt_in)
    return fixed | {"family": OPTIONS["family"][1:], "format": formats, "routing": ("router",)}


def group_limits() -> Limits:
    """What a process group changes, for a function and a loader alike."""
    drawn = {name: OPTIONS[name] for name in ("rank_load", "two_layers")}
    fixed = {name: (DEFAULTS[name],) for name in ("tp_size", "expert_map")}
    return drawn | fixed | {"ep_size": RANK_COUNTS, "rank_tokens": OPTIONS["rank_tokens"][1:]}


def loader_rules(named: Collection[str]) -> Iterator[Rule]:
    if "input_quant" not in named:
        yield rule(
            "gpt-oss's config cannot ask for quantized inputs; only the input_quant parameter can",
            lambda format, input_quant: format != "mxfp4_gpt_oss" or input_quant is None,
        )
