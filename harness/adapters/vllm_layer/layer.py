"""The `vllm-layer` target: a checkpoint through vLLM's own model class, loader, router and experts."""

import os
import re
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from moehunt.harness.adapters.declaring import HALVES, not_run, refusing, require, supporting
from moehunt.harness.adapters.engine_checkpoint import moe_tensors, other_values
from moehunt.harness.adapters.engine_model import Group
from moehunt.harness.adapters.vllm_layer.families import ARCHITECTURES

ON_CPU = os.environ.get("TRITON_INTERPRET") == "1" or not torch.cuda.device_count()
if ON_CPU:
    import_module("moehunt.harness.adapters.vllm_layer.without_gpu")

from moehunt.harness.adapters.vllm_layer.model import Stage, import_usual_modules  # noqa: E402

import_usual_modules()

# By a part of the module's name that holds the experts' class. The first that matches counts.
_BACKENDS = {
    "emulation": "emulation",
    "deep_gemm": "deep_gemm",
    "flashinfer_cutlass": "flashinfer_cutlass",
    "flashinfer_cutedsl": "flashinfer_cutedsl",
    "trtllm": "flashinfer_trtllm",
    "cutlass": "cutlass",
    "marlin": "marlin",
    "humming": "humming",
    "fused_batched": "batched_triton",
    "triton": "triton",
}
_INTERPRETED = (".triton_moe", "_emulation_moe")  # the modules whose experts run without a GPU
_COMPILED_LINEAR = re.compile(r"(Marlin|Machete|Humming)\w*LinearKernel")  # for the shared expert
_ON_HOPPER = {
    "power_of_two_scales": {},  # wherever DeepGEMM is on
    "power_of_two_weight_scales": {},  # wherever it runs the GEMM
    "unquantized_inputs": {"input_quant": ["nvfp4", "mxfp4", "mxfp8"]},  # it has no tensor cores for these
    "weights_in_fp8": {},
}


def _backend_of(experts: type) -> str:
    module = experts.__module__.rpartition(".")[2]
    return next((name for part, name in _BACKENDS.items() if part in module), experts.__name__)


def _check_runnable(stage: Stage) -> None:
    if not ON_CPU:
        return
    experts = getattr(stage.runner.routed_experts.quant_method, "experts_cls", None)
    if experts and not experts.__module__.endswith(_INTERPRETED):
        raise not_run(f"{experts.__name__} needs a GPU")
    for module in (each for block in stage.modules.values() for each in block.modules()):
        method = getattr(module, "scheme", None) or getattr(module, "quant_method", None)
        for kernel in (type(each).__name__ for each in getattr(method, "__dict__", {}).values()):
            if _COMPILED_LINEAR.match(kernel):
                raise not_run(f"{kernel} needs a GPU")


def _has_fp16_guard(runner: Any) -> bool:
    require(hasattr(runner, "routed_scale_mode"), "this vLLM does not say how it scales fp16 outputs")
    return bool(runner.routed_scale_mode.name == "OUTPUT_FP16_GUARD")


class Layer:
    def __init__(self, stage: Stage) -> None:
        self._stage = stage
        self._chosen: set[str] = set()
        self._record_choices()

    @property
    def _experts(self) -> Any:
        return self._stage.runner.routed_experts.quant_method.moe_kernel.fused_experts

    @property
    def backend_used(self) -> str:
        return "+".join(sorted(self._chosen or {_backend_of(type(self._experts))}))

    def _record_choices(self) -> None:
        """DeepGEMM and CUTLASS hand some shapes to Triton, call by call."""
        if choose := getattr(self._experts, "_select_experts_impl", None):

            def recording(*arguments: Any, **keywords: Any) -> Any:
                chosen = choose(*arguments, **keywords)
                self._chosen.add(_backend_of(type(chosen)))
                return chosen

            self._experts._select_experts_impl = recording

    def __call__(self, hidden_states: Tensor) -> Tensor:
        modules, runner = self._stage.modules, self._stage.runner
        with self._stage.forwarding(len(hidden_states)):
            if "router" in modules:  # Gemma 4
                output: Tensor = runner(hidden_states.clone(), modules["router"](hidden_states))
                return output
            # A block from transformers takes a batch. The runner may overwrite its input.
            batch = (
                hidden_states[None]
                if self._stage.config.model_config.using_transformers_backend()
                else hidden_states
            )
            first, *others = (module(batch.clone()) for module in modules.values())
        output = sum(others, first)
        assert isinstance(output, Tensor)
        if output.dtype == torch.float16 and _has_fp16_guard(runner):
            output = output * runner.routed_scaling_factor  # DeepSeek's residual stream is divided by it
        return output[0] if batch is not hidden_states else output


@supporting(
    family=list(ARCHITECTURES),
    dtype=HALVES,
    tokens={"min": 1},
    hidden={"min": 2},  # its transformers backend probes the model's head with two columns
    left_unquantized=[None, "shared"],  # a layer has one method for all projections of all its experts
    conventions={"merged_weight_scales": {}, "shared_input_scale": {}} | ({} if ON_CPU else _ON_HOPPER),
    contiguous=True,
    atomics=not ON_CPU,
    knobs={"backend": ["auto", *sorted(set(_BACKENDS.values()))], "second_load": [False, True]},
)
def load(
    checkpoint: Path,
    layer: int,
    device: str,
    dtype: torch.dtype,
    tp_rank: int = 0,
    tp_size: int = 1,
    ep_rank: int = 0,
    ep_size: int = 1,
    backend: str = "auto",
    second_load: bool = False,
) -> Layer:
    require(1 in (tp_size, ep_size), "vLLM divides either the experts or their width among the ranks")
    ranks = Group(tp_size * ep_size, tp_rank + ep_rank, device)
    stage = Stage(checkpoint, layer, dtype, backend, ranks, expert_parallel=ep_size > 1)
    weights = partial(moe_tensors, checkpoint, layer, stage.family)
    with refusing(
        "expects batched_experts activations", "batched experts need an all-to-all among the ranks"
    ):
        stage.load((lambda: other_values(weights())) if second_load else weights, device, _check_runnable)
    if second_load:
        Layer(stage)(torch.ones(1, stage.config.model_config.get_hidden_size(), dtype=dtype, device=device))
        stage.load_again(weights)
    return Layer(stage)
