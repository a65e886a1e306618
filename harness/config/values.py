"""Checks the value of one setting, and converts it to what the same option gives on the command line."""

import os
from collections.abc import Mapping
from pathlib import Path
from types import NoneType
from typing import Annotated, Any, get_args, get_origin

import msgspec
from msgspec import Meta

from moehunt.cases.errors import InvalidInput
from moehunt.harness.config.options import parse_duration
from moehunt.harness.jobs import check_device_name
from moehunt.harness.targets.resolve import split_name
from moehunt.harness.targets.signature import listed

_LINE = Annotated[str, Meta(pattern=r"\A(?!\s*\Z)[^\x00-\x1f]*\Z")]
_NO_ESCAPES = "that is not empty and has no control character"
# By setting or else by option type: what a value must convert to, and how an error describes that.
_SCHEMAS: dict[str | type, tuple[Any, str]] = {
    "examples": (Annotated[int, Meta(ge=1, le=2**63 - 1)], "a whole number from 1 to 2^63 - 1"),
    "seed": (Annotated[int, Meta(ge=0, le=2**63 - 1)], "a whole number from 0 to 2^63 - 1"),
    "workers": (Annotated[int, Meta(ge=1, le=256)], "a whole number from 1 to 256"),
    "setup": (str, "a string"),  # a shell script may have several lines
    bool: (bool, "true or false"),
    int: (int, "a whole number"),
    str: (_LINE, f"a string {_NO_ESCAPES}"),
    Path: (_LINE, f"a path in quotes {_NO_ESCAPES}"),
}
_DURATIONS = ("time", "timeout")


def setting(name: str, value: object, annotation: Any, folder: Path) -> Any:
    """Returns `value` as the option `name` of type `annotation` takes it. Relative paths start at `folder`.

    An option that takes a list also takes a single value.
    """
    if NoneType in get_args(annotation):
        annotation = get_args(annotation)[0]
    if name == "only":
        return only_words(value)
    if get_origin(annotation) is list:
        return [_convert(name, each, get_args(annotation)[0], folder) for each in listed(value)]
    return _convert(name, value, annotation, folder)


def only_words(only: object) -> list[str]:
    """The KEY=VALUE words of `--only`, from a table of values or from a list of such words."""
    if isinstance(only, Mapping):
        for name, values in only.items():
            if not listed(values) or any(isinstance(each, Mapping | list) for each in listed(values)):
                raise InvalidInput(f"{name} must have a value or a list of values, not {values!r}")
        return [f"{name}={value}" for name, values in only.items() for value in listed(values)]
    if not all(isinstance(each, str) and "=" in each for each in listed(only)):
        raise InvalidInput(f'only must be a table, as in {{ dtype = ["bf16", "fp16"] }}, not {only!r}')
    return listed(only)


def path_from(folder: Path, written: str) -> Path:
    """A path that is `written` relative to `folder`, made relative to the current folder."""
    path = Path(os.path.expanduser(written))  # noqa: PTH111 (pathlib's raises for an unknown user)
    return path if path.is_absolute() else Path(os.path.relpath(folder / path))


def _convert(name: str, value: Any, kind: type, folder: Path) -> Any:
    is_number_for_text = name in (*_DURATIONS, "tokens") and type(value) in (int, float)
    if is_number_for_text or (kind is Path and isinstance(value, Path)):
        value = str(value)
    schema, description = _SCHEMAS.get(name) or _SCHEMAS[kind]
    try:
        value = msgspec.convert(value, schema)
    except msgspec.ValidationError as error:
        raise InvalidInput(f"{name} must be {description}, not {value!r}") from error
    if name in _DURATIONS:
        parse_duration(name, value)
    elif name == "device":
        check_device_name(value)
    elif name in ("target", "peer"):
        file, attribute = split_name(value, must_exist=False)
        return f"{path_from(folder, file)}:{attribute}" if file.endswith(".py") else value
    elif name == "python" and os.sep not in value and not path_from(folder, value).exists():
        return Path(value)  # a program on PATH
    elif kind is Path or (name == "shape" and value.endswith(".json")):
        return kind(path_from(folder, value))
    return value
