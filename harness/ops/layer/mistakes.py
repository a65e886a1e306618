"""The layer's usual mistakes, each as a change to the problem that the reference then computes."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from typing import NamedTuple

import torch

from moehunt.cases.case import Case
from moehunt.cases.fields import FIELDS, NEEDS_PROOF, active_options
from moehunt.cases.scheme import InputQuant
from moehunt.cases.tensors.problem import TORCH_DTYPES, Problem, dtype_of
from moehunt.cases.tensors.stored_layer import Mlp
from moehunt.harness.judge.op import DROPPED, Mistake, Op
from moehunt.harness.ops.layer import edits
from moehunt.harness.ops.layer.edits import GATE_AND_UP, PROJECTIONS
from moehunt.harness.ops.router import SCALED_TWICE, Router, routing_mistakes
from moehunt.reference.arithmetic.emulation import Emulation
from moehunt.reference.layer import USUAL, WEIGHTS_ONLY, Conventions, router_logits


class _Variant(NamedTuple):
    code: str
    summary: str
    kind: str
    stage: str
    problem: Problem
    conventions: Conventions = USUAL


# The problem without an option that comes with tensors. Any other option is only a value in the layer's spec.
_WITHOUT: dict[str, Callable[[Problem], Problem]] = {
    "e_score_correction_bias": lambda problem: edits.with_layer(problem, selection_bias=None),
    "router_bias": lambda problem: edits.with_layer(problem, router_bias=None),
    "expert_scale": lambda problem: edits.with_layer(problem, expert_scale=None),
    "expert_map": lambda problem: replace(problem, expert_map=None),
    "hash_routing": lambda problem: replace(problem, input_ids=None),
    "w1_bias": lambda problem: edits.without_parts(problem, GATE_AND_UP, "bias"),
    "w2_bias": lambda problem: edits.without_parts(problem, ["down"], "bias"),
    "shared_experts": lambda problem: edits.with_layer(problem, shared=None),
    "shared_gate": lambda problem: edits.with_layer(problem, shared_gate=None),
    "act_order": lambda problem: edits.without_parts(problem, PROJECTIONS, "g_idx", "weight_g_idx"),
    "zero_points": lambda problem: edits.with_projections(problem, PROJECTIONS, edits.symmetric),
    "input_quant": lambda problem: problem,  # its conventions differ
}


def layer_mistakes(
    case: Case,
    problem: Problem,
    as_op: Callable[[Problem, Conventions], Op],
    ignoring: Collection[str] | None,
) -> Iterator[Mistake]:
    """See `Op.mistakes`. `as_op` makes the op for a changed problem."""
    routes = case.routing in ("logits", "router")
    for name, stage in _ignorable(case, problem, routes):
        if ignoring is None or name in ignoring:
            changed = _WITHOUT[name](problem) if name in _WITHOUT else edits.with_default(problem, case, name)
            yield Mistake.ignoring(
                name, stage, as_op(changed, WEIGHTS_ONLY if name == "input_quant" else USUAL)
            )
    if ignoring is None:
        for each in (
            *(_routing_mistakes(problem) if routes else ()),
            *_expert_mistakes(case, problem),
            *(_quantization_mistakes(case, problem) if case.weight_bits else ()),
        ):
            yield Mistake(
                each.code, each.summary, each.kind, each.stage, as_op(each.problem, each.conventions)
            )


def _ignorable(case: Case, problem: Problem, routes: bool) -> Iterator[tuple[str, str]]:
    """The options that the case uses and that a target could ignore, each with its stage."""
    for field in (FIELDS[name] for name in active_options(case) if name in NEEDS_PROOF):
        fits_only_itself = field.name == "activation" and not case.spec.activation.gated
        if (routes or not field.in_router) and not fits_only_itself:
            yield field.name, field.stage or ""
    if case.routing == "router" and problem.layer.router_bias is not None:
        yield "router_bias", "routing"
    if routes and problem.layer.expert_scale is not None:
        yield "expert_scale", "routing"


def _routing_mistakes(problem: Problem) -> Iterator[_Variant]:
    precision = dtype_of(problem.hidden_states if problem.router_logits is None else problem.router_logits)
    logits = router_logits(problem, Emulation(problem))
    router = Router(logits, problem.layer.spec.routing, problem.layer.selection_bias, precision)
    for code, summary, kind, wrong in routing_mistakes(router):
        changed = edits.with_spec(edits.with_layer(problem, selection_bias=wrong.bias), routing=wrong.spec)
        if wrong.chosen is not None:
            ids, weights = wrong.chosen
            changed = replace(changed, topk_ids=ids, topk_weights=weights.to(TORCH_DTYPES[precision]))
        yield _Variant(code, summary, kind, "routing", changed)


def _expert_mistakes(case: Case, problem: Problem) -> Iterator[_Variant]:
    if (scale := case.routed_scaling_factor) != 1:
        yield _Variant(*SCALED_TWICE, "routing", edits.with_routing(problem, scale=scale**2))
    if not case.apply_router_weight_on_input:
        changed, summary = (
            edits.with_routing(problem, weight_on_input=True),
            "the routing weight is on the input",
        )
        yield _Variant("unasked:apply_router_weight_on_input", summary, "routing", "gate and up", changed)
    ids = Emulation(problem).ids()
    changed = replace(problem, topk_ids=ids, topk_weights=torch.ones_like(ids, dtype=torch.float32))
    yield _Variant("ignored:topk_weights", "the routing weights are ignored", DROPPED, "combine", changed)
    if case.swiglu_alpha and case.swiglu_beta:
        changed, summary = (
            edits.with_activation(problem, alpha=1.0, beta=0.0),
            "swiglu_alpha and swiglu_beta are ignored",
        )
        yield _Variant("ignored:swiglu_alpha+swiglu_beta", summary, DROPPED, "activation", changed)
    if other := {"gelu": "gelu_tanh", "gelu_tanh": "gelu"}.get(case.activation):
        changed, summary = (
            edits.with_activation(problem, kind=other),
            f"{case.activation} is computed as {other}",
        )
        yield _Variant(f"activation:{other}", summary, "activation", "activation", changed)
    if case.spec.activation.gated:
        changed = edits.with_experts(problem, lambda mlp: Mlp(mlp.up, mlp.gate or mlp.up, mlp.down))
        yield _Variant("gate_up_swapped", "gate and up are swapped", "layout", "gate and up", changed)
    if case.w2_bias:
        times = max(2, case.tp_size)
        changed = edits.with_parts(
            problem,
            ["down"],
            lambda parts: {
                name: part.float() * times if name == "bias" else part for name, part in parts.items()
            },
        )
        yield _Variant(
            "repeated:w2_bias", "w2_bias is added more than once", "option applied twice", "down", changed
        )


def _quantization_mistakes(case: Case, problem: Problem) -> Iterator[_Variant]:
    # To the engines the shared expert is a linear layer, so it may have other mistakes than the routed ones.
    shared = None if case.left_unquantized == "shared" else problem.layer.shared
    if problem.layer.experts[0].up.scheme.ue8m0:
        changed = edits.with_projections(
            problem, PROJECTIONS, lambda each: edits.with_scheme(each, ue8m0=False)
        )
        summary = "the inputs' scales are not rounded up to powers of two, as scale_fmt=ue8m0 asks"
        for each in (changed, edits.with_layer(changed, shared=shared)) if shared else (changed,):
            yield _Variant("ignored:scale_fmt", summary, DROPPED, "quantizing", each)
    right = case.input_quant
    others: tuple[InputQuant | None, ...] = (
        ("fp8_tensor", "fp8_token", None) if "fp8" in str(right) else (None,)
    )
    for other in (each for each in others if each != right):
        how = f"quantized as {other}" if other else "left unquantized"
        for where, stages in (("both", ("gate_up", "down")), ("gate_up", ["gate_up"]), ("down", ["down"])):
            inputs = "the inputs" if where == "both" else f"the inputs of {where}"
            code, summary = (
                f"input_quant:{where}:{right}:{other or 'none'}",
                f"{inputs} are {how}, not {right}",
            )
            conventions = Conventions(input_quant=dict.fromkeys(stages, other))
            yield _Variant(code, summary, DROPPED, "quantizing", problem, conventions)
    if shared and right == "fp8_tensor":
        changed = edits.with_projections(
            problem, PROJECTIONS, lambda each: edits.with_scheme(each, inputs="fp8_token")
        )
        changed = edits.with_layer(problem, shared=changed.layer.shared)
        summary = "the shared expert's inputs are quantized as fp8_token, not fp8_tensor"
        yield _Variant("input_quant:shared:fp8_tensor:fp8_token", summary, DROPPED, "quantizing", changed)
    if "static" in str(right):
        changed = edits.with_parts(
            problem, PROJECTIONS, lambda parts: {**parts, "input_scale": torch.ones(())}
        )
        yield _Variant(
            "ignored:input_scale", "the static input scales are ignored", DROPPED, "quantizing", changed
        )
    if case.spec.activation.gated and case.left_unquantized is None:
        for source, target in (("gate", "up"), ("up", "gate")):
            changed = edits.with_experts(problem, edits.with_scales_of(source, target))
            yield _Variant(
                f"scales_of:{source}", f"{target} uses {source}'s weight scales", "scale", "loading", changed
            )
    if version := {"gptq": "gptq_v2", "gptq_v2": "gptq"}.get(case.format):
        changed = edits.with_projections(
            problem, PROJECTIONS, lambda each: edits.with_scheme(each, storage=version)
        )
        summary = f"zero points are read as {version}'s, off by one"
        yield _Variant(f"zero_points_as:{version}", summary, "layout", "loading", changed)
