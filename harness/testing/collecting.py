"""Which tests one `hunt(...)` makes. It reads files and never runs the target, so xdist's workers agree."""

from collections.abc import Mapping
from contextlib import chdir
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from moehunt.cases.errors import InvalidInput
from moehunt.harness.config.options import BACKWARD
from moehunt.harness.config.table import OPTIONS, Settings, find_settings, overridden, upwards
from moehunt.harness.config.values import setting
from moehunt.harness.hunt.baseline import Baseline
from moehunt.harness.hunt.session import SAVED_CASES
from moehunt.harness.targets.resolve import split_name
from moehunt.harness.targets.signature import listed
from moehunt.harness.testing.naming import name_of
from moehunt.reports.records.findings import CaseFile, case_files, load_case
from moehunt.reports.records.known import KnownFinding


@dataclass(frozen=True, eq=False)
class HuntConfig:
    """The settings that the tests of one `hunt(...)` share."""

    options: dict[str, Any]  # those of `moehunt hunt`
    baseline: Baseline
    cwd: Path  # where pytest was started. Paths and replay commands are relative to it


@dataclass(frozen=True)
class Item:
    """One pytest test: a saved case, a known finding, or with neither the hunt itself."""

    name: str
    config: HuntConfig
    saved: CaseFile | None = None
    known: KnownFinding | None = None
    is_own: bool = False  # the case is the user's, and not a shipped one


def collect(written: Mapping[str, Any], flags: Mapping[str, Any], folder: Path, cwd: Path) -> list[Item]:
    """pytest's `flags` override the arguments `written` in a test in `folder`, which override settings."""
    with chdir(cwd):
        settings = find_settings(folder)
        given = _parsed(overridden(written, flags), folder, settings)
        if not (target := given.get("target") or settings.options.get("target")):
            raise InvalidInput("name a target, as in hunt(my_moe), or set one in [tool.moehunt]")
        split_name(target)
        defaults = overridden(settings.options, settings.commands.get("hunt", {}))
        options = overridden(settings.for_target(defaults, target), given)
        if is_backward := options.pop("backward", False):
            options["only"] = [*options.get("only", ()), BACKWARD]
        baseline = Baseline.of(target, options.get("contract"), options.get("known"), settings)
        config = HuntConfig(options, baseline, cwd)
        own = dict.fromkeys(file for path in options.get("cases", ()) for file in _own_files(path))
        shipped = {file.stem: load_case(file) for file in case_files(SAVED_CASES)}
        return [
            Item("hunt", config),
            *(Item(f"known-{each.id}", config, known=each) for each in baseline.known),
            *(Item(f"saved-{file.stem}", config, load_case(file), is_own=True) for file in own),
            *(
                Item(f"shipped-{name}", config, saved)
                for name, saved in shipped.items()
                if saved.case.backward == is_backward
            ),
        ]


def _own_files(path: Path) -> list[Path]:
    """An empty folder is fine. One with cases only in subfolders is an error, or they would never run."""
    files = case_files(path)
    if not files and (deeper := min(path.glob("*/**/*.json"), default=None)):
        raise InvalidInput(f"cases: the subfolders of {path} are not searched; name each, as {deeper.parent}")
    return files


def _parsed(given: Mapping[str, Any], folder: Path, settings: Settings) -> dict[str, Any]:
    def parse(name: str, value: Any) -> Any:
        if name == "cases":
            return [setting(name, each, Path, _base_folder(folder, each)) for each in listed(value)]
        if name == "target" and not isinstance(value, str):
            if (named := name_of(value, settings.options.get("target"))) is None:
                raise InvalidInput(
                    f"a worker process cannot import {value!r}; bind it to a name at the top level of "
                    'a module, and write hunt("file.py:name")'
                )
            return named
        place = value.rpartition(":")[0] if name == "target" else value
        return setting(
            name, value, bool if name == "backward" else OPTIONS[name], _base_folder(folder, place)
        )

    return {name: parse(name, value) for name, value in given.items()}


def _base_folder(folder: Path, place: object) -> Path:
    """A relative path starts at the test file's folder, or at the nearest one above that has it."""
    if not isinstance(place, str | Path):
        return folder
    return next((each for each in upwards(folder) if (each / place).exists()), folder)
