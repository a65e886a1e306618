"""A fused Mixture-of-Experts layer in Triton. These three names are the library's public interface."""

from moehunt.kernels.function import fused_moe
from moehunt.kernels.loader import load
from moehunt.kernels.module import FusedMoE

__all__ = ["FusedMoE", "fused_moe", "load"]
