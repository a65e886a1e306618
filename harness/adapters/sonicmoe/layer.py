"""The `sonicmoe` target: SonicMoE's two functional layers, with its own routing and with a given one."""

from functools import partial
from types import SimpleNamespace
from unittest import mock

import torch
from sonicmoe import functional
from sonicmoe.enums import ActivationType
from sonicmoe.functional import backward, forward, reduction_over_k_gather
from torch import Tensor

from moehunt.harness.adapters.autotuning import AUTOTUNE, requested_tactic
from moehunt.harness.adapters.declaring import HALVES, require, supporting
from moehunt.harness.adapters.sonicmoe import tactics

_ACTIVATIONS = {"silu": ActivationType.SWIGLU, "gelu_tanh": ActivationType.GEGLU}
_COMMON = {
    "dtype": HALVES,
    "activation": list(_ACTIVATIONS),
    "tokens": {"min": 1},
    "hidden": {"multiple_of": 8},  # TMA needs rows of whole 16 bytes
    "intermediate": {"multiple_of": 8},
    "contiguous": True,
}


def _stop_autotuning() -> None:
    """QuACK's GEMMs take their default tile, and the Triton kernels their first."""
    for module, name in (
        (forward, "gemm"),
        (forward, "gemm_gated"),
        (backward, "gemm"),
        (backward, "gemm_dgated"),
    ):
        setattr(module, name, partial(getattr(module, name), tuned=False))
    for kernel in (
        reduction_over_k_gather.token_gather_sum_kernel,
        backward.db1_kernel,
        backward.db2_and_ds_kernel,
    ):
        kernel.configs = kernel.configs[:1]


if not AUTOTUNE:
    _stop_autotuning()


def _weights(w1: Tensor, w2: Tensor, w1_bias: Tensor | None, w2_bias: Tensor | None) -> list[Tensor | None]:
    """Views with the experts last. With `concat_layout` the gate rows may come first: nothing is copied."""
    if (w1_bias is None) != (w2_bias is None):  # it takes both or neither
        w1_bias = w1.new_zeros(w1.shape[:2]) if w1_bias is None else w1_bias
        w2_bias = w2.new_zeros(w2.shape[:2]) if w2_bias is None else w2_bias
    return [w1.permute(1, 2, 0), w1_bias, w2.permute(1, 2, 0), w2_bias]


@supporting(**_COMMON, knobs={"softmax_first": [False, True]})
def own_routing(
    hidden_states: Tensor,
    w1: Tensor,
    w2: Tensor,
    router_logits: Tensor,
    top_k: int,
    renormalize: bool,
    activation: str,
    w1_bias: Tensor | None,
    w2_bias: Tensor | None,
    softmax_first: bool = False,
) -> Tensor:
    """A softmax over the top k, its default, is a renormalized one. `softmax_first` takes its other way."""
    softmax_first = softmax_first or not renormalize
    families = partial(tactics.families, hidden_states.shape[1], top_k)
    tactic = None if torch.is_grad_enabled() else requested_tactic(families)
    # It computes the logits itself, as `F.linear(x, router_w)`. So they go in as that weight.
    given_logits = mock.patch.object(functional, "F", SimpleNamespace(linear=lambda _, weight: weight.T))
    with given_logits, tactics.imposed(tactic):
        output: Tensor = functional.moe_TC_softmax_topk_layer(
            hidden_states,
            router_logits.T,
            *_weights(w1, w2, w1_bias, w2_bias),
            top_k,
            torch.cuda.current_stream().cuda_stream,
            _ACTIVATIONS[activation],
            is_inference_mode_enabled=not torch.is_grad_enabled(),
            is_softmax_over_topk=not softmax_first,
            norm_topk_probs=softmax_first and renormalize,
            concat_layout=True,
        )[0]
    return output


@supporting(**_COMMON, empty_slots=[False, True])
def given_routing(
    hidden_states: Tensor,
    w1: Tensor,
    w2: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    activation: str,
    w1_bias: Tensor | None,
    w2_bias: Tensor | None,
) -> Tensor:
    """It takes a list of (token, expert) pairs, so tokens may have different numbers of experts."""
    tokens, choices = (topk_ids >= 0).nonzero(as_tuple=True)
    require(len(tokens) > 0, "no token has an expert")
    output: Tensor = functional.moe_general_routing_inputs(
        hidden_states,
        topk_weights[tokens, choices],
        tokens.int(),
        topk_ids[tokens, choices],
        *_weights(w1, w2, w1_bias, w2_bias),
        len(w1),
        torch.cuda.current_stream().cuda_stream,
        _ACTIVATIONS[activation],
        is_inference_mode_enabled=not torch.is_grad_enabled(),
        concat_layout=True,
    )[0]
    return output


ENTRIES = (own_routing, given_routing)
