"""A peer is timed at its fastest tactic, and that tactic's output is the one that is judged."""

from itertools import product

import pytest

from moehunt.cases.benchmarks import parse_cell
from moehunt.harness.adapters.autotuning import requested_tactic
from moehunt.harness.adapters.torch.grouped_mm import grouped_mm
from moehunt.harness.execute.timing import verify
from moehunt.harness.execute.timing.tactics import covering, fastest
from moehunt.harness.execute.timing.workloads import LayerWeights, TimedTarget
from moehunt.harness.judge.raised import Failed
from moehunt.harness.targets.target import make_target

FAMILIES = [[[5, 3, 4], [9, 7]], [[8, 6], [6, 2, 1, 3]]]
CELL = parse_cell("4x2x32x32:bf16:3:even")


def test_the_search_finds_what_trying_every_combination_would():
    tried = []
    best = fastest(FAMILIES, lambda tactic: tried.append(tactic) or sum(tactic))
    assert best == min((each for family in FAMILIES for each in product(*family)), key=sum)
    assert len(tried) == len(set(tried)) == 4 + 5


def test_every_configuration_is_compiled_before_the_search():
    assert list(covering(FAMILIES)) == [(5, 9), (3, 7), (4, 7), (8, 6), (6, 2), (6, 1), (6, 3)]


@pytest.mark.parametrize("wrong", [None, (5, 9), (6, 1)])
def test_the_fastest_tactic_is_judged_and_timed(wrong, monkeypatch):
    used = []

    def layer(hidden_states, w1, w2, router_logits, top_k, renormalize):
        used.append(tactic := requested_tactic(lambda: FAMILIES))
        output = grouped_mm(hidden_states, w1, w2, router_logits, top_k, renormalize)
        return output * 2 if tactic and tactic == wrong else output

    class Trial:
        def __init__(self, calls):
            calls[0]()

        def sample(self):
            return sum(used[-1])

    monkeypatch.setattr(verify, "EagerTimer", Trial)
    target = TimedTarget([make_target(layer, gpu=False)], "cpu")
    preparation = verify.Preparation(LayerWeights(CELL.layer, "cpu"), CELL)
    preparation.first_call(target)
    assert (used[-1], preparation.compile_tactics(target)) == (None, True)
    preparation.tune(target)
    if wrong == (6, 1):
        with pytest.raises(Failed, match="outside its error budget"):
            preparation.verify(target)
        return
    used.clear()
    verified = preparation.verify(target)
    verified.sample()
    assert {verified.tactic, *used} == {(6, 1)}
    assert requested_tactic(list) is None
