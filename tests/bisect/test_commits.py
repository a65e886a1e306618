"""Bisecting real git histories."""

import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest
from support import COMMAND, write_target

from moehunt.cases.case import Case
from moehunt.cases.errors import InvalidInput
from moehunt.cases.versioned import store
from moehunt.harness.bisect.commits import Commits, repository
from moehunt.harness.bisect.finding import tries_to_trust
from moehunt.harness.bisect.history import Checkouts
from moehunt.harness.jobs import CheckJob, Revision
from moehunt.reports.records.contracts import PinnedContract, PinnedFunction, PinnedPath, save_contract
from moehunt.reports.records.findings import CASE_FORMAT, CaseFile, Failure, load_case

ROOT = Path(__file__).parents[2]
FIRST_RELEASE = "fa045d9"
TINY = Case(tokens=1, experts=1, top_k=1, hidden=4, intermediate=4, routing="given")
SUM = "return results.float().sum(1).to(dtype)"
WRONG = (SUM, "return (results.float().sum(1) + 0.5).to(dtype)")
CRASH = (SUM, "__import__('ctypes').string_at(0)")
CAST = ("* topk_weights[tokens, choices, None]", "* topk_weights[tokens, choices, None].to(dtype)")
UNRELATED = ("weighted.to(dtype)", "(weighted + 9).to(dtype)")
HARMLESS = ("activate(gate_up.float(), ", "activate(gate_up.float() * 1, ")


def long_history(repo, bug):
    """40 commits. The one that git tries first has another bug, and ours comes in on a side branch."""
    repo.pad(4)
    repo.commit("Break the import", {"layers/__init__.py": "import ("})
    repo.pad(10)
    repo.commit("Mend it, and bring an unrelated bug", {"layers/__init__.py": ""} | repo.layer(UNRELATED))
    repo.pad(9)
    repo.commit("Mend the unrelated bug", repo.layer())
    repo.git("checkout", "--quiet", "-b", "side")
    repo.pad(2)
    planted = repo.commit("Plant the bug", repo.layer(bug))
    repo.pad(3)
    repo.git("checkout", "--quiet", "main")
    repo.pad(3)
    repo.git("merge", "--quiet", "--no-ff", "--no-edit", "side")
    repo.pad(3)
    assert repo.git("rev-list", "--count", "HEAD") == "40"
    return planted


def short_history(repo, *edits):
    repo.pad(1)
    planted = repo.commit("Plant the bug", repo.layer(*edits))
    repo.pad(1)
    return planted


def culprit(ran):
    assert ran.code == 0, ran.out
    return ran.out.splitlines()[-1]


@pytest.mark.parametrize(
    ("bug", "evidence"),
    [(WRONG, "over budget"), (CRASH, "killed by SIGSEGV"), (CAST, "routing weights are cast to bf16")],
    ids=["wrong result", "crash", "cast"],
)
def test_it_names_the_planted_commit_and_leaves_the_repository_alone(
    repo, run_bisect, case_file, bug, evidence
):
    planted = long_history(repo, bug)
    repo.write({"layers/plain.py": "uncommitted = (", "notes.txt": "untracked"})
    before = repo.contents()
    ran = run_bisect(good=repo.first, case=case_file)
    assert culprit(ran) == planted
    assert repo.contents() == before
    first_step = [line for line in ran.out.splitlines() if line.startswith(("good", "bad", "skip"))][2]
    assert first_step.startswith("skip")
    assert "fails in another way" in first_step
    ending = ran.out.partition("first bad commit")[2]
    assert all(each in ending for each in ("Plant the bug", "layers/plain.py | 2 +-", "passes", evidence))


def test_without_a_good_commit_it_searches_backwards_past_those_that_it_cannot_test(
    repo, run_bisect, case_file
):
    repo.pad(4)
    planted = repo.commit("Plant the bug", repo.layer(WRONG))
    repo.commit("Break the import", {"layers/__init__.py": "import ("})
    repo.commit("Mend it", {"layers/__init__.py": ""})
    ran = run_bisect(case=case_file)
    assert culprit(ran) == planted
    assert [line.split()[0] for line in ran.out.splitlines()[:3]] == ["skip", "bad", "following"]
    with pytest.raises(InvalidInput, match="--good, or a finding with --case"):
        run_bisect(rounding=True)


