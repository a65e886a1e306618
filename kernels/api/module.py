"""`FusedMoE`: a loaded layer, as the custom ops `moehunt::router_logits`, `weigh` and `loaded_moe`."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import cast

import msgspec
import torch
from torch import Tensor

from moehunt.cases.errors import InvalidInput
from moehunt.cases.spec import Routing, Score
from moehunt.kernels import all_to_all, launch
from moehunt.kernels.api import checks
from moehunt.kernels.api.checks import FLOATS, RoutingFunction, check_tensor
from moehunt.kernels.api.custom_ops import call, register, register_planned, replaying
from moehunt.kernels.api.no_backward import needing_gradients, without_backward
from moehunt.kernels.layer import Layer, run_layer
from moehunt.kernels.routing.logits import logits
from moehunt.kernels.routing.router import weigh
from moehunt.kernels.tiles import Tiling

_LOADED = (
    "a loaded FusedMoE has no backward pass: train with fused_moe or TrainableMoE, on unquantized weights"
)


@dataclass(frozen=True, kw_only=True)
class Router:
    weight: Tensor  # [experts, hidden], in fp32 or the layer's dtype
    bias: Tensor | None = None  # fp32 [experts]
    norm_eps: float | None = None
    token_table: Tensor | None = None  # int32 [vocabulary, k]: in a hash layer, each token id's experts


def _flatten(layer: Layer) -> tuple[str, list[Tensor]]:
    """The layer as JSON with an index in place of each tensor, since an op takes only tensors and scalars."""
    tensors: list[Tensor] = []

    def index_of(tensor: Tensor) -> int:
        tensors.append(tensor)
        return len(tensors) - 1

    return msgspec.json.encode(layer, enc_hook=index_of).decode(), tensors


def _loaded_moe(
    hidden_states: Tensor,
    router_logits: Tensor | None,
    topk_weights: Tensor | None,
    topk_ids: Tensor | None,
    tensors: Sequence[Tensor],
    layout: str,
    out_dtype: torch.dtype,
    group_name: str | None = None,
) -> Tensor:
    layer = msgspec.json.decode(layout, type=Layer, dec_hook=lambda _, index: tensors[index])
    checks.check_slot_count(
        len(hidden_states), layer.routing.top_k if topk_ids is None else topk_ids.shape[1]
    )
    run = all_to_all.on_ranks(run_layer, all_to_all.group_named(group_name))
    return run(layer, hidden_states, router_logits, topk_weights, topk_ids, out_dtype)


def _router_logits(
    hidden_states: Tensor, weight: Tensor, bias: Tensor | None, norm_eps: float | None, tile: str | None
) -> Tensor:
    tiling = Tiling(launch.gpu_info(hidden_states.device), tile)
    with launch.on_device_of(hidden_states):
        return logits(launch.with_unit_column_stride(hidden_states), weight, tiling, bias, norm_eps)


def _weigh(router_logits: Tensor, ids: Tensor, score: str, renormalize: bool, tile: str | None) -> Tensor:
    routing = Routing(top_k=ids.shape[1], score=cast(Score, score), renormalize=renormalize)
    with launch.on_device_of(ids):
        return weigh(router_logits, ids, routing, Tiling(launch.gpu_info(ids.device), tile))


register("weigh", _weigh, lambda _, ids, *others: ids.new_empty(ids.shape, dtype=torch.float32))
register_planned("loaded_moe", _loaded_moe, lambda x, *others: x.new_empty(x.shape, dtype=others[5]))
register_planned(
    "router_logits",
    _router_logits,
    lambda x, weight, *_: x.new_empty((x.shape[0], weight.shape[0]), dtype=torch.float32),
)


class FusedMoE(torch.nn.Module):
    """One MoE layer of a checkpoint, or one rank's shard of it. Create it with `load`.

    It can be moved to another device, but not cast: its scales and biases must stay in fp32. It is for
    inference: a backward pass through it raises NotImplementedError.

    Args:
        layer: The packed weights and the options, as `load` prepares them.
        router: The router's weight [experts, hidden], with its bias, norm and token table if it has them.
        dtype: The dtype of the hidden states: fp32, fp16 or bf16.
        group_name: Of the process group whose ranks have the other experts. Default None.
    """

    router_weight: Tensor
    router_bias: Tensor | None
    token_table: Tensor | None

    def __init__(
        self, layer: Layer, router: Router, dtype: torch.dtype, group_name: str | None = None
    ) -> None:
        super().__init__()
        self._group_name = group_name
        self._dtype, self._top_k, self._tile = dtype, layer.routing.top_k, layer.tile
        self._norm_eps, self._scoring = router.norm_eps, (layer.routing.score, layer.routing.renormalize)
        self._layout, tensors = _flatten(layer)
        self._names = [f"part{index}" for index in range(len(tensors))]
        self.register_buffer("router_weight", router.weight)
        self.register_buffer("router_bias", router.bias)
        self.register_buffer("token_table", router.token_table)
        for name, tensor in zip(self._names, tensors, strict=True):
            self.register_buffer(name, tensor)
        self._dtypes = {name: buffer.dtype for name, buffer in self.named_buffers(remove_duplicate=False)}

    def forward(
        self,
        hidden_states: Tensor,
        *,
        router_logits: Tensor | None = None,
        topk_weights: Tensor | None = None,
        topk_ids: Tensor | None = None,
        routing_function: RoutingFunction | None = None,
        out_dtype: torch.dtype | None = None,
        input_ids: Tensor | None = None,
    ) -> Tensor:
        """Run the layer. Whatever part of the routing is not given is computed from the checkpoint.

        Args:
            hidden_states: [tokens, hidden] in the dtype given to `load`, on the module's device.
            router_logits: [tokens, experts of all ranks] in fp32, fp16 or bf16. Default None: computed.
            topk_weights: [tokens, k] in fp32, fp16 or bf16; given with `topk_ids`, in place of
                `router_logits` and `routing_function`. Default None.
            topk_ids: int32 or int64 [tokens, k] of global ids. One out of range is skipped. Default None.
            routing_function: `(router_logits, top_k) -> (topk_weights, topk_ids)`. Default None: the
                checkpoint's own scoring and top-k.
            out_dtype: fp32, fp16 or bf16. Default None: the dtype of `hidden_states`.
            input_ids: int32 or int64 [tokens], each within the vocabulary. A hash layer needs them, unless
                its experts are given; other layers ignore them. Default None.

        Returns:
            A new tensor [tokens, hidden]. For a shard without a process group, its term of the sum over all
            ranks.
        """
        arguments = (
            hidden_states,
            router_logits,
            topk_weights,
            topk_ids,
            routing_function,
            out_dtype,
            input_ids,
        )
        if torch.compiler.is_compiling() or routing_function is not None or self._group_name:
            return self._through_ops(*arguments)
        return replaying(self._settings, (arguments, self._buffers), partial(self._through_ops, *arguments))

    @cached_property
    def _settings(self) -> str:
        """All but the buffers. Layers for which it is equal share their plans."""
        return repr((self._layout, self._dtype, self._dtypes, self._norm_eps))

    def _through_ops(
        self,
        x: Tensor,
        router_logits: Tensor | None,
        topk_weights: Tensor | None,
        topk_ids: Tensor | None,
        routing_function: RoutingFunction | None,
        out_dtype: torch.dtype | None,
        input_ids: Tensor | None,
    ) -> Tensor:
        experts, hidden = self.router_weight.shape
        if any(getattr(self, name).dtype != dtype for name, dtype in self._dtypes.items()):
            raise InvalidInput("this FusedMoE was cast to another dtype: load it with that dtype instead")
        check_tensor("hidden_states", x, ("tokens", hidden), (self._dtype,), self.router_weight.device)
        out_dtype = self._dtype if out_dtype is None else out_dtype
        checks.check_out_dtype(out_dtype)
        checks.check_one_routing(router_logits, topk_weights, topk_ids, routing_function)

        given_logits = router_logits
        if topk_ids is None:
            if router_logits is None:
                router = (self.router_weight, self.router_bias, self._norm_eps, self._tile)
                router_logits = call(torch.ops.moehunt.router_logits.default, x, *router)
            check_tensor("router_logits", router_logits, (x.shape[0], experts), FLOATS, x.device)
            if routing_function is not None:
                topk_weights, topk_ids = routing_function(router_logits, self._top_k)
                router_logits = None
            elif (table := self.token_table) is not None:
                if input_ids is None:
                    raise InvalidInput("this is a hash layer, which routes by token id: pass input_ids")
                check_tensor("input_ids", input_ids, (x.shape[0],), (torch.int32, torch.int64), x.device)
                topk_ids = table.index_select(0, input_ids)
                weigh_op = torch.ops.moehunt.weigh.default
                topk_weights = call(weigh_op, router_logits, topk_ids, *self._scoring, self._tile)
                router_logits = None
        if router_logits is None:
            checks.check_topk_tensors(x, topk_weights, topk_ids)
        routing, tensors = (
            (router_logits, topk_weights, topk_ids),
            [getattr(self, name) for name in self._names],
        )
        out = call(
            torch.ops.moehunt.loaded_moe.default,
            x,
            *routing,
            tensors,
            self._layout,
            out_dtype,
            self._group_name,
        )
        return without_backward(out, needing_gradients(x, given_logits, topk_weights), _LOADED)
