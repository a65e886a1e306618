"""A target's code, packed for nodes that cannot see the hunt's files."""

import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.machinery import PathFinder
from pathlib import Path

from moehunt.cases.errors import InvalidInput
from moehunt.harness.targets.resolve import import_root, split_name

# Sources, their settings and what was built from them. Checkpoints and logs stay at home.
_CODE = frozenset(".py .json .toml .yaml .yml .jinja .c .cc .cpp .h .hpp .cu .cuh .ptx .cubin .so".split())
_MOST_BYTES = 2**28


@dataclass(frozen=True)
class Shipment:
    target: str  # a file is named from `root`
    root: str  # where the files lie on the hunt's machine
    files: dict[str, bytes]

    def unpack(self, folder: Path) -> None:
        """In place of what the folder held. It stays, since it is the workers' current one."""
        for old in folder.iterdir():
            shutil.rmtree(old) if old.is_dir() else old.unlink()
        for name, content in self.files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)


def pack(target: str) -> Shipment:
    """The folder that the target is imported from. Nothing of an installed package, which each node needs."""
    place, attribute = split_name(target)
    if place.endswith(".py"):
        file = Path(place).resolve()
        root = import_root(file)
        target = f"{file.relative_to(root)}:{attribute}"
    elif not place.startswith("moehunt.") and PathFinder.find_spec(place.split(".")[0], [str(Path.cwd())]):
        root = Path.cwd()
    else:
        return Shipment(target, "", {})
    files, size = {}, 0
    for path in _code_under(root):
        if (size := size + path.stat().st_size) > _MOST_BYTES:
            raise InvalidInput(
                f"--ray sends the code under {root} to each node, and that is over {_MOST_BYTES >> 20} MiB; "
                "give the target a folder of its own, or install it on the nodes and name it as module:name"
            )
        files[str(path.relative_to(root))] = path.read_bytes()
    return Shipment(target, str(root), files)


def _code_under(root: Path) -> Iterator[Path]:
    for folder, inner, names in os.walk(root):
        inner[:] = [
            name for name in inner if not (name.startswith(".") or _is_environment(Path(folder, name)))
        ]
        paths = (Path(folder, name) for name in names if not name.startswith("."))
        yield from (path for path in paths if path.suffix in _CODE and path.is_file())


def _is_environment(folder: Path) -> bool:
    return any(os.path.lexists(folder / mark) for mark in ("pyvenv.cfg", "conda-meta"))
