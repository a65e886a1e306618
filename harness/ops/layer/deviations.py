"""What engines change on purpose in a quantized layer, each as a change to the problem.

A target that declares one of these conventions may follow it. For any other target it is a mistake.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import combinations, product

import torch
from torch.nn.functional import max_pool2d

from moehunt.cases.case import Case
from moehunt.cases.scheme import Scheme
from moehunt.cases.tensors.problem import Problem
from moehunt.cases.tensors.stored_layer import Mlp, Projection
from moehunt.harness.ops.layer import edits
from moehunt.harness.ops.layer.edits import PROJECTIONS
from moehunt.reference.arithmetic.emulation import Emulation
from moehunt.reference.decode import Decoder

Edit = Callable[[Problem], Problem]


def _merged(mlp: Mlp) -> Mlp:
    pair = mlp.gate, mlp.up
    if not all(each and (each.scheme.storage, each.scheme.granularity) == ("fp8", "tensor") for each in pair):
        return mlp
    assert mlp.gate is not None
    larger = torch.maximum(mlp.gate.parts["weight_scale"], mlp.up.parts["weight_scale"])

    def requantized(each: Projection) -> Projection:
        # vLLM and SGLang hold the weight in fp16 in between, which decides some codes.
        weight = (each.parts["weight"].float() * each.parts["weight_scale"].float()).half()
        codes = _e4m3(weight.float() / larger.float())
        return replace(each, parts={**each.parts, "weight": codes, "weight_scale": larger})

    return Mlp(requantized(mlp.gate), requantized(mlp.up), mlp.down)


def _in_fp8(each: Projection, ranks: int) -> Projection:
    """As vLLM prepares CUTLASS's W4A8 GEMM, which multiplies in FP8. `ranks` divide the columns."""
    if not _is_w4a8(each.scheme):
        return each
    decoded = Decoder(each.parts["weight_scale"].device)(each)
    assert decoded.scales is not None
    scales = decoded.scales.float().unflatten(1, (ranks, -1))
    of_row = (scales.abs().amax(2, keepdim=True) / 448).clamp(min=1 / (448 * 512))  # its quantizer's floor
    of_group = _e4m3(_e4m3(scales / of_row).float() / 8)  # so that the code -8 stays in range
    codes = _e4m3(decoded.codes.float() * of_group.float().flatten(1))
    parts = {name: part for name, part in each.parts.items() if not name.startswith("weight")}
    stored = replace(each, parts=parts | {"weight": codes, "weight_scale": 8 * of_row[..., 0]})
    span = {"group_rows": 1, "group_columns": each.columns // ranks}
    return edits.with_scheme(stored, storage="fp8", bits=8, granularity="block", **span)


def _under_powers_of_two(each: Projection) -> Projection:
    """As vLLM prepares block FP8 for DeepGEMM. Each scale comes anew from its block's largest weight."""
    if (each.scheme.storage, each.scheme.granularity) != ("fp8", "block"):
        return each
    weight = Decoder(each.parts["weight"].device)(each).weight.float()
    rows, columns = span = each.scheme.scale_span(each.rows, each.columns)
    amax = max_pool2d(weight.abs()[None], span, ceil_mode=True)[0].clamp(min=1e-4)  # its quantizer's floor
    scales = (amax / 448).log2().ceil().exp2()
    of_weight = scales.repeat_interleave(rows, 0).repeat_interleave(columns, 1)[: each.rows, : each.columns]
    return replace(each, parts={**each.parts, "weight": _e4m3(weight / of_weight), "weight_scale": scales})


def _is_w4a8(scheme: Scheme) -> bool:
    return (scheme.storage, scheme.bits, scheme.inputs) == ("packed_int", 4, "fp8_token") and scheme.symmetric


def _e4m3(values: torch.Tensor) -> torch.Tensor:
    return values.clamp(-448, 448).to(torch.float8_e4m3fn)


def _weights_in_fp8(ranks: int, problem: Problem) -> Problem:
    problem = edits.with_projections(problem, edits.GATE_AND_UP, partial(_in_fp8, ranks=1))
    return edits.with_projections(problem, ["down"], partial(_in_fp8, ranks=ranks))


def _sharing_input_scales(mlps: Sequence[Mlp]) -> list[Mlp]:
    """Each projection takes the scale with the widest range among those of its role."""
    changed = list(mlps)
    for role, (name, widest) in product(PROJECTIONS, (("input_scale", max), ("input_global_scale", min))):
        found = {at: mlp.projections[role] for at, mlp in enumerate(changed) if role in mlp.projections}
        scaled = {at: each for at, each in found.items() if name in each.parts}
        scale = widest((each.parts[name] for each in scaled.values()), key=float, default=torch.ones(()))
        for at, each in scaled.items():
            changed[at] = replace(changed[at], **{role: replace(each, parts={**each.parts, name: scale})})
    return changed


def _one_scale_for_each_rank(ranks: int, problem: Problem) -> Problem:
    experts = problem.layer.experts
    size = -(-len(experts) // ranks)
    runs = (_sharing_input_scales(experts[at : at + size]) for at in range(0, len(experts), size))
    return edits.with_layer(problem, experts=[each for run in runs for each in run])


def _one_scale_with_shared_expert(problem: Problem) -> Problem:
    """SGLang may run the shared expert as one more routed one."""
    assert problem.layer.shared is not None
    *experts, shared = _sharing_input_scales([*problem.layer.experts, problem.layer.shared])
    return edits.with_layer(problem, experts=experts, shared=shared)


def _with_schemes(**changes: object) -> Edit:
    return lambda problem: edits.with_projections(
        problem, PROJECTIONS, lambda each: edits.with_scheme(each, **changes)
    )


def _ways(name: str, case: Case, problem: Problem) -> list[Edit]:
    """The ways to follow this convention. There are none if it changes nothing on this case."""
    if name == "shared_input_scale":
        ways: list[Edit] = [partial(_one_scale_for_each_rank, ranks) for ranks in sorted({1, case.ep_size})]
        ways += [_one_scale_with_shared_expert] if problem.layer.shared else []
        return ways if case.input_quant in ("fp8_static", "int8_static", "nvfp4") else []
    scheme = case.scheme
    table: dict[str, tuple[bool, Edit]] = {
        "merged_weight_scales": (
            (scheme.storage, scheme.granularity) == ("fp8", "tensor") and case.spec.activation.gated,
            lambda problem: edits.with_experts(problem, _merged),
        ),
        "weights_in_fp8": (_is_w4a8(scheme), partial(_weights_in_fp8, case.tp_size)),
        "power_of_two_scales": (scheme.inputs == "fp8_group" and not scheme.ue8m0, _with_schemes(ue8m0=True)),
        "power_of_two_weight_scales": (
            (scheme.storage, scheme.granularity) == ("fp8", "block") and case.scale_dtype != "e8m0",
            lambda problem: edits.with_projections(problem, PROJECTIONS, _under_powers_of_two),
        ),
        "unquantized_inputs": (scheme.inputs is not None, _with_schemes(inputs=None)),
    }
    applies, edit = table[name]
    shared = problem.layer.shared  # it is a linear layer to the engines, so it may have other kernels

    def routed_only(problem: Problem) -> Problem:
        return edits.with_layer(edit(problem), shared=problem.layer.shared)

    def shared_only(problem: Problem) -> Problem:
        return edits.with_layer(problem, shared=edit(problem).layer.shared)

    # DeepGEMM may serve the linear layers beside any backend of the experts.
    apart = [routed_only, shared_only] if name == "power_of_two_weight_scales" else [routed_only]
    return ([edit, *apart] if shared else [edit]) if applies else []


def following(case: Case, problem: Problem, names: Collection[str]) -> Iterator[tuple[str, Problem]]:
    """The problem under each combination of these conventions, smallest first, as "one+another"."""
    ways = {name: found for name in sorted(names) if (found := _ways(name, case, problem))}
    for count in range(1, len(ways) + 1):
        for some in combinations(ways, count):
            for chosen in product(*(ways[name] for name in some)):
                changed = problem
                for edit in chosen:
                    changed = edit(changed)
                yield "+".join(some), changed


def cost(problem: Problem, changed: Problem, ids: torch.Tensor) -> float:
    """How far the change moves the exact output, relative to that, in the 2-norm."""
    exact, moved = (Emulation(each).run(ids) for each in (problem, changed))
    return float(((moved - exact).norm() / exact.norm()).nan_to_num(0, 0))
