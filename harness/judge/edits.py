"""Changed copies of a problem."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import msgspec
import torch
from torch import Tensor

from moehunt.cases.case import Case
from moehunt.cases.tensors.problem import LazyExperts, Problem
from moehunt.cases.tensors.stored_layer import Mlp, Projection

EVERY_ROLE = "gate up down"
Parts = dict[str, Tensor]


def with_layer(problem: Problem, **changes: Any) -> Problem:
    return replace(problem, layer=replace(problem.layer, **changes))


def with_routing(problem: Problem, **changes: Any) -> Problem:
    spec = problem.layer.spec
    return with_layer(
        problem, spec=msgspec.structs.replace(spec, routing=msgspec.structs.replace(spec.routing, **changes))
    )


def with_activation(problem: Problem, **changes: Any) -> Problem:
    spec = problem.layer.spec
    return with_layer(
        problem,
        spec=msgspec.structs.replace(spec, activation=msgspec.structs.replace(spec.activation, **changes)),
    )


def with_experts(problem: Problem, change: Callable[[Mlp], Mlp]) -> Problem:
    experts, shared = problem.layer.experts, problem.layer.shared
    return with_layer(
        problem,
        experts=LazyExperts(len(experts), lambda index: change(experts[index])),
        shared=shared and change(shared),
    )


def with_projections(problem: Problem, roles: str, change: Callable[[Projection], Projection]) -> Problem:
    return with_experts(
        problem,
        lambda mlp: replace(
            mlp, **{role: change(each) for role, each in mlp.projections.items() if role in roles}
        ),
    )


def with_parts(problem: Problem, roles: str, change: Callable[[Parts], Parts]) -> Problem:
    return with_projections(problem, roles, lambda each: replace(each, parts=change(dict(each.parts))))


def with_options_of(case: Case, problem: Problem) -> Problem:
    """A real layer less the parts that the case leaves out."""
    layer = problem.layer
    for roles, biased in (("gate up", case.w1_bias), ("down", case.w2_bias)):
        problem = problem if biased else with_parts(problem, roles, without("bias"))
    return with_layer(
        problem,
        spec=case.spec,
        expert_scale=None,
        selection_bias=layer.selection_bias if case.e_score_correction_bias else None,
        shared=layer.shared if case.shared_experts else None,
        shared_gate=layer.shared_gate if case.shared_gate else None,
    )


def without(*names: str) -> Callable[[Parts], Parts]:
    return lambda parts: {name: part for name, part in parts.items() if name not in names}


def with_scheme(projection: Projection, **changes: Any) -> Projection:
    if projection.scheme.storage == "dense":
        return projection
    return replace(projection, scheme=msgspec.structs.replace(projection.scheme, **changes))


def symmetric(projection: Projection) -> Projection:
    if "qzeros" not in projection.parts:
        return with_scheme(projection, symmetric=True)
    middle = 0x88888888 if projection.scheme.bits == 4 else 0x80808080
    zeros = torch.full_like(projection.parts["qzeros"], middle - 2**32)
    storage = "awq" if projection.scheme.storage == "awq" else "gptq_v2"
    return replace(with_scheme(projection, storage=storage), parts={**projection.parts, "qzeros": zeros})


def borrowing_scales(source: str, target: str) -> Callable[[Mlp], Mlp]:
    def change(mlp: Mlp) -> Mlp:
        lender, borrower = mlp.projections[source], mlp.projections[target]
        scales = {name: part for name, part in lender.parts.items() if "scale" in name}
        return replace(mlp, **{target: replace(borrower, parts={**borrower.parts, **scales})})

    return change
