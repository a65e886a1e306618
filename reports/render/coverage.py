"""The coverage table: what a hunt showed about each value of each option."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Literal, NamedTuple

from moehunt.cases.case import DEFAULTS
from moehunt.cases.fields import flatten
from moehunt.reports.records.findings import Finding
from moehunt.reports.records.run import OptionResult

Status = Literal["default", "covered", "failed", "no effect shown", "not tried"]


class ValueCoverage(NamedTuple):
    option: str
    value: str
    judged: int
    status: Status
    findings: Sequence[str] = ()  # the ids of those that involve this value


def coverage_rows(
    options: Sequence[OptionResult], findings: Sequence[Finding], judged: int
) -> list[ValueCoverage]:
    """A row for each recorded value, after one for the option's default if any case had that.

    Args:
        options: As a run records them. A run records no default, so that gets the remaining cases.
        findings: Those of the same runs.
        judged: How many cases those runs judged.
    """
    by_option = defaultdict(list)
    for each in options:
        by_option[each.option].append(each)
    rows = []
    for option, results in by_option.items():
        default, remaining = str(DEFAULTS.get(option)), judged - sum(each.judged for each in results)
        if option in DEFAULTS and remaining > 0 and all(each.value != default for each in results):
            rows.append(ValueCoverage(option, default, remaining, "default"))
        for each in results:
            ids = [finding.id for finding in findings if _involves(finding, each)]
            rows.append(
                ValueCoverage(option, each.value, each.judged, "failed" if ids else _status(each), ids)
            )
    return rows


def _status(result: OptionResult) -> Status:
    if result.covered:
        return "covered"
    return "no effect shown" if result.judged else "not tried"


def _involves(finding: Finding, result: OptionResult) -> bool:
    """Whether the finding depends on this value, or is all that is known about it."""
    in_case = str(flatten(finding.case).get(result.option)) == result.value
    if in_case and not result.judged:  # only a probe had it, such as the shrunk case
        return True
    kind, _, ignored = finding.failure.mistake_code.partition(":")
    if kind == "ignored" and result.option in ignored.split("+") and result.judged and not result.covered:
        return True
    for need in finding.needs:  # as in "swiglu_limit=0.5 or 1.5; passes with None"
        name, *failing = re.split("[ =]", need.partition(";")[0])
        if name == result.option and (in_case or result.value in failing):
            return True
    return False
