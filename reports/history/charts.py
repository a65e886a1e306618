"""The numbers behind each chart of the nightly page. `charts.js.jinja` draws them."""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np

from moehunt.reports.history.noise import Floats
from moehunt.reports.history.series import Series
from moehunt.reports.history.steps import RECENT, Signals
from moehunt.reports.render.tables import Layer, layer_name
from moehunt.reports.render.text import counted

_COLORS = {"bf16": 0, "fp16": 1, "fp32": 2}


@dataclass(frozen=True)
class Chart:
    title: str
    unit: str
    lines: list[dict[str, Any]]
    tokens: list[int] | None = None  # the x axis, if it is not the nights
    stepped: bool = False  # lately

    @property
    def data(self) -> dict[str, Any]:
        return {"unit": self.unit, "lines": self.lines, "tokens": self.tokens}


def latency_chart(layer: Layer) -> Chart:
    times = {target: [layer.median(tokens, target) for tokens in layer.rows] for target in layer.targets}
    lines = [
        {"name": name, "color": None if name == "floor" else color, "values": _short(np.array(values, float))}
        for color, (name, values) in enumerate([*times.items(), ("floor", layer.floors)])
        if any(values)
    ]
    return Chart(f"{layer.name}: time by tokens", "µs", lines, list(layer.rows))


def time_charts(series: Series) -> dict[str, list[Chart]]:
    """By layer, a chart for each number of tokens."""
    charts = defaultdict(list)
    for row, cell in sorted(enumerate(series.cells), key=lambda each: each[1].tokens):
        charts[layer_name(cell.shape, cell.format, cell.routing)].append(time_chart(series, row))
    return dict(charts)


def time_chart(series: Series, row: int) -> Chart:
    line = _line(series.track.target, 0, series.times.values(row), series.times, row)
    return _over_time(counted(series.cells[row].tokens, "token"), "µs", [line])


def error_chart(name: str, errors: Signals, row: int) -> Chart:
    return _over_time(name, "%", [_line("of the budget", 0, errors.values(row), errors, row, 100)])


def accuracy_charts(series: Series) -> list[Chart]:
    """A chart for each format and for each timed cell: those with a recent step first."""
    formats = defaultdict(list)
    for row, (weights, dtype) in enumerate(series.paths):
        shares = series.path_shares[row]
        formats[weights].append(_line(dtype, _COLORS.get(dtype, 3), shares, series.path_errors, row, 100))
    charts = [_over_time(weights, "%", lines) for weights, lines in formats.items()]
    charts.sort(key=lambda chart: -sum(value is not None for line in chart.lines for value in line["values"]))
    charts += [error_chart(str(cell), series.cell_errors, row) for row, cell in enumerate(series.cells)]
    return sorted(charts, key=lambda chart: not chart.stepped)


def _line(
    name: str, color: int, values: Floats, signals: Signals, row: int, times: int = 1
) -> dict[str, Any]:
    steps = [(step.night, round(step.ratio, 3)) for step in signals.steps(row)]
    return {"name": name, "color": color, "values": _short(times * values), "steps": steps}


def _over_time(title: str, unit: str, lines: list[dict[str, Any]]) -> Chart:
    stepped = any(night >= len(line["values"]) - RECENT for line in lines for night, _ in line["steps"])
    return Chart(title, unit, lines, stepped=stepped)


def _short(values: Floats) -> list[float | None]:
    return [float(f"{value:.4g}") if math.isfinite(value) else None for value in values.tolist()]
