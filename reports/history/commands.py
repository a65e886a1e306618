"""The commands in a verdict. Each works from the history's folder, with the settings of the run behind it."""

import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from moehunt.cases.benchmarks import CellName
from moehunt.reports.history.findings import Attempt, FindingHistory
from moehunt.reports.history.nights import History, Night, StoredFinding, flags_of
from moehunt.reports.records.run import Run

_PACKAGES = ("torch", "triton", "transformers", "vllm", "sglang", "liger_kernel")
_SOFTWARE = (*_PACKAGES, "cuda", "driver", "python", "moehunt")
_PATH_FLAGS = ("--contract", "--known", "--python")
_TARGET_FLAGS = ("--device", "--python", "--timeout")  # every command that runs the target takes these
_JUDGE_FLAGS = (*_TARGET_FLAGS, "--contract", "--known")


def replay_command(history: History, stored: StoredFinding) -> str:
    if stored.is_from_dump:
        return stored.finding.replay
    file, flags = _path(history, stored.file), _finding_flags(history, stored, _JUDGE_FLAGS)
    return shlex.join(["moehunt", "replay", file, "--target", history.target, *flags])


def accept_command(history: History, stored: StoredFinding, reason: str) -> str:
    """It writes to the known findings that tonight's hunt read."""
    file, flags = _path(history, stored.file), _words(history.tonight.flags, ["--known"])
    return shlex.join(["moehunt", "accept", file, "--target", history.target, *flags, "--reason", reason])


def bench_command(history: History, night: Night, config: CellName) -> str:
    named = [each for each in config._asdict().items() if each != ("op", "layer") and each[0] != "backward"]
    options = [word for name, value in named for word in (f"--{name}", str(value))]
    options += ["--backward"] * config.backward
    return shlex.join(["moehunt", "bench", history.target, *options, *_words(night.flags, _TARGET_FLAGS)])


def faults_command(run: Run, names: Sequence[str]) -> str:
    flags = _words(flags_of(run), ["--device"])
    return shlex.join(["moehunt", "faults", *names, "--seed", str(run.seed), *flags])


def causes_of_finding(history: History, finding: FindingHistory) -> tuple[list[str], list[str]]:
    """Returns lines on what changed when `finding` appeared, and a bisect command for each such change.

    --bad is where its case was seen to fail, and --good where it was seen to pass. Without such a pass,
    --good is left out, and bisect searches backwards for one.
    """
    stored = finding.latest.stored
    criterion = ["--case", _path(history, stored.file), *_finding_flags(history, stored, _JUDGE_FLAGS)]
    attempts = [each for each in finding.attempts if each.stored.has_case_of(stored.finding)]
    lines, commands = [], []
    if stored.run.environment.get("commit"):
        bad, good = _ends(history, attempts)
        if bad is None:
            lines.append("It has failed only with uncommitted changes, which bisect cannot test.")
        else:
            ends = [*(["--good", good[:12]] if good else []), "--bad", bad[:12]]
            commands.append(_bisect(history, *ends, *criterion))
    first = finding.opened.night
    before = next(
        (each for each in reversed(history.nights[: history.nights.index(first)]) if each.hunted), None
    )
    if before:
        lines += _software_lines(before, first)
        if before.commit and before.commit == first.commit:
            lines.append(f"The hunt of {before.started:%Y-%m-%d} did not find it, at the same commit.")
        for name, old, new in _upgrades(before, first):
            passed = any(each.outcome == "passed" and each.night is before for each in attempts)
            ends = [*(["--good", old] if passed else []), "--bad", new]
            commands.append(_bisect(history, "--package", name, *ends, *criterion))
    return lines, commands


