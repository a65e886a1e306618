"""The reference's backward pass: its exact form is float64 autograd's, and its budget is tight."""

from dataclasses import replace
from typing import get_args

import pytest
import torch
from support import SMALL

from moehunt.cases.fields import OPTIONS, flatten
from moehunt.cases.ops import ACTIVATION_OPTIONS
from moehunt.cases.search.space import Space
from moehunt.cases.spec import Activation, Score
from moehunt.cases.tensors.problem import LazyExperts
from moehunt.harness.ops.layer import edits
from moehunt.harness.ops.registry import generate_op
from moehunt.reference.arithmetic.emulation import Emulation
from moehunt.reference.arithmetic.estimate import Estimate
from moehunt.reference.arithmetic.floats import FP32
from moehunt.reference.backward import arithmetic, layer, stages
from moehunt.reference.ops.rounding import Steps
from moehunt.reference.stages import routing
from moehunt.reference.stages.activations import FUNCTIONS

BASE = SMALL.replace(tokens=9, experts=6, hidden=16, intermediate=8, backward=True)
EVERY_TENSOR = {"w1_bias": True, "w2_bias": True, "shared_experts": 1, "shared_gate": True}
LAYERS = [
    EVERY_TENSOR | {"routed_scaling_factor": 2.5, "expert_map": "scattered"},
    EVERY_TENSOR | {"apply_router_weight_on_input": True, "scoring_func": "sigmoid"},
    {"routing": "given", "empty_slots": True, "repeated_ids": True, "w2_bias": True},
    {"routing": "custom", "tokens": 1},
    {"swiglu_limit": 0.5, "swiglu_alpha": 1.702, "swiglu_beta": 1.0},
    {"format": "int", "weight_bits": 4, "weight_scales": "group", "group_size": 16, "intermediate": 16},
    *({name: value} for name in ACTIVATION_OPTIONS for value in OPTIONS[name]),
    *({"scoring_func": score, "router_jitter_noise": 0.25} for score in get_args(Score)),
    *({"scoring_func": score, "renormalize": True} for score in ("softmax", "sigmoid", "sqrtsoftplus")),
    *({"family": name, "routing": "router"} for name in ("gpt_oss", "gemma4_text", "longcat_flash")),
    {"family": "nemotron_h", "routing": "router", "latent": 24},
    {"family": "deepseek_v4", "routing": "router", "hash_routing": True},
]


def valid(op="layer", **fields):
    kept = fields.keys() - {"router_jitter_noise"}
    return Space({}, op=op).nearest_valid(flatten(BASE) | fields, [*kept, "backward"])


def leaf(tensor):
    return None if tensor is None else tensor.double().requires_grad_()


def by_autograd(op):
    """Of the reference's own forward pass, on leaves with a plain function's layout."""
    problem, leaves = op.forward.problem, {}
    given = op.call_arguments() | op.fixed_arguments(())
    leaves = {name: leaf(given[name]) for name in op.training.trained}

    def attached(mlp, prefix, at):
        def part(name, role):
            whole = leaves[prefix + name][at]
            return whole if role == "down" or mlp.gate is None else whole.chunk(2)[role == "up"]

        changed = {}
        for role, each in mlp.projections.items():
            names = {"weight": f"w{1 + (role == 'down')}", "bias": f"w{1 + (role == 'down')}_bias"}
            own = {key: part(name, role) for key, name in names.items() if prefix + name in leaves}
            changed[role] = replace(each, parts={**each.parts, **own})
        return replace(mlp, **changed)

    stored, places = problem.layer, problem.expert_map
    problem = edits.with_layer(
        replace(problem, **{name: leaves[name] for name in leaves.keys() & set(op.training.per_token)}),
        experts=LazyExperts(
            len(stored.experts),
            lambda at: attached(stored.experts[at], "", at if places is None else places[at]),
        ),
        shared=stored.shared and attached(stored.shared, "shared_", slice(None)),
        shared_gate=leaves.get("shared_gate", stored.shared_gate),
    )
    Emulation(problem).run().backward(given["grad_output"].double())
    return leaves


