"""Versioned JSON files: each names its format and that format's version."""

import json
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec import inspect

from moehunt.cases.case import Case
from moehunt.cases.errors import InvalidInput, find_typo, unknown
from moehunt.cases.fields import parse_value
from moehunt.cases.files import read_object, write_atomically

VERSIONS = {
    "moehunt-case": 1,
    "moehunt-run": 1,
    "moehunt-contract": 1,
    "moehunt-known": 1,
    "moehunt-tiles": 1,
}
_MACHINE_WRITTEN = "moehunt-run"  # not checked for typos: nobody edits one, and a report reads hundreds
T = TypeVar("T", bound=msgspec.Struct)


def store(path: Path, format: str, content: msgspec.Struct, *, expanded_levels: int = 8) -> None:
    """Writes `content` to `path` as the current version of `format`, a key of `VERSIONS`.

    What lies deeper than `expanded_levels` stays on one line, so that a diff shows one change a line.
    """
    whole = {"format": format, "version": VERSIONS[format], **msgspec.to_builtins(content)}
    write_atomically(path, _indented(whole, expanded_levels, "\n") + "\n")


def _indented(value: Any, levels: int, newline: str) -> str:
    if not (levels and value and isinstance(value, dict | list | tuple)):
        return json.dumps(value)
    inner = newline + "  "
    if isinstance(value, dict):
        items = (
            f"{inner}{json.dumps(key)}: {_indented(each, levels - 1, inner)}" for key, each in value.items()
        )
        return "{" + ",".join(items) + newline + "}"
    return "[" + ",".join(inner + _indented(each, levels - 1, inner) for each in value) + newline + "]"


def load(path: Path, format: str, kind: type[T]) -> T:
    """Reads the file at `path`, which must be of `format`, as a `kind`. Bad files raise `InvalidInput`."""
    content = read_object(path)
    try:
        return decode(content, format, kind)
    except InvalidInput as error:
        raise InvalidInput(f"{path}: {error}") from error


def decode(content: dict[str, Any], format: str, kind: type[T]) -> T:
    """As `load`, for JSON `content` that is already parsed."""
    body = dict(content)
    for key in ("format", "version"):
        if key not in body and (misspelt := find_typo(key, body)):
            raise InvalidInput(unknown("key", misspelt, [key]))
    name, version = body.pop("format", None), body.pop("version", None)
    if name != format:
        raise InvalidInput(f"its format is {name!r}, not {format!r}")
    if type(version) is not int or version < 1:
        raise InvalidInput(f"its version is {version!r}, not a positive number")
    if version > VERSIONS[format]:
        raise InvalidInput(
            f"it is {format} version {version}, and this moehunt reads up to {VERSIONS[format]}: upgrade it"
        )
    try:
        return msgspec.convert(
            body if format == _MACHINE_WRITTEN else _normalize(body, _type_info(kind), ""), kind
        )
    except (msgspec.ValidationError, UnicodeError) as error:
        raise InvalidInput(str(error).replace("`", "")) from error


_type_info = cache(inspect.type_info)


def _normalize(value: Any, kind: inspect.Type, where: str) -> Any:
    """Normalizes spellings such as `torch.bfloat16` and reports typos. msgspec checks the types after."""
    match kind, value:
        case inspect.UnionType(types=(only, inspect.NoneType())), _ if value is not None:
            return _normalize(value, only, where)
        case inspect.StructType() as struct, dict():
            return _normalize_struct(value, struct, where)
        case inspect.DictType(value_type=inner), dict():
            return {key: _normalize(each, inner, f"{where}[{key!r}]") for key, each in value.items()}
        case ((inspect.ListType(item_type=inner) | inspect.VarTupleType(item_type=inner)), list()):
            return [_normalize(each, inner, f"{where}[{at}]") for at, each in enumerate(value)]
        case inspect.LiteralType(values=known), _ if value not in known:
            raise InvalidInput(unknown(where.lstrip("."), value, known))
    return value


def _normalize_struct(content: dict[str, Any], struct: inspect.StructType, where: str) -> dict[str, Any]:
    fields = {each.encode_name: each.type for each in struct.fields}
    try:
        if struct.cls is Case:
            return {key: each if key == "knobs" else parse_value(key, each) for key, each in content.items()}
        for key in (key for key in content if key not in fields):
            # A later release may add keys, so one is refused only if it looks like a typo of a missing key.
            if struct.forbid_unknown_fields or find_typo(key, fields.keys() - content.keys()):
                raise InvalidInput(unknown("key", key, fields))
    except InvalidInput as error:
        raise InvalidInput(f"{where.lstrip('.')}: {error}" if where else str(error)) from error
    return content | {
        key: _normalize(each, fields[key], f"{where}.{key}") for key, each in content.items() if key in fields
    }
