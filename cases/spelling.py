"""Files that people edit: a misspelt key or word is named, and a case may use any usual spelling."""

from functools import cache
from typing import Any

from msgspec import inspect

from moehunt.cases.case import Case
from moehunt.cases.dimensions import parse_value
from moehunt.cases.errors import InvalidInput, slip, unknown

_type_info = cache(inspect.type_info)


def respelt(content: Any, kind: type) -> Any:
    """Whatever has the wrong type is left for msgspec to refuse."""
    return _respelt(content, _type_info(kind), "")


def _respelt(value: Any, kind: inspect.Type, place: str) -> Any:
    match kind, value:
        case inspect.UnionType(types=(only, inspect.NoneType())), _ if value is not None:
            return _respelt(value, only, place)
        case inspect.StructType() as struct, dict():
            return _struct(value, struct, place)
        case inspect.DictType(value_type=inner), dict():
            return {key: _respelt(each, inner, f"{place}[{key!r}]") for key, each in value.items()}
        case ((inspect.ListType(item_type=inner) | inspect.VarTupleType(item_type=inner)), list()):
            return [_respelt(each, inner, f"{place}[{at}]") for at, each in enumerate(value)]
        case inspect.LiteralType(values=known), _ if value not in known:
            raise InvalidInput(unknown(place.lstrip("."), value, known))
    return value


def _struct(content: dict[str, Any], struct: inspect.StructType, place: str) -> dict[str, Any]:
    fields = {each.name: each.type for each in struct.fields}
    try:
        if struct.cls is Case:
            return {key: each if key == "knobs" else parse_value(key, each) for key, each in content.items()}
        for key in (key for key in content if key not in fields):
            # A record that may gain fields takes unknown ones, unless they look like a field that it lacks.
            if struct.forbid_unknown_fields or slip(key, fields.keys() - content.keys()):
                raise InvalidInput(unknown("key", key, fields))
    except InvalidInput as error:
        raise InvalidInput(f"{place.lstrip('.')}: {error}" if place else str(error)) from error
    return content | {
        key: _respelt(each, fields[key], f"{place}.{key}") for key, each in content.items() if key in fields
    }
