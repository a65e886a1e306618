"""A layer's sizes, from a model's name, from the sizes themselves or from a config.json."""

import re
from pathlib import Path
from typing import NamedTuple

from moehunt.cases.case import SIZES
from moehunt.cases.checkpoints.families import FAMILIES
from moehunt.cases.checkpoints.model_config import parse_config
from moehunt.cases.errors import InvalidInput, unknown
from moehunt.cases.fields import Values, parse_value
from moehunt.cases.files import read_object
from moehunt.cases.shapes import MODEL_SHAPES

_FIELDS = SIZES[1:]
_LITERAL = re.compile(r"(?:\w+-)?(\d+)x(\d+)x(\d+)x(\d+)")
_SHARDED = re.compile(r"(.+)-tp([1-9]\d*)")


class Shape(NamedTuple):
    name: str  # `find_shape` gives the same sizes for it, with no file at hand
    sizes: Values


def find_shape(text: str, tp_size: int = 1) -> Shape:
    """One rank's share of the layer. A name may end in its own number of ranks, as `mixtral-tp2` does."""
    if (sharded := _SHARDED.fullmatch(text)) and (_is_name(sharded[1]) or not Path(text).exists()):
        text, tp_size = sharded[1], tp_size * int(sharded[2])
    name, sizes = _whole(text)
    if tp_size < 1 or sizes["intermediate"] % tp_size:
        raise InvalidInput(
            f"{tp_size} ranks cannot share {name}'s intermediate size, {sizes['intermediate']}"
        )
    share = sizes | {"intermediate": sizes["intermediate"] // tp_size}
    return Shape(name if tp_size == 1 else f"{name}-tp{tp_size}", share)


def _is_name(text: str) -> bool:
    return text in MODEL_SHAPES or _LITERAL.fullmatch(text) is not None


def _whole(text: str) -> Shape:
    if text in MODEL_SHAPES:
        return Shape(text, MODEL_SHAPES[text])
    if literal := _LITERAL.fullmatch(text):
        return Shape(text, {name: parse_value(name, literal[at]) for at, name in enumerate(_FIELDS, 1)})
    path = Path(text)
    if not text or not path.exists():
        others = "or give EXPERTSxTOP_KxHIDDENxINTERMEDIATE, or the path of a config.json"
        raise InvalidInput(f"{unknown('shape', text, MODEL_SHAPES)} ({others})")
    return _of_config(path / "config.json" if path.is_dir() else path)


def _of_config(path: Path) -> Shape:
    config = read_object(path)
    nested = config.get("text_config")
    text = config | nested if isinstance(nested, dict) else config
    model = re.sub(r"\W", "_", str(text.get("model_type", "config")))
    if model in FAMILIES:
        case = parse_config(config).case
        sizes = {name: getattr(case, name) for name in _FIELDS} | {"hidden": case.spec.expert_width}
    else:
        sizes = {name: _size_in(text, name, path) for name in _FIELDS}
    return Shape(f"{model}-{'x'.join(str(sizes[name]) for name in _FIELDS)}", sizes)


def _size_in(config: Values, size: str, path: Path) -> int:
    """Under any known family's key. The longer comes first: `intermediate_size` may be the dense layers'."""
    keys = {key for family in FAMILIES.values() if size in family.keys for key in family.keys[size].names}
    ordered = sorted(keys, key=lambda key: (-len(key), key))
    for key in ordered:
        if config.get(key) is not None:
            return int(parse_value(size, config[key]))
    raise InvalidInput(f"{path} has none of {', '.join(ordered)}")
