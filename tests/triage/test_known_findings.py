"""What a known finding excuses, and when it counts as fixed."""

import json
import os
import random
from pathlib import Path

import pytest
from msgspec.structs import replace
from support import SMALL, function, moehunt

from moehunt.cases.case import Case
from moehunt.harness.hunt.baseline import Baseline
from moehunt.harness.hunt.engine import Limits
from moehunt.harness.hunt.replay import worst_verdict
from moehunt.harness.hunt.tasks import Task
from moehunt.harness.hunt.triage.attempts import Attempt, Clock
from moehunt.harness.hunt.triage.known import KnownBugs
from moehunt.harness.jobs import CheckJob
from moehunt.harness.ops.layer.op import LayerOp
from moehunt.reports.folder import finding_path
from moehunt.reports.records.extent import Condition, Extent
from moehunt.reports.records.findings import Failure, load_case, save_finding
from moehunt.reports.records.known import KnownFinding
from moehunt.reports.records.migration import mistake_code_of_v1

from .local_hunts import ACTIVATIONS, EFFECTS, PLAIN, TRIGGERS, LocalPool, engine_for, layer_with, showing

PAIRS = int(os.environ.get("MOEHUNT_FAULT_PAIRS", "1"))  # each takes a few seconds


def can_be_told_apart(first, second):
    """Where the first's trigger holds too, the second must be worse or of another kind."""
    (trigger, effect), (other_trigger, other_effect) = first, second
    if trigger not in ("always", "fp32", other_trigger) or (trigger, other_trigger) == ("fp32", "fp16"):
        return True
    hides = {"raises": EFFECTS, "NaN": EFFECTS.keys() - {"raises"}, "zeros": ("5%", "30%", "zeros", "race")}
    hides |= {"race": ("race",), "30%": ("5%",)}
    return other_effect not in hides.get(effect, ())


@pytest.mark.parametrize("seed", sorted({*range(PAIRS), 26}))  # 26: a size between those that were tried
def test_of_two_random_faults_the_accepted_one_never_hides_the_other(hunts, seed):
    rng = random.Random(seed)
    faults = [(trigger, effect) for trigger in TRIGGERS for effect in EFFECTS]
    first = rng.choice([each for each in faults if each != ("always", "raises")])
    second = rng.choice([each for each in faults if each != first and can_be_told_apart(first, each)])
    hunts.accept(layer_with(first), *showing(first[0]))
    others = [case for trigger in TRIGGERS for case in showing(trigger, first[0], seed=seed)[:1]]
    assert hunts.run(layer_with(first), *others).new_findings == [], first
    run = hunts.run(layer_with(first, second), *showing(second[0], seed=seed))
    assert run.new_findings, (first, second)
    assert hunts.known[0].id not in [each.id for each in run.new_findings]


@pytest.mark.parametrize("first_release", [False, True])
@pytest.mark.parametrize(
    ("accepted", "case", "wider"),
    [
        (("gelu", "30%"), PLAIN.replace(activation="gelu"), ("always", "30%")),
        (("empty", "raises"), PLAIN.replace(tokens=0), ("always", "raises")),
        (("long", "zeros"), PLAIN.replace(tokens=50), ("longer", "zeros")),
        (("fp16", "NaN"), PLAIN.replace(dtype="fp16"), ("always", "NaN")),
    ],
    ids=["option", "exception", "size", "dtype"],
)
def test_a_known_finding_that_spreads_is_new(hunts, accepted, case, wider, first_release):
    hunts.accept(layer_with(accepted), case, first_release=first_release)
    same = hunts.run(layer_with(accepted), case.replace(seed=5, hidden=24))
    assert (same.new_findings, same.rechecks[0].outcome, same.findings[0].occurrences) == ([], "failed", 2)
    assert len(hunts.run(layer_with(wider)).new_findings) == 1


