"""The routing as the training kernels read it: `RoutingMetadata`, with each row's token and expert's rows."""

from typing import NamedTuple

import triton.language as tl
from torch import Tensor

from moehunt.kernels.launch import alignment, kernel
from moehunt.kernels.routing.metadata import RoutingMetadata, expert_at
from moehunt.kernels.tiles import cdiv
from moehunt.kernels.training.tiles import ENTRY_ROWS

_BLOCK, _COLUMNS = 512, 1024
TOKEN_PADDING = 256  # the largest K step of a wgrad, which reads whole steps


class SortedRows(NamedTuple):
    """All int32. The first four are those of `RoutingMetadata`."""

    experts: Tensor
    row_of_slot: Tensor
    slot_of_row: Tensor
    schedule: Tensor
    token_of_row: Tensor  # [slots + TOKEN_PADDING]: 0 past the rows in use
    bounds: Tensor  # [local experts, 2]: each expert's first row, and the row after its last

    @property
    def slots(self) -> int:
        return self.experts.shape[0]

    def metadata(self, weights: Tensor) -> RoutingMetadata:
        schedules = {ENTRY_ROWS: self.schedule}
        return RoutingMetadata(self.experts, weights.view(-1), self.row_of_slot, self.slot_of_row, schedules)


@kernel
def _index_rows(
    schedule: tl.tensor,
    slot_of_row: tl.tensor,
    slot_experts: tl.tensor,
    token_of_row: tl.tensor,
    bounds: tl.tensor,
    top_k: int,
    size: int,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    expert, slot = expert_at(row, schedule, slot_of_row, slot_experts)
    before, _ = expert_at(tl.maximum(row - 1, 0), schedule, slot_of_row, slot_experts)
    after, _ = expert_at(row + 1, schedule, slot_of_row, slot_experts)
    tl.store(token_of_row + row, slot // top_k, mask=row < size)
    tl.store(bounds + 2 * expert, row, mask=(expert >= 0) & (expert != before))
    tl.store(bounds + 2 * expert + 1, row + 1, mask=(expert >= 0) & (expert != after))


def sorted_rows(metadata: RoutingMetadata, top_k: int, local_experts: int) -> SortedRows:
    size = metadata.slots + TOKEN_PADDING
    token_of_row = metadata.slot_of_row.new_empty(size)
    bounds = token_of_row.new_zeros((local_experts, 2))  # the kernel skips idle experts, and row 0 as a start
    _index_rows[(cdiv(size, _BLOCK),)](
        metadata.schedule, metadata.slot_of_row, metadata.experts, token_of_row, bounds, top_k, size, _BLOCK
    )
    return SortedRows(
        metadata.experts, metadata.row_of_slot, metadata.slot_of_row, metadata.schedule, token_of_row, bounds
    )


@kernel
def _permute(
    by_token: tl.tensor,
    row_of_slot: tl.tensor,
    out: tl.tensor,
    top_k: int,
    width: int,
    stride: int,
    ALIGN: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    width, stride = width // ALIGN * ALIGN, stride // ALIGN * ALIGN
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    values = tl.load(by_token + token * stride + column, mask=column < width)
    for choice in range(top_k):
        row = tl.load(row_of_slot + token * top_k + choice).to(tl.int64)
        tl.store(out + row * width + column, values, mask=(column < width) & (row >= 0))


def permuted(by_token: Tensor, rows: SortedRows) -> Tensor:
    """Each slot's copy of its token's row, in expert order. The rows that are not in use stay unwritten."""
    (tokens, width), stride = by_token.shape, by_token.stride(0)
    out = by_token.new_empty((rows.slots, width))
    _permute[tokens, cdiv(width, _COLUMNS)](
        by_token,
        rows.row_of_slot,
        out,
        rows.slots // tokens,
        width,
        stride,
        alignment(width, stride),
        _COLUMNS,
    )
    return out
