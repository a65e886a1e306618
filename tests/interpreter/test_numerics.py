import warnings
from fractions import Fraction

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

NAN, INF = torch.nan, torch.inf
FLOATS = [torch.bfloat16, torch.float16, torch.float32]


@triton.jit
def apply(function: tl.constexpr, inputs, target, SIZE: tl.constexpr):
    lanes = tl.arange(0, SIZE)
    result = function(*[tl.load(source + lanes) for source in inputs])
    tl.store(target + lanes, result)


def run(function, *inputs, dtype=None):
    """`function` of blocks, its result broadcast to their size."""
    result = torch.empty_like(inputs[0], dtype=dtype)
    apply[(1,)](function, inputs, result, len(result))
    return result


def normal(*shape, dtype=torch.float32, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def assert_same(actual, expected):
    expected = torch.as_tensor(expected, dtype=actual.dtype)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(
    "function",
    [lambda x, y: x + y, lambda x, y: x - y, lambda x, y: x * y, lambda x, y: x / y, lambda x, y: -x * 2.5],
)
def test_arithmetic_matches_torch(function, dtype):
    x, y = normal(1024, dtype=dtype), normal(1024, dtype=dtype, seed=1)
    assert_same(run(function, x, y), function(x, y))


def test_bfloat16_is_ordered_by_value():
    x, y = normal(64, dtype=torch.bfloat16), normal(64, dtype=torch.bfloat16, seed=1)
    assert_same(run(lambda x, y: x < y, x, y, dtype=torch.bool), x < y)
    assert_same(run(lambda x, y: tl.maximum(x, y), x, y), torch.maximum(x, y))
    assert_same(run(lambda x: tl.sort(x), x), x.sort().values)


def test_fma_rounds_once():
    # The product is a tie in fp32, and the addend is lost even in float64.
    x, tiny = torch.tensor([1 + 2.0**-12] * 2), torch.tensor([2.0**-80, -(2.0**-80)])
    assert run(lambda x, z: tl.fma(x, x, z), x, tiny).tolist() == [1 + 2**-11 + 2**-23, 1 + 2**-11]
    x = normal(64, dtype=torch.bfloat16)
    exact = [
        float(Fraction(value) ** 2 - Fraction((value * torch.tensor(value)).bfloat16().item()))
        for value in x.tolist()
    ]
    assert_same(run(lambda x: tl.fma(x, x, -(x * x)), x), exact)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: tl.maximum(x, 0.0), [0, 0, 3, 3]),
        (lambda x: tl.minimum(x, 0.0), [0, -2, 0, 0]),
        (lambda x: tl.maximum(x, 0.0, tl.PropagateNan.ALL), [NAN, 0, 3, 3]),
        (lambda x: tl.clamp(x, -1.0, 1.0), [-1, -1, 1, 1]),
        (lambda x: tl.clamp(x, -1.0, 1.0, tl.PropagateNan.ALL), [NAN, -1, 1, 1]),
        (lambda x: tl.max(x), [3] * 4),
        (lambda x: tl.argmax(x, 0), [2] * 4),
        (lambda x: tl.argmin(x, 0), [1] * 4),
        (lambda x: tl.argmax(x * NAN, 0), [0] * 4),
        (lambda x: tl.sum(x), [NAN] * 4),
    ],
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_nan_is_treated_as_on_a_gpu(function, expected, dtype):
    assert_same(run(function, torch.tensor([NAN, -2, 3, 3], dtype=dtype)), expected)


def test_overflow_is_silent():
    with warnings.catch_warnings(action="error"):
        assert_same(run(lambda x: tl.exp(x) + tl.log(x), torch.tensor([1e3, -1.0])), [INF, NAN])


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2**-23), (torch.float64, 1e-14)], ids=str)
def test_erf(dtype, tolerance):
    x = torch.cat([torch.linspace(-7, 7, 8188), torch.tensor([1e-30, INF, -INF, NAN])]).to(dtype)
    expected = x.double().erf().to(dtype)
    torch.testing.assert_close(run(lambda x: tl.erf(x), x), expected, rtol=tolerance, atol=0, equal_nan=True)


def test_libdevice():
    x = torch.tensor([0.5, 1.5, -2.5, 0.49999997])
    assert_same(run(lambda x: libdevice.rint(x), x), [0, 2, -2, 0])
    assert_same(run(lambda x: libdevice.round(x), x), [1, 2, -3, 0])
    assert_same(run(lambda x: libdevice.isnan(x * INF * 0), x, dtype=torch.bool), [True] * 4)
    torch.testing.assert_close(run(lambda x: tl.extra.cuda.libdevice.tanh(x), x), x.tanh())
    torch.testing.assert_close(run(lambda x: libdevice.pow(x, 2.0), x), x * x)
    with pytest.raises(NotImplementedError, match="j0"):
        run(lambda x: libdevice.j0(x), x)


