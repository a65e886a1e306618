"""The verdict on a history's last night, as a list of alerts."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import get_args

from moehunt.cases.benchmarks import CellName
from moehunt.cases.fields import describe
from moehunt.reports.history import commands
from moehunt.reports.history.alerts import Alert, Severity, first_seen, truncated
from moehunt.reports.history.findings import OUTCOME_TEXTS, FindingHistories, FindingHistory
from moehunt.reports.history.nights import History, Night, StoredRun, commit_line, is_unfinished, shard_group
from moehunt.reports.history.series import Series
from moehunt.reports.history.trends import accuracy_alerts, speed_alerts
from moehunt.reports.records.findings import Finding
from moehunt.reports.records.run import Run, Shard
from moehunt.reports.records.timings import Timing
from moehunt.reports.render.text import counted, faults_caught, no_longer_fails

INTERRUPTED = "cut short"  # the label of a run that Ctrl-C or SIGTERM ended

_AlertKind = tuple[Severity, str, str]  # severity, label, and the end of the title
_FAILED: _AlertKind = ("bad", "wrong", "failed in the benchmark")
_NOT_TIMED: _AlertKind = ("watch", "not timed", "could not be timed")
_TIMED_AGAIN: _AlertKind = ("good", "fixed", "can be timed again")


def tonights_alerts(series: Series, findings: FindingHistories) -> list[Alert]:
    """Every alert about the last night of the history that both arguments are from, the most severe first."""
    history = series.history
    alerts = [
        *run_alerts(history.tonight),
        *_broken_night_alerts(history),
        *_finding_alerts(history, findings),
        *_benchmark_outcome_alerts(history),
        *speed_alerts(series),
        *accuracy_alerts(series),
        *_rounding_alerts(history),
    ]
    return sorted(alerts, key=lambda each: get_args(Severity).index(each.severity))


def run_alerts(night: Night) -> list[Alert]:
    """The alerts that need no other night. A bad one means that the night's work was not all done."""
    retried = [run for run in night.runs if _was_retried(run, night)]
    runs = [run for run in night.runs if not any(run is each for each in retried)]
    alerts = [each for run in runs if run.command != "nightly" and (each := _ending_alert(run))]
    if not alerts:  # the nightly's own record adds nothing if it is known which part ended it
        alerts = [each for run in night.runs_of("nightly") if (each := _ending_alert(run))]
    if not alerts and all(run.why_unproven for run in runs):
        alerts.append(Alert("bad", "broken", f"the night proved nothing: {runs[0].why_unproven}"))
    for run in runs:
        if missed := [fault.name for fault in run.faults if fault.missed]:
            title = f"the hunt missed {counted(len(missed), 'planted fault')}"
            alerts.append(Alert("watch", "missed", title, commands=[commands.faults_command(run, missed)]))
    return [*alerts, *_shard_alerts(night)]


def _broken_night_alerts(history: History) -> Iterator[Alert]:
    """A broken nightly or set of shards is made good by a later hunt, and not by a benchmark."""
    last = next(
        (each for each in reversed(history.nights) if each.runs_of("hunt", "nightly")), history.tonight
    )
    if last is not history.tonight and any(run.shard or "night" in run.environment for run in last.runs):
        line = f"That was on {last.started:%Y-%m-%d}, and no hunt has run since."
        yield from (
            replace(each, lines=[*each.lines, line]) for each in run_alerts(last) if each.severity == "bad"
        )


def _was_retried(run: Run, night: Night) -> bool:
    """Whether it is a shard that did not finish, and was run again."""
    later = (each for each in night.runs if each.started > run.started and each.shard == run.shard)
    return bool(run.shard) and is_unfinished(run) and shard_group(run) in map(shard_group, later)


