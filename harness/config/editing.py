"""Adding a known finding to the user's pyproject.toml. Every byte that was there stays."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from moehunt.cases.errors import InvalidInput
from moehunt.harness.config.known import entry_text
from moehunt.harness.config.places import is_same_target
from moehunt.harness.config.table import Settings, find_settings, parse_settings, read_settings
from moehunt.harness.targets.resolve import split_name
from moehunt.reports.records.known import KnownFinding


def add_known(file: Path, finding: KnownFinding, target: str) -> None:
    settings = read_settings(file) if file.exists() else Settings()
    above = None if settings.file else find_settings(file.absolute().parent).file
    if above and file.name == above.name:
        raise InvalidInput(f"a [tool.moehunt] in {file} would hide the settings above; use --known {above}")
    if any(each.id == finding.id for each in settings.known_findings(target)):
        raise InvalidInput(f"{finding.id} is already a known finding in {file}; edit its reason there")
    is_usual = "target" in settings.options and is_same_target(settings.options["target"], target)
    entry = entry_text(finding, None if is_usual else _as_seen_from(file.parent, target))
    before = file.read_bytes() if file.exists() else b""
    newline = "\r\n" if b"\r\n" in before else "\n"
    gap = "" if not before else "\n" if before.endswith(b"\n") else "\n\n"
    after = before + (gap + entry).replace("\n", newline).encode(errors="replace")
    try:
        parse_settings(after, file)
    except InvalidInput as error:
        raise InvalidInput(
            f"cannot add to {file}: write its known findings as [[tool.moehunt.known]] tables, "
            f"or name a .json file with --known ({error})"
        ) from error
    _replace(file.resolve(), after)


def _as_seen_from(folder: Path, target: str) -> str:
    place, attribute = split_name(target)
    return f"{os.path.relpath(place, folder)}:{attribute}" if place.endswith(".py") else target


def _replace(file: Path, content: bytes) -> None:
    """Whole or not at all, and with the mode that it had."""
    partial = file.with_name(f".{file.name}.{os.getpid()}.partial")
    try:
        partial.write_bytes(content)
        if file.exists():
            shutil.copymode(file, partial)
        partial.replace(file)
    except OSError as error:
        with suppress(OSError):
            partial.unlink()
        raise InvalidInput(f"cannot write {file}: {error.strerror}") from error
