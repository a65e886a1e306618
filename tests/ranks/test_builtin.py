"""The built-in layer on a process group."""

import pytest
import torch

from moehunt.cases.errors import InvalidInput
from moehunt.harness.adapters.builtin.ranks import ENTRIES
from moehunt.kernels.moe import fused_moe

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="ranks on a GPU need a worker")
SIZES = {"tokens": 5, "hidden": 16, "intermediate": 16}
GATED = {"shared_experts": 1, "shared_gate": True}


@pytest.fixture(scope="module")
def judge(ranks):
    return ranks(*ENTRIES)


@pytest.mark.parametrize(
    ("function", "fields"),
    [
        (0, {"rank_tokens": "uneven", "empty_slots": True, "routed_scaling_factor": 2.5, "dtype": "bf16"}),
        (
            0,
            {
                "rank_tokens": "last_only",
                "rank_load": "first_only",
                "routing": "logits",
                "backward": True,
                **GATED,
            },
        ),
        # The rank without rows has saved nothing else, and must recompute the layer all the same.
        (
            0,
            {
                "rank_tokens": "first_empty",
                "rank_load": "first_idle",
                "backward": True,
                "grad_schedule": "checkpoint",
            },
        ),
        (1, {"rank_tokens": "uneven", "family": "qwen2_moe", "routing": "router", **GATED}),
    ],
)
def test_it_is_right_on_two_ranks(judge, function, fields):
    verdict = judge(function, **SIZES, **fields)
    assert verdict.outcome == "passed", verdict


def test_a_process_group_must_be_one():
    x, w1, w2 = torch.zeros(1, 4), torch.zeros(1, 8, 4), torch.zeros(1, 4, 4)
    with pytest.raises(InvalidInput, match=r"process_group must be a .*ProcessGroup, not str"):
        fused_moe(x, w1, w2, router_logits=x[:, :1], top_k=1, process_group="ep")
