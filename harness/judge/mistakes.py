"""Simple mistakes, each as a change to the problem that the reference then computes."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from moehunt.cases.case import DEFAULTS, Case
from moehunt.cases.fields import active_options
from moehunt.cases.scheme import InputQuant
from moehunt.cases.tensors.problem import Problem
from moehunt.cases.tensors.stored_layer import Mlp
from moehunt.harness.judge import edits
from moehunt.reference.arithmetic.emulation import Emulation
from moehunt.reference.layer import USUAL, WEIGHTS_ONLY, Conventions, router_logits
from moehunt.reference.stages import routing

DROPPED = "dropped option"


@dataclass(frozen=True)
class Mistake:
    code: str  # stored in users' files, so it never changes
    summary: str
    kind: str
    stage: str
    problem: Problem
    conventions: Conventions = USUAL
    ignores: str = ""  # the field of the case that has no effect under it


def mistakes(case: Case, problem: Problem) -> Iterator[Mistake]:
    """Those that this case can show, the likeliest first."""
    yield from ignored_options(case, problem)
    if case.routing in ("logits", "router"):
        yield from _routing_slips(problem)
    yield from _expert_slips(case, problem)
    if case.weight_bits:
        yield from _quantization_slips(case, problem)


def ignored_options(case: Case, problem: Problem) -> Iterator[Mistake]:
    """The problem without each option that it uses."""
    used = {
        *active_options(case),
        *(name for name in ("router_bias", "expert_scale") if getattr(problem.layer, name) is not None),
    }
    if case.routing not in ("logits", "router"):
        used -= _edits_of_the_router(case, problem).keys()
    if case.activation == "relu2":  # its weights fit no other activation
        used.remove("activation")
    if case.routing != "router":
        used.discard("router_bias")
    for stage, changes in _edits_by_stage(case, problem).items():
        for option in (option for option in changes if option in used):
            conventions = WEIGHTS_ONLY if option == "input_quant" else USUAL
            yield Mistake(
                f"ignored:{option}",
                f"{option} has no effect",
                DROPPED,
                stage,
                changes[option](),
                conventions,
                option,
            )


def _edits_of_the_router(case: Case, problem: Problem) -> dict[str, Callable[[], Problem]]:
    routed, layer = partial(edits.with_routing, problem), partial(edits.with_layer, problem)
    return {
        "renormalize": lambda: routed(renormalize=False),
        "scoring_func": lambda: routed(score="softmax"),
        "num_expert_group": lambda: routed(groups=None),
        "topk_group": lambda: routed(groups=None),
        "group_score": lambda: routed(group_score=case.replace(group_score=None).spec.routing.group_score),
        "e_score_correction_bias": lambda: layer(selection_bias=None),
        "router_jitter_noise": lambda: routed(jitter=DEFAULTS["router_jitter_noise"]),
        "router_bias": lambda: layer(router_bias=None),
        "expert_scale": lambda: layer(expert_scale=None),
    }


def _edits_by_stage(case: Case, problem: Problem) -> dict[str, dict[str, Callable[[], Problem]]]:
    activation, layer = partial(edits.with_activation, problem), partial(edits.with_layer, problem)

    def without(roles: str, *parts: str) -> Problem:
        return edits.with_parts(problem, roles, edits.without(*parts))

    return {
        "routing": _edits_of_the_router(case, problem)
        | {
            "routed_scaling_factor": lambda: edits.with_routing(problem, scale=1.0),
            "expert_map": lambda: replace(problem, expert_map=None),
        },
        "gate and up": {
            "apply_router_weight_on_input": lambda: edits.with_routing(problem, weight_on_input=False),
            "w1_bias": lambda: without("gate up", "bias"),
        },
        "activation": {
            "activation": lambda: activation(kind="silu"),
            "swiglu_limit": lambda: activation(limit=None),
            "swiglu_alpha": lambda: activation(alpha=1.0),
            "swiglu_beta": lambda: activation(beta=0.0),
        },
        "down": {"w2_bias": lambda: without("down", "bias")},
        "combine": {
            "shared_experts": lambda: layer(shared=None),
            "shared_gate": lambda: layer(shared_gate=None),
        },
        "loading": {
            "act_order": lambda: without(edits.EVERY_ROLE, "g_idx", "weight_g_idx"),
            "zero_points": lambda: edits.with_projections(problem, edits.EVERY_ROLE, edits.symmetric),
        },
        "quantizing": {"input_quant": lambda: problem},
    }


def _routing_slips(problem: Problem) -> Iterator[Mistake]:
    spec, bias = problem.layer.spec.routing, problem.layer.selection_bias
    if not routing.normalizes(spec) and spec.score != "sparsemixer":
        yield Mistake(
            "unasked:renormalize",
            "weights are renormalized without being asked",
            "routing",
            "routing",
            edits.with_routing(problem, renormalize=True),
        )
    if spec.groups:
        other = "max" if spec.group_score == "top2" else "top2"
        summary = f"groups are ranked by their {'best member' if other == 'max' else 'two best members'}"
        yield Mistake(
            f"group_score:{other}",
            summary,
            "routing",
            "routing",
            edits.with_routing(problem, group_score=other),
        )
    exact = Emulation(problem)
    logits, ids = router_logits(problem, exact), exact.ids()

    def given(code: str, summary: str, ids: Tensor, weights: Tensor, kind: str = "routing") -> Mistake:
        precision = problem.hidden_states if problem.router_logits is None else problem.router_logits
        return Mistake(
            code,
            summary,
            kind,
            "routing",
            replace(problem, topk_ids=ids, topk_weights=weights.to(precision.dtype)),
        )

    def weigh(ids: Tensor) -> Tensor:
        return routing.weigh(logits, ids, spec)

    for step, name in (
        ("logits", "the logits"),
        ("scores", "the scores"),
        ("selection_bias", "the selection bias"),
    ):
        for dtype in ("bf16", "fp16") if step != "selection_bias" or bias is not None else ():
            narrow = Emulation(problem, {step: dtype})
            if not torch.equal(chosen := narrow.ids(), ids):
                yield given(
                    f"selection_cast:{step}:{dtype}",
                    f"experts are chosen with {name} cast to {dtype}",
                    chosen,
                    weigh(chosen),
                    "cast",
                )
    if bias is None:
        return
    biased = (routing.scores(logits, spec) + bias.to(logits)).gather(1, ids)
    yield given(
        "bias_in_weights",
        "the selection bias is in the weights",
        ids,
        biased / biased.sum(1, keepdim=True) if spec.renormalize else biased,
    )
    if spec.score != "softmax":
        both = edits.with_layer(edits.with_routing(problem, score="softmax"), selection_bias=None)
        yield Mistake(
            "ignored:scoring_func+e_score_correction_bias",
            "scoring_func and e_score_correction_bias have no effect",
            DROPPED,
            "routing",
            both,
        )
    if spec.groups:
        zeroed = routing.within_best_groups(routing.ranks(logits, spec, bias.to(logits)), spec).nan_to_num(
            neginf=0
        )
        chosen = routing.top_k(zeroed, spec.top_k)
        yield given(
            "groups_masked_with_zero",
            "excluded groups are hidden with 0, which beats a negative score",
            chosen,
            weigh(chosen),
        )


def _expert_slips(case: Case, problem: Problem) -> Iterator[Mistake]:
    scale = case.routed_scaling_factor
    if scale != 1:
        yield Mistake(
            "repeated:routed_scaling_factor",
            "routed_scaling_factor is applied twice",
            "option applied twice",
            "routing",
            edits.with_routing(problem, scale=scale**2),
        )
    if not case.apply_router_weight_on_input:
        yield Mistake(
            "unasked:apply_router_weight_on_input",
            "the routing weight is on the input",
            "routing",
            "gate and up",
            edits.with_routing(problem, weight_on_input=True),
        )
    ids = Emulation(problem).ids()
    unweighted = replace(problem, topk_ids=ids, topk_weights=torch.ones_like(ids, dtype=torch.float32))
    yield Mistake(
        "ignored:topk_weights", "the routing weights have no effect", DROPPED, "combine", unweighted
    )
    if case.swiglu_alpha and case.swiglu_beta:
        yield Mistake(
            "ignored:swiglu_alpha+swiglu_beta",
            "swiglu_alpha and swiglu_beta have no effect",
            DROPPED,
            "activation",
            edits.with_activation(problem, alpha=1.0, beta=0.0),
        )
    if case.activation in ("gelu", "gelu_tanh"):
        other = "gelu" if case.activation == "gelu_tanh" else "gelu_tanh"
        yield Mistake(
            f"activation:{other}",
            f"{case.activation} is computed as {other}",
            "activation",
            "activation",
            edits.with_activation(problem, kind=other),
        )
    if case.activation != "relu2":
        swapped = edits.with_experts(problem, lambda mlp: Mlp(mlp.up, mlp.gate or mlp.up, mlp.down))
        yield Mistake("gate_up_swapped", "gate and up are swapped", "layout", "gate and up", swapped)
    if case.w2_bias:
        times = max(2, case.tp_size)
        repeated = edits.with_parts(
            problem,
            "down",
            lambda parts: {
                name: part.float() * times if name == "bias" else part for name, part in parts.items()
            },
        )
        yield Mistake(
            "repeated:w2_bias", "w2_bias is added more than once", "option applied twice", "down", repeated
        )


def _quantization_slips(case: Case, problem: Problem) -> Iterator[Mistake]:
    others: tuple[InputQuant | None, ...] = (
        ("fp8_tensor", "fp8_token", None) if "fp8" in str(case.input_quant) else (None,)
    )
    for other in others if case.input_quant else ():
        for stages in (("gate_up", "down"), ("gate_up",), ("down",)):
            if other != case.input_quant:
                where = "" if len(stages) == 2 else f" of {stages[0]}"
                how = f"quantized as {other}" if other else "left unquantized"
                summary = f"the inputs{where} are {how}, not {case.input_quant}"
                yield Mistake(
                    f"input_quant:{'both' if len(stages) == 2 else stages[0]}:{case.input_quant}:{other or 'none'}",
                    summary,
                    DROPPED,
                    "quantizing",
                    problem,
                    Conventions(input_quant=dict.fromkeys(stages, other)),
                )
    if "static" in str(case.input_quant):
        ones = edits.with_parts(
            problem, edits.EVERY_ROLE, lambda parts: {**parts, "input_scale": torch.ones(())}
        )
        yield Mistake(
            "ignored:input_scale", "the static input scales have no effect", DROPPED, "quantizing", ones
        )
    if case.activation != "relu2" and case.left_unquantized is None:
        for source, target in (("gate", "up"), ("up", "gate")):
            yield Mistake(
                f"scales_of:{source}",
                f"{target} uses {source}'s weight scales",
                "scale",
                "loading",
                edits.with_experts(problem, edits.borrowing_scales(source, target)),
            )
    if case.format in ("gptq", "gptq_v2"):
        other_version = "gptq_v2" if case.format == "gptq" else "gptq"
        changed = edits.with_projections(
            problem, edits.EVERY_ROLE, lambda each: edits.with_scheme(each, storage=other_version)
        )
        yield Mistake(
            f"zero_points_as:{other_version}",
            f"zero points are read as {other_version}'s, off by one",
            "layout",
            "loading",
            changed,
        )
