"""Slices a projection's codes, scales and zero points to the part that one rank holds."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from moehunt.cases.errors import InvalidCheckpoint
from moehunt.cases.tensors.stored_layer import Projection
from moehunt.kernels.weights.formats.packing import fields, pack_nibbles
from moehunt.kernels.weights.stack import CODES_PER_ELEMENT, Encoding, Format, WeightStack


class Window(NamedTuple):
    """The rows and columns of a weight matrix that one rank holds."""

    rows: slice
    columns: slice

    @property
    def height(self) -> int:
        return int(self.rows.stop - self.rows.start)

    @property
    def width(self) -> int:
        return int(self.columns.stop - self.columns.start)


def whole(projection: Projection) -> Window:
    return Window(slice(0, projection.rows), slice(0, projection.columns))


def as_grid(projection: Projection, part: str) -> Tensor:
    """A stored tensor with one value per scale, as [scale rows, groups] even if it is stored as a scalar."""
    return projection.parts[part].reshape(projection.scheme.scale_grid(projection.rows, projection.columns))


def _column_groups(projection: Projection, window: Window, index_part: str | None) -> Tensor:
    """The group of each of the window's columns."""
    scheme, shape = projection.scheme, (projection.rows, projection.columns)
    if index_part is None or index_part not in projection.parts:
        columns = torch.arange(window.columns.start, window.columns.stop, dtype=torch.int32)
        return torch.floor_divide(columns, scheme.scale_span(*shape)[1])
    stored, count = projection.parts[index_part].reshape(-1).cpu(), scheme.scale_grid(*shape)[1]
    invalid = stored[(stored < 0) | (stored >= count)]
    if len(invalid):
        name = f"{projection.name}.{index_part}"
        raise InvalidCheckpoint(f"tensor {name} names group {int(invalid[0])}, but there are {count} groups")
    return stored[window.columns]


class _Grouping(NamedTuple):
    used: slice  # the stored groups that are kept
    order: Tensor | None = None  # sorts the columns into whole groups
    by_column: Tensor | None = None  # each column's group, if no permutation gives whole groups


def _grouping(groups: Tensor, group_k: int) -> _Grouping:
    """How the GEMM finds each column's scale, given the group of each column.

    Contiguous groups of `group_k` columns are fastest. With act-order, sorting the columns gives them if the
    rank holds all of K. A tensor-parallel shard of K has unequal groups, and needs a per-column index.
    """
    first, last = int(groups.min()), int(groups.max())
    runs = first + torch.arange(len(groups), dtype=torch.int32) // group_k
    if first == last or torch.equal(groups, runs):
        return _Grouping(slice(first, last + 1))
    in_order, order = groups.sort(stable=True)
    if torch.equal(in_order, runs):
        return _Grouping(slice(first, last + 1), order=order)
    return _Grouping(slice(None), by_column=groups)


def scaled(
    projection: Projection,
    window: Window,
    encoding: Encoding,
    codes: Tensor,
    scales: Tensor,
    *,
    scale_encoding: Encoding = "float",
    zeros: Tensor | None = None,
    index_part: str | None = None,
    factor: Tensor | None = None,
) -> WeightStack:
    """A stack of one matrix: factor * scales * (codes - zeros).

    `codes` are the window's; `scales` and `zeros` are the whole projection's, as [scale rows, groups].
    """
    stored_group_n, group_k = projection.scheme.scale_span(projection.rows, projection.columns)
    groups, order, index = _grouping(_column_groups(projection, window, index_part), group_k)
    if order is not None:
        codes = (
            codes[:, order] if CODES_PER_ELEMENT[encoding] == 1 else pack_nibbles(fields(codes, 4)[:, order])
        )
    scales = scales[:, groups]
    if scales.shape[1] == 1:
        group_k = 0
    per_channel = group_k == 0 and zeros is None and scale_encoding == "float"
    # A scale block cut by the window is split into smaller ones, so gate and up can always be stacked.
    group_n = 1 if per_channel else math.gcd(stored_group_n, window.rows.start, window.height)
    rows = torch.arange(window.rows.start, window.rows.stop, group_n) // stored_group_n

    scales = scales[rows].float() if scale_encoding == "float" else scales[rows]
    if per_channel:
        fmt = Format(codes=encoding)
        return WeightStack(format=fmt, columns=window.width, codes=codes[None], channel_scales=scales.T)
    return WeightStack(
        format=Format(codes=encoding, scales=scale_encoding, group_n=group_n, group_k=group_k),
        columns=window.width,
        codes=codes[None],
        channel_scales=None if factor is None else factor.float().reshape(1, 1).expand(1, len(rows)),
        group_scales=scales[None],
        zeros=None if zeros is None else zeros[:, groups][rows][None],
        group_index=None if index is None else index[None],
        column_order=None if order is None else order.to(torch.int16)[None],
    )
