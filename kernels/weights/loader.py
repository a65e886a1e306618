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
from moehunt.kernels.api import checks, dispatch
from moehunt.kernels.api.module import FusedMoE, Router
from moehunt.kernels.formats import READERS
from moehunt.kernels.formats.window import Window, whole
from moehunt.kernels.layer import Layer
from moehunt.kernels.quantize.input_scales import check_input_scales, input_scale
from moehunt.kernels.quantize.inputs import input_span
from moehunt.kernels.tiles import check_tile_name
from moehunt.kernels.weights.sharding import Shard
from moehunt.kernels.weights.stack import Experts, Stack
from moehunt.kernels.weights.stacking import can_join, stack_by_format, with_order_folded


@dataclass(frozen=True)
class _Loader:
    device: torch.device
    dtype: torch.dtype
    shard: Shard
    input_quant: InputQuant | None

    def piece(self, projection: Projection, window: Window, with_bias: bool = True) -> Stack:
        """A window of one projection, on the host and where possible still a view of the file."""
        if self.input_quant is not None and projection.scheme.storage == "mxfp4":
            projection = replace(
                projection, scheme=msgspec.structs.replace(projection.scheme, inputs=self.input_quant)
            )
        scheme, dtype = projection.scheme, dispatch.dtype_name(self.dtype)
        dispatch.require(
            dispatch.Entry(dtype, scheme.storage, scheme.inputs, dtype, dispatch.device_kind(self.device))
        )

        piece = READERS[scheme.storage](projection, window)
        group = scheme.input_group if scheme.inputs == "fp8_group" else 0
        form = replace(piece.format, inputs=scheme.inputs, input_span=group)
        span = input_span(form)
        if span and window.width < projection.columns and window.width % span:
            raise NotImplementedError(
                f"{projection.name} quantizes its input in groups of {span}, "
                f"which a share of {window.width} columns for each rank would cut"
            )
        bias, scale = projection.parts.get("bias") if with_bias else None, input_scale(projection)
        return replace(
            piece,
            format=form,
            bias=None if bias is None else bias.reshape(1, -1)[:, window.rows],
            input_scales=None if scale is None else torch.tensor([scale], dtype=torch.float32),
        )

    def stacks(self, *projections: Sequence[Stack]) -> list[Stack]:
        return stack_by_format(list(zip(*projections, strict=True)), self.device, self.dtype)

    def experts(self, mlps: Sequence[Mlp], labels: Sequence[str]) -> Experts:
        check_input_scales(mlps, labels)
        shard = self.shard
        gates = [self.piece(mlp.gate, shard.rows_of(mlp.gate)) for mlp in mlps if mlp.gate is not None]
        ups = [self.piece(mlp.up, shard.rows_of(mlp.up)) for mlp in mlps]
        # Every tensor-parallel rank adds to every output, so only one may add the bias.
        downs = [self.piece(mlp.down, shard.columns_of(mlp.down), shard.tp_rank == 0) for mlp in mlps]
        if gates:
            downs, gates, ups = map(list, zip(*map(with_order_folded, downs, gates, ups), strict=True))
        down = self.stacks(downs)
        if not gates:
            return Experts(count=len(mlps), up=self.stacks(ups), down=down)
        if all(map(can_join, gates, ups)):
            return Experts(count=len(mlps), up=self.stacks(gates, ups), down=down)
        return Experts(count=len(mlps), gate=self.stacks(gates), up=self.stacks(ups), down=down)

    def latent(self, projection: Projection | None, with_bias: bool = True) -> list[Stack] | None:
        return (
            None
            if projection is None
            else self.stacks([self.piece(projection, whole(projection), with_bias)])
        )

    def copy(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        return torch.empty(tensor.shape, dtype=dtype, device=self.device).copy_(tensor)

    def vector(self, tensor: Tensor | None, dtype: torch.dtype = torch.float32) -> Tensor | None:
        return None if tensor is None else self.copy(tensor.reshape(-1), dtype)

    def unrounded(self, weight: Tensor) -> Tensor:
        """A matrix that makes logits. They choose experts, so it is never rounded to the layer's dtype."""
        return self.copy(weight, self.dtype if weight.dtype == self.dtype else torch.float32)

    def router(self, stored: StoredLayer) -> Router:
        weight = stored.router
        if weight is None:
            raise InvalidCheckpoint("the layer has no router")
        if stored.router_input_scale is not None:
            weight = weight.float() * stored.router_input_scale.float()
        bias = self.vector(stored.router_bias)
        return Router(weight=self.unrounded(weight), bias=bias, norm_eps=stored.spec.router_norm_eps)

    def layer(self, stored: StoredLayer, tile: str | None) -> Layer:
        spec, shard = stored.spec, self.shard
        local = shard.local_experts(spec.experts)
        shared = shared_gate = None
        if stored.shared is not None and shard.ep_rank == 0:
            shared = self.experts([stored.shared], ["the shared expert"])
            if stored.shared_gate is not None:
                shared_gate = self.unrounded(stored.shared_gate.reshape(1, -1))
        return Layer(
            routing=spec.routing,
            activation=spec.activation,
            experts=self.experts([stored.experts[e] for e in local], [f"expert {e}" for e in local]),
            expert_map=self.vector(shard.expert_map(spec.experts), torch.int32),
            selection_bias=self.vector(stored.selection_bias),
            expert_scale=self.vector(stored.expert_scale),
            shared=shared,
            shared_gate=shared_gate,
            latent_in=self.latent(stored.latent_in),
            latent_out=self.latent(stored.latent_out, with_bias=shard.is_first),
            tile=tile,
        )


def _check_request(stored: StoredLayer, shard: Shard, input_quant: InputQuant | None) -> None:
    checks.check_expert_count(stored.spec.experts)
    checks.check_routing(stored.spec.routing, stored.spec.experts, stored.selection_bias is not None)
    if stored.latent_out is not None and stored.latent_out.scheme.inputs is not None and not shard.is_whole:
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
    _check_request(stored, shard, input_quant)
    loader = _Loader(device, dtype, shard, input_quant)
    return FusedMoE(loader.layer(stored, tile), loader.router(stored), dtype)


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
) -> FusedMoE:
    """One MoE layer of a checkpoint folder or hub id, for hidden states of `dtype` on `device`.

    A tensor-parallel rank holds an equal slice of the intermediate width and an expert-parallel rank a run
    of experts; the sum of all ranks' outputs is the layer's. `input_quant="mxfp8"` quantizes the inputs
    of MXFP4 weights. Otherwise inputs are quantized as the checkpoint declares.

    Raises InvalidCheckpoint for a damaged checkpoint, InvalidInput for a bad argument, and
    NotImplementedError for a format, dtype, device or split that has no kernel.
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
    return from_stored(read_layer(checkpoint, layer), device, dtype, shard, input_quant, tile)
