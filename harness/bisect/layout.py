"""Which repository holds a target, and where the target lies in a checkout of it."""

import importlib.util
from collections.abc import Callable
from pathlib import Path

import moehunt.kernels
from moehunt.cases.errors import InvalidInput
from moehunt.harness.bisect.programs import try_git
from moehunt.harness.jobs import Revision
from moehunt.harness.targets.resolve import ADAPTERS, split_name

_BUILT_IN = Path("kernels", "moe.py")
_SOURCE_FOLDERS = ("", "src", "python", "lib")


def repository(target: str, named: Path | None) -> Path:
    """The top of the working tree."""
    if named is not None:
        if not named.is_dir():
            raise InvalidInput(f"--repo {named}: no such folder")
        ran = try_git(named, "rev-parse", "--show-toplevel")
        if ran.code:
            raise InvalidInput(f"--repo {named} is no git checkout: {ran.complaint}")
        return Path(ran.out.rstrip("\n")).resolve()
    here, file = _top(Path.cwd()), target_file(target)
    if target == "triton" and here and (here / _BUILT_IN).exists():
        return here
    holder = _top(file.parent) if file and "site-packages" not in file.parts else None
    if (repo := holder or here) is None:
        raise InvalidInput(f"no git repository holds {target}; name one with --repo, or a --package")
    return repo


def target_file(target: str) -> Path | None:
    """A file of the target's as things stand, found without importing it."""
    if target == "triton":
        return _installed_kernels() / _BUILT_IN.name
    place = target if target in ADAPTERS else split_name(target, must_exist=False)[0]
    if place.endswith(".py"):
        return Path(place).resolve()
    top, *inner = place.split(".")
    if (nearby := Path(top, *inner).resolve()).is_dir():
        return nearby / "__init__.py"
    if nearby.with_suffix(".py").exists():
        return nearby.with_suffix(".py")
    spec = importlib.util.find_spec(top) if top else None
    return Path(spec.origin).resolve() if spec and spec.origin else None


class Layout:
    """`is_committed` says whether the bad end has a file. A target that it lacks only calls the code."""

    def __init__(self, target: str, repo: Path, is_committed: Callable[[Path], bool]) -> None:
        self._target, self._repo, self._cwd = target, repo, Path.cwd()
        self._is_built_in = target == "triton" and is_committed(_BUILT_IN)
        self._file: Path | None = None
        self._caller: Path | None = None
        place, self._attribute = split_name(target, must_exist=False)
        if place.endswith(".py"):
            files = [Path(place).resolve(), (repo / place).resolve()]
            inside = [file.relative_to(repo) for file in files if file.is_relative_to(repo)]
            self._file = next(filter(is_committed, inside), None)
            if self._file is None:
                self._caller = next(filter(Path.is_file, files), None)
                if self._caller is None:
                    raise InvalidInput(f"target {target}: there is no file {place}, here or at --bad")
                self._target = f"{self._caller}:{self._attribute}"
        elif target not in ADAPTERS and (file := Path(f"{place}.py").resolve()).is_file():
            is_own = file.is_relative_to(repo) and is_committed(file.relative_to(repo))
            self._caller = None if is_own else file

    def placed(self, home: Path, checkout: Path) -> tuple[str, Revision]:
        def moved(folder: Path) -> Path:
            return checkout / folder.relative_to(self._repo) if folder.is_relative_to(self._repo) else folder

        cwd = moved(self._cwd)
        roots = [checkout / each for each in _SOURCE_FOLDERS]
        if self._caller and self._caller.is_relative_to(self._repo):
            roots.insert(0, moved(self._caller.parent))
        kernels = checkout / _BUILT_IN.parent
        origin = Revision(
            home=home,
            site=home / "site",
            cwd=cwd if cwd.is_dir() else checkout,
            roots=tuple(dict.fromkeys(root for root in roots if not (root / "__init__.py").exists())),
            moves=({_installed_kernels(): kernels} if self._is_built_in else {}) | {self._repo: checkout},
            packages={"moehunt.kernels": kernels} if self._is_built_in else {},
            caller=self._caller,
        )
        return (f"{checkout / self._file}:{self._attribute}" if self._file else self._target), origin


def _installed_kernels() -> Path:
    return next(
        Path(each).resolve() for each in moehunt.kernels.__path__ if Path(each, _BUILT_IN.name).exists()
    )


def _top(folder: Path) -> Path | None:
    ran = try_git(
        next(each for each in (folder, *folder.parents) if each.is_dir()), "rev-parse", "--show-toplevel"
    )
    return None if ran.code else Path(ran.out.rstrip("\n")).resolve()
