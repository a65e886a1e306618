"""Tensor-parallel ranks that cut a group of quantized inputs: each correct way passes, a wrong one fails."""

import pytest
import torch
import torch.nn.functional as F

from moehunt.cases.case import Case
from moehunt.cases.search.constraints import validate
from moehunt.cases.tensors.generate import generate
from moehunt.harness.ops.layer.compare import LayerOracle
from moehunt.reference.decode import Decoder

GROUP, RANKS, WIDTH = 32, 2, 96
CASE = (
    Case(tokens=40, experts=1, top_k=1, hidden=64, intermediate=WIDTH, tp_size=RANKS, routing="given")
    .replace(family="qwen3_moe", format="fp8_deepseek", weight_bits=8, weight_scales="block")
    .replace(group_size=GROUP, input_quant="fp8_group")
)


def quantized(x, group_sizes):
    groups = []
    for group in x.split(group_sizes, 1):
        scale = (group.abs().amax(1, keepdim=True) / 448).clamp(min=1e-10)
        groups.append((group / scale).to(torch.float8_e4m3fn).float() * scale)
    return torch.cat(groups, 1)


def compared(case, group_sizes, scale_column=lambda column: column):
    """`scale_column` gives the column of down whose scale is used for each column."""
    problem, decode = generate(validate(case)), Decoder(torch.device("cpu"))
    gate, up, down = map(decode, problem.layer.experts[0].projections.values())
    x = quantized(problem.hidden_states.float(), GROUP)
    h = F.silu(x @ gate.weight.float().T) * (x @ up.weight.float().T)
    h = quantized(h.to(problem.hidden_states.dtype).float(), group_sizes)
    weight = (down.codes * down.scales[:, scale_column(torch.arange(WIDTH))]).float()
    shards = zip(h.chunk(RANKS, 1), weight.chunk(RANKS, 1), strict=True)
    outputs = [(a @ w.T * problem.topk_weights).to(problem.hidden_states.dtype) for a, w in shards]
    return LayerOracle(problem).compare(outputs)


@pytest.mark.parametrize("dtype", ["fp32", "fp16", "bf16"])
@pytest.mark.parametrize("values", ["normal", "outliers", "uneven_rows", "underflowing_rows"])
@pytest.mark.parametrize(
    "group_sizes", [[32, 32, 32], [32, 16, 16, 32], [32, 16, 32, 16]], ids=["whole", "cut", "restarted"]
)
def test_each_way_to_group_the_inputs_passes(group_sizes, values, dtype):
    comparison = compared(CASE.replace(dtype=dtype, hidden_values=values), group_sizes)
    assert (comparison.failure, comparison.conclusive) == (None, True)


def test_a_rank_that_takes_its_scales_from_the_wrong_block_fails():
    def as_if_blocks_restarted(column):
        return torch.where(column < 48, column, column - 16)

    assert compared(CASE, [32, 16, 32, 16], as_if_blocks_restarted).failure.check == "budget"
