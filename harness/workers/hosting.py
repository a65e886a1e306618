"""A cluster node's side: one ordinary worker, and the archive of the target's code that is sent to it."""

import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from importlib import metadata
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

import msgspec

from moehunt.cases.errors import InvalidInput
from moehunt.harness.jobs import Job, TargetInfo, Verdict, failure_in
from moehunt.harness.provenance import machine
from moehunt.harness.targets.resolve import import_root, split_name
from moehunt.harness.workers.environment import find_environment, own_packages
from moehunt.harness.workers.worker import Worker

# Sources, their settings and what was built from them. Checkpoints and logs are not sent.
_CODE = (
    *(".py", ".json", ".toml", ".yaml", ".yml", ".jinja"),
    *(".c", ".cc", ".cpp", ".h", ".hpp", ".cu", ".cuh", ".ptx", ".cubin", ".so"),
)
_MAX_BYTES = 2**28


@dataclass(frozen=True)
class CodeArchive:
    """A target's files, for nodes that cannot see them."""

    target: str  # a file's path is relative to `root`
    root: str  # where the files are on the machine that runs the command
    files: dict[str, bytes]

    def unpack(self, folder: Path) -> None:
        """Replaces the contents of `folder`. The folder itself stays, since it is the worker's cwd."""
        for old in folder.iterdir():
            shutil.rmtree(old) if old.is_dir() else old.unlink()
        for name, content in self.files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)


def pack(target: str) -> CodeArchive:
    """The folder that `target` is imported from. Empty for an installed package, which each node needs."""
    place, attribute = split_name(target)
    if place.endswith(".py"):
        file = Path(place).resolve()
        root = import_root(file)
        target = f"{file.relative_to(root)}:{attribute}"
    elif not place.startswith("moehunt.") and PathFinder.find_spec(place.split(".")[0], [str(Path.cwd())]):
        root = Path.cwd()
    else:
        return CodeArchive(target, "", {})
    files, size = {}, 0
    for path in _code_under(root):
        if (size := size + path.stat().st_size) > _MAX_BYTES:
            raise InvalidInput(
                f"--ray sends the code under {root} to each node, and that is over {_MAX_BYTES >> 20} MiB; "
                "give the target a folder of its own, or install it on the nodes and name it as module:name"
            )
        files[str(path.relative_to(root))] = path.read_bytes()
    return CodeArchive(target, str(root), files)


def _code_under(root: Path) -> Iterator[Path]:
    for folder, inner, names in os.walk(root):
        inner[:] = [
            name for name in inner if not (name.startswith(".") or _is_environment(Path(folder, name)))
        ]
        paths = (Path(folder, name) for name in names if not name.startswith("."))
        yield from (path for path in paths if path.suffix in _CODE and path.is_file())


def _is_environment(folder: Path) -> bool:
    return any(os.path.lexists(folder / mark) for mark in ("pyvenv.cfg", "conda-meta"))


def release() -> str:
    """moehunt's version and a digest of its code, since different commits can have one version."""
    digest = hashlib.sha256()
    for folder in own_packages().values():
        for file in sorted(folder.rglob("*.py")):
            digest.update(file.read_bytes())
    return f"moehunt {metadata.version('moehunt')} (code {digest.hexdigest()[:8]})"


class Host:
    """Runs inside a Ray actor, in a temporary folder that holds the target's code."""

    def __init__(self, device: str, python: Path | None) -> None:
        environment = find_environment(python) if python else None
        self._folder = Path(tempfile.mkdtemp(prefix="moehunt-node-")).resolve()
        os.chdir(self._folder)
        self._worker, self._root = Worker(device, 1, environment=environment), ""
        self._machine = machine(on_gpu=device != "cpu")

    def start(self, archive: CodeArchive) -> TargetInfo:
        self._worker.stop()
        archive.unpack(self._folder)
        self._worker.target, self._root = archive.target, archive.root
        info = self._worker.start()
        return replace(info, environment=info.environment | self._machine)

    def run(self, job: Job[Any], timeout: float, fresh: bool) -> tuple[object, int]:
        """The answer, with paths as the user knows them, and how many jobs the process has now run."""
        answer = self._worker.run(job, timeout, fresh=fresh)
        if (failure := failure_in(answer)) and self._root:
            texts = {name: getattr(failure, name) for name in ("summary", "evidence", "site")}
            texts = {name: text.replace(str(self._folder), self._root) for name, text in texts.items()}
            failure = msgspec.structs.replace(failure, **texts)
            answer = replace(answer, failure=failure) if isinstance(answer, Verdict) else failure
        return answer, len(self._worker.history)

    def close(self) -> None:
        self._worker.kill()
        shutil.rmtree(self._folder, ignore_errors=True)
