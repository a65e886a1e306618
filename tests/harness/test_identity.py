"""A finding's conditions, which later failures it stands for, and its identity across releases."""

import json
from concurrent.futures import Future
from pathlib import Path
from types import SimpleNamespace

import pytest

from moehunt.cases.case import DEFAULTS, Case
from moehunt.cases.search.space import Space
from moehunt.harness.hunt.tasks import adapted, supporting_functions
from moehunt.harness.hunt.triage.conditions import Condition
from moehunt.harness.hunt.triage.dedupe import FailureSignature
from moehunt.harness.hunt.triage.triage import Triage
from moehunt.harness.jobs import CheckJob, Verdict
from moehunt.harness.ops.layer.op import LayerOp
from moehunt.reports.records.findings import CaseFile, Failure
from moehunt.reports.records.known import KnownFinding
from moehunt.reports.records.migration import mistake_code_of_v1
from moehunt.reports.records.run import Counts

WRONG = Failure(check="budget", kind="wrong result", summary="the output is outside its error budget")
TINY = Case(tokens=1, experts=1, top_k=1, hidden=1, intermediate=1)
LARGE = Case(tokens=4096, experts=4, top_k=2, hidden=2048, intermediate=1024)
SPACE = Space({name: (value,) for name, value in DEFAULTS.items()} | {"dtype": ("fp32", "fp16")})


class FakePool:
    """A pool whose target is wrong on the cases that `fails` picks."""

    size = 1

    def __init__(self, fails):
        self.fails = fails

    def submit(self, job, **_):
        verdict = Verdict("failed", WRONG) if self.fails(job.case) else Verdict("passed")
        future = Future()
        future.set_result(SimpleNamespace(job=job, verdict=verdict, earlier=()))
        return future

    def result(self, case):
        return self.submit(CheckJob(case, 0)).result()


def triage_of(pool):
    return Triage(pool, [SPACE], Counts(), lambda finding: finding, lambda event: None, lambda result: True)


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
    pool = FakePool(fails)
    triage = triage_of(pool)
    triage.add(pool.result(TINY))
    assert [finding.needs for finding in triage.findings.values()] == [(need,)]


def test_a_known_finding_that_is_too_large_to_vary_excuses_only_large_cases():
    pool = FakePool(lambda case: True)
    triage = triage_of(pool)
    triage.add_known(pool.result(LARGE), KnownFinding(id="race", reason="r", case=LARGE, failure=WRONG))
    triage.add(pool.result(LARGE.replace(tokens=8192)))
    assert [finding.occurrences for finding in triage.findings.values()] == [2]
    triage.add(pool.result(TINY))
    assert [finding.known for finding in triage.findings.values()] == ["r", None]


@pytest.mark.parametrize("known", [False, True])
def test_a_known_wrong_value_excuses_no_crash_that_needs_the_same_option(known):
    needs, crash = (
        [Condition("renormalize", True, (), (False,))],
        Failure(check="crash", kind="crash", summary=""),
    )
    earlier = FailureSignature("F-1", WRONG, TINY, frozenset([0]), needs, known=known)
    assert earlier.is_same_bug(FailureSignature("", crash, TINY, frozenset([0]), needs)) is not known


def test_a_shipped_case_is_never_adapted_to_another_op():
    router = Space({"op": ("router",)})
    for space, case in ((router, TINY), (SPACE, TINY.replace(op="router"))):
        assert adapted([space], CaseFile(case=case)).case == case
        assert supporting_functions([space], case) == []
    assert supporting_functions([SPACE, router], TINY.replace(op="router")) == [1]


def test_every_mistake_of_the_first_release_migrates_to_the_code_that_the_judge_gives_it():
    """The file has cases that between them show every mistake, with that release's sentences in order."""
    for row in json.loads((Path(__file__).parent / "v1_mistakes.json").read_text()):
        stored = {
            Failure(check="budget", kind="", summary="", mistake=each).code: each for each in row["mistakes"]
        }
        today = [each.code for each in LayerOp.generate(Case(**row["case"]), "cpu").mistakes()]
        assert len(stored) == len(row["mistakes"]) and stored.keys() <= set(today)
        # No two codes are swapped: an ignored option is named in its sentence, and the rest come in order.
        ignored = {code for code, sentence in stored.items() if code == f"ignored:{sentence.split()[0]}"}
        others = [code for code in stored if code not in ignored]
        assert [code for code in today if code in others] == others


def test_a_sentence_that_no_release_wrote_matches_only_itself():
    assert mistake_code_of_v1("the clamp has no effect") == "the clamp has no effect"
