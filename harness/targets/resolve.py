"""From a target's name on the command line to its functions."""

import importlib
import importlib.util
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from moehunt.cases.errors import InvalidInput, unknown
from moehunt.harness.targets import registry

ADAPTERS = {name: adapter.place for name, adapter in registry.shipped().items()}
# For each target that this process has imported: its module, its attribute, and the folder put on sys.path.
IMPORTED: dict[str, tuple[ModuleType, str, Path | None]] = {}


def split_name(name: str, *, must_exist: bool = True) -> tuple[str, str]:
    """The module or file, and the attribute."""
    adapter = registry.find(name)
    module, _, attribute = (adapter.place if adapter else name).rpartition(":")
    if not module or not attribute:
        if name.endswith(".py"):
            raise InvalidInput(f"name a function of the target: {name}:NAME")
        raise InvalidInput(
            f"{unknown('target', name, registry.names())} (your own is file.py:name or package.module:name)"
        )
    if must_exist and module.endswith(".py") and not Path(module).is_file():
        raise InvalidInput(f"target {name}: there is no file {module}")
    return module, attribute


def import_target(name: str) -> list[Callable[..., Any]]:
    """A target is a function, or a tuple of functions that take different cases."""
    place, attribute = split_name(name)
    adapter = registry.find(name)
    if adapter and not adapter.installed():
        raise InvalidInput(f"target {name} needs a package that is not installed: {adapter.install_command}")
    file = Path(place).resolve() if place.endswith(".py") else None
    is_installed = adapter is not None or place.startswith("moehunt.")
    root = import_root(file) if file else None if is_installed else Path.cwd()  # as `python -m` does
    try:
        with _importing_from(root):
            module = _import_file(file) if file else importlib.import_module(place)
    except (Exception, SystemExit) as error:
        reason = str(error).strip().partition("\n")[0]
        if isinstance(error, ModuleNotFoundError):
            reason += "; install it here, or name its environment with --python"
        raise InvalidInput(f"target {name} fails to import: {type(error).__name__}: {reason}") from error
    IMPORTED[name] = module, attribute, root
    found: Any = module
    for part in attribute.split("."):
        if not hasattr(found, part):
            functions = [
                each for each, value in vars(found).items() if callable(value) and not each.startswith("_")
            ]
            raise InvalidInput(f"{place}: {unknown('function', part, functions)}")
        found = getattr(found, part)
    functions = list(found) if isinstance(found, tuple | list) else [found]
    if not functions or not all(map(callable, functions)):
        raise InvalidInput(f"target {name} is a {type(found).__name__}, not a function")
    return functions


def import_root(file: Path) -> Path:
    """The folder that a file is imported from: its own, or the one above its package."""
    return next(
        each for each in file.parents if not ((each / "__init__.py").exists() and each.name.isidentifier())
    )


@contextmanager
def _importing_from(root: Path | None) -> Iterator[None]:
    """The user's folder stays on the path, and gets no __pycache__."""
    before = sys.dont_write_bytecode
    if root:
        sys.path.insert(0, str(root))
        sys.dont_write_bytecode = True
    try:
        yield
    finally:
        sys.dont_write_bytecode = before


def _import_file(path: Path) -> ModuleType:
    """As a script, or as a module of its package if it lies in one."""
    name = ".".join(path.relative_to(import_root(path)).with_suffix("").parts)
    if name in sys.modules and not _is_from(name, path):  # it is called like a module that is already in use
        name = f"moehunt_target_{path.stem}"
    if _is_from(name, path):  # a second run would register its custom ops twice
        return sys.modules[name]
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


def _is_from(name: str, path: Path) -> bool:
    return getattr(sys.modules.get(name), "__file__", None) == str(path)
