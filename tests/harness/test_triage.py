"""What a known finding excuses, and the conditions that a finding states. Targets run in this process."""

import json
import os
import random
from concurrent.futures import Future
from datetime import UTC, datetime
from itertools import count
from pathlib import Path
from threading import Lock

import pytest
import torch
from msgspec.structs import replace
from support import SMALL, function, moehunt

from moehunt.cases.case import DEFAULTS, Case
from moehunt.cases.search.space import Space
from moehunt.harness.config.table import known_from
from moehunt.harness.execute.check import CaseRunner
from moehunt.harness.hunt.baseline import Baseline
from moehunt.harness.hunt.engine import Engine, Limits
from moehunt.harness.hunt.replay import worst_verdict
from moehunt.harness.hunt.tasks import Task, adapted, supporting_functions
from moehunt.harness.hunt.triage import conditions
from moehunt.harness.hunt.triage.attempts import Attempt, Clock, symptom_of
from moehunt.harness.hunt.triage.known import KnownBugs
from moehunt.harness.jobs import CheckJob, TargetInfo, Verdict
from moehunt.harness.ops.layer.op import LayerOp
from moehunt.harness.targets.target import make_target
from moehunt.harness.workers.pool import Result
from moehunt.reports.folder import finding_path, write_run
from moehunt.reports.records.extent import Condition, Extent, FailureRate
from moehunt.reports.records.findings import CaseFile, Failure, Finding, load_case, save_finding
from moehunt.reports.records.known import KnownFinding
from moehunt.reports.records.migration import mistake_code_of_v1
from moehunt.reports.records.run import Run, load_run

PLAIN = SMALL.replace(tokens=5, hidden=8, intermediate=8, routing="given")
TINY = Case(tokens=1, experts=1, top_k=1, hidden=1, intermediate=1)
SPACE = Space({name: (value,) for name, value in DEFAULTS.items()} | {"dtype": ("fp32", "fp16")})
PAIRS = int(os.environ.get("MOEHUNT_FAULT_PAIRS", "1"))  # each takes a few seconds
ACTIVATIONS = {
    "silu": torch.nn.functional.silu,
    "gelu": torch.nn.functional.gelu,
    "gelu_tanh": lambda gate: torch.nn.functional.gelu(gate, approximate="tanh"),
}
# Each is a test of the call's facts, and changes to a case that make it true.
TRIGGERS = {
    "always": (lambda call: True, {}),
    "gelu": (lambda call: call["activation"] == "gelu", {"activation": "gelu"}),
    "tanh": (lambda call: call["activation"] == "gelu_tanh", {"activation": "gelu_tanh"}),
    "fp32": (lambda call: call["dtype"] == torch.float32, {}),
    "fp16": (lambda call: call["dtype"] == torch.float16, {"dtype": "fp16"}),
    "long": (lambda call: call["tokens"] > 32, {"tokens": 50}),
    "experts": (lambda call: call["experts"] >= 16, {"experts": 20}),
    "top-3": (lambda call: call["top_k"] >= 3, {"top_k": 3}),
    "ragged": (lambda call: call["hidden"] % 8 != 0, {"hidden": 13}),
}
MORE_TRIGGERS = {
    "empty": lambda call: call["tokens"] == 0,
    "longer": lambda call: call["tokens"] > 31,
    "slots": lambda call: call["tokens"] * call["top_k"] > 64,
    "past 32,768": lambda call: call["tokens"] > 32768,
}
DICE = random.Random()


def raises(out):
    raise RuntimeError("invalid configuration argument")


EFFECTS = {
    "5%": lambda out: out * 1.05,
    "30%": lambda out: out * 1.3,
    "zeros": lambda out: out * 0,
    "NaN": lambda out: out * torch.nan,
    "raises": raises,
    "race": lambda out: out * (DICE.random() > 0.3),
}


def layer_with(*faults):
    """A layer in which each (trigger, effect) of `faults` is planted."""
    triggers = {name: test for name, (test, _) in TRIGGERS.items()} | MORE_TRIGGERS

    def layer(hidden_states, w1, w2, topk_weights, topk_ids, activation):
        gate, up = torch.einsum("th,tkih->tki", hidden_states.double(), w1.double()[topk_ids]).chunk(2, 2)
        inner = ACTIVATIONS[activation](gate) * up * topk_weights[:, :, None]
        out = torch.einsum("tki,tkhi->th", inner, w2.double()[topk_ids])
        call = {"activation": activation, "dtype": hidden_states.dtype, "experts": len(w1)}
        call |= {"tokens": len(out), "hidden": out.shape[1], "top_k": topk_ids.shape[1]}
        for trigger, effect in faults:
            out = EFFECTS[effect](out) if triggers[trigger](call) else out
        return out.to(hidden_states.dtype)

    layer.supports = {"activation": list(ACTIVATIONS), "dtype": ["fp32", "fp16"], "contiguous": True}
    return layer


