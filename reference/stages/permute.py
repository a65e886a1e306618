"""The permutation: (token, choice) slots sorted by expert, and the weights that each run of them uses."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor

from moehunt.cases.tensors.stored_layer import Mlp, Projection


@dataclass(frozen=True)
class GroupedWeights:
    """The weights of a grouped GEMM: `counts[i]` consecutive rows go through `projections[i]`.

    Rows after the last run are empty slots.
    """

    stage: str  # "router", "gate_up", "down", "latent" or "shared_gate"
    projections: Sequence[Projection]
    counts: Sequence[int]
    width: int  # of the result
    with_bias: bool = True
    cut_groups: bool = False  # tensor-parallel ranks split some group of inputs that shares a scale

    @classmethod
    def single(cls, stage: str, projection: Projection, rows: int) -> "GroupedWeights":
        """An ordinary GEMM: all `rows` go through one `projection`."""
        return cls(stage, [projection], [rows], projection.rows)

    def __iter__(self) -> Iterator[tuple[Projection, slice]]:
        start = 0
        for projection, count in zip(self.projections, self.counts, strict=True):
            yield projection, slice(start, start + count)
            start += count

    def biases(self, result: Tensor) -> Tensor | None:
        """Each row's bias, shaped like the result."""
        if not self.with_bias or not any("bias" in each.parts for each in self.projections):
            return None
        biases = torch.zeros_like(result)
        for projection, rows in self:
            if "bias" in projection.parts:
                biases[rows] = projection.parts["bias"].to(result.device)
        return biases


class Slots:
    """Sorts the slots of `ids` [T, k] by expert. Empty slots and those of non-local experts come last."""

    def __init__(self, ids: Tensor, experts: Sequence[Mlp], expert_map: Tensor | None) -> None:
        self.ids = ids
        flat = torch.where(is_local(ids, expert_map), ids, len(experts)).flatten()
        ordered, self._order = flat.sort(stable=True)
        self._places = self._order.argsort()
        used, counts = ordered[ordered < len(experts)].unique_consecutive(return_counts=True)
        self.experts = [experts[index] for index in used.tolist()]
        self.counts: list[int] = counts.tolist()

    def of_tokens(self, rows: Tensor) -> Tensor:
        """[T, n] to [slots, n]."""
        return rows[self._order // self.ids.shape[1]]

    def of_choices(self, values: Tensor) -> Tensor:
        """[T, k] to [slots, 1]."""
        return values.flatten()[self._order, None]

    def by_token(self, rows: Tensor) -> Tensor:
        """[slots, n] to [T, k, n]."""
        return cast(Tensor, rows[self._places].unflatten(0, self.ids.shape))


def is_local(ids: Tensor, expert_map: Tensor | None) -> Tensor:
    """Which of `ids` name an expert that `expert_map` puts on this rank. An id of -1 is an empty slot."""
    return ids >= 0 if expert_map is None else (ids >= 0) & (expert_map[ids] >= 0)
