"""Bad arguments are refused with their cause."""

import inspect
import os
import subprocess
import sys

import pytest
import torch

from moehunt.cases.errors import InvalidInput
from moehunt.cases.fields import PASSED
from moehunt.kernels.moe import fused_moe, load
from moehunt.kernels.weights.loader import from_stored
from moehunt.kernels.weights.sharding import Shard

from .packed import RandomLayer
from .twin import DEVICE


def ones(*shape, dtype=torch.float32):
    return torch.ones(shape, device=DEVICE).to(dtype)


GOOD = {
    "hidden_states": ones(2, 8),
    "w1": ones(4, 6, 8),
    "w2": ones(4, 8, 3),
    "router_logits": ones(2, 4),
    "top_k": 2,
}
GIVEN = {"router_logits": None, "topk_weights": ones(2, 2), "topk_ids": ones(2, 2, dtype=torch.int32)}
FP8 = {name: GOOD[name].to(torch.float8_e4m3fn) for name in ("w1", "w2")}
SCALES = {"w1_scale": ones(4, 1, 1), "w2_scale": ones(4, 1, 1)}


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"hidden_states": ones(1, 2, 8)}, r"hidden_states has shape \[1, 2, 8\]"),
        ({"hidden_states": ones(2, 8, dtype=torch.float64)}, "hidden_states is torch.float64"),
        ({"w1": None}, "w1 must be a tensor"),
        ({"w1": ones(4, 3, 8)}, r"w1 has shape \[4, 3, 8\], not \[4, 6, 8\]"),
        ({"w1": ones(4, 8, 6).mT}, "w1 must be contiguous"),
        ({"w2": ones(4, 8, 3, dtype=torch.float16)}, "w2 is torch.float16"),
        ({"w1_bias": ones(4, 3)}, "w1_bias has shape"),
        ({"top_k": 5}, "top_k is 5"),
        ({"top_k": "two"}, "top_k"),
        ({"top_k": None}, "give router_logits and top_k"),
        ({"router_logits": ones(2, 5)}, "router_logits has shape"),
        ({"scoring_func": "sigmod"}, "did you mean 'sigmoid'"),
        ({"activation": "swish"}, "unknown activation"),
        ({"activation": "relu2", "swiglu_limit": 7.0}, "relu2 has no gate"),
        ({"swiglu_limit": 0.0}, "must be positive"),
        ({"num_expert_group": 2}, "together"),
        ({"num_expert_group": 3, "topk_group": 1}, "does not divide"),
        ({"num_expert_group": 4, "topk_group": 1}, "kept groups hold 1"),
        ({"scoring_func": "sparsemixer", "e_score_correction_bias": ones(4)}, "no selection bias"),
        (GIVEN | {"topk_weights": None}, "together"),
        (GIVEN | {"topk_ids": ones(2, 2)}, "topk_ids is torch.float32"),
        (GIVEN | {"top_k": 3}, "topk_ids has 2 columns"),
        (GIVEN | {"router_logits": ones(2, 4)}, "no use for router_logits"),
        ({"expert_map": ones(4, dtype=torch.int64)}, "expert_map is torch.int64"),
        ({"shared_w1": ones(6, 8)}, "together"),
        ({"shared_gate": ones(8)}, "needs shared_w1"),
        (SCALES, "need e4m3 or int8 weights"),
        (FP8, "needs w1_scale"),
        (FP8 | SCALES | {"block_shape": [2, 2]}, r"w1_scale has shape \[4, 1, 1\], not \[4, 3, 4\]"),
        (FP8 | SCALES | {"a1_scale": ones(), "per_act_token": True}, "contradicts"),
        ({"out_dtype": torch.int8}, "out_dtype is torch.int8"),
        ({"tile": "huge"}, "unknown tile"),
    ],
)
def test_fused_moe(changes, cause):
    with pytest.raises(InvalidInput, match=cause):
        fused_moe(**GOOD | changes)


def test_too_many_experts_are_not_implemented():
    with pytest.raises(NotImplementedError, match="1025 experts"):
        fused_moe(ones(1, 1), ones(1025, 2, 1), ones(1025, 1, 1), router_logits=ones(1, 1025), top_k=1)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"dtype": "bf16"}, "must be a torch.dtype"),
        ({"device": "gpu"}, "not a device"),
        ({"tp_rank": 2, "tp_size": 2}, "tp_rank is 2"),
        ({"ep_size": 0}, "ep_size 0"),
        ({"tile": "huge"}, "unknown tile"),
    ],
)
def test_load(changes, cause, tmp_path):
    with pytest.raises(InvalidInput, match=cause):
        load(tmp_path, 0, **{"device": DEVICE, "dtype": torch.float32} | changes)


def test_forward():
    module = from_stored(RandomLayer().stored, DEVICE, torch.float32, Shard())
    with pytest.raises(InvalidInput, match=r"hidden_states is torch\.float16"):
        module(ones(1, 96, dtype=torch.float16))
    with pytest.raises(InvalidInput, match="router_logits has shape"):
        module(ones(1, 96), router_logits=ones(1, 4))
    with pytest.raises(InvalidInput, match="was cast"):
        module.half()(ones(1, 96, dtype=torch.float16))


def test_the_tables_need_no_triton_and_cpu_tensors_need_the_interpreter():
    script = """
import sys, torch, moehunt.kernels.api.dispatch, moehunt.kernels.tiles
assert "triton" not in sys.modules
from moehunt.kernels.moe import fused_moe
one = torch.ones(1, 1)
fused_moe(one, torch.ones(1, 2, 1), one[None], router_logits=one, top_k=1)
"""
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    result = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert "InvalidInput: CPU tensors need Triton's interpreter" in result.stderr


def test_fused_moe_takes_every_scalar_option():
    """Otherwise a hunt of the built-in layer would leave a new option at its default, without a word."""
    only_for_loaders = {"weight_bits"}
    assert set(PASSED) - inspect.signature(fused_moe).parameters.keys() == only_for_loaders
