"""Known findings as entries of `[[tool.moehunt.known]]`."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from moehunt.cases.dimensions import parse_value
from moehunt.cases.errors import InvalidInput, unknown
from moehunt.harness.settings.values import setting
from moehunt.reports.findings import CaseFile, Failure, checked_case, load_case
from moehunt.reports.known import KnownFinding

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
    _check_keys(entry, _KEYS)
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
    if isinstance(fields.get("failure"), dict):
        _check_keys(fields["failure"], Failure.__struct_fields__)
    if "case" in fields:
        fields["case"] = _spelt_alike(fields["case"])
    if isinstance(fields.get("after"), list):
        fields["after"] = [_spelt_alike(each) for each in fields["after"]]
    try:
        finding = msgspec.convert(fields, KnownFinding)
    except msgspec.ValidationError as error:
        raise InvalidInput(str(error).replace("`", "").replace("$.", "")) from error
    for case in (*finding.after, finding.case):
        checked_case(case)
    return finding


def _spelt_alike(case: object) -> object:
    if not isinstance(case, dict):
        return case
    return {name: value if name == "knobs" else parse_value(name, value) for name, value in case.items()}


def _check_keys(table: dict[str, Any], keys: tuple[str, ...]) -> None:
    for key in table:
        if key not in keys:
            raise InvalidInput(unknown("key", key, keys))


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
