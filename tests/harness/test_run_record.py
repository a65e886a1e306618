"""What real runs record: when they are killed, when they prove nothing, and when they replay a finding."""

import shlex

from markupsafe import Markup
from support import SMALL, moehunt, write_target

from moehunt.harness.config.options import RunOptions
from moehunt.harness.hunt.baseline import Baseline
from moehunt.harness.hunt.session import open_engine
from moehunt.reports.records.findings import Failure, Finding, save_finding
from moehunt.reports.records.run import load_run

TARGET = "kernel.py:minimal"
CASE = SMALL.replace(routing="given")
START = "    return like_a_kernel("
WRONG = Failure(check="budget", kind="wrong result", summary="the output is outside its error budget")
HANG = Failure(check="hang", kind="hang", summary="no answer in 0.5 s")


def write_with(folder, *lines):
    write_target(folder, (START, "".join(f"    {line}\n" for line in lines) + START))


def test_a_finding_is_in_the_record_as_soon_as_it_is_saved(tmp_path):
    write_target(tmp_path)
    options = RunOptions(target=f"{tmp_path}/{TARGET}", workers=1, timeout=45, out=tmp_path / "run")
    with open_engine("hunt", options, Baseline(), 1) as engine:
        engine.add_finding(Finding(id="F-1", failure=WRONG, case=CASE, known="accepted"))
        left = load_run(options.out)
    assert (left.stopped_by, left.failed, "device" in left.environment) == ("running", True, True)
    assert [shlex.split(each.replay)[-2:] for each in left.findings] == [["--timeout", "45s"]]
    assert "F-1" in Markup((options.out / "report.html").read_text()).striptags()


def test_a_target_that_takes_only_empty_batches_is_red_unless_they_were_asked_for(tmp_path):
    write_with(tmp_path, "if len(hidden_states): raise NotImplementedError('not built')")
    (tmp_path / "pyproject.toml").write_text('[tool.moehunt]\ntimeout = "2m"\nworkers = 1\nseed = 1\n')
    hunt = ("hunt", TARGET, "--examples", 1, "--out")
    assert moehunt(tmp_path, *hunt, "run", "--only", "tokns=0").is_one_line_error("tokens")
    ran = moehunt(tmp_path, *hunt, "run", "--only", "tokens=0,3")
    assert (ran.code, ran.run.why_unproven) == (1, "no case with tokens passed"), ran
    ran = moehunt(tmp_path, *hunt, "empty", "--only", "tokens=0")
    recorded = ran.run.directory, ran.run.flags, ran.run.only, ran.run.counts.passed_with_tokens
    assert (ran.code, *recorded) == (0, str(tmp_path), ["--timeout", "120s"], ["tokens=0"], 0), ran


def test_a_replay_records_what_became_of_each_finding(tmp_path):
    write_with(
        tmp_path,
        "if len(hidden_states) == 2: w2 = w2 * 3",
        "if len(hidden_states) == 3: raise NameError('limit')",
        "if len(hidden_states) == 4: raise NotImplementedError('not built')",
        "if len(hidden_states) == 5: __import__('time').sleep(0.6)",
    )
    for tokens in range(1, 6):
        finding = Finding(id="", failure=HANG if tokens == 5 else WRONG, case=CASE.replace(tokens=tokens))
        save_finding(finding, tmp_path / "cases" / f"F-{tokens}.json")
    ran = moehunt(tmp_path, "replay", "cases", "--target", TARGET)
    assert {each.finding: each.outcome for each in ran.run.rechecks} == {
        "F-1": "passed",
        "F-2": "failed",
        "F-3": "failed_otherwise",
        "F-4": "refused",
        "F-5": "failed",  # it is held to the timeout under which it was found
    }, ran
    assert ("limit" in ran.run.rechecks[2].detail, "not built" in ran.run.rechecks[3].detail) == (True, True)
    ran = moehunt(tmp_path, "replay", "cases/F-5.json", "--target", TARGET, "--timeout", "1m")
    assert (ran.code, "fixed" in ran.out) == (0, True), ran
