"""Parses the values of command-line options."""

import re
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from moehunt.cases.case import SIZES
from moehunt.cases.errors import InvalidInput, unknown
from moehunt.cases.fields import OPTIONS, parse_value
from moehunt.cases.search.space import Space
from moehunt.reports.records.run import Run, Shard

BACKWARD = "backward=true"  # the --only filter that --backward stands for
_UNITS = {"h": 3600, "m": 60, "s": 1, "": 1}
_PART = r"(\d+(?:\.\d+)?)\s*([hms]?)"


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    """The options of every command that runs a target. cli/common/arguments.py describes them."""

    target: str
    device: str = "auto"
    workers: int | None = None
    timeout: float | None = None
    out: Path | None = None
    contract: Path | None = None
    known: Path | None = None
    python: Path | None = None  # the target's own environment
    ray: str | None = None  # a cluster's address
    shard: Shard | None = None
    only: Sequence[str] = ()

    @property
    def replay_options(self) -> list[str]:
        """The flags that a verdict depends on, which a finding's replay command must repeat."""
        named = {
            "--device": None if self.device == "auto" else self.device,
            "--contract": self.contract,
            "--known": self.known,
            "--timeout": self.timeout and f"{self.timeout:.15g}s",
            "--python": self.python,
        }
        return [str(word) for flag, value in named.items() if value for word in (flag, value)]

    def new_run(self, command: str, seed: int | None = None) -> Run:
        """The record of a run of `command` that starts now, with these options."""
        return Run(
            command=command,
            target=self.target,
            started=datetime.now(UTC),
            seed=seed,
            shard=self.shard,
            directory=str(Path.cwd()),
            flags=self.replay_options,
            only=list(self.only),
        )


def parse_duration(option: str, text: str | None) -> float | None:
    """Seconds, from text such as 90, 5m or 1h30m. `option` is named in the error."""
    if text is None:
        return None
    lowered = text.strip().lower()
    seconds = sum(float(count) * _UNITS[unit] for count, unit in re.findall(_PART, lowered))
    if not re.fullmatch(rf"(\d+(\.\d+)?\s*[hms]\s*)*({_PART})?", lowered) or seconds <= 0:
        raise InvalidInput(f"{option} {text!r} is no duration; write it like 90s, 5m or 1h30m")
    return seconds


def parse_shard(text: str | None) -> Shard | None:
    if text is None:
        return None
    match = re.fullmatch(r"\s*(\d{1,4})\s*/\s*(\d{1,4})\s*", text)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise InvalidInput(f"--shard {text!r} is not I/N with I from 1 to N; write it like 1/4")
    return Shard(int(match[1]), int(match[2]))


def choose_seed(seed: int | None, shard: Shard | None) -> int:
    if seed is None and shard is not None:
        raise InvalidInput("--shard needs a --seed that all the shards share, such as the CI run's number")
    return secrets.randbelow(2**31) if seed is None else seed


def parse_only(settings: Sequence[str], spaces: Sequence[Space]) -> dict[str, tuple[Any, ...]]:
    """The values that `--only` allows for each key, from `settings` such as KEY=A,B. A repeated key adds."""
    only: dict[str, tuple[Any, ...]] = {}
    options = {name: values for space in spaces for name, values in space.options.items()}
    for each in settings:
        name, equals, values = (part.strip() for part in each.partition("="))
        if not equals:
            raise InvalidInput(f"--only {each!r} is not KEY=VALUE")
        if name not in (*SIZES, *options):
            raise InvalidInput(unknown("--only key", name, [*SIZES, *options]))
        parsed = (_value(name, text.strip(), options) for text in values.split(","))
        only[name] = (*only.get(name, ()), *parsed)
    return only


def _value(name: str, text: str, options: dict[str, tuple[Any, ...]]) -> Any:
    by_text = {str(value).lower(): value for value in options.get(name, ())}
    if text.lower() in by_text:
        return by_text[text.lower()]
    if name not in (*SIZES, *OPTIONS):
        raise InvalidInput(unknown(name, text, by_text))
    return parse_value(name, text)
