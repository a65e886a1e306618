"""From the experts' single matrices on the host to stacks on the device."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from moehunt.kernels.weights.blocked_layout import in_panels, paired
from moehunt.kernels.weights.stack import Stack

# One expert's part of a stack: a single matrix, or gate and up, whose rows follow one another.
Pieces = Sequence[Stack]


def _kind(piece: Stack) -> Hashable:
    """Pieces of one kind run the same code and have tensors of the same shapes."""
    scales = (piece.channel_scales, piece.group_scales, piece.zeros, piece.input_scales)
    optional = (*scales, piece.group_index, piece.column_order)
    return piece.format, *(None if tensor is None else tensor.shape for tensor in optional)


def can_join(gate: Stack, up: Stack) -> bool:
    """Whether one GEMM can read them as a single matrix."""
    by_column = ((gate.group_index, up.group_index), (gate.column_order, up.column_order))
    agree = (torch.equal(one, other) for one, other in by_column if one is not None and other is not None)
    return _kind(gate) == _kind(up) and all(agree)


def with_order_folded(down: Stack, *makers: Stack) -> tuple[Stack, ...]:
    """Act-order for free: gate and up make their outputs in the order in which down wants them."""
    if down.column_order is None or down.format.inputs or any(each.format.row_span > 1 for each in makers):
        return down, *makers
    order = down.column_order[0].long() & 0xFFFF

    def reordered(piece: Stack) -> Stack:
        by_row = {
            name: getattr(piece, name)
            for name in ("codes", "channel_scales", "group_scales", "zeros", "bias")
        }
        moved: dict[str, Any] = {name: each[:, order] for name, each in by_row.items() if each is not None}
        return replace(piece, **moved)

    return replace(down, column_order=None), *map(reordered, makers)


def _gather(
    experts: Sequence[Pieces], field: str, device: torch.device, dtype: torch.dtype | None = None
) -> Tensor | None:
    """One field of all pieces as [experts, joined rows, ...], with zeros for a piece that lacks it.

    Each piece goes straight to its place, so a view of the mapped file is copied only once.
    """
    tensors = [getattr(piece, field) for pieces in experts for piece in pieces]
    sample = next((tensor for tensor in tensors if tensor is not None), None)
    if sample is None:
        return None
    out = torch.empty((len(tensors), *sample.shape[1:]), dtype=dtype or sample.dtype, device=device)
    for place, tensor in zip(out, tensors, strict=True):
        if tensor is None:
            place.zero_()
        else:
            place.copy_(tensor[0])
    return out.view(len(experts), -1, *sample.shape[2:])


def _gather_codes(experts: Sequence[Pieces], device: torch.device, dtype: torch.dtype) -> Tensor:
    """[experts, panels, joined rows, width]. Each piece is rearranged on the device, where that is quick."""
    out = None
    for index, pieces in enumerate(experts):
        for half, piece in enumerate(pieces):
            encoding = piece.format.codes
            codes = in_panels(piece.codes[0].to(device, dtype if encoding == "float" else None), encoding)
            if out is None:
                out = codes.new_empty((len(experts), len(codes), len(pieces), *codes.shape[1:]))
            out[index, :, half] = codes
    assert out is not None
    return out.flatten(2, 3)


def _rows_adjacent(grid: Tensor | None) -> Tensor | None:
    """A step of the GEMM reads one group's scales for many rows."""
    return None if grid is None else grid.mT.contiguous().mT


def _input_scales(experts: Sequence[Pieces], members: list[int], device: torch.device) -> Tensor | None:
    """A single scale if they agree, which lets a token be quantized once for all its experts."""
    own = [float(pieces[0].input_scales) for pieces in experts if pieces[0].input_scales is not None]
    if not own:
        return None
    scales = own[:1] if len(set(own)) == 1 else [1.0 if member < 0 else own[member] for member in members]
    return torch.tensor(scales, dtype=torch.float32, device=device)


def _stack(experts: Sequence[Pieces], members: list[int], device: torch.device, dtype: torch.dtype) -> Stack:
    first, leading = experts[0][0], [pieces[:1] for pieces in experts]
    codes = _gather_codes(experts, device, dtype)
    # GPTQ stores zero points even when it is symmetric.
    offset = any(piece.zeros is not None and piece.zeros.any() for pieces in experts for piece in pieces)
    stack = replace(
        first,
        codes=codes,
        in_panels=True,
        channel_scales=_gather(experts, "channel_scales", device),
        group_scales=_rows_adjacent(_gather(experts, "group_scales", device)),
        zeros=_rows_adjacent(_gather(experts, "zeros", device)) if offset else None,
        group_index=_gather(leading, "group_index", device),
        column_order=_gather(leading, "column_order", device),
        bias=_gather(experts, "bias", device, torch.float32),
        input_scales=_input_scales(experts, members, device),
        members=torch.tensor(members, dtype=torch.int32, device=device) if -1 in members else None,
    )
    return paired(stack, dtype)


def stack_by_format(experts: Sequence[Pieces], device: torch.device, dtype: torch.dtype) -> list[Stack]:
    """One projection of all local experts. Nearly always they are of one kind and make one stack."""
    kinds: dict[Hashable, list[int]] = {}
    for expert, pieces in enumerate(experts):
        kinds.setdefault(_kind(pieces[0]), []).append(expert)
    stacks = []
    for chosen in kinds.values():
        places = {expert: place for place, expert in enumerate(chosen)}
        members = [places.get(expert, -1) for expert in range(len(experts))]
        stacks.append(_stack([experts[expert] for expert in chosen], members, device, dtype))
    return stacks
