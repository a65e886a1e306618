"""The pytest plugin, in a user's project that one run of pytest puts through everything."""

import os
import shlex
import subprocess
import sys
from xml.etree import ElementTree

import pytest
from support import SMALL, edited, function

from moehunt.cases.errors import InvalidInput
from moehunt.harness.hunt.baseline import Baseline
from moehunt.harness.jobs import InternalError, TargetInfo
from moehunt.harness.targets.signature import read_signature
from moehunt.harness.testing import running
from moehunt.harness.testing.collecting import HuntConfig, Item, collect
from moehunt.reports.records.findings import CaseFile, Failure, Finding, load_case, save_finding

TINY = SMALL.replace(tokens=1, experts=1, top_k=1, hidden=1, intermediate=1, routing="given")
WRONG = Failure(check="budget", kind="wrong result", summary="the output is outside its error budget")
KERNEL = """
import ctypes, time
from layers import minimal as right  # found only through pytest's `pythonpath`

def crashes(hidden_states, w1, w2, topk_weights, topk_ids):
    ctypes.string_at(0)

def hangs(hidden_states, w1, w2, topk_weights, topk_ids):
    time.sleep(600)

def refuses(hidden_states, w1, w2, topk_weights, topk_ids):
    raise NotImplementedError("no GPU for this")

def off_by_one(hidden_states, w1, w2, topk_weights, topk_ids):
    return right(hidden_states, w1, w2, topk_weights, topk_ids) + (len(hidden_states) > 2)

for each in (crashes, hangs, refuses, off_by_one):
    each.supports = dict.fromkeys(["tokens", "experts", "top_k", "hidden", "intermediate"], 1) | {
        "dtype": "fp32", "contiguous": True, "static_scales": "fitted", "group_size": None, "block_rows": None
    } | dict.fromkeys(["hidden_values", "logit_values", "weight_values"], "normal")
off_by_one.supports["tokens"] = [1, 2, 3, 4]
"""
SETTINGS = """
[tool.pytest.ini_options]
pythonpath = ["lib"]
addopts = "--strict-markers"

[tool.moehunt]
target = "kernel.py:off_by_one"
cases = "saved cases"
examples = 8
timeout = 3
device = "cpu"

[[tool.moehunt.known]]
finding = "F-three.json"
reason = "batches are small"

[[tool.moehunt.known]]
finding = "saved cases/F-one.json"
reason = "long fixed"
"""
TESTS = """
from moehunt.harness.testing import hunt

test_known = hunt()
test_right = hunt("kernel.py:right", examples=3)
test_crash = hunt("kernel.py:crashes", cases="saved cases/F-one.json")
test_hang = hunt("kernel.py:hangs", cases="saved cases/F-one.json")
test_refusal = hunt("kernel.py:refuses", cases="saved cases/F-one.json", time=0.1)
test_typo = hunt("kernel.py:rigth")
"""
CHOSEN = "(known and not shipped) or saved or (hunt] and not crash and not hang) or (right and zero-tokens)"


def write_project(folder):
    for name, text in {
        "kernel.py": KERNEL,
        "lib/layers.py": edited(),
        "pyproject.toml": SETTINGS,
        "tests/test_moe.py": TESTS,
    }.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    for name, tokens in {"F-three": 3, "saved cases/F-one": 1, "saved cases/F-four": 4}.items():
        save_finding(Finding(id="", failure=WRONG, case=TINY.replace(tokens=tokens)), folder / f"{name}.json")
    return folder


def run_python(folder, *words):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    return subprocess.run(
        [sys.executable, *words], cwd=folder, env=environment, capture_output=True, text=True, timeout=600
    )


