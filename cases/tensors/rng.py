"""Random tensors whose every element is a hash of the seed, the tensor's name and the element's index.

Only integer operations and single correctly rounded multiplications are used, so the values are the same on
every device and with every library version, and a smaller tensor is a corner of a larger one.
"""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from math import prod

import torch
from torch import Tensor

# SplitMix64's constants (Steele, Lea and Flood, 2014), as signed integers.
_GOLDEN = 0x9E3779B97F4A7C15 - 2**64
_MULTIPLIERS = (0xBF58476D1CE4E5B9 - 2**64, 0x94D049BB133111EB - 2**64)
_SUM_MEAN = 4 * 65535 // 2
_INVERSE_SUM_DEVIATION = 2.6428997e-05  # sqrt(3) / 65536, for four uniform 16-bit numbers
_CHUNK_ELEMENTS = 2**25
_CACHED_ELEMENTS = 2**16  # the temporaries of so many stay in a CPU's cache


def _mix(state: Tensor) -> Tensor:
    """Overwrites `state`."""
    for shift, multiplier in zip((30, 27), _MULTIPLIERS, strict=True):
        state.bitwise_xor_(_shift_right(state, shift)).mul_(multiplier)
    return state.bitwise_xor_(_shift_right(state, 31))


def _shift_right(state: Tensor, bits: int) -> Tensor:
    return (state >> bits).bitwise_and_(2 ** (64 - bits) - 1)


@dataclass(frozen=True)
class HashRng:
    """A counter-based generator with no state: the same name and shape always give the same values.

    `rng / "name"` derives an independent generator. Names decide the values, so they must never change.
    """

    name: str
    device: str = "cpu"
    first: int = 0  # where the leading index starts

    def __truediv__(self, name: str) -> "HashRng":
        return replace(self, name=f"{self.name}/{name}")

    def bits(self, *shape: int) -> Tensor:
        """int64 with 64 random bits each."""
        key = int.from_bytes(hashlib.sha256(self.name.encode()).digest()[:8], "little", signed=True)
        state = torch.tensor(key, device=self.device)
        for axis, size in enumerate(shape):
            start = 0 if axis else self.first
            state = _mix(state[..., None] + torch.arange(start, start + size, device=self.device) * _GOLDEN)
        return state

    def integers(self, below: int, *shape: int) -> Tensor:
        """int64 in [0, `below`)."""
        return _shift_right(self.bits(*shape), 32) % below

    def one_in(self, odds: int, *shape: int) -> Tensor:
        """Booleans, true with probability 1 / `odds`."""
        return self.integers(odds, *shape) == 0

    def uniform(self, *shape: int) -> Tensor:
        """fp32 in [0, 1)."""
        return _shift_right(self.bits(*shape), 40).float() * 2.0**-24

    def normal(self, *shape: int) -> Tensor:
        """fp32 with mean 0 and deviation 1: the sum of four uniform numbers, so within 3.47."""
        step = max(1, _CACHED_ELEMENTS // max(1, prod(shape[1:])))
        if self.device == "cpu" and shape and shape[0] > step:
            return torch.cat(
                [
                    replace(self, first=self.first + at).normal(min(step, shape[0] - at), *shape[1:])
                    for at in range(0, shape[0], step)
                ]
            )
        bits = self.bits(*shape)
        pairs = (bits & 0x0000FFFF0000FFFF) + ((bits >> 16) & 0x0000FFFF0000FFFF)
        return ((pairs & 0xFFFFFFFF) + (pairs >> 32) - _SUM_MEAN).float() * _INVERSE_SUM_DEVIATION

    def powers_of_two(self, low: int, high: int, *shape: int) -> Tensor:
        """fp32 2^n, with n from `low` to `high`, both included."""
        exponents = self.integers(high - low + 1, *shape) + low + 127
        return (exponents << 23).int().view(torch.float32)

    def permutations(self, *shape: int) -> Tensor:
        """A permutation along the last axis."""
        return self.bits(*shape).argsort(dim=-1, stable=True)

    def in_chunks(
        self, count: int, each: int, make: Callable[["HashRng", int], dict[str, Tensor]]
    ) -> dict[str, Tensor]:
        """`make(self, count)`, a few leading indices of `each` elements at a time, to bound the memory."""
        step = max(1, _CHUNK_ELEMENTS // each)
        if count <= step:
            return make(self, count)
        whole: dict[str, Tensor] = {}
        for first in range(0, count, step):
            for name, chunk in make(replace(self, first=first), min(step, count - first)).items():
                if name not in whole:
                    whole[name] = chunk.new_empty((count, *chunk.shape[1:]))
                whole[name][first : first + step] = chunk
        return whole
