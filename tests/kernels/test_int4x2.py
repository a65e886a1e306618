"""4-bit weights come out as the rounded product of code and scale, whichever decoder makes them."""

import pytest
import torch

from moehunt.kernels.gemm.launcher import project
from moehunt.kernels.launch import Rows, gpu_info
from moehunt.kernels.tiles import Tiling
from moehunt.kernels.weights.stack import Format, WeightStack
from moehunt.kernels.weights.stacking import stack_by_format

from .twin import DEVICE

ROWS, COLUMNS = 128, 384
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], dtype=torch.float64)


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
    piece = WeightStack(
        format=Format(codes="int4" if encoding == "float" else "e2m1", scales=encoding, group_k=group),
        columns=COLUMNS,
        codes=(codes[:, 0::2] | codes[:, 1::2] << 4)[None],
        group_scales=stored[None],
        zeros=None if zeros is None else zeros[None],
    )
    (stack,) = stack_by_format([[piece]], DEVICE, dtype)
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
    tiling = Tiling(gpu_info(DEVICE), tokens=COLUMNS, rows_per_expert=COLUMNS)
    identity = Rows(torch.eye(COLUMNS, dtype=dtype, device=DEVICE))
    assert torch.equal(project(identity, [stack], None, tiling, dtype).values.cpu().T, expected)


@pytest.mark.parametrize(
    ("dtype", "largest"), [(torch.bfloat16, 2.0**30), (torch.bfloat16, 2.0**-100), (torch.float16, 2.0**9)]
)
def test_scales_that_the_fast_decoder_would_overflow_or_lose_go_to_the_portable_one(dtype, largest):
    assert not drawn("float", 128, False, dtype, largest)[0].use_int4x2
