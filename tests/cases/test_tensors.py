"""A saved case replays through its tensors, so they never change. Add a digest here; never edit one."""

import hashlib

import pytest
import torch
from support import DEVICE, SMALL

from moehunt.cases.search.space import PLAIN_SIZES, Space
from moehunt.cases.tensors.generate import generate
from moehunt.cases.tensors.problem import TORCH_DTYPES
from moehunt.cases.tensors.rng import HashRng

SPACE = Space({})


def digest(partials):
    total = hashlib.sha256()
    for partial in partials:
        problem = generate(SPACE.nearest_valid(PLAIN_SIZES | {"seed": 7, "dtype": "bf16"} | partial, partial))
        layer = problem.layer
        mlps = filter(None, (layer.experts[0], layer.experts[-1], layer.shared))
        parts = [
            part
            for mlp in mlps
            for each in mlp.projections.values()
            for _, part in sorted(each.parts.items())
        ]
        for tensor in (*vars(problem).values(), *vars(layer).values(), *parts):
            if isinstance(tensor, torch.Tensor):
                total.update(
                    tensor.flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy()
                )
    return total.hexdigest()[:16]


FIRST_RELEASE = {
    "hidden_values": ("normal large outliers uneven_rows zero_rows tiny_rows positive", "8cac3394468055a4"),
    "logit_values": ("normal skewed last_win huge negative very_negative tied near_tied", "0bcc3786a9c8d0db"),
    "weight_values": ("normal uneven small", "6db2675fc49ff953"),
    "static_scales": ("fitted tight one", "62b29fcd2f9ff0b1"),
    "format": (
        "unquantized fp8 fp8_deepseek fp8_modelopt int packed_int gptq gptq_v2 awq mxfp8 mxfp4 "
        "mxfp4_gpt_oss mxfp4_deepseek nvfp4 nvfp4_modelopt",
        "6802e3432fe136b8",
    ),
    "family": (
        "qwen3_moe mixtral olmoe qwen2_moe qwen3_next deepseek_v2 deepseek_v3 glm4_moe deepseek_v4 "
        "llama4_text gpt_oss granitemoe phimoe minimax_m2 ernie4_5_moe nemotron_h gemma4_text",
        "0f7bbe88ac354e7a",
    ),
    "routing": ("logits given custom router", "3e56933e722afe60"),
    "e_score_correction_bias": ("small negative large", "e7be29468215e51b"),
    "expert_map": ("first last scattered", "bb8103e90edc92c5"),
    "left_unquantized": ("shared down gate_up one_up", "06faa24d580a6c86"),
}


@pytest.mark.parametrize("field", FIRST_RELEASE)
def test_a_case_keeps_its_tensors(field):
    values, expected = FIRST_RELEASE[field]
    assert digest({field: value} for value in values.split()) == expected


ADDED_LATER = {
    ("hidden_values", "underflowing"): "1a44036eec055229",
    ("hidden_values", "underflowing_rows"): "5c85a9eb6ffda6c3",
    ("hidden_values", "subnormal"): "cbe69dde2f9edcff",
    ("weight_values", "larger_gate"): "50bfef21c12e3d7c",
    ("weight_values", "larger_up"): "bb18925f970ed4f1",
}


def test_hash_layers_and_w4afp8_keep_their_tensors():
    assert (
        digest([{"hash_routing": True}, {"format": "w4afp8", "family": "deepseek_v3"}]) == "82728bf79cd50599"
    )


@pytest.mark.parametrize(("field", "value"), ADDED_LATER)
def test_a_later_distribution_keeps_its_tensors(field, value):
    variants = [{"dtype": "fp16"}, {"dtype": "fp32"}, {"format": "fp8"}, {"format": "nvfp4"}]
    assert digest({field: value, "tokens": 12} | each for each in variants) == ADDED_LATER[field, value]


def test_a_smaller_tensor_is_a_corner_of_a_larger_one_on_any_device():
    assert torch.equal(HashRng("x", DEVICE).normal(9, 8, 70).cpu()[:3, :2, :5], HashRng("x").normal(3, 2, 5))


def test_a_tensor_that_is_made_in_pieces_has_the_same_values(monkeypatch):
    whole = HashRng("x", first=5).normal(9, 8, 70)
    monkeypatch.setattr("moehunt.cases.tensors.rng._CACHED_ELEMENTS", 1200)
    assert torch.equal(HashRng("x", first=5).normal(9, 8, 70), whole)


def test_random_values_are_standard_and_uncorrelated():
    values = HashRng("x").normal(512, 512)
    assert abs(values.mean()) < 0.01
    assert abs(values.std() - 1) < 0.01
    assert (torch.corrcoef(values) - torch.eye(512)).abs().max() < 0.3


@pytest.mark.parametrize("dtype", ["fp32", "fp16", "bf16"])
def test_hidden_states_reach_the_smallest_values_of_their_dtype(dtype):
    def amax_by_row(values):
        states = generate(SMALL.replace(dtype=dtype, hidden_values=values)).hidden_states
        return states.double().abs().amax(1)

    info = torch.finfo(TORCH_DTYPES[dtype])
    normal, smallest = info.smallest_normal, info.smallest_normal * info.eps
    assert 0 < amax_by_row("subnormal").min() <= amax_by_row("subnormal").max() < normal
    assert normal < amax_by_row("underflowing").max() ** 2 < 16 * normal
    rows = amax_by_row("underflowing_rows")
    assert smallest <= rows.min() < 4 * smallest
    assert rows.max() > 1


@pytest.mark.parametrize(("values", "order"), [("larger_gate", 1), ("larger_up", -1)])
def test_gate_and_up_have_clearly_different_scales(values, order):
    partial = {"family": "qwen3_moe", "format": "fp8", "weight_scales": "tensor", "weight_values": values}
    for expert in generate(
        SPACE.nearest_valid(PLAIN_SIZES | partial | {"experts": 64}, partial)
    ).layer.experts:
        larger, smaller = [each.parts["weight_scale"] for each in (expert.gate, expert.up)][::order]
        assert larger >= 4 * smaller
