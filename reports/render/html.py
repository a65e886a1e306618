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
    """Fills a template. Every value is escaped, so a target's name or a commit's subject stays text.

    Args:
        template: The name of a file in `reports/templates`.
        values: Its variables.
    """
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
    """The row, first column, width and level of each horizontal stretch of one level over the budget."""
    for row, levels in enumerate(errors.rows):
        column = 0
        for level, equal in groupby(levels):
            width = len(list(equal))
            if level != "0":
                yield row, column, width, level
            column += width


def _percent(ratio: float) -> str:
    return f"{ratio:.1%}" if ratio < 0.0995 else f"{ratio:.0%}"


def _microseconds(time: float | None) -> str:
    return "-" if not time else f"{time:,.1f}" if time < 1000 else f"{time:,.0f}"
