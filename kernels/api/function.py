"""`fused_moe`: the layer on tensors that the caller holds, as the custom op `moehunt::fused_moe`.

Where an input needs a gradient, it is `moehunt::fused_moe_train` instead.
"""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor

from moehunt.cases.errors import InvalidInput
from moehunt.cases.spec import Activation, ActivationKind, GroupScore, Routing, Score
from moehunt.kernels import all_to_all
from moehunt.kernels.activation import check_activation
from moehunt.kernels.api import checks, dispatch
from moehunt.kernels.api.checks import FLOATS, RoutingFunction, check_tensor
from moehunt.kernels.api.custom_ops import call, register_composite, register_planned, replaying
from moehunt.kernels.api.no_backward import needing_gradients, without_backward
from moehunt.kernels.api.tensor_arguments import STORAGES, ProjectionArguments, routed_experts, shared_expert
from moehunt.kernels.layer import Layer, run_layer
from moehunt.kernels.tiles import check_tile_name
from moehunt.kernels.training.layer import train_layer

_QUANTIZED = "fused_moe has no backward pass for quantized weights: dequantize w1 and w2 to train through it"


def default_group_score(selection_bias: Tensor | None) -> GroupScore:
    """As in DeepSeek-V2, which has no selection bias, and in V3, which has one."""
    return "max" if selection_bias is None else "top2"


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
    train: bool = False,
    group_name: str | None = None,
) -> Tensor:
    x, device, bias = hidden_states, hidden_states.device, e_score_correction_bias
    check_tensor("hidden_states", x, ("tokens", "hidden"), FLOATS, device)
    checks.check_out_dtype(out_dtype)
    check_tile_name(tile)
    activation_spec = Activation(
        kind=cast(ActivationKind, activation),
        limit=swiglu_limit,
        alpha=1.0 if swiglu_alpha is None else swiglu_alpha,
        beta=swiglu_beta or 0.0,
    )
    check_activation(activation_spec)
    experts = routed_experts(
        x,
        ProjectionArguments(1, w1, w1_bias, w1_scale, a1_scale),
        ProjectionArguments(2, w2, w2_bias, w2_scale, a2_scale),
        activation_spec.gated,
        per_act_token,
        None if block_shape is None else list(block_shape),
    )
    dtypes, kind = (
        (dispatch.dtype_name(x.dtype), dispatch.dtype_name(out_dtype)),
        dispatch.device_kind(device),
    )
    for fmt in (experts.up[0].format, experts.down[0].format):
        dispatch.require(dispatch.Entry(dtypes[0], STORAGES[fmt.codes], fmt.inputs, dtypes[1], kind))

    all_experts, group = experts.count, all_to_all.group_named(group_name)
    if group is not None:
        expert_map = all_to_all.expert_map_of(group, experts.count, device, expert_map)
    if expert_map is not None:
        check_tensor("expert_map", expert_map, ("experts",), (torch.int32,), device)
        all_experts, expert_map = len(expert_map), expert_map.contiguous()
    if all_experts == 0:
        raise InvalidInput("there are no experts: w1 may be empty only with a non-empty expert_map")
    checks.check_expert_count(max(all_experts, experts.count))

    if router_logits is None:
        given = checks.check_topk_tensors(x, topk_weights, topk_ids)
        if top_k not in (None, given):
            raise InvalidInput(f"top_k is {top_k}, but topk_ids has {given} columns")
        top_k = given
    assert top_k is not None
    checks.check_slot_count(x.shape[0], top_k)
    routing = Routing(
        top_k=top_k,
        score=cast(Score, scoring_func),
        renormalize=renormalize,
        groups=num_expert_group,
        kept_groups=topk_group,
        group_score=cast(GroupScore, group_score or default_group_score(bias)),
        scale=routed_scaling_factor,
        jitter=router_jitter_noise,
        weight_on_input=apply_router_weight_on_input,
    )
    if router_logits is not None:
        check_tensor("router_logits", router_logits, (x.shape[0], all_experts), FLOATS, device)
        checks.check_routing(routing, all_experts, bias is not None)
    if bias is not None:
        check_tensor("e_score_correction_bias", bias, (all_experts,), FLOATS, device)

    shared = shared_expert(x, shared_w1, shared_w2, activation_spec.gated)
    if shared_gate is not None:
        if shared is None:
            raise InvalidInput("shared_gate needs shared_w1 and shared_w2")
        check_tensor("shared_gate", shared_gate, (x.shape[1],), (x.dtype, torch.float32), device)
    layer = Layer(
        routing=routing,
        activation=activation_spec,
        experts=experts,
        expert_map=expert_map,
        selection_bias=None if bias is None else bias.float().contiguous(),
        shared=shared,
        shared_gate=None if shared_gate is None else shared_gate.contiguous()[None],
        tile=tile,
    )
    run = all_to_all.on_ranks(train_layer if train else run_layer, group)
    return run(layer, x, router_logits, topk_weights, topk_ids, out_dtype)


def _fake_fused_moe(x: Tensor, *others: object) -> Tensor:
    return x.new_empty(x.shape, dtype=next(each for each in others if isinstance(each, torch.dtype)))


