"""`fused_moe`: the layer on plain tensors, as the custom op `moehunt::fused_moe`."""

from collections.abc import Sequence
from typing import cast, get_args

import torch
from torch import Tensor

from moehunt.cases.errors import InvalidInput, unknown
from moehunt.cases.spec import Activation, ActivationKind, GroupScore, Routing, Score
from moehunt.kernels.api import checks, dispatch
from moehunt.kernels.api.checks import FLOATS, RoutingFunction, check_tensor
from moehunt.kernels.api.custom_ops import call, register
from moehunt.kernels.api.tensor_arguments import STORAGES, PlainProjection, routed_experts, shared_expert
from moehunt.kernels.layer import Layer, run_layer
from moehunt.kernels.tiles import check_tile_name


def _activation(
    kind: ActivationKind, limit: float | None, alpha: float | None, beta: float | None
) -> Activation:
    if kind not in get_args(ActivationKind):
        raise InvalidInput(unknown("activation", kind, get_args(ActivationKind)))
    activation = Activation(kind=kind, limit=limit, alpha=1.0 if alpha is None else alpha, beta=beta or 0.0)
    if kind == "relu2" and activation != Activation(kind=kind):
        raise InvalidInput("relu2 has no gate, and takes no swiglu_limit, swiglu_alpha or swiglu_beta")
    if kind != "silu" and activation.alpha != 1.0:
        raise InvalidInput(f"swiglu_alpha belongs to silu, not to {kind}")
    if limit is not None and not limit > 0:
        raise InvalidInput(f"swiglu_limit is {limit}, but must be positive")
    return activation


def _fused_moe(
    hidden_states: Tensor,
    w1: Tensor,
    w2: Tensor,
    router_logits: Tensor | None,
    topk_weights: Tensor | None,
    topk_ids: Tensor | None,
    e_score_correction_bias: Tensor | None,
    w1_bias: Tensor | None,
    w2_bias: Tensor | None,
    expert_map: Tensor | None,
    shared_w1: Tensor | None,
    shared_w2: Tensor | None,
    shared_gate: Tensor | None,
    w1_scale: Tensor | None,
    w2_scale: Tensor | None,
    a1_scale: Tensor | None,
    a2_scale: Tensor | None,
    top_k: int | None,
    scoring_func: str,
    renormalize: bool,
    num_expert_group: int | None,
    topk_group: int | None,
    group_score: str | None,
    routed_scaling_factor: float,
    router_jitter_noise: float,
    apply_router_weight_on_input: bool,
    activation: str,
    swiglu_limit: float | None,
    swiglu_alpha: float | None,
    swiglu_beta: float | None,
    per_act_token: bool | None,
    block_shape: Sequence[int] | None,
    tile: str | None,
    out_dtype: torch.dtype,
) -> Tensor:
    x, device, bias = hidden_states, hidden_states.device, e_score_correction_bias
    check_tensor("hidden_states", x, ("tokens", "hidden"), FLOATS, device)
    checks.check_out_dtype(out_dtype)
    check_tile_name(tile)
    curve = _activation(cast(ActivationKind, activation), swiglu_limit, swiglu_alpha, swiglu_beta)
    experts = routed_experts(
        x,
        PlainProjection(1, w1, w1_bias, w1_scale, a1_scale),
        PlainProjection(2, w2, w2_bias, w2_scale, a2_scale),
        curve.gated,
        per_act_token,
        None if block_shape is None else list(block_shape),
    )
    dtypes, kind = (
        (dispatch.dtype_name(x.dtype), dispatch.dtype_name(out_dtype)),
        dispatch.device_kind(device),
    )
    for form in (experts.up[0].format, experts.down[0].format):
        dispatch.require(dispatch.Entry(dtypes[0], STORAGES[form.codes], form.inputs, dtypes[1], kind))

    all_experts = experts.count
    if expert_map is not None:
        check_tensor("expert_map", expert_map, ("experts",), (torch.int32,), device)
        all_experts, expert_map = len(expert_map), expert_map.contiguous()
    if all_experts == 0:
        raise InvalidInput("there are no experts: w1 may be empty only beside an expert_map that is not")
    checks.check_expert_count(max(all_experts, experts.count))

    if router_logits is None:
        given = checks.check_choices(x, topk_weights, topk_ids)
        if top_k not in (None, given):
            raise InvalidInput(f"top_k is {top_k}, but topk_ids has {given} columns")
        top_k = given
    assert top_k is not None
    checks.check_slot_count(len(x), top_k)
    routing = Routing(
        top_k=top_k,
        score=cast(Score, scoring_func),
        renormalize=renormalize,
        groups=num_expert_group,
        kept_groups=topk_group,
        group_score=cast(GroupScore, group_score or ("max" if bias is None else "top2")),
        scale=routed_scaling_factor,
        jitter=router_jitter_noise,
        weight_on_input=apply_router_weight_on_input,
    )
    if router_logits is not None:
        check_tensor("router_logits", router_logits, (len(x), all_experts), FLOATS, device)
        checks.check_routing(routing, all_experts, bias is not None)
    if bias is not None:
        check_tensor("e_score_correction_bias", bias, (all_experts,), FLOATS, device)

    shared = shared_expert(x, shared_w1, shared_w2, curve.gated)
    if shared_gate is not None:
        if shared is None:
            raise InvalidInput("shared_gate needs shared_w1 and shared_w2")
        check_tensor("shared_gate", shared_gate, (x.shape[1],), (x.dtype, torch.float32), device)
    layer = Layer(
        routing=routing,
        activation=curve,
        experts=experts,
        expert_map=expert_map,
        selection_bias=None if bias is None else bias.float().contiguous(),
        shared=shared,
        shared_gate=None if shared_gate is None else shared_gate.contiguous()[None],
        tile=tile,
    )
    return run_layer(layer, x, router_logits, topk_weights, topk_ids, out_dtype)