def assert_same(op, leaves):
    exact = op.reference()
    assert leaves.keys() == set(op.training.trained)
    for name, each in leaves.items():
        assert each.grad.any(), name
        torch.testing.assert_close(exact[f"{name}.grad"], each.grad, rtol=1e-9, atol=1e-11, msg=name)


@pytest.mark.parametrize("fields", LAYERS, ids=str)
def test_the_layers_gradients_are_autograds(fields):
    op = generate_op(valid(**fields), "cpu")
    assert_same(op, by_autograd(op))


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("grouped_gemm", {"w1_bias": True, "experts": 12, "top_k": 1}),
        ("activation", {"swiglu_limit": 1.5}),
        ("combine", {"routed_scaling_factor": 2.5, "expert_map": "first", "empty_slots": True}),
        ("router", {"renormalize": True, "routed_scaling_factor": 2.5}),
        ("permute", {"empty_slots": True}),
    ],
)
def test_a_stages_gradients_are_autograds(name, fields):
    op = generate_op(valid(name, **fields), "cpu")
    given = op.call_arguments() | op.fixed_arguments(())
    leaves, g = {each: leaf(given[each]) for each in op.training.trained}, given["grad_output"].double()
    if name == "router":
        ids = op.forward.reference()["topk_ids"]
        weights = routing.weigh(leaves["router_logits"], ids, op.case.spec.routing)
        (weights * op.case.routed_scaling_factor).backward(g.gather(1, ids))
    elif name == "permute":
        (leaves["hidden_states"][:, None] * (given["topk_ids"] >= 0)[:, :, None]).backward(g)
    else:
        op.forward.changed(**leaves).emulate(Steps()).backward(g)
    assert_same(op, leaves)


@pytest.mark.parametrize(("kind", "approximate"), [("gelu", "none"), ("gelu_tanh", "tanh")])
def test_torchs_own_gelu_and_its_slope_are_within_the_budget(kind, approximate):
    """With one row, an element of w2's gradient shows one activation, whose error no sum hides."""
    gate, activation = torch.linspace(-8, 8, 50_001)[None].requires_grad_(), Activation(kind=kind)
    h, ones = torch.nn.functional.gelu(gate, approximate=approximate), torch.ones_like(gate)
    h.backward(ones)
    with torch.no_grad():
        right = FUNCTIONS[kind].estimate(Estimate.exactly(gate), Estimate.exactly(ones), activation, FP32)
        budget = arithmetic.GradientBudget(dtype=FP32)
        slope, _ = stages.activation(torch.cat([gate, ones], 1), activation, ones, budget)
    assert ((h - right.value).abs() <= right.allowed).all()
    assert ((gate.grad - slope.estimate.value).abs() <= slope.estimate.allowed).all()


def test_pieces_of_any_size_make_the_same_gradients(monkeypatch):
    case = valid(**LAYERS[0])
    whole = generate_op(case, "cpu").accepted_rows().gradients
    for module in (arithmetic, layer, stages):
        monkeypatch.setitem(module.CHUNK_ELEMENTS, "cpu", 40)
    for name, (value, allowed) in generate_op(case, "cpu").accepted_rows().gradients.items():
        torch.testing.assert_close(value, whole[name][0])
        assert (allowed <= whole[name][1] * (1 + 1e-9)).all()  # a batch counts its longest sum for each


@pytest.mark.parametrize(("dtype", "most"), [("fp32", 1e-4), ("fp16", 0.02), ("bf16", 0.15)])
def test_the_budget_is_a_small_part_of_each_gradient(dtype, most):
    case = valid(tokens=64, experts=8, hidden=128, intermediate=64, dtype=dtype, **EVERY_TENSOR)
    for name, (value, allowed) in generate_op(case, "cpu").accepted_rows().gradients.items():
        assert allowed.norm() < most * value.norm(), name
