"""A fused Mixture-of-Experts layer in Triton. These four names are the library's public interface."""

from moehunt.kernels.api.function import fused_moe
from moehunt.kernels.api.module import FusedMoE
from moehunt.kernels.api.trainable import TrainableMoE
from moehunt.kernels.weights.loader import load

__all__ = ["FusedMoE", "TrainableMoE", "fused_moe", "load"]
