"""The table of format by backend, for a target with a knob called `backend`."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from moehunt.reports.records.run import BackendResult

_ANY = ("auto", "None")  # the knob's values that leave the choice to the target


class BackendTable(NamedTuple):
    backends: list[str]
    rows: dict[str, list[BackendResult | None]]  # by format; None: no case was drawn


def _format(result: BackendResult) -> str:
    return f"{result.format} {result.input_quant or ''}".strip()


def table(results: Sequence[BackendResult]) -> BackendTable:
    cells = {(_format(each), each.backend): each for each in results}
    backends = sorted({each.backend for each in results}, key=lambda name: (name not in _ANY, name))
    formats = sorted(set(map(_format, results)), key=lambda name: (name != "unquantized", name))
    return BackendTable(backends, {row: [cells.get((row, name)) for name in backends] for row in formats})


def _counts(cell: BackendResult) -> dict[str, int]:
    counts = {"failed": cell.failed, "passed": cell.passed, "refused": cell.refused, "not run": cell.not_run}
    return {outcome: count for outcome, count in counts.items() if count}


def outcomes(cell: BackendResult) -> list[str]:
    return [f"{count:,} {outcome}" for outcome, count in _counts(cell).items()]


def others_used(cell: BackendResult) -> list[str]:
    """The backends that ran its cases, apart from the one that was asked for."""
    return sorted(cell.used.keys() - {cell.backend})


def table_lines(results: Sequence[BackendResult]) -> list[str]:
    """For a terminal, with each outcome as its initial."""
    if not results:
        return []
    backends, rows = table(results)
    grid = [["format", *backends], *([name, *map(_short, cells)] for name, cells in rows.items())]
    widths = [max(map(len, column)) for column in zip(*grid, strict=True)]
    lines = ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in grid]
    return ["cases by format and backend (F failed, p passed, r refused, n not run):", *lines]


def _short(cell: BackendResult | None) -> str:
    if cell is None:
        return "-"
    counts = " ".join(f"{count}{name[0].replace('f', 'F')}" for name, count in _counts(cell).items())
    return f"{counts} ({', '.join(others_used(cell))})" if others_used(cell) else counts


def switches(results: Sequence[BackendResult]) -> Iterator[str]:
    """A line for each backend that was asked for by name, and that another replaced without an error."""
    formats: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    for cell in results:
        for used in () if cell.backend in _ANY else others_used(cell):
            formats[cell.backend, used][_format(cell)] += cell.used[used]
    for (asked, used), counts in sorted(formats.items()):
        names = ", ".join(sorted(counts))
        yield f"backend={asked} silently ran {used} in {counts.total():,} of its cases: {names}"