def test_a_case_that_never_passed_is_traced_to_where_it_first_fails(repo, run_bisect, case_file):
    repo.pad(1)
    added = repo.commit("Add a target", {"new.py": "from layers.plain import minimal"} | repo.layer(WRONG))
    repo.pad(3)
    ran = run_bisect("new.py:minimal", case=case_file)
    assert ran.code == 3
    assert ran.out.splitlines()[-1].endswith(f"it fails as far back as {added[:7]}  Add a target")


def test_with_nothing_named_it_hunts_and_passes_over_an_old_bug(repo, run_bisect, tmp_path):
    old = ("    dtype = hidden_states.dtype\n", "    dtype = hidden_states.dtype\n    assert len(w1) != 4\n")
    good = repo.commit("Have an old bug", repo.layer(old))
    planted = short_history(repo, old, (SUM, "return results[:, :2].float().sum(1).to(dtype)"))
    before = repo.contents()
    ran = run_bisect(good=good, seed=1, only=["dtype=fp32"], out=tmp_path / "out")
    assert culprit(ran) == planted
    assert repo.contents() == before
    (finding,) = (tmp_path / "out" / "findings").iterdir()
    assert load_case(finding).case.top_k == 3
    assert (tmp_path / "out" / "bisect.txt").read_text() == ran.out


def test_a_router_is_bisected_like_a_layer(repo, run_bisect):
    router = "def route(router_logits, top_k):\n    return router_logits.float().softmax(1).topk(top_k{})\n"
    good = repo.commit("Add a router", {"kernel.py": router.format("")})
    unchanged = repo.pad(1)[0]
    planted = repo.commit("Take the worst experts", {"kernel.py": router.format(", largest=False")})
    repo.pad(1)
    ran = run_bisect("kernel.py:route", good=good, seed=1, examples=20)
    assert culprit(ran) == planted
    assert "takes experts" in ran.out
    assert run_bisect("kernel.py:route", good=good, bad=unchanged, seed=1, examples=2).code == 3


def test_with_no_failing_case_it_follows_one_step_of_the_rounding(repo, run_bisect):
    gemm1 = ("w1, None, expert).to(dtype)\n        product", "w1, None, expert)\n        product")
    gemm2 = ("linear(product, w2, None, expert) *", "linear(product, w2, None, expert).to(dtype) *")
    repo.commit("Keep gemm1 in fp32", repo.layer(gemm1))
    planted = short_history(repo, gemm1, gemm2)
    only = ["dtype=bf16", "tokens=16", "hidden=64", "intermediate=64"]
    ran = run_bisect(good=repo.first, seed=1, examples=2, only=only)
    assert culprit(ran) == planted
    assert "gemm2 is now rounded to bf16" in ran.out

    repo.commit("Change the text alone", repo.layer(gemm1, gemm2, HARMLESS))
    ran = run_bisect(good=planted, rounding=True, only=only)
    assert ran.code == 3
    assert ran.out.splitlines()[-1].startswith("inconclusive: the ends round alike")


def test_a_parameter_that_the_pinned_contract_has_is_followed(repo, run_bisect, case_file, tmp_path):
    case, contract = load_case(case_file).case, tmp_path / "contract.json"
    pinned = PinnedFunction(("swiglu_limit",), {"cpu": {"bf16": PinnedPath(case, None)}})
    save_contract(PinnedContract({"moe": pinned}), contract)
    lost = Failure(check="contract", kind="dropped option", summary="", site="lost swiglu_limit")
    store(case_file, CASE_FORMAT, CaseFile(case=case, failure=lost))
    good = repo.commit("Take a limit", {"kernel.py": "from layers.plain import like_a_kernel as moe"})
    planted = repo.commit("Lose it", {"kernel.py": "from layers.plain import minimal as moe"})
    repo.pad(1)
    assert culprit(run_bisect(good=good, case=case_file, contract=contract)) == planted


def failing_on(tmp_path, condition):
    """The bug shows only in the processes whose number `n` meets the condition."""
    counter = tmp_path / "counter"
    count = f"n = open({str(counter)!r}, 'ab', 0); n.write(b'.'); n = n.tell()\nFP8 ="
    return ("\nFP8 =", f"\n{count}"), (SUM, f"assert not ({condition}), 'a race'\n    {SUM}")


