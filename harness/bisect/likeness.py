"""Whether a revision shows the failure that is followed, or another."""

import math
import re

from moehunt.harness.hunt.triage.attempts import VALUES, symptom_of
from moehunt.reports.records.findings import Failure

_OVER_BUDGET = re.compile(r"([\d,.e+]+)x over budget")


def is_same_failure(followed: Failure, failure: Failure, size: float | None = None) -> bool:
    """Across revisions, in which a bug's line may move. `size`: how far over budget it always is."""
    if followed.check == failure.check == "exception":
        message, other = (symptom_of(each)[1].removeprefix(each.site) for each in (followed, failure))
        return followed.site == failure.site or message == other
    if symptom_of(followed) != symptom_of(failure):
        return False
    if symptom_of(followed) != VALUES or followed.mistake_code:
        return followed.mistake_code == failure.mistake_code
    # Only its size tells one unexplained error from another. Other roundings move it by two budgets at most.
    return size is None or math.isclose(times_over_budget(failure) or math.inf, size, rel_tol=0.1, abs_tol=2)


def times_over_budget(failure: Failure) -> float | None:
    found = _OVER_BUDGET.match(failure.evidence)
    return float(found[1].replace(",", "")) if found else None
