"""Generates the arguments of a single stage, by parameter name. As for the layer, they must never change."""

from typing import Any

import torch
from torch import Tensor

from moehunt.cases.case import Case
from moehunt.cases.formats.writers.draw import Draw, pack
from moehunt.cases.formats.writers.weights import WRITERS
from moehunt.cases.ops import ACTIVATION_OPTIONS, QUANT_GROUP
from moehunt.cases.tensors.generate import generate, reference_device
from moehunt.cases.tensors.problem import TORCH_DTYPES, Problem
from moehunt.cases.tensors.rng import HashRng

Arguments = dict[str, Any]

_ROUTING = (
    "logit_values",
    "empty_slots",
    "repeated_ids",
    "topk_ids_dtype",
    "topk_weights_dtype",
    "expert_map",
)
_SMALLEST_AMAX = 2.0**-32  # an engine keeps its scales above 0 in the same way


def _thin(case: Case, device: str, fields: tuple[str, ...], **others: Any) -> Problem:
    """The inputs of a layer that has only these `fields` of `case`, and so costs next to nothing else."""
    sizes: dict[str, Any] = {"tokens": case.tokens, "experts": 1, "top_k": 1, "hidden": 1, "intermediate": 1}
    values = sizes | {name: getattr(case, name) for name in fields} | others
    return generate(Case(seed=case.seed, **values), reference_device(case, device))


def _routing(case: Case, device: str) -> Arguments:
    problem = _thin(case, device, ("experts", "top_k", "local_experts", *_ROUTING), routing="given")
    routing = {name: getattr(problem, name) for name in ("topk_weights", "topk_ids", "expert_map")}
    place = reference_device(case, device)
    return {name: None if each is None else each.to(place) for name, each in routing.items()}


def _rows(case: Case, device: str, rows: int, columns: int) -> Tensor:
    problem = _thin(case, device, ("dtype", "hidden_values"), tokens=rows, hidden=columns)
    return problem.hidden_states.to(reference_device(case, device))


def align(case: Case, device: str) -> Arguments:
    routing = _routing(case, device)
    return {
        "topk_ids": routing["topk_ids"],
        "num_experts": case.experts,
        "block_size": case.knobs["block_size"],
        "expert_map": routing["expert_map"],
    }


def permute(case: Case, device: str) -> Arguments:
    return {
        "hidden_states": _rows(case, device, case.tokens, case.hidden),
        "topk_ids": _routing(case, device)["topk_ids"],
        "num_experts": case.experts,
    }


def grouped_gemm(case: Case, device: str) -> Arguments:
    """M is the case's tokens, K its hidden size and N its intermediate size."""
    ids, x = _routing(case, device)["topk_ids"], _rows(case, device, case.tokens, case.hidden)
    arguments: Arguments = {
        "x": x,
        "group_sizes": ids.flatten().bincount(minlength=case.experts).int(),
        "block_shape": case.block_shape,
        "out_dtype": case.out_dtype and TORCH_DTYPES[case.out_dtype],
    }
    if case.input_quant:
        arguments |= _quantized(case, x) | {"out_dtype": x.dtype}
    return arguments


def grouped_gemm_weights(case: Case, device: str) -> Arguments:
    rng = HashRng(str(case.seed), reference_device(case, device)) / "grouped_gemm"
    experts, rows, columns, dtype = case.experts, case.intermediate, case.hidden, TORCH_DTYPES[case.dtype]
    gain = 2.0 ** -(columns.bit_length() // 2 + 5 * (case.weight_values == "small"))
    scale_dtype = torch.float32 if case.input_quant else dtype

    def write(rng: HashRng, count: int) -> dict[str, Tensor]:
        draw = Draw(rng, case.scheme, count, rows, columns, gain, case.weight_values, dtype, scale_dtype)
        return WRITERS[case.scheme.storage](draw)

    parts = rng.in_chunks(experts, rows * columns, write)
    arguments: Arguments = {
        "w": parts["weight"],
        "w_scale": parts.get("weight_scale"),
        "bias": ((rng / "bias").normal(experts, rows) * 0.5).to(dtype) if case.w1_bias else None,
        "weight_bits": case.weight_bits,
        "group_size": case.group_size if case.weight_scales == "group" else None,
    }
    if case.weight_bits and not case.input_quant:  # weight-only integers are unsigned, and packed
        offset = 2 ** (case.weight_bits - 1)
        arguments["w"] = pack(parts["weight"].short() + offset, case.weight_bits, 8).to(torch.uint8)
        if case.zero_points:
            arguments["w_zp"] = (parts["weight_zero_point"].short() + offset).to(torch.uint8)
    return arguments


def _quantized(case: Case, x: Tensor) -> Arguments:
    """`x` as 8-bit codes, with fp32 scales [M, groups] or [1, 1]."""
    width = min(case.scheme.input_group if case.input_quant == "fp8_group" else case.hidden, case.hidden)
    amax = (
        torch.nn.functional.pad(x.float().abs(), (0, -case.hidden % width)).unflatten(1, (-1, width)).amax(2)
    )
    if case.input_quant == "fp8_tensor":
        amax = amax.amax(0, keepdim=True) if case.tokens else amax.new_ones(1, 1)
    is_int8 = case.input_quant == "int8_token"
    scales = (amax.double().clamp(min=_SMALLEST_AMAX) / (127 if is_int8 else 448)).float()
    ratios = x.double() / scales.repeat_interleave(width, 1)[:, : case.hidden]
    codes = ratios.round().to(torch.int8) if is_int8 else ratios.float().to(torch.float8_e4m3fn)
    return {"x": codes, "x_scale": scales}


def activation(case: Case, device: str) -> Arguments:
    halves = 2 if case.spec.activation.gated else 1
    return {name: getattr(case, name) for name in ACTIVATION_OPTIONS} | {
        "gate_up": _rows(case, device, case.tokens, halves * case.intermediate),
        QUANT_GROUP: case.knobs.get(QUANT_GROUP),
    }


def quantize(case: Case, device: str) -> Arguments:
    return {"x": _rows(case, device, case.tokens, case.hidden), QUANT_GROUP: case.knobs[QUANT_GROUP]}


def combine(case: Case, device: str) -> Arguments:
    """No GEMM writes an empty or non-local slot. It holds stale numbers, and in every other token NaN."""
    routing = _routing(case, device)
    ids, expert_map = routing["topk_ids"], routing["expert_map"]
    rows = _rows(case, device, ids.numel(), case.hidden).view(*ids.shape, case.hidden)
    skipped = ids < 0 if expert_map is None else (ids < 0) | (expert_map[ids] < 0)
    skipped[::2] = False
    return routing | {
        "expert_outputs": rows.masked_fill(skipped[:, :, None], torch.nan),
        "routed_scaling_factor": case.routed_scaling_factor,
    }
