"""Stacks the experts' matrices from the host into `WeightStack`s on the device."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from moehunt.kernels.weights.blocked_layout import prepare_for_int4x2, to_blocked_layout
from moehunt.kernels.weights.stack import WeightStack

# One expert's part of a stack: a single matrix, or gate and up, whose rows follow one another.
Pieces = Sequence[WeightStack]


def _kind(piece: WeightStack) -> Hashable:
    """Pieces of one kind run the same code and have tensors of the same shapes."""
    scales = (piece.channel_scales, piece.group_scales, piece.zeros, piece.input_scales)
    optional = (*scales, piece.group_index, piece.column_order)
    return piece.format, *(None if tensor is None else tensor.shape for tensor in optional)


def can_join(gate: WeightStack, up: WeightStack) -> bool:
    """Whether one GEMM can read them as a single matrix."""
    by_column = ((gate.group_index, up.group_index), (gate.column_order, up.column_order))
    agree = (torch.equal(one, other) for one, other in by_column if one is not None and other is not None)
    return _kind(gate) == _kind(up) and all(agree)


def fold_act_order(down: WeightStack, *producers: WeightStack) -> tuple[WeightStack, ...]:
    """Permute the rows of gate and up into down's act-order, so down needs no run-time permutation."""
    if down.column_order is None or down.format.inputs or any(each.format.group_n > 1 for each in producers):
        return down, *producers
    order = down.column_order[0].long() & 0xFFFF

    def reordered(piece: WeightStack) -> WeightStack:
        by_row = {
            name: getattr(piece, name)
            for name in ("codes", "channel_scales", "group_scales", "zeros", "bias")
        }
        moved: dict[str, Any] = {name: each[:, order] for name, each in by_row.items() if each is not None}
        return replace(piece, **moved)

    return replace(down, column_order=None), *map(reordered, producers)


def _gather(
    experts: Sequence[Pieces], field: str, device: torch.device, dtype: torch.dtype | None = None
) -> Tensor | None:
    """One field of all pieces as [experts, joined rows, ...], with zeros for a piece that lacks it.

    Each piece is copied straight into the result, so a view of the mapped file is copied only once.
    """
    tensors = [getattr(piece, field) for pieces in experts for piece in pieces]
    sample = next((tensor for tensor in tensors if tensor is not None), None)
    if sample is None:
        return None
    out = torch.empty((len(tensors), *sample.shape[1:]), dtype=dtype or sample.dtype, device=device)
    for target, tensor in zip(out, tensors, strict=True):
        if tensor is None:
            target.zero_()
        else:
            target.copy_(tensor[0])
    return out.view(len(experts), -1, *sample.shape[2:])


def _gather_codes(experts: Sequence[Pieces], device: torch.device, dtype: torch.dtype) -> Tensor:
    """[experts, layout blocks, joined rows, width]. Converting the layout on the device is faster."""
    out = None
    for index, pieces in enumerate(experts):
        for half, piece in enumerate(pieces):
            encoding = piece.format.codes
            codes = to_blocked_layout(
                piece.codes[0].to(device, dtype if encoding == "float" else None), encoding
            )
            if out is None:
                out = codes.new_empty((len(experts), len(codes), len(pieces), *codes.shape[1:]))
            out[index, :, half] = codes
    assert out is not None
    return out.flatten(2, 3)


def _rows_adjacent(grid: Tensor | None) -> Tensor | None:
    """Make the row axis contiguous: a K step reads one group's scales for many rows."""
    return None if grid is None else grid.mT.contiguous().mT


def _input_scales(
    experts: Sequence[Pieces], matrix_of_expert: list[int], device: torch.device
) -> Tensor | None:
    """One scale if all experts agree, so that a token is quantized once, and else one per local expert."""
    own = [float(pieces[0].input_scales) for pieces in experts if pieces[0].input_scales is not None]
    if not own:
        return None
    scales = (
        own[:1] if len(set(own)) == 1 else [1.0 if member < 0 else own[member] for member in matrix_of_expert]
    )
    return torch.tensor(scales, dtype=torch.float32, device=device)


def _stack(
    experts: Sequence[Pieces], matrix_of_expert: list[int], device: torch.device, dtype: torch.dtype
) -> WeightStack:
    first, leading = experts[0][0], [pieces[:1] for pieces in experts]
    codes = _gather_codes(experts, device, dtype)
    # GPTQ stores zero points even when it is symmetric.
    has_zeros = any(piece.zeros is not None and piece.zeros.any() for pieces in experts for piece in pieces)
    stack = replace(
        first,
        codes=codes,
        blocked=True,
        channel_scales=_gather(experts, "channel_scales", device),
        group_scales=_rows_adjacent(_gather(experts, "group_scales", device)),
        zeros=_rows_adjacent(_gather(experts, "zeros", device)) if has_zeros else None,
        group_index=_gather(leading, "group_index", device),
        column_order=_gather(leading, "column_order", device),
        bias=_gather(experts, "bias", device, torch.float32),
        input_scales=_input_scales(experts, matrix_of_expert, device),
        matrix_of_expert=torch.tensor(matrix_of_expert, dtype=torch.int32, device=device)
        if -1 in matrix_of_expert
        else None,
    )
    return prepare_for_int4x2(stack, dtype)


def stack_by_format(experts: Sequence[Pieces], device: torch.device, dtype: torch.dtype) -> list[WeightStack]:
    """Stack one projection of all local experts: one stack per format, so nearly always a single one."""
    kinds: dict[Hashable, list[int]] = {}
    for expert, pieces in enumerate(experts):
        kinds.setdefault(_kind(pieces[0]), []).append(expert)
    stacks = []
    for chosen in kinds.values():
        matrix_index = {expert: target for target, expert in enumerate(chosen)}
        matrix_of_expert = [matrix_index.get(expert, -1) for expert in range(len(experts))]
        stacks.append(_stack([experts[expert] for expert in chosen], matrix_of_expert, device, dtype))
    return stacks
