"""The nightly page's charts, as plotly figures.

One figure serves the light and the dark page: its background is transparent, its colors show on both,
and the page's CSS colors its text. The legend is HTML, since that can wrap long names.
"""

import html
import math
import textwrap
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
import plotly.graph_objects as go

from moehunt.reports.history.nights import History, Night
from moehunt.reports.history.series import Series
from moehunt.reports.history.steps import RECENT_NIGHTS, Floats, Step, StepDetector
from moehunt.reports.render.tables import SpeedTable, layer_name
from moehunt.reports.render.text import counted

_COLORS = (
    *("#2f81e8", "#d9730d", "#1a9c80", "#a561d6", "#d9508f"),
    *("#96962a", "#2ba3c4", "#b0714f", "#d63b3b", "#d4a800"),
)
_DTYPE_COLORS = dict(zip(("bf16", "fp16", "fp32"), _COLORS, strict=False))
_GREY, _GRID, _RED, _GREEN = "#868e98", "rgba(134,142,152,0.28)", "#e0483c", "#2e9e58"
_MAX_MARKERS = 60  # a longer line is drawn without
_LABEL_SPACING = 1 / 6  # of the x axis: the width of a label on a phone
# By the largest ratio of the ends of a logarithmic axis: its labels within each power of ten.
_LOG_TICKS = {5: (1, 1.5, 2, 3, 5, 7), 30: (1, 2, 5), 1000: (1, 3), math.inf: (1,)}


class Line(NamedTuple):
    name: str
    color: str
    values: Floats  # NaN where nothing was measured
    steps: Sequence[Step] = ()
    dashed: bool = False


@dataclass(frozen=True)
class Chart:
    """Lines over the nights of `history`, or over `tokens` if that is given."""

    title: str
    unit: Literal[" µs", "%", "x"]
    lines: Sequence[Line]
    history: History
    tokens: Sequence[int] = ()
    has_legend: bool = True

    @property
    def has_recent_step(self) -> bool:
        first_recent = len(self.history.nights) - RECENT_NIGHTS
        return any(step.night >= first_recent for line in self.lines for step in line.steps)

    @property
    def steps(self) -> list[tuple[str, Step, Night]]:
        """Each step with its line's name and its first night, the latest first."""
        steps = [
            (line.name, step, self.history.nights[step.night]) for line in self.lines for step in line.steps
        ]
        return sorted(steps, key=lambda each: -each[1].night)

    def figure_json(self) -> str:
        layout = go.Layout(
            template={},
            margin={"l": 8, "r": 22, "t": 16, "b": 8},
            paper_bgcolor="rgba(0,0,0,0)",
            plot_bgcolor="rgba(0,0,0,0)",
            font={"family": "system-ui, sans-serif", "size": 11},
            showlegend=False,
            dragmode=False,  # or a finger could not scroll the page
            hoverdistance=-1,
            hoverlabel={"bgcolor": "#24292f", "font_color": "#fff", "align": "left"},
            xaxis={"automargin": True, "zeroline": False, "tickangle": 0, "ticklabelstandoff": 7}
            | self._x_axis(),
            yaxis={"automargin": True, "zeroline": False, "gridcolor": _GRID, "ticklabelstandoff": 3}
            | self._y_axis(),
            **self._step_marks(),
        )
        traces = [self._trace(line) for line in reversed(self.lines)]  # the first is drawn on top
        return str(go.Figure(traces, layout).to_json())

    def _trace(self, line: Line) -> go.Scatter:
        values = [float(f"{value:.4g}") if math.isfinite(value) else None for value in line.values.tolist()]
        has_markers = len(values) - values.count(None) <= _MAX_MARKERS and not line.dashed
        # The page sets `text` to `hover_texts`, so that they are stored only once.
        place = "%{x:,} tokens" if self.tokens else "%{text}"
        return go.Scatter(
            x=self.tokens or None,
            y=values,
            meta=_wrapped(line.name),
            mode="lines+markers" if has_markers else "lines",
            connectgaps=True,
            line={
                "color": line.color,
                "width": 1.5 if has_markers else 1,
                "dash": "dash" if line.dashed else None,
            },
            marker={"size": 4},
            hovertemplate=f"<b>%{{y:,}}{self.unit}</b> %{{meta}}<br>{place}<extra></extra>",
        )

    def _x_axis(self) -> dict[str, Any]:
        if self.tokens:
            ticks = [self.tokens[index] for index in _spaced([math.log(each) for each in self.tokens])]
            labels = [f"{each:,}" for each in ticks]
            return {
                "type": "log",
                "title": "tokens",
                "tickvals": ticks,
                "ticktext": labels,
                "gridcolor": _GRID,
            }
        nights = self.history.nights
        last = len(nights) - 1
        ticks = sorted({round(third * last / 3) for third in range(4)})
        style = "%H:%M" if nights[0].started.date() == nights[-1].started.date() else "%b %d"
        labels = [nights[index].started.strftime(style) for index in ticks]
        return {
            "range": [-0.03 * last, 1.03 * last],
            "tickvals": ticks,
            "ticktext": labels,
            "showgrid": False,
        }

    def _y_axis(self) -> dict[str, Any]:
        values = np.concatenate([line.values for line in self.lines])
        low, high = (float(each(values[np.isfinite(values)])) for each in (np.min, np.max))
        axis = {"ticksuffix": self.unit, "tickformat": ",~r"}
        if self.unit == "%":
            return axis | {"range": [0, high * 1.08], "nticks": 5}
        if high < 2.5 * low:  # without the margin, a steady series would look erratic
            return axis | {"range": [low * 0.94, high * 1.06], "nticks": 5}
        powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
        digits = next(digits for ratio, digits in _LOG_TICKS.items() if high < ratio * low)
        return axis | {"type": "log", "tickvals": [digit * 10**power for power in powers for digit in digits]}

    def _step_marks(self) -> dict[str, list[dict[str, Any]]]:
        """A dashed line before the first night at each new level, labelled with the step's size."""
        steps = sorted(step for line in self.lines for step in line.steps)
        places = [{"x": step.night - 0.5, "color": _RED if step.ratio > 1 else _GREEN} for step in steps]
        return {
            "shapes": [
                {"type": "line", "x0": each["x"], "x1": each["x"], "yref": "paper", "y0": 0, "y1": 1}
                | {"line": {"color": each["color"], "width": 1, "dash": "dot"}}
                for each in places
            ],
            "annotations": [
                {"x": places[index]["x"], "y": 1, "yref": "paper", "yanchor": "bottom", "showarrow": False}
                | {"text": step_size(steps[index]), "font": {"color": places[index]["color"]}}
                for index in _spaced([step.night for step in steps], len(self.history.nights))
            ],
        }


