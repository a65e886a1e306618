"""Which targets get a process group, and how a case falls on its ranks."""

from itertools import islice

import pytest
from support import SMALL

from moehunt.cases.errors import InvalidInput
from moehunt.cases.fields import OPTIONS
from moehunt.cases.ranks import chosen_experts, tokens_by_rank
from moehunt.cases.search.strategies import draw_partial_cases
from moehunt.cases.tensors.generate import generate
from moehunt.harness.execute.ranks.rendezvous import placement
from moehunt.harness.targets.signature import read_signature

LAYER = "hidden_states, w1, w2, topk_weights, topk_ids"
LOADER = "checkpoint, ep_rank=0, ep_size=1"


def signature(parameters, **supports):
    names = {}
    exec(f"def target({parameters}): ...", names)
    names["target"].supports = supports
    return read_signature(names["target"], gpu=False)


@pytest.mark.parametrize(
    ("parameters", "supports", "has_group"),
    [
        (f"{LAYER}, process_group", {}, True),
        (f"{LAYER}, process_group=None", {}, False),
        (f"{LAYER}, process_group=None", {"process_group": True}, True),
        (f"{LAYER}, process_group=None", {"ep_size": [2, 6]}, True),
        (f"{LAYER}, process_group", {"knobs": {"process_group": ["a", "b"]}}, False),
        ("checkpoint, process_group", {}, True),
        (f"{LOADER}, process_group=None", {"ep_size": [1, 2]}, False),
    ],
)
def test_a_default_is_kept_unless_supports_asks_for_ranks(parameters, supports, has_group):
    read = signature(parameters, **supports)
    assert read.has_group == has_group
    space = read.space()
    cases = list(filter(None, map(space.nearest_valid, islice(draw_partial_cases(space, 0), 5))))
    assert {case.rank_tokens is not None for case in cases} == {has_group}


@pytest.mark.parametrize(
    ("parameters", "supports", "words"),
    [
        (LAYER, {"process_group": True}, "must name process_group"),
        (f"{LAYER}, process_group=None", {"rank_tokens": "equal"}, "without a default"),
        (f"{LAYER}, process_group", {"ep_size": [2, 9]}, "ep_size=9.*2 to 8 ranks"),
        (f"{LAYER}, process_group", {"claims": ["compile"]}, "compile.*process group"),
        ("router_logits, top_k, process_group", {}, "only a layer"),
        ("checkpoint, process_group", {"tp_size": 2}, "tp_size"),
    ],
)
def test_what_no_group_can_do_is_refused_by_name(parameters, supports, words):
    with pytest.raises(InvalidInput, match=words):
        signature(parameters, **supports)


def test_any_size_from_2_to_8_can_be_asked_for():
    space = signature(f"{LAYER}, process_group").space()
    assert space.options["ep_size"] == (2, 3, 4, 8)
    assert space.narrowed({"ep_size": (7,)}).nearest_valid({}).ep_size == 7


def test_the_tokens_of_each_rank_never_change():
    counts = {
        kind: tokens_by_rank(SMALL.replace(tokens=12, ep_size=3, rank_tokens=kind))
        for kind in OPTIONS["rank_tokens"][1:]
    }
    assert counts == {
        "equal": (4, 4, 4),
        "uneven": (2, 4, 6),
        "first_empty": (0, 6, 6),
        "last_empty": (6, 6, 0),
        "last_only": (0, 0, 12),
    }


@pytest.mark.parametrize(
    ("load", "ranks"),
    [("first_idle", {1, 2}), ("last_idle", {0, 1}), ("first_only", {0}), ("last_only", {2})],
)
def test_only_the_loaded_ranks_receive_tokens(load, ranks):
    case = SMALL.replace(experts=6, ep_size=3, rank_tokens="uneven", rank_load=load, logit_values="huge")
    chosen = generate(case).router_logits.topk(2).indices
    assert (
        set((chosen // 2).flatten().tolist()) == ranks == {each // 2 for each in chosen_experts(load, 6, 3)}
    )


def test_nccl_needs_a_gpu_for_each_rank():
    assert placement(2, "cuda:1", 4) == ("nccl", ("cuda:0", "cuda:1"))
    assert placement(3, "cuda:1", 2) == ("gloo", ("cuda:1",) * 3)
    assert placement(2, "cpu", 4) == ("gloo", ("cpu",) * 2)
