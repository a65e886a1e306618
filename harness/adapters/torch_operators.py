"""The small CUDA operators around an engine's Triton GEMMs, in torch, for a machine without a GPU.

They follow each operator's interface, not its code, so a run with them says nothing about that code.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor

from moehunt.harness.adapters.declaring import not_run

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda gate: F.gelu(gate, approximate="tanh"),
}
SCORES: dict[str, Callable[[Tensor], Tensor]] = {
    "softmax": lambda logits: logits.float().softmax(-1),
    "sigmoid": lambda logits: logits.float().sigmoid(),
    "sqrtsoftplus": lambda logits: F.softplus(logits.float()).sqrt(),
}


def gated(activation: str, gate_up: Tensor) -> Tensor:
    gate, up = gate_up.float().chunk(2, -1)
    return ACTIVATIONS[activation](gate) * up


def clamped_swiglu(gate: Tensor, up: Tensor, limit: float, alpha: float = 1.0, beta: float = 0.0) -> Tensor:
    gate = gate.float().clamp(max=limit)
    return gate * (alpha * gate).sigmoid() * (up.float().clamp(-limit, limit) + beta)


def top_k(
    scores: Tensor,
    count: int,
    renormalize: bool,
    bias: Tensor | None = None,
    scale: float = 1.0,
    groups: int = 1,
    kept_groups: int = 1,
) -> tuple[Tensor, Tensor]:
    """The weights and ids. A group is ranked by the sum of its two best."""
    ranked = scores if bias is None else scores + bias.float()
    if kept_groups < groups:
        grouped = ranked.unflatten(1, (groups, -1))
        dropped = grouped.topk(2).values.sum(-1).topk(groups - kept_groups, largest=False).indices
        ranked = grouped.scatter(1, dropped[..., None].expand(-1, -1, grouped.shape[2]), -torch.inf).flatten(
            1
        )
    ids = ranked.topk(count).indices
    weights = scores.gather(1, ids)
    if renormalize:
        weights = weights / weights.sum(-1, keepdim=True).clamp(min=torch.finfo().tiny)
    return weights * scale, ids.int()


def sort_into_blocks(ids: Tensor, block: int, slots: Tensor, owners: Tensor, length: Tensor) -> None:
    """Fills `slots` with each expert's slots, padded to whole blocks. Negative ids are left out."""
    flat, start = ids.flatten(), 0
    slots.fill_(len(flat))
    owners.fill_(-1)
    for expert in flat[flat >= 0].unique().tolist():
        own = (flat == expert).nonzero().flatten()
        blocks = -(-len(own) // block)
        slots[start * block : start * block + len(own)] = own
        owners[start : start + blocks] = expert
        start += blocks
    length.fill_(start * block)


def _largest(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).max if dtype.is_floating_point else torch.iinfo(dtype).max


def quantize(out: Tensor, values: Tensor, scale: Tensor) -> None:
    codes, limit = values.float() / scale, _largest(out.dtype)
    codes = codes.clamp(-limit, limit) if out.is_floating_point() else codes.round().clamp(-limit - 1, limit)
    out[: len(values)].copy_(codes.reshape(len(values), *out.shape[1:]))


def quantize_groups(
    out: Tensor, values: Tensor, scales: Tensor, group: int, floor: float = 0.0, power_of_two: bool = False
) -> None:
    """With a dynamic scale for each `group` consecutive values, from an amax of at least `floor`."""
    rows = values.float().reshape(-1, group)
    scale = rows.abs().amax(1, keepdim=True).clamp(min=floor) / _largest(out.dtype)
    scale = scale.clamp(min=torch.finfo().tiny)
    scale = scale.log2().ceil().exp2() if power_of_two else scale
    quantize(out, values, scale.expand_as(rows).reshape(values.shape))
    used = scales[: len(values)]
    used.copy_(scale.reshape(used.shape))


def scaled_product(a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, bias: Tensor | None) -> Tensor:
    """`a @ b`, whose scales may be for the tensor, for rows or columns, or for equal blocks."""

    def decoded(codes: Tensor, scale: Tensor, vector_shape: tuple[int, int]) -> Tensor:
        is_vector = scale.numel() == codes.shape[vector_shape.index(-1)] == max(scale.shape, default=1)
        scale = scale.reshape(vector_shape) if is_vector or scale.ndim < 2 else scale
        for axis, size in enumerate(codes.shape):
            scale = scale.repeat_interleave(-(-size // scale.shape[axis]), axis).narrow(axis, 0, size)
        return codes.float() * scale

    product = decoded(a, a_scale, (-1, 1)) @ decoded(b, b_scale, (1, -1))
    return product if bias is None else product + bias


class _NoStream:
    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        pass


@contextmanager
def without_accelerator() -> Iterator[None]:
    """What the engines ask of torch on a GPU: a device, streams, and a GEMM with a wider output."""
    plain_mm = torch.mm

    def mm(a: Tensor, b: Tensor, out_dtype: torch.dtype | None = None, **keywords: Any) -> Tensor:
        return plain_mm(a.to(out_dtype or a.dtype), b.to(out_dtype or b.dtype), **keywords)

    def properties(*_: Any) -> None:
        raise not_run("a compiled kernel asks for the GPU's properties")

    idle: dict[str, Any] = dict.fromkeys(("empty_cache", "max_memory_allocated", "synchronize"), lambda *_: 0)
    cuda: dict[str, Any] = dict.fromkeys(("Stream", "Event"), _NoStream) | idle
    cuda |= {
        "current_device": lambda: 0,
        "get_device_capability": lambda *_: (9, 0),
        "get_device_properties": properties,
        "is_current_stream_capturing": bool,
    }
    with (
        patch.multiple(torch.accelerator, **idle),
        patch.multiple(torch.cuda, **cuda),
        patch.object(torch, "mm", mm),
    ):
        yield
