"""Compile every kernel that the layer launches, for GPUs that need not be present. Prints JSON lines.

It needs a process of its own, in which Triton compiles instead of interpreting.
"""

import json
import re
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from moehunt.cases.scheme import DENSE
from moehunt.kernels import launch
from moehunt.kernels.tiles import GpuInfo
from moehunt.kernels.weights.loader import from_stored
from moehunt.kernels.weights.sharding import Shard

from .packed import RandomLayer, scheme

GPUS = {
    "sm_80": (GPUTarget("cuda", 80, 32), GpuInfo("cuda", 166_912, has_e4m3=False)),
    "sm_90": (GPUTarget("cuda", 90, 32), GpuInfo("cuda", 232_448, hopper=True, num_sms=132)),
    "sm_100": (GPUTarget("cuda", 100, 32), GpuInfo("cuda", 232_448)),
    "gfx942": (GPUTarget("hip", "gfx942", 64), GpuInfo("rocm", 65_536, has_e4m3=False)),
}

FP8_BLOCK = scheme("fp8", 8, "block", 128, inputs="fp8_tensor")
# (tile, gate and up, down, act-order). Loaders bring the storages left out to the same code as one of these.
LAYERS = [
    ("wide", DENSE, FP8_BLOCK, None),  # these two need the most shared memory
    ("thin", scheme("nvfp4", 4, size=16), scheme("int", 8, "channel", inputs="int8_token"), None),
    ("thin", scheme("gptq", 4, size=32, symmetric=False), scheme("mxfp8", 8, size=32), "shuffled"),
]
# These have code of their own on Hopper alone.
FP8_GROUPS = scheme("fp8", 8, "block", 128, inputs="fp8_group", input_group=128)
UE8M0_GROUPS = scheme("fp8", 8, "block", 128, inputs="fp8_group", input_group=128, ue8m0=True)
HOPPER_LAYERS = [
    ("thin", DENSE, UE8M0_GROUPS, None),
    ("wide", FP8_GROUPS, scheme("mxfp4", 4, size=32), None),
    ("thin", DENSE, FP8_GROUPS, None),
]
# Those of the warp-specialized GEMM, with its three mainloops. The layers above have a bias, which it lacks.
SPECIALIZED_LAYERS = [
    ("wide", FP8_GROUPS, FP8_GROUPS, None),
    ("wide", scheme("fp8", 8, "channel", inputs="fp8_token"), FP8_GROUPS, None),
    ("medium", scheme("gptq", 4, size=128), FP8_GROUPS, None),
]
FROM_REGISTERS = re.compile(r"wgmma\.mma_async[^;]*\}, \{")
TENSOR_CORES = re.compile(r"wgmma\.mma_async|tcgen05\.mma|mma\.sync|v_mfma")


def stand_in_for(name):
    target, gpu = GPUS[name]
    driver = SimpleNamespace(
        get_current_target=lambda: target, get_current_device=lambda: name, get_current_stream=lambda _: 0
    )
    triton.runtime.driver.set_active(driver)
    launch.gpu_info = lambda _: gpu


def layout_of_inline_mma(ttgir):
    """Of the tensors that the GEMV's inline `mma.sync` returns, or None."""
    found = re.search(r"mma\.sync.*-> tensor<\w+, (#\w+)>", ttgir)
    return found and re.search(f"^{found[1]} = (.*)", ttgir, re.MULTILINE)[1]


def main():
    kernels, run = {}, triton.JITFunction.run

    def compile_only(function, *args, warmup, **kwargs):
        compiled = run(function, *args, warmup=True, **kwargs)
        kernels[compiled.hash] = compiled

    triton.JITFunction.run = compile_only
    for name in GPUS:
        stand_in_for(name)
        for_gemvs = FP8_GROUPS if name == "sm_90" else DENSE
        layer = RandomLayer(for_gemvs, experts=2, hidden=256, intermediate=256, bias=False)
        module = from_stored(layer.stored, torch.device("cpu"), torch.bfloat16, Shard())
        module(torch.zeros(1, 256, dtype=torch.bfloat16))
        for row in [*SPECIALIZED_LAYERS, *HOPPER_LAYERS, *LAYERS] if name == "sm_90" else LAYERS:
            tile, first, down, act_order = row
            options = {
                "schemes": {"down": down},
                "act_order": act_order,
                "bias": row not in SPECIALIZED_LAYERS,
            }
            layer = RandomLayer(first, experts=2, hidden=256, intermediate=256, **options)
            module = from_stored(layer.stored, torch.device("cpu"), torch.bfloat16, Shard(), tile=tile)
            module(torch.zeros(3, 256, dtype=torch.bfloat16))
        weights, ids = torch.ones(3, 2), torch.zeros(3, 2, dtype=torch.int32)
        module(torch.zeros(3, 256, dtype=torch.bfloat16), topk_weights=weights, topk_ids=ids)
        compiled_so_far = len(kernels)
        for tokens in (2, 7, 16):  # tiles change with the token count, but only from one range to the next
            module(torch.zeros(tokens, 256, dtype=torch.bfloat16))
        for index, kernel in enumerate(kernels.values()):
            assembly = kernel.asm["amdgcn" if name.startswith("gfx") else "ptx"]
            facts = {
                "gpu": name,
                "kernel": kernel.name,
                "shared": kernel.metadata.shared,
                "limit": GPUS[name][1].shared_memory,
                "tensor_cores": bool(TENSOR_CORES.search(assembly)),
                "weights_in_registers": bool(FROM_REGISTERS.search(assembly)),
                "overlaps_steps": "wgmma.wait_group.sync.aligned 1" in assembly,
                "shuffles": "shfl.sync" in assembly,
                "inline_mma": layout_of_inline_mma(kernel.asm["ttgir"]),
                "for_another_token_count": index >= compiled_so_far,
            }
            print(json.dumps(facts))
        kernels.clear()


if __name__ == "__main__":
    main()
