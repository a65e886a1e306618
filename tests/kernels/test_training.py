"""The backward pass, against float64 autograd through the layer's plain twin."""

import copy
from typing import get_args

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from moehunt.cases.spec import Activation, ActivationKind, Routing, Score
from moehunt.kernels.moe import TrainableMoE, fused_moe
from moehunt.kernels.training import tiles

from . import twin
from .test_custom_ops import OwnCalls, loaded_module
from .twin import DEVICE, assert_close

EXPERTS, TOP_K, VOCABULARY = 4, 2, 16


def draw(dtype=torch.float32, tokens=7, hidden=24, intermediate=20, gated=True, extras=False, local=EXPERTS):
    rows = 2 * intermediate if gated else intermediate
    shapes = {"hidden_states": (tokens, hidden), "router_logits": (tokens, EXPERTS)}
    shapes |= {"w1": (local, rows, hidden), "w2": (local, hidden, intermediate)}
    if extras:
        shapes |= {"w1_bias": (local, rows), "w2_bias": (local, hidden), "shared_gate": (hidden,)}
        shapes |= {"shared_w1": (rows, hidden), "shared_w2": (hidden, intermediate)}
    sizes = {name: 1 if name in ("hidden_states", "router_logits") else hidden**-0.5 for name in shapes}
    return {
        name: (torch.randn(shape, device=DEVICE) * sizes[name]).to(dtype).requires_grad_()
        for name, shape in shapes.items()
    }


def fused(tensors, routing=Routing(top_k=TOP_K), activation=twin.SILU, **options):  # noqa: B008
    return fused_moe(
        **tensors,
        top_k=routing.top_k,
        scoring_func=routing.score,
        renormalize=routing.renormalize,
        routed_scaling_factor=routing.scale,
        router_jitter_noise=routing.jitter,
        apply_router_weight_on_input=routing.weight_on_input,
        activation=activation.kind,
        swiglu_limit=activation.limit,
        swiglu_alpha=activation.alpha,
        swiglu_beta=activation.beta,
        **options,
    )


def plain(tensors, routing=Routing(top_k=TOP_K), activation=twin.SILU, expert_map=None, **_):  # noqa: B008
    x = tensors["hidden_states"]
    weights, ids = twin.route(tensors["router_logits"], routing)

    def expert(index, rows):
        biases = [tensors[name][index] for name in ("w1_bias", "w2_bias") if name in tensors]
        return twin.mlp(rows, tensors["w1"][index], tensors["w2"][index], activation, *biases)

    ids = ids if expert_map is None else expert_map[ids]
    out = twin.mix(x, weights * routing.scale, ids, expert, routing.weight_on_input)
    if "shared_w1" in tensors:
        shared = twin.mlp(x, tensors["shared_w1"], tensors["shared_w2"], activation)
        out = out + (x @ tensors["shared_gate"]).sigmoid()[:, None] * shared
    return out


def gradients(out, tensors, grad):
    trained = [tensor for tensor in tensors.values() if tensor.requires_grad]
    return out, *torch.autograd.grad(out, trained, grad.to(out.dtype))


def check(tensors, grad=None, **options):
    x = tensors["hidden_states"]
    grad = torch.randn_like(x) if grad is None else grad
    exact = {
        name: each.detach().double().requires_grad_(each.requires_grad) for name, each in tensors.items()
    }
    actual = gradients(fused(tensors, **options), tensors, grad)
    for got, expected in zip(actual, gradients(plain(exact, **options), exact, grad), strict=True):
        assert_close(got, expected, 2 * twin.TOLERANCE[x.dtype])


OPTIONS = [
    ("softmax", False, twin.SILU),
    ("softmax", True, Activation(limit=0.7, alpha=1.702, beta=1.0)),
    ("sigmoid", True, Activation(kind="gelu")),
    ("sqrtsoftplus", False, Activation(kind="gelu_tanh", limit=1.0)),
    ("topk_softmax", False, Activation(kind="relu2")),
    ("sparsemixer", True, twin.SILU),
]


def test_no_score_activation_or_option_is_left_out_below():
    scores, _, activations = zip(*OPTIONS, strict=True)
    assert set(scores) == set(get_args(Score))
    assert {each.kind for each in activations} == set(get_args(ActivationKind))
    assert all(
        len({getattr(each, name) for each in activations}) > 1 for name in Activation.__struct_fields__
    )


