"""The fields of a case as dimensions: the values that a hunt tries, and how people write them."""

from collections.abc import Mapping
from typing import Any, get_args, get_type_hints

import msgspec

from moehunt.cases.case import DEFAULTS, SIZES, Case
from moehunt.cases.checkpoints.families import FAMILIES
from moehunt.cases.dtypes import short_name
from moehunt.cases.errors import InvalidInput, unknown
from moehunt.cases.formats.table import FORMATS

Values = dict[str, Any]  # a case as one flat mapping, its knobs included

_TYPES = get_type_hints(Case, include_extras=True)
_NUMBERS: dict[str, tuple[Any, ...]] = {
    "num_expert_group": (2, 3, 4, 8, 1),
    "topk_group": (1, 2, 3, 4),
    "routed_scaling_factor": (2.5, 0.3, 16.0),
    "router_jitter_noise": (0.25,),
    "swiglu_limit": (0.5, 1.5, 7.0),
    "swiglu_alpha": (1.702,),
    "swiglu_beta": (1.0,),
    "shared_experts": (1, 2),
    "shared_intermediate": (24, 33, 64, 128),
    "latent": (24, 32, 128),
    "group_size": (32, 16, 48, 64, 128),
    "block_rows": (16, 64),
    "files": (3,),
    "tp_size": (2, 3, 4),
    "ep_size": (2, 3),
    "row_padding": (8, 3),
}
_NAMES = {"family": tuple(FAMILIES), "format": tuple(FORMATS)}
_DTYPE_FIELDS = [name for name in DEFAULTS if name.endswith("dtype")]


def _literals(annotation: Any) -> list[Any]:
    if annotation is bool:
        return [False, True]
    nested = [_literals(each) if get_args(each) else [each] for each in get_args(annotation)]
    return [value for values in nested for value in values if value is not type(None)]


# What is drawn for each option, the neutral value first.
OPTIONS: dict[str, tuple[Any, ...]] = {
    name: tuple(
        dict.fromkeys([neutral, *(_NUMBERS.get(name) or _NAMES.get(name) or _literals(_TYPES[name]))])
    )
    for name, neutral in DEFAULTS.items()
}
OPTIONS["op"] = ("layer",)  # never drawn: a target's signature decides it
DISTRIBUTIONS = ("hidden_values", "logit_values", "weight_values", "static_scales")

# Where two wishes conflict, the earlier one stands.
_FIRST = (
    "format",
    "family",
    "routing",
    "damage",
    "weight_scales",
    "input_quant",
    "activation",
    "scoring_func",
)
PRIORITY = (
    *_FIRST,
    *(name for name in OPTIONS if name not in _FIRST),
    "experts",
    "top_k",
    "hidden",
    "intermediate",
    "tokens",
)


def flatten(case: Case) -> Values:
    values = msgspec.structs.asdict(case)
    return values.pop("knobs") | values  # type: ignore[no-any-return]


def unflatten(values: Mapping[str, Any]) -> Case:
    knobs = {name: value for name, value in values.items() if name not in _TYPES and value is not None}
    # msgspec leaves a default out of a file only if it is that very object.
    fields = {
        name: value
        for name, value in values.items()
        if name in _TYPES and (name not in DEFAULTS or value != DEFAULTS[name])
    }
    return Case(**fields, knobs=knobs)


def parse_value(name: str, value: object) -> Any:
    """The value of a field, from a file, a `supports` dict or the command line."""
    if name not in _TYPES or name == "knobs":
        raise InvalidInput(unknown("case field", name, [*SIZES, *OPTIONS, *{"seed", "knobs"} - {name}]))
    if name in _DTYPE_FIELDS and value is not None:
        value = short_name(value)
    if isinstance(value, str) and value.strip().lower() in ("none", "null"):
        value = None
    try:
        value = msgspec.convert(
            value.strip() if isinstance(value, str) else value, _TYPES[name], strict=False
        )
    except (msgspec.ValidationError, UnicodeError) as error:
        if name in OPTIONS and name not in _NUMBERS:
            raise InvalidInput(unknown(name, value, OPTIONS[name])) from error
        raise InvalidInput(f"{name} cannot be {value!r}: {str(error).replace('`', '').lower()}") from error
    if name in _NAMES and value not in OPTIONS[name]:
        raise InvalidInput(unknown(name, value, _NAMES[name]))
    return value


def active_options(case: Case) -> Values:
    return {
        name: value
        for name, value in flatten(case).items()
        if name not in (*SIZES, "seed") and value != DEFAULTS.get(name)
    }


def describe(case: Case) -> str:
    def count(number: int, noun: str) -> str:
        return f"{number} {noun}{'' if number == 1 else 's'}"

    sizes = [count(case.tokens, "token"), count(case.experts, "expert"), f"top-{case.top_k}"]
    sizes += [f"hidden {case.hidden}", f"intermediate {case.intermediate}", case.dtype]
    options = [setting(name, value) for name, value in active_options(case).items() if name != "dtype"]
    return ", ".join(sizes + options)


def setting(name: str, value: object) -> str:
    return name if value is True else f"{name}={value}"
