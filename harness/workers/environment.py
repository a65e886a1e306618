"""Where a worker's libraries come from: PYTHONPATH, or with `--python` the target's own environment."""

import json
import os
import shlex
import shutil
import site
import subprocess
import sys
import sysconfig
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cache
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from typing import Any, cast

from moehunt.cases.errors import InvalidInput
from moehunt.harness.jobs import LIBRARIES, CheckJob, Job, Revision, ScriptJob, WorkerSetup
from moehunt.reports.records.findings import Source

_PACKAGES = ("cases", "harness", "kernels", "reference", "reports")
_LIBRARIES = ("msgspec", "numpy", "safetensors")  # all that a worker needs but torch; each is compiled
_MIN_PYTHON = (3, 11)
_PROBE_SECONDS = 60
_PROBE = """
import sys
sys.path = [each for each in sys.path if each]  # as -P does, which an old Python lacks
import importlib.util, json, sysconfig
missing = [name for name in sys.argv[1:] if not importlib.util.find_spec(name)]
print(json.dumps([sys.version_info[:2], sysconfig.get_config_var("SOABI"), sys.prefix, missing]))
"""


@dataclass(frozen=True)
class Environment:
    """The target's own environment. Workers import what it lacks from elsewhere; nothing is installed."""

    name: Path  # as the user gave it
    interpreter: Path
    prefix: str
    libraries: dict[str, str]  # those that it lacks, and the folder to import each from

    def server_command(self) -> list[str]:
        folders = {f"moehunt.{name}": str(folder.parent) for name, folder in own_packages().items()}
        script = Path(__file__).with_name("bootstrap.py")
        return [str(self.interpreter), "-P", str(script), json.dumps(folders | self.libraries)]

    def variables(self) -> dict[str, str]:
        """As if it were activated: a target that builds an extension needs the ninja there."""
        path = os.pathsep.join([str(self.interpreter.parent), os.environ.get("PATH", os.defpath)])
        is_venv = Path(self.prefix, "pyvenv.cfg").exists()
        return {"PATH": path, "VIRTUAL_ENV": self.prefix} if is_venv else {"PATH": path}


def own_packages() -> dict[str, Path]:
    """The folders of moehunt's packages. They are siblings, in a checkout and in site-packages alike."""
    return {name: Path(__file__).parents[2] / name for name in _PACKAGES}


def find_environment(python: Path) -> Environment:
    """The environment that `--python` names, by its folder or its interpreter."""
    interpreter = _interpreter(python)
    version, abi, prefix, missing = _probe(python, interpreter, ["torch", *_LIBRARIES])
    release = ".".join(map(str, version))
    if tuple(version) < _MIN_PYTHON:
        raise InvalidInput(f"--python {python} is Python {release}; name an environment with 3.11 or newer")
    if "torch" in missing:
        raise InvalidInput(
            f"--python {python} has no torch; name the environment in which the target runs, "
            f"or run: {shlex.quote(str(interpreter))} -m pip install torch"
        )
    if abi == sysconfig.get_config_var("SOABI"):
        return Environment(python, interpreter, prefix, {name: _install_folder(name) for name in missing})
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "moehunt", abi)
    if lacking := [name for name in missing if not (folder / name).is_dir()]:
        options = ["--python-version", release, "--target", str(folder), "--only-binary", ":all:"]
        raise InvalidInput(
            f"--python {python} lacks {' and '.join(lacking)}, and moehunt has none built for Python "
            f"{release}; this fetches them and leaves that environment as it is: "
            f"pip install {shlex.join([*options, *lacking])}"
        )
    return Environment(python, interpreter, prefix, dict.fromkeys(missing, str(folder)))


def missing_modules(python: Path, modules: Collection[str]) -> list[str]:
    """Those of these top-level modules that the environment named by `--python` lacks."""
    return _probe(python, _interpreter(python), modules)[3]


def server_variables(setup: WorkerSetup, origin: Revision | None, *, foreign: bool) -> dict[str, str]:
    """The fork server's os.environ. It gets a PYTHONPATH only if its own imports may come from there.

    They may with the revision `origin`, and with `foreign` libraries, which are unknown here: those of
    another environment, or of a preloaded adapter.
    """
    variables = {name: value for name, value in setup.variables.items() if name != "PYTHONPATH"}
    folders = [*(origin.path if origin else ()), *setup.python_path]
    if folders and (origin or foreign or any(map(_may_hold_libraries, folders))):
        variables["PYTHONPATH"] = os.pathsep.join(map(str, folders))
    return variables


def _may_hold_libraries(folder: Path) -> bool:
    """Whether a PYTHONPATH entry could supply or shadow a module that the fork server imports."""
    if not folder.is_dir():
        return folder.exists()  # a zip file
    names = {entry.name.partition(".")[0] for entry in folder.glob("[!._]*")}
    known = {*sys.stdlib_module_names, *LIBRARIES, "moehunt", "sitecustomize", "usercustomize"}
    installed = [*site.getsitepackages(), site.getusersitepackages()]
    return any(name in known or PathFinder.find_spec(name, installed) for name in names) or any(
        folder.glob("*.dist-info")
    )


def with_local_source(job: Job[Any]) -> Job[Any]:
    """The environment may lack the hub's client, so a layer from the hub is named by its cached folder."""
    if isinstance(job, ScriptJob):
        return replace(job, check=cast(CheckJob, with_local_source(job.check)))
    return replace(job, source=_local(job.source)) if isinstance(job, CheckJob) and job.source else job


@cache
def _local(source: Source) -> Source:
    from moehunt.cases.checkpoints.read import locate  # it imports torch

    return Source(str(locate(source.checkpoint, source.layer)), source.layer)


def _interpreter(python: Path) -> Path:
    """Links are not followed: a venv's interpreter is one, to a Python that has none of its packages."""
    place = python.expanduser()
    found = shutil.which(place / "bin" / "python" if place.is_dir() else place) or shutil.which(
        place.absolute()
    )
    if found is None:
        cause = "holds no bin/python" if place.is_dir() else "is no program"
        raise InvalidInput(
            f"--python {python} {cause if place.exists() else 'does not exist'}; "
            "name a virtual environment's folder or its interpreter"
        )
    return Path(found).absolute()


def _probe(
    python: Path, interpreter: Path, modules: Collection[str]
) -> tuple[list[int], str, str, list[str]]:
    """Its version, ABI and prefix, and those of `modules` that it lacks."""
    command = [str(interpreter), "-c", _PROBE, *modules]
    stderr = ""
    try:
        done = subprocess.run(command, input=b"", capture_output=True, timeout=_PROBE_SECONDS, check=False)
        stderr = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        version, abi, prefix, missing = json.loads(done.stdout.strip().rpartition(b"\n")[2])
    except (OSError, ValueError, TypeError, subprocess.TimeoutExpired) as error:
        cause = stderr or (error.strerror if isinstance(error, OSError) else "it gave no answer")
        raise InvalidInput(
            f"--python {python} does not run as Python 3 ({cause}); "
            "name a virtual environment's folder or its interpreter"
        ) from error
    return version, abi, prefix, missing


def _install_folder(library: str) -> str:
    spec = find_spec(library)
    assert spec is not None, "moehunt depends on it"
    return str(Path(str(spec.origin)).parents[1])