register("fused_moe", _fused_moe, lambda x, *others: x.new_empty(x.shape, dtype=others[-1]))


def fused_moe(
    hidden_states: Tensor,
    w1: Tensor,
    w2: Tensor,
    *,
    router_logits: Tensor | None = None,
    top_k: int | None = None,
    topk_weights: Tensor | None = None,
    topk_ids: Tensor | None = None,
    routing_function: RoutingFunction | None = None,
    scoring_func: Score = "softmax",
    renormalize: bool = False,
    num_expert_group: int | None = None,
    topk_group: int | None = None,
    group_score: GroupScore | None = None,
    e_score_correction_bias: Tensor | None = None,
    routed_scaling_factor: float = 1.0,
    router_jitter_noise: float = 0.01,
    apply_router_weight_on_input: bool = False,
    activation: ActivationKind = "silu",
    swiglu_limit: float | None = None,
    swiglu_alpha: float | None = None,
    swiglu_beta: float | None = None,
    w1_bias: Tensor | None = None,
    w2_bias: Tensor | None = None,
    expert_map: Tensor | None = None,
    shared_w1: Tensor | None = None,
    shared_w2: Tensor | None = None,
    shared_gate: Tensor | None = None,
    w1_scale: Tensor | None = None,
    w2_scale: Tensor | None = None,
    a1_scale: Tensor | None = None,
    a2_scale: Tensor | None = None,
    per_act_token: bool | None = None,
    block_shape: Sequence[int] | None = None,
    out_dtype: torch.dtype | None = None,
    tile: str | None = None,
) -> Tensor:
    """out[t] = sum over t's experts e of weight * w2[e] (act(gate) * up), with gate, up = w1[e] x[t].

    `hidden_states` is [T, H], `w1` [E, 2I, H] with the gate rows first, and `w2` [E, H, I]. Route with
    `router_logits` and `top_k`, with those and a `routing_function`, or with `topk_weights` and `topk_ids`.
    The scoring, grouping and renormalizing options belong to the first way alone. docs/kernels.md
    describes every argument.

    Raises InvalidInput for a bad argument, and NotImplementedError for a sound one that has no kernel.
    """
    for name, tensor in (("hidden_states", hidden_states), ("w1", w1), ("w2", w2)):
        if not isinstance(tensor, Tensor):
            raise InvalidInput(f"{name} must be a tensor, not {type(tensor).__name__}")
    checks.check_one_routing(router_logits, topk_weights, topk_ids, routing_function)
    if topk_ids is None:
        if router_logits is None or top_k is None:
            raise InvalidInput("give router_logits and top_k, or topk_weights and topk_ids")
        if routing_function is not None:
            topk_weights, topk_ids = routing_function(router_logits, top_k)
            router_logits = None
    out: Tensor = call(
        torch.ops.moehunt.fused_moe.default,
        hidden_states,
        w1,
        w2,
        router_logits,
        topk_weights,
        topk_ids,
        e_score_correction_bias,
        w1_bias,
        w2_bias,
        expert_map,
        shared_w1,
        shared_w2,
        shared_gate,
        w1_scale,
        w2_scale,
        a1_scale,
        a2_scale,
        top_k,
        scoring_func,
        renormalize,
        num_expert_group,
        topk_group,
        group_score,
        routed_scaling_factor,
        router_jitter_noise,
        apply_router_weight_on_input,
        activation,
        swiglu_limit,
        swiglu_alpha,
        swiglu_beta,
        per_act_token,
        block_shape,
        tile,
        hidden_states.dtype if out_dtype is None else out_dtype,
    )
    return out
