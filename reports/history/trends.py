"""Alerts about steps in time and in error.

One cause moves many series, so the steps of one kind that began on one night share an alert.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from moehunt.cases.benchmarks import CellName
from moehunt.reports.history.alerts import Alert, Severity, first_seen, truncated
from moehunt.reports.history.charts import error_chart, time_chart
from moehunt.reports.history.commands import causes_of_change
from moehunt.reports.history.nights import History
from moehunt.reports.history.series import Series
from moehunt.reports.history.steps import RECENT_NIGHTS, TIME, Step, StepDetector
from moehunt.reports.render.tables import layer_name
from moehunt.reports.render.text import counted

_MIN_MACHINE_STEP = 2 * TIME.min_step  # peers move less than this by noise, which must not excuse a commit


def speed_alerts(series: Series) -> Iterator[Alert]:
    """Each recent step in time, and each older slowdown that still costs the target its lead."""
    groups: dict[tuple[Severity, str, int], list[tuple[int, Step]]] = defaultdict(list)
    for row in range(len(series.configs)):
        recent = series.times.recent_step(row)
        if recent and (kind := _kind(series, row, recent)):
            groups[*kind, recent.night].append((row, recent))
        for step in series.times.lasting_increases(row):
            if step != recent and _costs_the_lead(series, row, step):
                groups["watch", "still slower", step.night].append((row, step))
    for (severity, label, _), steps in groups.items():
        steps.sort(key=lambda each: -abs(math.log(each[1].ratio)))
        chart = time_chart(series, steps[0][0], max_peers=1)
        yield replace(_speed_alert(series, severity, label, steps), chart=chart)


def lasting_slowdowns(series: Series) -> dict[str, list[Alert]]:
    """By the name of the layer: each slowdown, of any age, that is neither undone nor the machine's."""
    alerts = defaultdict(list)
    for row, config in enumerate(series.configs):
        for step in series.times.lasting_increases(row):
            if not _is_shared_by_peers(series, row, step):
                alerts[layer_name(config)].append(_speed_alert(series, "watch", "step up", [(row, step)]))
    return dict(alerts)


def _kind(series: Series, row: int, step: Step) -> tuple[Severity, str] | None:
    """The severity and label of a recent step. A speedup is reported only on its first night."""
    times = series.times
    if step.ratio < 1 and not times.is_first_detected_tonight(row, step):
        return None
    if _is_shared_by_peers(series, row, step):
        return "watch" if step.ratio > 1 else "good", "machine"
    if step.ratio < 1:
        return "good", "faster"
    if not times.new_increase(row):
        return "watch", "still slower"
    return ("bad", "slower") if times.is_confirmed(row, step) else ("watch", "maybe slower")


def _is_shared_by_peers(series: Series, row: int, step: Step) -> bool:
    """Whether every peer moved with the target on the step's first night, which points to the machine."""
    size = abs(math.log(step.ratio))
    from_level, overnight = [], []
    for times in series.peer_times.values():
        logs = np.log(times[row]) * math.copysign(1, step.ratio - 1)
        before = logs[: step.night][np.isfinite(logs[: step.night])][-RECENT_NIGHTS:]
        if len(before) and np.isfinite(logs[step.night]):
            from_level.append(logs[step.night] - np.median(before))
            overnight.append(logs[step.night] - before[-1])
    if not from_level or min(from_level) < size / 2 or np.median(overnight) < size / 2:
        return False
    shared = float(np.median(from_level))
    # Kernels react differently to a slower machine, but a large remainder is the target's own.
    return shared >= _MIN_MACHINE_STEP and size - shared < max(_MIN_MACHINE_STEP, size / 3)


def _costs_the_lead(series: Series, row: int, step: Step) -> bool:
    """Whether the target has lately trailed a peer, and would not without this step."""
    leads = series.leads[row, step.night :][-RECENT_NIGHTS:]
    if not np.isfinite(leads[-1]) or _is_shared_by_peers(series, row, step):
        return False
    return bool(1 / step.ratio <= np.nanmedian(leads) < 1)


def _speed_alert(series: Series, severity: Severity, label: str, steps: Sequence[tuple[int, Step]]) -> Alert:
    """The first of `steps`, each a row and its step, gives the title and the commands."""
    row, step = steps[0]
    config, slower = series.configs[row], step.ratio > 1
    title = f"{config} takes {abs(step.ratio - 1):.0%} {'longer' if slower else 'less time'}"
    if len(steps) > 1:
        title += f", and {counted(len(steps) - 1, 'other config')} moved too"
    lines = truncated([_time_line(series, *each) for each in steps])
    if label == "slower":
        lines.append(f"Confirmed by measuring it {series.times.counts[row, -1]} times tonight.")
    elif label == "maybe slower":
        lines.append("No repeated measurement has confirmed it.")
    elif label == "machine":
        lines.append(
            "Every peer moved with it, so look at the machine and the libraries, not at the commits."
        )
    causes, commands = _causes(series.history, series.times, row, step, config, commits=label != "machine")
    return Alert(severity, label, title, lines + causes, commands if slower else [])


def _time_line(series: Series, row: int, step: Step) -> str:
    line = f"{series.configs[row]}: {step.before:,.1f} to {step.after:,.1f} µs ({step.ratio - 1:+.1%})"
    if (lead := series.leads[row, -1]) < 1:
        peer = min(series.peer_times, key=lambda each: np.fmin(series.peer_times[each][row, -1], np.inf))
        line += f"; it trails {peer} ({lead:.2f}x)"
    return line


def accuracy_alerts(series: Series) -> Iterator[Alert]:
    """Each recent step up in the error ratio of a format or of a benchmark config."""
    kinds = (
        (series.format_errors, map(" in ".join, series.formats)),
        (series.config_errors, map(str, series.configs)),
    )
    groups = defaultdict(list)
    for errors, names in kinds:
        for row, name in enumerate(names):
            if step := errors.new_increase(row):
                groups[step.night].append((step, errors, row, name))
    for grown in groups.values():
        grown.sort(key=lambda each: -each[0].ratio)
        lines = [f"{name}: {step.before:.1%} to {step.after:.1%} of the budget" for step, *_, name in grown]
        step, errors, row, name = grown[0]
        causes, commands = _causes(series.history, errors, row, step, None)
        title = f"the error of {name} is {step.ratio:.1f} times as large, and still passes"
        chart = error_chart(series.history, name, errors, row)
        yield Alert("watch", "less accurate", title, truncated(lines) + causes, commands, chart=chart)


def _causes(
    history: History,
    detector: StepDetector,
    row: int,
    step: Step,
    config: CellName | None,
    *,
    commits: bool = True,
) -> tuple[list[str], list[str]]:
    """Noise can date a step a night early, so the bad end is the last night at the step's level."""
    measured = np.flatnonzero(detector.counts[row])
    end = next((each.night for each in detector.steps(row) if each.night > step.night), len(history.nights))
    good, bad = (history.nights[measured[measured < limit][-1]] for limit in (step.night, end))
    lines, commands = causes_of_change(history, good, bad, config, commits=commits)
    return first_seen(history, history.nights[step.night]) + lines, commands
