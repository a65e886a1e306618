"""Known findings as entries of `[[tool.moehunt.known]]`."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from moehunt.cases.errors import InvalidInput, unknown
from moehunt.cases.versioned import decode
from moehunt.harness.config.values import setting
from moehunt.reports.records.findings import CaseFile, checked_case, load_case
from moehunt.reports.records.known import KNOWN_FORMAT, KnownFinding

_KEYS = ("target", "finding", *KnownFinding.__struct_fields__)


@dataclass(frozen=True)
class KnownEntry:
    target: str | None  # None: that of the table
    finding: KnownFinding


def known_from(saved: CaseFile, file: Path, reason: str, target: str) -> KnownFinding:
    if saved.failure is None:
        raise InvalidInput(f"{file} is a case, but records no failure to accept")
    if saved.failure.check == "contract":
        raise InvalidInput(
            f"{file} is a change of contract; accept it with `moehunt fingerprint {target} --pin`"
        )
    if saved.source is not None:
        raise InvalidInput(
            f"{file} needs the checkpoint {saved.source.checkpoint}, which a hunt does not run"
        )
    failure = msgspec.structs.replace(saved.failure, evidence="")
    return KnownFinding(id=file.stem, reason=reason, case=saved.case, after=saved.after, failure=failure)


def read_entry(entry: dict[str, Any], folder: Path) -> KnownEntry:
    """It names a finding's file, or else holds the finding itself."""
    for key in entry:
        if key not in _KEYS:
            raise InvalidInput(unknown("key", key, _KEYS))
    if "reason" not in entry:
        raise InvalidInput('it needs a reason = "why the finding is accepted"')
    if not isinstance(reason := entry["reason"], str) or not reason.strip():
        raise InvalidInput(f"reason must say why the finding is accepted, not {reason!r}")
    target = setting("target", entry["target"], str, folder) if "target" in entry else None
    own = {key: value for key, value in entry.items() if key not in ("target", "finding", "reason")}
    if ("finding" in entry) == bool(own):
        raise InvalidInput('it needs either finding = "a finding\'s file", or id, case and failure')
    if own:
        return KnownEntry(target, _written_out(own | {"reason": reason}))
    file = setting("finding", entry["finding"], Path, folder)
    return KnownEntry(target, known_from(load_case(file), file, reason, target or "TARGET"))


def entry_text(finding: KnownFinding, target: str | None) -> str:
    fields = ({"target": target} if target else {}) | msgspec.to_builtins(finding)
    return "[[tool.moehunt.known]]\n" + "".join(f"{key} = {_toml(value)}\n" for key, value in fields.items())


def _written_out(fields: dict[str, Any]) -> KnownFinding:
    finding = decode({"format": KNOWN_FORMAT, "version": 1} | fields, KNOWN_FORMAT, KnownFinding)
    if "/" in finding.id or not finding.id.isprintable():
        raise InvalidInput(f"id {finding.id!r} cannot name a file; leave out slashes and control characters")
    for case in (*finding.after, finding.case):
        checked_case(case)
    return finding


def _toml(value: object) -> str:
    """TOML has no null, and a field that is None is at its default."""
    if isinstance(value, dict):
        pairs = (
            f"{key if key.isidentifier() and key.isascii() else _toml(key)} = {_toml(each)}"
            for key, each in value.items()
            if each is not None
        )
        return f"{{ {', '.join(pairs)} }}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_toml, value))}]"
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
