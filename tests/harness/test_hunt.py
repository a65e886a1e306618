"""`moehunt hunt` and `moehunt replay`, as a user runs them."""

import gc
import os
import shlex
import signal
import subprocess
import time
from pathlib import Path
from xml.etree import ElementTree

import pytest
from support import COMMAND, SMALL, Judge, edited, function, moehunt, write_target

from moehunt.cases.errors import InvalidInput
from moehunt.harness import cli
from moehunt.harness.config.options import RunOptions
from moehunt.harness.hunt import engine as engine_module
from moehunt.harness.hunt import events, session
from moehunt.harness.hunt.baseline import Baseline
from moehunt.harness.hunt.engine import Limits
from moehunt.harness.hunt.schedule import order
from moehunt.harness.hunt.schedule.paths import decode_cases
from moehunt.harness.hunt.tasks import Task
from moehunt.harness.workers.pool import Pool
from moehunt.reports.records.run import load_run

pytestmark = pytest.mark.usefixtures("no_production_sizes")
TESTS = Path(__file__).parents[1]
NO_LIMIT = ("if limit is not None:", "if False:")
START = "    return like_a_kernel("


def first(*lines):
    """An edit that runs these lines at the start of `minimal`."""
    return START, "".join(f"    {line}\n" for line in lines) + START


def hunt(folder, name, *edits, examples=60, options=()):
    write_target(folder, *edits)
    return moehunt(
        folder, "hunt", f"kernel.py:{name}", "--examples", examples, "--seed", 1, "--workers", 1, *options
    )


def replay(folder, finding):
    return moehunt(folder, *shlex.split(finding.replay)[1:])


def test_a_correct_function_gives_a_clean_run(tmp_path):
    ran = hunt(tmp_path, "eager", options=["--out", "my run é"])
    assert (ran.code, ran.err) == (0, "")
    run = load_run(tmp_path / "my run é")
    assert (run.counts.judged, run.findings) == (60, [])
    assert run.roundings["bf16"]["gemm1"] == "bf16"
    assert ElementTree.parse(tmp_path / "my run é" / "junit.xml").find("testsuite").get("failures") == "0"
    assert "Nothing found" in (tmp_path / "my run é" / "report.html").read_text()
    assert hunt(tmp_path, "eager", options=["--out", "my run é"]).is_one_line_error("already holds a run")


def test_one_bug_gives_one_shrunk_finding_that_replays_until_it_is_fixed(tmp_path):
    ran = hunt(tmp_path, "in_fp32", NO_LIMIT, examples=120)
    (finding,) = ran.run.findings
    assert ran.code == 1
    assert ran.out.index("new failure") < ran.out.index(finding.replay)
    assert finding.failure.summary == "swiglu_limit is ignored"
    assert finding.needs[0].startswith("swiglu_limit=0.5")
    assert finding.occurrences > 5
    case = finding.case
    assert case.tokens * case.experts * case.top_k * case.hidden * case.intermediate <= 4
    assert (replay(tmp_path, finding).code, replay(tmp_path, finding).run.findings[0].case) == (1, case)
    write_target(tmp_path)
    fixed = replay(tmp_path, finding)
    assert (fixed.code, "fixed" in fixed.out) == (0, True)


def test_two_bugs_give_two_findings(tmp_path):
    tail = (
        "    return out.to(hidden_states.dtype)",
        "    out[64:] = 0\n    return out.to(hidden_states.dtype)",
    )
    findings = {
        each.failure.kind: each
        for each in hunt(tmp_path, "in_fp32", NO_LIMIT, tail, examples=150).run.findings
    }
    assert findings.keys() == {"dropped option", "shape edge"}
    assert findings["shape edge"].needs == ("tokens of 65 or more",)