def _ending_alert(run: Run) -> Alert | None:
    name = f"shard {run.shard} of moehunt {run.command}" if run.shard else f"moehunt {run.command}"
    if run.stopped_by == "error":
        return Alert("bad", "broken", f"{name} ended with an error", run.notes[:1])
    if run.stopped_by == "running":
        return Alert("bad", "broken", f"{name} was killed, or is still running")
    if run.stopped_by == "interrupt":
        # A hunt that its user stops has done what was wanted, if it has judged anything.
        is_enough = not (run.shard or "night" in run.environment) and not run.why_unproven
        return Alert("watch" if is_enough else "bad", INTERRUPTED, f"{name} was interrupted")
    if (run.command == "hunt" or run.shard) and (reason := run.why_unproven):
        return Alert("bad", "broken", f"{name} proved nothing: {reason}", truncated(list(run.refusals)))
    return None


def _finding_alerts(history: History, findings: FindingHistories) -> Iterator[Alert]:
    tonight = history.tonight
    yield from sorted(
        (_open_alert(history, each) for each in findings.open), key=lambda each: each.label != "new"
    )
    for stored in tonight.findings:
        if stored.is_from_dump:
            yield Alert("bad", "new", _title(stored.finding), commands=[stored.finding.replay])
    last_reported = history.nights[-2].runs[-1].started if len(history.nights) > 1 else tonight.started
    for each in findings.all:
        if each.closed and each.closed.outcome == "passed" and each.closed.run.started > last_reported:
            stored, commit = each.closed.stored, commit_line(each.closed.run.environment)
            title, replay = (
                f"{stored.finding.id} {stored.finding.failure.summary}",
                commands.replay_command(history, stored),
            )
            if any(case.finding.flaky for case in each.cases):
                line = "Its case passed every try. It is flaky, so that does not prove that it is fixed."
                yield Alert("watch", "not seen", title, [line], [replay])
            else:
                line = f"Its case passes again, at {commit}" if commit else "Its case passes again."
                yield Alert("good", "fixed", title, [line], [replay])
    yield from _known_alerts(tonight)


def _known_alerts(night: Night) -> Iterator[Alert]:
    """The known findings that no longer fail as recorded. Only those that were seen to pass are fixed."""
    outcomes = {each.finding: each.outcome for run in night.runs for each in run.rechecks}
    for name in dict.fromkeys(name for run in night.runs for name in run.fixed):
        yield Alert("good", "fixed" if outcomes.get(name) == "passed" else "known", no_longer_fails(name))


def _open_alert(history: History, finding: FindingHistory) -> Alert:
    latest, first = finding.latest, finding.opened.night
    stored, is_tonights = latest.stored, latest.night is history.tonight
    lines = [describe(stored.finding.case)]
    if not is_tonights or latest.outcome != "failed":
        outcome = OUTCOME_TEXTS[latest.outcome] + (f": {latest.detail}" if latest.detail else "")
        earlier = f"Its case was not tried tonight. On {latest.run.started:%Y-%m-%d} it {outcome}"
        lines.append(f"Its case {outcome}" if is_tonights else earlier)
    if finding.opened_at:
        lines.append(f"It first failed on {finding.attempts[0].run.started:%Y-%m-%d}, and has come back.")
    lines += first_seen(history, first, "Failing again since" if finding.opened_at else "First seen on")
    causes, bisects = commands.causes_of_finding(history, finding)
    todo = [commands.replay_command(history, stored), *bisects]
    if latest.outcome in ("refused", "inconclusive") and stored.finding.failure.check != "contract":
        causes.append("If the target is no longer meant to take this case, accept the finding.")
        todo.append(commands.accept_command(history, stored, "the target no longer takes this case"))
    label = "still failing" if is_tonights and latest.outcome == "failed" else "not fixed"
    label = "new" if first is history.tonight else label
    return Alert("bad", label, _title(stored.finding), lines + causes, todo, finding=finding)


def _title(finding: Finding) -> str:
    return f"{finding.id} {finding.failure.kind}: {finding.failure.summary}"


