"""The kernels compile for every supported GPU, without one being present."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

# The tests' own package, whose name would otherwise be lost among the others called `kernels`.
MAIN = """
import runpy, sys, types
sys.modules["suite"] = types.ModuleType("suite")
sys.modules["suite"].__path__ = [sys.argv[1]]
runpy.run_module("suite.compile_ahead", run_name="__main__")
"""
EVERY_KERNEL = {
    "_logits",
    "_route",
    "_count",
    "_scatter",
    "_row_amax",
    "_quantize",
    "_reorder",
    "gemm",
    "gate_up_gemv",
    "down_gemv",
    "_activate",
    "_combine",
}


def compile_for_all_gpus():
    command = [sys.executable, "-c", MAIN, str(Path(__file__).parent)]
    result = subprocess.run(
        command, env=os.environ | {"TRITON_INTERPRET": "0"}, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr[-3000:]
    return [json.loads(line) for line in result.stdout.splitlines()]


@pytest.mark.slow
def test_every_kernel_compiles_for_every_gpu_and_fits_shared_memory():
    compiled = compile_for_all_gpus()
    for gpu in ("sm_80", "sm_90", "sm_100", "gfx942"):
        assert {each["kernel"] for each in compiled if each["gpu"] == gpu} >= EVERY_KERNEL
    specialized = [each for each in compiled if each["kernel"] == "specialized_gemm"]
    assert [(each["gpu"], each["tensor_cores"]) for each in specialized] == [("sm_90", True)] * 4
    # The GEMVs' mma adds up neighboring threads, so each must have the next vector of the same row.
    layouts = [each["inline_mma"] for each in compiled if each["inline_mma"]]
    assert ["sizePerThread = [1, 1], threadsPerWarp = [1, 32]" in each for each in layouts] == [True, True]
    # With warp shuffles, reordering a row would take quadratic time.
    assert [each for each in compiled if each["kernel"] == "_reorder" and each["shuffles"]] == []
    # A wgmma whose weights are in registers must end before the next step decodes into them.
    in_registers = [each for each in compiled if each["weights_in_registers"]]
    assert in_registers and any(each["overlaps_steps"] for each in compiled)
    assert [each for each in in_registers if each["overlaps_steps"]] == []
    assert [each for each in compiled if each["shared"] > each["limit"]] == []
    assert [each for each in compiled if each["kernel"] == "gemm" and not each["tensor_cores"]] == []
    assert [each for each in compiled if each["for_another_token_count"]] == []
