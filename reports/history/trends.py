"""The steps that are news. One cause moves many series, so those of one kind are one item."""

from collections import defaultdict
from collections.abc import Iterator

from moehunt.reports.history.charts import error_chart, time_chart
from moehunt.reports.history.news import News, Tone, leads, since, some
from moehunt.reports.history.nights import Track
from moehunt.reports.history.series import Series
from moehunt.reports.history.steps import Signals, Step
from moehunt.reports.render.text import counted


def speed_news(series: Series) -> Iterator[News]:
    groups: dict[tuple[Tone, str], list[tuple[int, Step]]] = defaultdict(list)
    times = series.times
    for row in range(len(series.cells)):
        if (step := times.recent(row)) and (kind := _kind(times, row, step)):
            groups[kind].append((row, step))
    for (tone, label), steps in groups.items():
        steps.sort(key=lambda each: -max(each[1].ratio, 1 / each[1].ratio))
        row, step = steps[0]
        cell, slower = str(series.cells[row]), step.ratio > 1
        title = f"{cell} takes {abs(step.ratio - 1):.0%} {'longer' if slower else 'less time'}"
        title += f", and {counted(len(steps) - 1, 'other cell')} moved too" * (len(steps) > 1)
        lines = some([_times(str(series.cells[each]), moved) for each, moved in steps])
        if label == "slower":
            lines.append(f"Confirmed by measuring it {times.counts[row, -1]} times tonight.")
        elif label == "maybe slower":
            lines.append("No repeated measurement has confirmed it.")
        context, commands = _leads(series.track, times, row, step, "--bench", cell)
        yield News(tone, label, title, lines + context, commands * slower, chart=time_chart(series, row))


def _kind(times: Signals, row: int, step: Step) -> tuple[Tone, str] | None:
    if step.ratio < 1:
        return ("good", "faster") if times.is_first_shown(row, step) else None
    if not times.rise(row):
        return "watch", "still slower"
    return ("bad", "slower") if times.confirms(row, step) else ("watch", "maybe slower")


def _times(cell: str, step: Step) -> str:
    return f"{cell}: {step.before:,.1f} to {step.after:,.1f} µs, {step.ratio - 1:+.1%}"


def error_news(series: Series) -> Iterator[News]:
    kinds = (series.path_errors, map(" in ".join, series.paths)), (series.cell_errors, map(str, series.cells))
    grown = [
        (step, signals, row, name)
        for signals, names in kinds
        for row, name in enumerate(names)
        if (step := signals.rise(row))
    ]
    if not grown:
        return
    grown.sort(key=lambda each: -each[0].ratio)
    lines = some([f"{name}: {step.before:.1%} to {step.after:.1%} of the budget" for step, *_, name in grown])
    step, signals, row, name = grown[0]
    context, commands = _leads(series.track, signals, row, step, "--rounding")
    title = f"the error of {name} is {step.ratio:.1f} times as large, and still passes"
    yield News(
        "watch", "less accurate", title, lines + context, commands, chart=error_chart(name, signals, row)
    )


def _leads(
    track: Track, signals: Signals, row: int, step: Step, *followed: str
) -> tuple[list[str], list[str]]:
    """Noise can date a step a night early, so the bad end is tonight."""
    good = track.nights[int(signals.counts[row, : step.night].nonzero()[0][-1])]
    lines, commands = leads(track, good, track.tonight, *followed)
    return since(track, track.nights[step.night]) + lines, commands
