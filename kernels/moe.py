"""A fused Mixture-of-Experts layer in Triton. These three names are the library's public interface."""

from moehunt.kernels.api.function import fused_moe
from moehunt.kernels.api.module import FusedMoE
from moehunt.kernels.weights.loader import load

__all__ = ["FusedMoE", "fused_moe", "load"]
