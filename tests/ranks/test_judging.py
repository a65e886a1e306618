"""The judge on a plain all-to-all layer, right and with one mistake at a time."""

import pytest
from support import function

RETURN = "    return out.to(hidden_states.dtype)"
SHARED = {"shared_experts": 1}


def before_return(line):
    return [(RETURN, f"    {line}\n{RETURN}")]


OWN = "(topk_ids // local == process_group.rank())"
BACKWARD = "return AllToAll.apply(grad, *ctx.back)"
# The edits, the case's fields, and the failure's code.
MISTAKES = [
    (before_return("dist.all_reduce(out)"), {}, "ranks:reduced_twice"),
    (before_return("out = out * size"), {"ep_size": 4}, "ranks:scaled"),
    (before_return("out = out / size"), {}, "ranks:averaged"),
    ([("out = out + mlp(", "out = size * out + mlp(")], SHARED, "ranks:routed_scaled"),
    ([("out = out + mlp(", "out = out + size * mlp(")], SHARED, "ranks:shared_scaled"),
    ([("topk_weights.float()", f"(topk_weights * {OWN})")], {"rank_tokens": "uneven"}, "ranks:not_reduced"),
    ([("topk_weights.float()", "(topk_weights * (topk_ids >= local))")], {}, "ranks:first_missing"),
    (before_return("dist.broadcast(out, 0)"), {}, "ranks:other_rows"),
    (before_return("out = out[: len(out) - process_group.rank()]"), {}, "output:shape"),
    (before_return("hidden_states.mul_(1 + process_group.rank())"), {}, "inputs:hidden_states"),
    (before_return("out = out + torch.empty_like(out) * process_group.rank()"), {}, "repeat"),
    (
        [
            ("def mlp(", "BUFFER = torch.zeros(8, 32)\n\n\ndef mlp("),
            *before_return("out = BUFFER.copy_(out)"),
        ],
        {"two_layers": True},
        "budget",
    ),
    (
        [("groups, w1, w2,", "groups, w1 * size - w1.detach() * (size - 1), w2,")],
        {"backward": True},
        "gradient:ranks_scaled:w1",
    ),
    (
        [("topk_weights.float()", f"topk_weights.where({OWN}, topk_weights.detach())")],
        {"backward": True},
        "gradient:ranks_not_reduced:topk_weights",
    ),
    (
        before_return(
            "shared_w2.register_hook(lambda grad: (dist.all_reduce(grad := grad.clone()), grad / size)[1])"
        ),
        {"backward": True, **SHARED},
        "budget",
    ),
]


@pytest.fixture(scope="module")
def judge(ranks):
    others = (function(name, file="all_to_all.py") for name in ("moe", "builder", "loader"))
    return ranks(*(edits for edits, _, _ in MISTAKES), *others)


@pytest.mark.parametrize("index", range(len(MISTAKES)), ids=[code for _, _, code in MISTAKES])
def test_a_mistake_is_caught_and_named(judge, index):
    _, fields, code = MISTAKES[index]
    failure = judge(index, **fields).failure
    assert failure.code == code, failure
    assert "rank" in failure.evidence or code == "repeat"
    assert judge(len(MISTAKES), **fields).outcome == "passed"


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        (
            0,
            {
                "rank_tokens": "first_empty",
                "rank_load": "last_idle",
                "dtype": "bf16",
                "row_padding": 3,
                **SHARED,
            },
        ),
        (0, {"tokens": 0}),
        (1, {"rank_tokens": "last_only", "rank_load": "first_only", "two_layers": True}),
        (2, {"family": "qwen3_moe", "rank_tokens": "uneven"}),
    ],
)
def test_a_function_a_builder_and_a_loader_pass(judge, kind, fields, backward):
    verdict = judge(len(MISTAKES) + kind, **fields, backward=backward)
    assert verdict.outcome == "passed", verdict