class LocalPool:
    """A pool of one worker, which is this process."""

    target, size, on_gpu, notes = "kernel.py:layer", 1, False, ()

    def __init__(self, *functions):
        targets = [make_target(each, gpu=False) for each in functions]
        self.info = TargetInfo(tuple(each.signature for each in targets), "cpu", {}, 2**34, False)
        self._runner, self._lock = CaseRunner(targets, "cpu"), Lock()

    def submit(self, job, **_):
        future = Future()
        with self._lock:
            future.set_result(Result(job, self._runner.run(job), []))
        return future


class Hunts:
    def __init__(self, folder):
        self._folders, self.known = (folder / str(number) for number in count()), ()

    def run(self, target, *cases):
        """Rechecks the known findings, then runs `cases` on each of the target's functions."""
        functions = target if isinstance(target, tuple) else (target,)
        run, self.folder = Run(command="hunt", target="layer", started=datetime.now(UTC)), next(self._folders)
        engine = Engine(LocalPool(*functions), run, self.folder, Baseline(known=self.known))
        tasks = [Task(index, case) for case in cases for index in range(len(functions))]
        engine.work([*engine.known_tasks(), *tasks], Limits())
        list(engine.finish())
        return run

    def accept(self, target, *cases, first_release=False):
        (finding,) = self.run(target, *cases).new_findings
        file = finding_path(self.folder, finding.id)
        known = known_from(load_case(file), file, "later", "layer")
        if first_release:
            failure = replace(known.failure, error_ratio=None, relative_error=None)
            known = replace(known, failure=failure, flaky=False, extent=None)
        self.known += (known,)
        return finding


@pytest.fixture
def hunts(tmp_path):
    DICE.seed(0)
    return Hunts(tmp_path)


def showing(*triggers, seed=0):
    """Cases that set off all the `triggers`."""
    changes = {name: value for trigger in triggers for name, value in TRIGGERS[trigger][1].items()}
    return [PLAIN.replace(**changes, seed=seed + step) for step in range(8)]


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


def test_a_hang_has_the_evidence_of_its_smallest_case(hunts, monkeypatch):
    def hangs(runner, job):
        failure = Failure(
            check="hang", kind="deadlock", summary="no answer", evidence=f"{job.case.tokens} wait"
        )
        return Verdict("failed", failure) if job.case.tokens > 1 else Verdict("passed")

    monkeypatch.setattr(CaseRunner, "run", hangs)
    (finding,) = hunts.run(layer_with(), PLAIN).new_findings
    assert (finding.case.tokens, finding.failure.evidence) == (2, "2 wait")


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


def test_a_threshold_on_a_product_is_stated_and_excused_as_one(hunts):
    finding = hunts.accept(layer_with(("slots", "zeros")), PLAIN.replace(tokens=50))
    assert finding.needs == ("tokens of 65 or more, or less with larger top_k",)
    assert hunts.run(layer_with(("slots", "zeros")), PLAIN.replace(tokens=20, top_k=4)).new_findings == []


def test_large_failures_have_conditions_and_are_told_apart(hunts, monkeypatch):
    monkeypatch.setattr(conditions, "LARGE_BYTES", 0)
    target = layer_with(("long", "zeros"), ("gelu", "30%"))
    run = hunts.run(target, PLAIN.replace(tokens=50), PLAIN.replace(activation="gelu"))
    assert [each.needs for each in run.findings] == [
        ("tokens of 33 or more",),
        ("activation=gelu; passes with silu, gelu_tanh",),
    ]


def test_the_threshold_of_a_long_batch_is_exact(hunts):
    case = PLAIN.replace(tokens=40_000, experts=1, top_k=1, hidden=1, intermediate=1)
    (finding,) = hunts.run(layer_with(("past 32,768", "zeros")), case).findings
    assert finding.needs == ("tokens of 32769 or more",)


def test_different_findings_on_one_case_have_different_ids(hunts):
    found = [hunts.run(layer_with(("always", each)), PLAIN).findings[0] for each in ("30%", "NaN")]
    assert found[0].case == found[1].case and found[0].id != found[1].id


@pytest.mark.parametrize(
    ("also_fails", "need"),
    [
        ("False", "dtype=fp32; passes with fp16, bf16"),
        ("out.shape[1] < 16", "dtype=fp32; passes with fp16, bf16, but only in a larger case"),
    ],
    ids=["one bug", "two bugs"],
)
def test_a_finding_does_not_say_that_its_case_passes_where_it_fails(hunts, also_fails, need):
    end = "    return out.to(hidden_states.dtype)"
    bug = f"    out *= 2 if hidden_states.dtype == torch.float32 or {also_fails} else 1\n"
    (finding,) = hunts.run(function("in_fp32", (end, bug + end)), SMALL).findings
    assert finding.needs == (need,)


