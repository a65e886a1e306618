"""Small real kernels that fail if one of the repairs is not in effect.

Tensors stay far below the size at which torch starts its thread pool.
"""

from collections.abc import Callable

import torch
import triton
import triton.language as tl

from moehunt.kernels.interpreter.errors import OutOfBounds
from moehunt.kernels.interpreter.patching import Tensor

_SIDE = 32


def first_failure() -> str | None:
    """A one-line description of the first check that fails, or None."""
    for subject, passes in _CHECKS.items():
        try:
            if not passes():
                return f"wrong results from {subject}"
        except Exception as error:  # noqa: BLE001 - however a check fails, it has failed
            return " ".join(f"{type(error).__name__} from {subject}: {error}".split())
    return None


@triton.jit
def _copy(source: Tensor, target: Tensor, SIZE: tl.constexpr) -> None:
    lanes = tl.arange(0, SIZE)
    tl.store(target + lanes, tl.load(source + lanes))


@triton.jit
def _arithmetic(source: Tensor, target: Tensor, SIZE: tl.constexpr) -> None:
    lanes = tl.arange(0, SIZE)
    x = tl.load(source + lanes)
    tl.store(target + lanes, tl.where(x < -1, x * x, x + 0.3))


@triton.jit
def _square(source: Tensor, target: Tensor, SIDE: tl.constexpr) -> None:
    tile = tl.arange(0, SIDE)[:, None] * SIDE + tl.arange(0, SIDE)[None, :]
    x = tl.load(source + tile)
    tl.store(target + tile, tl.dot(x, x))


@triton.jit
def _sum_twice(source: Tensor, target: Tensor, SIZE: tl.constexpr) -> None:
    lanes = tl.arange(0, SIZE)
    x = tl.load(source + lanes)
    tl.store(target, tl.sum(x))
    tl.atomic_add(target + 1 + lanes * 0, x)


@triton.jit
def _sum_indices(target: Tensor, stop: Tensor) -> None:
    total = tl.zeros((), tl.int64)
    for index in range(1, stop):
        total += index.to(tl.int64)  # type: ignore[attr-defined]
    tl.store(target, total)


@triton.jit
def _load_first(source: Tensor, target: Tensor) -> None:
    lanes = tl.arange(0, 2)
    tl.store(target + lanes, tl.load(source + lanes, mask=lanes == 0))


def _hard_to_round_values() -> torch.Tensor:
    """Ties, carries into the next power of two, and fp8's subnormals, within e4m3's range."""
    steps = torch.arange(-512, 512) / 256
    return torch.cat([steps, steps * 223, steps * 1.003 / 64, steps / 8192])


def _small_integers(dtype: torch.dtype) -> torch.Tensor:
    return (torch.arange(_SIDE * _SIDE) * 5 % 7 - 3).view(_SIDE, _SIDE).to(dtype)


def _casts(dtype: torch.dtype) -> bool:
    values = _hard_to_round_values()
    narrow, widened = torch.empty_like(values, dtype=dtype), torch.empty_like(values)
    _copy[(1,)](values, narrow, len(values))
    _copy[(1,)](narrow, widened, len(values))
    expected = values.to(dtype).float()
    return torch.equal(narrow.float(), expected) and torch.equal(widened, expected)


def _computes_in_bfloat16() -> bool:
    x = _hard_to_round_values().bfloat16()
    result = torch.empty_like(x)
    _arithmetic[(1,)](x, result, len(x))
    return torch.equal(result, torch.where(x < -1, x * x, x + torch.tensor(0.3).bfloat16()))


def _multiplies(dtype: torch.dtype) -> bool:
    result = torch.empty(_SIDE, _SIDE)
    _square[(1,)](_small_integers(dtype), result, _SIDE)
    exact = _small_integers(torch.float32).numpy()
    return bool((result.numpy() == exact @ exact).all())


def _sums_bfloat16() -> bool:
    sums = torch.zeros(2, dtype=torch.bfloat16)
    _sum_twice[(1,)](torch.tensor([1.5, -4, 8, 0.25], dtype=torch.bfloat16), sums, 4)
    return sums.tolist() == [5.75, 5.75]


def _loops() -> bool:
    total = torch.zeros(1, dtype=torch.int64)
    _sum_indices[(1,)](total, 5)
    return total.item() == 10


def _poisons() -> bool:
    result = torch.zeros(2)
    _load_first[(1,)](torch.ones(2), result)
    return result.isnan().tolist() == [False, True]


def _catches_overrun(source_size: int, target_size: int) -> bool:
    try:  # the overrun stays inside an allocation of ours, in case it is not caught
        _copy[(1,)](torch.zeros(4)[:source_size], torch.zeros(4)[:target_size], 4)
    except OutOfBounds:
        return True
    return False


_CHECKS: dict[str, Callable[[], bool]] = {
    "bf16 casts": lambda: _casts(torch.bfloat16),
    "fp8 e4m3 casts": lambda: _casts(torch.float8_e4m3fn),
    "fp8 e5m2 casts": lambda: _casts(torch.float8_e5m2),
    "bf16 arithmetic": _computes_in_bfloat16,
    "bf16 dot": lambda: _multiplies(torch.bfloat16),
    "fp8 dot": lambda: _multiplies(torch.float8_e4m3fn),
    "bf16 sums and atomics": _sums_bfloat16,
    "loops with run-time bounds": _loops,
    "masked loads": _poisons,
    "the bounds check of loads": lambda: _catches_overrun(3, 4),
    "the bounds check of stores": lambda: _catches_overrun(4, 3),
}
