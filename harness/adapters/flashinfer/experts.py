"""The `flashinfer` target: its CuTe kernels for Hopper, and `cutlass_fused_moe`."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from flashinfer import fused_moe
from flashinfer.fused_moe.cute_dsl import sm90_contiguous_gather_grouped_gemm_act_fusion as gemm1
from flashinfer.fused_moe.cute_dsl import sm90_fused_moe
from flashinfer.jit.fused_moe import gen_cutlass_fused_moe_sm90_module
from flashinfer.jit.moe_utils import gen_moe_utils_module
from flashinfer.tllm_enums import ActivationType
from torch import Tensor

from moehunt.harness.adapters.declaring import HALVES, not_run, require, supporting
from moehunt.harness.adapters.prepared import once_per_weight

_ACTIVATIONS = {
    "silu": ActivationType.Swiglu,
    "gelu": ActivationType.Geglu,
    "gelu_tanh": ActivationType.GegluTanh,
    "relu2": ActivationType.Relu2,
}
_LIMITS: dict[str, Any] = {
    "dtype": HALVES,
    "contiguous": True,
    "hidden": {"multiple_of": 8},
    "intermediate": {"multiple_of": 8},
    "expert_map": [None, "first", "last"],  # a rank holds a range of experts
    "empty_slots": False,
}

_interleaved = once_per_weight(gemm1.interleave_up_gate_sm90)
_up_first = once_per_weight(lambda w1: w1.roll(w1.shape[1] // 2, 1))


@cache
def _spec(generate: Callable[[], Any]) -> Any:
    return generate()


def _check_runnable(hidden_states: Tensor, generate: Callable[[], Any]) -> None:
    """FlashInfer would build a missing module in the call, for so long that it would count as a hang."""
    if not hidden_states.is_cuda or torch.cuda.get_device_capability()[0] != 9:
        raise not_run("these kernels need a Hopper GPU")
    if not (spec := _spec(generate)).is_compiled:
        build = f"from {generate.__module__} import {generate.__name__} as spec; spec().build()"
        raise not_run(f"{spec.name} is not built: install flashinfer-jit-cache, or run python -c '{build}'")


def _range(w2: Tensor, expert_map: Tensor | None) -> tuple[int, int]:
    """The first local expert, and the number of all experts."""
    return (0, len(w2)) if expert_map is None else (int((expert_map == 0).nonzero()), len(expert_map))


def _swiglu(activation: str, **constants: float | None) -> dict[str, float]:
    given = {f"swiglu_{name}": value for name, value in constants.items() if value is not None}
    require(activation == "silu" or not given, "FlashInfer has a limit, alpha and beta only for SiLU")
    return given


def _cute(name: str, *, atomics: bool) -> Any:
    def function(
        hidden_states: Tensor,
        w1: Tensor,
        w2: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        activation: str,
        swiglu_limit: float | None,
        swiglu_alpha: float | None,
        swiglu_beta: float | None,
        expert_map: Tensor | None,
    ) -> Tensor:
        _check_runnable(hidden_states, gen_moe_utils_module)
        is_gated = activation != "relu2"
        require(not is_gated or w2.shape[2] % 32 == 0, "gate and up are interleaved in runs of 32 rows")
        first, experts = _range(w2, expert_map)
        output: Tensor = sm90_fused_moe.cute_dsl_fused_moe_bf16(
            hidden_states,
            topk_ids,
            topk_weights,
            _interleaved(w1) if is_gated else w1,
            w2,
            experts,
            topk_ids.shape[1],
            num_local_experts=len(w2),
            local_expert_offset=first,
            use_fused_finalize=atomics,
            activation_type=_ACTIVATIONS[activation].value,
            **_swiglu(activation, limit=swiglu_limit, alpha=swiglu_alpha, beta=swiglu_beta),
        )
        return output

    function.__name__ = name
    return supporting(**_LIMITS, activation=["silu", "gelu_tanh", "relu2"], atomics=atomics)(function)


def _cutlass(name: str, *, atomics: bool) -> Any:
    def function(
        hidden_states: Tensor,
        w1: Tensor,
        w2: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        activation: str,
        swiglu_limit: float | None,
        swiglu_alpha: float | None,
        swiglu_beta: float | None,
        w1_bias: Tensor | None,
        w2_bias: Tensor | None,
        expert_map: Tensor | None,
    ) -> Tensor:
        _check_runnable(hidden_states, gen_cutlass_fused_moe_sm90_module)
        (first, experts), local = _range(w2, expert_map), len(w2)
        require(experts % local == 0, "the ranks must hold equally many experts")
        constants = _swiglu(activation, limit=swiglu_limit, alpha=swiglu_alpha, beta=swiglu_beta)
        if activation != "relu2":
            w1, w1_bias = _up_first(w1), None if w1_bias is None else _up_first(w1_bias)
        if w1_bias is not None or w2_bias is not None:  # it takes both or neither
            w1_bias = w1.new_zeros(w1.shape[:2]) if w1_bias is None else w1_bias
            w2_bias = w2.new_zeros(w2.shape[:2]) if w2_bias is None else w2_bias
        output = torch.empty_like(hidden_states)
        fused_moe.cutlass_fused_moe(
            hidden_states,
            topk_ids,
            topk_weights,
            w1,
            w2,
            output.dtype,
            quant_scales=[],
            fc1_expert_biases=w1_bias,
            fc2_expert_biases=w2_bias,
            ep_size=experts // local,
            ep_rank=first // local,
            output=output,
            activation_type=_ACTIVATIONS[activation],
            use_fused_finalize=atomics,
            **{name: topk_weights.new_full([local], value) for name, value in constants.items()},
        )
        return output

    function.__name__ = name
    return supporting(**_LIMITS, atomics=atomics)(function)


cute, cute_atomic = _cute("cute", atomics=False), _cute("cute_atomic", atomics=True)
cutlass, cutlass_atomic = _cutlass("cutlass", atomics=False), _cutlass("cutlass_atomic", atomics=True)
ENTRIES = cute, cute_atomic, cutlass, cutlass_atomic
