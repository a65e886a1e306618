"""The reference against values worked out by hand, and its budget against correct results at its edge."""

import math
from dataclasses import replace

import pytest
import torch
from support import SMALL

from moehunt.cases.scheme import Scheme
from moehunt.cases.spec import Activation, Routing
from moehunt.cases.tensors.generate import generate
from moehunt.cases.tensors.stored_layer import Projection
from moehunt.harness.ops.layer.compare import LayerOracle
from moehunt.reference.arithmetic import floats as numbers
from moehunt.reference.arithmetic.budget import Budget
from moehunt.reference.arithmetic.emulation import Emulation
from moehunt.reference.decode import Decoder
from moehunt.reference.expectation import Expectation
from moehunt.reference.stages import activations, routing


@pytest.mark.parametrize(
    ("number", "dtype"),
    [(numbers.BF16, torch.bfloat16), (numbers.FP16, torch.float16), (numbers.E4M3, torch.float8_e4m3fn)],
)
def test_rounding_is_torchs(number, dtype):
    values = torch.cat(
        [torch.randn(4096) * 2.0 ** torch.randint(-26, 7, (4096,)), torch.arange(-4096, 4096) / 16]
    )
    assert torch.equal(number.nearest(values.double()), values.to(dtype).double())


@pytest.mark.parametrize(
    "activation",
    [Activation(), Activation(alpha=1.702), Activation(kind="gelu"), Activation(kind="gelu_tanh")],
)
def test_an_activation_has_its_minimum_where_the_budget_assumes(activation):
    gate = torch.linspace(-2, 0, 200_001, dtype=torch.float64)
    function = activations.FUNCTIONS[activation.kind]
    lowest = gate[(gate * function.factor(gate, activation)).argmin()]
    assert math.isclose(lowest, function.minimum_at(activation), abs_tol=2e-5)


def decoded(scheme, rows, columns, **parts):
    return Decoder(torch.device("cpu"))(Projection("p", rows, columns, scheme, parts)).weight


def words(*values):
    return torch.tensor(values).to(torch.int32)


def test_a_gptq_v1_zero_of_0_borrows_from_its_neighbour():
    # Zeros 0, 8, 8, ... less 0x11111111 across the word.
    parts = {"qweight": words([0x76543210] * 8), "qzeros": words([0x7777776F]), "scales": torch.ones(1, 8)}
    weight = decoded(Scheme(storage="gptq", bits=4, granularity="channel"), 8, 8, **parts)
    assert weight[:2].tolist() == [list(range(8)), list(range(-8, 0))]


def test_awq_interleaves_its_channels():
    parts = {"qweight": words([0x76543210]), "qzeros": words([0]), "scales": torch.ones(1, 8)}
    assert decoded(
        Scheme(storage="awq", bits=4, granularity="channel"), 8, 1, **parts
    ).flatten().tolist() == [0, 4, 1, 5, 2, 6, 3, 7]


def test_mxfp4_takes_the_low_nibble_first():
    parts = {
        "weight_packed": torch.tensor([[0xF1, 0x53]], dtype=torch.uint8),
        "weight_scale": torch.tensor([[128]], dtype=torch.uint8),
    }
    scheme = Scheme(storage="mxfp4", bits=4, granularity="group", group_columns=32)
    assert decoded(scheme, 1, 4, **parts).tolist() == [[1, -12, 3, 6]]


def test_groups_rank_by_their_two_best_and_the_bias_does_not_weight():
    scores = torch.tensor([[0.9, 0.1, 0.6, 0.5]], dtype=torch.float64)
    spec = Routing(top_k=1, score="sigmoid", groups=2, kept_groups=1, group_score="top2")
    ids = routing.choose(scores.logit(), spec, torch.tensor([0, 0, 0, 0.2]))
    assert ids.tolist() == [[3]]
    assert math.isclose(routing.weigh(scores.logit(), ids, spec), 0.5)


def test_int8s_largest_element_always_lies_on_a_boundary():
    case = SMALL.replace(
        tokens=4000,
        hidden=1,
        intermediate=1,
        format="int",
        weight_bits=8,
        weight_scales="tensor",
        input_quant="int8_token",
    )
    problem = generate(case)
    assert (
        LayerOracle(problem).compare([Emulation(problem, {"product": "fp32"}).run().float()]).failure is None
    )


def test_a_wide_fp8_layer_on_a_gpu_keeps_a_budget_below_its_signal():
    case = SMALL.replace(tokens=2, experts=8, top_k=8, hidden=2048, intermediate=256, dtype="bf16")
    case = case.replace(
        format="fp8", weight_bits=8, weight_scales="block", group_size=128, input_quant="fp8_group"
    )
    expected = Expectation(replace(generate(case), target_device="cuda")).output
    assert expected.allowed.norm() < expected.value.norm() / 2


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_torchs_own_silu_is_within_budget_where_its_exponential_overflows(dtype):
    problem = generate(SMALL.replace(dtype=dtype))
    budget, gate = Budget(problem), torch.arange(-100.0, -80.0, 0.5)[None]
    expected = budget.activated(budget.exact(gate), budget.exact(torch.ones_like(gate)), Activation())
    got = torch.nn.functional.silu(gate.to(problem.hidden_states.dtype))
    assert got[0, 22] == 0 != expected.value[0, 22]  # at -89
    assert ((got - expected.value).abs() <= expected.allowed).all()
    assert (expected.allowed < expected.value.abs() / 4)[gate > -80.9].all()
