"""Launches, arguments and Python syntax."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import triton
import triton.language as tl
from triton.runtime.errors import InterpreterError

from moehunt.kernels.interpreter import OutOfBounds


@triton.jit
def fill(target, value, SIZE: tl.constexpr = 1):
    tl.store(target + tl.arange(0, SIZE), value)


@triton.jit
def halve_indices(target, start, stop):
    slot = 0
    for index in range(start, stop):
        tl.store(target + slot, index // 2)
        slot += 1
    for index in tl.range(stop, 0, step=-1, num_stages=2):
        tl.store(target + slot, index.to(tl.float32))
        slot += 1


def test_a_loop_index_is_a_tensor():
    result = torch.zeros(7)
    halve_indices[(1,)](result, -3, 2)
    assert result.tolist() == [-1, -1, 0, 0, 0, 2, 1]


@triton.jit
def logic(target, limit, ABSENT: tl.constexpr):
    lanes = tl.arange(0, 4)
    between = lanes > 0 and lanes < 3
    tl.store(target + lanes, between)
    tl.store(target + 4 + lanes, lanes < 1 or lanes > 2)
    tl.store(target + 8 + lanes, not between)
    tl.store(target + 12 + lanes, max(min(lanes, 2), 1))
    tl.store(target + 16 + lanes, 1, mask=(limit > 0.5) & between)
    if ABSENT is not None and ABSENT.missing:
        tl.store(target, -1)


def test_logic_is_elementwise_and_constants_short_circuit():
    result = torch.zeros(5, 4)
    logic[(1,)](result, 0.75, None)
    assert result.tolist() == [[0, 1, 1, 0], [1, 0, 0, 1], [1, 0, 0, 1], [1, 1, 2, 2], [0, 1, 1, 0]]


@triton.jit
def branch_on_block():
    if tl.arange(0, 2) > 0:
        pass


def test_a_block_is_no_condition():
    with pytest.raises(InterpreterError, match="cannot be a condition"):
        branch_on_block[(1,)]()


@triton.jit
def scalars(x, target, factor, stride: tl.int64, enabled):
    if enabled:
        tl.store(target, tl.load(x) * factor)
        tl.store(target + 1, stride * stride)


def test_scalar_arguments_have_their_compiled_types():
    result = torch.zeros(2)
    scalars[(1,)](torch.ones(1, dtype=torch.bfloat16), result, 1 + 2**-20, 2**20, True)
    assert result.tolist() == [1 + 2**-20, 2**40]


@triton.jit
def asserts_positive(n):
    tl.device_assert(n * n > 0, "not positive")


def test_debugging_turns_on_assertions_and_overflow_checks():
    for n, message in ((0, "not positive"), (2**20, "overflow")):
        asserts_positive[(1,)](n)
        with pytest.raises(InterpreterError, match=message):
            asserts_positive[(1,)](n, debug=True)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [({"SIZ": 2}, TypeError, "SIZ"), ({"num_warps": 3}, ValueError, "power of two")],
)
def test_launch_options_are_checked(options, error, message):
    with pytest.raises(error, match=message):
        fill[(1,)](torch.zeros(1), 1, **options)


def test_tensors_must_be_on_the_cpu():
    with pytest.raises(ValueError, match="`target` is on meta"):
        fill[(1,)](torch.zeros(1, device="meta"), 1)


def test_a_jit_function_cannot_be_called_from_the_host():
    with pytest.raises(RuntimeError, match="launch it"):
        fill(torch.zeros(1), 1)


def test_autotuning_takes_the_first_configuration():
    tuned = triton.autotune([triton.Config({"SIZE": size}) for size in (2, 4)], key=["value"])(fill)
    result = torch.zeros(4)
    tuned[lambda meta: (meta["value"],)](result, 3)
    assert result.tolist() == [3, 3, 0, 0]


def test_launches_from_threads_are_serialized():
    results = torch.zeros(2, 1)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda row: [fill[(8,)](results[row], row + 1) for _ in range(20)], range(2)))
    assert results.tolist() == [[1], [2]]


def test_the_language_is_left_as_it_was_found():
    def snapshot():
        return [dict(vars(owner)) for owner in (tl, tl.core, tl.math, tl.tensor, tl.dtype, tl.block_type)]

    before = snapshot()
    fill[(1,)](torch.zeros(1), 1)
    with pytest.raises(OutOfBounds):
        fill[(1,)](torch.zeros(1), 1, 2)
    with pytest.raises(InterpreterError):
        branch_on_block[(1,)]()
    assert snapshot() == before
    assert tl.core.is_builtin(tl.load)


@triton.jit
def dependent(target):
    tl.extra.cuda.gdc_wait()
    fill(target, 1)
    tl.extra.cuda.gdc_launch_dependents()


def test_dependent_launches_run():
    result = torch.zeros(1)
    dependent[(1,)](result, launch_pdl=True)
    assert result.item() == 1
