"""Changed copies of a problem, for the reference to compute what a mistaken kernel would."""

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

import torch
from msgspec import structs
from torch import Tensor

from moehunt.cases.case import DEFAULTS, Case
from moehunt.cases.tensors.problem import LazyExperts, Problem
from moehunt.cases.tensors.stored_layer import Mlp, Projection

GATE_AND_UP = ("gate", "up")
PROJECTIONS = (*GATE_AND_UP, "down")
Parts = dict[str, Tensor]


def with_layer(problem: Problem, **changes: Any) -> Problem:
    return replace(problem, layer=replace(problem.layer, **changes))


def with_spec(problem: Problem, **changes: Any) -> Problem:
    return with_layer(problem, spec=structs.replace(problem.layer.spec, **changes))


def with_routing(problem: Problem, **changes: Any) -> Problem:
    return with_spec(problem, routing=structs.replace(problem.layer.spec.routing, **changes))


def with_activation(problem: Problem, **changes: Any) -> Problem:
    return with_spec(problem, activation=structs.replace(problem.layer.spec.activation, **changes))


def with_default(problem: Problem, case: Case, option: str) -> Problem:
    """With a scalar option at its default. What only a real layer's spec has stays as it is."""
    before, after = case.spec, case.replace(**{option: DEFAULTS[option]}).spec
    for part, edit in (("routing", with_routing), ("activation", with_activation)):
        old, new = (structs.asdict(getattr(spec, part)) for spec in (before, after))
        problem = edit(problem, **{name: value for name, value in new.items() if value != old[name]})
    return problem


def with_experts(problem: Problem, change: Callable[[Mlp], Mlp]) -> Problem:
    experts, shared = problem.layer.experts, problem.layer.shared
    return with_layer(
        problem,
        experts=LazyExperts(len(experts), lambda index: change(experts[index])),
        shared=shared and change(shared),
    )


def with_projections(
    problem: Problem, roles: Collection[str], change: Callable[[Projection], Projection]
) -> Problem:
    return with_experts(
        problem,
        lambda mlp: replace(
            mlp, **{role: change(each) for role, each in mlp.projections.items() if role in roles}
        ),
    )


def with_parts(problem: Problem, roles: Collection[str], change: Callable[[Parts], Parts]) -> Problem:
    return with_projections(problem, roles, lambda each: replace(each, parts=change(dict(each.parts))))


def without_parts(problem: Problem, roles: Collection[str], *names: str) -> Problem:
    return with_parts(
        problem, roles, lambda parts: {name: parts[name] for name in parts if name not in names}
    )


def with_options_of(case: Case, problem: Problem) -> Problem:
    """A real layer without the parts that the case leaves out."""
    layer = problem.layer
    for roles, biased in ((GATE_AND_UP, case.w1_bias), (("down",), case.w2_bias)):
        problem = problem if biased else without_parts(problem, roles, "bias")
    return with_layer(
        problem,
        spec=case.spec,
        expert_scale=None,
        selection_bias=layer.selection_bias if case.e_score_correction_bias else None,
        shared=layer.shared if case.shared_experts else None,
        shared_gate=layer.shared_gate if case.shared_gate else None,
    )


def with_scheme(projection: Projection, **changes: Any) -> Projection:
    if projection.scheme.storage == "dense":
        return projection
    return replace(projection, scheme=structs.replace(projection.scheme, **changes))


def symmetric(projection: Projection) -> Projection:
    if "qzeros" not in projection.parts:
        return with_scheme(projection, symmetric=True)
    middle = 0x88888888 if projection.scheme.bits == 4 else 0x80808080
    zeros = torch.full_like(projection.parts["qzeros"], middle - 2**32)
    storage = "awq" if projection.scheme.storage == "awq" else "gptq_v2"
    return replace(with_scheme(projection, storage=storage), parts={**projection.parts, "qzeros": zeros})


def with_scales_of(source: str, target: str) -> Callable[[Mlp], Mlp]:
    def change(mlp: Mlp) -> Mlp:
        giver, taker = mlp.projections[source], mlp.projections[target]
        scales = {name: part for name, part in giver.parts.items() if "scale" in name}
        return replace(mlp, **{target: replace(taker, parts={**taker.parts, **scales})})

    return change
