"""Importing one revision of a target, and checking that no module comes from another."""

import importlib.util
import os
import pkgutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType

from moehunt.cases.errors import InvalidInput
from moehunt.harness.jobs import Revision

_SCRATCH = "tmp"
_HARNESS = tuple(
    f"moehunt.{name}." for name in ("cases", "harness", "reference", "reports", "kernels.interpreter")
)


def preloaded(origin: Revision) -> str | None:
    """A library that the revision has, and that this process has imported from elsewhere."""
    offered = {each.name for each in pkgutil.iter_modules(map(str, origin.path))} - sys.stdlib_module_names
    return next(
        (name for name, file in _modules() if name in offered and not _is_under(file, origin.home)), None
    )


def redirect(origin: Revision) -> None:
    """Makes this process import from the revision `origin`, and keep its temporary files there."""
    os.chdir(origin.cwd)
    scratch = origin.home / _SCRATCH
    scratch.mkdir(exist_ok=True)
    tempfile.tempdir = str(scratch)  # a worker that is killed cannot tidy up
    # torch knows an extension by its name alone, so revisions would overwrite each other's and the user's.
    os.environ["TORCH_EXTENSIONS_DIR"] = str(scratch / "torch_extensions")
    sys.path[:0] = map(str, origin.path)
    if origin.caller and origin.moves:
        sys.dont_write_bytecode = True  # it may be in the user's checkout
        sys.path.append(str(origin.caller.parent))
    sys.meta_path.insert(0, _Finder(origin))


def check(origin: Revision, *, in_use: bool) -> None:
    """Raises if a module came from outside `origin`, or with `in_use` if none has come from it yet."""
    scratch = origin.home / _SCRATCH  # torch generates modules there
    modules = {name: file for name, file in _modules() if not _is_under(file, scratch)}
    own = {name for name, file in modules.items() if _is_under(file, origin.home)}
    for name in modules.keys() - own:
        if _replacement(origin, name, modules[name]) or name.partition(".")[0] in own:
            raise InvalidInput(f"its module {name} came from {modules[name]}, not from this revision")
    if in_use and not own:
        raise InvalidInput("the target imports nothing from this revision")


class _Finder:
    """Redirects imports to the revision, since an editable install ignores `sys.path`."""

    def __init__(self, origin: Revision) -> None:
        self._origin = origin

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if path is None and name not in sys.stdlib_module_names:
            built = PathFinder.find_spec(name, [str(self._origin.site)])
            if built and built.has_location:
                return built
        others = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is None or not spec.has_location:
            return spec
        replacement = _replacement(self._origin, name, os.path.realpath(str(spec.origin)))
        if replacement is None:
            return spec
        if not replacement.exists():
            raise ModuleNotFoundError(f"{name} is in your checkout, but not in this revision", name=name)
        return importlib.util.spec_from_file_location(name, replacement)


def _replacement(origin: Revision, name: str, file: str) -> Path | None:
    """The revision's copy of a file in the user's checkout. None for moehunt and installed packages."""
    folder = next((each for each in origin.moves if _is_under(file, each)), None)
    is_harness = name == "__main__" or f"{name}.".startswith(_HARNESS)
    if folder is None or is_harness or _is_under(file, origin.home):
        return None
    inner = Path(file).relative_to(folder)
    is_installed = "site-packages" in inner.parts or _is_under(file, Path(os.__file__).parent)
    return None if is_installed or Path(file) == origin.caller else origin.moves[folder] / inner


def _modules() -> Iterator[tuple[str, str]]:
    """The names and files of imported modules, without triggering lazy imports. Aliases are left out."""
    for name, module in list(sys.modules.items()):
        members = object.__getattribute__(module, "__dict__") if issubclass(type(module), ModuleType) else {}
        file = members.get("__file__")
        if isinstance(file, str) and file.startswith(os.sep) and members.get("__name__") == name:
            yield name, file


def _is_under(file: str, folder: Path) -> bool:
    return file.startswith(f"{folder}{os.sep}")
