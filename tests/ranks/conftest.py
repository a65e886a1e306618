import pytest
from support import SMALL, function

from moehunt.harness.execute.builders import target_of
from moehunt.harness.execute.check import CaseRunner
from moehunt.harness.execute.ranks.group import Groups
from moehunt.harness.jobs import CheckJob

TWO = SMALL.replace(routing="given", ep_size=2, rank_tokens="equal")


class Ranks:
    """Judges cases on the CPU. All of its functions share one set of processes."""

    def __init__(self, functions):
        functions = [
            function("moe", *each, file="all_to_all.py") if isinstance(each, list) else each
            for each in functions
        ]
        self.groups = Groups(lambda: functions, "cpu", 0)
        targets = [target_of(each, "cpu", self.groups, index) for index, each in enumerate(functions)]
        self._runner = CaseRunner(targets, "cpu")

    def __call__(self, index=0, case=TWO, **fields):
        return self._runner.run(CheckJob(case.replace(**fields), index, explain=True))


@pytest.fixture(scope="module")
def ranks():
    """Makes a `Ranks` of functions, or of lists of edits to the plain all-to-all layer."""
    made = []
    yield lambda *functions: made.append(Ranks(functions)) or made[-1]
    for each in made:
        each.groups.close()
