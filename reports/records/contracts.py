"""A pinned contract: a target's parameters, the code paths that it supports, and where each path rounds."""

import re
from pathlib import Path

from msgspec import Struct, field

from moehunt.cases.case import Case
from moehunt.cases.errors import InvalidInput
from moehunt.cases.versioned import load, store
from moehunt.reports.records.findings import checked_case
from moehunt.reports.records.known import Versions

CONTRACT_FORMAT = "moehunt-contract"
Rounding = dict[str, str]  # from a step to its format, then any of "truncated", "by expert" and "every N"


class PinnedPath(Struct, frozen=True, forbid_unknown_fields=True):
    case: Case  # the probe that showed the rounding
    rounds: Rounding | None  # None: not identified


class PinnedFunction(Struct, frozen=True, forbid_unknown_fields=True):
    parameters: tuple[str, ...]
    paths: dict[str, dict[str, PinnedPath]]  # by architecture, then by name


class PinnedContract(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    functions: dict[str, PinnedFunction]
    versions: dict[str, Versions] = field(default_factory=dict)  # by architecture: what the pins are for


def save_contract(contract: PinnedContract, path: Path) -> None:
    store(path, CONTRACT_FORMAT, contract, expanded_levels=5)


def load_contract(path: Path) -> PinnedContract:
    contract = load(path, CONTRACT_FORMAT, PinnedContract)
    for function in contract.functions.values():
        for name, pinned in (each for paths in function.paths.values() for each in paths.items()):
            try:
                checked_case(pinned.case)
                for step, how in (pinned.rounds or {}).items():
                    _check_rounding(step, how)
            except InvalidInput as error:
                raise InvalidInput(f"{path}: path {name!r}: {error}") from error
    return contract


def _check_rounding(step: str, how: str) -> None:
    suffix = r" (terms )?every [1-9]\d*" if step.endswith("accumulator") else "( truncated| by expert)?"
    if not re.fullmatch(f"(bf16|fp16|tf32|fp32){suffix}", how):
        raise InvalidInput(f"{how!r} is not a valid rounding for {step}")
