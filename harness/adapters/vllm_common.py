"""What the functions of the `vllm` target share."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from torch import Tensor
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.fused_moe import fused_experts

Function = TypeVar("Function", bound=Callable[..., Tensor])

HALVES = ["bf16", "fp16"]
_ACTIVATION_NAMES = {"relu2": "relu2_no_mul"}  # vLLM's "relu2" is gated
_LIMITS: dict[str, Any] = {
    "contiguous": True,  # asserted
    "tokens": {"min": 1},  # vLLM's layer returns before the kernels, which would launch an empty grid
    "experts": {"max": 992},  # moe_align_block_size pads them to 32, and wants fewer than 1,024
}


def supporting(**supports: Any) -> Callable[[Function], Function]:
    def declare(function: Function) -> Function:
        function.supports = _LIMITS | supports  # type: ignore[attr-defined]
        return function

    return declare


def require(condition: object, reason: str) -> None:
    if not condition:
        raise NotImplementedError(reason)


@contextmanager
def refusing(message: str, reason: str) -> Iterator[None]:
    """For a limit that only a compiled kernel knows, and tells with this message."""
    try:
        yield
    except RuntimeError as error:
        if message in str(error):
            raise NotImplementedError(reason) from error
        raise


def require_gpu(hidden_states: Tensor) -> None:
    require(hidden_states.is_cuda, "vLLM's kernels need a GPU")


def options(activation: str, weight_on_input: bool, expert_map: Tensor | None) -> dict[str, Any]:
    """The keywords that `fused_experts` and `fused_marlin_moe` both take."""
    return {
        "activation": MoEActivation(_ACTIVATION_NAMES.get(activation, activation)),
        "apply_router_weight_on_input": weight_on_input,
        "global_num_experts": -1 if expert_map is None else len(expert_map),
        "expert_map": expert_map,
    }


def run_experts(hidden_states: Tensor, *tensors: Tensor, config: Any, **keywords: Any) -> Tensor:
    require_gpu(hidden_states)
    output: Tensor = fused_experts(hidden_states, *tensors, quant_config=config, **keywords)
    return output
