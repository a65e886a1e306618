"""Finds and reads `[tool.moehunt]`, and says which of its settings apply to a command and a target."""

import os
import re
import stat
import tomllib
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from moehunt.cases.errors import InvalidInput, unknown
from moehunt.cases.versioned import decode
from moehunt.harness.config.values import path_from, setting
from moehunt.reports.records.findings import DIFFERENCES, CaseFile, checked_case, load_case
from moehunt.reports.records.known import KNOWN_FORMAT, KnownFinding

# The keys of the table itself, with the types of the options of those names.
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
_SEARCHING = ("hunt", "compare", "fingerprint", "bisect", "nightly")
# A key applies to every command with such an option, except these: elsewhere they mean something else.
_COMMANDS_OF = {
    **dict.fromkeys(("examples", "time", "seed", "cases"), ("hunt", "compare")),
    "only": _SEARCHING,
    "workers": (*_SEARCHING, "faults"),
    "timeout": (*_SEARCHING, "replay", "check"),
}
_COMMANDS = (
    *_SEARCHING,
    "check",
    "accept",
    "faults",
    "replay",
    "bench",
    "tune",
    "report",
    "targets",
    "describe",
)
_PER_TARGET = ("python", "contract", "known", "cases", "only")
_LIMITS = {"examples", "time"}
_ENTRY_KEYS = ("target", "finding", *KnownFinding.__struct_fields__)
# The table's name in a header, or as a key under `tool`. A dependency on moehunt does not match.
_TABLE_NAME = re.compile(rb"""tool\W*moehunt|tool["'\s]*[]=].*moehunt""", re.DOTALL)

# From a command's name to the types of the keys in its table. None leaves that table unread.
OptionTypes = Callable[[str], Mapping[str, Any] | None]


@dataclass(frozen=True)
class Settings:
    """A checked `[tool.moehunt]`. Its paths are relative to the folder that was current when it was read."""

    file: Path | None = None
    options: dict[str, Any] = field(default_factory=dict)
    commands: dict[str, dict[str, Any]] = field(default_factory=dict)  # each [tool.moehunt.COMMAND]
    known: tuple[tuple[str | None, KnownFinding], ...] = ()  # with the entry's own target, if it has one

    def is_about(self, target: str) -> bool:
        """Whether the table names this target, or names none."""
        return _is_same_target(self.options.get("target", target), target)

    def for_target(self, options: Mapping[str, Any], target: str) -> dict[str, Any]:
        """`options`, without those that describe the table's target if `target` is another."""
        skipped = () if self.is_about(target) else _PER_TARGET
        return {name: value for name, value in options.items() if name not in skipped}

    def for_command(self, command: str, parameters: Collection[str]) -> dict[str, Any]:
        """The settings for the `parameters` of `command`. Its own table overrides the shared keys."""
        takes_target = "target" in parameters or "targets" in parameters
        options = self.options if takes_target else self.for_target(self.options, "triton")
        shared = {
            name: value
            for name, value in options.items()
            if name in parameters and command in _COMMANDS_OF.get(name, [command])
        }
        return overridden(shared, self.commands.get(command, {}))

    def contract_of(self, target: str) -> Path | None:
        return self.options.get("contract") if self.is_about(target) else None

    def known_findings(self, target: str) -> tuple[KnownFinding, ...]:
        return tuple(
            finding
            for own_target, finding in self.known
            if (_is_same_target(own_target, target) if own_target else self.is_about(target))
        )


def overridden(options: Mapping[str, Any], by: Mapping[str, Any]) -> dict[str, Any]:
    """`options | by`, where either limit replaces both: `--time 1h` must not stop at a set `examples`."""
    dropped = _LIMITS if _LIMITS & by.keys() else set()
    return {name: value for name, value in options.items() if name not in dropped} | dict(by)


def upwards(folder: Path) -> Iterator[Path]:
    """`folder` and its parents, up to the top of its repository."""
    for each in (folder, *folder.parents):
        yield each
        if (each / ".git").exists():
            return


def hunt_only(command: str) -> Mapping[str, Any] | None:
    """The `OptionTypes` outside the command line, where the pytest plugin reads the table of `hunt`."""
    shared = {name: kind for name, kind in OPTIONS.items() if name != "target"}
    own = {
        "backward": bool,
        "large": bool,
        "model": str,
        "tp": int,
        "ep": int,
        "ray": str,
        "shard": str,
        "out": Path,
    }
    return shared | own if command == "hunt" else None


def find_settings(folder: Path, types_of: OptionTypes = hunt_only) -> Settings:
    """The settings of the nearest pyproject.toml at or above `folder` that has the table."""
    for each in upwards(folder):
        file = path_from(each, "pyproject.toml")
        if not file.is_file() or _is_untrusted(file):
            continue
        content = _read_bytes(file)
        try:
            if (settings := parse_settings(content, file, types_of)).file:
                return settings
        except InvalidInput:
            # A broken file with no settings of ours must not stop a run. The zero bytes are UTF-16's.
            if _TABLE_NAME.search(content.replace(b"\0", b"")):
                raise
    return Settings()


def read_settings(file: Path) -> Settings:
    return parse_settings(_read_bytes(file), file)


