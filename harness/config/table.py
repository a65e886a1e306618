"""Finding and reading the table."""

import re
import tomllib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, get_type_hints

from moehunt.cases.errors import InvalidInput, unknown
from moehunt.harness.cli import COMMANDS, load_command
from moehunt.harness.config.known import KnownEntry, read_entry
from moehunt.harness.config.places import is_a_strangers, is_same_target, path_from, upwards
from moehunt.harness.config.values import setting
from moehunt.reports.records.known import KnownFinding

OPTIONS: dict[str, Any] = {
    "target": str,
    "python": Path,
    "contract": Path,
    "known": Path,
    "cases": list[Path],
    "only": list[str],
    "device": str,
    "workers": int,
    "timeout": str,
    "examples": int,
    "time": str,
    "seed": int,
}
_OF_THE_TARGET = ("python", "contract", "known", "cases", "only")  # these say nothing of another target
_LIMITS = {"examples", "time"}
# The table by its whole name, or as a key of `[tool]` or of `tool = {...}`. A dependency on moehunt is not.
_TABLE = re.compile(rb"""tool\W*moehunt|tool["'\s]*[]=].*moehunt""", re.DOTALL)


@dataclass(frozen=True)
class Settings:
    """Its paths hold from the folder that was current when it was read."""

    file: Path | None = None
    options: dict[str, Any] = field(default_factory=dict)
    commands: dict[str, dict[str, Any]] = field(default_factory=dict)
    known: tuple[KnownEntry, ...] = ()

    def is_about(self, target: str) -> bool:
        return is_same_target(self.options.get("target", target), target)

    def for_target(self, options: Mapping[str, Any], target: str) -> dict[str, Any]:
        return {
            name: value
            for name, value in options.items()
            if name not in _OF_THE_TARGET or self.is_about(target)
        }

    def contract_of(self, target: str) -> Path | None:
        return self.options.get("contract") if self.is_about(target) else None

    def known_findings(self, target: str) -> tuple[KnownFinding, ...]:
        return tuple(
            each.finding
            for each in self.known
            if (is_same_target(each.target, target) if each.target else self.is_about(target))
        )


def overridden(options: Mapping[str, Any], by: Mapping[str, Any]) -> dict[str, Any]:
    """The two limits are one choice: `--time 1h` is not to end after the 100 examples of a setting."""
    dropped = _LIMITS if _LIMITS & by.keys() else set()
    return {name: value for name, value in options.items() if name not in dropped} | dict(by)


def find_settings(folder: Path) -> Settings:
    """Those of the nearest pyproject.toml that has the table. One that does not name it may be broken."""
    for each in upwards(folder):
        file = path_from(each, "pyproject.toml")
        if not file.is_file() or is_a_strangers(file):
            continue
        if _TABLE.search(_bytes(file).replace(b"\0", b"")) and (settings := read_settings(file)).file:
            return settings
    return Settings()


def read_settings(file: Path) -> Settings:
    return parse_settings(_bytes(file), file)


def parse_settings(content: bytes, file: Path) -> Settings:
    try:
        tools = tomllib.loads(content.decode("utf-8-sig")).get("tool")
    except UnicodeDecodeError as error:
        raise InvalidInput(f"{file} is not UTF-8, which TOML requires; save it as UTF-8") from error
    except (ValueError, RecursionError) as error:
        raise InvalidInput(f"{file} is not valid TOML: {error}") from error
    if not isinstance(tools, dict) or "moehunt" not in tools:
        return Settings()
    folder, commands = file.absolute().parent, COMMANDS
    with _within(file, "[tool.moehunt]"):
        table = _table(tools["moehunt"])
        entries = table.pop("known") if isinstance(table.get("known"), list | dict) else []
        if isinstance(entries, dict):
            raise InvalidInput("a known finding starts with [[tool.moehunt.known]], in double brackets")
        tables = {name: table.pop(name) for name in commands if name in table}
        options = _options(table, OPTIONS | dict.fromkeys(commands), folder)
    by_command, known = {}, []
    for name, own in tables.items():
        with _within(file, f"[tool.moehunt.{name}]"):
            by_command[name] = _options(_table(own), _types_of(load_command(name)), folder)
    for number, entry in enumerate(entries, 1):
        with _within(file, f"entry {number} of [[tool.moehunt.known]]"):
            known.append(read_entry(_table(entry), folder))
    return Settings(file, options, by_command, tuple(known))


def _bytes(file: Path) -> bytes:
    try:
        return file.read_bytes()
    except OSError as error:
        raise InvalidInput(f"cannot read {file}: {error.strerror}") from error


@contextmanager
def _within(file: Path, table: str) -> Iterator[None]:
    try:
        yield
    except InvalidInput as error:
        raise InvalidInput(f"{file}: {table}: {error}") from error


def _table(value: object) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise InvalidInput(f"it must be a table, not {value!r}")
    return dict(value)


def _options(table: dict[str, Any], types: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    for key in table:
        if key not in types:
            raise InvalidInput(unknown("key", key, types))
    return {key: setting(key, value, types[key], folder) for key, value in table.items()}


def _types_of(command: Any) -> dict[str, Any]:
    """A command's table has its options. The target is the same for all."""
    hints = get_type_hints(command.callback)
    options = (each.name for each in command.params if each.param_type_name == "option")
    return {name: hints[name] for name in options if name != "target"}
