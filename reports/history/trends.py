"""Alerts about steps in time and in error. One cause moves many series, so similar steps share an alert."""

from collections import defaultdict
from collections.abc import Iterator

from moehunt.reports.history.alerts import Alert, Severity, first_seen, possible_causes, truncated
from moehunt.reports.history.charts import error_chart, time_chart
from moehunt.reports.history.nights import History
from moehunt.reports.history.series import Series
from moehunt.reports.history.steps import Step, StepDetector
from moehunt.reports.render.text import counted


def speed_alerts(series: Series) -> Iterator[Alert]:
    groups: dict[tuple[Severity, str], list[tuple[int, Step]]] = defaultdict(list)
    times = series.times
    for row in range(len(series.configs)):
        if (step := times.recent_step(row)) and (kind := _kind(times, row, step)):
            groups[kind].append((row, step))
    for (severity, label), steps in groups.items():
        steps.sort(key=lambda each: -max(each[1].ratio, 1 / each[1].ratio))
        row, step = steps[0]
        config, slower = str(series.configs[row]), step.ratio > 1
        title = f"{config} takes {abs(step.ratio - 1):.0%} {'longer' if slower else 'less time'}"
        if len(steps) > 1:
            title += f", and {counted(len(steps) - 1, 'other config')} moved too"
        lines = truncated([_time_line(str(series.configs[each]), moved) for each, moved in steps])
        if label == "slower":
            lines.append(f"Confirmed by measuring it {times.counts[row, -1]} times tonight.")
        elif label == "maybe slower":
            lines.append("No repeated measurement has confirmed it.")
        causes, commands = _causes(series.history, times, row, step, "--bench", config)
        yield Alert(
            severity, label, title, lines + causes, commands if slower else [], chart=time_chart(series, row)
        )


def _kind(times: StepDetector, row: int, step: Step) -> tuple[Severity, str] | None:
    if step.ratio < 1:
        return ("good", "faster") if times.is_first_detected_tonight(row, step) else None
    if not times.new_increase(row):
        return "watch", "still slower"
    return ("bad", "slower") if times.is_confirmed(row, step) else ("watch", "maybe slower")


def _time_line(config: str, step: Step) -> str:
    return f"{config}: {step.before:,.1f} to {step.after:,.1f} µs, {step.ratio - 1:+.1%}"


def accuracy_alerts(series: Series) -> Iterator[Alert]:
    kinds = (
        (series.format_errors, map(" in ".join, series.formats)),
        (series.config_errors, map(str, series.configs)),
    )
    grown = [
        (step, errors, row, name)
        for errors, names in kinds
        for row, name in enumerate(names)
        if (step := errors.new_increase(row))
    ]
    if not grown:
        return
    grown.sort(key=lambda each: -each[0].ratio)
    lines = truncated(
        [f"{name}: {step.before:.1%} to {step.after:.1%} of the budget" for step, *_, name in grown]
    )
    step, errors, row, name = grown[0]
    causes, commands = _causes(series.history, errors, row, step, "--rounding")
    title = f"the error of {name} is {step.ratio:.1f} times as large, and still passes"
    chart = error_chart(series.history, name, errors, row)
    yield Alert("watch", "less accurate", title, lines + causes, commands, chart=chart)


def _causes(
    history: History, detector: StepDetector, row: int, step: Step, *criterion: str
) -> tuple[list[str], list[str]]:
    """Noise can date a step a night early, so the bad end is tonight."""
    good = history.nights[int(detector.counts[row, : step.night].nonzero()[0][-1])]
    lines, commands = possible_causes(history, good, history.tonight, *criterion)
    return first_seen(history, history.nights[step.night]) + lines, commands