@pytest.mark.parametrize(
    "condition", ["n % 2", "n <= 3 or n % 4 == 3"], ids=["flaky at the bad end", "steady at the bad end"]
)
def test_a_flaky_pass_is_not_trusted(repo, run_bisect, case_file, tmp_path, condition):
    planted = repo.commit("Plant the bug", repo.layer(*failing_on(tmp_path, condition)))
    repo.pad(3)
    ran = run_bisect(good=repo.first, case=case_file)
    assert culprit(ran) == planted
    assert "fails at try" in ran.out


def test_a_rarer_failure_needs_more_passes():
    for failures, tries in ((8, 16), (8, 40), (2, 100)):
        assert (1 - failures / tries) ** tries_to_trust(failures, tries) < 0.005
    assert tries_to_trust(3, 3) < 10


def test_a_culprit_among_skipped_commits_is_not_guessed(repo, run_bisect, case_file):
    repo.pad(1)
    broken = repo.commit("Break the import", {"layers/__init__.py": "import ("} | repo.layer(WRONG))
    mended = repo.commit("Mend the \x1b[31mimport", {"layers/__init__.py": ""})
    repo.pad(1)
    ran = run_bisect(good=repo.first, case=case_file)
    assert ran.code == 3
    assert "fails to import: SyntaxError" in ran.out
    remaining = ran.out.partition("2 commits in the remaining range")[2]
    assert broken[:7] in remaining
    assert mended[:7] in remaining
    assert "\x1b" not in ran.out


def test_setup_builds_each_commit_from_a_clean_tree(repo, run_bisect, case_file):
    build = "test ! -e $MOEHUNT_SITE/built.py && cp layers/plain.py $MOEHUNT_SITE/built.py\n"
    good = repo.commit("Need a build", {"kernel.py": "from built import minimal as moe", "build.sh": build})
    repo.commit("Break the build", {"build.sh": "echo no compiler >&2; exit 7"})
    repo.commit("Mend the build", {"build.sh": build})
    planted = repo.commit("Plant the bug", repo.layer(WRONG))
    ran = run_bisect(good=good, case=case_file, setup="sh build.sh")
    assert culprit(ran) == planted
    with pytest.raises(InvalidInput, match=r"at --good .*--setup exited with code 7: no compiler"):
        run_bisect(good="HEAD~2", case=case_file, setup="sh build.sh")


def test_an_uncommitted_caller_gets_each_commit_despite_an_editable_install(repo, run_bisect, case_file):
    planted = short_history(repo, WRONG)
    hook = f"""import importlib.util, sys
class Editable:
    def find_spec(name, path, target=None):
        if name == "installed":
            return importlib.util.spec_from_file_location(name, "{repo.folder}/layers/__init__.py")
sys.meta_path.append(Editable)
from installed.plain import minimal as moe
"""
    repo.write({"caller.py": hook})
    before = repo.contents()
    assert culprit(run_bisect("caller.py:moe", good=repo.first, case=case_file)) == planted
    assert repo.contents() == before


def test_code_from_elsewhere_is_never_judged_as_the_commits(repo, run_bisect, case_file, tmp_path):
    short_history(repo, WRONG)
    shutil.copy(repo.folder / "layers" / "plain.py", tmp_path / "copy_of_it.py")
    with pytest.raises(InvalidInput, match="imports nothing from this revision"):
        run_bisect(f"{tmp_path}/copy_of_it.py:minimal", good=repo.first, case=case_file)
    by_path = f"""import importlib.util, sys
spec = importlib.util.spec_from_file_location("plain", "{repo.folder}/layers/plain.py")
spec.loader.exec_module(sys.modules.setdefault("plain", importlib.util.module_from_spec(spec)))
from plain import minimal as moe
"""
    repo.commit("Import by an absolute path", {"kernel.py": by_path})
    with pytest.raises(InvalidInput, match=r"its module plain came from .*project/layers/plain\.py"):
        run_bisect(good=repo.first, case=case_file)


def outcome_at(checkouts, pool, revision):
    return checkouts.start(pool, revision).submit(CheckJob(TINY, 0)).result().verdict.outcome


