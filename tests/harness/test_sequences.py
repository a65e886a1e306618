"""Bugs that show from one call to the next, or only on the path for a few tokens."""

import pytest
from support import SMALL, Judge, function

from moehunt.cases.case import Case
from moehunt.cases.errors import InvalidInput
from moehunt.harness.jobs import RoundingQuery
from moehunt.harness.targets.signature import read_signature

GIVEN = SMALL.replace(routing="given")
DECODE = GIVEN.replace(tokens=1, top_k=3, hidden=64, intermediate=64, dtype="bf16")
MINIMAL = function("minimal")


def caching(names, key, claims=()):
    """A layer that keeps its first copy of some arguments for as long as `key` of them stays the same."""
    kept = {}

    def layer(hidden_states, w1, w2, topk_weights, topk_ids):
        given = {
            "hidden_states": hidden_states,
            "w1": w1,
            "w2": w2,
            "topk_weights": topk_weights,
            "topk_ids": topk_ids,
        }
        for name in names:
            given[name] = kept.setdefault((name, key(given[name])), (given[name], given[name].clone()))[1]
        return MINIMAL(**given)

    layer.supports = {"claims": list(claims)}
    return layer


@pytest.mark.parametrize(
    "key", [lambda x: x.shape, lambda x: x.data_ptr(), id], ids=["shape", "address", "object"]
)
@pytest.mark.parametrize(
    "names", [["topk_ids"], ["topk_weights"], ["topk_weights", "topk_ids"], ["hidden_states"]], ids="+".join
)
@pytest.mark.parametrize("tokens", [1, 16])
def test_an_input_that_is_kept_from_the_last_call_is_named(names, key, tokens):
    failure = Judge(caching(names, key))(GIVEN.replace(tokens=tokens, experts=32)).failure
    assert (failure.code, failure.kind, failure.stage) == (
        f"reused:{'+'.join(names)}",
        "stale state",
        "second call",
    )


def test_a_cache_that_sees_the_inputs_change_passes():
    assert Judge(caching(["topk_ids"], lambda x: (id(x), x._version)))(GIVEN).outcome == "passed"


def test_a_loaded_layer_and_a_router_get_a_second_call_too():
    load, route, kept = function("load", file="loader.py"), function("eager", file="routers.py"), []

    def stale_load(checkpoint, layer, device, dtype):
        forward = load(checkpoint, layer, device, dtype, 0, 1)
        return lambda x: (kept.append(forward(x)), kept[0])[1]

    def stale_route(router_logits, top_k):
        return (kept.append(route(router_logits, top_k, "softmax", False, 1.0)), kept[0])[1]

    gptq = {"format": "gptq_v2", "weight_bits": 4, "weight_scales": "group", "group_size": 16}
    loaded = SMALL.replace(routing="router", family="qwen3_moe", dtype="fp16", **gptq)
    assert Judge(stale_load)(loaded).failure.code == "reused:hidden_states"
    kept.clear()
    routed = Case(op="router", tokens=4, experts=8, top_k=2, hidden=1, intermediate=1)
    assert Judge(stale_route)(routed).failure.code == "reused:router_logits"


@pytest.mark.parametrize("key", [id, lambda x: (id(x), x._version)], ids=["object", "version"])
def test_cached_weights_fail_only_if_it_claims_weight_updates(key):
    assert Judge(caching(["w1", "w2"], key))(GIVEN).outcome == "passed"
    claimed = GIVEN.replace(claim="weight_updates")
    assert Judge(caching([], key, ["weight_updates"]))(claimed).outcome == "passed"
    for names, words in ((["w1", "w2"], "of the old weights"), (["w2"], "neither the old nor the new")):
        failure = Judge(caching(names, key, ["weight_updates"]))(claimed).failure
        assert (failure.code, words in failure.summary) == ("claim:weight_updates", True)


def test_a_loader_cannot_claim_weight_updates():
    def load(checkpoint, layer): ...

    load.supports = {"claims": ["weight_updates"]}
    with pytest.raises(InvalidInput, match="a loader owns its weights"):
        read_signature(load, gpu=False)


def test_a_cast_on_the_decode_path_alone_is_found():
    cast = (
        "* topk_weights[tokens",
        "* (topk_weights.to(dtype) if len(topk_ids) == 1 else topk_weights)[tokens",
    )
    assert Judge(MINIMAL)(DECODE).rounding == dict.fromkeys(("gemm1", "product", "weighted_result"), "bf16")
    judge = Judge(function("minimal", cast))
    assert judge(DECODE.replace(tokens=16)).outcome == "passed"
    assert judge(DECODE).failure.code == "rounding:routing"
    assert judge(DECODE, rounding=RoundingQuery(repeat_small=False)).rounding is None
