import pytest
import torch
import triton
import triton.language as tl

FP8 = [torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz]
NARROW = [torch.bfloat16, torch.float16, *FP8]


@triton.jit
def convert(source, target, SIZE: tl.constexpr, ROUNDING: tl.constexpr):
    lanes = tl.arange(0, SIZE)
    tl.store(target + lanes, tl.load(source + lanes).to(target.dtype.element_ty, ROUNDING))


def cast(values, dtype, rounding=None):
    result = torch.empty_like(values, dtype=dtype)
    convert[(1,)](values, result, len(values), rounding)
    return result


def patterns(dtype):
    """Every bit pattern; for fp32, every upper half with lower halves on and beside the 16-bit ties."""
    if dtype == torch.float32:
        lower = torch.tensor([0, 1, 0x0FFF, 0x1000, 0x3000, 0x7FFF, 0x8000, 0x8001])
        return (torch.arange(1 << 16)[:, None] << 16 | lower).flatten().int().view(dtype)
    return torch.arange(256**dtype.itemsize).to(torch.int8 if dtype in FP8 else torch.int16).view(dtype)


def nearest(values, dtype):
    largest = torch.finfo(dtype).max if dtype in FP8 else torch.inf
    return values.float().clamp(-largest, largest).to(dtype)


def assert_same(actual, expected):
    actual, expected = actual.double(), expected.double()
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(actual.signbit()[expected == 0], expected.signbit()[expected == 0])


@pytest.mark.parametrize(
    ("source", "target"),
    [
        (source, target)
        for source in [torch.float32, *NARROW]
        for target in [torch.float32, *NARROW]
        if source != target
    ],
    ids=str,
)
def test_floats_convert_as_in_torch(source, target):
    values = patterns(source)
    assert_same(cast(values, target), nearest(values, target))


def test_rounding_toward_zero():
    values = patterns(torch.float32)
    values = values.nan_to_num(0, torch.inf, -torch.inf)
    assert_same(
        cast(values, torch.bfloat16, "rtz"), (values.view(torch.int32) >> 16 << 16).view(torch.float32)
    )
    assert cast(torch.tensor([1.99, -1.99, 1e6, 2.0]), FP8[0], "rtz").tolist() == [1.875, -1.875, 448, 2]


def test_wide_sources_are_rounded_once():
    beside_a_tie = torch.tensor([1 + 2**-8 + 2**-40, 1 + 2**-8], dtype=torch.float64)
    assert cast(beside_a_tie, torch.bfloat16).tolist() == [1 + 2**-7, 1]
    assert cast(torch.tensor([2**30 + 2**22 + 1], dtype=torch.int32), torch.bfloat16).item() == 2**30 + 2**23


@pytest.mark.parametrize("target", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_integers_convert_as_in_torch(target):
    values = patterns(torch.int16)
    assert_same(cast(values, target), values.to(target))


@pytest.mark.parametrize("source", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("target", [torch.int16, torch.int32], ids=str)
def test_conversion_to_integers_truncates_and_saturates(source, target):
    values, limits = patterns(source), torch.iinfo(target)
    expected = values.double().nan_to_num(0).clamp(limits.min, limits.max).to(target)
    assert torch.equal(cast(values, target), expected)


def test_a_forgotten_clamp_before_int8_shows():
    assert cast(torch.tensor([127.9, -128.0, 128.0, -3.7]), torch.int8).tolist() == [127, -128, -128, -3]
