"""Launch plans: which calls they serve, and that those give the bits of an ordinary call."""

import gc
import threading
import weakref

import pytest
import torch
import triton
import triton.language as tl
from torch.autograd import forward_ad

from moehunt.cases.errors import InvalidInput
from moehunt.cases.scheme import DENSE
from moehunt.harness.judge.poison import NAN, poisoned_allocations
from moehunt.kernels.launch import kernel
from moehunt.kernels.moe import fused_moe
from moehunt.kernels.plans import cache
from moehunt.kernels.plans.plan import Plan
from moehunt.kernels.tiles import Tile, TilePair
from moehunt.kernels.tuning import tile_table
from moehunt.kernels.weights.loader import from_stored
from moehunt.kernels.weights.sharding import Shard

from .packed import RandomLayer, scheme
from .twin import DEVICE

FORMATS = {
    "bf16": DENSE,
    "fp8-block": scheme("fp8", 8, "block", 128, inputs="fp8_group", input_group=128),
    "fp8-channel": scheme("fp8", 8, "channel", inputs="fp8_token"),
    "gptq": scheme("gptq", 4, size=128),
}


@pytest.fixture
def replays(monkeypatch):
    """The plans that have been replayed, from an empty cache."""
    cache._entry.cache_clear()
    replayed, replay = [], Plan.replay
    monkeypatch.setattr(Plan, "replay", lambda plan, *others: replayed.append(plan) or replay(plan, *others))
    return replayed


def unplanned(function, *args, **kwargs):
    with tile_table.override_tiles(lambda *_: None):  # no table has these small layers
        return function(*args, **kwargs)


def warm(function, *args, **kwargs):
    """The first call runs as it is, and the second is recorded."""
    for _ in range(2):
        function(*args, **kwargs)


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape, device=DEVICE).to(dtype)


def arguments(tokens=1):
    tensors = {
        "hidden_states": (tokens, 32),
        "w1": (2, 32, 32),
        "w2": (2, 32, 16),
        "router_logits": (tokens, 2),
    }
    return {name: randn(*shape) for name, shape in tensors.items()} | {"top_k": 1}


def loaded(form=FORMATS["bf16"], size=32, dtype=torch.float32, tile=None):
    layer = RandomLayer(form, experts=2, hidden=size, intermediate=size)
    return from_stored(layer.stored, DEVICE, dtype, Shard(), tile=tile)


@kernel
def _add(a: tl.tensor, b: tl.tensor, out: tl.tensor) -> None:
    at = tl.arange(0, 4)
    tl.store(out + at, tl.load(a + at) + tl.load(b + at))


def add(a, b, function=_add):
    out = torch.empty(4, device=DEVICE)
    function[(1,)](a, b, out)
    return out


def planned(function, *tensors):
    return cache.run("test", tensors, lambda: function(*tensors))


# On Hopper, "medium" and "wide" have TMA descriptors of weights, of intermediates and of results.
@pytest.mark.parametrize(
    ("tokens", "tile"),
    [(1, None), *(pytest.param(70, each, marks=pytest.mark.gpu) for each in ("medium", "wide"))],
)
@pytest.mark.parametrize("name", FORMATS)
def test_one_layers_plan_gives_another_layer_its_own_bits(name, tokens, tile, replays):
    first, second = (loaded(FORMATS[name], 256, torch.bfloat16, tile) for _ in range(2))
    warm(first, randn(tokens, 256, dtype=torch.bfloat16))
    x = randn(tokens, 256, dtype=torch.bfloat16)
    assert torch.equal(second(x), unplanned(second, x))
    assert len(replays) == 1


def test_the_judges_third_call_is_a_replay_on_poisoned_buffers(replays):
    for call in range(3):
        given = arguments(3)
        with poisoned_allocations(NAN) as allocated:
            out = fused_moe(**given)
        assert len(replays) == (call == 2)
    assert len(allocated) == sum(len(step.allocations) for step in replays[0].steps) > 3
    assert all(each.intact for each in allocated) and torch.equal(out, unplanned(fused_moe, **given))


def test_a_call_that_differs_in_anything_is_not_replayed(replays):
    given = arguments(2)
    warm(fused_moe, **given)
    changes = [
        arguments(3),
        {"hidden_states": randn(2, 48)[:, :32]},
        {"hidden_states": randn(65)[1:].view(2, 32)},
        {"hidden_states": torch._neg_view(given["hidden_states"])},
        {"router_logits": given["router_logits"].half()},
        {"w2_bias": randn(2, 32)},
        {"out_dtype": torch.float16},
        {"routed_scaling_factor": 2.0},
        {"tile": "thin"},
    ]
    for change in changes[:3] + changes[4:]:
        fused_moe(**given | change)
    assert not replays
    negated = fused_moe(**given | changes[3])  # the dispatcher resolves it, and the op's own plan may serve
    assert torch.equal(negated, fused_moe(**given | {"hidden_states": -given["hidden_states"]}))


def test_a_plan_skips_no_error(replays):
    given, layer = arguments(), loaded()
    x = given["hidden_states"]
    warm(fused_moe, **given)
    warm(layer, x)
    for change in ({"top_k": 1.0}, {"top_k": 3}, {"out_dtype": "torch.float32"}):
        for _ in range(3):
            with pytest.raises(InvalidInput):
                fused_moe(**given | change)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        fused_moe(**given | {"hidden_states": forward_ad.make_dual(x, x)})
    with pytest.raises(InvalidInput, match="was cast"):
        layer.half()(x)
    assert not replays


