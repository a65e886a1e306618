"""`moehunt compare`, as a user runs it."""

import os
import re
import shlex
import subprocess
from datetime import UTC, datetime
from pathlib import Path

import pytest
from histories.repo import Repo
from markdown_it import MarkdownIt
from support import SMALL, edited, moehunt

from moehunt.harness.compare import timing
from moehunt.reports.records.comparison import ComparedPath, Comparison, TimeChange
from moehunt.reports.records.findings import Failure, Finding
from moehunt.reports.records.run import Run, load_run
from moehunt.reports.render.markdown import pull_request_markdown

pytestmark = pytest.mark.usefixtures("no_production_sizes")

GUIDE = Path(__file__).parents[2] / "docs" / "getting-started.md"
# Few fields are left to vary, so that shrinking is quick.
PLAIN = "tokens=4 experts=2 top_k=2 hidden=32 intermediate=16 dtype=bf16 row_padding=0 topk_ids_dtype=int32"
PLAIN += " hidden_values=normal weight_values=normal logit_values=normal"
START = "    results = hidden_states.new_zeros("
NO_CLAMP = ("if limit is not None:", "if False:")
TOO_LARGE = ("results.float().sum(1)", "results.float().sum(1).mul(1.5)")
UNROUNDED = ("None, expert).to(dtype)\n        product", "None, expert)\n        product")


def run(folder, *arguments, only=PLAIN, examples=2):
    flags = [word for each in only.split() for word in ("--only", each)]
    limits = ["--examples", examples, "--seed", 1, "--workers", 1, "--device", "cpu"]
    return moehunt(folder, "compare", *arguments, *flags, *limits)


def compare(folder, old, new, *flags, function="minimal", **options):
    (folder / "old.py").write_text(edited(*old))
    (folder / "new.py").write_text(edited(*new))
    return run(folder, f"old.py:{function}", f"new.py:{function}", *flags, **options)


def record(ran):
    return load_run((ran.folder / ran.out.rpartition("pull request: ")[2].strip()).parent)


def test_it_names_the_getting_started_kernels_new_cast_with_nothing_pinned(tmp_path):
    page, repo = GUIDE.read_text(), Repo(tmp_path / "my kernel")
    kernel = re.search(r"```python\n(# kernel.py.*?)```", page, re.S)[1]
    repo.commit("Add the decode kernel", {"kernel.py": kernel})
    repo.write({"kernel.py": kernel.replace(*re.search(r"'s/(w2, topk_weights.*?)/(.*?)/'", page).groups())})
    before = repo.contents()
    ran = run(repo.folder, "kernel.py:my_moe", "--against", "HEAD", "--out", tmp_path / "run")
    assert (ran.code, repo.contents()) == (1, before), ran
    (finding,) = record(ran).findings
    assert finding.failure.summary == "the routing weights are cast to bf16, though routing came in fp32"
    assert f"NEW is wrong: {finding.failure.summary}\n    bf16\n" in ran.out
    assert finding.failure.summary in (tmp_path / "run" / "compare.md").read_text()


def test_an_allowed_rounding_is_named_and_fails_only_bitwise(tmp_path):
    ran = compare(tmp_path, [], [UNROUNDED])
    assert (ran.code, "other rounding: gemm1 is no longer rounded\n    bf16\n" in ran.out) == (0, True), ran
    ran = compare(tmp_path, [], [UNROUNDED], "--bitwise")
    (finding,) = record(ran).findings
    assert (ran.code, finding.failure.check) == (1, "bits")
    replay = shlex.split(finding.replay)
    assert replay[:5] == ["moehunt", "compare", "old.py:minimal", "new.py:minimal", "--bitwise"]
    accepted = moehunt(tmp_path, "accept", replay[-3], "--reason", "fine", "--target", "new.py:minimal")
    assert accepted.is_one_line_error("a difference from OLD")


GELU_BUG = "results.float().sum(1)", "results.float().sum(1).mul(1.5 if activation == 'gelu' else 1)"
CLAMPS_BELOW = "gate.clamp(max=limit)", "gate.clamp(-limit, limit)"
LAST_ROW = (
    "    return results",
    "    results[-1] *= 1.1 if activation == 'gelu' and swiglu_limit else 1\n    return results",
)


@pytest.mark.parametrize(
    ("old", "new", "code"),
    [
        ([NO_CLAMP, GELU_BUG], [GELU_BUG], 0),
        ([NO_CLAMP, GELU_BUG], [CLAMPS_BELOW, GELU_BUG], 1),
        ([GELU_BUG], [GELU_BUG, LAST_ROW], 1),
    ],
    ids=["fixes one of two bugs", "fixes it wrongly", "adds a bug where OLD is wrong"],
)
def test_a_bug_of_both_excuses_only_itself(tmp_path, old, new, code):
    only = f"{PLAIN} activation=silu,gelu swiglu_limit=None,0.5 expert_map=None empty_slots=False"
    ran = compare(tmp_path, old, new, function="like_a_kernel", only=only, examples=6)
    assert (ran.code, record(ran).comparison.count("both_wrong") > 0) == (code, True), ran.out
    assert all(each.case.swiglu_limit for each in record(ran).findings)


