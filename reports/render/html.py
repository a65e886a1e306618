"""report.html: one run on one page that opens offline."""

from collections.abc import Iterator
from itertools import groupby

import jinja2

from moehunt.reports.records.findings import ERROR_LEVELS, ErrorMap
from moehunt.reports.records.run import Run
from moehunt.reports.render import tables, text


def run_html(run: Run) -> str:
    return render("run.html.jinja", run=run)


def render(template: str, **values: object) -> str:
    """Every value is escaped, so what a target or a commit says stays text."""
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("moehunt.reports"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    templates.globals |= {"text": text, "tables": tables, "ERROR_LEVELS": ERROR_LEVELS, "stripes": _stripes}
    templates.filters |= {"percent": _percent, "microseconds": _microseconds}
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    return templates.get_template(template).render(values)


def _stripes(errors: ErrorMap) -> Iterator[tuple[int, int, int, str]]:
    """The row, first column, width and level of each run of equal cells that are over budget."""
    for row, cells in enumerate(errors.rows):
        column = 0
        for level, equal in groupby(cells):
            width = len(list(equal))
            if level != "0":
                yield row, column, width, level
            column += width


def _percent(share: float) -> str:
    return f"{share:.1%}" if share < 0.0995 else f"{share:.0%}"


def _microseconds(time: float | None) -> str:
    return "-" if not time else f"{time:,.1f}" if time < 1000 else f"{time:,.0f}"