def _benchmark_outcome_alerts(history: History) -> Iterator[Alert]:
    """Configs that failed the check before timing, or that can no longer be timed, or can be again.

    A config that failed stays red until it is run again.
    """
    before: dict[CellName, tuple[Timing, Night]] = {}
    for night in history.nights[:-1]:
        before |= {config: (each, night) for config, each in target_timings(history, night).items()}
    tonight = target_timings(history, history.tonight)
    # A benchmark that times nothing is reported on every night, not only on the first.
    all_refused = all(each.outcome == "refused" for each in tonight.values())
    groups: dict[_AlertKind, list[tuple[Timing, Night]]] = defaultdict(list)
    for config, each in tonight.items():
        previous = before.pop(config)[0].outcome if config in before else each.outcome
        if each.outcome == "failed":
            groups[_FAILED].append((each, history.tonight))
        elif each.outcome == "refused" and (all_refused or previous != "refused"):
            groups[_NOT_TIMED].append((each, history.tonight))
        elif previous == "failed":
            groups[_TIMED_AGAIN].append((each, history.tonight))
    for each, night in before.values():
        if each.outcome == "failed":
            groups[_FAILED].append((each, night))
    for (severity, label, ending), timings in groups.items():
        lines = [
            f"{each.cell}: {each.reason or 'passes'}"
            + ("" if night is history.tonight else f" (on {night.started:%Y-%m-%d}, and not run since)")
            for each, night in timings
        ]
        command = commands.bench_command(history, timings[0][1], timings[0][0].cell)
        yield Alert(
            severity, label, f"{counted(len(timings), 'config')} {ending}", truncated(lines), [command]
        )


def target_timings(history: History, night: Night) -> dict[CellName, Timing]:
    """One timing for each config of `night`. If any of its repeats failed, it is that one."""
    own = [each for each in night.timings if each.target == history.target]
    return {each.cell: each for each in sorted(own, key=lambda each: each.outcome == "failed")}


def _rounding_alerts(history: History) -> Iterator[Alert]:
    for change in history.rounding_changes():
        if change.night is history.tonight:
            causes, bisects = commands.causes_of_change(history, change.before, change.night, None)
            title = f"{counted(len(change.paths), 'code path')} changed: {change.description}"
            yield Alert("watch", "rounding", title, truncated(change.paths) + causes, bisects)


def _shard_alerts(night: Night) -> Iterator[Alert]:
    """For each sharded command: which shards are missing, and the totals of the others."""
    groups: dict[object, list[StoredRun]] = defaultdict(list)
    for each in night.stored:
        if each.run.shard:
            groups[shard_group(each.run)].append(each)
    for shards in map(Night, groups.values()):
        first, present = shards.runs[0], {run.shard for run in shards.runs}
        assert first.shard is not None
        count = first.shard.count
        name = f"moehunt {first.command} --seed {first.seed}"
        missing = [str(shard) for index in range(count) if (shard := Shard(index + 1, count)) not in present]
        if missing:
            title = (
                f"{name} lacks {'shard' if len(missing) == 1 else 'shards'} {', '.join(truncated(missing))}"
            )
            yield Alert("bad", "broken", title, ["That part of the work may not have been done."])
        finished = {run.shard for run in shards.runs if not is_unfinished(run)}
        title = f"{len(finished)} of {counted(count, 'shard')} of {name}"
        yield Alert("good", "merged", title, [_totals(shards)])


def _totals(shards: Night) -> str:
    if planted := [fault for run in shards.runs for fault in run.faults if fault.planted]:
        return faults_caught(planted)
    judged, options = sum(run.counts.judged for run in shards.runs), shards.options
    return (
        f"{counted(judged, 'case')} judged, {counted(len(shards.findings), 'finding')}, "
        f"{sum(each.covered for each in options)} of {counted(len(options), 'option value')} covered"
    )
