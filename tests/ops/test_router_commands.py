"""One router bug through every command: nothing outside the op knows that it is not the layer."""

import os
import subprocess
import sys

import pytest
from support import Judge, function, moehunt, write_target

from moehunt.cases.errors import InvalidInput
from moehunt.cases.fields import active_options
from moehunt.harness.hunt.baseline import SHIPPED
from moehunt.harness.hunt.tasks import narrowed

TARGET = "kernel.py:route"
BUG = ("scores + bias", "scores")
QUICK = ["--workers", "1", "--seed", "1", "--examples", "15"]


@pytest.fixture(scope="module")
def hunted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("router")
    write_target(folder, BUG, file="routers.py")
    return moehunt(folder, "hunt", TARGET, *QUICK, "--out", "run")


@pytest.fixture
def finding(hunted, tmp_path):
    write_target(tmp_path, BUG, file="routers.py")
    (file,) = (hunted.folder / "run" / "findings").iterdir()
    return file


def test_the_finding_is_shrunk_and_speaks_of_experts(hunted):
    (found,) = hunted.run.findings
    assert (hunted.code, found.failure.code) == (1, "ignored:e_score_correction_bias"), hunted
    assert (found.case.op, list(active_options(found.case))) == ("router", ["e_score_correction_bias"])
    assert (found.case.top_k, found.case.tokens <= 4, found.case.experts <= 4) == (1, True, True)
    assert ("takes experts" in hunted.out, "hidden" in hunted.out) == (True, False), hunted.out
    assert moehunt(hunted.folder, "report", "run", "--out", "all.html").code == 0
    assert all(found.id in (hunted.folder / page).read_text() for page in ("run/report.html", "all.html"))


def test_replay_and_its_script_fail_until_the_fix(finding, tmp_path):
    ran = moehunt(tmp_path, "replay", finding, "--target", TARGET, "--script", "--out", "again")
    assert (ran.code, "still fails" in ran.out) == (1, True), ran
    command = [sys.executable, "-B", *(tmp_path / "again" / "scripts").iterdir()]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, "topk_ids[" in done.stdout) == (1, True), done
    write_target(tmp_path, file="routers.py")
    assert subprocess.run(command, capture_output=True).returncode == 0
    ran = moehunt(tmp_path, "replay", finding, "--target", TARGET)
    assert (ran.code, "fixed" in ran.out) == (0, True), ran


def test_an_accepted_finding_is_known_and_another_bug_is_new(finding, tmp_path):
    assert moehunt(tmp_path, "accept", finding, "--target", TARGET, "--reason", "later").code == 0
    ran = moehunt(tmp_path, "hunt", TARGET, *QUICK)
    assert (ran.code, [each.known for each in ran.run.findings]) == (0, ["later"]), ran
    write_target(tmp_path, BUG, ("if renormalize:", "if False:"), file="routers.py")
    ran = moehunt(tmp_path, "hunt", TARGET, *QUICK)
    assert [each.failure.code for each in ran.run.new_findings] == ["ignored:renormalize"], ran


def test_a_shipped_nan_excuses_no_wrong_experts(tmp_path):
    """Megatron's F-2ea4, in a router that has it too. Both bugs need sigmoid scores."""
    no_epsilon = (
        "weights / (weights.sum(1, keepdim=True) + 1e-20)",
        "weights.half() / weights.half().sum(1, True)",
    )
    worst = "ranks.topk(top_k)", "ranks.topk(top_k, largest=scoring_func != 'sigmoid' or top_k == 2)"
    write_target(tmp_path, no_epsilon, worst, file="routers.py")
    fixed = "tokens=1 experts=4 top_k=1 logits_dtype=fp16 logit_values=normal renormalize=true claim=None"
    fixed += (
        " scoring_func=sigmoid num_expert_group=None e_score_correction_bias=None routed_scaling_factor=1"
    )
    flags = [word for each in fixed.split() for word in ("--only", each)]
    ran = moehunt(tmp_path, "hunt", TARGET, *QUICK, *flags, "--known", SHIPPED["megatron.known.json"])
    found = [(bool(each.known), each.failure.check) for each in ran.run.findings]
    assert (ran.code, found) == (1, [(True, "finite"), (False, "budget")]), ran


def test_bisect_names_the_commit(finding, tmp_path):
    def git(*words):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        return subprocess.check_output(["git", *identity, *words], cwd=tmp_path, text=True).strip()

    git("init", "-q")
    for number in range(4):
        write_target(tmp_path, *([BUG] if number >= 2 else []), file="routers.py")
        git("add", "kernel.py")
        git("commit", "-q", "--allow-empty", "-m", f"change {number}")
    ran = moehunt(tmp_path, "bisect", TARGET, "--good", "HEAD~3", "--case", finding)
    assert (ran.code, git("rev-parse", "HEAD~1")[:7] in ran.out.splitlines()[-1]) == (0, True), ran


def test_the_plugin_hunts_a_router_and_replays_its_case(finding, tmp_path):
    (tmp_path / "test_it.py").write_text(
        "from moehunt.harness.testing import hunt\n"
        f"test_it = hunt({TARGET!r}, examples=15, seed=1, workers=1, cases={str(finding)!r})\n"
    )
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    failed = [line.split()[1] for line in done.stdout.splitlines() if line.startswith("FAILED")]
    assert failed[:2] == ["test_it.py::test_it[hunt]", f"test_it.py::test_it[saved-{finding.stem}]"], (
        done.stdout
    )
    assert "e_score_correction_bias is ignored" in done.stdout


def test_commands_for_layers_say_why_they_cannot_take_a_router(finding, tmp_path):
    flags = "--op", "layer", "--shape", "4x2x32x32", "--tokens", "1", "--device", "cpu"
    ran = moehunt(tmp_path, "bench", TARGET, *flags)
    assert (ran.code, "it computes only router" in ran.out) == (1, True), ran
    assert moehunt(tmp_path, "hunt", TARGET, "--large", "--workers", 1).is_one_line_error("only router")


def test_a_filter_on_a_field_that_a_router_lacks_says_so():
    with pytest.raises(InvalidInput, match="dtype=bf16: a router has no dtype"):
        narrowed([Judge(function("route", file="routers.py")).space], {"dtype": ("bf16",)})
