"""Quantizing inputs, and decoding every code."""

from typing import get_args

import pytest
import torch
import triton

from moehunt.cases.scheme import InputQuant
from moehunt.kernels.gemm.launcher import project
from moehunt.kernels.launch import Rows, gpu_info
from moehunt.kernels.quantize.inputs import quantize
from moehunt.kernels.tiles import Tiling
from moehunt.kernels.weights.stack import CODES_PER_ELEMENT, Format, WeightStack

from . import twin
from .twin import DEVICE

TILING = Tiling(gpu_info(DEVICE))


def fake_quantized(x, kind, stored):
    stack = WeightStack(
        format=Format(inputs=kind, input_group_k=48 if kind == "fp8_group" else 0),
        columns=x.shape[1],
        codes=torch.empty(0),
        input_scales=None if stored is None else torch.tensor([stored], device=DEVICE),
    )
    return quantize(Rows(x.to(DEVICE)), stack, None, torch.float32, TILING).values.cpu()


@pytest.mark.parametrize("kind", get_args(InputQuant))
def test_rounding(kind):
    x = torch.randn(6, 100) * 4.0 ** torch.arange(-3, 3)[:, None]
    x[0] = 0
    if kind == "int8_token":
        x[1:, 0] = 2 * x[1:].abs().amax(1)  # a negative peak would sit on the tie at -127.5
    stored = {"fp8_static": 0.03125, "int8_static": 0.03125, "nvfp4": 48.0}.get(kind)
    expected = twin.fake_quantize(x.double(), kind, 48, stored)
    torch.testing.assert_close(fake_quantized(x, kind, stored).double(), expected, rtol=1e-6, atol=0)


@pytest.mark.parametrize("kind", ["fp8_static", "int8_static"])
def test_every_16_bit_value_rounds_to_nearest_even_and_saturates(kind):
    x = torch.arange(-(2**15), 2**15).short().view(torch.float16).nan_to_num().float().view(-1, 1024)
    assert torch.equal(
        fake_quantized(x, kind, 1.0).double(), twin.fake_quantize(x.double(), kind, stored=1.0)
    )


def test_a_nan_row_leaves_the_tensor_scale_alone():
    x = torch.randn(3, 40)
    padded = torch.cat([x, torch.full((1, 40), torch.nan)])
    assert torch.equal(fake_quantized(padded, "fp8_tensor", None)[:3], fake_quantized(x, "fp8_tensor", None))


def test_the_gemm_refuses_an_encoding_that_it_cannot_decode(monkeypatch):
    monkeypatch.setitem(CODES_PER_ELEMENT, "e5m2", 1)
    codes = torch.zeros(1, 1, 1, 1, dtype=torch.uint8, device=DEVICE)
    stack = WeightStack(format=Format(codes="e5m2"), columns=1, codes=codes)
    with pytest.raises(triton.TritonError):
        project(Rows(torch.ones(1, 1, device=DEVICE)), [stack], None, TILING, torch.float32)


@pytest.mark.parametrize("encoding", ["e4m3", "e8m0"])
def test_every_byte_decodes(encoding):
    codes = torch.arange(256 if encoding == "e4m3" else 255, dtype=torch.uint8)
    stack = WeightStack(format=Format(codes=encoding), columns=1, codes=codes.to(DEVICE).view(1, 1, -1, 1))
    decoded = (
        project(Rows(torch.ones(1, 1, device=DEVICE)), [stack], None, TILING, torch.float32).values[0].cpu()
    )
    expected = codes.view(torch.float8_e4m3fn if encoding == "e4m3" else torch.float8_e8m0fnu).float()
    torch.testing.assert_close(decoded, expected, rtol=0, atol=0, equal_nan=True)


def test_a_ue8m0_scale_is_the_next_power_of_two():
    stack = WeightStack(
        format=Format(inputs="fp8_group", input_group_k=16, ue8m0=True), columns=16, codes=torch.empty(0)
    )
    x = torch.tensor([448.0, 448.5, 447.5, 224.0, 3.0], device=DEVICE)[:, None].repeat(1, 16)
    scales = quantize(Rows(x), stack, None, torch.float8_e4m3fn, TILING).scales
    assert scales.flatten().tolist() == [1, 2, 1, 0.5, 2.0**-7]
