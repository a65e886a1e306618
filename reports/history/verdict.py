"""The verdict on a history's last night, as a list of alerts."""

import shlex
from collections import defaultdict
from collections.abc import Iterator
from typing import get_args

from moehunt.cases.benchmarks import CellName
from moehunt.cases.fields import describe
from moehunt.reports.history.alerts import Alert, Severity, first_seen, possible_causes, truncated
from moehunt.reports.history.nights import History, Night, StoredFinding, StoredRun, shard_group
from moehunt.reports.history.series import Series
from moehunt.reports.history.trends import accuracy_alerts, speed_alerts
from moehunt.reports.records.run import Shard
from moehunt.reports.records.timings import Timing
from moehunt.reports.render.text import counted, faults_caught, no_longer_fails

_AlertKind = tuple[Severity, str, str]  # severity, label, and the end of the title
_FAILED: _AlertKind = ("bad", "wrong", "failed in the benchmark")
_OUTCOME_CHANGES: dict[tuple[str, str], _AlertKind] = {  # by a config's previous outcome, and tonight's
    ("timed", "refused"): ("watch", "not timed", "could not be timed"),
    ("failed", "timed"): ("good", "fixed", "can be timed again"),
}


def tonights_alerts(series: Series) -> list[Alert]:
    """Every alert about the last night of `series.history`, the most severe first."""
    history = series.history
    alerts = [
        *_run_alerts(history.tonight),
        *_finding_alerts(history),
        *_benchmark_outcome_alerts(history),
        *speed_alerts(series),
        *accuracy_alerts(series),
        *_rounding_alerts(history),
        *_shard_alerts(history.tonight),
    ]
    return sorted(alerts, key=lambda each: get_args(Severity).index(each.severity))


def _run_alerts(night: Night) -> Iterator[Alert]:
    for run in night.runs:
        if run.stopped_by == "error":
            yield Alert("bad", "broken", f"moehunt {run.command} ended with an error", run.notes[:1])
        elif run.stopped_by == "interrupt":
            yield Alert("watch", "cut short", f"moehunt {run.command} was interrupted")
        elif run.judged_nothing and run.command == "hunt":
            yield Alert("bad", "broken", "the hunt could not judge any case", truncated(list(run.refusals)))
        if missed := [fault.name for fault in run.faults if fault.missed]:
            command = shlex.join(["moehunt", "faults", *missed, "--seed", str(run.seed)])
            title = f"the hunt missed {counted(len(missed), 'planted fault')}"
            yield Alert("watch", "missed", title, commands=[command])
    for name in dict.fromkeys(name for run in night.runs for name in run.fixed):
        yield Alert("good", "fixed", no_longer_fails(name))


def _finding_alerts(history: History) -> Iterator[Alert]:
    tonight = history.tonight
    yield from (_failing_alert(history, each) for each in tonight.findings if each.finding.known is None)
    # A replay leaves a note if some case could not be judged.
    replayed = any(run.stopped_by == "done" and not run.notes for run in tonight.runs_of("replay"))
    for finding, _ in history.open_findings:
        if tonight.hunted and not tonight.has_finding(finding):
            title = f"{finding.id} {finding.failure.summary}"
            commands = [finding.replay] if finding.replay else []
            if replayed and not finding.flaky:
                yield Alert("good", "fixed", title, ["Its case passes again."], commands)
            else:
                yield Alert("watch", "not seen", title, ["That does not prove that it is fixed."], commands)


def _failing_alert(history: History, stored: StoredFinding) -> Alert:
    finding, first, good = stored.finding, history.tonight, None
    for night in reversed(history.nights[:-1]):
        if night.has_finding(finding):
            first = night
        elif night.hunted:
            good = night
            break
    causes, commands = possible_causes(history, good, first, "--case", str(stored.file))
    return Alert(
        "bad",
        "new" if first is history.tonight else "still failing",
        f"{finding.id} {finding.failure.kind}: {finding.failure.summary}",
        [describe(finding.case), *first_seen(history, first), *causes],
        [finding.replay, *commands] if finding.replay else [],
        finding=stored,
    )


def _benchmark_outcome_alerts(history: History) -> Iterator[Alert]:
    """Configs that failed the check before timing, or that can no longer be timed, or can be again."""
    earlier = (_target_timings(history, night) for night in reversed(history.nights[:-1]))
    before, tonight = next(filter(None, earlier), {}), _target_timings(history, history.tonight)
    # A benchmark that times nothing is reported on every night, not only on the first.
    all_refused = all(each.outcome == "refused" for each in tonight.values())
    groups: dict[_AlertKind, list[Timing]] = defaultdict(list)
    for config, each in tonight.items():
        previous = "timed" if all_refused else before.get(config, each).outcome
        if kind := _FAILED if each.outcome == "failed" else _OUTCOME_CHANGES.get((previous, each.outcome)):
            groups[kind].append(each)
    for (severity, label, ending), timings in groups.items():
        options = [
            word for name, value in timings[0].cell._asdict().items() for word in (f"--{name}", str(value))
        ]
        lines = truncated([f"{each.cell}: {each.reason or 'passes'}" for each in timings])
        command = shlex.join(["moehunt", "bench", history.target, *options])
        yield Alert(severity, label, f"{counted(len(timings), 'config')} {ending}", lines, [command])


def _target_timings(history: History, night: Night) -> dict[CellName, Timing]:
    """One timing for each config. If any of its repeats failed, it is that one."""
    own = [each for each in night.timings if each.target == history.target]
    return {each.cell: each for each in sorted(own, key=lambda each: each.outcome == "failed")}


def _rounding_alerts(history: History) -> Iterator[Alert]:
    for change in history.rounding_changes():
        if change.night is history.tonight:
            causes, commands = possible_causes(history, change.before, change.night, "--rounding")
            title = f"{counted(len(change.paths), 'code path')} changed: {change.description}"
            yield Alert("watch", "rounding", title, truncated(change.paths) + causes, commands)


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
        title = f"{len(present)} of {counted(count, 'shard')} of {name}"
        yield Alert("good", "merged", title, [_totals(shards)])


def _totals(shards: Night) -> str:
    if planted := [fault for run in shards.runs for fault in run.faults if fault.planted]:
        return faults_caught(planted)
    judged, options = sum(run.counts.judged for run in shards.runs), shards.options
    return (
        f"{counted(judged, 'case')} judged, {counted(len(shards.findings), 'finding')}, "
        f"{sum(each.covered for each in options)} of {counted(len(options), 'option value')} covered"
    )
