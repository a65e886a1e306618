"""Every stored file names its format and that format's version."""

import json
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from moehunt.cases.errors import InvalidInput, slip, unknown
from moehunt.cases.jsonfile import read_object, write_atomically
from moehunt.cases.spelling import respelt

VERSIONS = {
    "moehunt-case": 1,
    "moehunt-run": 1,
    "moehunt-contract": 1,
    "moehunt-known": 1,
    "moehunt-tiles": 1,
}
_UNEDITED = "moehunt-run"  # no person writes one, and a report reads hundreds
T = TypeVar("T", bound=msgspec.Struct)


def store(path: Path, format: str, content: msgspec.Struct, *, expanded_levels: int = 8) -> None:
    """What lies deeper than `expanded_levels` stays on one line, so that a diff shows one change a line."""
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
    content = read_object(path)
    try:
        return decode(content, format, kind)
    except InvalidInput as error:
        raise InvalidInput(f"{path}: {error}") from error


def decode(content: dict[str, Any], format: str, kind: type[T]) -> T:
    body = dict(content)
    for key in ("format", "version"):
        if key not in body and (misspelt := slip(key, body)):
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
        return msgspec.convert(body if format == _UNEDITED else respelt(body, kind), kind)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise InvalidInput(str(error).replace("`", "")) from error
