"""One setting's value: checked against its type, and put as the command line would have it."""

from collections.abc import Mapping
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Union, get_args, get_origin

from moehunt.cases.errors import InvalidInput
from moehunt.harness.config.options import parse_duration
from moehunt.harness.config.places import path_from, program_from, target_from
from moehunt.harness.jobs import check_device_name
from moehunt.harness.targets.signature import listed

_WORDS = {bool: "true or false", int: "a whole number", str: "a string", Path: "a path in quotes"}
_DURATIONS = ("time", "timeout")
_RANGES = {"examples": range(1, 2**63), "seed": range(2**63), "workers": range(1, 257)}


def setting(name: str, value: object, annotation: Any, folder: Path) -> Any:
    """`annotation` is the option's type, and paths start at `folder`. A single value is a list of one."""
    if get_origin(annotation) in (Union, UnionType):
        annotation = next(each for each in get_args(annotation) if each is not NoneType)
    if name == "only":
        return only_words(value)
    if get_origin(annotation) is list:
        return [_single(name, each, get_args(annotation)[0], folder) for each in listed(value)]
    return _single(name, value, annotation, folder)


def only_words(only: object) -> list[str]:
    """From a table of values, or from the words of `--only` themselves."""
    if isinstance(only, Mapping):
        for name, values in only.items():
            if not listed(values) or any(isinstance(each, Mapping | list) for each in listed(values)):
                raise InvalidInput(f"{name} must have a value or a list of values, not {values!r}")
        return [f"{name}={value}" for name, values in only.items() for value in listed(values)]
    if not all(isinstance(each, str) and "=" in each for each in listed(only)):
        raise InvalidInput(f'only must be a table, as in {{ dtype = ["bf16", "fp16"] }}, not {only!r}')
    return listed(only)


def _single(name: str, value: Any, kind: type, folder: Path) -> Any:
    if name in (*_DURATIONS, "tokens") and type(value) in (int, float):
        value = str(value)
    if not (isinstance(value, str | Path) if kind is Path else type(value) is kind):
        raise InvalidInput(f"{name} must be {_WORDS.get(kind, kind.__name__)}, not {value!r}")
    if isinstance(value, str) and name != "setup" and (not value.strip() or min(value) < " "):
        raise InvalidInput(f"{name} cannot be {value!r}: it is empty or has a control character")
    if name in _RANGES and value not in (allowed := _RANGES[name]):
        bound = f"at least {allowed[0]}" if value < allowed[0] else f"at most {allowed[-1]}"
        raise InvalidInput(f"{name} must be {bound}, not {value}")
    if name in _DURATIONS:
        parse_duration(name, value)
    if name == "device":
        check_device_name(value)
    if name in ("target", "peer"):
        return target_from(folder, value)
    if name == "python":
        return program_from(folder, value)
    if kind is Path or (name == "shape" and value.endswith(".json")):
        return kind(path_from(folder, value))
    return value
