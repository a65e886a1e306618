"""From the experts' single matrices on the host to stacks on the device."""

from collections.abc import Hashable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from moehunt.kernels.weights import Stack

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
    codes = _gather(experts, "codes", device, dtype if first.format.codes == "float" else None)
    assert codes is not None
    # GPTQ stores zero points even when it is symmetric.
    offset = any(piece.zeros is not None and piece.zeros.any() for pieces in experts for piece in pieces)
    return replace(
        first,
        codes=codes,
        channel_scales=_gather(experts, "channel_scales", device),
        group_scales=_rows_adjacent(_gather(experts, "group_scales", device)),
        zeros=_rows_adjacent(_gather(experts, "zeros", device)) if offset else None,
        group_index=_gather(leading, "group_index", device),
        column_order=_gather(leading, "column_order", device),
        bias=_gather(experts, "bias", device, torch.float32),
        input_scales=_input_scales(experts, members, device),
        members=torch.tensor(members, dtype=torch.int32, device=device) if -1 in members else None,
    )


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
