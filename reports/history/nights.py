"""The stored runs of one target on one model of device, grouped into nights."""

import re
import shlex
from collections import Counter, defaultdict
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
from moehunt.reports.records.timings import Timing


class StoredRun(NamedTuple):
    folder: Path
    run: Run


class StoredFinding(NamedTuple):
    finding: Finding
    file: Path  # its case file, at the folder's present location


@dataclass(eq=False)
class Night:
    """The runs of one `moehunt nightly`, or a group of runs that stands for one. Never empty."""

    stored: list[StoredRun]  # in the order in which they started

    @property
    def runs(self) -> list[Run]:
        return [each.run for each in self.stored]

    @property
    def started(self) -> datetime:
        return self.stored[0].run.started

    def runs_of(self, *commands: str) -> list[Run]:
        return [run for run in self.runs if run.command in commands]

    @cached_property
    def environment(self) -> dict[str, str]:
        """The earliest run wins a conflict. `faults` comes last, since it records moehunt's own commit."""
        facts: dict[str, str] = {}
        for run in sorted(self.runs, key=lambda run: run.command == "faults"):
            facts = run.environment | facts
        return facts

    @property
    def commit(self) -> str:
        return self.environment.get("commit", "")

    @property
    def commit_line(self) -> str:
        """The short hash and the subject. Empty outside a repository."""
        dirty = " with uncommitted changes" if self.environment.get("dirty") == "yes" else ""
        return f"{self.commit[:9]}{dirty}: {self.environment.get('subject', '')}" if self.commit else ""

    @cached_property
    def findings(self) -> list[StoredFinding]:
        """One for each bug, however many of the night's runs found it. Known findings come last."""
        found: list[StoredFinding] = []
        for folder, run in self.stored:
            earlier = found[:]  # the hunt has already deduplicated within a run
            for finding in run.findings:
                at = next((at for at, each in enumerate(earlier) if is_same_bug(finding, each.finding)), None)
                if at is None:
                    file = finding_path(folder, finding.id)
                    found.append(StoredFinding(_with_replay_of(finding, file), file))
                elif run.shard:  # shards run different cases, so their counts add up
                    first, file = found[at]
                    total = first.occurrences + finding.occurrences
                    found[at] = StoredFinding(replace(first, occurrences=total), file)
        return sorted(found, key=lambda each: each.finding.known is not None)

    @property
    def hunted(self) -> bool:
        """Whether a hunt judged at least one case."""
        return any(run.counts.judged or run.findings for run in self.runs_of("hunt"))

    def has_finding(self, finding: Finding) -> bool:
        return any(is_same_bug(finding, each.finding) for each in self.findings)

    @property
    def timings(self) -> list[Timing]:
        return [timing for run in self.runs for timing in run.timings]

    @cached_property
    def roundings(self) -> dict[str, Rounding | None]:
        return {path: rounds for run in self.runs for path, rounds in run.roundings.items()}

    @property
    def options(self) -> list[OptionResult]:
        """The coverage of all the runs together."""
        merged: dict[tuple[str, str], OptionResult] = {}
        for each in (each for run in self.runs for each in run.options):
            total = merged.setdefault((each.option, each.value), replace(each, judged=0))
            total.judged += each.judged
            total.covered |= each.covered
        return list(merged.values())

    @property
    def refusals(self) -> dict[str, int]:
        """How often the hunts were refused for each reason, the most frequent first."""
        counts = sum((Counter(run.refusals) for run in self.runs_of("hunt")), Counter[str]())
        return dict(counts.most_common())


class RoundingChange(NamedTuple):
    before: Night  # the last one with the old rounding
    night: Night
    description: str
    paths: list[str]


@dataclass(eq=False)
class History:
    """The nights of one target on one model of GPU or CPU, oldest first. Only these are compared."""

    target: str
    device: str
    nights: list[Night]

    @property
    def tonight(self) -> Night:
        return self.nights[-1]

    @property
    def open_findings(self) -> list[StoredFinding]:
        """The findings of the last hunt before tonight, without the known ones."""
        last = next((night for night in reversed(self.nights[:-1]) if night.hunted), None)
        return [each for each in last.findings if each.finding.known is None] if last else []

    def cases_to_replay(self) -> list[Path]:
        """The case files of the open findings that tonight's hunt did not find again."""
        missed = (each for each in self.open_findings if not self.tonight.has_finding(each.finding))
        return [each.file for each in missed if each.file.exists()]

    def rounding_changes(self) -> list[RoundingChange]:
        """The latest first. A path whose rounding was not identified on some night keeps its last one."""
        last: dict[str, tuple[int, Rounding]] = {}
        changes = []
        for index, night in enumerate(self.nights):
            changed: dict[str, dict[str, int]] = defaultdict(dict)
            for path, rounds in night.roundings.items():
                if rounds is not None:
                    last_index, old = last.get(path, (index, rounds))
                    if old != rounds:
                        changed[_describe_change(old, rounds)][path] = last_index
                    last[path] = index, rounds
            changes += [
                RoundingChange(self.nights[max(paths.values())], night, description, list(paths))
                for description, paths in changed.items()
            ]
        return changes[::-1]


def is_same_bug(one: Finding, other: Finding) -> bool:
    """Ids are not enough: another seed may shrink the same bug to another case, which has another id."""
    return one.id == other.id or _signature(one) == _signature(other)


def shard_group(run: Run) -> tuple[object, ...]:
    """A key that is equal for the shards of one command."""
    return run.command, run.target, run.seed, run.shard and run.shard.count


def _signature(finding: Finding) -> tuple[object, ...]:
    failure = finding.failure
    if failure.mistake_code:
        return (failure.mistake_code,)
    fields = () if failure.site else sorted(re.split("[ =;]", need)[0] for need in finding.needs)
    return failure.kind, re.sub(r"\d+", "N", failure.site), re.sub(r"\b\d+\b", "N", failure.summary), *fields


def _with_replay_of(finding: Finding, file: Path) -> Finding:
    """Points the replay command at `file`, since the folder may have been moved after the run."""
    if not finding.replay.startswith("moehunt replay "):
        return finding
    options = finding.replay[finding.replay.rfind(" --target ") :]
    return replace(finding, replay=f"moehunt replay {shlex.quote(str(file))}{options}")


def _describe_change(old: Rounding, new: Rounding) -> str:
    return "; ".join(
        f"{step} from {old.get(step, 'unrounded')} to {new.get(step, 'unrounded')}"
        for step in old | new
        if old.get(step) != new.get(step)
    )