def test_a_shipped_exception_is_excused_only_under_its_conditions(hunts, monkeypatch):
    monkeypatch.setattr("moehunt.harness.hunt.triage.known.is_shipped", lambda known: True)
    hunts.accept(layer_with(("fp16", "raises")), PLAIN.replace(dtype="fp16"))
    both = layer_with(("fp16", "raises"), ("gelu", "raises"))
    assert hunts.run(both, PLAIN.replace(dtype="fp16", tokens=9)).new_findings == []
    assert len(hunts.run(both, PLAIN.replace(activation="gelu")).new_findings) == 1


@pytest.mark.parametrize(("now", "new"), [("zeros", 0), ("raises", 1)])
def test_a_shipped_nan_may_be_a_number_elsewhere(hunts, monkeypatch, now, new):
    monkeypatch.setattr("moehunt.harness.hunt.triage.known.is_shipped", lambda known: True)
    hunts.accept(layer_with(("fp16", "NaN")), PLAIN.replace(dtype="fp16"))
    assert len(hunts.run(layer_with(("fp16", now))).new_findings) == new
    assert hunts.run(layer_with(("always", "zeros")), PLAIN).new_findings


def test_a_known_findings_case_may_fail_as_a_later_known_finding_does(hunts):
    """One defect may have an entry for each device."""
    hunts.accept(layer_with(("fp16", "NaN")), PLAIN.replace(dtype="fp16"))
    elsewhere, hunts.known = hunts.known, ()
    hunts.accept(here := layer_with(("fp16", "raises")), PLAIN.replace(dtype="fp16"))
    hunts.known = elsewhere + hunts.known
    run = hunts.run(here)
    assert (run.new_findings, [each.outcome for each in run.rechecks]) == ([], ["failed_otherwise", "failed"])


def is_excused(monkeypatch, target, own, conditions, case):
    """Whether a shipped entry for the failure on `own`, with these `conditions`, excuses that on `case`."""
    monkeypatch.setattr("moehunt.harness.hunt.triage.known.is_shipped", lambda known: True)
    pool = LocalPool(target)
    clock, spaces = Clock(pool), [pool.info.signatures[0].space()]
    first, second = (Attempt(CheckJob(each, 0, explain=each is own)) for each in (own, case))
    failure, other = (each.failure for each in clock.run([first, second], fresh=False, budgeted=False))
    known = KnownFinding(
        id="F-1", reason="x", case=own, failure=failure, extent=Extent(conditions=conditions)
    )
    bugs = KnownBugs(clock, spaces, ["layer"])
    bugs.add(known, first, failure)
    return bugs.excusing(second, other) is not None


@pytest.mark.parametrize(("effect", "excused"), [("zeros", True), ("30%", False)])
def test_a_shipped_nan_excuses_garbage_but_no_nearly_right_value(monkeypatch, effect, excused):
    target, own = layer_with(("top-3", "NaN"), ("long", effect)), PLAIN.replace(dtype="fp16", top_k=3)
    needs = (Condition("dtype", "fp16", (), ("fp32",)),)
    assert is_excused(monkeypatch, target, own, needs, PLAIN.replace(dtype="fp16", tokens=50)) == excused


def test_a_shipped_wrong_value_is_not_excused_where_it_is_recorded_to_pass(monkeypatch):
    target, own = layer_with(("fp16", "zeros"), ("long", "zeros")), PLAIN.replace(dtype="fp16")
    needs = (Condition("dtype", "fp16", (), ("fp32",)),)
    assert not is_excused(monkeypatch, target, own, needs, PLAIN.replace(tokens=50))


@pytest.mark.parametrize(("faults", "excused"), [((), True), ([("long", "zeros")], False)])
def test_a_shipped_mistake_excuses_no_other_wrong_value(monkeypatch, faults, excused):
    monkeypatch.setitem(ACTIVATIONS, "gelu", ACTIVATIONS["silu"])
    own, needs = PLAIN.replace(activation="gelu"), (Condition("activation", "gelu", (), ("silu",)),)
    assert is_excused(monkeypatch, layer_with(*faults), own, needs, own.replace(tokens=50)) == excused


