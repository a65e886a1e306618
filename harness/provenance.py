"""Records which commit a run tested, on which machine, and in which nightly run."""

import importlib.util
import os
import platform
import re
import subprocess
from importlib.machinery import PathFinder
from pathlib import Path

from moehunt.harness.targets.resolve import split_name

NIGHT_VARIABLE = "MOEHUNT_NIGHT"
_TIMEOUT_SECONDS = 30


def provenance(target: str, *, on_gpu: bool) -> dict[str, str]:
    """Facts for `Run.environment`. One that is unknown, such as a commit outside git, is left out."""
    facts = machine(on_gpu=on_gpu) | _commit(_source(target)) | {"night": os.environ.get(NIGHT_VARIABLE, "")}
    return {name: value for name, value in facts.items() if value}


def machine(*, on_gpu: bool) -> dict[str, str]:
    """The CPU's model and, with `on_gpu`, the NVIDIA driver's version."""
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"^model name\s*: (.+)", cpuinfo.read_text(), re.M) if cpuinfo.exists() else None
    drivers = _output("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader") if on_gpu else ""
    facts = {"processor": model[1] if model else platform.machine(), "driver": drivers.partition("\n")[0]}
    return {name: value for name, value in facts.items() if value}


def _source(target: str) -> Path | None:
    """The target's file or its top package, found without running any of it."""
    module, _ = split_name(target)
    if module.endswith(".py"):
        return Path(module).resolve()
    if module.startswith("moehunt."):
        return Path(__file__).parent if target == "triton" else None  # the others adapt installed packages
    package = module.partition(".")[0]
    spec = PathFinder.find_spec(package, [str(Path.cwd())]) or importlib.util.find_spec(package)
    locations = [*(spec.submodule_search_locations or ()), spec.origin] if spec else []
    return next((Path(each).resolve() for each in locations if each), None)


def _commit(source: Path | None) -> dict[str, str]:
    # An installed package may lie inside some repository, as in a .venv, without belonging to it.
    folders = [source.parent] if source and (source.is_file() or _git(source, "ls-files")) else []
    for folder in (*folders, Path.cwd()):
        if head := _git(folder, "log", "-1", "--no-show-signature", "--format=%H %s"):
            commit, _, subject = head.partition(" ")
            dirty = _git(folder, "status", "--porcelain", "--untracked-files=no")
            return {"commit": commit, "subject": subject, "dirty": "yes" if dirty else "no"}
    return {}


def _git(folder: Path, *arguments: str) -> str:
    return _output("git", "--no-optional-locks", "-C", str(folder), *arguments)


def _output(*command: str) -> str:
    """What `command` prints. It is empty if the program is missing, fails or hangs."""
    try:
        done = subprocess.run(command, capture_output=True, timeout=_TIMEOUT_SECONDS, check=False)
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return "" if done.returncode else done.stdout.decode(errors="replace").strip()