@pytest.mark.parametrize(
    ("statement", "kind", "words"),
    [
        ("__import__('ctypes').string_at(8)", "memory", "SIGSEGV"),
        ("__import__('os').kill(__import__('os').getpid(), 9)", "crash", "SIGKILL"),
        ("__import__('os')._exit(3)", "crash", "exited with code 3"),
        ("__import__('time').sleep(600)", "hang", "no answer"),
    ],
    ids=["segfault", "kill", "exit", "hang"],
)
def test_a_dead_worker_is_a_finding_and_the_hunt_goes_on(tmp_path, statement, kind, words):
    only = ["--only", "hidden=8", "--only", "intermediate=8", "--timeout", "2s" if kind == "hang" else "60s"]
    run = hunt(
        tmp_path,
        "minimal",
        first("if len(hidden_states) == 0:", f"    {statement}"),
        examples=30,
        options=only,
    ).run
    (finding,) = run.findings
    assert (finding.failure.kind, finding.case.tokens, run.counts.judged) == (kind, 0, 30)
    assert words in finding.failure.summary


def test_two_errors_from_one_line_are_two_findings(tmp_path):
    lines = (
        "for wrong, text in ((len(w1) == 1, 'one expert'), (len(topk_ids) == 0, 'an empty batch')):",
        "    if wrong: raise RuntimeError(f'{text}, shape {list(w1.shape)}')",
    )
    findings = hunt(tmp_path, "minimal", first(*lines), examples=30).run.findings
    assert sorted(each.failure.summary.partition(",")[0] for each in findings) == [
        "RuntimeError: an empty batch",
        "RuntimeError: one expert",
    ]


def test_a_failure_that_earlier_calls_hide_is_still_shrunk(tmp_path):
    once = first(
        "if not vars(minimal).setdefault('warm', False):",
        "    minimal.warm = True",
        "    raise KeyError('cold')",
    )
    (finding,) = hunt(tmp_path, "minimal", once, examples=3).run.findings
    assert (finding.case.tokens, finding.case.hidden, finding.needs, finding.flaky) == (1, 1, (), False)


def test_a_failure_that_needs_an_earlier_call_names_it(tmp_path):
    stale = first(
        "seen = vars(minimal)",
        "seen['large'] = seen.get('large') or len(hidden_states) > 40",
        "if seen['large'] and len(hidden_states) <= 40:",
        "    return hidden_states * 0",
    )
    (finding,) = hunt(tmp_path, "minimal", stale).run.findings
    assert finding.failure.kind == "stale state"
    assert [case.tokens > 40 for case in finding.after] == [True]
    assert replay(tmp_path, finding).code == 1


