"""SGLang's compiled operators, under their own names and signatures, for a machine without a GPU."""

from functools import partial
from importlib import import_module
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from moehunt.harness.adapters import torch_operators as plain


def _align(ids: Tensor, block: int, experts: int, **_: Any) -> tuple[Tensor, Tensor, Tensor]:
    """The slots of other ranks' experts, whose id is -1, get blocks of their own. The GEMM zeroes them."""
    blocks = ids.numel() // block + min(ids.numel(), experts + 1)
    slots, owners, length = (torch.empty(size, dtype=torch.int32) for size in (blocks * block, blocks, 1))
    plain.sort_into_blocks(ids + 1, block, slots, owners, length)
    return slots, (owners - 1).clamp(min=-1), length


def _gated(activation: str, gate_up: Tensor, out: Tensor | None = None, **_: Any) -> Tensor:
    result = plain.gated(activation, gate_up).to(gate_up.dtype)
    return result if out is None else out.copy_(result)


def _per_tensor(values: Tensor, out: Tensor, scale: Tensor, is_static: bool) -> None:
    if is_static:
        plain.quantize(out, values, scale)
    else:
        plain.quantize_groups(out, values, scale, values.numel())


def _per_group(
    values: Tensor,
    out: Tensor,
    scales: Tensor,
    group: int,
    floor: float,
    *,
    scale_ue8m0: bool,
    fuse_silu_and_mul: bool,
    masked_m: None,
) -> None:
    values = plain.gated("silu", values) if fuse_silu_and_mul else values
    plain.quantize_groups(out, values, scales, group, floor, scale_ue8m0)


def _scaled_mm(
    a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, out_dtype: torch.dtype, bias: Tensor | None = None
) -> Tensor:
    return plain.scaled_product(a, b, a_scale, b_scale, bias).to(out_dtype)


def _rmsnorm(values: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return F.rms_norm(values.float(), weight.shape, weight.float(), epsilon).to(values.dtype)


_ACTIVATIONS = {f"{name}_and_mul": partial(_gated, name) for name in plain.ACTIVATIONS}
_EXPERTS = "srt.layers.moe.moe_runner.triton_utils.fused_moe"
# By the module in which SGLang looks each one up.
_OPERATORS: dict[str, dict[str, Any]] = {
    _EXPERTS: _ACTIVATIONS
    | {
        "moe_align_block_size": _align,
        "moe_sum_reduce": lambda slots, out, scale: out.copy_(slots.float().sum(1) * scale),
    },
    "srt.layers.activation": _ACTIVATIONS | {"relu2": lambda values: values.relu().square()},
    "kernels.ops.quantization.fp8_kernel": {
        "sgl_per_tensor_quant_fp8": _per_tensor,
        "sgl_per_token_quant_fp8": lambda values, out, scales: plain.quantize_groups(
            out, values, scales, values.shape[-1]
        ),
        "_run_per_token_group_quant_8bit_kernel": _per_group,
    },
    "srt.layers.quantization.fp8_utils": {"fp8_scaled_mm": _scaled_mm, "fp8_blockwise_scaled_mm": _scaled_mm},
    "srt.layers.layernorm": {"rmsnorm": _rmsnorm},
    # Without these, its routers are Triton kernels.
    "srt.layers.moe.topk": {"fused_topk_deepseek": None},
    "kernels.ops.moe.moe_route_warp": {"covered": lambda *_, **__: False},
    "kernels.ops.moe.moe_route_radix": {"covered": lambda *_, **__: False},
}


def install() -> None:
    for module, operators in _OPERATORS.items():
        for name, operator in operators.items():
            setattr(import_module(f"sglang.{module}"), name, operator)
