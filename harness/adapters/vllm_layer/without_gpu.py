"""Makes vLLM take the paths of a Hopper GPU with its tensors on the CPU. Import it before any of vLLM."""

# ruff: noqa: E402 (each import depends on the patches above it)

import os
import sys
from types import ModuleType
from typing import Any

from moehunt.harness.adapters.vllm_layer import operators

os.environ |= {
    "CUDA_VISIBLE_DEVICES": "",  # or it finds no Triton driver, and swaps Triton for a placeholder
    "VLLM_COHERE2_ATTN_MOE_DUAL_STREAM_TOKEN_THRESHOLD": "0",
    "VLLM_DISABLE_SHARED_EXPERTS_STREAM": "1",
    "VLLM_USE_DEEP_GEMM": "0",
}
_COMPILED = ("_C", "_C_stable_libtorch", "_moe_C", "_moe_C_stable_libtorch", "vllm_flash_attn._vllm_fa2_C")
sys.modules |= {f"vllm.{name}": ModuleType(name) for name in _COMPILED}
sys.modules["vllm.third_party.deep_gemm"] = None  # type: ignore[assignment]  # so that it counts as absent

import vllm.platforms
from vllm.platforms.cuda import CudaPlatformBase
from vllm.platforms.interface import DeviceCapability


class InterpretedHopper(CudaPlatformBase):  # type: ignore[misc]
    device_type = "cpu"
    dispatch_key = "CPU"

    @classmethod
    def get_device_capability(cls, device_id: int = 0) -> Any:
        return DeviceCapability(9, 0)

    @classmethod
    def get_device_name(cls, device_id: int = 0) -> str:
        return "interpreter"  # it looks for tuned tiles by this name

    @classmethod
    def num_compute_units(cls, device_id: int = 0) -> int:
        return 132

    @classmethod
    def is_arch_support_pdl(cls) -> bool:
        return False

    @classmethod
    def is_pin_memory_available(cls) -> bool:
        return False

    @classmethod
    def is_integrated_gpu(cls, device_id: int = 0) -> bool:
        return False

    @classmethod
    def is_current_stream_capturing(cls) -> bool:
        return False


vllm.platforms.current_platform = InterpretedHopper()

import vllm._custom_ops  # it registers a fake for each operator that it finds, so ours come after it

operators.install()

from vllm.model_executor.layers.fused_moe.router import gate_linear


class _InterpretedAda(InterpretedHopper):
    @classmethod
    def get_device_capability(cls, device_id: int = 0) -> Any:
        return DeviceCapability(8, 9)


gate_linear.current_platform = _InterpretedAda()  # on Hopper the router's GEMM has compiled kernels
