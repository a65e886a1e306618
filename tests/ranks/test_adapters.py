"""Megatron's and transformers' expert parallelism: each function passes, and fails as is known."""

import pytest

from moehunt.harness.hunt.baseline import SHIPPED
from moehunt.harness.targets.resolve import import_target
from moehunt.reports.records.known import load_known

SIZES = {"hidden": 16, "intermediate": 16, "backward": True}
CASES = {
    "megatron-ranks": [(0, {"rank_tokens": "first_empty", "rank_load": "last_idle"}), (1, {})],
    "transformers-ranks": [
        (0, {"rank_tokens": "first_empty", "knobs": {"experts_implementation": "grouped_mm"}}),
        (1, {"rank_tokens": "uneven", "knobs": {"ep_implementation": "all_reduce"}}),
        (1, {"rank_load": "last_idle", "knobs": {"ep_implementation": "all_to_all"}}),
    ],
}


@pytest.mark.parametrize("target", CASES)
def test_each_function_passes_and_the_known_findings_still_fail(ranks, target):
    functions = import_target(target)
    judge, names = ranks(*functions), [each.__name__ for each in functions]
    for index, fields in CASES[target]:
        verdict = judge(index, **SIZES, **fields)
        assert verdict.outcome == "passed", verdict
    knowns = load_known(SHIPPED[f"{target}.known.json"])
    for known in sorted(knowns, key=lambda each: each.failure.check == "hang"):
        judge.groups.timeout = 5 if known.failure.check == "hang" else judge.groups.timeout
        failure = judge(names.index(known.extent.functions[0]), known.case).failure
        assert (failure.code, failure.stage) == (known.failure.code, known.failure.stage)
