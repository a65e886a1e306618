"""`load`: from a checkpoint's layer to a `FusedMoE` on a device."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import get_args

import msgspec
import torch
from torch import Tensor

from moehunt.cases.checkpoints.read import read_layer
from moehunt.cases.errors import InvalidCheckpoint, InvalidInput, unknown
from moehunt.cases.scheme import InputQuant
from moehunt.cases.tensors.stored_layer import Mlp, Projection, StoredLayer
from moehunt.kernels import all_to_all
from moehunt.kernels.activation import check_activation_kind
from moehunt.kernels.api import checks, dispatch
from moehunt.kernels.api.module import FusedMoE, Router
from moehunt.kernels.layer import Layer
from moehunt.kernels.quantize.inputs import input_group_k
from moehunt.kernels.tiles import check_tile_name
from moehunt.kernels.weights.formats import READERS
from moehunt.kernels.weights.formats.window import Window, whole
from moehunt.kernels.weights.input_scales import check_input_scales, input_scale
from moehunt.kernels.weights.sharding import Shard
from moehunt.kernels.weights.stack import Experts, WeightStack
from moehunt.kernels.weights.stacking import can_join, fold_act_order, stack_by_format


@dataclass(frozen=True)
class _Loader:
    """Builds one rank's weights on the device from a checkpoint's tensors."""

    device: torch.device
    dtype: torch.dtype
    shard: Shard
    input_quant: InputQuant | None

    def piece(self, projection: Projection, window: Window, with_bias: bool = True) -> WeightStack:
        """Read a window of one projection. It stays on the host, if possible as a view of the mapped file."""
        if self.input_quant is not None and projection.scheme.storage == "mxfp4":
            ue8m0 = projection.scheme.ue8m0 and self.input_quant == "fp8_group"
            asked = msgspec.structs.replace(projection.scheme, inputs=self.input_quant, ue8m0=ue8m0)
            projection = replace(projection, scheme=asked)
        scheme, dtype = projection.scheme, dispatch.dtype_name(self.dtype)
        dispatch.require(
            dispatch.Entry(dtype, scheme.storage, scheme.inputs, dtype, dispatch.device_kind(self.device))
        )

        piece = READERS[scheme.storage](projection, window)
        group = scheme.input_group if scheme.inputs == "fp8_group" else 0
        fmt = replace(piece.format, inputs=scheme.inputs, input_group_k=group, ue8m0=scheme.ue8m0)
        group_k = input_group_k(fmt)
        if group_k and window.width < projection.columns and window.width % group_k:
            raise NotImplementedError(
                f"{projection.name} quantizes its input in groups of {group_k}, "
                f"which a slice of {window.width} columns for each rank would cut"
            )
        bias, scale = projection.parts.get("bias") if with_bias else None, input_scale(projection)
        return replace(
            piece,
            format=fmt,
            bias=None if bias is None else bias.reshape(1, -1)[:, window.rows],
            input_scales=None if scale is None else torch.tensor([scale], dtype=torch.float32),
        )

    def stacks(self, *projections: Sequence[WeightStack]) -> list[WeightStack]:
        return stack_by_format(list(zip(*projections, strict=True)), self.device, self.dtype)

    def experts(self, mlps: Sequence[Mlp], labels: Sequence[str]) -> Experts:
        check_input_scales(mlps, labels)
        shard = self.shard
        gates = [self.piece(mlp.gate, shard.rows_of(mlp.gate)) for mlp in mlps if mlp.gate is not None]
        ups = [self.piece(mlp.up, shard.rows_of(mlp.up)) for mlp in mlps]
        # Every tensor-parallel rank adds to every output, so only one may add the bias.
        downs = [self.piece(mlp.down, shard.columns_of(mlp.down), shard.tp_rank == 0) for mlp in mlps]
        if gates:
            downs, gates, ups = map(list, zip(*map(fold_act_order, downs, gates, ups), strict=True))
        down = self.stacks(downs)
        if not gates:
            return Experts(count=len(mlps), up=self.stacks(ups), down=down)
        if all(map(can_join, gates, ups)):
            return Experts(count=len(mlps), up=self.stacks(gates, ups), down=down)
        return Experts(count=len(mlps), gate=self.stacks(gates), up=self.stacks(ups), down=down)

    def latent(self, projection: Projection | None, with_bias: bool = True) -> list[WeightStack] | None:
        return (
            None
            if projection is None
            else self.stacks([self.piece(projection, whole(projection), with_bias)])
        )

    def copy(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        return torch.empty(tensor.shape, dtype=dtype, device=self.device).copy_(tensor)

    def vector(self, tensor: Tensor | None, dtype: torch.dtype = torch.float32) -> Tensor | None:
        return None if tensor is None else self.copy(tensor.reshape(-1), dtype)

    def logits_weight(self, weight: Tensor) -> Tensor:
        """Copy a router or gate weight without rounding it: rounding could change the selected experts."""
        return self.copy(weight, self.dtype if weight.dtype == self.dtype else torch.float32)

    def router(self, stored: StoredLayer) -> Router:
        weight = stored.router
        if weight is None:
            raise InvalidCheckpoint("the layer has no router")
        if stored.router_input_scale is not None:
            weight = weight.float() * stored.router_input_scale.float()
        bias = self.vector(stored.router_bias)
        return Router(
            weight=self.logits_weight(weight),
            bias=bias,
            norm_eps=stored.spec.router_norm_eps,
            token_table=self.token_table(stored),
        )

    def token_table(self, stored: StoredLayer) -> Tensor | None:
        table, spec = stored.token_table, stored.spec
        if table is None:
            return None
        if spec.routing.score == "sparsemixer" or (
            spec.routing.score == "softmax" and not spec.routing.renormalize
        ):
            raise NotImplementedError(
                f"a hash layer with {spec.routing.score} weights that depend on the other experts' logits"
            )
        if len(invalid := table[(table < 0) | (table >= spec.experts)]):
            raise InvalidCheckpoint(
                f"the token table (tid2eid) names expert {int(invalid[0])}, but there are {spec.experts}"
            )
        return self.copy(table, torch.int32)

    def layer(self, stored: StoredLayer, tile: str | None) -> Layer:
        spec, shard = stored.spec, self.shard
        local = shard.local_experts(spec.experts)
        shared = shared_gate = None
        if stored.shared is not None and shard.has_shared_expert:
            shared = self.experts([stored.shared], ["the shared expert"])
            if stored.shared_gate is not None:
                shared_gate = self.logits_weight(stored.shared_gate.reshape(1, -1))
        return Layer(
            routing=spec.routing,
            activation=spec.activation,
            experts=self.experts([stored.experts[e] for e in local], [f"expert {e}" for e in local]),
            expert_map=self.vector(shard.expert_map(spec.experts, spec.zero_experts), torch.int32),
            first_zero_expert=spec.experts if spec.zero_experts and shard.is_first else None,
            selection_bias=self.vector(stored.selection_bias),
            expert_scale=self.vector(stored.expert_scale),
            shared=shared,
            shared_activation=None if spec.clamps_shared else spec.shared_activation,
            shared_gate=shared_gate,
            latent_in=self.latent(stored.latent_in),
            latent_out=self.latent(stored.latent_out, with_bias=shard.is_first),
            tile=tile,
        )


def _check_request(stored: StoredLayer, shard: Shard, input_quant: InputQuant | None) -> None:
    check_activation_kind(stored.spec.activation.kind)
    checks.check_expert_count(stored.spec.router_width)
    checks.check_routing(stored.spec.routing, stored.spec.experts, stored.selection_bias is not None)
    sums_parts = not (shard.is_whole or shard.group_name)
    if stored.latent_out is not None and stored.latent_out.scheme.inputs is not None and sums_parts:
        raise NotImplementedError(
            f"{stored.latent_out.name} quantizes the sum over all ranks, so the layer cannot be split"
        )
    if input_quant is None:
        return
    if input_quant not in get_args(InputQuant):
        raise InvalidInput(unknown("input_quant", input_quant, get_args(InputQuant)))
    storages = {each.scheme.storage for mlp in stored.experts for each in mlp.projections.values()}
    if "mxfp4" not in storages:
        raise NotImplementedError(
            f"input_quant is for MXFP4 experts, but these are {', '.join(sorted(storages))}"
        )


def from_stored(
    stored: StoredLayer,
    device: torch.device,
    dtype: torch.dtype,
    shard: Shard,
    input_quant: InputQuant | None = None,
    tile: str | None = None,
) -> FusedMoE:
    """`load`, for a layer that is already in memory."""
    _check_request(stored, shard, input_quant)
    loader = _Loader(device, dtype, shard, input_quant)
    return FusedMoE(loader.layer(stored, tile), loader.router(stored), dtype, shard.group_name)


def load(
    checkpoint: str | Path,
    layer: int,
    device: str | torch.device,
    dtype: torch.dtype,
    *,
    tp_rank: int = 0,
    tp_size: int = 1,
    ep_rank: int = 0,
    ep_size: int = 1,
    input_quant: InputQuant | None = None,
    tile: str | None = None,
    process_group: "torch.distributed.ProcessGroup | None" = None,
) -> FusedMoE:
    """Load one MoE layer of a checkpoint, or one rank's shard of it. Quantized weights stay packed.

    The outputs of all ranks sum to the whole layer's output. The caller does the all-reduce, unless
    there is a `process_group`.

    Args:
        checkpoint: A folder with config.json and safetensors files, or a Hugging Face Hub id.
        layer: The index of the decoder layer.
        device: "cuda", "cuda:N", or "cpu" after `moehunt.kernels.interpreter.enable()`.
        dtype: The dtype of the hidden states: torch.float32, torch.float16 or torch.bfloat16.
        tp_rank: The tensor-parallel rank, which holds an equal slice of the intermediate size. Default 0.
        tp_size: The number of tensor-parallel ranks. Default 1.
        ep_rank: The expert-parallel rank, which holds a contiguous range of experts. Rank 0 also holds the
            shared expert. Default 0.
        ep_size: The number of expert-parallel ranks. Default 1.
        input_quant: For MXFP4 weights, how to quantize their inputs, such as "mxfp8".
            Default None: as the checkpoint declares.
        tile: "thin", "medium" or "wide" forces that default tile. Default None: tuned, or chosen by size.
        process_group: Gives `ep_rank` and `ep_size`. Each of its ranks then calls the layer with its own
            tokens, perhaps none, and gets their finished rows. Default None.

    Returns:
        A `FusedMoE` that maps hidden states [tokens, hidden] to [tokens, hidden].

    Raises:
        InvalidCheckpoint: The checkpoint is damaged or inconsistent.
        InvalidInput: An argument is invalid.
        NotImplementedError: No kernel supports the format, dtype, device or sharding.
    """
    if not isinstance(dtype, torch.dtype):
        raise InvalidInput(f"dtype must be a torch.dtype, not {dtype!r}")
    try:
        device = torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise InvalidInput(f"{device!r} is not a device") from error
    if device.type == "cuda" and not torch.cuda.is_available():
        raise InvalidInput(f"device is {device}, but torch finds no GPU")
    check_tile_name(tile)
    shard = Shard(tp_rank=tp_rank, tp_size=tp_size, ep_rank=ep_rank, ep_size=ep_size)
    if group_name := all_to_all.name_of(process_group):
        assert process_group is not None
        own = Shard(ep_rank=process_group.rank(), ep_size=process_group.size())
        if shard not in (Shard(), own):
            raise InvalidInput("process_group gives ep_rank and ep_size, and takes no tensor parallelism")
        shard = replace(own, group_name=group_name)
    return from_stored(read_layer(checkpoint, layer), device, dtype, shard, input_quant, tile)
