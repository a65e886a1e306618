"""`moehunt bench` and `nox -s bench`, as a user runs them. A sleep stands for a slow kernel."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import DEVICE, Ran

from moehunt.harness.cli import main
from moehunt.harness.targets import registry
from moehunt.reports.records.run import load_run, save_run

ROOT = Path(__file__).parents[2]
CELLS = ["--shape", "4x2x32x32", "--device", "cpu"]
TARGETS = """
import os, signal, time
from moehunt.harness.adapters.torch.grouped_mm import grouped_mm

def target(change):
    def layer(hidden_states, w1, w2, router_logits, top_k, renormalize):
        out = grouped_mm(hidden_states, w1, w2, router_logits, top_k, renormalize)
        change(out)
        return out
    return layer

def given(hidden_states, w1, w2, topk_weights, topk_ids):
    gate, up = (w1[topk_ids].float() @ hidden_states.float()[:, None, :, None]).chunk(2, 2)
    results = (w2[topk_ids].float() @ (gate * gate.sigmoid() * up))[..., 0]
    return (results * topk_weights[..., None]).sum(1).to(hidden_states.dtype)

calls = []
slow = target(lambda out: time.sleep(0.002))
wrong = target(lambda out: out.mul_(2))
crashes = target(lambda out: len(out) == 2 and os.kill(os.getpid(), signal.SIGSEGV))
hangs = target(lambda out: time.sleep(600))
# Ctrl-C, once the second cell is being timed: preparing it takes 13 calls.
@target
def interrupts(out):
    calls.append(len(out))
    if calls.count(2) == 20:
        os.kill(int(os.environ["COMMAND_PID"]), signal.SIGINT)
        time.sleep(600)
"""


@pytest.fixture
def bench(tmp_path, monkeypatch, capsys):
    """In this process, so that only the workers have torch to import."""
    (tmp_path / "k.py").write_text(TARGETS)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("COMMAND_PID", str(os.getpid()))
    monkeypatch.setattr("signal.signal", lambda *handler: None)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["moehunt", "bench", *CELLS, *arguments])
        with pytest.raises(SystemExit) as ended:
            main()
        return Ran(ended.value.code, *capsys.readouterr(), tmp_path)

    return run


def outcomes(run):
    return {(each.target, each.tokens): each.outcome for each in run.timings}


def test_a_wrong_target_and_a_crash_cost_only_their_own_timings(bench):
    ran = bench("k.py:slow", "k.py:wrong", "k.py:crashes", "k.py:given", "--tokens", "1,2,3")
    assert ran.code == 1, ran
    by_tokens = {"slow": "ttt", "wrong": "fff", "crashes": "tff", "given": "ttt"}
    assert outcomes(ran.run) == {
        (f"k.py:{name}", tokens): {"t": "timed", "f": "failed"}[letter]
        for name, letters in by_tokens.items()
        for tokens, letter in enumerate(letters, 1)
    }
    slow, wrong, _, given = ran.run.timings[:4]
    assert 2000 < slow.low <= slow.median <= slow.high
    assert slow.samples >= 9
    assert 0 < slow.share <= 1
    assert slow.weight_bytes == 2 * 3 * 32 * 32 * 2
    assert (wrong.median, given.case.routing) == (0, "given")
    for words in ("k.py:given*", "outside its error budget", "killed by SIGSEGV", "7 timed, 5 failed"):
        assert words in ran.out
    (junit,) = ran.folder.glob(".moehunt/runs/*/junit.xml")
    assert 'tests="12" failures="5"' in junit.read_text()


def test_against_fails_on_a_slowdown_and_takes_only_the_same_machine(bench, tmp_path):
    assert bench("k.py:slow", "--tokens", "1", "--out", "before").code == 0
    before = load_run(tmp_path / "before")
    before.timings[0].low = before.timings[0].median = before.timings[0].high = 1000
    save_run(before, tmp_path / "before")
    ran = bench("k.py:slow", "--tokens", "1", "--against", "before")
    assert (ran.code, ran.run.timings[0].before, "SLOWER" in ran.out) == (1, 1000, True), ran
    assert bench("k.py:slow", "--tokens", "2", "--against", "before").is_one_line_error("timed none")
    before.environment["gpu"] = "NVIDIA H200"
    save_run(before, tmp_path / "before")
    assert bench("k.py:slow", "--tokens", "1", "--against", "before").is_one_line_error("from NVIDIA H200")


def test_ctrl_c_keeps_what_was_timed_and_a_missing_target_spoils_no_other(bench):
    ran = bench("k.py:interrupts", "k.py:missing", "--tokens", "1,2")
    assert outcomes(ran.run) == {
        ("k.py:interrupts", 1): "timed",
        ("k.py:missing", 1): "failed",
        ("k.py:missing", 2): "failed",
    }
    assert (ran.code, "unknown function 'missing'" in ran.err.splitlines()[-1]) == (2, True), ran


def test_a_target_that_crashes_as_it_is_imported_spoils_no_other(bench, tmp_path):
    (tmp_path / "broken.py").write_text("import ctypes; ctypes.string_at(8)")
    ran = bench("broken.py:layer", "k.py:slow", "--tokens", "1")
    assert outcomes(ran.run) == {("broken.py:layer", 1): "failed", ("k.py:slow", 1): "timed"}
    assert (ran.code, "fails to import: the process was killed by SIGSEGV" in ran.err) == (2, True), ran


def test_all_peers_adds_those_that_are_installed_and_names_the_others(bench, monkeypatch):
    monkeypatch.setattr(registry, "PEERS", ("torch", "vllm-humming"))
    monkeypatch.setitem(sys.modules, "humming", None)  # to Python, it is now absent
    ran = bench("k.py:slow", "--all-peers", "--tokens", "1")
    assert (ran.code, outcomes(ran.run)) == (0, {("k.py:slow", 1): "timed", ("torch", 1): "timed"}), ran
    assert "vllm-humming was not timed: pip install humming-kernels vllm" in ran.out


def test_a_hang_is_cut_short(bench):
    ran = bench("k.py:hangs", "--tokens", "1", "--timeout", "1s")
    assert (ran.code, ran.run.timings[0].reason) == (1, "no answer in 1 s"), ran


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["tritn"], "did you mean 'triton'"),
        (["--format", "fp8"], "unknown format"),
        (["--device", "tpu"], "unknown device"),
        (["--against", "nowhere"], "nowhere"),
    ],
)
def test_bad_input_is_one_line(bench, arguments, cause):
    assert bench(*arguments).is_one_line_error(cause)


@pytest.mark.skipif(DEVICE != "cpu", reason="a graph does not sleep")
def test_pytest_benchmark_times_only_judged_targets(tmp_path):
    (tmp_path / "k.py").write_text(TARGETS)
    shutil.copytree(ROOT / "benchmarks", tmp_path / "benchmarks")
    options = [
        "--shape=4x2x32x32",
        "--tokens=1",
        "--target=k.py:slow,k.py:wrong",
        "--benchmark-json=out.json",
    ]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "benchmarks", "-p", "no:hypothesispytest", *options],
        cwd=tmp_path,
        env={"OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        check=False,
    )
    assert "1 failed, 1 passed" in done.stdout, done
    (slow,) = json.loads((tmp_path / "out.json").read_text())["benchmarks"]
    assert (slow["group"], slow["stats"]["rounds"]) == ("4x2x32x32:bf16:1:even", 15)
    assert slow["stats"]["min"] > 0.002
    assert slow["options"]["timer"] == "device_time"
