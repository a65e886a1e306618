"""Makes SGLang take the paths of a Hopper GPU with its tensors on the CPU. Import it before any of SGLang."""

# ruff: noqa: E402 (each import depends on the patches above it)

import os
from types import SimpleNamespace
from typing import Any

import torch
import transformers
import tvm_ffi  # noqa: F401 (it must look for the real `cuda` package, before that is stood in for)

from moehunt.harness.adapters.declaring import not_run
from moehunt.harness.adapters.sglang_layer import compiled

os.environ |= {"SGLANG_IS_FLASHINFER_AVAILABLE": "false", "SGLANG_ENABLE_JIT_DEEPGEMM": "0"}
transformers.is_torchvision_available()  # it keeps the answer, so it must not see the stand-in
compiled.install()

from sglang.srt import utils
from sglang.srt.utils import custom_op, device


class _TorchOnHopper:
    """What SGLang's questions about the device see in place of torch."""

    version = SimpleNamespace(cuda="13.0", hip=None)
    cuda = SimpleNamespace(
        is_available=lambda: True,
        is_initialized=lambda: True,
        device_count=lambda: 1,
        get_device_capability=lambda *_: (9, 0),
        get_device_name=lambda *_: "interpreter",  # it looks for tuned tiles by this name
    )

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)


device.torch = _TorchOnHopper()
for each in vars(device).values():
    if hasattr(each, "cache_clear"):
        each.cache_clear()
for module in (utils, device):
    module.get_device = lambda *_: "cpu"
    module.get_available_gpu_memory = lambda *_, **__: 0.0

_implement = custom_op.sglang_lib.impl
custom_op.sglang_lib.impl = lambda name, function, key, **options: _implement(
    name, function, key.replace("CUDA", "CPU"), **options
)

from sglang.kernels.jit import utils as jit
from sglang.kernels.jit.utils.compile import loader


def _load_jit(name: str, *arguments: Any, **keywords: Any) -> None:
    raise not_run(f"the kernel {name} needs a GPU")


jit.load_jit = loader.load_jit = _load_jit
