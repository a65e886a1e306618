"""report.html: one run on one page that opens offline."""

import re
from collections.abc import Iterator
from functools import cache
from itertools import groupby

import jinja2
from markupsafe import Markup, escape

from moehunt.reports.records.findings import ERROR_LEVELS, ErrorMap
from moehunt.reports.records.run import Run
from moehunt.reports.render import backends, tables, text
from moehunt.reports.render.coverage import coverage_rows
from moehunt.reports.render.timing_text import slowdown_text
from moehunt.reports.speed import change

# A word with a digit in it, and its unit.
_NUMBER = re.compile(r"((?<!\S)(?:\+- )?\S*\d\S*(?: (?:µs|us|s|UTC)\b)?)")


def run_html(run: Run) -> str:
    return render("run.html.jinja", run=run)


def render(template: str, **values: object) -> str:
    """Fills a template. Every value is escaped, so a target's name or a commit's subject stays text.

    Args:
        template: The name of a file in `reports/templates`.
        values: Its variables.
    """
    return _templates().get_template(template).render(values)


@cache  # a run rewrites its page with each finding, and compiling the templates is most of that work
def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("moehunt.reports"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    templates.globals |= {
        "backends": backends,
        "text": text,
        "tables": tables,
        "ERROR_LEVELS": ERROR_LEVELS,
        "change": change,
        "coverage_rows": coverage_rows,
        "slowdown_text": slowdown_text,
        "stripes": _stripes,
        "summary": _summary,
    }
    templates.filters |= {
        "percent": _percent,
        "microseconds": _microseconds,
        "whole_numbers": _whole_numbers,
        "breakable": _breakable,
    }
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    return templates


def _summary(run: Run) -> list[str]:
    """Without the lines on coverage and refusals, which a page shows in full."""
    return [text.status_line(run), *text.unchecked_lines(run), *text.remarks(run)]


def _whole_numbers(words: str) -> Markup:
    """Keeps a browser from breaking a line inside 8.1e-08 or 2026-01-31, or before a unit."""
    return Markup().join(
        Markup('<span class="whole">{}</span>').format(part)
        if index % 2 and re.search("[-+/ ]", part)
        else part
        for index, part in enumerate(_NUMBER.split(words))
    )


def _breakable(name: str) -> Markup:
    """Lets a browser wrap a long identifier or path at its separators."""
    return Markup("<wbr>").join(re.split("(?<=[_/:.])", name)) if len(name) > 14 else escape(name)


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