def test_integer_corners():
    assert run(lambda x: ~x, torch.tensor([0, 200], dtype=torch.uint8)).tolist() == [255, 55]
    assert run(lambda x: x + x, torch.tensor([True, False])).tolist() == [False, False]
    assert run(lambda x: x // 2, torch.tensor([-3, 3])).tolist() == [-1, 1]


@pytest.mark.parametrize("dtype", [*FLOATS, torch.int32], ids=str)
def test_reductions_and_scans(dtype):
    x = (normal(16) * 4).round().to(dtype)
    rows = x.view(2, 8)
    assert_same(run(lambda x: tl.sum(x), x), x.sum().expand(16))
    assert_same(run(lambda x: tl.cumsum(x), x), x.cumsum(0))
    assert_same(
        run(lambda x: x.reshape(2, 8).cumsum(1, True).reshape(16), x),
        rows.flip(1).cumsum(1).flip(1).flatten(),
    )
    centred = run(lambda x: (x.reshape(2, 8) - x.reshape(2, 8).sum(-1, keep_dims=True)).reshape(16), x)
    assert_same(centred, (rows - rows.sum(1, keepdim=True)).flatten())


def test_a_sum_in_bfloat16_rounds_at_every_step():
    x = torch.tensor([256, 1, 1, 0], dtype=torch.bfloat16)
    assert run(lambda x: tl.sum(x, dtype=tl.bfloat16), x)[0] == 256


@triton.jit
def larger_magnitude(a, b):
    return tl.where(tl.abs(a) > tl.abs(b), a, b)


def test_a_custom_reduction():
    x = torch.tensor([1, -7, 3, 5], dtype=torch.bfloat16)
    assert run(lambda x: tl.reduce(x, 0, larger_magnitude), x)[0] == -7


def test_histogram_drops_values_outside_its_bins():
    assert run(lambda x: tl.histogram(x, 4), torch.tensor([4, 3, -1, 0], dtype=torch.int32)).tolist() == [
        1,
        0,
        0,
        1,
    ]


def square(x, **options):
    return tl.dot(x.reshape(32, 32), x.reshape(32, 32), **options).reshape(1024)


@pytest.mark.parametrize("dtype", [*FLOATS, torch.float8_e4m3fn, torch.float8_e5m2, torch.int8], ids=str)
def test_dot(dtype):
    x = (normal(32, 32) * 20).to(dtype)
    expected = (x.double() @ x.double()).flatten()
    torch.testing.assert_close(run(square, x.flatten(), dtype=torch.float64), expected, rtol=0, atol=5e-3)


@pytest.mark.parametrize(
    ("options", "default", "kept"),
    [
        ({}, None, True),
        ({}, "tf32", False),
        ({"input_precision": "tf32"}, None, False),
        ({"input_precision": "bf16x3"}, None, True),
    ],
)
def test_tf32_drops_the_low_bits(monkeypatch, options, default, kept):
    monkeypatch.setenv("TRITON_F32_DEFAULT", default or "")
    x = (torch.eye(32) * (1 + 2**-11)).flatten()
    assert run(lambda x: square(x, **options), x)[0] == ((1 + 2**-11) ** 2 if kept else 1)


@triton.jit
def tile(ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    return tl.arange(0, ROWS)[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :]


@triton.jit
def times_mxfp4(x, codes, scales, target):
    weights, scale = tl.load(codes + tile(32, 16)), tl.load(scales + tile(16, 2))
    product = tl.dot_scaled(tl.load(x + tile(16, 64)), None, "bf16", weights, scale, "e2m1")
    tl.store(target + tile(16, 16), product)


def test_scaled_dot_keeps_the_range_of_bfloat16():
    random = np.random.default_rng(0)
    nibbles, scales = random.integers(0, 16, (64, 16), np.uint8), random.integers(120, 130, (16, 2), np.uint8)
    magnitudes = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])[nibbles & 7]
    weights = np.where(nibbles & 8, -magnitudes, magnitudes) * (2.0 ** (scales - 127.0)).repeat(32, 1).T
    x, result = (normal(16, 64) * 1e5).bfloat16(), torch.empty(16, 16)
    times_mxfp4[(1,)](x, torch.tensor(nibbles[0::2] | nibbles[1::2] << 4), torch.tensor(scales), result)
    torch.testing.assert_close(result.double(), x.double() @ torch.tensor(weights), rtol=0, atol=8)
