"""One call of a layer: its stored tensors and its inputs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import overload

import torch
from torch import Tensor

from moehunt.cases.dtypes import TORCH_NAMES
from moehunt.cases.spec import DType
from moehunt.cases.tensors.stored_layer import Mlp, StoredLayer

TORCH_DTYPES: dict[DType, torch.dtype] = {short: getattr(torch, long) for short, long in TORCH_NAMES.items()}
DTYPE_NAMES = {dtype: name for name, dtype in TORCH_DTYPES.items()}


def dtype_of(tensor: Tensor) -> DType:
    return DTYPE_NAMES[tensor.dtype]


@dataclass(frozen=True, kw_only=True)
class Problem:
    """A layer and the inputs of one call.

    Routing comes from `topk_ids` if set, else from `router_logits`, else from the layer's router.
    With `input_ids`, the layer's token table chooses the experts, and the logits only weigh them.
    """

    layer: StoredLayer  # all experts, local or not
    hidden_states: Tensor
    out_dtype: DType
    router_logits: Tensor | None = None
    topk_weights: Tensor | None = None
    topk_ids: Tensor | None = None
    input_ids: Tensor | None = None
    expert_map: Tensor | None = None
    tp_size: int = 1
    target_device: str = "cpu"  # the reference works wherever these tensors are

    @property
    def dtype(self) -> DType:
        return dtype_of(self.hidden_states)

    def on_target_device(self) -> "Problem":
        """With the per-token inputs moved to the target's device."""
        return self._with_inputs(lambda tensor: tensor.to(self.target_device))

    def of_tokens(self, tokens: Tensor | slice) -> "Problem":
        """With only these `tokens`, which may repeat."""
        return self._with_inputs(lambda tensor: tensor[tokens])

    def _with_inputs(self, change: Callable[[Tensor], Tensor]) -> "Problem":
        def changed(tensor: Tensor | None) -> Tensor | None:
            return None if tensor is None else change(tensor)

        return replace(
            self,
            hidden_states=change(self.hidden_states),
            router_logits=changed(self.router_logits),
            topk_weights=changed(self.topk_weights),
            topk_ids=changed(self.topk_ids),
            input_ids=changed(self.input_ids),
        )


class LazyExperts(Sequence[Mlp]):
    """`count` experts, each built by `make(index)` on first use: a case may use two of a thousand."""

    def __init__(self, count: int, make: Callable[[int], Mlp]) -> None:
        self._make = make
        self._made: list[Mlp | None] = [None] * count

    def __len__(self) -> int:
        return len(self._made)

    @overload
    def __getitem__(self, index: int) -> Mlp: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Mlp]: ...
    def __getitem__(self, index: int | slice) -> Mlp | Sequence[Mlp]:
        if isinstance(index, slice):
            return [self[each] for each in range(len(self))[index]]
        expert = self._made[index] = self._made[index] or self._make(index)
        return expert
