"""A night is the runs that belong together. A track is one target's nights on one model of card."""

import re
import shlex
from collections import Counter
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from moehunt.reports.folder import finding_path
from moehunt.reports.records.contracts import Rounding
from moehunt.reports.records.findings import Finding
from moehunt.reports.records.run import OptionResult, Run


class Recorded(NamedTuple):
    folder: Path
    run: Run


class Seen(NamedTuple):
    finding: Finding
    file: Path  # where its case lies today


@dataclass(eq=False)
class Night:
    recorded: list[Recorded]

    @property
    def runs(self) -> list[Run]:
        return [each.run for each in self.recorded]

    @property
    def started(self) -> datetime:
        return self.recorded[0].run.started

    def of(self, *commands: str) -> list[Run]:
        return [run for run in self.runs if run.command in commands]

    @cached_property
    def environment(self) -> dict[str, str]:
        """Planted faults run in moehunt's own repository, so their word counts least."""
        facts: dict[str, str] = {}
        for run in sorted(self.runs, key=lambda run: run.command == "faults"):
            facts = run.environment | facts
        return facts

    @property
    def commit(self) -> str:
        return self.environment.get("commit", "")

    @property
    def label(self) -> str:
        dirty = " with uncommitted changes" * (self.environment.get("dirty") == "yes")
        return f"{self.commit[:9]}{dirty}: {self.environment.get('subject', '')}" if self.commit else ""

    @cached_property
    def findings(self) -> list[Seen]:
        """Each bug once, however many of the night's runs met it."""
        found: list[Seen] = []
        for folder, run in self.recorded:
            others = found[:]  # within a run, the hunt has told them apart
            for finding in run.findings:
                at = next((at for at, each in enumerate(others) if is_same_bug(finding, each.finding)), None)
                if at is None:
                    file = finding_path(folder, finding.id)
                    found.append(Seen(_moved(finding, file), file))
                elif run.shard:  # its cases are not those of the other shards
                    first, file = found[at]
                    total = first.occurrences + finding.occurrences
                    found[at] = Seen(replace(first, occurrences=total), file)
        return sorted(found, key=lambda each: each.finding.known is not None)

    @property
    def hunted(self) -> bool:
        """Whether the absence of a finding says anything."""
        return any(run.counts.judged or run.findings for run in self.of("hunt"))

    def shows(self, finding: Finding) -> bool:
        return any(is_same_bug(finding, each.finding) for each in self.findings)

    @cached_property
    def roundings(self) -> dict[str, Rounding | None]:
        return {path: rounds for run in self.runs for path, rounds in run.roundings.items()}

    @property
    def options(self) -> list[OptionResult]:
        merged: dict[tuple[str, str], OptionResult] = {}
        for each in (each for run in self.runs for each in run.options):
            total = merged.setdefault((each.option, each.value), replace(each, judged=0))
            total.judged += each.judged
            total.covered |= each.covered
        return list(merged.values())

    @property
    def refusals(self) -> dict[str, int]:
        return dict(sum((Counter(run.refusals) for run in self.of("hunt")), Counter[str]()).most_common())


@dataclass(eq=False)
class Track:
    target: str
    card: str
    nights: list[Night]

    @property
    def tonight(self) -> Night:
        return self.nights[-1]

    @property
    def open_findings(self) -> list[Seen]:
        """Those of the last night before tonight that hunted, but for the known ones."""
        last = next((night for night in reversed(self.nights[:-1]) if night.hunted), None)
        return [each for each in last.findings if each.finding.known is None] if last else []


def is_same_bug(one: Finding, other: Finding) -> bool:
    """Another seed may shrink a bug to another case, and so give it another id."""
    return one.id == other.id or _signature(one) == _signature(other)


def _signature(finding: Finding) -> tuple[object, ...]:
    failure = finding.failure
    if failure.mistake_code:
        return (failure.mistake_code,)
    needs = () if failure.site else sorted(re.split("[ =;]", need)[0] for need in finding.needs)
    return failure.kind, re.sub(r"\d+", "N", failure.site), re.sub(r"\b\d+\b", "N", failure.summary), *needs


def _moved(finding: Finding, file: Path) -> Finding:
    """Its folder may have been copied since the run wrote the command."""
    if not finding.replay.startswith("moehunt replay "):
        return finding
    options = finding.replay[finding.replay.rfind(" --target ") :]
    return replace(finding, replay=f"moehunt replay {shlex.quote(str(file))}{options}")