def test_under_xdist_every_kind_of_verdict_is_a_tests_outcome(tmp_path):
    folder = write_project(tmp_path) / "tests"
    done = run_python(folder, "-m", "pytest", "-n", "2", "-k", CHOSEN, "--junitxml", "out.xml")
    outcomes = {
        test.get("name"): next((f"{each.get('type') or each.tag} {each.get('message')}" for each in test), "")
        for test in ElementTree.parse(folder / "out.xml").iter("testcase")
    }
    expected = {
        "test_known[hunt]": "",
        "test_known[known-F-three]": "pytest.xfail F-three is known: batches are small",
        "test_known[known-F-one]": "pytest.skip F-one no longer fails as recorded",
        "test_known[saved-F-one]": "",
        "test_known[saved-F-four]": "pytest.xfail F-three is known",
        "test_right[hunt]": "",
        "test_right[shipped-zero-tokens-reach-the-kernels]": "",
        "test_crash[saved-F-one]": "the process was killed by SIGSEGV",
        "test_hang[saved-F-one]": "no answer in",
        "test_refusal[hunt]": "no case could be judged",
        "test_refusal[saved-F-one]": "it is not fixed; refused: no GPU for this",
        "test_typo[hunt]": "did you mean 'right'?",
    }
    assert (done.returncode, outcomes.keys()) == (1, expected.keys()), done.stdout
    for name, words in expected.items():
        assert words in outcomes[name] and bool(words) == bool(outcomes[name]), done.stdout
    command = shlex.split(outcomes["test_crash[saved-F-one]"].partition("  replay  ")[2])
    assert command[3:5] == ["--target", "../kernel.py:crashes"]
    assert load_case(folder / command[2]).failure.check == "crash"


def test_a_hunt_that_ends_in_an_error_reports_its_findings_and_a_huge_case_is_not_tried(
    tmp_path, monkeypatch
):
    class Pool:
        """A device of one byte, with no worker."""

        target, size, on_gpu, notes = "kernel.py:f", 1, False, ()
        info = TargetInfo((read_signature(function("minimal"), gpu=False),), "cpu", {}, 1, False)

    def explore(engine, *rest):
        engine.add_finding(Finding(id="F-1", failure=WRONG, case=TINY))
        raise InternalError("no worker is left")

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(running, "explore", explore)
    config = HuntConfig({"target": Pool.target}, Baseline(), tmp_path)
    with pytest.raises(pytest.fail.Exception, match="not fixed; refused: it needs about"):
        running.TargetSession(config, Pool()).run(
            Item("", config, CaseFile(case=TINY, failure=WRONG), is_own=True)
        )
    with pytest.raises(InternalError, match=r"moehunt replay .*F-1"):
        running.TargetSession(config, Pool()).run(Item("hunt", config))


def test_a_suite_that_does_not_use_it_imports_only_the_plugin(tmp_path):
    (tmp_path / "test_other.py").write_text(
        "import sys\n"
        "def test(pytestconfig):\n"
        "    assert pytestconfig.pluginmanager.has_plugin('moehunt')\n"
        "    ours = {name for name in sys.modules if name.startswith(('moehunt', 'torch', 'msgspec'))}\n"
        "    assert ours == {'moehunt', 'moehunt.harness', 'moehunt.harness.pytest_plugin'}\n"
    )
    done = run_python(tmp_path, "-m", "pytest")
    assert done.returncode == 0, done.stdout


def test_flags_win_over_the_test_file_and_that_over_the_settings(tmp_path):
    write_project(tmp_path)
    options = collect({"seed": 1, "workers": 3}, {"seed": 2, "time": "5m"}, tmp_path, tmp_path)[
        0
    ].config.options
    assert (options["seed"], options["workers"], options["timeout"]) == (2, 3, "3")
    assert (options["time"], options.get("examples")) == ("5m", None)


def test_cases_that_lie_deeper_are_not_silently_skipped(tmp_path):
    written = {"target": "triton", "cases": "mine"}
    (tmp_path / "mine" / "fp8").mkdir(parents=True)
    assert collect(written, {}, tmp_path, tmp_path)[0].name == "hunt"
    save_finding(Finding(id="", failure=WRONG, case=TINY), tmp_path / "mine" / "fp8" / "F-1.json")
    with pytest.raises(InvalidInput, match="name each, as mine/fp8"):
        collect(written, {}, tmp_path, tmp_path)


def test_a_function_is_known_by_its_file(tmp_path):
    target = collect({"target": edited}, {}, tmp_path, tmp_path)[0].config.options["target"]
    assert target == f"{os.path.relpath(edited.__code__.co_filename, tmp_path)}:edited"


@pytest.mark.parametrize(
    ("written", "words"),
    [
        ({}, "name a target"),
        ({"target": lambda: None}, "top level"),
        ({"target": "gone.py:f"}, "there is no file gone.py"),
        ({"target": "triton", "examples": "9"}, "examples must be a whole number"),
        ({"target": "triton", "cases": ["gone"]}, "gone: no such file"),
    ],
)
def test_wrong_arguments_are_reported_at_collection(tmp_path, written, words):
    with pytest.raises(InvalidInput, match=words):
        collect(written, {}, tmp_path, tmp_path)
