"""What a finding is said to need, and which later failures it stands for."""

from concurrent.futures import Future
from types import SimpleNamespace

import pytest

from moehunt.cases.case import DEFAULTS, Case
from moehunt.cases.search.space import Space
from moehunt.harness.hunt.triage.conditions import Need
from moehunt.harness.hunt.triage.dedupe import Shape
from moehunt.harness.hunt.triage.triage import Triage
from moehunt.harness.jobs import CheckJob, Verdict
from moehunt.reports.records.findings import Failure
from moehunt.reports.records.known import KnownFinding
from moehunt.reports.records.run import Counts

WRONG = Failure(check="budget", kind="wrong result", summary="the output is outside its error budget")
TINY = Case(tokens=1, experts=1, top_k=1, hidden=1, intermediate=1)
LARGE = Case(tokens=4096, experts=4, top_k=2, hidden=2048, intermediate=1024)
SPACE = Space({name: (value,) for name, value in DEFAULTS.items()} | {"dtype": ("fp32", "fp16")})


class Failing:
    """A pool whose target is wrong on the cases that `fails` picks."""

    size = 1

    def __init__(self, fails):
        self.fails = fails

    def submit(self, request, **_):
        verdict = Verdict("failed", WRONG) if self.fails(request.case) else Verdict("passed")
        future = Future()
        future.set_result(SimpleNamespace(request=request, verdict=verdict, earlier=()))
        return future

    def result(self, case):
        return self.submit(CheckJob(case, 0)).result()


def triage_of(pool):
    return Triage(pool, [SPACE], Counts(), lambda finding: finding, lambda finding: None)


@pytest.mark.parametrize(
    ("fails", "need"),
    [
        (lambda case: case.dtype == "fp32", "dtype=fp32; passes with fp16"),
        (
            lambda case: case.dtype == "fp32" or case.hidden < 16,
            "dtype=fp32; passes with fp16, but only in a larger case",
        ),
    ],
    ids=["one bug", "two bugs"],
)
def test_a_finding_does_not_say_that_its_case_passes_where_it_fails(fails, need):
    pool = Failing(fails)
    triage = triage_of(pool)
    triage.add(pool.result(TINY))
    assert [finding.needs for finding in triage.findings.values()] == [(need,)]


def test_a_known_finding_that_is_too_large_to_study_excuses_only_large_cases():
    pool = Failing(lambda case: True)
    triage = triage_of(pool)
    triage.add_known(pool.result(LARGE), KnownFinding(id="race", reason="r", case=LARGE, failure=WRONG))
    triage.add(pool.result(LARGE.replace(tokens=8192)))
    assert [finding.occurrences for finding in triage.findings.values()] == [2]
    triage.add(pool.result(TINY))
    assert [finding.known for finding in triage.findings.values()] == ["r", None]


@pytest.mark.parametrize("known", [False, True])
def test_a_known_wrong_value_excuses_no_crash_that_needs_the_same_option(known):
    needs, crash = [Need("renormalize", True, (), (False,))], Failure(check="crash", kind="crash", summary="")
    earlier = Shape("F-1", WRONG, TINY, frozenset([0]), needs, known=known)
    assert earlier.is_same_bug(Shape("", crash, TINY, frozenset([0]), needs)) is not known
