"""report.html: one run on one page that opens offline."""

from collections.abc import Sequence

import jinja2
import msgspec
import pandas as pd

from moehunt.reports import text
from moehunt.reports.run import Run


def run_html(run: Run) -> str:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("moehunt.reports"), autoescape=True, undefined=jinja2.StrictUndefined
    )
    return templates.get_template("run.html.jinja").render(
        run=run, text=text, accuracy=_accuracy(run), coverage=_coverage(run)
    )


def _frame(rows: Sequence[msgspec.Struct]) -> pd.DataFrame:
    return pd.DataFrame(msgspec.to_builtins(rows))


def _accuracy(run: Run) -> pd.DataFrame:
    """The worst share of the budget by format and dtype; NaN where no case passed."""
    passed = _frame([path for path in run.paths if path.judged > path.failed])
    if passed.empty:
        return passed
    passed["weights"] = (passed["format"] + " " + passed["input_quant"].fillna("")).str.strip()
    return passed.pivot_table(index="weights", columns="dtype", values="worst_share", aggfunc="max")


def _coverage(run: Run) -> list[tuple[str, list[dict[object, object]]]]:
    if not run.options:
        return []
    return [
        (str(name), list(map(dict, rows.to_dict("records"))))
        for name, rows in _frame(run.options).groupby("option", sort=False)
    ]
