"""`fused_moe` against the float64 PyTorch version in twin.py."""

from typing import get_args

import pytest
import torch

from moehunt.cases.spec import Activation, ActivationKind, Routing
from moehunt.kernels.moe import fused_moe
from moehunt.kernels.tiles import TILE_NAMES

from . import twin
from .twin import DEVICE, assert_close


def normal(*shape, dtype=torch.float32, scale=1.0):
    return (torch.randn(shape, device=DEVICE) * scale).to(dtype)


def layer(tokens=9, experts=3, hidden=48, width=32, dtype=torch.float32, gated=True):
    w1 = normal(experts, 2 * width if gated else width, hidden, dtype=dtype, scale=hidden**-0.5)
    w2 = normal(experts, hidden, width, dtype=dtype, scale=width**-0.5)
    return normal(tokens, hidden, dtype=dtype), w1, w2, normal(tokens, experts)


def expected(x, w1, w2, logits, top_k=2):
    return twin.mix(
        x, *twin.route(logits, Routing(top_k=top_k)), lambda e, rows: twin.mlp(rows, w1[e], w2[e])
    )


@pytest.mark.parametrize("tile", [None, *TILE_NAMES])
@pytest.mark.parametrize(
    ("dtype", "sizes"),
    [
        (torch.bfloat16, (140, 2, 144, 144)),
        (torch.float16, (35, 3, 67, 33)),
        (torch.float32, (35, 3, 80, 48)),
    ],
)
def test_tiles(tile, dtype, sizes):
    x, w1, w2, logits = layer(*sizes, dtype=dtype)
    out = fused_moe(x, w1, w2, router_logits=logits, top_k=2, tile=tile)
    assert out.dtype == dtype
    assert_close(out, expected(x, w1, w2, logits))


@pytest.mark.parametrize(
    "activation",
    [
        Activation(kind="gelu", limit=0.5),
        Activation(kind="gelu_tanh"),
        Activation(kind="relu2"),
        Activation(limit=1.0, alpha=1.702, beta=1.0),
    ],
    ids=lambda activation: activation.kind,
)
@pytest.mark.parametrize("on_input", [False, True])
def test_activations_biases_and_the_shared_expert(activation, on_input):
    x, w1, w2, logits = layer(gated=activation.gated)
    _, (shared_w1,), (shared_w2,), _ = layer(experts=1, width=16, gated=activation.gated)
    b1, b2, gate = normal(*w1.shape[:2]), normal(*w2.shape[:2]), normal(48, scale=0.2)
    out = fused_moe(
        x,
        w1,
        w2,
        router_logits=logits,
        top_k=2,
        routed_scaling_factor=2.5,
        apply_router_weight_on_input=on_input,
        activation=activation.kind,
        swiglu_limit=activation.limit,
        swiglu_alpha=activation.alpha,
        swiglu_beta=activation.beta,
        w1_bias=b1,
        w2_bias=b2,
        shared_w1=shared_w1,
        shared_w2=shared_w2,
        shared_gate=gate,
    )
    weights, ids = twin.route(logits, Routing(top_k=2))
    routed = twin.mix(
        x,
        2.5 * weights,
        ids,
        lambda e, rows: twin.mlp(rows, w1[e], w2[e], activation, b1[e], b2[e]),
        on_input,
    )
    assert_close(out, routed + (x @ gate).sigmoid()[:, None] * twin.mlp(x, shared_w1, shared_w2, activation))


@pytest.mark.parametrize("kind", get_args(ActivationKind))
def test_every_activation_is_implemented(kind):
    activation = Activation(kind=kind)
    x, w1, w2, logits = layer(tokens=2, gated=activation.gated)
    out = fused_moe(x, w1, w2, router_logits=logits, top_k=2, activation=kind)
    routing = twin.route(logits, Routing(top_k=2))
    assert_close(out, twin.mix(x, *routing, lambda e, rows: twin.mlp(rows, w1[e], w2[e], activation)))


def test_given_routing_with_empty_and_repeated_slots():
    x, w1, w2, _ = layer(tokens=3)
    ids = torch.tensor([[2, 2], [-1, 0], [-1, -1]], device=DEVICE)
    weights = normal(3, 2, dtype=torch.bfloat16).masked_fill(ids < 0, torch.nan)
    out = fused_moe(x, w1, w2, topk_weights=weights, topk_ids=ids, routed_scaling_factor=3.0)
    assert_close(out, 3 * twin.mix(x, weights, ids, lambda e, rows: twin.mlp(rows, w1[e], w2[e])))


