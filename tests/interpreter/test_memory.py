"""Bounds, poison and atomics."""

from typing import NamedTuple

import pytest
import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from moehunt.kernels.interpreter import OutOfBounds


@triton.jit
def kernel(body: tl.constexpr, first, second):
    body(first, second)


def run(body, first, second=None):
    kernel[(1,)](body, first, second)


def lanes(count=4):
    return tl.arange(0, count)


def neighbours():
    """Two arguments that touch, so that an overrun of the first lands inside the second."""
    return torch.arange(8, dtype=torch.int32).split(4)


@pytest.mark.parametrize(
    ("access", "body"),
    [
        ("load", lambda a, b: tl.load(a + 1 + lanes())),
        ("load", lambda a, b: tl.load(a + 4)),
        ("load", lambda a, b: tl.load(a + lanes(2048), mask=lanes(2048) < 5)),
        ("load", lambda a, b: tl.load((a + 1 + lanes())[:, None].trans().reshape(2, 2))),
        ("load", lambda a, b: tl.load(a.to(tl.pointer_type(tl.int8)) + 16)),
        ("load", lambda a, b: tl.load(a.to(tl.int64).to(a.dtype) + 4)),
        ("load", lambda a, b: tl.load(tl.where(tl.program_id(0) == 0, a, b) + 4)),
        ("store", lambda a, b: tl.store(a + 1 + lanes(), 9)),
        ("atomic store", lambda a, b: tl.atomic_add(a + 1 + lanes(), 9)),
        ("atomic store", lambda a, b: tl.atomic_cas(a + 4, 4, 9)),
    ],
)
def test_one_past_the_end_is_caught_before_it_happens(access, body):
    first, second = neighbours()
    with pytest.raises(OutOfBounds, match=f"^kernel, program .*: {access} 1 element past the end of `first`"):
        run(body, first, second)
    assert second.tolist() == [4, 5, 6, 7]


def test_the_message_says_how_far():
    with pytest.raises(
        IndexError, match=r"load 3 elements before the start of `second`, which spans 4 \(3 lanes"
    ):
        run(lambda a, b: tl.load(b - lanes()), *neighbours())
    with pytest.raises(OutOfBounds, match=f"{2**40 - 3} elements past"):
        run(lambda a, b: tl.load(a + 2**40), *neighbours())


def test_an_empty_argument_has_no_valid_address():
    run(lambda a, b: tl.load(a + lanes(2048), mask=lanes(2048) < 0), torch.empty(0))
    with pytest.raises(OutOfBounds):
        run(lambda a, b: tl.load(a), torch.empty(0))


@pytest.mark.parametrize("count", [8, 2048])
def test_inactive_lanes_may_point_anywhere(count):
    def gather(source, target):
        far = lanes(count).to(tl.int64) << 40
        values = tl.load(source + tl.where(lanes(count) < 3, lanes(count) * 2, far), lanes(count) < 3, -1)
        tl.store(target + lanes(count), values)

    result = torch.empty(count)
    run(gather, torch.arange(6.0)[::2], result)
    assert result.tolist() == [0, 2, 4] + [-1] * (count - 3)


def test_lanes_may_come_from_different_arguments():
    first, second = neighbours()
    run(lambda a, b: tl.store(tl.where(lanes() < 2, a, b) + lanes(), -1), first, second)
    assert (first.tolist(), second.tolist()) == ([-1, -1, 2, 3], [4, 5, -1, -1])
    with pytest.raises(OutOfBounds, match="past the end of `second`"):
        run(lambda a, b: tl.load(tl.where(lanes() < 2, a, b) + lanes() + 1), first, second)


def test_a_table_of_addresses_is_followed():
    source, result = torch.tensor([7.0]), torch.zeros(1)
    run(
        lambda table, b: tl.store(b, tl.load(tl.load(table).to(b.dtype))),
        torch.tensor([source.data_ptr()]),
        result,
    )
    assert result.item() == 7


class Weights(NamedTuple):
    codes: torch.Tensor
    scales: tuple[torch.Tensor, ...]


@triton.jit
def load_fifth(pointer):
    return tl.load(pointer + 4)


def test_nested_arguments_and_calls():
    codes, scale = neighbours()
    with pytest.raises(OutOfBounds, match=r"`first\.scales\[0\]`"):
        run(lambda weights, _: load_fifth(weights.scales[0]), Weights(codes, (scale,)))


def test_descriptors_are_held_to_their_tensor():
    rows = torch.ones(4, 4)[:2]
    exact, oversized = (TensorDescriptor(rows, [count, 4], [4, 1], [4, 4]) for count in (2, 3))
    run(lambda a, _: a.atomic_add([0, 0], a.load([0, 0])), exact)
    assert rows.eq(2).all()
    for body in (
        lambda a, _: a.load([0, 0]),
        lambda a, _: a.store([0, 0], tl.zeros((4, 4), tl.float32)),
        lambda _, b: tl.make_tensor_descriptor(b, [3, 4], [4, 1], [4, 4]).load([0, 0]),
    ):
        with pytest.raises(OutOfBounds, match="4 elements past the end"):
            run(body, oversized, rows)


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn], ids=str
)
def test_a_masked_load_without_other_is_nan(dtype):
    result = torch.zeros(4)
    run(
        lambda a, b: tl.store(b + lanes(), tl.load(a + lanes(), lanes() < 3)), torch.ones(3).to(dtype), result
    )
    assert result.isnan().tolist() == [False, False, False, True]


@pytest.mark.parametrize(("other", "expected"), [(None, 0x7F7F7F7F), (0, 0), (5, 5)])
def test_a_masked_scalar_load(other, expected):
    first, second = neighbours()
    run(lambda a, b: tl.store(b, tl.load(a, tl.program_id(0) > 0, other)), first, second)
    assert second[0] == expected


def test_bfloat16_atomics_round_after_each_lane():
    def add(total, seen):
        tl.store(seen + lanes(), tl.atomic_add(total + lanes() * 0, 1.0, mask=lanes() != 1), lanes() != 1)

    total, seen = torch.tensor([255.0], dtype=torch.bfloat16), torch.zeros(4)
    run(add, total, seen)
    assert (total.item(), seen.tolist()) == (256, [255, 0, 256, 256])


def test_atomics_respect_strides():
    result = torch.zeros(4)
    run(
        lambda a, b: tl.atomic_add(b + lanes(), tl.load(a + lanes(8)).reshape(4, 2).split()[1]),
        torch.arange(8.0),
        result,
    )
    assert result.tolist() == [1, 3, 5, 7]
