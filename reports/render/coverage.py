"""The coverage table: what a hunt showed about each value of each option."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Literal, NamedTuple

from moehunt.cases.case import DEFAULTS
from moehunt.cases.fields import flatten
from moehunt.reports.records.findings import Finding
from moehunt.reports.records.run import OptionResult

Status = Literal["default", "covered", "failed", "no effect shown", "not tried", "outside --only"]


class ValueCoverage(NamedTuple):
    option: str
    value: str
    judged: int
    status: Status
    findings: Sequence[str] = ()  # the ids of those that involve this value
    failed: int | None = None  # of the judged cases; None: the run did not count them


def coverage_rows(
    options: Sequence[OptionResult], findings: Sequence[Finding], judged: int
) -> list[ValueCoverage]:
    """A row for each value of each option.

    Args:
        options: As a run records them. Older runs record no default, so that gets the remaining cases.
        findings: Those of the same runs.
        judged: How many cases those runs judged.
    """
    by_option = defaultdict(list)
    for each in options:
        by_option[each.option].append(each)
    rows = []
    for option, results in by_option.items():
        default, remaining = str(DEFAULTS.get(option)), judged - sum(each.judged for each in results)
        lacks_default = all(each.failed is None and each.value != default for each in results)
        if option in DEFAULTS and remaining > 0 and lacks_default:
            rows.append(ValueCoverage(option, default, remaining, "default"))
        for each in results:
            ids = [finding.id for finding in findings if _involves(finding, each)]
            status = "failed" if ids else _status(each)
            rows.append(ValueCoverage(option, each.value, each.judged, status, ids, each.failed))
    return rows


def _is_default(result: OptionResult) -> bool:
    return result.option in DEFAULTS and result.value == str(DEFAULTS[result.option])


def _status(result: OptionResult) -> Status:
    if result.covered:  # no dtype is neutral, although a case file may leave one out
        return "default" if _is_default(result) and not result.option.endswith("dtype") else "covered"
    if result.failed:
        return "failed"
    if result.judged:
        return "no effect shown"
    return "outside --only" if result.excluded else "not tried"


def _involves(finding: Finding, result: OptionResult) -> bool:
    """Whether the finding depends on this value, or is all that is known about it."""
    in_case = str(flatten(finding.case).get(result.option)) == result.value
    if in_case and not result.judged and not result.excluded:  # only a probe had it, such as the shrunk case
        return True
    kind, _, ignored = finding.failure.mistake_code.partition(":")
    may_have_failed = result.judged and not result.covered if result.failed is None else result.failed
    if (
        kind == "ignored"
        and result.option in ignored.split("+")
        and may_have_failed
        and not _is_default(result)
    ):
        return True
    for need in finding.needs:  # as in "swiglu_limit=0.5 or 1.5; passes with None"
        name, *failing = re.split("[ =]", need.partition(";")[0])
        if name == result.option and (in_case or result.value in failing):
            return True
    return False
