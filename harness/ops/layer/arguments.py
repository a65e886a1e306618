"""A problem as the arguments that a plain function asks for."""

from collections.abc import Callable, Collection
from typing import cast

import torch
from torch import Tensor

from moehunt.cases.case import Case
from moehunt.cases.fields import PASSED
from moehunt.cases.formats.writers.draw import pack
from moehunt.cases.tensors.problem import TORCH_DTYPES, Problem
from moehunt.cases.tensors.stored_layer import Mlp, Projection
from moehunt.harness.targets.target import Arguments

PER_TOKEN = ("hidden_states", "router_logits", "topk_weights", "topk_ids", "input_ids")


def call_arguments(case: Case, problem: Problem) -> Arguments:
    """What changes from call to call. For "custom" routing, ids and weights are what the function returns."""
    tensors = {name: getattr(problem, name) for name in PER_TOKEN}
    placed = {
        name: None if each is None else each.to(problem.target_device) for name, each in tensors.items()
    }
    if problem.input_ids is None:  # the name stays free for a function's knob
        del placed["input_ids"]
    return placed | {"out_dtype": case.out_dtype and TORCH_DTYPES[case.out_dtype]}


def layer_arguments(case: Case, problem: Problem, named: Collection[str]) -> Arguments:
    """The weights and options among the `named` parameters, in the layouts of docs/targets.md."""
    layer, dtype, device = problem.layer, problem.hidden_states.dtype, problem.target_device
    experts = layer.experts
    if problem.expert_map is not None:
        experts = [
            experts[index]
            for index in problem.expert_map.argsort()[int((problem.expert_map < 0).sum()) :].tolist()
        ]

    def placed(tensor: Tensor | None, dtype: torch.dtype) -> Tensor | None:
        return None if tensor is None else tensor.to(device, dtype)

    def stacked(
        which: int, mlps: Collection[Mlp], take: Callable[[Projection], Tensor | None], joined: bool = True
    ) -> Tensor | None:
        pieces = [take(each) for mlp in mlps for each in _halves(mlp, which)[0 if joined else -1 :]]
        present = [piece for piece in pieces if piece is not None]
        return (
            torch.stack(present).unflatten(0, (len(mlps), -1)).flatten(1, 2).to(device) if present else None
        )

    arguments: Arguments = {name: getattr(case, name) for name in PASSED} | {
        "e_score_correction_bias": placed(layer.selection_bias, torch.float32),
        "expert_map": placed(problem.expert_map, torch.int32),
        "shared_gate": placed(layer.shared_gate, dtype),
        "per_act_token": case.input_quant in ("fp8_token", "int8_token"),
        "block_shape": case.block_shape,
        "group_size": case.group_size if case.weight_scales == "group" else None,
        "routing_function": None,
    }
    weight_only = case.format == "int" and case.input_quant is None
    for which in (1, 2):
        weight = stacked(
            which, experts, _unsigned_codes if weight_only else lambda each: each.parts["weight"]
        )
        scale = stacked(which, experts, _scale_grid, joined=case.weight_scales != "tensor")
        static = _halves(experts[0], which)[0].parts.get("input_scale")
        shared = placed(
            stacked(which, [layer.shared] if layer.shared else [], lambda each: each.parts["weight"]), dtype
        )
        arguments |= {
            f"w{which}": weight if case.weight_bits else placed(weight, dtype),
            f"w{which}_bias": placed(stacked(which, experts, lambda each: each.parts.get("bias")), dtype),
            f"w{which}_scale": placed(scale, dtype if weight_only else torch.float32),
            f"w{which}_zp": stacked(which, experts, _unsigned_zeros) if case.zero_points else None,
            f"a{which}_scale": None if static is None else static.reshape(()).to(device, torch.float32),
            f"shared_w{which}": None if shared is None else shared[0],
        }
    return {name: value for name, value in arguments.items() if name in named}


def _halves(mlp: Mlp, which: int) -> list[Projection]:
    return [mlp.down] if which == 2 else [mlp.up] if mlp.gate is None else [mlp.gate, mlp.up]


def _scale_grid(projection: Projection) -> Tensor | None:
    scale = projection.parts.get("weight_scale")
    return (
        None
        if scale is None
        else scale.float().reshape(projection.scheme.scale_grid(projection.rows, projection.columns))
    )


def _unsigned_codes(projection: Projection) -> Tensor:
    bits = projection.scheme.bits
    return pack(projection.parts["weight"].long() + 2 ** (bits - 1), bits, word_bits=8).to(torch.uint8)


def _unsigned_zeros(projection: Projection) -> Tensor:
    return cast(
        Tensor,
        (projection.parts["weight_zero_point"].long() + 2 ** (projection.scheme.bits - 1)).to(torch.uint8),
    )
