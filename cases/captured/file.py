"""A dump's file: its tensors by name, and the options in its metadata."""

import re
from pathlib import Path
from typing import Any

import msgspec
from safetensors import SafetensorError, safe_open
from torch import Tensor

from moehunt.cases.errors import InvalidInput, unknown
from moehunt.cases.fields import PASSED, parse_value
from moehunt.cases.search.parameters import FUNCTION_PARAMETERS

OPTIONS = (*PASSED, "out_dtype", "per_act_token", "block_shape", "group_size", "device")
TENSORS = (*(name for name in FUNCTION_PARAMETERS if name not in (*OPTIONS, "routing_function")), "output")
_FREE_TEXT = ("format", "note")  # safetensors' users write "format": "pt"


def read_file(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors are views of the mapped file. An option that is None is left out."""
    if not path.is_file():
        raise InvalidInput("there is no such file")
    try:
        with safe_open(path, "pt") as file:
            metadata, tensors = (
                file.metadata() or {},
                {name: file.get_tensor(name) for name in file.offset_keys()},
            )
    except (SafetensorError, OSError, RuntimeError) as error:
        raise InvalidInput(f"it is no whole safetensors file ({error}); save it with save_file") from error
    for name in tensors:
        if name in OPTIONS:
            raise InvalidInput(f"{name} is a tensor, and belongs in the file's metadata")
        if name not in TENSORS:
            raise InvalidInput(unknown("tensor", name, TENSORS))
    options = {name: _option(name, text) for name, text in metadata.items() if name not in _FREE_TEXT}
    return tensors, {name: value for name, value in options.items() if value is not None}


def _option(name: str, text: str) -> Any:
    if name not in (*OPTIONS, *TENSORS):
        raise InvalidInput(unknown("metadata key", name, (*OPTIONS, "note")))
    if text.strip().lower() in ("none", "null"):
        return None
    if name in TENSORS:
        raise InvalidInput(f"{name} is in the metadata, and belongs among the tensors")
    if name == "device":
        if not re.fullmatch(r"cpu|cuda(:\d+)?", text):
            raise InvalidInput(unknown("device", text, ("cpu", "cuda")))
        return text
    if name == "block_shape":
        sides = re.fullmatch(r"\W*?(\d+)[\s,x]+(\d+)\W*", text)
        if sides is None:
            raise InvalidInput(f"block_shape cannot be {text!r}; write it like [128, 128]")
        return [parse_value("group_size", side) for side in sides.groups()]
    if name == "per_act_token":
        try:
            return msgspec.convert(text.strip(), bool, strict=False)
        except msgspec.ValidationError as error:
            raise InvalidInput(unknown(name, text, (False, True))) from error
    return parse_value(name, text)
