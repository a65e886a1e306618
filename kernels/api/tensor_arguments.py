"""Checks the weight arguments of `fused_moe` and views them as `WeightStack`s. No weight is copied."""

from typing import NamedTuple

import torch
from torch import Tensor

from moehunt.cases.errors import InvalidInput
from moehunt.cases.scheme import InputQuant, Storage
from moehunt.kernels.api.checks import FLOATS, check_tensor
from moehunt.kernels.tiles import cdiv
from moehunt.kernels.weights.stack import Encoding, Experts, Format, WeightStack

_ENCODINGS: dict[torch.dtype, Encoding] = {torch.float8_e4m3fn: "e4m3", torch.int8: "int8"}
STORAGES: dict[Encoding, Storage] = {"float": "dense", "e4m3": "fp8", "int8": "int"}


class ProjectionArguments(NamedTuple):
    """`w1` or `w2` (`number` says which, for messages), with its bias and scales."""

    number: int
    weight: Tensor
    bias: Tensor | None
    scale: Tensor | None
    input_scale: Tensor | None


def _check_weight(name: str, weight: Tensor) -> None:
    if 0 in weight.shape[-2:]:
        raise InvalidInput(f"{name} has shape {list(weight.shape)}: its matrices are empty")
    if not weight.is_contiguous():
        raise InvalidInput(f"{name} must be contiguous, but has strides {list(weight.stride())}")


def _input_quant(
    codes: Encoding, static: bool, per_token: bool | None, per_channel: bool, blocks: bool
) -> InputQuant:
    """The input quantization that the given scales and options imply."""
    if static and per_token:
        raise InvalidInput("a static a1_scale or a2_scale contradicts per_act_token=True")
    if codes == "int8":
        if blocks or (per_token is False and not static):
            raise NotImplementedError(
                "int8 inputs are scaled statically or per token, not per tensor or block"
            )
        return "int8_static" if static else "int8_token"
    if static:
        return "fp8_static"
    if blocks:
        return "fp8_group"
    return "fp8_token" if (per_channel if per_token is None else per_token) else "fp8_tensor"


def weight_stack(
    arguments: ProjectionArguments, per_token: bool | None, per_channel: bool, block_shape: list[int] | None
) -> WeightStack:
    number, weight, bias, scale, input_scale = arguments
    (experts, rows, columns), device = weight.shape, weight.device
    _check_weight(f"w{number}", weight)
    if bias is not None:
        check_tensor(f"w{number}_bias", bias, (experts, rows), FLOATS, device)
        bias = bias.contiguous()
    if weight.dtype in FLOATS:
        if scale is not None or input_scale is not None or block_shape is not None:
            raise InvalidInput(
                f"w{number} is {weight.dtype}: scales and block_shape need e4m3 or int8 weights"
            )
        return WeightStack(format=Format(), columns=columns, codes=weight[:, None], bias=bias)

    if scale is None:
        raise InvalidInput(f"w{number} is {weight.dtype} and needs w{number}_scale")
    if input_scale is not None:
        check_tensor(f"a{number}_scale", input_scale, (1,) * input_scale.ndim, (torch.float32,), device)
    codes = _ENCODINGS[weight.dtype]
    inputs = _input_quant(codes, input_scale is not None, per_token, per_channel, block_shape is not None)
    per_tensor = scale.shape[1:] == (1, 1)
    group_n, group_k = block_shape or (rows if per_tensor else 1, columns)
    grid = (experts, cdiv(rows, group_n), cdiv(columns, group_k))
    check_tensor(f"w{number}_scale", scale, grid, (torch.float32,), device)
    grouped = grid[2] > 1
    return WeightStack(
        format=Format(
            codes=codes,
            group_n=group_n,
            group_k=group_k if grouped else 0,
            inputs=inputs,
            input_group_k=group_k if inputs == "fp8_group" else 0,
        ),
        columns=columns,
        codes=(weight.view(torch.uint8) if codes == "e4m3" else weight)[:, None],
        channel_scales=None if grouped else scale[:, :, 0].contiguous(),
        group_scales=scale if grouped else None,
        bias=bias,
        input_scales=None if input_scale is None else input_scale.reshape(1),
    )


def routed_experts(
    x: Tensor,
    first: ProjectionArguments,
    second: ProjectionArguments,
    gated: bool,
    per_token: bool | None,
    block_shape: list[int] | None,
) -> Experts:
    hidden, dtypes = x.shape[1], (x.dtype, *_ENCODINGS)
    check_tensor("w2", second.weight, ("experts", hidden, "intermediate"), dtypes, x.device)
    count, _, intermediate = second.weight.shape
    rows = 2 * intermediate if gated else intermediate
    check_tensor("w1", first.weight, (count, rows, hidden), dtypes, x.device)
    if block_shape is not None and (len(block_shape) != 2 or min(block_shape) < 1):
        raise InvalidInput(f"block_shape is {block_shape}, not two positive sizes")
    per_channel = any(each.scale is not None and each.scale.shape[1:2] != (1,) for each in (first, second))
    up, down = (weight_stack(each, per_token, per_channel, block_shape) for each in (first, second))
    return Experts(count=count, up=[up], down=[down])


def shared_expert(x: Tensor, w1: Tensor | None, w2: Tensor | None, gated: bool) -> Experts | None:
    if w1 is None and w2 is None:
        return None
    if w1 is None or w2 is None:
        raise InvalidInput("shared_w1 and shared_w2 must be given together")
    hidden = x.shape[1]
    check_tensor("shared_w2", w2, (hidden, "width"), (x.dtype,), x.device)
    width = w2.shape[1]
    check_tensor("shared_w1", w1, (2 * width if gated else width, hidden), (x.dtype,), x.device)
    _check_weight("shared_w1", w1)
    _check_weight("shared_w2", w2)
    up, down = (WeightStack(format=Format(), columns=w.shape[1], codes=w[None, None]) for w in (w1, w2))
    return Experts(count=1, up=[up], down=[down])