def test_the_built_in_kernels_and_what_they_import_come_from_each_commit(repo, pools, tmp_path):
    for name in ("cases", "harness", "kernels", "reference", "reports"):
        shutil.copytree(ROOT / name, name, ignore=shutil.ignore_patterns("__pycache__"))
    good = repo.commit("Add moehunt")
    wrapped = """
import functools
from moehunt.cases.since_removed import OFFSET
fused_moe = functools.wraps(fused_moe)(lambda hidden_states, **others: hidden_states + OFFSET)
"""
    files = {
        "kernels/moe.py": Path("kernels/moe.py").read_text() + wrapped,
        "cases/since_removed.py": "OFFSET = 1",
    }
    planted = repo.commit("Plant the bug", files)
    checkouts = Checkouts(Commits("triton", repository("triton", None), good, planted, tmp_path), tmp_path)
    assert [outcome_at(checkouts, pools[0], each) for each in (planted, good)] == ["failed", "passed"]
    assert "moehunt_revision" not in Path("kernels/moe.py").read_text()


def test_the_kernels_of_the_first_release_run_under_this_harness(pools, tmp_path):
    if subprocess.run(["git", "-C", ROOT, "cat-file", "-e", FIRST_RELEASE], check=False).returncode:
        pytest.skip("this copy of moehunt lacks its git history")
    commits = Commits("triton", ROOT.resolve(), FIRST_RELEASE, "HEAD", tmp_path)
    assert outcome_at(Checkouts(commits, tmp_path), pools[0], commits.good) == "passed"


def test_the_harness_stays_when_its_own_checkout_is_searched(pools, tmp_path):
    write_target(tmp_path)
    origin = Revision(home=tmp_path, site=tmp_path / "site", cwd=tmp_path, moves={ROOT.resolve(): tmp_path})
    pools[0].switch_to(f"{tmp_path}/kernel.py:minimal", origin)
    assert pools[0].submit(CheckJob(TINY, 0)).result().verdict.outcome == "passed"


def test_a_shallow_clone_is_searched_from_outside(repo, run_bisect, case_file, tmp_path, monkeypatch):
    good = repo.pad(2)[-1]
    planted = short_history(repo, WRONG)
    repo.git("clone", "--quiet", "--depth=4", f"file://{repo.folder}", str(tmp_path / "a clone"))
    monkeypatch.chdir(tmp_path)
    assert culprit(run_bisect("kernel:moe", good=good, case=case_file, repo=Path("a clone"))) == planted
    with pytest.raises(InvalidInput, match="the clone is shallow"):
        run_bisect("a clone/kernel.py:moe", good=repo.first, case=case_file)


def test_wrong_ends_and_options_are_refused(repo, run_bisect, case_file, tmp_path):
    planted = short_history(repo, WRONG)
    for options, message in (
        ({"good": planted}, "at --good .*Plant the bug.* must pass, but it fails"),
        ({"bad": f"{planted}~"}, "at --bad .* must fail, but it passes"),
        ({"good": "HEAD", "bad": planted}, "swapped"),
        ({"good": "main"}, "the same commit"),
        ({"good": "--all"}, "--good --all names no commit"),
        ({"repo": tmp_path}, "no git checkout"),
        ({"repo": repo.folder, "package": "layers"}, "choose one"),
        ({"rounding": True}, "choose among --case and --rounding"),
        ({"case": tmp_path / "none.json"}, "no such file"),
        ({"target": "none.py:moe"}, "there is no file none.py"),
    ):
        with pytest.raises(InvalidInput, match=message):
            run_bisect(**{"good": repo.first, "case": case_file} | options)


def test_ctrl_c_ends_the_build_and_leaves_nothing(repo, case_file, tmp_path):
    short_history(repo, WRONG)
    before, scratch, pid_file = repo.contents(), tmp_path / "scratch", tmp_path / "pid"
    scratch.mkdir()
    build = f"echo $$ > {pid_file}.new; mv {pid_file}.new {pid_file}; exec sleep 600"
    options = ["--good", repo.first, "--case", case_file, "--setup", build]
    # As in a git hook.
    environment = os.environ | {"TMPDIR": str(scratch), "GIT_DIR": str(repo.folder / ".git")}
    with subprocess.Popen([*COMMAND, "bisect", "kernel.py:moe", *options], env=environment) as process:
        while not pid_file.exists() and process.poll() is None:
            time.sleep(0.05)
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130
    assert not Path("/proc", pid_file.read_text().strip()).exists()
    assert repo.contents() == before
    assert not list(scratch.iterdir())
