"""The `vllm-humming` target: Humming's GEMMs, on weights that vLLM has converted for them."""

import json
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe.experts.fused_humming_moe import HummingIndexedExperts
from vllm.model_executor.layers.quantization.utils.humming import moe
from vllm.utils import humming

from moehunt.harness.adapters.vllm_backends.layer import FP8_BLOCK, FP8_CHANNEL, LIMITS, Modular

# Its split of K depends on a slot's row within its expert, and vLLM sorts the slots with atomics.
_LIMITS = LIMITS | {"atomics": True}


class _Experts(HummingIndexedExperts):  # type: ignore[misc]
    """Compiles only the kernel that Humming picks for a batch. vLLM compiles those of all batch sizes."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._picked: dict[int, list[str]] = {}

    def prepare_humming_moe_kwargs(self, **keywords: Any) -> Any:
        first, second, scatter = super().prepare_humming_moe_kwargs(**keywords)
        if (rows := first["valid_shape_m"]) not in self._picked:
            self._picked[rows] = [
                json.dumps(next(config for low, high, config in table if low < rows <= high))
                for table in (self.w13_tuning_config, self.w2_tuning_config)
            ]
        first["tuning_config"], second["tuning_config"] = self._picked[rows]
        return first, second, scatter


class _Humming(Modular):
    def _convert(self, stored: dict[str, tuple[Tensor, Tensor]], **schemas: Any) -> None:
        """`stored` has w1's and w2's tensors, by their names in a checkpoint."""
        layer: Any = nn.Module()
        layer.moe_config, layer.params_dtype = self.moe_config, self.moe_config.in_dtype
        for name, both in stored.items():
            for prefix, tensor in zip(("w13", "w2"), both, strict=True):
                layer.register_parameter(f"{prefix}_{name}", nn.Parameter(tensor, requires_grad=False))
        moe.convert_to_humming_moe_kernel_format(layer, allow_input_schema_fallback=False, **schemas)
        experts = _Experts(self.moe_config, moe.get_humming_moe_quant_config(layer))
        self._use(experts, layer.w13_weight, layer.w2_weight)


def _fp8_inputs(group: int) -> Any:
    """A `group` of 0 is the whole token."""
    return humming.HummingInputSchema(a_dtype=humming.dtypes.float8e4m3, input_scale_group_size=group)


class Int4(_Humming):
    supports = _LIMITS | {"weight_bits": 4, "weight_scales": "group", "group_size": 128, "input_quant": None}

    def __init__(
        self,
        w1: Tensor,
        w2: Tensor,
        w1_scale: Tensor,
        w2_scale: Tensor,
        weight_bits: int,
        group_size: int,
        top_k: int,
        renormalize: bool,
    ) -> None:
        super().__init__(w1, w2, top_k, renormalize)
        self._convert(
            {"weight": (w1.view(torch.int32), w2.view(torch.int32)), "weight_scale": (w1_scale, w2_scale)},
            weight_schema=humming.HummingWeightSchema(
                b_dtype=humming.dtypes.uint4, weight_scale_group_size=group_size
            ),
            input_schema=humming.HummingInputSchema(),
        )


class Fp8Block(_Humming):
    supports = _LIMITS | FP8_BLOCK

    def __init__(
        self,
        w1: Tensor,
        w2: Tensor,
        w1_scale: Tensor,
        w2_scale: Tensor,
        block_shape: list[int],
        top_k: int,
        renormalize: bool,
    ) -> None:
        super().__init__(w1, w2, top_k, renormalize)
        self._convert(
            {"weight": (w1, w2), "weight_scale_inv": (w1_scale, w2_scale)},
            quant_config={"quant_method": "fp8", "weight_block_size": list(block_shape)},
            input_schema=_fp8_inputs(block_shape[1]),
        )


class Fp8Channel(_Humming):
    supports = _LIMITS | FP8_CHANNEL

    def __init__(
        self,
        w1: Tensor,
        w2: Tensor,
        w1_scale: Tensor,
        w2_scale: Tensor,
        per_act_token: bool,
        top_k: int,
        renormalize: bool,
    ) -> None:
        super().__init__(w1, w2, top_k, renormalize)
        weights = {"type": "float", "num_bits": 8, "symmetric": True, "strategy": "channel"}
        self._convert(
            {"weight": (w1, w2), "weight_scale": (w1_scale, w2_scale)},
            quant_config={"quant_method": "compressed-tensors", "format": "float-quantized"} | weights,
            input_schema=_fp8_inputs(0),
        )


ENTRIES = (Int4, Fp8Block, Fp8Channel)
