"""The `triton_kernels` target: that package's routing, and its `matmul_ogs` with a fused activation."""

from contextvars import copy_context

import torch
import triton
import triton.language as tl
from torch import Tensor

from moehunt.harness.adapters.prepared import once_per_weight
from moehunt.harness.adapters.triton_kernels_package import make_importable

make_importable()

from triton_kernels.matmul_ogs import FnSpecs, FusedActivation, matmul_ogs  # noqa: E402
from triton_kernels.routing import routing  # noqa: E402


# The package's own SwiGLU is gpt-oss's, which adds 1 to up. The name becomes part of its kernels' names.
@triton.jit(repr=lambda _: "silu_times_up")
def _silu_times_up(pairs):  # type: ignore[no-untyped-def]
    gate, up = tl.split(tl.reshape(pairs, (pairs.shape[0], pairs.shape[1] // 2, 2)))
    return gate * tl.sigmoid(gate) * up


_ACTIVATION = FusedActivation(FnSpecs("silu_times_up", _silu_times_up, ()), (), 2)


@once_per_weight
def _alternating(gate_then_up: Tensor) -> Tensor:
    """[E, H, 2I] with H adjacent in memory, and gate and up in turn."""
    return torch.stack(gate_then_up.chunk(2, dim=1), dim=2).flatten(1, 2).mT


def _layer(x: Tensor, w1: Tensor, w2: Tensor, logits: Tensor, top_k: int, renormalize: bool) -> Tensor:
    routes, gather, scatter = routing(logits, top_k, sm_first=not renormalize)
    inner = matmul_ogs(x, w1, None, routes, gather_indx=gather, fused_activation=_ACTIVATION)
    output: Tensor = matmul_ogs(inner, w2, None, routes, scatter_indx=scatter, gammas=routes.gate_scal)
    return output


def ogs(
    hidden_states: Tensor, w1: Tensor, w2: Tensor, router_logits: Tensor, top_k: int, renormalize: bool
) -> Tensor:
    # In a context of its own, because `matmul_ogs` replaces Triton's allocator, which other targets use.
    return copy_context().run(
        _layer, hidden_states, _alternating(w1), w2.mT, router_logits, top_k, renormalize
    )


ogs.supports = {  # type: ignore[attr-defined]
    "contiguous": True,
    "dtype": ["bf16", "fp16"],
    "tokens": {"min": 1},
    "top_k": [1, 2, 4, 8, 16],  # its top-k kernel takes powers of two
    "hidden": {"multiple_of": 8},
    "intermediate": {"multiple_of": 8},
}
