"""The `triton_kernels` target: that package's routing, and its `matmul_ogs` with a fused activation."""

from contextvars import copy_context

import triton
import triton.language as tl
from torch import Tensor

from moehunt.harness.adapters.prepared import interleaved, once_per_weight
from moehunt.harness.adapters.vendored import make_importable

make_importable("triton_kernels")

from triton_kernels.matmul_ogs import FnSpecs, FusedActivation, matmul_ogs  # noqa: E402
from triton_kernels.routing import routing  # noqa: E402
from triton_kernels.swiglu import swiglu_fn  # noqa: E402


# The package's own SwiGLU is gpt-oss's, which adds 1 to up. The name becomes part of its kernels' names.
@triton.jit(repr=lambda _: "silu_times_up")
def _silu_times_up(pairs):  # type: ignore[no-untyped-def]
    gate, up = tl.split(tl.reshape(pairs, (pairs.shape[0], pairs.shape[1] // 2, 2)))
    return gate * tl.sigmoid(gate) * up


_SILU = FusedActivation(FnSpecs("silu_times_up", _silu_times_up, ()), (), 2)
_SWIGLU = FnSpecs("swiglu", swiglu_fn, ("alpha", "limit"))


_interleaved_weight = once_per_weight(interleaved)


def ogs(
    hidden_states: Tensor,
    w1: Tensor,
    w2: Tensor,
    router_logits: Tensor,
    top_k: int,
    renormalize: bool,
    w1_bias: Tensor | None = None,
    w2_bias: Tensor | None = None,
    swiglu_limit: float | None = None,
    swiglu_alpha: float | None = None,
    swiglu_beta: float | None = None,
) -> Tensor:
    if swiglu_beta == 1:
        activation = FusedActivation(_SWIGLU, (swiglu_alpha or 1.0, swiglu_limit), 2)
    elif (swiglu_limit, swiglu_alpha, swiglu_beta) == (None, None, None):
        activation = _SILU
    else:
        raise NotImplementedError("the package's SwiGLU always adds 1 to up")
    first = _interleaved_weight(w1).mT, None if w1_bias is None else interleaved(w1_bias).float()
    second = w2.mT, None if w2_bias is None else w2_bias.float()

    def layer() -> Tensor:
        routes, gather, scatter = routing(router_logits, top_k, sm_first=not renormalize)
        inner = matmul_ogs(hidden_states, *first, routes, gather_indx=gather, fused_activation=activation)
        output: Tensor = matmul_ogs(inner, *second, routes, scatter_indx=scatter, gammas=routes.gate_scal)
        return output

    # In a context of its own, because `matmul_ogs` replaces Triton's allocator, which other targets use.
    return copy_context().run(layer)


ogs.supports = {  # type: ignore[attr-defined]
    "backward": False,
    "dtype": ["bf16", "fp16"],
    "tokens": {"min": 1},
    "top_k": [1, 2, 4, 8, 16],  # its top-k kernel takes powers of two
}
