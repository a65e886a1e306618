"""Queries on the table of case fields, and a case as a flat mapping and as text. No torch.

`moehunt.cases.case.Field` documents the columns. Every result is in the order of `Case`'s fields.
"""

from collections.abc import Callable, Collection, Mapping
from typing import Any, get_args

import msgspec

from moehunt.cases.case import DEFAULTS, FIELD_TABLE, FIELD_TYPES, MODEL_ONLY, SIZES, Case, FailureKind, Field
from moehunt.cases.checkpoints.families import FAMILIES
from moehunt.cases.dtypes import short_name
from moehunt.cases.errors import InvalidInput, unknown
from moehunt.cases.ops import OPS

Values = dict[str, Any]  # a case, or a part of one, as one flat mapping that includes its knobs

FIELDS: dict[str, Field] = {field.name: field for field in FIELD_TABLE}


def names_where(condition: Callable[[Field], object]) -> tuple[str, ...]:
    """The names of the fields whose row meets `condition`, such as `lambda field: field.recompiles`."""
    return tuple(name for name, field in FIELDS.items() if condition(field))


# The values that are drawn for each option, the default first.
OPTIONS: dict[str, tuple[Any, ...]] = {name: field.values for name, field in FIELDS.items() if field.values}
# Fields that choose how the random values are generated, and those of them that mainly set the magnitude.
DISTRIBUTIONS = names_where(lambda field: field.role in ("distribution", "magnitude"))
MAGNITUDES = names_where(lambda field: field.role == "magnitude")
# Fields that more often make a bug visible than select the code that has it.
INCIDENTAL = names_where(lambda field: field.role in ("size", "detail", "distribution", "magnitude"))
# Fields whose every value brings other options with it.
VARIANTS = names_where(lambda field: field.role == "variant")
# Options that count as covered only by a case that would have failed had they been ignored.
NEEDS_PROOF = frozenset(names_where(lambda field: field.needs_proof))
# Fields that a target gets as they are, through a parameter of the same name.
PASSED = names_where(lambda field: field.passed)
# Options that stay at their default for a checkpoint loader unless its `supports` asks for them.
LOADER_OPT_IN = names_where(lambda field: field.loader_opt_in)
# `backward`, and the options of a backward pass.
TRAINING = names_where(lambda field: field.in_backward)


def drawn_for(parameters: Collection[str]) -> tuple[str, ...]:
    """The fields that are varied for a function that names these `parameters`."""
    return names_where(
        lambda field: (
            field.always_drawn
            or (field.passed and field.name in parameters)
            or field.parameter in parameters
            or field.drawn_with in parameters
        )
    )


def failure_kind(names: Collection[str]) -> FailureKind | None:
    """The kind of a wrong result that needs the fields `names`. Of several, the last in `FailureKind`."""
    kinds = {FIELDS[name].failure_kind for name in names if name in FIELDS}
    return next((kind for kind in reversed(get_args(FailureKind)) if kind in kinds), None)


_FLAT = {*SIZES, "seed", *DEFAULTS}


def flatten(case: Case) -> Values:
    """The fields and knobs of `case` in one mapping. Not `op` or `MODEL_ONLY`: knobs may be so named."""
    values = msgspec.structs.asdict(case)
    for name in ("op", *MODEL_ONLY):
        del values[name]
    return values.pop("knobs") | values  # type: ignore[no-any-return]


def unflatten(values: Mapping[str, Any], op: str = "layer") -> Case:
    """The inverse of `flatten`: a key of `values` that is not a field becomes a knob."""
    knobs = {name: value for name, value in values.items() if name not in _FLAT and value is not None}
    # msgspec leaves a default out of a file only if it is that very object.
    fields = {
        name: value
        for name, value in values.items()
        if name in _FLAT and (name not in DEFAULTS or value != DEFAULTS[name])
    }
    case = Case(**fields, knobs=knobs)
    return case if op == case.op else case.replace(op=op)


def parse_value(name: str, value: object) -> Any:
    """Converts `value`, from a file, a `supports` dict or the command line, to the type of field `name`."""
    if name not in FIELD_TYPES or name == "knobs":
        raise InvalidInput(unknown("case field", name, [*SIZES, *OPTIONS, *{"seed", "knobs"} - {name}]))
    if name.endswith("dtype") and value is not None:
        value = short_name(value)
    if isinstance(value, str) and value.strip().lower() in ("none", "null"):
        value = None
    drawn = FIELDS[name].drawn
    is_number = name not in OPTIONS or any(not isinstance(each, str) for each in drawn)
    try:
        value = msgspec.convert(
            value.strip() if isinstance(value, str) else value, FIELD_TYPES[name], strict=False
        )
    except (msgspec.ValidationError, UnicodeError) as error:
        if name == "op":
            raise InvalidInput(unknown(name, value, OPS)) from error
        if not is_number:
            raise InvalidInput(unknown(name, value, OPTIONS[name])) from error
        raise InvalidInput(f"{name} cannot be {value!r}: {str(error).replace('`', '').lower()}") from error
    known = FAMILIES if name == "family" else drawn
    if name in VARIANTS and value not in (*OPTIONS[name], *known):
        raise InvalidInput(unknown(name, value, known))
    return value


def active_options(case: Case) -> Values:
    """The options and knobs of `case` that differ from their default."""
    return {
        name: value
        for name, value in flatten(case).items()
        if name not in (*SIZES, "seed") and value != DEFAULTS.get(name)
    }


def describe(case: Case) -> str:
    """`case` in one line: the sizes and the dtype that its op has, then its active options."""
    op = OPS[case.op]
    sizes = [_describe_size(name, getattr(case, name)) for name in op.sizes]
    options = [setting(name, value) for name, value in active_options(case).items() if name != op.dtype]
    return ", ".join([*sizes, getattr(case, op.dtype), *options])


def _describe_size(name: str, size: int) -> str:
    if name in ("tokens", "experts"):
        return f"{size} {name.removesuffix('s') if size == 1 else name}"
    return f"top-{size}" if name == "top_k" else f"{name} {size}"


def setting(name: str, value: object) -> str:
    """`name=value`, or only the name for a flag that is on."""
    return name if value is True else f"{name}={value}"
