"""The configurations that SonicMoE's autotuners try in a forward pass, and a way to impose one."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import triton
from quack import gemm_config, gemm_interface
from sonicmoe.functional import forward, reduction_over_k_gather
from torch import Tensor

from moehunt.harness.adapters.autotuning import Family, Tactic

_SUM = reduction_over_k_gather.token_gather_sum_kernel
_SUM_CONFIGS = list(_SUM.configs)
# Constants, since QuACK remembers a configuration by its identity.
_GATED_CONFIGS, _DOWN_CONFIGS = gemm_config.get_all_configs("gated"), gemm_config.get_all_configs()


def families(hidden: int, top_k: int) -> list[Family]:
    """Of the sum's many, those that take a token's experts one by one or all at once."""
    major = torch.cuda.get_device_capability()[0]

    def valid(configs: list[Any], **layout: bool) -> list[Any]:
        own = (each for each in configs if each.device_capacity == major)
        return [each for each in own if gemm_config.config_supports(each, varlen_m=True, **layout)]

    sums = reduction_over_k_gather._prune_triton_autotune_config(_SUM_CONFIGS, {}, H=hidden, MAX_K=top_k)
    sums = [each for each in sums if each.kwargs["BLOCK_K"] in (1, triton.next_power_of_2(top_k))]
    down = [each for each in valid(_DOWN_CONFIGS) if not each.use_tma_gather]
    return [[valid(_GATED_CONFIGS, gather_A=True), down, sums]]


def _down(config: Any, inner: Tensor, w2: Tensor, **keywords: Any) -> None:
    """`gemm` takes no configuration, so this calls what its autotuner calls."""
    gemm_interface.gemm_tuned.fn(inner, w2, config=config, **keywords)


@contextmanager
def imposed(tactic: Tactic | None) -> Iterator[None]:
    before = forward.gemm_gated, forward.gemm, _SUM.configs
    if tactic:
        forward.gemm_gated = partial(gemm_interface.gemm_gated, config=tactic[0])
        forward.gemm, _SUM.configs = partial(_down, tactic[1]), [tactic[2]]
    try:
        yield
    finally:
        forward.gemm_gated, forward.gemm, _SUM.configs = before
