"""Appends a known finding to the user's pyproject.toml. Every byte that was there stays."""

import json
import os
from pathlib import Path
from typing import Any

import msgspec
import tomlkit

from moehunt.cases.errors import InvalidInput
from moehunt.cases.files import write_atomically
from moehunt.harness.config.table import find_settings, parse_settings
from moehunt.harness.targets.resolve import split_name
from moehunt.reports.records.extent import NONE
from moehunt.reports.records.known import KnownFinding


def add_known(file: Path, finding: KnownFinding, target: str) -> None:
    """Adds `finding`, a known finding of `target`, to the TOML `file`, which need not exist yet."""
    before = file.read_bytes() if file.exists() else b""
    settings = parse_settings(before, file)
    above = None if settings.file else find_settings(file.absolute().parent).file
    if above and file.name == above.name:
        raise InvalidInput(f"a [tool.moehunt] in {file} would hide the settings above; use --known {above}")
    if any(each.id == finding.id for each in settings.known_findings(target)):
        raise InvalidInput(f"{finding.id} is already a known finding in {file}; edit its reason there")
    entry = dict(json.loads(json.dumps(msgspec.to_builtins(finding)), object_hook=_inline_table))
    if "target" not in settings.options or not settings.is_about(target):
        module, attribute = split_name(target)
        name = f"{os.path.relpath(module, file.parent)}:{attribute}" if module.endswith(".py") else target
        entry = {"target": name} | entry
    # The entry is appended as text: tomlkit does not read a byte-order mark, and adds lines with LF.
    text = tomlkit.dumps({"tool": {"moehunt": {"known": [entry]}}})
    if before:
        text = ("\n" if before.endswith(b"\n") else "\n\n") + text
    after = before + text.replace("\n", "\r\n" if b"\r\n" in before else "\n").encode(errors="replace")
    try:
        parse_settings(after, file)
    except InvalidInput as error:
        raise InvalidInput(
            f"cannot add to {file}: write its known findings as [[tool.moehunt.known]] tables, "
            f"or name a .json file with --known ({error})"
        ) from error
    write_atomically(file.resolve(), after)


def _inline_table(fields: dict[str, Any]) -> tomlkit.items.InlineTable:
    """TOML has no null, so a field that is None is left at its default, and a list spells it out."""
    table = tomlkit.inline_table()
    for name, value in fields.items():
        if value is not None:
            table[name] = (
                [NONE if each is None else each for each in value] if isinstance(value, list) else value
            )
    return table
