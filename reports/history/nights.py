"""The stored runs of one target on one model of device, grouped into nights."""

import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from moehunt.reports.folder import finding_path
from moehunt.reports.records.contracts import Rounding
from moehunt.reports.records.findings import Finding
from moehunt.reports.records.run import OptionResult, PathResult, Recheck, Run
from moehunt.reports.records.timings import Timing


class StoredFinding(NamedTuple):
    finding: Finding
    file: Path  # its case file, at the folder's present location
    run: Run  # that found it

    @property
    def is_from_dump(self) -> bool:
        """Such a finding has no case file, so no later run can try it again."""
        return self.finding.replay.startswith("moehunt replay --tensors ")

    @property
    def flags(self) -> dict[str, str]:
        """The settings with which it was found. A hang has its timeout among them, even the default."""
        # The first release kept them only in the replay command, which lacks the timeout.
        _, has_target, rest = self.finding.replay.rpartition(" --target ")
        flags = flags_of(self.run) or (_by_flag(shlex.split(rest)[1:]) if has_target else {})
        hang = re.fullmatch(r"no answer in ([\d.]+) s", self.finding.failure.summary)
        return {"--timeout": f"{hang[1]}s"} | flags if hang else flags

    @property
    def timeout(self) -> float | None:
        """For a hang, the seconds within which its case must pass."""
        return _timeout(self.flags) if self.finding.failure.check == "hang" else None

    @property
    def contract(self) -> Path | None:
        """For a broken contract, the --contract under which its case must pass, while that file exists."""
        name = self.flags.get("--contract") if self.finding.failure.check == "contract" else None
        return Path(name) if name and Path(self.run.directory, name).exists() else None

    def is_judged_alike_by(self, replay: Run) -> bool:
        """Whether a pass in `replay` shows a fix. Without --timeout, a replay holds a hang to its own."""
        flags = flags_of(replay)
        if self.timeout and (_timeout(flags) or 0) > self.timeout:
            return False
        used = Path(replay.directory, flags.get("--contract", ""))
        return (
            not self.contract
            or used.resolve() == Path(self.run.directory, self.contract).resolve()
            or flags.get("--contract") == str(self.contract)
        )

    def has_case_of(self, other: Finding | Recheck) -> bool:
        return (self.finding.case, self.finding.after) == (other.case, other.after)


class StoredRun(NamedTuple):
    folder: Path
    run: Run

    @property
    def findings(self) -> list[StoredFinding]:
        return [
            StoredFinding(each, finding_path(self.folder, each.id), self.run) for each in self.run.findings
        ]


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
        return commit_line(self.environment)

    @property
    def flags(self) -> dict[str, str]:
        """The settings of its runs of the target. The earliest run wins a conflict."""
        runs = self.runs_of("hunt", "bench")
        return {flag: value for run in reversed(runs) for flag, value in flags_of(run).items()}

    @property
    def only(self) -> list[str]:
        """The filters that narrowed its hunts. Empty if one of them had none."""
        hunts = self.runs_of("hunt")
        filters = [run.only for run in [each for each in hunts if not each.is_backward] or hunts]
        return list(dict.fromkeys(each for only in filters for each in only)) if all(filters) else []

    @cached_property
    def findings(self) -> list[StoredFinding]:
        """One for each bug, however many of the night's runs found it. Known findings come last."""
        found: list[StoredFinding] = []
        for stored in self.stored:
            earlier = [each.finding for each in found]  # the hunt has already deduplicated within a run
            for each in stored.findings:
                same = (at for at, one in enumerate(earlier) if one.known == each.finding.known)
                at = next((at for at in same if is_same_bug(earlier[at], each.finding)), None)
                if at is None:
                    found.append(each)
                elif stored.run.shard:  # shards run different cases, so their counts add up
                    total = found[at].finding.occurrences + each.finding.occurrences
                    found[at] = found[at]._replace(finding=replace(found[at].finding, occurrences=total))
        return sorted(found, key=lambda each: each.finding.known is not None)

    @property
    def hunted(self) -> bool:
        """Whether a hunt judged at least one case."""
        return any(run.counts.judged or run.findings for run in self.runs_of("hunt"))

    @property
    def forward_paths(self) -> list[PathResult]:
        """Gradients use their budgets differently, so they are no part of a format's accuracy."""
        return [path for run in self.runs_of("hunt") if not run.is_backward for path in run.paths]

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
            total = merged.setdefault((each.option, each.value), replace(each, judged=0, failed=0))
            total.judged += each.judged
            total.covered |= each.covered
            total.excluded &= each.excluded
            total.failed = (
                None if None in (total.failed, each.failed) else (total.failed or 0) + (each.failed or 0)
            )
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
    replays: list[StoredRun] = field(default_factory=list)  # plain runs of `moehunt replay`, in no night

    @property
    def tonight(self) -> Night:
        return self.nights[-1]

    @property
    def directory(self) -> str:
        """The folder in which to run its commands: the last that a run has recorded, if any has."""
        runs = (run for night in reversed(self.nights) for run in night.runs)
        return next((run.directory for run in runs if run.directory), "")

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
    """Ids say nothing: one bug gets another id with another seed or release, and two bugs can share one."""
    return _signature(one) == _signature(other)


def commit_line(environment: Mapping[str, str]) -> str:
    """The short hash and the subject of the commit that `environment` records. Empty outside a repository."""
    commit, subject = environment.get("commit"), environment.get("subject", "")
    dirty = " with uncommitted changes" if environment.get("dirty") == "yes" else ""
    return f"{commit[:9]}{dirty}: {subject}" if commit else ""


def is_unfinished(run: Run) -> bool:
    return run.stopped_by in ("running", "interrupt", "error")


def flags_of(run: Run) -> dict[str, str]:
    return _by_flag(run.flags)


def _timeout(flags: Mapping[str, str]) -> float | None:
    seconds = re.fullmatch(r"(\d+(\.\d+)?)s", flags.get("--timeout", ""))
    return float(seconds[1]) if seconds else None


def _by_flag(words: Sequence[str]) -> dict[str, str]:
    return dict(zip(words[::2], words[1::2], strict=False))


def shard_group(run: Run) -> tuple[object, ...]:
    """A key that is equal for the shards of one command."""
    return run.command, run.target, run.seed, run.shard and run.shard.count


def _signature(finding: Finding) -> tuple[object, ...]:
    failure = finding.failure
    if failure.mistake_code:
        return (failure.mistake_code,)
    fields = () if failure.site else sorted(re.split("[ =;]", need)[0] for need in finding.needs)
    return failure.kind, re.sub(r"\d+", "N", failure.site), re.sub(r"\b\d+\b", "N", failure.summary), *fields


def _describe_change(old: Rounding, new: Rounding) -> str:
    return "; ".join(
        f"{step} from {old.get(step, 'unrounded')} to {new.get(step, 'unrounded')}"
        for step in old | new
        if old.get(step) != new.get(step)
    )