def _read_bytes(file: Path) -> bytes:
    try:
        return file.read_bytes()
    except OSError as error:
        raise InvalidInput(f"cannot read {file}: {error.strerror}") from error


def parse_settings(content: bytes, file: Path, types_of: OptionTypes = hunt_only) -> Settings:
    """Checks `content`, the bytes of `file`. Each command's table is checked against `types_of` it."""
    try:
        tools = tomllib.loads(content.decode("utf-8-sig")).get("tool")
    except UnicodeDecodeError as error:
        raise InvalidInput(f"{file} is not UTF-8, which TOML requires; save it as UTF-8") from error
    except (ValueError, RecursionError) as error:
        raise InvalidInput(f"{file} is not valid TOML: {error}") from error
    if not isinstance(tools, dict) or "moehunt" not in tools:
        return Settings()
    folder = file.absolute().parent
    with _errors_in(file, "[tool.moehunt]"):
        table = _table(tools["moehunt"])
        entries = table.pop("known") if isinstance(table.get("known"), list | dict) else []
        if isinstance(entries, dict):
            raise InvalidInput("a known finding starts with [[tool.moehunt.known]], in double brackets")
        command_tables = {name: table.pop(name) for name in _COMMANDS if name in table}
        options = _options(table, OPTIONS | dict.fromkeys(_COMMANDS), folder)
    commands, known = {}, []
    for name, own in command_tables.items():
        with _errors_in(file, f"[tool.moehunt.{name}]"):
            if (types := types_of(name)) is not None:
                commands[name] = _options(own, types, folder)
    for number, entry in enumerate(entries, 1):
        with _errors_in(file, f"entry {number} of [[tool.moehunt.known]]"):
            known.append(_known_entry(_table(entry, _ENTRY_KEYS), folder))
    return Settings(file, options, commands, tuple(known))


def known_from(saved: CaseFile, file: Path, reason: str, target: str) -> KnownFinding:
    """The finding `saved` in `file`, accepted for `reason`. `target` is only named in an error."""
    if saved.failure is None:
        raise InvalidInput(f"{file} is a case, but records no failure to accept")
    if saved.failure.check == "contract":
        raise InvalidInput(f"{file} is a change of contract; accept it: `moehunt fingerprint {target} --pin`")
    if saved.failure.check in DIFFERENCES:
        raise InvalidInput(f"{file} is a difference from OLD, and no bug; leave its cases out with --only")
    if saved.source is not None:
        raise InvalidInput(f"{file} needs the checkpoint {saved.source.checkpoint}, which no hunt runs")
    failure = msgspec.structs.replace(saved.failure, evidence="")
    return KnownFinding(
        id=file.stem,
        reason=reason,
        case=saved.case,
        after=saved.after,
        failure=failure,
        flaky=saved.flaky,
        extent=saved.extent,
    )


def _known_entry(entry: dict[str, Any], folder: Path) -> tuple[str | None, KnownFinding]:
    """An entry's target and its finding, which is either in a file or written out in the entry."""
    if not isinstance(reason := entry.get("reason"), str) or not reason.strip():
        raise InvalidInput('it needs a reason = "why the finding is accepted"')
    target = setting("target", entry.pop("target"), str, folder) if "target" in entry else None
    if entry.keys() == {"finding", "reason"}:
        file = setting("finding", entry["finding"], Path, folder)
        return target, known_from(load_case(file), file, reason, target or "TARGET")
    if "finding" in entry or entry.keys() == {"reason"}:
        raise InvalidInput('it needs either finding = "a finding\'s file", or id, case and failure')
    finding = decode({"format": KNOWN_FORMAT, "version": 1} | entry, KNOWN_FORMAT, KnownFinding)
    if "/" in finding.id or not finding.id.isprintable():
        raise InvalidInput(f"id {finding.id!r} cannot name a file; leave out slashes and control characters")
    for case in (*finding.after, finding.case):
        checked_case(case)
    return target, finding


def _options(table: object, types: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    return {key: setting(key, value, types[key], folder) for key, value in _table(table, types).items()}


def _table(value: object, keys: Collection[str] | None = None) -> dict[str, Any]:
    """A copy of `value`, which must be a table, and may have only these `keys` if they are given."""
    if not isinstance(value, dict):
        raise InvalidInput(f"it must be a table, not {value!r}")
    if keys is not None and (extra := value.keys() - keys):
        raise InvalidInput(unknown("key", min(extra), keys))
    return dict(value)


@contextmanager
def _errors_in(file: Path, table: str) -> Iterator[None]:
    try:
        yield
    except InvalidInput as error:
        raise InvalidInput(f"{file}: {table}: {error}") from error


def _is_untrusted(file: Path) -> bool:
    """Another user's file, unreadable or in a shared folder such as /tmp. Settings choose code to run."""
    is_shared = bool(file.parent.stat().st_mode & stat.S_ISVTX)
    return file.lstat().st_uid != os.getuid() and (is_shared or not os.access(file, os.R_OK))


def _is_same_target(one: str, other: str) -> bool:
    def resolved(target: str) -> tuple[object, str]:
        module, _, attribute = target.rpartition(":")
        return Path(module).resolve() if module.endswith(".py") else module, attribute

    return resolved(one) == resolved(other)
