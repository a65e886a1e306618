"""The "file.py:name" of a function, by which workers import it and its baseline files are found."""

import os
import sys
from collections.abc import Callable
from functools import reduce
from typing import Any

Function = Callable[..., Any]
Target = Function | tuple[Function, ...] | str


def name_of(function: object, configured: str | None) -> str | None:
    """None if `function` cannot be imported by name. The settings' target is returned if it names it."""
    module = sys.modules.get(getattr(function, "__module__", None) or "")
    attribute, file = getattr(function, "__qualname__", ""), getattr(module, "__file__", None) or ""
    found = reduce(lambda owner, part: getattr(owner, part, None), attribute.split("."), module)
    if module is None or found is not function or not file.endswith(".py"):
        return None
    place, _, name = (configured or "").rpartition(":")
    if getattr(sys.modules.get(place), name, None) is function:
        return configured
    return f"{os.path.relpath(file)}:{attribute}"
