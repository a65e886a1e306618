"""How a failure becomes a finding, and the conditions that the finding states."""

from datetime import UTC, datetime
from pathlib import Path

import pytest
from support import SMALL, function

from moehunt.cases.case import DEFAULTS, Case
from moehunt.cases.search.space import Space
from moehunt.harness.execute.check import CaseRunner
from moehunt.harness.hunt.tasks import Task, adapted, supporting_functions
from moehunt.harness.hunt.triage import conditions
from moehunt.harness.hunt.triage.attempts import symptom_of
from moehunt.harness.jobs import Verdict
from moehunt.reports.folder import write_run
from moehunt.reports.records.extent import Condition, FailureRate
from moehunt.reports.records.findings import CaseFile, Failure, Finding
from moehunt.reports.records.run import Run, load_run

from .local_hunts import PLAIN, engine_for, layer_with

TINY = Case(tokens=1, experts=1, top_k=1, hidden=1, intermediate=1)
SPACE = Space({name: (value,) for name, value in DEFAULTS.items()} | {"dtype": ("fp32", "fp16")})


def test_a_hang_has_the_evidence_of_its_smallest_case(hunts, monkeypatch):
    def hangs(runner, job):
        failure = Failure(
            check="hang", kind="deadlock", summary="no answer", evidence=f"{job.case.tokens} wait"
        )
        return Verdict("failed", failure) if job.case.tokens > 1 else Verdict("passed")

    monkeypatch.setattr(CaseRunner, "run", hangs)
    (finding,) = hunts.run(layer_with(), PLAIN).new_findings
    assert (finding.case.tokens, finding.failure.evidence) == (2, "2 wait")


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