def _ends(history: History, attempts: Sequence[Attempt]) -> tuple[str | None, str | None]:
    """The commits for --bad and --good, from the `attempts` at one case that bisect can repeat."""
    failures = [each for each in attempts if each.outcome == "failed"]
    last = failures[-1]
    usable = [
        (each.outcome, each.run.environment["commit"])
        for each in attempts[: attempts.index(last) + 1]
        if each.run.environment.get("dirty") == "no" and _software(each.run) == _software(last.run)
    ]
    passes = [at for at, (outcome, _) in enumerate(usable) if outcome == "passed"]
    since = usable[passes[-1] + 1 :] if passes else usable
    bad = next((commit for outcome, commit in since if outcome == "failed"), None)
    if not (bad and passes) or last.stored.finding.flaky:
        return bad, None
    good = usable[passes[-1]][1]
    # After a rollback, the commit that passed is the later one.
    commits = [night.commit for night in history.nights] + [commit for _, commit in usable]
    is_earlier = commits.index(good) < commits.index(bad)
    return bad, good if is_earlier and ("failed", good) not in usable else None


def causes_of_change(
    history: History, good: Night, bad: Night, config: CellName | None, *, commits: bool = True
) -> tuple[list[str], list[str]]:
    """Returns lines on what changed between two nights, and a bisect command for each such change.

    Args:
        history: The one that both nights are from.
        good: A night that measured the old time or rounding.
        bad: A later night that measured the new one.
        config: The benchmark config whose time changed. With None, the commands follow the rounding.
        commits: False leaves the commits out, where they are known not to be the cause.
    """
    only = [word for each in bad.only for word in ("--only", each)]
    criterion = ["--bench", str(config)] if config else ["--rounding", *only]
    criterion += _words(bad.flags, _TARGET_FLAGS)
    lines, commands = [], []
    if commits and good.commit and bad.commit and good.commit != bad.commit:
        commands.append(_bisect(history, "--good", good.commit[:12], "--bad", bad.commit[:12], *criterion))
    elif good.commit and good.commit == bad.commit:
        lines.append(f"The commit was the same on {good.started:%Y-%m-%d}, before this appeared.")
    if commits and "yes" in (good.environment.get("dirty"), bad.environment.get("dirty")):
        lines.append("There were uncommitted changes, which bisect cannot test.")
    for name, old, new in _upgrades(good, bad):
        commands.append(_bisect(history, "--package", name, "--good", old, "--bad", new, *criterion))
    return lines + _software_lines(good, bad), commands


def _bisect(history: History, *words: str) -> str:
    return shlex.join(["moehunt", "bisect", history.target, *words])


def _software(run: Run) -> list[str | None]:
    return [run.environment.get(name) for name in _PACKAGES]


def _changes(before: Night, after: Night) -> Iterator[tuple[str, str, str]]:
    for name in _SOFTWARE:
        old, new = before.environment.get(name), after.environment.get(name)
        if old and new and old != new:
            yield name, old, new


def _software_lines(before: Night, after: Night) -> list[str]:
    return [f"{name} went from {old} to {new}." for name, old, new in _changes(before, after)]


def _upgrades(before: Night, after: Night) -> Iterator[tuple[str, str, str]]:
    """Each package that went to a later release, with both releases. Bisect cannot follow a downgrade."""
    for name, *versions in _changes(before, after):
        old, new = (each.partition("+")[0] for each in versions)
        if name in _PACKAGES and _numbers(old) < _numbers(new):
            yield name, old, new


def _numbers(version: str) -> list[int]:
    return [int(each) for each in re.findall(r"\d+", version)]


def _finding_flags(history: History, stored: StoredFinding, names: Sequence[str]) -> list[str]:
    """The flags of the run that found it. Their paths may be from another folder than the history's."""
    flags, directory = stored.flags, stored.run.directory
    for name in flags.keys() & _PATH_FLAGS:
        if directory and (file := Path(directory, flags[name])).exists() and directory != history.directory:
            flags[name] = _path(history, file)
    return _words(flags, names)


def _words(flags: Mapping[str, str], names: Sequence[str]) -> list[str]:
    return [word for name, value in flags.items() if name in names for word in (name, value)]


def _path(history: History, file: Path) -> str:
    """Relative to the history's folder if it is inside, so that it holds in another checkout too."""
    file = file.parent.resolve() / file.name  # an environment's interpreter is a link, and must stay one
    is_inside = history.directory and file.is_relative_to(history.directory)
    return str(file.relative_to(history.directory) if is_inside else file)
