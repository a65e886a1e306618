"""Poison in fresh memory and around every tensor, so that reading or writing there shows.

Scripts embed this file, so it imports only torch.
"""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any

import torch
from torch import Tensor

NAN = 0xFF  # NaN in every float format, -1 as an integer
LARGE = 0x7B  # finite in every float format, and near the top of its range
_GUARD_BYTES = 512  # keeps the allocators' alignment
_LARGEST_GUARDED_BYTES = 2**26  # a larger buffer is poisoned, but not kept alive to be checked
_ALLOCATORS = ((torch, "empty"), (torch, "empty_like"), (torch, "empty_strided"), (Tensor, "new_empty"))
_M_PERTURB = -6  # glibc fills what it allocates with the complement of this option's low byte
_empty = torch.empty
# A target that records its ops with a dispatch mode, to replay them, must not take the poisoning for its own.
_unobserved = torch._C._DisableTorchDispatch
_active: list[int] = []


class Guarded:
    """A tensor inside a larger buffer. Everything else there, the padding of its rows too, is poison."""

    def __init__(self, like: Tensor, byte: int, row_padding: int = 0) -> None:
        shape = (*like.shape[:-1], like.shape[-1] + row_padding) if row_padding else tuple(like.shape)
        size = torch.Size(shape).numel() * like.element_size()
        self._buffer = _empty(size + 2 * _GUARD_BYTES, dtype=torch.uint8, device=like.device)
        with _unobserved():
            self._buffer.fill_(byte)
        self._byte = byte
        inner = self._buffer[_GUARD_BYTES : _GUARD_BYTES + size]
        self._guards = [self._buffer[:_GUARD_BYTES], self._buffer[_GUARD_BYTES + size :]]
        padded = inner.view(like.dtype).view(shape)
        self.tensor = padded[..., : like.shape[-1]] if row_padding else padded
        if row_padding and size:
            self._guards.append(inner.view(*shape[:-1], -1)[..., like.shape[-1] * like.element_size() :])

    def poison(self, byte: int) -> None:
        self._byte = byte
        for guard in self._guards:
            guard.fill_(byte)

    @property
    def intact(self) -> bool:
        return bool((torch.cat([guard.flatten() for guard in self._guards]) == self._byte).all())


@contextmanager
def poisoned_allocations(byte: int) -> Iterator[list[Guarded]]:
    """`torch.empty` and its variants return guarded tensors full of `byte`, which the list collects."""
    made: list[Guarded] = []

    def poisoning(allocate: Callable[..., Tensor]) -> Callable[..., Tensor]:
        @wraps(allocate)
        def allocator(*args: Any, **options: Any) -> Tensor:
            tensor = allocate(*args, **options)
            if torch.compiler.is_compiling() or "out" in options:
                return tensor
            with _unobserved():
                if not _is_ordinary(tensor):
                    return tensor
                if tensor.nbytes > _LARGEST_GUARDED_BYTES or not tensor.is_contiguous():
                    whole = _empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())
                    whole.fill_(byte)
                    return tensor
            made.append(Guarded(tensor, byte))
            return made[-1].tensor.detach()

        return allocator

    originals = [getattr(owner, name) for owner, name in _ALLOCATORS]
    for (owner, name), original in zip(_ALLOCATORS, originals, strict=True):
        setattr(owner, name, poisoning(original))
    _perturb_malloc(0x100 | (byte ^ 0xFF))  # reaches what C++ and NumPy allocate on the CPU
    _active.append(byte)
    try:
        yield made
    finally:
        _active.pop()
        _perturb_malloc(0)
        for (owner, name), original in zip(_ALLOCATORS, originals, strict=True):
            setattr(owner, name, original)


def active_poison() -> int:
    """The byte of the innermost `poisoned_allocations`, for a call that goes on in another process."""
    return _active[-1] if _active else NAN


def _is_ordinary(tensor: Tensor) -> bool:
    plain = (
        type(tensor) is Tensor
        and tensor.layout == torch.strided
        and not (tensor.is_meta or tensor.requires_grad)
    )
    if not plain or not tensor.numel() or tensor.dtype == torch.bool:
        return False
    return not (
        torch.cuda.is_initialized() and (tensor.is_pinned() or torch.cuda.is_current_stream_capturing())
    )


_mallopt = getattr(ctypes.CDLL(None), "mallopt", None)  # only glibc has it


def _perturb_malloc(value: int) -> None:
    if _mallopt is not None:
        _mallopt(_M_PERTURB, value)