def step_size(step: Step) -> str:
    return f"{step.ratio:.1f}x" if step.ratio >= 2 else f"{step.ratio - 1:+.0%}"


def hover_texts(history: History) -> list[str]:
    """The date and commit of each night, in plotly's markup."""
    return [f"{each.started:%Y-%m-%d %H:%M} UTC<br>{_wrapped(each.commit_line)}" for each in history.nights]


def latency_chart(series: Series, table: SpeedTable) -> Chart:
    """One night's time by token count, for each target of `table`."""
    lines = [
        Line(
            target,
            _target_color(series, target),
            np.array([table.median(tokens, target) for tokens in table.rows], float),
        )
        for target in table.targets
    ]
    lines.append(Line("roofline", _GREY, np.array(table.rooflines, float), dashed=True))
    return Chart(f"{table.name}: time by tokens", " µs", _measured(lines), series.history, list(table.rows))


def speed_charts(series: Series) -> dict[str, list[Chart]]:
    """By the name of the layer: a chart of times for each token count, and one of the leads."""
    rows = defaultdict(list)
    for row, config in sorted(enumerate(series.configs), key=lambda each: each[1].tokens):
        rows[layer_name(config)].append(row)
    charts = {}
    for layer, own in rows.items():
        charts[layer] = [time_chart(series, row) for row in own]
        names = [counted(series.configs[row].tokens, "token") for row in own]
        if leads := _measured([Line(names[at], _color(at), series.leads[row]) for at, row in enumerate(own)]):
            parity = Line("parity", _GREY, np.ones(len(series.history.nights)), dashed=True)
            charts[layer].append(Chart("Lead over the fastest peer", "x", [*leads, parity], series.history))
    return charts


def time_chart(series: Series, row: int, *, max_peers: int | None = None) -> Chart:
    """The times of the target and its peers, night by night.

    Args:
        series: Holds the times.
        row: The index of the config in `series.configs`.
        max_peers: Draw only so many, the fastest. A slow peer stretches the axis and flattens a step.
    """
    own = Line(series.history.target, _COLORS[0], series.times.values(row), series.times.steps(row))
    peers = [Line(peer, _target_color(series, peer), times[row]) for peer, times in series.peer_times.items()]
    lines = [own, *sorted(_measured(peers), key=lambda line: float(np.nanmedian(line.values)))[:max_peers]]
    title = counted(series.configs[row].tokens, "token")
    return Chart(title, " µs", lines, series.history, has_legend=len(lines) > 1)


def error_chart(history: History, title: str, errors: StepDetector, row: int) -> Chart:
    """The error ratio in one `row` of `errors`, night by night."""
    line = Line("of the budget", _COLORS[0], 100 * errors.values(row), errors.steps(row))
    return Chart(title, "%", _measured([line]), history, has_legend=False)


def accuracy_charts(series: Series) -> list[Chart]:
    """A chart for each format, and one for each benchmark config. Those with a recent step come first."""
    by_format = defaultdict(list)
    for row, (format, dtype) in enumerate(series.formats):
        color = _DTYPE_COLORS.get(dtype, _COLORS[3])
        by_format[format].append(
            Line(dtype, color, 100 * series.format_means[row], series.format_errors.steps(row))
        )
    charts = [Chart(format, "%", _measured(lines), series.history) for format, lines in by_format.items()]
    charts.sort(key=lambda chart: -sum(np.isfinite(line.values).sum() for line in chart.lines))
    charts += [
        error_chart(series.history, str(config), series.config_errors, row)
        for row, config in enumerate(series.configs)
    ]
    return sorted((chart for chart in charts if chart.lines), key=lambda chart: not chart.has_recent_step)


def _color(index: int) -> str:
    return _COLORS[index % len(_COLORS)]


def _target_color(series: Series, target: str) -> str:
    """The same in every chart."""
    targets = [series.history.target, *series.other_times]
    return _color(targets.index(target)) if target in targets else _GREY


def _measured(lines: Sequence[Line]) -> list[Line]:
    return [line for line in lines if np.isfinite(line.values).any()]


def _spaced(positions: Sequence[float], axis_length: float = 0) -> list[int]:
    """The indexes of those ascending positions that have room for a label. Later ones are preferred."""
    kept: list[int] = []
    for index in reversed(range(len(positions))):
        spacing = _LABEL_SPACING * (axis_length or positions[-1] - positions[0])
        if not kept or positions[kept[-1]] - positions[index] >= spacing:
            kept.append(index)
    return kept[::-1]


def _wrapped(words: str) -> str:
    """Escaped, since plotly reads tags and links in a label."""
    return "<br>".join(html.escape(line, quote=False) for line in textwrap.wrap(words, 32, max_lines=3))
