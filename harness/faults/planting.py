"""The catalog of faults, and a target whose kernels have one of them."""

import shutil
import tomllib
from pathlib import Path
from typing import Literal

import msgspec

import moehunt.kernels
from moehunt.harness.jobs import InternalError

COPY = "patched_kernels"
_HERE = Path(__file__).parent
_KERNELS = Path(next(each for each in moehunt.kernels.__path__ if Path(each, "moe.py").exists()))
# It finds the copy beside itself, since a cluster's node keeps both in another folder.
_TARGET = f"""import sys

import moehunt.kernels

assert "moehunt.kernels.launch" not in sys.modules, "the real kernels are already in use"
moehunt.kernels.__path__ = [__file__.removesuffix("planted.py") + "{COPY}"]

from moehunt.harness.adapters.builtin.layer import ENTRIES
"""


class Fault(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    bug: str
    # A file of kernels/, a text that occurs in it once, and what replaces it.
    edits: list[tuple[str, str, str]]
    source: str | None = None  # the public report
    kind: str | None = None  # what the finding must be called
    # "size" is a GPU and a case too large to save; "large" is a GPU and `hunt --large`.
    needs: Literal["gpu", "size", "large"] | None = None


def catalog() -> dict[str, Fault]:
    files = sorted((_HERE / "catalog").glob("*.toml"), key=lambda path: (path.stem != "founding", path))
    return {
        name: fault
        for file in files
        for name, fault in msgspec.toml.decode(file.read_bytes(), type=dict[str, Fault]).items()
    }


def unplantable() -> dict[str, str]:
    return tomllib.loads((_HERE / "unplantable.toml").read_text(encoding="utf-8"))


def plant(fault: Fault, folder: Path) -> str:
    """Copy the kernels into `folder` with the fault in them, and name the target that runs the copy."""
    copy = folder / COPY
    shutil.copytree(_KERNELS, copy, ignore=shutil.ignore_patterns("__pycache__", "interpreter"))
    for file, old, new in fault.edits:
        text = (copy / file).read_text(encoding="utf-8")
        if text.count(old) != 1:
            raise InternalError(
                f"the patch no longer applies: kernels/{file} has {old!r} {text.count(old)} times"
            )
        (copy / file).write_text(text.replace(old, new), encoding="utf-8")
    (folder / "planted.py").write_text(_TARGET, encoding="utf-8")
    return f"{folder / 'planted.py'}:ENTRIES"