@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_keeps_what_was_found(tmp_path, sent):
    write_target(tmp_path, NO_LIMIT)
    command = [*COMMAND, "hunt", "kernel.py:in_fp32", "--time", "5m", "--workers", "1", "--out", "run"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as process:
        next(line for line in process.stdout if "replay" in line)
        process.send_signal(sent)
        process.communicate(timeout=60)
    run = load_run(tmp_path / "run")
    assert (process.returncode, run.stopped_by, len(run.findings)) == (1, "interrupt", 1)
    assert (tmp_path / "run" / "findings" / f"{run.findings[0].id}.json").exists()


def test_an_interrupt_during_garbage_collection_is_not_lost(tmp_path, monkeypatch):
    def interrupted(phase, _):
        if phase == "stop":
            gc.callbacks.remove(interrupted)
            signal.raise_signal(signal.SIGINT)

    def command(_):
        gc.callbacks.append(interrupted)
        gc.collect(0)
        time.sleep(60)

    monkeypatch.setattr(cli, "run", command)
    assert moehunt(tmp_path, "hunt").code == 130


def test_a_call_that_the_time_limit_cuts_off_is_neither_a_hang_nor_a_pass(tmp_path, monkeypatch):
    monkeypatch.setattr(engine_module, "_OVERTIME", 1)
    monkeypatch.setattr(engine_module, "_FREE_START", 600)
    write_target(tmp_path, first("__import__('time').sleep(3600)"))
    ran = moehunt(tmp_path, "hunt", "kernel.py:minimal", "--time", "1s", "--timeout", "1h", "--workers", 1)
    assert (ran.code, ran.run.stopped_by, ran.run.findings, ran.run.counts.judged) == (1, "time", [], 0)
    assert "the time limit cut off 1 case" in ran.out


def test_a_finding_that_there_is_no_time_to_shrink_is_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(engine_module, "_OVERTIME", 1)
    lines = "__import__('time').sleep(vars(minimal).get('nap', 0))", "minimal.nap = 3600", "raise KeyError"
    write_target(tmp_path, first(*lines))
    options = RunOptions(
        target=f"{tmp_path}/kernel.py:minimal", workers=1, timeout=3600, out=tmp_path / "run"
    )
    with session.open_engine("hunt", options, Baseline(), 1) as engine:
        seen = engine.work([Task(0, SMALL.replace(routing="given"))], Limits(seconds=0.1, quick=True))
        list(engine.finish())
    assert [type(each) for each in seen] == [events.CaseFinished, events.FailureSeen, events.FindingFound]
    assert [(each.failure.summary, each.case.tokens) for each in engine.run.findings] == [("KeyError", 16)]
    assert "not fully shrunk" in engine.run.notes[0]


def test_a_pool_gives_up_on_a_slow_import(tmp_path):
    (tmp_path / "slow.py").write_text("import time; time.sleep(3600)")
    with pytest.raises(InvalidInput, match="still importing"):
        Pool(f"{tmp_path}/slow.py:f", workers=1, start_within=0.5)


def test_a_run_that_refused_everything_fails(tmp_path):
    ran = hunt(
        tmp_path,
        "minimal",
        first("raise NotImplementedError('nothing works')"),
        options=["--only", "hidden=4"],
    )
    assert ran.code == 1
    assert "no case could be judged" in ran.out
    assert "nothing works" in ran.out


def test_decode_cases_run_in_a_dtype_that_the_target_takes_and_those_it_refuses_are_counted(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(order, "_SINGLE_VALUES_MET", 10)
    start = "    results = hidden_states.new_zeros("
    refusals = (
        "    if dtype != torch.float16:\n"
        "        raise NotImplementedError('only fp16')\n"
        "    if len(hidden_states) == 1 and activation == 'relu2':\n"
        "        raise NotImplementedError('no GEMV for relu2')\n"
    )
    ran = hunt(tmp_path, "like_a_kernel", (start, refusals + start), examples=40)
    cases = len(list(decode_cases(Judge(function("like_a_kernel")).space, 1)))
    note = f"1 of {cases} decode cases (one option at one token) not judged; 1 refused: no GEMV for relu2"
    assert (ran.code, ran.run.notes) == (0, [note])
    assert note in " ".join(ran.out.split())


@pytest.mark.slow
def test_a_known_finding_is_shown_but_fails_no_run_and_hides_no_other(tmp_path):
    (finding,) = hunt(tmp_path, "in_fp32", NO_LIMIT, examples=30).run.findings
    file = shlex.split(finding.replay)[2]
    assert (
        moehunt(tmp_path, "accept", file, "--target", "kernel.py:in_fp32", "--reason", "next release").code
        == 0
    )

    known = hunt(tmp_path, "in_fp32", NO_LIMIT, examples=30)
    assert known.code == 0
    assert [(each.id, each.known) for each in known.run.findings] == [(finding.id, "next release")]

    another = hunt(tmp_path, "in_fp32", NO_LIMIT, ("if renormalize:", "if False:"), examples=30)
    assert [each.failure.summary for each in another.run.new_findings] == ["renormalize is ignored"]

    worse = hunt(tmp_path, "in_fp32", ("gate.clamp(max=limit)", "gate * 2"), examples=1)
    assert (worse.code, worse.run.fixed, worse.run.rechecks[0].outcome) == (1, [], "failed_otherwise")

    fixed = hunt(tmp_path, "in_fp32", examples=5)
    assert (fixed.code, fixed.run.fixed) == (0, [finding.id])
    assert [each.run.rechecks[0].outcome for each in (known, fixed)] == ["failed", "passed"]


@pytest.mark.parametrize(("file", "name"), [("stored/v1/known.json", "F-5cfc"), ("suite/v1.toml", "F-715d")])
def test_a_finding_that_the_first_release_accepted_is_still_known(tmp_path, file, name):
    stored = (TESTS / file).read_text()
    if file.endswith(".toml"):  # only its inline finding, for this target and in fp32, where the case fails
        stored = "[[tool.moehunt.known]]" + stored.rpartition("[[tool.moehunt.known]]")[2]
        stored = stored.replace("vllm", "kernel.py:like_a_kernel").replace(
            'dtype = "bf16"', 'routing = "given"'
        )
    known = tmp_path / Path(file).name
    known.write_text(stored)
    ran = hunt(tmp_path, "like_a_kernel", NO_LIMIT, examples=30, options=["--known", known])
    (finding,) = ran.run.findings
    assert (ran.code, ran.run.fixed, finding.id) == (0, [], name)
    assert finding.known and finding.occurrences > 1
    assert finding.failure.code not in ran.out
    today = Judge(function("like_a_kernel", NO_LIMIT))(finding.case).failure
    assert (today.code, today.mistake in stored) == (finding.failure.code, False)


def test_a_hunt_leaves_only_its_own_folder(tmp_path):
    write_target(tmp_path, NO_LIMIT)
    unset = ("HYPOTHESIS_STORAGE_DIRECTORY", "PYTHONDONTWRITEBYTECODE", "PYTHONPYCACHEPREFIX")
    env = {name: value for name, value in os.environ.items() if name not in unset}
    words = ["hunt", "kernel.py:in_fp32", "--examples", 30, "--seed", 1, "--workers", 1]
    assert moehunt(tmp_path, *words, env=env).code == 1
    assert sorted(each.name for each in tmp_path.iterdir()) == [".moehunt", "kernel.py"]


def test_the_events_tell_all_that_the_record_has_and_an_engine_goes_on_after_a_limit(tmp_path):
    write_target(tmp_path, NO_LIMIT)
    options = RunOptions(target=f"{tmp_path}/kernel.py:in_fp32", workers=1, out=tmp_path / "run")
    with session.open_engine("hunt", options, Baseline(), 1) as engine:
        seen = list(session.hunt(engine, Limits(examples=30), 1, (), {}, large=False))
        assert engine.run.stopped_by == "examples"
        (extra,) = engine.execute([Task(0, SMALL, counted=False)], Limits())
        engine.note("a note")
        note, finished = engine.finish()
    assert (type(extra), extra.verdict.outcome, note) == (
        events.ProbeFinished,
        "passed",
        events.Note("a note"),
    )
    cases = [each for each in seen if isinstance(each, events.CaseFinished) and each.verdict.is_judged]
    assert [each.counts.judged for each in cases] == list(range(1, 31))
    found, *again = (each for each in seen if isinstance(each, events.FindingFound | events.FindingSeenAgain))
    assert (type(found), {type(each) for each in again}) == (events.FindingFound, {events.FindingSeenAgain})
    assert found.origin.job.case.swiglu_limit
    assert (finished.run.findings, finished.run.notes) == ([again[-1].finding], ["a note"])
    assert again[-1].finding.occurrences == 1 + len(again)


def test_a_terminal_gets_a_progress_bar(tmp_path, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    ran = hunt(tmp_path, "minimal", examples=3)
    assert (ran.code, "3 judged" in ran.err, "0 findings" in ran.err) == (0, True, True), ran


def test_a_bug_that_two_functions_share_is_investigated_once_and_hides_no_other_bug_of_theirs(tmp_path):
    def hunt_both(*edits_of_second):
        write_target(tmp_path, NO_LIMIT)
        (tmp_path / "second.py").write_text(edited(*edits_of_second))
        (tmp_path / "both.py").write_text(
            "import kernel, second\n"
            "print('started', file=open('processes', 'a'))\n"
            "kernel.in_fp32.supports, second.in_fp32.supports = {'dtype': 'fp32'}, {'dtype': 'fp16'}\n"
            "both = kernel.in_fp32, second.in_fp32\n"
        )
        return moehunt(tmp_path, "hunt", "both.py:both", "--examples", 60, "--seed", 1, "--workers", 1).run

    assert len(hunt_both(NO_LIMIT).findings) == 1
    assert (tmp_path / "processes").read_text().count("started") == 2  # each investigation starts one
    assert len(hunt_both(("gate.clamp(max=limit)", "gate * 2")).findings) == 2


def test_a_seed_repeats_a_run_and_only_narrows_it(tmp_path):
    one, other = (
        hunt(tmp_path, "eager", examples=20, options=["--only", "dtype=torch.bfloat16"]).run for _ in range(2)
    )
    assert (one.counts, one.paths) == (other.counts, other.paths)
    assert {path.dtype for path in one.paths} == {"bf16"}


@pytest.mark.slow
def test_a_loader_of_ones_own_is_hunted_though_it_refuses_most_checkpoints(tmp_path):
    def hunt_loader(*edits):
        write_target(tmp_path, *edits, file="loader.py")
        flags = ["--examples", 60, "--seed", 1, "--workers", 1, "--only", "experts=1,2,3,4,8,16,17"]
        return moehunt(tmp_path, "hunt", "kernel.py:load", *flags).run  # 1,024 experts take a minute to write

    clean = hunt_loader()
    assert (clean.findings, clean.counts.judged) == ([], 60)
    assert {path.format for path in clean.paths if path.judged} == {"unquantized", "gptq_v2"}
    assert clean.counts.refused < 240

    (finding,) = hunt_loader(('g_idx"].long()', 'g_idx"].long().sort().values')).findings
    assert finding.failure.summary == "act_order is ignored"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["hunt", "--exmples", "3"], ["--exmples", "--examples"]),
        (["hunt", "tritn"], ["tritn", "'triton'"]),
        (["hunt", "absent.py:f"], ["no file absent.py"]),
        (["hunt", "broken.py:f"], ["fails to import", "no_such_module"]),
        (["hunt", "kernel.py:minmal"], ["minmal", "'minimal'"]),
        (["hunt", "kernel.py:linear"], ["nearest to a grouped_gemm", "parameter 'weights'"]),
        (["hunt", "kernel.py:minimal", "--only", "dtyp=bf16"], ["dtyp", "'dtype'"]),
        (["hunt", "kernel.py:minimal", "--only", "activation=gelu"], ["takes no case with activation=gelu"]),
        (["hunt", "--time", "soon"], ["--time", "soon"]),
        (["hunt", "--device", "tpu"], ["tpu"]),
        (["hunt", "--out", "kernel.py/run"], ["no writable folder"]),
        (["replay", "absent.json"], ["absent.json"]),
        (["replay", "kernel.py"], ["not valid JSON"]),
        (["faults", "no-such-fault"], ["no-such-fault"]),
    ],
    ids=lambda each: " ".join(each),
)
def test_bad_input_gets_one_line(tmp_path, arguments, words):
    write_target(tmp_path)
    (tmp_path / "broken.py").write_text("import no_such_module")
    assert moehunt(tmp_path, *arguments).is_one_line_error(*words)
    assert not (tmp_path / ".moehunt").exists()


