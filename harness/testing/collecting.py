"""Which tests one `hunt(...)` makes. It reads files and never runs the target, so xdist's workers agree."""

from collections.abc import Mapping
from contextlib import chdir
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from moehunt.cases.errors import InvalidInput
from moehunt.harness.config.places import upwards
from moehunt.harness.config.table import OPTIONS, Settings, find_settings, overridden
from moehunt.harness.config.values import setting
from moehunt.harness.hunt.baseline import Baseline
from moehunt.harness.hunt.session import SAVED_CASES
from moehunt.harness.targets.resolve import split_name
from moehunt.harness.targets.signature import listed
from moehunt.harness.testing.naming import name_of
from moehunt.reports.records.findings import CaseFile, case_files, load_case
from moehunt.reports.records.known import KnownFinding


@dataclass(frozen=True, eq=False)
class Plan:
    options: dict[str, Any]  # as `moehunt hunt` has them
    baseline: Baseline
    cwd: Path  # where pytest was started. Paths and replay commands hold from there


@dataclass(frozen=True)
class Trial:
    """With neither a saved case nor a known finding, it is the hunt."""

    name: str
    plan: Plan
    saved: CaseFile | None = None
    known: KnownFinding | None = None
    is_own: bool = False  # the case was saved for this target


def collect(written: Mapping[str, Any], flags: Mapping[str, Any], folder: Path, cwd: Path) -> list[Trial]:
    """pytest's `flags` win over what a test file in `folder` has `written`, and that over the settings."""
    with chdir(cwd):
        settings = find_settings(folder)
        given = _read(overridden(written, flags), folder, settings)
        if not (target := given.get("target") or settings.options.get("target")):
            raise InvalidInput("name a target, as in hunt(my_moe), or set one in [tool.moehunt]")
        split_name(target)
        usual = settings.for_target(overridden(settings.options, settings.commands.get("hunt", {})), target)
        options = overridden(usual, given)
        plan = Plan(
            options, Baseline.of(target, options.get("contract"), options.get("known"), settings), cwd
        )
        own = dict.fromkeys(file for path in options.get("cases", ()) for file in _own_files(path))
        return [
            Trial("hunt", plan),
            *(Trial(f"known-{each.id}", plan, known=each) for each in plan.baseline.known),
            *(Trial(f"saved-{file.stem}", plan, load_case(file), is_own=True) for file in own),
            *(Trial(f"shipped-{file.stem}", plan, load_case(file)) for file in case_files(SAVED_CASES)),
        ]


def _own_files(path: Path) -> list[Path]:
    """An empty folder is a project's first day. One whose cases lie deeper would pass with no test."""
    files = case_files(path)
    if not files and (deeper := min(path.glob("*/**/*.json"), default=None)):
        raise InvalidInput(f"cases: the subfolders of {path} are not searched; name each, as {deeper.parent}")
    return files


def _read(given: Mapping[str, Any], folder: Path, settings: Settings) -> dict[str, Any]:
    def read(name: str, value: Any) -> Any:
        if name == "cases":
            return [setting(name, each, Path, _holder(folder, each)) for each in listed(value)]
        if name == "target" and not isinstance(value, str):
            if (named := name_of(value, settings.options.get("target"))) is None:
                raise InvalidInput(
                    f"a worker process cannot import {value!r}; bind it to a name at the top level of "
                    'a module, and write hunt("file.py:name")'
                )
            return named
        place = value.rpartition(":")[0] if name == "target" else value
        return setting(name, value, OPTIONS[name], _holder(folder, place))

    return {name: read(name, value) for name, value in given.items()}


def _holder(folder: Path, place: object) -> Path:
    """A relative path starts at the test file's folder, or at the nearest one above that has it."""
    if not isinstance(place, str | Path):
        return folder
    return next((each for each in upwards(folder) if (each / place).exists()), folder)
