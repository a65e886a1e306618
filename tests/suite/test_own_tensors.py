"""The reference and the judge on a user's own tensors and arrays."""

import numpy as np
import pytest
import torch
from support import Judge, function

from moehunt.harness.testing import InvalidInput, assert_output, inputs, reference, reference_of

STAGES = "align permute grouped_gemm activation quantize combine".split()


def layer(dtype=torch.bfloat16, tokens=32):
    weights, ids = torch.randn(tokens, 4).softmax(1).topk(2)
    w1, w2 = (torch.randn(4, *shape).to(dtype) / 8 for shape in ((64, 64), (64, 32)))
    x = torch.randn(tokens, 64).to(dtype)
    return {"hidden_states": x, "w1": w1, "w2": w2, "topk_weights": weights, "topk_ids": ids}


def test_the_reference_of_numpy_arrays_is_the_plain_formula():
    given = {name: each.numpy() for name, each in layer(torch.float32).items()}
    x, w1, w2, weights = (given[name].astype(float) for name in ("hidden_states", "w1", "w2", "topk_weights"))
    gate, up = np.split(np.einsum("th,tknh->tkn", x, w1[given["topk_ids"]]), 2, 2)
    expected = np.einsum("tk,tkn,tkhn->th", weights, gate / (1 + np.exp(-gate)) * up, w2[given["topk_ids"]])
    got = reference_of(**given)
    assert (type(got), got.dtype) == (np.ndarray, np.float64)
    np.testing.assert_allclose(got, expected, atol=1e-12)
    assert_output(expected.astype(np.float32), **given)
    with pytest.raises(AssertionError, match="routed_scaling_factor is ignored"):
        assert_output(expected.astype(np.float32), **given, routed_scaling_factor=np.float32(2))


def test_a_cast_within_the_budget_is_read_from_an_output():
    given = layer()
    assert_output(function("minimal")(**given), **given)
    casting = function("minimal", ("* topk_weights[tokens", "* topk_weights.to(dtype)[tokens"))
    with pytest.raises(AssertionError, match="the routing weights are cast to bf16"):
        assert_output(casting(**given), **given)


def test_an_output_of_the_wrong_kind_fails():
    given = layer()
    with pytest.raises(AssertionError, match=r"has dtype torch\.float64"):
        assert_output(reference_of(**given), **given)


def test_a_router_passes_in_any_order_and_fails_on_other_experts():
    given = {"router_logits": torch.randn(9, 8, requires_grad=True), "top_k": 3, "renormalize": True}
    weights, ids = reference_of(**given)
    assert_output((weights.float().flip(1), ids.flip(1)), **given)
    with pytest.raises(AssertionError, match="not the top k"):
        assert_output((weights.float(), (ids + 1) % 8), **given)


@pytest.mark.parametrize(("name", "file"), [("fp8", "correct.py"), *((each, "stages.py") for each in STAGES)])
def test_a_hunts_own_inputs_give_its_reference_and_pass(name, file):
    target = function(name, file=file)
    for case in Judge(target).cases(10):
        given = inputs(case, target)
        torch.testing.assert_close(reference_of(**given), reference(case), rtol=0, atol=0, equal_nan=True)
        if Judge(target)(case).outcome == "passed":
            assert_output(target(**given), **given)


GEMM = {"x": torch.ones(3, 4), "w": torch.ones(2, 5, 4), "group_sizes": torch.tensor([1, 2])}
INT4 = GEMM | {"w": torch.ones(2, 5, 2, dtype=torch.uint8), "weight_bits": 4, "w_scale": torch.ones(2, 5, 1)}
IDS = {"topk_ids": torch.tensor([[0, 3]]), "num_experts": 4, "block_size": 4}


@pytest.mark.parametrize(
    ("given", "words"),
    [
        (GEMM | {"x": np.ones((3, 4))}, "x is float64"),
        (GEMM | {"x": [[1.0]]}, "x is a list"),
        (GEMM | {"group_sizes": torch.tensor([1, 1])}, "add up to the 3 rows"),
        (GEMM | {"group_sizes": torch.tensor([3])}, r"group_sizes has shape \[1\], not \[2\]"),
        (GEMM | {"w": torch.ones(2, 4, 5)}, "the 4 columns of x"),
        (GEMM | {"w": GEMM["w"].to(torch.float8_e4m3fn)}, "w_scale goes with"),
        (GEMM | {"x": GEMM["x"] / 0}, "x holds NaN or inf"),
        (GEMM | {"bais": torch.ones(2, 5)}, "nearest to a grouped_gemm.*bias"),
        (GEMM | {"w": torch.ones(2, 0, 4)}, "only its first axis may be empty"),
        (GEMM | {"block_shape": 128}, r"block_shape must be \[rows, columns\]"),
        (INT4 | {"w": INT4["w"].char()}, "are uint8; w is torch.int8"),
        (INT4 | {"w_zp": INT4["w"]}, r"w_zp has shape \[2, 5, 2\], and w_scale \[2, 5, 1\]"),
        (INT4 | {"group_size": 2, "w_scale": torch.ones(2, 1, 1)}, r"should end in \[5, 2\]"),
        (IDS | {"num_experts": 3}, "the id of an expert"),
        (IDS | {"block_size": 0}, "block_size"),
        (IDS | {"expert_map": torch.tensor([0, -5, 1, 2])}, "expert_map must hold"),
        ({"expert_outputs": torch.ones(1, 2, 4) / 0, "topk_weights": torch.ones(1, 2)}, "holds NaN or inf"),
        ({"gate_up": torch.ones(2, 4), "activation": "gelu", "swiglu_beta": 1.0}, "needs silu, not gelu"),
        ({"gate_up": torch.ones(2, 3)}, "odd number"),
        ({"gate_up": torch.ones(2, 4), "activation": "swish"}, "swish"),
        ({"x": torch.ones(2, 24), "quant_group_size": 16}, "does not divide"),
        ({"router_logits": torch.ones(2, 3), "top_k": 4}, "top_k is at most experts"),
        (layer() | {"w2": torch.ones(4, 32, 64)}, "w1 has shape|w2"),
        (layer() | {"w1_bias": 1.0}, "w1_bias must be a tensor"),
        ({}, "no op"),
    ],
)
def test_inputs_for_which_no_answer_is_right_are_refused(given, words):
    with pytest.raises(InvalidInput, match=words):
        reference_of(**given)