register_planned("fused_moe", _fused_moe, _fake_fused_moe)
register_composite("fused_moe_train", _fused_moe)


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
    process_group: "torch.distributed.ProcessGroup | None" = None,
) -> Tensor:
    """out[t] = sum over t's experts e of weight * w2[e] (act(gate) * up), with gate, up = w1[e] x[t].

    T is tokens, H the hidden size, I the intermediate size, E the local experts and G all experts (E unless
    there is an `expert_map`). Give the routing in one of three ways: `router_logits` and `top_k`; those and a
    `routing_function`; or `topk_weights` and `topk_ids`. Options marked (*) apply to the first way only.

    Args:
        hidden_states: [T, H] in fp32, fp16 or bf16, "the layer's dtype". Rows may be strided.
        w1: Contiguous [E, 2I, H], gate rows first, or [E, I, H] for an ungated activation. In the layer's
            dtype, float8_e4m3fn or int8.
        w2: Contiguous [E, H, I], in one of the same dtypes.
        router_logits: [T, G] in any of the three float dtypes. Default None.
        top_k: Experts per token, k. Default None, which is allowed only with `topk_ids`.
        topk_weights: [T, k] in any of the three float dtypes. Default None.
        topk_ids: int32 or int64 [T, k]. An id outside [0, G) is skipped. Default None.
        routing_function: `(router_logits, top_k) -> (topk_weights, topk_ids)`. Default None.
        scoring_func: (*) "softmax" (default), "sigmoid", "sqrtsoftplus", "topk_softmax" (a softmax over the
            selected logits) or "sparsemixer". The last two take no bias and no groups.
        renormalize: (*) Divide the selected scores by their sum. Default False.
        num_expert_group: (*) Equal groups into which the experts are split. Default None: no groups.
        topk_group: (*) Groups from which a token may select; given with `num_expert_group`. Default None.
        group_score: (*) Rank a group by its best score ("max") or by the sum of its best two ("top2").
            Default None: "top2" with `e_score_correction_bias`, else "max".
        e_score_correction_bias: (*) Float [G], added to the scores for selection only. Default None.
        routed_scaling_factor: Multiplies the routing weights last, given ones too. Default 1.0.
        router_jitter_noise: (*) Half of sparsemixer's threshold. Default 0.01.
        apply_router_weight_on_input: Weight each expert's input instead of its output. Default False.
        activation: "silu" (default), "gelu", "gelu_tanh", or "relu2", which has no gate.
        swiglu_limit: Cap the gate at this, and clamp up to plus or minus this. Default None: no limit.
        swiglu_alpha: For "silu", act(g) = g * sigmoid(alpha * g). Default None, which means 1.
        swiglu_beta: Added to up after the clamp. Default None, which means 0.
        w1_bias: Float [E, rows of w1]. Default None.
        w2_bias: Float [E, H]. Default None.
        expert_map: int32 [G]: each expert's index in `w1` and `w2`, or -1 if it is on another rank.
            Default None.
        shared_w1: Contiguous [2S, H] ([S, H] if ungated) in the layer's dtype: a shared expert that every
            token takes. Default None.
        shared_w2: Contiguous [H, S]; given with `shared_w1`. Default None.
        shared_gate: [H] in the layer's dtype or fp32. The shared expert's output is multiplied by
            sigmoid(x . shared_gate). Default None.
        w1_scale: fp32 scales of an 8-bit weight [E, N, K]: [E, 1, 1], [E, N, 1], or with `block_shape`
            [E, ceil(N / rows), ceil(K / columns)]. Default None.
        w2_scale: The same for `w2`. Default None.
        a1_scale: One fp32 element: the static scale of the first GEMM's input. Default None: dynamic.
        a2_scale: The same for the second GEMM's input. Default None.
        per_act_token: Whether dynamic input scales are per token or per tensor (FP8 only). Default None:
            per token for int8 and for per-channel weight scales.
        block_shape: [rows, columns] of a block of FP8 weights that share a scale. Dynamic input scales are
            then per `columns` of a row. Default None.
        out_dtype: fp32, fp16 or bf16. Default None: the layer's dtype.
        tile: "thin", "medium" or "wide" forces that default tile. Default None: tuned, or chosen by size.
        process_group: For expert parallelism. Each of its n ranks calls with its own tokens, perhaps none,
            and the shared expert. Rank r has the experts from r * E of G = n * E. Default None.

    Returns:
        A new contiguous tensor [T, H]. Autograd gives the gradients of `hidden_states`, the routing weights
        or logits, and every weight and bias except `e_score_correction_bias`. With 8-bit weights, `backward`
        raises NotImplementedError.

    Raises:
        InvalidInput: An argument is invalid. It is a ValueError, and names the argument.
        NotImplementedError: The arguments are valid, but no kernel supports them.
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
    arguments = (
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
    group_name = all_to_all.name_of(process_group)

    def through_op() -> Tensor:
        parameters = w1, w2, w1_bias, w2_bias, shared_w1, shared_w2, shared_gate, w1_scale, w2_scale
        sources = needing_gradients(hidden_states, router_logits, topk_weights, *parameters)
        train = len(sources) > 0 and w1.dtype in FLOATS and w2.dtype in FLOATS
        op = torch.ops.moehunt.fused_moe_train.default if train else torch.ops.moehunt.fused_moe.default
        out = call(op, *arguments, train, group_name, differentiable=train)
        return out if train else without_backward(out, sources, _QUANTIZED)

    return through_op() if group_name else replaying("function", arguments, through_op)
