"""The targets `flashinfer-cute` and `flashinfer-atomic`: its CuTe kernels for Hopper, after vLLM's router."""

from functools import partial

from flashinfer.fused_moe.cute_dsl import sm90_contiguous_gather_grouped_gemm_act_fusion as gemm1
from flashinfer.fused_moe.cute_dsl import sm90_fused_moe
from torch import Tensor

from moehunt.harness.adapters.autotuning import Family, requested_tactic
from moehunt.harness.adapters.declaring import HALVES
from moehunt.harness.adapters.flashinfer.kernel_cache import keep_kernels_on_disk
from moehunt.harness.adapters.vllm_backends.layer import LIMITS, Routed, require_hopper

keep_kernels_on_disk()


class Cute(Routed):
    """Adds up each token's experts in a fixed order, as in vLLM."""

    supports = LIMITS | {
        "dtype": HALVES,
        "hidden": {"multiple_of": 8},
        "intermediate": {"multiple_of": 32},  # gate and up are interleaved in runs of so many rows
        "atomics": False,
    }

    def __init__(self, w1: Tensor, w2: Tensor, top_k: int, renormalize: bool) -> None:
        require_hopper()
        super().__init__(top_k, renormalize)
        self._w1, self._w2 = gemm1.interleave_up_gate_sm90(w1), w2

    def _experts(self, hidden_states: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
        tiles = requested_tactic(partial(self._families, hidden_states))
        output: Tensor = sm90_fused_moe.cute_dsl_fused_moe_bf16(
            hidden_states,
            ids,
            weights,
            self._w1,
            self._w2,
            len(self._w2),
            self._top_k,
            use_fused_finalize=self.supports["atomics"],
            tactic=tiles and (_rows(tiles[0]), *tiles),
        )
        return output

    def _families(self, hidden_states: Tensor) -> list[Family]:
        """Its autotuner's tactics, by the rows of a tile, on which the sort and both GEMMs must agree."""
        experts, inputs = len(self._w2), [hidden_states, None, None, self._w1, self._w2]
        runner = sm90_fused_moe._get_runner(num_experts=experts, top_k=self._top_k, num_local_experts=experts)
        tactics = [each for each in runner.get_valid_tactics(inputs, None) if each != -1]  # -1: the default
        return [
            [list(dict.fromkeys(each[gemm] for each in tactics if each[0] == rows)) for gemm in (1, 2)]
            for rows in dict.fromkeys(each[0] for each in tactics)
        ]


class Atomic(Cute):
    """Adds the weighted rows to the output inside the down GEMM, so its bits do not repeat."""

    supports = Cute.supports | {"atomics": True}


def _rows(gemm1_tactic: tuple[tuple[int, int], int]) -> int:
    return gemm1_tactic[0][0]
