"""For layers that have no backward pass: the forward works as ever, and `backward` raises.

Without this, a residual connection around the layer would hide that its gradient is missing.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from moehunt.kernels.api.custom_ops import register


def _refuse_gradient(grad: Tensor, of: Tensor, reason: str) -> Tensor:
    raise NotImplementedError(reason)


# As an op it raises when the backward pass runs, and not when `torch.compile` traces it.
register("refuse_gradient", _refuse_gradient, lambda _, of, __: torch.empty_like(of))


class _NoBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, out: Tensor, source: Tensor, reason: str) -> Tensor:
        ctx.save_for_backward(source)
        ctx.reason = reason
        return out.clone()  # autograd would forbid changing `out` itself in place

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        return grad, torch.ops.moehunt.refuse_gradient(grad, ctx.saved_tensors[0], ctx.reason), None


def needing_gradients(*arguments: object) -> list[Tensor]:
    """Raises for a forward-mode tangent, which a custom op would silently drop."""
    tensors = [each for each in arguments if isinstance(each, Tensor)]
    if not torch.compiler.is_compiling() and any(unpack_dual(each).tangent is not None for each in tensors):
        raise NotImplementedError("the layer has no forward-mode derivative")
    return [each for each in tensors if each.requires_grad] if torch.is_grad_enabled() else []


def without_backward(out: Tensor, sources: list[Tensor], reason: str) -> Tensor:
    """`out`, such that asking for the gradient of one of `sources` raises NotImplementedError."""
    for source in sources:
        out = _NoBackward.apply(out, source, reason)  # type: ignore[no-untyped-call]
    return out
