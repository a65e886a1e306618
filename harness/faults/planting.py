"""The catalog of faults, and patching one into a copy of the built-in kernels."""

import shutil
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import msgspec

import moehunt.kernels
from moehunt.cases.errors import InvalidInput, unknown
from moehunt.harness.jobs import InternalError

COPY = "patched_kernels"
_TORCH_LAYER = "torch_layer.py"
_HERE = Path(__file__).parent
_KERNELS = Path(next(each for each in moehunt.kernels.__path__ if Path(each, "moe.py").exists()))
# Most faults are in the portable GEMM and the combine. Some cases that show them would run other kernels.
_PORTABLE_GEMM = (
    "gemm/selection.py",
    "if len(stacks) == 1\n        and mainloop_of",
    "if False\n        and mainloop_of",
)
# The target's file. It finds the copy by a relative path, since a Ray node unpacks both elsewhere.
_TARGET = f"""import sys

import moehunt.kernels

assert "moehunt.kernels.launch" not in sys.modules, "the real kernels are already in use"
moehunt.kernels.__path__ = [__file__.removesuffix("planted.py") + "{COPY}"]

from moehunt.harness.adapters.builtin import layer, ranks, stages

ENTRIES = (*layer.ENTRIES, {{own}})
"""


class Fault(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    bug: str
    edits: list[tuple[str, str, str]]  # (file, text that occurs in it once, replacement)
    source: str | None = None  # the public report
    kind: str | None = None  # the `Failure.kind` that its finding must have
    op: str | None = None  # the stage that is hunted by itself, in place of the layer
    ranks: bool = False  # it is hunted in `fused_moe` on a process group
    backward: bool = False  # it is hunted with `--backward`
    # All three need a GPU. "size" also needs a case too large to ship, and "large" needs `hunt --large`.
    needs: Literal["gpu", "size", "large"] | None = None

    @property
    def is_in_torch(self) -> bool:
        """It patches the plain torch layer, and not the built-in kernels."""
        return self.edits[0][0] == _TORCH_LAYER

    @property
    def is_in_gemv(self) -> bool:
        return self.edits[0][0].startswith("gemv/")


def catalog() -> dict[str, Fault]:
    files = sorted((_HERE / "catalog").glob("*.toml"), key=lambda path: (path.stem != "basic", path))
    # As one document, in which a name that two files use is an error.
    return msgspec.toml.decode(b"\n".join(file.read_bytes() for file in files), type=dict[str, Fault])


def faults_named(names: Sequence[str]) -> dict[str, Fault]:
    """The catalog's faults with these names, or without any names all of them."""
    faults = catalog()
    for name in names:
        if name in unplantable():
            raise InvalidInput(f"{name} cannot be planted: {unplantable()[name]}")
        if name not in faults:
            raise InvalidInput(unknown("fault", name, faults))
    return {name: faults[name] for name in names or faults}


def unplantable() -> dict[str, str]:
    """Public bugs that no patch of the built-in kernels can reproduce, each with the reason."""
    return tomllib.loads((_HERE / "unplantable.toml").read_text(encoding="utf-8"))


def plant(fault: Fault, folder: Path) -> str:
    """Copy the kernels or the torch layer into `folder` with the fault, and return the copy as a target.

    The kernels' functions are the layer's, and then the fault's stage or the layer on ranks, if it needs one.
    """
    copy = folder / COPY
    if fault.is_in_torch:
        copy.mkdir(parents=True)
        shutil.copy(_HERE / _TORCH_LAYER, copy)
    else:
        shutil.copytree(_KERNELS, copy, ignore=shutil.ignore_patterns("__pycache__", "interpreter"))
    for file, old, new in (
        fault.edits if fault.is_in_torch or fault.is_in_gemv else [*fault.edits, _PORTABLE_GEMM]
    ):
        text = (copy / file).read_text(encoding="utf-8")
        if text.count(old) != 1:
            raise InternalError(f"the patch no longer applies: {file} has {old!r} {text.count(old)} times")
        (copy / file).write_text(text.replace(old, new), encoding="utf-8")
    if fault.is_in_torch:
        return f"{copy / _TORCH_LAYER}:layer"
    source = _TARGET.format(
        own=f"stages.{fault.op}" if fault.op else "ranks.ENTRIES[0]" if fault.ranks else ""
    )
    (folder / "planted.py").write_text(source, encoding="utf-8")
    return f"{folder / 'planted.py'}:ENTRIES"