def test_a_known_finding_that_grows_is_new_and_not_fixed(hunts):
    old = hunts.accept(layer_with(("always", "5%")), PLAIN)
    run = hunts.run(layer_with(("always", "30%")))
    assert (run.fixed, run.rechecks[0].outcome) == ([], "failed_otherwise")
    assert [each.id != old.id for each in run.new_findings] == [True]
    (worse,) = hunts.run(layer_with(("always", "5%"), ("long", "30%")), PLAIN.replace(tokens=50)).new_findings
    assert worse.needs == ("tokens of 33 or more",)


def test_a_known_finding_that_spreads_to_another_function_is_new(hunts):
    def pair(*faults):
        second = layer_with(*faults)
        second.__name__ = second.__qualname__ = "second"
        return layer_with(("gelu", "30%")), second

    hunts.accept(pair(), PLAIN.replace(activation="gelu"))
    assert hunts.run(pair()).new_findings == []
    assert len(hunts.run(pair(("gelu", "30%"))).new_findings) == 1


def test_a_race_is_flaky_has_conditions_hides_nothing_and_is_not_fixed_by_luck(hunts):
    race = ("experts", "race")
    finding = hunts.accept(layer_with(race), *showing("experts"))
    assert (finding.flaky, finding.needs) == (True, ("experts of 16 or more",))
    assert {hunts.run(layer_with(race)).rechecks[0].outcome for _ in range(10)} == {"failed"}
    assert hunts.run(layer_with(race, ("gelu", "30%")), *showing("experts", "gelu")).new_findings
    assert hunts.run(layer_with()).fixed == [finding.id]


@pytest.mark.parametrize("file", ["known.json", "pyproject.toml"])
def test_accept_stores_the_conditions_and_keeps_a_different_finding_of_the_same_id(hunts, tmp_path, file):
    ignored = function("in_fp32", ("if limit is not None:", "if False:"))
    (first,) = hunts.run(ignored, SMALL.replace(swiglu_limit=0.5)).findings
    second = replace(first, failure=Failure(check="finite", kind="not finite", summary="NaN"))
    for finding in (first, second):
        save_finding(finding, tmp_path / "F-1.json")
        ran = moehunt(tmp_path, "accept", "F-1.json", "--reason", "later", "--known", file)
    assert "already names a different known finding" in ran.out
    stored = Baseline.of("triton", known=tmp_path / file).known
    assert [(each.id, each.failure.check) for each in stored] == [("F-1", "budget"), ("F-1-2", "finite")]
    assert stored[0].extent == first.extent and None in first.extent.conditions[0].passing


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


def test_with_no_time_left_a_small_known_error_does_not_excuse_zeros(hunts):
    hunts.accept(layer_with(("always", "5%")), PLAIN)
    engine = engine_for(hunts, layer_with(("always", "5%"), ("long", "zeros")))
    engine.work(engine.known_tasks(), Limits())  # its end stops triage's clock
    task = Task(0, PLAIN.replace(tokens=50))
    engine._process(task, engine._submit(task).result())
    list(engine.finish())
    assert [each.case.tokens for each in engine.run.new_findings] == [50]


def test_a_function_that_now_refuses_its_findings_case_is_not_fixed(hunts):
    def refusing(hidden_states, w1, w2, topk_weights, topk_ids, activation):
        raise NotImplementedError("no longer")

    wrong = layer_with(("always", "30%"))
    for each in (wrong, refusing):
        each.__name__ = each.__qualname__ = "second"
    finding = hunts.accept((layer_with(), wrong), PLAIN)
    saved = load_case(finding_path(hunts.folder, finding.id))
    verdict, _ = worst_verdict(engine_for(hunts, layer_with(), refusing), saved, confirm=False)
    assert verdict.outcome == "refused"
