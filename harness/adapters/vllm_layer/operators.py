"""vLLM's compiled operators, under their own names and signatures, for a machine without a GPU."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from moehunt.harness.adapters import torch_operators as plain
from moehunt.harness.adapters.declaring import not_run


def _align(
    ids: Tensor,
    experts: int,
    block: int,
    slots: Tensor,
    owners: Tensor,
    length: Tensor,
    expert_map: Tensor | None = None,
    scatter_index: None = None,
) -> None:
    local = ids if expert_map is None else torch.where(ids < 0, -1, expert_map[ids.long()])
    plain.sort_into_blocks(local, block, slots, owners, length)


def _sum(slots: Tensor, out: Tensor, ids: Tensor | None = None, expert_map: Tensor | None = None) -> None:
    if ids is not None and expert_map is not None:
        slots = torch.where((expert_map[ids.long()] >= 0)[..., None], slots, 0)
    out.copy_(slots.float().sum(1))


def _route(
    score: str,
    weights: Tensor,
    ids: Tensor,
    logits: Tensor,
    renormalize: bool,
    bias: Tensor | None,
    scale: float,
) -> None:
    chosen = plain.top_k(plain.SCORES[score](logits), ids.shape[1], renormalize, bias, scale)
    weights.copy_(chosen[0])
    ids.copy_(chosen[1])


def _grouped_topk(
    scores: Tensor,
    groups: int,
    kept_groups: int,
    count: int,
    renormalize: bool,
    scale: float,
    bias: Tensor,
    takes_sigmoid: int,
    is_padding: None = None,
) -> tuple[Tensor, Tensor]:
    scores = scores.float().sigmoid() if takes_sigmoid else scores.float()
    return plain.top_k(scores, count, renormalize, bias, scale, groups, kept_groups)


def _gated(activation: str, out: Tensor, gate_up: Tensor) -> None:
    out.copy_(plain.gated(activation, gate_up))


def _silu_and_quantize(
    out: Tensor,
    input: Tensor,
    scales: Tensor,
    group_size: int,
    scale_ub: None = None,
    is_scale_transposed: bool = False,
) -> None:
    plain.quantize_groups(out, plain.gated("silu", input), scales, group_size)


def _per_token(out: Tensor, values: Tensor, scales: Tensor, _: None = None) -> None:
    plain.quantize_groups(out, values, scales, values.shape[-1])


# Its compiler's fusion passes name these as they are imported.
_NAMED_AT_IMPORT = """
    fused_add_rms_norm fused_add_rms_norm_static_fp8_quant fused_qk_norm_rope rms_norm_dynamic_per_token_quant
    rms_norm_static_fp8_quant rotary_embedding silu_and_mul_quant
""".split()
_OPERATORS: dict[str, dict[str, Callable[..., Any]]] = {
    "_moe_C": {
        "moe_align_block_size": _align,
        "moe_sum": _sum,
        "grouped_topk": _grouped_topk,
        "topk_softmax": lambda weights, ids, _, logits, renormalize, bias=None, *rest: _route(
            "softmax", weights, ids, logits, renormalize, bias, 1.0
        ),
        "topk_sigmoid": lambda weights, ids, _, logits, renormalize, bias=None, scale=1.0, *rest: _route(
            "sigmoid", weights, ids, logits, renormalize, bias, scale
        ),
        "topk_softplus_sqrt": lambda weights, ids, _, logits, renormalize, scale, bias, *rest: _route(
            "sqrtsoftplus", weights, ids, logits, renormalize, bias, scale
        ),
    },
    "_C": {
        **{f"{name}_and_mul": partial(_gated, name) for name in plain.ACTIVATIONS},
        "relu_squared": lambda out, values: out.copy_(values.float().relu().square()),
        "silu_and_mul_with_clamp": lambda out, gate_up, *constants: out.copy_(
            plain.clamped_swiglu(*gate_up.chunk(2, -1), *constants)
        ),
        "swigluoai_and_mul": lambda out, pairs, alpha=1.702, limit=7.0: out.copy_(
            plain.clamped_swiglu(pairs[..., 0::2], pairs[..., 1::2], limit, alpha, 1.0)
        ),
        "silu_and_mul_per_block_quant": _silu_and_quantize,
        "static_scaled_fp8_quant": lambda out, values, scale, *_: plain.quantize(out, values, scale),
        "static_scaled_int8_quant": lambda out, values, scale, _: plain.quantize(out, values, scale),
        "dynamic_scaled_fp8_quant": lambda out, values, scale: plain.quantize_groups(
            out, values, scale, values.numel()
        ),
        "dynamic_per_token_scaled_fp8_quant": _per_token,
        "dynamic_scaled_int8_quant": _per_token,
        "per_token_group_fp8_quant": lambda values, out, scales, group, floor, low, high, ue8m0, *_: (
            plain.quantize_groups(out, values, scales, group, floor, ue8m0)
        ),
        "cutlass_scaled_mm": lambda out, *operands: out.copy_(plain.scaled_product(*operands)),
        "cutlass_scaled_mm_supports_fp8": lambda capability: True,
        "cutlass_scaled_mm_supports_block_fp8": lambda capability: True,
        "cutlass_group_gemm_supported": lambda capability: True,
        "cutlass_scaled_mm_supports_fp4": lambda capability: False,
    },
}


class _Absent(NotImplementedError, AttributeError):
    """It makes a case not run, and `hasattr` false."""


def _absent(name: str, *arguments: Any, **keywords: Any) -> None:
    raise _Absent(*not_run(f"the operator {name} needs a GPU").args)


class _Operator(partial[Any]):
    def __getattr__(self, overload: str) -> "_Operator":
        if overload.startswith("_"):
            raise AttributeError(overload)
        return self


class _Namespace(torch._ops._OpNamespace):
    def __getattr__(self, name: str) -> Any:
        if name not in _OPERATORS[self.name] and name not in _NAMED_AT_IMPORT:
            _absent(name)
        setattr(self, name, _Operator(_OPERATORS[self.name].get(name) or partial(_absent, name)))
        return getattr(self, name)


def install() -> None:
    """A case that needs any other operator is then not run."""
    for name in _OPERATORS:
        setattr(torch.ops, name, _Namespace(name))
