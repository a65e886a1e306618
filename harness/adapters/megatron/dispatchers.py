"""The `megatron-ranks` target: Megatron-Core's all-to-all and all-gather token dispatchers.

The experts between dispatch and combine are plain PyTorch, and weigh their rows where Megatron's do.
"""

from contextlib import nullcontext
from functools import cache
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state, utils
from megatron.core.tensor_parallel import mappings
from megatron.core.transformer.moe import token_dispatcher
from megatron.core.transformer.transformer_config import TransformerConfig
from torch import Tensor
from torch.nn.functional import linear, silu

from moehunt.harness.adapters.declaring import supporting


class _TorchWithoutGpu:
    """`torch` for Megatron's modules, which allocate on the current GPU and copy sizes on a side stream."""

    _stream = SimpleNamespace(record_event=lambda: SimpleNamespace(synchronize=lambda: None))
    cuda = SimpleNamespace(
        current_device=lambda: "cpu",
        Stream=lambda stream=_stream: stream,
        current_stream=lambda stream=_stream: stream,
        stream=nullcontext,
    )

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)


def _as_if_from_gpu(value: Any, as_numpy: bool = False, record_stream: bool = False) -> Any:
    return value.numpy() if as_numpy and isinstance(value, Tensor) else value


@cache
def _groups(process_group: dist.ProcessGroup, device_type: str) -> SimpleNamespace:
    """Sets up a rank for expert parallelism without tensor parallelism."""
    if device_type == "cpu":
        for module in (utils, mappings, token_dispatcher):
            module.torch = _TorchWithoutGpu()
        token_dispatcher.maybe_move_tensor_to_cpu = _as_if_from_gpu
    parallel_state._set_global_memory_buffer()
    return SimpleNamespace(ep=process_group, tp_ep=process_group, expt_tp=dist.new_subgroups(1)[0])


def _layer(kind: Any, x: Tensor, w1: Tensor, w2: Tensor, weights: Tensor, ids: Tensor, group: Any) -> Tensor:
    """The dispatcher's steps, in the order of Megatron's `MoELayer`."""
    local, experts = len(w1), len(w1) * group.size()
    config = TransformerConfig(
        num_layers=1,
        hidden_size=x.shape[1],
        num_attention_heads=1,
        num_moe_experts=experts,
        moe_ffn_hidden_size=w2.shape[2],
        moe_router_topk=ids.shape[1],
        moe_router_pre_softmax=True,  # top-1 needs it; the router does not run
        expert_model_parallel_size=group.size(),
        add_bias_linear=False,
    )
    own = list(range(group.rank() * local, (group.rank() + 1) * local))
    dispatcher = kind(local, own, config, _groups(group, x.device.type))
    routing_map = ids.new_zeros(len(x), experts, dtype=torch.bool).scatter(1, ids.long(), True)
    probs = weights.new_zeros(len(x), experts).scatter(1, ids.long(), weights)

    sent = dispatcher.dispatch_preprocess(x[:, None], routing_map, probs)  # [sequence, batch, hidden]
    rows, counts, row_probs = dispatcher.dispatch_postprocess(*dispatcher.token_dispatch(*sent))
    outputs = []
    for expert, (each, prob) in enumerate(
        zip(rows.split(counts.tolist()), row_probs.split(counts.tolist()), strict=True)
    ):
        gate, up = linear(each, w1[expert]).chunk(2, 1)
        outputs.append(linear((silu(gate) * up * prob[:, None]).to(x.dtype), w2[expert]))
    combined = dispatcher.token_combine(dispatcher.combine_preprocess(torch.cat(outputs)))
    out: Tensor = dispatcher.combine_postprocess(combined)
    return out[:, 0]


@supporting(atomics=True, contiguous=True)  # `unpermute` has a `scatter_add_`
def all_to_all(
    hidden_states: Tensor, w1: Tensor, w2: Tensor, topk_weights: Tensor, topk_ids: Tensor, process_group: Any
) -> Tensor:
    kind = token_dispatcher.MoEAlltoAllTokenDispatcher
    return _layer(kind, hidden_states, w1, w2, topk_weights, topk_ids, process_group)


@supporting(atomics=True, contiguous=True, rank_tokens="equal")  # it exchanges no sizes
def all_gather(
    hidden_states: Tensor, w1: Tensor, w2: Tensor, topk_weights: Tensor, topk_ids: Tensor, process_group: Any
) -> Tensor:
    kind = token_dispatcher.MoEAllGatherTokenDispatcher
    return _layer(kind, hidden_states, w1, w2, topk_weights, topk_ids, process_group)


ENTRIES = (all_to_all, all_gather)
