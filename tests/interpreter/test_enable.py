import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import triton

# Each scenario needs a process that has not yet enabled anything. Forking spares it the import of torch.
SCENARIOS = """
import json, os, sys, time
from moehunt.kernels.interpreter import InterpreterUnsound, enable
imports_triton = "triton" in sys.modules
import numpy, torch

def in_child(name, scenario):
    if os.fork() == 0:
        try:
            outcome = scenario()
        except InterpreterUnsound as error:
            outcome = str(error)
        print(json.dumps({name: outcome}), flush=True)
        os._exit(0)
    os.wait()

def healthy():
    threads = len(os.listdir("/proc/self/task"))
    enable()
    from triton.runtime.interpreter import InterpreterBuilder
    repaired = dict(vars(InterpreterBuilder))
    enable()
    from moehunt.kernels.interpreter import selftest
    start = time.thread_time()
    selftest.first_failure()
    return {
        "imports_triton": imports_triton,
        "new_threads": len(os.listdir("/proc/self/task")) - threads,
        "idempotent": repaired == dict(vars(InterpreterBuilder)),
        "self_test_seconds": time.thread_time() - start,
    }

def compiled():
    import triton
    enable()

def renamed():
    del triton.runtime.interpreter.InterpreterBuilder.cast_impl
    try:
        enable()
    except InterpreterUnsound:
        enable()

def without(name):
    repairs.REPAIRS = [repair for repair in repairs.REPAIRS if not repair.__name__.endswith("." + name)]
    enable()

in_child("healthy", healthy)
in_child("compiled", compiled)
os.environ["TRITON_INTERPRET"] = "1"
import triton
from moehunt.kernels.interpreter import repairs, selftest
in_child("renamed", renamed)
for name in sys.argv[1:]:
    in_child(name, lambda: without(name))
"""

EXPECTED_MESSAGES = {
    "language": "casts",
    "launch": "cannot trust",
    "casts": "bf16 casts",
    "elementwise": "bf16 arithmetic",
    "dots": "bf16 dot",
    "reductions": "bf16 sums",
    "atomics": "atomics",
    "syntax": "loops",
    "poison": "masked loads",
    "bounds": "bounds check",
}


@pytest.fixture(scope="module")
def outcomes():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-c", SCENARIOS, *EXPECTED_MESSAGES]
    output = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout
    return {name: outcome for line in output.splitlines() for name, outcome in json.loads(line).items()}


def test_enabling_is_lazy_quick_idempotent_and_safe_to_fork_after(outcomes):
    healthy = outcomes["healthy"]
    assert not healthy["imports_triton"]
    assert healthy["new_threads"] == 0
    assert healthy["idempotent"]
    assert healthy["self_test_seconds"] < 0.5


def test_refuses_a_triton_imported_for_compiling(outcomes):
    assert "already imported in compiled mode" in outcomes["compiled"]


def test_keeps_refusing_a_triton_whose_classes_have_changed(outcomes):
    assert "cast_impl" in outcomes["renamed"]
    assert triton.__version__ in outcomes["renamed"]


@pytest.mark.parametrize(("repair", "message"), EXPECTED_MESSAGES.items())
def test_self_test_notices_a_missing_repair(outcomes, repair, message):
    assert message in outcomes[repair]
    assert triton.__version__ in outcomes[repair]
    assert "\n" not in outcomes[repair]


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="without a GPU they run in this process")
def test_this_folder_passes_with_the_gpu_hidden():
    command = [sys.executable, "-m", "pytest", "-q", str(Path(__file__).parent)]
    assert subprocess.run(command, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}, check=False).returncode == 0
