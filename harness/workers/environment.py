"""`--python`: workers in the target's own environment, which borrow what they lack and install nothing."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from dataclasses import dataclass, replace
from functools import cache
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import cast

from moehunt.cases.errors import InvalidInput
from moehunt.harness.jobs import CheckJob, Job, ScriptJob
from moehunt.reports.records.findings import Source

_PACKAGES = ("cases", "harness", "kernels", "reference", "reports")
_LIBRARIES = ("msgspec", "numpy", "safetensors")  # all that a worker needs but torch; each is compiled
_OLDEST = (3, 11)
_PATIENCE = 60  # seconds
_PROBE = """
import importlib.util, json, sys, sysconfig
missing = [name for name in sys.argv[1:] if not importlib.util.find_spec(name)]
print(json.dumps([sys.version_info[:2], sysconfig.get_config_var("SOABI"), sys.prefix, missing]))
"""


@dataclass(frozen=True)
class Environment:
    name: Path  # as the user gave it
    interpreter: Path
    prefix: str
    libraries: dict[str, str]  # the folder from which each is borrowed

    def nursery(self) -> list[str]:
        """The command, but for the nursery's arguments."""
        packages = {f"moehunt.{name}": str(folder) for name, folder in own_packages().items()}
        loans = json.dumps({"packages": packages, "libraries": self.libraries})
        return [str(self.interpreter), "-P", str(Path(__file__).with_name("guest.py")), loans]

    def variables(self) -> dict[str, str]:
        """As if it were activated: a target that builds an extension needs the ninja there."""
        path = os.pathsep.join([str(self.interpreter.parent), os.environ.get("PATH", os.defpath)])
        return {"PATH": path} | ({"VIRTUAL_ENV": self.prefix} if _is_venv(self.prefix) else {})


def own_packages() -> dict[str, Path]:
    """They lie side by side, in a checkout and in site-packages alike."""
    return {name: Path(__file__).parents[2] / name for name in _PACKAGES}


def find_environment(python: Path) -> Environment:
    interpreter = _interpreter(python)
    version, abi, prefix, missing = _probe(python, interpreter)
    release = ".".join(map(str, version))
    if tuple(version) < _OLDEST:
        raise InvalidInput(f"--python {python} is Python {release}; name an environment with 3.11 or newer")
    if "torch" in missing:
        raise InvalidInput(
            f"--python {python} has no torch; name the environment in which the target runs, "
            f"or run: {shlex.quote(str(interpreter))} -m pip install torch"
        )
    libraries = {"moehunt": str(metadata.distribution("moehunt").locate_file(""))}
    if abi == sysconfig.get_config_var("SOABI"):
        return Environment(python, interpreter, prefix, libraries | {name: _home(name) for name in missing})
    spares = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "moehunt", abi)
    if lacking := [name for name in missing if not (spares / name).is_dir()]:
        fetch = ["--python-version", release, "--target", str(spares), "--only-binary", ":all:", *lacking]
        pip = [sys.executable, "-m", "pip"] if find_spec("pip") else ["uv", "pip"]
        raise InvalidInput(
            f"--python {python} lacks {' and '.join(lacking)}, and moehunt has none built for Python "
            f"{release}; this fetches them and leaves that environment as it is: "
            f"{shlex.join([*pip, 'install', *fetch])}"
        )
    return Environment(python, interpreter, prefix, libraries | dict.fromkeys(missing, str(spares)))


def with_local_source(job: Job) -> Job:
    """The hub's client is not lent, so a layer from the hub goes by its folder in the cache."""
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


def _probe(python: Path, interpreter: Path) -> tuple[list[int], str, str, list[str]]:
    command = [str(interpreter), "-c", f"import sys; sys.path.remove(''){_PROBE}", "torch", *_LIBRARIES]
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONSAFEPATH"}
    complaint = ""
    try:
        done = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            env=variables,
            timeout=_PATIENCE,
            check=False,
        )
        complaint = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        version, abi, prefix, missing = json.loads(done.stdout.strip().rpartition(b"\n")[2])
    except (OSError, ValueError, TypeError, subprocess.TimeoutExpired) as error:
        said = complaint or (error.strerror if isinstance(error, OSError) else "it gave no answer")
        raise InvalidInput(
            f"--python {python} does not run as Python 3 ({said}); "
            "name a virtual environment's folder or its interpreter"
        ) from error
    return version, abi, prefix, missing


def _home(library: str) -> str:
    spec = find_spec(library)
    assert spec is not None, "moehunt depends on it"
    return str(Path(str(spec.origin)).parents[1])


def _is_venv(prefix: str) -> bool:
    return Path(prefix, "pyvenv.cfg").exists()
