"""Which part of a layer one rank holds. The outputs of all ranks add up to the whole layer's."""

from dataclasses import dataclass

import torch
from torch import Tensor

from moehunt.cases.errors import InvalidInput
from moehunt.cases.tensors.stored_layer import Projection
from moehunt.kernels.weights.formats.window import Window


@dataclass(frozen=True, kw_only=True)
class Shard:
    """One rank's position in tensor and expert parallelism. Both ranks are checked to be in range."""

    tp_rank: int = 0
    tp_size: int = 1
    ep_rank: int = 0
    ep_size: int = 1
    group_name: str | None = (
        None  # set: the ranks exchange tokens, and each returns its own tokens' whole rows
    )

    def __post_init__(self) -> None:
        for kind, rank, size in (("tp", self.tp_rank, self.tp_size), ("ep", self.ep_rank, self.ep_size)):
            if not (isinstance(rank, int) and isinstance(size, int) and 0 <= rank < size):
                raise InvalidInput(f"{kind}_rank is {rank!r}, which is no rank of {kind}_size {size!r}")

    @property
    def is_first(self) -> bool:
        """It adds the terms that a token's output has only once."""
        return self.tp_rank == 0 and self.has_shared_expert

    @property
    def has_shared_expert(self) -> bool:
        return self.ep_rank == 0 or self.group_name is not None

    @property
    def is_whole(self) -> bool:
        return self.tp_size == 1 and self.ep_size == 1

    def local_experts(self, experts: int) -> range:
        """A contiguous range. The ranks' ranges differ by at most one expert, and may be empty."""
        return range(experts * self.ep_rank // self.ep_size, experts * (self.ep_rank + 1) // self.ep_size)

    def expert_map(self, experts: int, zero_experts: int = 0) -> Tensor | None:
        """Each id's local index, or -1. The `zero_experts`, whose ids come last, have no weights anywhere."""
        if self.ep_size == 1 and not zero_experts:
            return None
        local = self.local_experts(experts)
        mapping = torch.full((experts + zero_experts,), -1, dtype=torch.int32)
        mapping[local.start : local.stop] = torch.arange(len(local))
        return mapping

    def _slice(self, projection: Projection, width: int) -> slice:
        if width % self.tp_size:
            raise NotImplementedError(
                f"{projection.name} has an intermediate width of {width}, "
                f"which {self.tp_size} ranks cannot share equally"
            )
        shard_width = width // self.tp_size
        return slice(self.tp_rank * shard_width, (self.tp_rank + 1) * shard_width)

    def rows_of(self, projection: Projection) -> Window:
        """This rank's part of a gate or an up projection."""
        return Window(self._slice(projection, projection.rows), slice(0, projection.columns))

    def columns_of(self, projection: Projection) -> Window:
        """This rank's part of a down projection."""
        return Window(slice(0, projection.rows), self._slice(projection, projection.columns))
