"""Weights that an adapter lays out once, as an engine would when it loads a model."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

T = TypeVar("T")


def once_per_weight(prepare: Callable[..., T]) -> Callable[..., T]:
    """Keep `prepare(weight, *others)` while the weight lives and no argument is replaced or changed."""
    kept = WeakTensorKeyDictionary()

    @wraps(prepare)
    def prepared(weight: Tensor, *others: Any) -> T:
        state = [
            (id(each), each._version) if isinstance(each, Tensor) else each for each in (weight, *others)
        ]
        if weight not in kept or kept[weight][0] != state:
            kept[weight] = state, others, prepare(weight, *others)  # `others`, so that their ids stay taken
        result: T = kept[weight][2]
        return result

    return prepared


def interleaved(gate_then_up: Tensor) -> Tensor:
    """Each expert's gate and up rows in turn."""
    return torch.stack(gate_then_up.chunk(2, dim=1), dim=2).flatten(1, 2)


def signed_codes(codes: Tensor) -> Tensor:
    """8-bit codes in two's complement, from offset binary."""
    return (codes ^ 0x80).view(torch.int8)


def paired_zeros(zeros: Tensor | None) -> Tensor | None:
    """Two rows' 4-bit zero points to a byte, the even row's in the low half."""
    return None if zeros is None else zeros[:, 0::2] | zeros[:, 1::2] << 4
