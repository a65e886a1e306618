"""The activation between the two GEMMs.

The GEMM's epilogue normally applies it. `activate` is a separate launch for when no single tile holds the
finished gate and up: with split-K, or when the two have different formats.

To add an activation, give it a row in `_GATE_COEFFICIENTS`. If those coefficients cannot express it, or for a
new scalar option, add a field to `ActivationParams` and use it in `gated_activation` or `ungated_activation`.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from moehunt.cases.errors import InvalidInput, unknown
from moehunt.cases.spec import Activation, ActivationKind
from moehunt.kernels.hopper import pdl_launch_dependents, pdl_wait, reciprocal
from moehunt.kernels.launch import TRITON_DTYPES, Rows, alignment, kernel
from moehunt.kernels.quantize.e4m3 import empty_codes, groups_of, to_e4m3
from moehunt.kernels.tiles import Tiling, cdiv, next_power_of_2


class ActivationParams(NamedTuple):
    """An activation as run-time scalars, so that one compiled kernel serves all of them."""

    erf: float  # if not 0, act(g) = g (1 + erf(this * g)) / 2
    linear: float  # else act(g) = g sigmoid(linear * g + cubic * g^3)
    cubic: float
    limit: float
    beta: float


_TANH_SLOPE = 2 * math.sqrt(2 / math.pi)  # (1 + tanh u) / 2 = sigmoid(2 u)
# (erf, linear, cubic) of each activation that the kernels implement. An ungated one does not read them.
_GATE_COEFFICIENTS: dict[ActivationKind, Callable[[Activation], tuple[float, float, float]]] = {
    "silu": lambda activation: (0.0, float(activation.alpha), 0.0),
    "gelu": lambda _: (math.sqrt(0.5), 0.0, 0.0),
    "gelu_tanh": lambda _: (0.0, _TANH_SLOPE, _TANH_SLOPE * 0.044715),
    "relu2": lambda _: (0.0, 0.0, 0.0),
}


def check_activation_kind(kind: str) -> None:
    if kind not in _GATE_COEFFICIENTS:
        raise InvalidInput(unknown("activation", kind, tuple(_GATE_COEFFICIENTS)))


def check_activation(activation: Activation) -> None:
    """Raise InvalidInput for an unknown activation, or an option that does not apply to it."""
    kind, limit = activation.kind, activation.limit
    check_activation_kind(kind)
    if not activation.gated and activation != Activation(kind=kind):
        raise InvalidInput(f"{kind} has no gate, and takes no swiglu_limit, swiglu_alpha or swiglu_beta")
    if kind != "silu" and activation.alpha != 1.0:
        raise InvalidInput(f"swiglu_alpha belongs to silu, not to {kind}")
    if limit is not None and not limit > 0:
        raise InvalidInput(f"swiglu_limit is {limit}, but must be positive")


def activation_params(activation: Activation) -> ActivationParams:
    coefficients = _GATE_COEFFICIENTS[activation.kind](activation)
    limit = math.inf if activation.limit is None else float(activation.limit)
    return ActivationParams(*coefficients, limit, float(activation.beta))


@triton.jit
def swiglu(gate: tl.tensor, up: tl.tensor) -> tl.tensor:
    """`gated_activation` for SiLU without options, in a third of the instructions."""
    return gate * reciprocal(1.0 + tl.exp2(gate * -1.4426950408889634)) * up


@triton.jit
def gated_activation(gate: tl.tensor, up: tl.tensor, act_params: ActivationParams) -> tl.tensor:
    """act(min(gate, limit)) * (clip(up, -limit, limit) + beta). NaN passes through the clamps."""
    gate = tl.where(gate > act_params.limit, act_params.limit, gate)
    up = tl.where(
        up > act_params.limit, act_params.limit, tl.where(up < -act_params.limit, -act_params.limit, up)
    )
    if act_params.erf != 0:
        gate_factor = 0.5 + 0.5 * tl.erf(gate * act_params.erf)
    else:
        gate_factor = 1.0 / (1.0 + tl.exp(-gate * (gate * act_params.cubic * gate + act_params.linear)))
    return gate * gate_factor * (up + act_params.beta)


@triton.jit
def ungated_activation(up: tl.tensor, act_params: ActivationParams) -> tl.tensor:
    """relu(up)^2, the only activation without a gate."""
    return tl.where(up < 0, 0.0, up * up)


_BLOCK_N = 256  # columns per program, unless a quantization group sets them


@kernel
def _activate(
    gates: tl.tensor,
    ups: tl.tensor,
    out: tl.tensor,
    out_scales: tl.tensor | None,
    act_params: ActivationParams,
    rows: int,
    columns: int,
    group_k: int,
    stride: int,
    DTYPE: tl.constexpr,
    SPLIT_K: tl.constexpr,
    ALIGN: tl.constexpr,
    GROUPS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Sum the split-K partials of gate and up, activate, and quantize to FP8 if `out_scales` is given."""
    pdl_launch_dependents()
    columns, group_k, stride = columns // ALIGN * ALIGN, group_k // ALIGN * ALIGN, stride // ALIGN * ALIGN
    group, row, column, inside = groups_of(tl.program_id(0), rows, columns, group_k, GROUPS, WIDTH)
    gate, up = tl.zeros((GROUPS, WIDTH), tl.float32), tl.zeros((GROUPS, WIDTH), tl.float32)
    pdl_wait(0)
    for k_split in tl.static_range(SPLIT_K):
        at = (row + k_split * rows) * stride + column
        gate += tl.load(gates + at, mask=inside, other=0.0)
        up += tl.load(ups + at, mask=inside, other=0.0)
    h = tl.where(inside, gated_activation(gate, up, act_params), 0.0).to(DTYPE)
    if out_scales is not None:
        h, scale = to_e4m3(h)
        tl.store(out_scales + group, scale, mask=group < tl.cast(rows, tl.int64) * tl.cdiv(columns, group_k))
    tl.store(out + row * columns + column, h, mask=inside)


def activate(
    gate: Rows, up: Rows, activation: Activation, dtype: torch.dtype, e4m3_group_k: int | None, tiling: Tiling
) -> Rows:
    """Launch the activation alone. With `e4m3_group_k`, quantize the result in groups of that size."""
    rows, columns, stride, device = len(up), up.values.shape[1], up.values.stride(0), up.values.device
    if e4m3_group_k is None:
        out, scales = torch.empty((rows, columns), dtype=dtype, device=device), None
    else:
        out, scales = empty_codes(rows, columns, e4m3_group_k, device)
    group_k = e4m3_group_k or _BLOCK_N
    count, width = rows * cdiv(columns, group_k), next_power_of_2(group_k, minimum=16)
    groups = tiling.rows_per_program(count, width, elements_on_gpu=_BLOCK_N)
    _activate[(cdiv(count, groups),)](
        gate.values,
        up.values,
        out,
        scales,
        activation_params(activation),
        rows=rows,
        columns=columns,
        group_k=group_k,
        stride=stride,
        DTYPE=TRITON_DTYPES[dtype],
        SPLIT_K=up.split_k,
        ALIGN=alignment(columns, group_k, stride),
        GROUPS=groups,
        WIDTH=width,
        num_warps=next_power_of_2(width // 128, minimum=2, maximum=16),
        **tiling.gpu.pdl_options,
    )
    return Rows(out, up.is_sorted, scales)
