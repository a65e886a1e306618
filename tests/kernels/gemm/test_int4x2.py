"""4-bit weights come out as the rounded product of code and scale, whichever decoder makes them."""

import pytest
import torch

from moehunt.kernels.gemm.launcher import project
from moehunt.kernels.launch import Rows, gpu_info
from moehunt.kernels.tiles import Tiling
from moehunt.kernels.weights.stack import Format, WeightStack
from moehunt.kernels.weights.stacking import stack_by_format

from ..twin import DEVICE

ROWS, COLUMNS = 128, 384
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], dtype=torch.float64)


def stacked(fmt, codes, scales, zeros, dtype):
    piece = WeightStack(
        format=fmt,
        columns=codes.shape[1],
        codes=(codes[:, 0::2] | codes[:, 1::2] << 4)[None],
        group_scales=scales[None],
        zeros=None if zeros is None else zeros[None],
    )
    return stack_by_format([[piece]], DEVICE, dtype)[0]


def read_back(stack, dtype, tile=None):
    tiling = Tiling(gpu_info(DEVICE), tile, tokens=stack.columns, rows_per_expert=stack.columns)
    identity = Rows(torch.eye(stack.columns, dtype=dtype, device=DEVICE))
    return project(identity, [stack], None, tiling, dtype).values.cpu().T


def drawn(encoding, group, with_zeros, dtype, largest):
    """A stack with every code under scales of many sizes, and its dequantized weights."""
    codes, grid = torch.randint(16, (ROWS, COLUMNS), dtype=torch.uint8), (ROWS, COLUMNS // group)
    zeros = torch.randint(-8, 8, grid, dtype=torch.int8) if with_zeros else None
    scales = largest * 2.0 ** -torch.randint(12, grid)
    if encoding == "float":
        stored = scales = (scales * (0.5 + torch.rand(grid) / 2)).to(dtype).float()
        values = codes.double() - 8 - (zeros.repeat_interleave(group, 1) if with_zeros else 0)
    else:
        number = torch.float8_e8m0fnu if encoding == "e8m0" else torch.float8_e4m3fn
        scales = (scales if encoding == "e8m0" else scales * (0.5 + torch.rand(grid) / 2)).to(number)
        stored, values = scales.view(torch.uint8), E2M1[codes.long()]
    fmt = Format(codes="int4" if encoding == "float" else "e2m1", scales=encoding, group_k=group)
    stack = stacked(fmt, codes, stored, zeros, dtype)
    return stack, (values * scales.float().double().repeat_interleave(group, 1)).to(dtype)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("encoding", "group", "with_zeros", "largest", "use_int4x2"),
    [
        ("float", 128, False, 1.0, True),
        ("float", 32, True, 2.0**-6, True),
        ("e8m0", 32, False, 2.0, True),
        ("e4m3", 16, False, 2.0, True),
        ("float", 48, False, 1.0, False),
    ],
)
def test_an_identity_matrix_reads_the_weights_back(encoding, group, with_zeros, largest, use_int4x2, dtype):
    stack, expected = drawn(encoding, group, with_zeros, dtype, largest)
    assert stack.use_int4x2 == use_int4x2
    assert torch.equal(read_back(stack, dtype), expected)


@pytest.mark.parametrize("tile", [None, pytest.param("thin", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("group", "zero_points"), [(128, None), (32, [-8, 7, -3, 0])])
def test_every_fp16_scale_gives_the_bits_of_one_rounding_in_a_bf16_layer(group, zero_points, tile):
    """Each row has one of the 1,024 mantissas, and each of its groups has every code."""
    grid = 1024, 128 // group
    codes = (torch.arange(128) + torch.arange(1024)[:, None]).remainder(16).byte()
    bits = torch.arange(1024)[:, None] | torch.randint(1, 31, grid) << 10 | torch.randint(2, grid) << 15
    subnormal = bits[:16] & 0x83FF  # the first is a zero
    codes, scales = (
        torch.cat([codes, codes[:16]]),
        torch.cat([bits, subnormal]).short().view(torch.float16).float(),
    )
    zeros = None if zero_points is None else torch.tensor(zero_points, dtype=torch.int8).expand(scales.shape)
    stack = stacked(Format(codes="int4", group_k=group), codes, scales, zeros, torch.bfloat16)
    assert stack.use_int4x2 and stack.format.scales == "factored"
    values = codes.float() - 8 - (0 if zeros is None else zeros.repeat_interleave(group, 1))
    expected = (values * scales.repeat_interleave(group, 1)).bfloat16()
    assert torch.equal(read_back(stack, torch.bfloat16, tile), expected)


@pytest.mark.parametrize("odd_one", [1 + 2.0**-11, 2.0**-25, torch.inf, torch.nan])
def test_one_scale_that_is_no_finite_fp16_keeps_the_portable_decoder(odd_one):
    codes, scales = torch.zeros(16, 64, dtype=torch.uint8), torch.full((16, 2), 1 + 2.0**-10)
    scales[3, 1] = odd_one
    assert not stacked(Format(codes="int4", group_k=32), codes, scales, None, torch.bfloat16).use_int4x2


@pytest.mark.parametrize(
    ("dtype", "largest"), [(torch.bfloat16, 2.0**30), (torch.bfloat16, 2.0**-100), (torch.float16, 2.0**9)]
)
def test_scales_that_the_fast_decoder_would_overflow_or_lose_go_to_the_portable_one(dtype, largest):
    assert not drawn("float", 128, False, dtype, largest)[0].use_int4x2