@pytest.mark.parametrize(("score", "renormalize", "activation"), OPTIONS)
def test_every_score_and_activation(score, renormalize, activation):
    routing = Routing(top_k=TOP_K, score=score, renormalize=renormalize, scale=2.5, jitter=0.4)
    check(draw(gated=activation.gated), routing=routing, activation=activation)


@pytest.mark.parametrize(("dtype", "on_input"), [(torch.bfloat16, False), (torch.float16, True)])
def test_biases_shared_expert_and_expert_map(dtype, on_input):
    expert_map = torch.tensor([2, -1, 0, -1], dtype=torch.int32, device=DEVICE)  # local expert 1 is idle
    routing = Routing(top_k=TOP_K, weight_on_input=on_input)
    tensors = draw(dtype, hidden=32, intermediate=16, extras=True, local=3)
    with torch.autograd.set_detect_anomaly(True):
        check(tensors, routing=routing, expert_map=expert_map, out_dtype=torch.float32)


@pytest.mark.parametrize(("hidden", "intermediate"), [(272, 16), (16, 272), (70, 35)])
def test_experts_of_several_gpu_tiles(hidden, intermediate):
    check(draw(torch.bfloat16, 290, hidden, intermediate), tile="wide")


def test_wide_experts_copy_their_rows_for_the_weights_gradients(monkeypatch):
    monkeypatch.setattr(tiles, "_PERMUTE_FROM", 16)
    expert_map = torch.tensor([2, -1, 0, -1], dtype=torch.int32, device=DEVICE)  # it leaves rows unwritten
    check(draw(torch.bfloat16, hidden=48, intermediate=16, local=3), expert_map=expert_map, tile="wide")


def test_one_token_with_an_expanded_gradient_and_frozen_experts():
    tensors = draw(tokens=1)
    tensors["w1"].requires_grad_(False), tensors["w2"].requires_grad_(False)
    check(tensors, torch.ones((), device=DEVICE).expand(1, 24))


def test_no_tokens_give_every_weight_a_gradient_of_zeros():
    tensors = draw(tokens=0, extras=True)
    fused(tensors).sum().backward()
    assert all(torch.equal(each.grad, torch.zeros_like(each)) for each in tensors.values())


def test_bits_repeat_and_match_inference():
    tensors = draw(torch.bfloat16, hidden=32, intermediate=16)
    grad = torch.randn_like(tensors["hidden_states"])
    first = gradients(fused(tensors), tensors, grad)
    again = gradients(checkpoint(fused, tensors, use_reentrant=False), tensors, grad)
    assert all(map(torch.equal, first, again))
    with torch.no_grad():
        assert torch.equal(fused(tensors), first[0])


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.gpu)])
def test_one_compiled_module_trains_on_every_token_count(backend):
    module = TrainableMoE(16, 16, EXPERTS, TOP_K, bias=True, renormalize=True, device=DEVICE)
    torch.compiler.reset()  # another backend's compilation of the same code would count as the first
    compiled = torch.compile(module, fullgraph=True, dynamic=True, backend=backend)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for tokens in (3, 5):
            x = torch.randn(2, tokens, 16, device=DEVICE, requires_grad=True)
            tensors, grad = {"x": x, **dict(module.named_parameters())}, torch.randn_like(x)
            actual, expected = (gradients(run(x), tensors, grad) for run in (compiled, module))
            exactly = {} if backend == "inductor" else {"rtol": 0, "atol": 0}  # it fuses the router's sums
            torch.testing.assert_close(actual, expected, **exactly)


def test_each_op_declares_the_shapes_that_it_returns():
    tensors = draw(extras=True)
    with OwnCalls() as recorded:
        fused(tensors, Routing(top_k=TOP_K, weight_on_input=True)).sum().backward()
    calls = dict(recorded.calls)
    assert len(calls) == 11
    for op, arguments in calls.items():
        assert torch.library.opcheck(op, arguments, test_utils="test_faketensor") == {
            "test_faketensor": "SUCCESS"
        }


def test_under_autocast_the_parameters_stay_in_fp32():
    module = TrainableMoE(16, 16, EXPERTS, TOP_K, device=DEVICE)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        out = module(torch.randn(3, 16, device=DEVICE))
    out.sum().backward()
    assert out.dtype == torch.bfloat16
    assert all(each.grad.dtype == torch.float32 and each.grad.any() for each in module.parameters())


def test_the_module_names_a_misspelled_option():
    with pytest.raises(ValueError, match=r"renormalise.*renormalize"):
        TrainableMoE(16, 16, EXPERTS, TOP_K, renormalise=True)


