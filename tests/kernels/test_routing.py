"""The top-k and the sort, each by itself."""

from typing import get_args

import pytest
import torch
import triton

from moehunt.cases.spec import GroupScore, Routing, Score
from moehunt.kernels.launch import gpu_info
from moehunt.kernels.routing.router import route
from moehunt.kernels.routing.sort import sort
from moehunt.kernels.routing.top_k import GROUP_SCORES, SCORES
from moehunt.kernels.tiles import Tiling

from . import twin
from .twin import DEVICE

ULP = 2.0**-23


def assert_lists_every_slot_once(metadata, ids, experts):
    slot_of_row = metadata.slot_of_row.tolist()
    named = sorted(
        (expert, slot) for slot, expert in enumerate(ids.flatten().tolist()) if 0 <= expert < experts
    )
    for block_m, schedule in metadata.schedules.items():
        (tiles, used, *_), *rows = schedule.tolist()
        listed = [
            (expert, slot) for expert, first, count, _ in rows[:tiles] for slot in slot_of_row[first:][:count]
        ]
        assert (sorted(listed) if len(ids) == 1 else listed) == named  # one token needs no sort
        assert all(0 < count <= block_m for _, _, count, _ in rows[:tiles])
        row_of_slot = {slot: sorted_row for sorted_row, slot in enumerate(slot_of_row[:used])}
        assert metadata.row_of_slot.tolist() == [row_of_slot.get(slot, -1) for slot in range(metadata.slots)]


def routed(logits, routing, bias=None):
    bias = None if bias is None else bias.to(DEVICE)
    metadata = route(logits.to(DEVICE), routing, bias, None, Tiling(gpu_info(DEVICE)))
    assert_lists_every_slot_once(metadata, metadata.experts.view(len(logits), -1), logits.shape[1])
    return metadata.weights.view(len(logits), -1).cpu(), metadata.experts.view(len(logits), -1).cpu()


def assert_routes_like_twin(logits, routing, bias=None):
    weights, ids = routed(logits, routing, bias)
    expected_weights, expected_ids = twin.route(logits, routing, bias)
    assert ids.tolist() == expected_ids.tolist()
    torch.testing.assert_close(weights.double(), expected_weights, rtol=8 * ULP, atol=1e-37)


@pytest.mark.parametrize("score", get_args(Score))
@pytest.mark.parametrize(("spread", "centre"), [(2, 0), (25, 0), (3, -65)])
def test_scores_are_accurate_in_their_tails(score, spread, centre):
    logits = (torch.randn(9, 37) * spread + centre).bfloat16()
    assert_routes_like_twin(logits, Routing(top_k=5, score=score, jitter=0.1))


def test_the_argument_check_accepts_every_score():
    assert (set(SCORES), set(GROUP_SCORES)) == (set(get_args(Score)), set(get_args(GroupScore)))


@pytest.mark.parametrize(
    "unknown", [{"score": "tanh"}, {"group_score": "mean", "groups": 2, "kept_groups": 1}]
)
def test_the_kernel_itself_refuses_an_unknown_score(unknown):
    with pytest.raises(triton.TritonError):
        routed(torch.randn(2, 4), Routing(top_k=2, **unknown))


def test_sqrt_softplus_survives_where_softplus_underflows():
    assert_routes_like_twin(torch.randn(3, 8) - 150, Routing(top_k=2, score="sqrtsoftplus", renormalize=True))


@pytest.mark.parametrize("group_score", get_args(GroupScore))
@pytest.mark.parametrize(("experts", "groups", "kept"), [(35, 7, 3), (24, 12, 2), (256, 8, 4), (1024, 2, 1)])
@pytest.mark.parametrize("bias_centre", [None, -5])
def test_groups(group_score, experts, groups, kept, bias_centre):
    bias = None if bias_centre is None else torch.randn(experts) + bias_centre
    routing = Routing(
        top_k=4, score="sigmoid", renormalize=True, groups=groups, kept_groups=kept, group_score=group_score
    )
    assert_routes_like_twin(torch.randn(5, experts), routing, bias)


def test_ties_go_to_the_lowest_index():
    _, ids = routed(torch.tensor([[-0.0, 1, 0, 1, 0, -1]]), Routing(top_k=4))
    assert ids.tolist() == [[1, 3, 0, 2]]


@pytest.mark.parametrize("renormalize", [False, True])
@pytest.mark.parametrize(("score", "nans"), [("softmax", 1), ("sigmoid", 4), ("topk_softmax", 3)])
def test_a_nan_logit_that_counts_shows_in_the_weights(score, nans, renormalize):
    logits = torch.randn(2, 4)
    logits[0, :nans] = torch.nan
    weights, _ = routed(logits, Routing(top_k=2, score=score, renormalize=renormalize))
    assert weights.isnan().any(1).tolist() == [True, False]


def test_renormalizing_scores_that_all_underflow_is_finite():
    weights, _ = routed(torch.full((1, 4), -300.0), Routing(top_k=2, score="sigmoid", renormalize=True))
    assert weights.isfinite().all()


@pytest.mark.parametrize("poison", [torch.nan, torch.inf, -torch.inf])
def test_a_poisoned_row_gets_distinct_ids_and_spares_the_others(poison):
    routing = Routing(top_k=4, groups=3, kept_groups=2, group_score="top2")
    logits, bias = torch.randn(3, 6), torch.randn(6)
    clean, _ = routed(logits, routing, bias)
    logits[1] = poison
    weights, ids = routed(logits, routing, bias)
    assert ids[1].tolist() == [0, 1, 2, 3]
    assert torch.equal(weights[::2], clean[::2])


@pytest.mark.parametrize(
    ("tokens", "experts", "tile"), [(1, 1, None), (70, 5, "thin"), (40, 1024, None), (1500, 3, "wide")]
)
def test_the_tile_schedule_lists_every_slot_once_under_its_expert(tokens, experts, tile):
    ids = torch.randint(-1, experts + 1, (tokens, 3), device=DEVICE)
    metadata = sort(
        torch.ones(ids.shape, device=DEVICE), ids, 1.0, None, experts, Tiling(gpu_info(DEVICE), tile)
    )
    assert_lists_every_slot_once(metadata, ids, experts)


@pytest.mark.parametrize(("tokens", "experts"), [(1, 9), (2, 33), (4500, 5)])
def test_the_router_counts_for_the_sort(tokens, experts):
    logits = torch.randn(tokens, experts, device=DEVICE)
    metadata = route(
        logits, Routing(top_k=3), None, None, Tiling(gpu_info(DEVICE), "wide", tokens, loop="8bit_block")
    )
    assert len(metadata.schedules) == min(tokens, 2)
    assert_lists_every_slot_once(metadata, logits.topk(3).indices, experts)
