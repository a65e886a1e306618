"""The unquantized layer as a composition of differentiable ops. `api/` has already checked the arguments.

`torch.compile` traces through this module, so it takes no `len` of a tensor whose size may vary.
"""

import msgspec
import torch
from msgspec import structs
from torch import Tensor

from moehunt.cases.spec import Routing
from moehunt.kernels.layer import Layer
from moehunt.kernels.training import autograd, ops  # noqa: F401 (importing `autograd` registers the formulas)
from moehunt.kernels.weights.stack import Experts


def select_experts(
    router_logits: Tensor, routing: Routing, bias: Tensor | None, tile: str | None = None
) -> tuple[Tensor, Tensor]:
    """Differentiable top-k: fp32 weights without `routing.scale`, and ids. `bias` is contiguous fp32."""
    unscaled = msgspec.json.encode(structs.replace(routing, top_k=int(routing.top_k), scale=1.0)).decode()
    weights, ids = ops.top_k(router_logits, None if bias is None else bias.detach(), unscaled, tile)
    return weights, ids


def _experts(
    x: Tensor,
    experts: Experts,
    routed: list[Tensor],
    on_input: bool,
    addend: Tensor | None,
    layer: Layer,
    out_dtype: torch.dtype,
) -> Tensor:
    (weights, *rows), (up,), (down,) = routed, experts.up, experts.down
    w1, w2 = up.codes.squeeze(1), down.codes.squeeze(1)  # indexing would copy their gradients
    activation = msgspec.json.encode(layer.activation).decode()
    pre, h = ops.up_projection(x, w1, up.bias, weights if on_input else None, rows, activation, layer.tile)
    out: Tensor = ops.down_projection(
        pre, h, w2, down.bias, weights, addend, rows, not on_input, activation, layer.tile, out_dtype
    )
    return out


def _shared_expert(x: Tensor, shared: Experts, layer: Layer) -> Tensor:
    """It runs as a layer of one expert, whose routing weight is the gate."""
    if layer.shared_gate is None:
        weights, dtype = x.new_ones((x.shape[0], 1)), x.dtype
    else:
        weights, dtype = (x * layer.shared_gate.float()).sum(1, keepdim=True).sigmoid(), torch.float32
    routed = ops.sort_slots(weights, torch.zeros_like(weights, dtype=torch.int32), None, 1, 1.0, layer.tile)
    return _experts(x, shared, routed, False, None, layer, dtype)


def _parameters(experts: Experts | None) -> list[Tensor | None]:
    stacks = [] if experts is None else [*experts.up, *experts.down]
    return [tensor for stack in stacks for tensor in (stack.codes, stack.bias)]


def _zeros(x: Tensor, *others: Tensor | None) -> Tensor:
    """Zeros like x that give every tensor a gradient of zeros, as DDP and FSDP need from an idle rank."""
    empty_sums = (each.unsqueeze(0)[:0].sum() for each in (x, *others) if each is not None)
    return sum(empty_sums, x.new_zeros(x.shape))


def train_layer(
    layer: Layer,
    x: Tensor,
    router_logits: Tensor | None,
    weights: Tensor | None,
    ids: Tensor | None,
    out_dtype: torch.dtype,
) -> Tensor:
    """`run_layer` under autograd, for the layers that `fused_moe` builds."""
    routed_inputs = router_logits, weights, *_parameters(layer.experts)
    if x.shape[0] == 0:
        return _zeros(x, *routed_inputs, *_parameters(layer.shared), layer.shared_gate).to(out_dtype)
    shared = None if layer.shared is None else _shared_expert(x, layer.shared, layer)
    if layer.experts.count == 0:
        zeros = _zeros(x, *routed_inputs)
        return (zeros if shared is None else zeros + shared).to(out_dtype)
    if router_logits is not None:
        weights, ids = select_experts(router_logits, layer.routing, layer.selection_bias, layer.tile)
    routing = layer.routing
    routed = ops.sort_slots(weights, ids, layer.expert_map, layer.experts.count, routing.scale, layer.tile)
    return _experts(x, layer.experts, routed, routing.weight_on_input, shared, layer, out_dtype)
