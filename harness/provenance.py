"""Which commit a run judged, on which machine, and in which night."""

import importlib.util
import os
import platform
import re
import subprocess
from importlib.machinery import PathFinder
from pathlib import Path

from moehunt.harness.targets.resolve import split_name

NIGHT_VARIABLE = "MOEHUNT_NIGHT"
_PATIENCE = 30  # seconds


def provenance(target: str, *, on_gpu: bool) -> dict[str, str]:
    """For a run's environment. What cannot be known, as a commit outside a repository, is left out."""
    facts = machine(on_gpu=on_gpu) | _commit(_source(target)) | {"night": os.environ.get(NIGHT_VARIABLE, "")}
    return {name: value for name, value in facts.items() if value}


def machine(*, on_gpu: bool) -> dict[str, str]:
    facts = {"processor": _processor(), "driver": _driver() if on_gpu else ""}
    return {name: value for name, value in facts.items() if value}


def _source(target: str) -> Path | None:
    """The target's file or its top package, found without running any of it."""
    place, _ = split_name(target)
    if place.endswith(".py"):
        return Path(place).resolve()
    if place.startswith("moehunt."):
        return Path(__file__).parent if target == "triton" else None  # the others adapt installed packages
    package = place.partition(".")[0]
    spec = PathFinder.find_spec(package, [str(Path.cwd())]) or importlib.util.find_spec(package)
    places = [*(spec.submodule_search_locations or ()), spec.origin] if spec else []
    return next((Path(each).resolve() for each in places if each), None)


def _commit(source: Path | None) -> dict[str, str]:
    # An installed package may lie inside some repository, as in a .venv, without belonging to it.
    belongs = source is not None and (source.is_file() or _git(source, "ls-files"))
    holders = [source.parent] if source and belongs else []
    for folder in (*holders, Path.cwd()):
        if head := _git(folder, "log", "-1", "--no-show-signature", "--format=%H %s"):
            commit, _, subject = head.partition(" ")
            dirty = _git(folder, "status", "--porcelain", "--untracked-files=no")
            return {"commit": commit, "subject": subject, "dirty": "yes" if dirty else "no"}
    return {}


def _git(folder: Path, *arguments: str) -> str:
    return _answer("git", "--no-optional-locks", "-C", str(folder), *arguments)


def _driver() -> str:
    return _answer("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader").partition("\n")[0]


def _processor() -> str:
    listing = Path("/proc/cpuinfo")
    named = re.search(r"^model name\s*: (.+)", listing.read_text(), re.M) if listing.exists() else None
    return named[1] if named else platform.machine()


def _answer(*command: str) -> str:
    """Empty where the program is missing or has no answer."""
    try:
        done = subprocess.run(
            command, capture_output=True, encoding="utf-8", errors="replace", timeout=_PATIENCE, check=False
        )
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return "" if done.returncode else done.stdout.strip()