def test_a_narrower_supports_is_newly_refused_and_a_new_excuse_is_named(tmp_path):
    narrower = "None, None)\n", 'None, None)\n\n\nminimal.supports = {"dtype": "bf16", "atomics": True}\n'
    ran = compare(tmp_path, [], [narrower], only=f"{PLAIN} dtype=fp16")
    assert (ran.code, [each.failure.summary for each in record(ran).findings]) == (
        1,
        ["it does not take dtype=fp16"],
    )
    assert "NEW's minimal declares atomics, and OLD does not: its bits may vary" in ran.out


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ([(START, f"    raise NotImplementedError\n{START}")], [], "nothing was compared"),
        ([(START, f"    import not_built\n{START}")], [], "nothing was compared"),
        ([TOO_LARGE], [TOO_LARGE], "no case with tokens passed"),
    ],
)
def test_a_comparison_that_proved_nothing_is_red(tmp_path, old, new, reason):
    ran = compare(tmp_path, old, new)
    assert (ran.code, record(ran).findings, reason in record(ran).why_unproven) == (1, [], True), ran


def test_only_checked_outputs_are_timed(tmp_path, monkeypatch):
    measure = timing.measure
    monkeypatch.setattr(timing, "measure", lambda old, new, is_decided: measure(old, new, lambda found: True))
    wrong_later = "results.float().sum(1)", "results.float().sum(1).mul(1 + (len(results) > 8))"
    configs = [f"--bench=2x1x32x32:bf16:{tokens}:even" for tokens in (8, 9)]
    ran = compare(tmp_path, [], [wrong_later], *configs)
    (timed, wrong), (finding,) = record(ran).comparison.times, record(ran).findings
    assert (ran.code, finding.case.tokens, timed.pairs, wrong.pairs) == (1, 9, 16, 0), ran
    assert timed.old_us > 0 < timed.new_us
    assert wrong.reason.startswith("NEW fails: ")


def test_wrong_usage_names_the_cause(tmp_path):
    repo = Repo(tmp_path / "project")
    repo.write({"added.py": edited(), "router.py": edited(file="routers.py")})
    for arguments, words in [
        (["kernel.py:moe"], "OLD and NEW"),
        (["kernel.py:moe", "--against", "mian"], "--against mian names no commit"),
        (["kernel.py:moe", "added.py:minimal", "--against", "main"], "one target"),
        (["kernel.py:moe", "--against", "main", "--setup", "exit 3"], "--setup exited with code 3"),
        (["added.py:minimal", "--against", "main"], "added.py is not in main"),
    ]:
        assert run(repo.folder, *arguments).is_one_line_error(words)
    assert not (repo.folder / ".moehunt").exists()


def test_users_text_stays_text_in_the_markdown():
    nasty = "``` @everyone #1 <img src=x> [a](http://example.invalid) | **b**\r\n</details>\n```\n# c\x1b"
    path = ComparedPath(name=nasty, cases={"new_wrong": 1}, details={"new_wrong": nasty})
    failure = Failure(check="exception", kind="exception", summary=nasty, evidence=nasty)

    def markdown(findings):
        run = Run(command="compare", target=nasty, started=datetime.now(UTC), notes=[nasty])
        run.comparison = Comparison(
            old=nasty, new="`", paths=[path], times=[TimeChange(config=nasty, reason=nasty)]
        )
        run.findings = [Finding(id="F-1", failure=failure, case=SMALL, replay=nasty)] * findings
        return pull_request_markdown(run)

    html = MarkdownIt().render(markdown(1))
    outside_code = re.sub(r"<code.*?</code>", "", html, flags=re.S)
    assert html.count("@everyone") >= 10
    assert not re.search(r"everyone|img|invalid|#1|<h1|\x1b", outside_code)
    assert (outside_code.count("</details>"), "\x1b" in html) == (1, False)
    assert len(markdown(1000)) < 65_536
    assert "cut short" in markdown(1000)


def test_the_actions_script_passes_its_inputs_as_words_and_keeps_the_exit_code(tmp_path):
    """A stand-in for Python notes its arguments, and ends as a comparison with a finding does."""
    python, variables = tmp_path / "py thon", {"RUNNER_TEMP": tmp_path, "PATH": os.environ["PATH"]}
    python.write_text(
        '#!/bin/bash\n[[ $2 == -c ]] && exit\nprintf "%s\\n" "$@" > words\n'
        'echo found > "${6#--out=}/compare.md"\nexit 1\n'
    )
    python.chmod(0o755)
    variables |= {name: tmp_path / name for name in ("GITHUB_OUTPUT", "GITHUB_STEP_SUMMARY")}
    variables |= {
        "PYTHON": python,
        "TARGET": "a b.py:f",
        "AGAINST": "$(x)",
        "FLAGS": " --setup=make *\n\n--bitwise\n",
    }
    script = GUIDE.parents[1] / ".github" / "actions" / "compare" / "compare.sh"
    done = subprocess.run(["bash", script], cwd=tmp_path, env=variables, capture_output=True, check=False)
    assert (done.returncode, (tmp_path / "GITHUB_STEP_SUMMARY").read_text()) == (1, "found\n")
    words = (tmp_path / "words").read_text().splitlines()
    assert [words[4], *words[6:]] == ["--against=$(x)", "--setup=make *", "--bitwise", "--", "a b.py:f"]
