"""From a function to the name by which a worker, a command line and the target's files know it."""

import os
import sys
from collections.abc import Callable
from functools import reduce
from typing import Any

Function = Callable[..., Any]
Target = Function | tuple[Function, ...] | str


def name_of(function: object, usual: str | None) -> str | None:
    """None if its module does not offer it by name. `usual`, the settings' target, is kept if it is this."""
    module = sys.modules.get(getattr(function, "__module__", None) or "")
    attribute, file = getattr(function, "__qualname__", ""), getattr(module, "__file__", None) or ""
    found = reduce(lambda owner, part: getattr(owner, part, None), attribute.split("."), module)
    if module is None or found is not function or not file.endswith(".py"):
        return None
    place, _, name = (usual or "").rpartition(":")
    if getattr(sys.modules.get(place), name, None) is function:
        return usual
    return f"{os.path.relpath(file)}:{attribute}"