def fp8_function():
    w1, w2 = (
        torch.randn(shape, device=DEVICE).to(torch.float8_e4m3fn) for shape in ((2, 32, 32), (2, 32, 16))
    )
    scale, logits = torch.ones(2, 1, 1, device=DEVICE), torch.randn(3, 2, device=DEVICE)
    return lambda x: fused_moe(x, w1, w2, router_logits=logits, top_k=1, w1_scale=scale, w2_scale=scale)


@pytest.mark.parametrize(("make", "compiled"), [(fp8_function, True), (loaded_module, False)])
def test_quantized_layers_run_forward_and_refuse_backward(make, compiled):
    layer, x = make(), torch.randn(3, 32, device=DEVICE, requires_grad=True)
    out = (torch.compile(layer, fullgraph=True, backend="aot_eager") if compiled else layer)(x)
    assert torch.equal(out, layer(x.detach()))
    with pytest.raises(NotImplementedError, match="no backward pass"):
        out.add_(x).sum().backward()


def test_a_second_derivative_is_refused():
    tensors = draw()
    (grad,) = torch.autograd.grad(fused(tensors).sum(), tensors["hidden_states"], create_graph=True)
    with pytest.raises(NotImplementedError, match="second derivative"):
        grad.sum().backward()


def test_a_forward_mode_derivative_is_refused_and_not_given_as_zeros():
    tensors = {name: each.detach() for name, each in draw().items()}
    x = tensors.pop("hidden_states")
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(lambda each: fused(tensors | {"hidden_states": each}), (x,), (x,))


def stock_model(layers):
    transformers = pytest.importorskip("transformers")
    config = transformers.Qwen3MoeConfig(
        vocab_size=VOCABULARY,
        hidden_size=32,
        moe_intermediate_size=32,
        num_hidden_layers=layers,
        num_attention_heads=2,
        num_key_value_heads=2,
        num_experts=4,
        num_experts_per_tok=2,
        norm_topk_prob=True,
        initializer_range=0.2,
    )
    return transformers.Qwen3MoeForCausalLM(config).to(DEVICE)


def swapped(stock):
    model, config = copy.deepcopy(stock), stock.config
    for layer in model.model.layers:
        block, sizes = layer.mlp, (config.hidden_size, config.moe_intermediate_size, config.num_experts)
        layer.mlp = TrainableMoE(*sizes, config.num_experts_per_tok, renormalize=True).to(DEVICE, stock.dtype)
        experts = block.experts
        layer.mlp.load_state_dict(
            {"router_weight": block.gate.weight, "w1": experts.gate_up_proj, "w2": experts.down_proj}
        )
    return model


def losses(model, steps):
    """Learn to count. The head is frozen, and plain SGD keeps a gradient's scale, which Adam would hide."""
    model.lm_head.requires_grad_(False)
    optimizer, generator = torch.optim.SGD(model.parameters(), lr=0.05), torch.Generator().manual_seed(0)
    history = []
    for _ in range(steps):
        first = torch.randint(VOCABULARY, (2, 1), generator=generator)
        tokens = ((first + torch.arange(16)) % VOCABULARY).to(DEVICE)
        loss = model(tokens, labels=tokens).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        history.append(loss.item())
    return torch.tensor(history)


@pytest.mark.parametrize(("layers", "steps"), [(1, 4), pytest.param(2, 50, marks=pytest.mark.gpu)])
def test_a_transformers_model_trains_the_same_with_our_layer(layers, steps):
    stock = stock_model(layers)
    ours, theirs = losses(swapped(stock), steps), losses(stock, steps)
    gap = ((ours - theirs).abs() / theirs).max()
    print(f"loss {theirs[0]:.4f} to {theirs[-1]:.4f}; largest relative gap {gap:.1e}")
    assert theirs[-1] < theirs[0] * 0.98**steps
    assert gap < 1e-4


@pytest.mark.gpu
def test_in_bf16_it_strays_from_the_fp32_loss_as_the_stock_model_does():
    """Roundings flip near ties in the router, so no two bf16 runs stay as close as two in fp32."""
    exact = stock_model(2)
    stock = copy.deepcopy(exact).bfloat16()
    ours, theirs, expected = (losses(model, 50) for model in (swapped(stock), stock, exact))
    our_gap, their_gap = (((each - expected).abs() / expected).mean() for each in (ours, theirs))
    print(f"mean relative gap to fp32: ours {our_gap:.1e}, stock {their_gap:.1e}")
    assert our_gap < 2 * their_gap