@pytest.mark.parametrize(("file", "name"), [("routers.py", "route"), ("correct.py", "in_fp32")])
def test_a_router_that_ignores_its_bias_needs_only_the_bias_and_a_choice(hunts, file, name):
    target = function(name, ("scores + bias", "scores"), file=file)
    case = Case(tokens=64, experts=8, top_k=2, hidden=1, intermediate=1, e_score_correction_bias="small")
    case = case.replace(op="router") if name == "route" else case
    finding = hunts.accept(target, case)
    assert finding.needs[0].startswith("e_score_correction_bias=small or negative or large; passes with None")
    assert finding.needs[1:] in ((), ("experts of 2 or more",))
    grouped = case.replace(num_expert_group=2, topk_group=1)
    one_token = [case.replace(tokens=1, seed=seed) for seed in range(8)]
    again = hunts.run(target, grouped, *one_token)
    assert (again.new_findings, again.findings[0].occurrences > 2) == ([], True)


def test_all_logits_negative_is_no_shape_edge(hunts):
    bug = (
        "    ids = ranks",
        "    scores = scores * torch.where(logits.amax(1, True) < 0, 2, 1)\n    ids = ranks",
    )
    case = Case(tokens=16, experts=8, top_k=2, hidden=1, intermediate=1, logit_values="negative")
    (finding,) = hunts.run(function("in_fp32", bug), case).findings
    assert finding.failure.kind == "routing"
    assert [need.partition("=")[0] for need in finding.needs] == ["renormalize", "logit_values"]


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


def test_a_nul_or_a_surrogate_in_a_failure_is_replaced(tmp_path):
    text = "gemm\0 of j\udcfcrgen\x1b[2J"
    failure = Failure(check="crash", kind="crash", summary=text, evidence=text, site=text)
    assert failure.summary == failure.evidence == failure.site == "gemm\ufffd of j\ufffdrgen\ufffd[2J"
    run = Run(command="hunt", target="layer", started=datetime.now(UTC))
    run.findings = [Finding(id="F-1", failure=failure, case=PLAIN)]
    write_run(run, Path(tmp_path))
    assert load_run(tmp_path).findings == run.findings


@pytest.mark.parametrize(
    ("condition", "met", "unmet"),
    [
        (Condition("tokens", 0, (), (1, 16, 129)), [0], [1, 5, 300]),
        (Condition("tokens", 1, (), (2, 16, 129)), [1], [3, 300]),
        (Condition("tokens", 1, (2, 16), (64, 128, 129, 384)), [1, 9, 20], [64, 70, 301]),
        (Condition("tokens", 65, (66, 128), (64,)), [65, 1000], [0, 63]),
        (Condition("tokens", 1, (2, 129), (16, 64, 128, 384)), [3, 24, 1001], [32, 48]),
        (Condition("tokens", 64, (128, 384), (63, 65, 129)), [192], [32, 100]),
        (Condition("tokens", 3, (17, 48), (2, 4, 8, 16)), [5, 24, 160], [1, 8]),
    ],
    ids=["empty", "one", "few", "many", "not a multiple", "a multiple", "not a power of two"],
)
def test_a_size_that_was_not_tried_follows_the_pattern_of_those_that_were(condition, met, unmet):
    assert [size for size in met + unmet if condition.is_met_by(TINY.replace(tokens=size))] == met


@pytest.mark.parametrize(("failed", "passed"), [(2, 22), (7, 17), (12, 12), (22, 2)])
def test_a_flaky_failure_rarely_passes_as_often_as_it_is_retried(failed, passed):
    tries = FailureRate(failed, passed).tries_to_rule_out(1e-4, most=500)
    assert (passed / (failed + passed)) ** tries < 1e-4


def test_a_shipped_case_is_never_adapted_to_another_op():
    router = Space({}, op="router")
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


def engine_for(hunts, *functions):
    run = Run(command="hunt", target="layer", started=datetime.now(UTC))
    return Engine(LocalPool(*functions), run, hunts.folder / "next", Baseline(known=hunts.known))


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


def test_a_graph_is_captured_before_any_long_batch_has_grown_a_workspace(hunts, monkeypatch):
    hunts.run(layer_with())
    engine = engine_for(hunts, layer_with())
    monkeypatch.setattr(engine.pool, "submit", lambda job, after: after is not None)
    claims = (None, "cuda_graph")
    assert [engine._submit(Task(0, PLAIN.replace(claim=each))) for each in claims] == [False, True]


def test_a_set_of_names_in_a_message_is_no_part_of_the_symptom():
    one, cut, missing, unused = (
        symptom_of(Failure(check="exception", kind="exception", site="here", summary=f"ValueError: {names}"))
        for names in ("{'gate', 'up'}", "{'up', 'gate', 'do", "{'up'} is missing", "{'up'} is unused")
    )
    assert one == cut
    assert missing != unused
