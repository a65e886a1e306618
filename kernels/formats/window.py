"""The part of a projection that one rank holds, and the scales that go with it."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from moehunt.cases.errors import InvalidCheckpoint
from moehunt.cases.stored import Projection
from moehunt.kernels.weights import Encoding, Format, Stack


class Window(NamedTuple):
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
    """A part that has one value per scale, as [scale rows, groups] even where it is stored as a scalar."""
    return projection.parts[part].reshape(projection.scheme.scale_grid(projection.rows, projection.columns))


def _groups(projection: Projection, window: Window, index_part: str | None) -> tuple[slice, Tensor | None]:
    """The groups that the window's columns use, and each column's own unless they are in regular runs."""
    span = projection.scheme.scale_span(projection.rows, projection.columns)[1]
    if index_part is not None and index_part in projection.parts:
        stored = projection.parts[index_part].reshape(-1)
        count = projection.scheme.scale_grid(projection.rows, projection.columns)[1]
        stray = stored[(stored < 0) | (stored >= count)]
        if len(stray):
            name = f"{projection.name}.{index_part}"
            raise InvalidCheckpoint(
                f"tensor {name} names group {int(stray[0])}, but there are {count} groups"
            )
        groups = stored[window.columns]
    else:
        groups = torch.arange(window.columns.start, window.columns.stop, dtype=torch.int32) // span
    first, last = int(groups.min()), int(groups.max())
    index = groups - first
    regular = torch.equal(index, torch.arange(window.width, dtype=torch.int32) // span)
    return slice(first, last + 1), None if regular or first == last else index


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
) -> Stack:
    """A stack of one matrix: factor * scales * (codes - zeros).

    `codes` are the window's; `scales` and `zeros` are the whole projection's, as [scale rows, groups].
    """
    stored_row_span, column_span = projection.scheme.scale_span(projection.rows, projection.columns)
    groups, index = _groups(projection, window, index_part)
    per_channel = groups.stop - groups.start == 1 and zeros is None and scale_encoding == "float"
    # A block that the window cuts becomes several smaller ones, so gate and up can be joined at any height.
    row_span = 1 if per_channel else math.gcd(stored_row_span, window.rows.start, window.height)
    rows = torch.arange(window.rows.start, window.rows.stop, row_span) // stored_row_span

    scales = scales[:, groups][rows]
    if scale_encoding == "float":
        scales = scales.float()
    if per_channel:
        form = Format(codes=encoding)
        return Stack(format=form, columns=window.width, codes=codes[None], channel_scales=scales.T)
    return Stack(
        format=Format(codes=encoding, scales=scale_encoding, row_span=row_span, column_span=column_span),
        columns=window.width,
        codes=codes[None],
        channel_scales=None if factor is None else factor.float().reshape(1, 1).expand(1, len(rows)),
        group_scales=scales[None],
        zeros=None if zeros is None else zeros[:, groups][rows][None],
        group_index=None if index is None else index[None],
    )