def test_a_call_that_is_stuck_when_the_time_is_up_makes_the_run_red(tmp_path, monkeypatch):
    for name, value in {"_LAST_CALLS": 0, "_FREE_START": 600, "_STUCK_SECONDS": 0}.items():
        monkeypatch.setattr(engine_module, name, value)
    write_target(tmp_path, first("__import__('time').sleep(3600 * (len(hidden_states) == 3))"))
    options = RunOptions(
        target=f"{tmp_path}/kernel.py:minimal", workers=1, timeout=3600, out=tmp_path / "run"
    )
    passing, stuck = (SMALL.replace(routing="given", tokens=tokens) for tokens in (2, 3))
    with session.open_engine("hunt", options, Baseline(), 1) as engine:
        engine.work([Task(0, passing)], Limits())
        assert not engine.run.failed
        engine._longest = 0  # a busy machine makes it anything
        engine.work([Task(0, stuck)], Limits(seconds=3))
        list(engine.finish())
    assert (engine.run.stuck, engine.run.findings, engine.run.failed) == (stuck, [], True)
    assert "seemed to hang" in engine.run.why_unproven


def test_a_case_that_waits_for_a_worker_is_not_stuck(tmp_path, monkeypatch):
    """On a GPU, all cases with more than two ranks queue for one worker."""
    for name, value in {"_LAST_CALLS": 0, "_FREE_START": 600, "_STUCK_SECONDS": 0}.items():
        monkeypatch.setattr(engine_module, name, value)
    write_target(tmp_path)
    options = RunOptions(target=f"{tmp_path}/kernel.py:minimal", workers=1, out=tmp_path / "run")
    task = Task(0, SMALL.replace(routing="given"))
    with session.open_engine("hunt", options, Baseline(), 1) as engine:
        engine.work([task], Limits())
        engine._longest = 0
        with engine.pool.reserve():
            engine.work([task], Limits(seconds=1))
        list(engine.finish())
    assert (engine.run.stopped_by, engine.run.stuck) == ("time", None)
