"""A target with a `backend` knob, and an adapter that the fork server imports."""

import os
import subprocess
from types import SimpleNamespace

import pytest
import torch
from support import SMALL, Judge, edited, function, moehunt

from moehunt.harness.execute.cuda_queries import answered_by_child
from moehunt.harness.execute.loop import works_after_fork
from moehunt.harness.jobs import CheckJob
from moehunt.harness.targets import registry
from moehunt.harness.workers.pool import Pool
from moehunt.reports.render.html import run_html

BACKENDS = """

def engine(checkpoint, layer, device, dtype, backend):
    if backend == "picky":
        raise NotImplementedError("picky takes only <FP4>")
    if backend == "jit":
        raise FileNotFoundError(2, "No such file or directory", "/usr/local/cuda/bin/nvcc")
    forward = load(checkpoint, layer, device, dtype, 0, 1)
    forward.backend_used = "plain"
    return forward


engine.supports = {
    "family": "qwen3_moe", "format": "unquantized", "fused_layout": False, "activation": "silu",
    "dtype": "fp32", "tokens": 5, "experts": 4, "hidden": 16, "intermediate": 16,
    "knobs": {"backend": ["auto", "plain", "fancy", "picky", "jit"]},
}
"""


def test_each_backend_gets_its_outcome_and_a_switch_is_reported(tmp_path, no_production_sizes):
    (tmp_path / "kernel.py").write_text(edited(file="loader.py") + BACKENDS)
    ran = moehunt(tmp_path, "hunt", "kernel.py:engine", "--examples", 30, "--workers", 1, "--seed", 1)
    cells = {each.backend: each for each in ran.run.backends}
    assert ran.code == 0, ran
    assert {name for name, each in cells.items() if each.passed} == {"auto", "plain", "fancy"}
    assert {name for name, each in cells.items() if each.refused} == {"picky"}
    assert {name for name, each in cells.items() if each.not_run} == {"jit"}
    assert cells["fancy"].used == {"plain": cells["fancy"].passed}
    lines = [" ".join(line.split()) for line in ran.out.splitlines()]
    assert "format auto fancy jit picky plain" in lines
    assert [line.partition(" in ")[0] for line in lines if "silently" in line] == [
        "backend=fancy silently ran plain"
    ]
    assert any(line.startswith("not run ") and "a compiler is missing" in line for line in lines)
    assert "<td>picky</td>" in run_html(ran.run)
    assert "&lt;FP4&gt;" in run_html(ran.run)


@pytest.mark.parametrize(
    ("reason", "outcome"), [("a tensor is missing", "passed"), ("not run: no GPU", "refused")]
)
def test_a_case_that_is_not_run_does_not_count_as_rejecting_a_damaged_checkpoint(reason, outcome):
    def load(checkpoint):
        raise NotImplementedError(reason)

    case = SMALL.replace(family="qwen3_moe", routing="router", damage="missing_expert")
    assert Judge(load)(case).outcome == outcome


@pytest.mark.parametrize(("program", "outcome"), [("ninja", "refused"), ("my_helper", "failed")])
def test_only_a_missing_compiler_is_not_run(tmp_path, program, outcome):
    def layer(hidden_states, w1, w2, topk_weights, topk_ids):
        subprocess.run([tmp_path / program], check=True)

    assert Judge(layer)(SMALL.replace(routing="given")).outcome == outcome


def test_a_failure_keeps_the_backend_that_ran():
    wrong = function("load", ("F.silu", "F.relu"), file="loader.py")

    def load(checkpoint, layer, device, dtype):
        forward = wrong(checkpoint, layer, device, dtype, 0, 1)
        forward.backend_used = "plain"
        return forward

    verdict = Judge(load)(SMALL.replace(family="qwen3_moe", routing="router"), explain=False)
    assert (verdict.outcome, verdict.backend_used) == ("failed", "plain")


@pytest.mark.parametrize(("fails_once", "imports"), [(False, 1), (True, 3)])
def test_a_slow_adapter_is_imported_once_unless_the_fork_server_cannot(
    tmp_path, monkeypatch, fails_once, imports
):
    log = tmp_path / "imports"
    counting = f"with open({str(log)!r}, 'a') as log:\n    log.write('.')\n"
    counting += f"    assert log.tell() > {int(fails_once)}\n"
    (tmp_path / "slow_engine.py").write_text(edited() + counting)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(registry, "module_to_preload", lambda name: name.partition(":")[0])
    with Pool("slow_engine:in_fp32", workers=1) as pool:
        for _ in range(2):
            assert pool.submit(CheckJob(SMALL, 0), after=[]).result().verdict.outcome == "passed"
    assert log.read_text() == "." * imports


def test_a_device_that_a_fork_cannot_use_is_noticed():
    parent = os.getpid()
    assert works_after_fork(os.getpid)
    assert not works_after_fork(lambda: 1 / (os.getpid() == parent))


def test_an_import_asks_a_child_about_the_gpu_and_later_calls_do_not(monkeypatch):
    def properties(device=None):
        assert torch.cuda.current_device() == 5  # torch's own also asks, while it initializes CUDA
        return SimpleNamespace(major=9, minor=device, pid=os.getpid(), uuid=(each for each in ()))

    monkeypatch.setattr(torch.cuda, "get_device_properties", properties)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 5)
    with answered_by_child():
        kept = torch.cuda.get_device_properties
        assert [torch.cuda.get_device_capability(each) for each in (None, "cuda:1")] == [(9, 0), (9, 1)]
        assert kept(0).pid != os.getpid()
    assert kept(0).pid == os.getpid()