def test_gradients_flow_or_are_refused_after_a_plan_was_made(replays):
    given, layer = arguments(), loaded()
    x = given["hidden_states"].requires_grad_()
    with torch.no_grad():
        warm(fused_moe, **given)
        warm(layer, x)
    assert fused_moe(**given).requires_grad
    with pytest.raises(NotImplementedError, match="no backward pass"):
        layer(x).sum().backward()


def test_replaced_weights_are_used_and_the_old_ones_freed(replays):
    layer, other, x = loaded(), loaded(), randn(1, 32)
    warm(layer, x)
    storages = [weakref.ref(each.untyped_storage()) for each in (x, layer(x), *layer.buffers())]
    gc.disable()  # a reference cycle would hold them until a collection
    try:
        layer.load_state_dict(other.state_dict(), assign=True)
        x = x.clone()
        assert [each() for each in storages] == [None] * len(storages)
    finally:
        gc.enable()
    assert torch.equal(layer(x), unplanned(other, x)) and len(replays) == 2


def test_a_new_tile_table_an_override_and_a_launch_hook_each_get_an_ordinary_call(replays, tmp_path):
    a, asked = randn(4), []
    warm(planned, add, a, a)
    with tile_table.override_tiles(lambda *_: TilePair(*[Tile(16, 16, 32)] * 2)):
        planned(add, a, a)
    triton.knobs.runtime.launch_enter_hook.add(asked.append)
    try:
        planned(add, a, a)
    finally:
        triton.knobs.runtime.launch_enter_hook.remove(asked.append)
    assert not replays
    planned(add, a, a)
    tile_table.add_to_table(tmp_path / "tiles.json", [])
    planned(add, a, a)
    assert len(replays) == 1


def test_inputs_that_shared_memory_when_recorded_need_not_later(replays):
    memory, a, b = randn(12), randn(4), randn(4)
    warm(planned, add, a, a)
    assert torch.equal(planned(add, b, b), b + b) and len(replays) == 1
    assert torch.equal(planned(add, a, b), a + b)
    warm(planned, add, memory[:8], memory[4:8])
    assert torch.equal(planned(add, memory[:8], b), memory[:4] + b) and len(replays) == 1


def test_what_a_plan_cannot_repeat_runs_every_time(replays):
    a, outside = randn(4), randn(4)
    plain = triton.jit(_add.fn)
    for call in [
        lambda x: add(x, x).mul_(2),
        lambda x: add(x, outside),
        lambda x: add(x, x)[:2],
        lambda x: add(x, x) if x[0].item() else x,
        *([lambda x: add(add(x, x, plain), x)] if DEVICE.type == "cuda" else []),
    ]:
        cache._entry.cache_clear()
        warm(planned, call, a)
        assert torch.equal(planned(call, -a), call(-a))
    assert not replays


def test_the_cache_is_bounded(replays):
    a = randn(4)
    for option in range(cache.MAX_ENTRIES + 5):
        cache.run("test", (a, option), lambda: a)
    assert cache._entry.cache_info().currsize == cache.MAX_ENTRIES


def test_another_threads_launches_stay_out_of_a_recording(replays):
    a, b, results = randn(4), randn(4), []

    def interrupted(x, y):
        thread = threading.Thread(target=lambda: results.append(cache.run("other", (b,), lambda: add(b, b))))
        thread.start()
        thread.join()
        return add(x, y)

    warm(planned, interrupted, a, b)
    assert torch.equal(planned(interrupted, b, -b), torch.zeros_like(b))
    assert [len(plan.steps) for plan in replays] == [1] and all(torch.equal(each, b + b) for each in results)


def test_a_compiled_graph_replays_the_ops_own_plan(replays):
    given = arguments()
    compiled = torch.compile(fused_moe, fullgraph=True, backend="eager")
    warm(compiled, **given)
    given = arguments()
    assert torch.equal(compiled(**given), unplanned(fused_moe, **given)) and len(replays) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("earlier_calls", [1, 2], ids=["recorded", "replayed"])
def test_a_cuda_graph_captures_it(earlier_calls, replays):
    layer, x = loaded(FORMATS["gptq"], 256, torch.bfloat16), randn(1, 256, dtype=torch.bfloat16)
    for _ in range(earlier_calls):
        layer(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # on a stream of its own
        out = layer(x)
    x.normal_()
    graph.replay()
    assert torch.equal(out, unplanned(layer, x)) and torch.equal(out, layer(x))
    assert len(replays) == earlier_calls


@pytest.mark.gpu
def test_threads_replay_on_their_own_streams(replays):
    layer = loaded(FORMATS["gptq"], 256, torch.bfloat16)
    inputs = randn(4, 50, 1, 256, dtype=torch.bfloat16)
    expected = torch.stack([unplanned(layer, x) for x in inputs.flatten(0, 1)]).view(inputs.shape)
    outputs = torch.zeros_like(inputs)
    torch.cuda.synchronize()

    def serve(own, results):
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(10**7)  # a launch on another stream would not wait for its input
            results.copy_(torch.stack([layer(x.clone()) for x in own]))

    threads = [threading.Thread(target=serve, args=each) for each in zip(inputs, outputs, strict=True)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    torch.cuda.synchronize()
    assert torch.equal(outputs, expected) and replays


@pytest.mark.gpu
@pytest.mark.parametrize("name", FORMATS)
def test_neither_recording_nor_replaying_raises_the_peak_memory(name, replays):
    layer, x = loaded(FORMATS[name], 256, torch.bfloat16, "wide"), randn(70, 256, dtype=torch.bfloat16)
    peaks = []
    for _ in range(3):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        layer(x)
        peaks.append(torch.cuda.memory_stats()["requested_bytes.all.peak"] - before)
    assert peaks[0] == peaks[1] >= peaks[2] and len(replays) == 1