def test_routing_function():
    x, w1, w2, logits = layer()
    out = fused_moe(
        x, w1, w2, router_logits=logits, top_k=2, routing_function=lambda z, k: z.softmax(1).topk(k)
    )
    assert_close(out, expected(x, w1, w2, logits))


def test_expert_maps_add_up_to_the_layer():
    x, w1, w2, logits = layer()
    total = 0
    for local in ([2, 0], [], [1]):
        mapping = [local.index(e) if e in local else -1 for e in range(3)]
        mapping = torch.tensor(mapping, dtype=torch.int32, device=DEVICE)
        total += fused_moe(x, w1[local], w2[local], router_logits=logits, top_k=2, expert_map=mapping)
    assert_close(total, expected(x, w1, w2, logits))


@pytest.mark.parametrize("view", [lambda t: t[:, 1:], lambda t: t[:, 1:].T.contiguous().T])
def test_padded_and_transposed_rows(view):
    x, w1, w2, logits = layer(dtype=torch.float16)
    padded = [view(torch.nn.functional.pad(t, (1, 0), value=torch.nan)) for t in (x, logits)]
    out = fused_moe(padded[0], w1, w2, router_logits=padded[1], top_k=2, out_dtype=torch.float32)
    assert out.dtype == torch.float32
    assert_close(out, expected(x, w1, w2, logits), twin.TOLERANCE[torch.float16])


def test_no_tokens():
    x, w1, w2, logits = layer(tokens=0)
    assert fused_moe(x, w1, w2, router_logits=logits, top_k=2).shape == (0, 48)


def test_a_nan_token_spares_the_others():
    x, w1, w2, logits = layer()
    clean = fused_moe(x, w1, w2, router_logits=logits, top_k=2)
    x[0] = logits[0] = torch.nan
    assert torch.equal(fused_moe(x, w1, w2, router_logits=logits, top_k=2)[1:], clean[1:])


@pytest.mark.parametrize(
    ("kind", "span", "options"),
    [
        ("fp8_static", (256, 128), {}),
        ("fp8_token", (1, 128), {}),
        ("fp8_token", (256, 128), {"per_act_token": True}),
        ("fp8_group", (64, 64), {"block_shape": [64, 64]}),
        ("fp8_group", (32, 32), {"block_shape": [32, 32]}),
        ("int8_static", (1, 128), {}),
        ("int8_token", (1, 128), {}),
    ],
)
def test_w8a8(kind, span, options):
    x, w1, w2, logits = layer(hidden=128, width=128)
    x[0] = 0
    codes, scales, exact = [], [], []
    for w in (w1, w2):
        scale = torch.rand(3, -(-w.shape[1] // span[0]), 128 // span[1], device=DEVICE) / 200 + 0.005
        spread = scale.repeat_interleave(span[0], 1).repeat_interleave(span[1], 2)[:, : w.shape[1]]
        codes.append((w / spread).to(torch.int8 if kind.startswith("int8") else torch.float8_e4m3fn))
        scales.append(scale)
        exact.append(codes[-1].double() * spread)
    static = 1 / 32 if kind.endswith("static") else None
    if static:
        options = dict.fromkeys(("a1_scale", "a2_scale"), torch.tensor(static, device=DEVICE))
    out = fused_moe(
        x, *codes, router_logits=logits, top_k=2, w1_scale=scales[0], w2_scale=scales[1], **options
    )

    def expert(e, rows):
        return twin.mlp(
            rows, exact[0][e], exact[1][e], quantize=lambda v: twin.fake_quantize(v, kind, span[1], static)
        )

    # A value on a rounding boundary may go either way. test_quantize.py holds the rounding itself.
    assert_close(out, twin.mix(x, *twin.route(logits, Routing(top_k=2)), expert), 2e-2)


@pytest.mark.gpu
@pytest.mark.skipif(DEVICE.type == "cpu", reason="needs a GPU")
def test_a_cuda_graph_replays_the_eager_result():
    x, w1, w2, logits = layer(dtype=torch.bfloat16)
    fused_moe(x, w1, w2, router_logits=logits, top_k=2)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = fused_moe(x, w1, w2, router_logits=logits, top_k=2)
    logits.neg_()
    graph.replay()
    assert torch.equal(out, fused_moe(x, w1, w2, router_logits=logits, top_k=2))
