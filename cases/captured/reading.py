"""A dump as a case, with every tensor held to the shape and dtype that the case implies."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from moehunt.cases.captured.file import read_file
from moehunt.cases.case import DEFAULTS, Case
from moehunt.cases.dtypes import short_name
from moehunt.cases.errors import InvalidInput
from moehunt.cases.fields import parse_value
from moehunt.cases.formats.parts import E4M3, FLOATS, Part, check_part
from moehunt.cases.search.constraints import validate
from moehunt.cases.tensors.problem import TORCH_DTYPES

Tensors = dict[str, Tensor]
_INTEGERS = (torch.int32, torch.int64)
_AXES = {
    "hidden_states": "tokens, hidden",
    "w1": "experts, 2 x intermediate, hidden",
    "w2": "experts, hidden, intermediate",
    "router_logits": "tokens, experts",
    "topk_ids": "tokens, top_k",
    "expert_map": "experts",
    "shared_w2": "hidden, shared width",
}


@dataclass(frozen=True)
class Dump:
    case: Case  # its sizes and options. Of `expert_map` and the selection bias, only that they are there
    tensors: Tensors
    device: str  # on which `output` was computed


def read_dump(path: Path) -> Dump:
    try:
        tensors, options = read_file(path)
        return dump_of(tensors, options, options.pop("device", "cuda"))
    except InvalidInput as error:
        raise InvalidInput(f"{path}: {error}") from error


def dump_of(tensors: Tensors, options: dict[str, Any], device: str) -> Dump:
    """One call of the layer, from its tensors and its other arguments by parameter name."""
    case = _case(tensors, options)
    parts = _parts(case, len(tensors["w1"]))
    for name, part in parts.items():
        check_part(name, tensors.get(name), part)
    if spare := tensors.keys() - parts.keys():
        raise InvalidInput(f"tensor {min(spare)} has no use beside the others; see docs/targets.md")
    tensors = {name: tensor.reshape(parts[name].shape) for name, tensor in tensors.items()}
    return Dump(_with_values(case, tensors), tensors, device)


def _case(tensors: Tensors, options: dict[str, Any]) -> Case:
    for name, axes in _AXES.items():
        if name in tensors and tensors[name].dim() != axes.count(",") + 1:
            raise InvalidInput(f"tensor {name} has shape {list(tensors[name].shape)}, not [{axes}]")
        if name in ("hidden_states", "w1", "w2") and name not in tensors:
            raise InvalidInput(f"tensor {name} is missing")
    tokens, hidden = tensors["hidden_states"].shape
    values = {name: value for name, value in options.items() if name in DEFAULTS} | _routing(tensors, options)
    values |= {"tokens": tokens, "hidden": hidden, "dtype": _float_name("hidden_states", tensors)}
    values |= {"experts": len(tensors.get("expert_map", tensors["w1"]))}
    values |= _quantization(tensors, options, hidden)
    values["intermediate"] = tensors["w2"].shape[2] * (2 if values.get("weight_bits") == 4 else 1)
    values |= {name: name in tensors for name in ("w1_bias", "w2_bias", "shared_gate")}
    values |= {"expert_map": "scattered"} if "expert_map" in tensors else {}
    values |= {"e_score_correction_bias": "small"} if "e_score_correction_bias" in tensors else {}
    if "shared_w2" in tensors:
        values |= {"shared_experts": 1, "shared_intermediate": tensors["shared_w2"].shape[1]}
    elif shared := tensors.keys() & {"shared_w1", "shared_gate"}:
        raise InvalidInput(f"tensor shared_w2 is missing beside {min(shared)}")
    parsed = {name: parse_value(name, value) for name, value in values.items()}
    return validate(Case(**{name: value for name, value in parsed.items() if value != DEFAULTS.get(name)}))


def _float_name(name: str, tensors: Tensors) -> str:
    check_part(name, tensors.get(name), Part(FLOATS, tuple(tensors[name].shape) if name in tensors else ()))
    return short_name(tensors[name].dtype)


def _routing(tensors: Tensors, options: dict[str, Any]) -> dict[str, Any]:
    if ("router_logits" in tensors) == bool(tensors.keys() & {"topk_weights", "topk_ids"}):
        raise InvalidInput("it must hold either router_logits, or topk_weights and topk_ids")
    if "router_logits" in tensors:
        if "top_k" not in options:
            raise InvalidInput("router_logits needs top_k in the file's metadata")
        return {"top_k": options["top_k"], "logits_dtype": _float_name("router_logits", tensors)}
    if (ids := tensors.get("topk_ids")) is None:
        raise InvalidInput("tensor topk_ids is missing")
    return {
        "routing": "given",
        "top_k": options.get("top_k", ids.shape[1]),
        "topk_weights_dtype": _float_name("topk_weights", tensors),
        "topk_ids_dtype": "int64" if ids.dtype == torch.int64 else "int32",
    }


def _quantization(tensors: Tensors, options: dict[str, Any], hidden: int) -> dict[str, Any]:
    w1 = tensors["w1"]
    if w1.dtype in FLOATS:
        return {}
    if w1.dtype not in (*E4M3, torch.int8, torch.uint8):
        raise InvalidInput(f"tensor w1 is {w1.dtype}, not a float, float8_e4m3fn, int8 or packed uint8")
    if missing := {"w1_scale", "w2_scale"} - tensors.keys():
        raise InvalidInput(f"tensor {min(missing)} is missing, and the weights are {w1.dtype}")
    scale = tensors["w1_scale"]
    if w1.dtype == torch.uint8:
        groups = [tensors[name].shape[-1] if tensors[name].dim() else 1 for name in ("w1_scale", "w2_scale")]
        group = options.get("group_size", hidden // max(1, groups[0]) if max(groups) > 1 else None)
        return {
            "format": "int",
            "weight_bits": options.get("weight_bits", 4 if w1.shape[2] < hidden else 8),
            "weight_scales": "group" if group else "channel",
            "group_size": group,
            "zero_points": "w1_zp" in tensors,
        }
    kind = "int8" if w1.dtype == torch.int8 else "fp8"
    values = {"format": kind.removesuffix("8") if kind == "int8" else kind, "weight_bits": 8}
    if block := options.get("block_shape"):
        if tensors["w2"].shape[2] % block[0] or kind == "int8":
            raise InvalidInput("blocks need FP8 weights, and must not straddle gate and up")
        sides = {"group_size": block[1], "block_rows": None if block[0] == block[1] else block[0]}
        return values | sides | {"weight_scales": "block", "input_quant": "fp8_group"}
    if scale.numel() not in (len(w1), len(w1) * w1.shape[1]):
        raise InvalidInput(
            f"tensor w1_scale has shape {list(scale.shape)}: one scale for each expert or each row is right, "
            "or else block_shape in the file's metadata"
        )
    inputs = "static" if "a1_scale" in tensors else "token" if options.get("per_act_token") else "tensor"
    if (inputs == "static" and options.get("per_act_token")) or (kind, inputs) == ("int8", "tensor"):
        raise InvalidInput(
            f"{kind} weights need either a1_scale and a2_scale, or per_act_token, and not both"
        )
    per_tensor = max(scale.numel(), tensors["w2_scale"].numel()) == len(w1)
    for name in ("w1_scale", "w2_scale"):  # engines leave out axes of size 1
        tensors[name] = tensors[name][(..., *[None] * (3 - tensors[name].dim()))]
    return values | {
        "weight_scales": "tensor" if per_tensor else "channel",
        "input_quant": f"{kind}_{inputs}",
    }


def _parts(case: Case, local: int) -> dict[str, Part]:
    """Every tensor that a dump of this case has, or may have."""
    dtype, gates = (TORCH_DTYPES[case.dtype],), 1 + case.spec.activation.gated
    parts = {
        "hidden_states": Part(dtype, (case.tokens, case.hidden)),
        "output": Part((TORCH_DTYPES[case.output_dtype],), (case.tokens, case.hidden), required=False),
        "expert_map": Part(_INTEGERS, (case.experts,), required=False),
    }
    if case.routing == "logits":
        parts["router_logits"] = Part(FLOATS, (case.tokens, case.experts))
        parts["e_score_correction_bias"] = Part(FLOATS, (case.experts,), required=False)
    else:
        parts["topk_weights"] = Part(FLOATS, (case.tokens, case.top_k))
        parts["topk_ids"] = Part(_INTEGERS, (case.tokens, case.top_k))
    if width := case.spec.shared_intermediate:
        parts["shared_w1"] = Part(dtype, (gates * width, case.hidden))
        parts["shared_w2"] = Part(dtype, (case.hidden, width))
        parts["shared_gate"] = Part(dtype, (case.hidden,), required=False)
    weight_only = case.weight_bits is not None and case.input_quant is None
    codes = {"unquantized": dtype, "fp8": E4M3, "int": (torch.uint8 if weight_only else torch.int8,)}
    sides = {1: (gates * case.intermediate, case.hidden), 2: (case.hidden, case.intermediate)}
    for which, (rows, columns) in sides.items():
        parts[f"w{which}"] = Part(codes[case.format], (local, rows, columns * (case.weight_bits or 8) // 8))
        parts[f"w{which}_bias"] = Part(dtype, (local, rows), required=False)
        grid = (local, *case.scheme.scale_grid(rows, columns))
        if case.weight_bits:
            parts[f"w{which}_scale"] = Part(dtype if weight_only else FLOATS, grid)
        if case.zero_points:
            parts[f"w{which}_zp"] = Part((torch.uint8,), grid)
        if "static" in str(case.input_quant):
            parts[f"a{which}_scale"] = Part(FLOATS, ())
    return parts


def _with_values(case: Case, tensors: Tensors) -> Case:
    """Rejects values for which no answer is right, and notes empty slots and repeated ids in the case."""
    for name, tensor in tensors.items():
        pieces = tensor if tensor.dim() == 3 else [tensor]  # an expert at a time, as FP8 must be widened
        if (
            name != "output"
            and tensor.is_floating_point()
            and not all(each.float().isfinite().all() for each in pieces)
        ):
            raise InvalidInput(f"tensor {name} holds NaN or inf; leave out padding rows, or look upstream")
        if name.endswith("_zp") and int(tensor.max()) >= 2 ** (case.weight_bits or 8):
            raise InvalidInput(f"tensor {name} must hold one zero point of {case.weight_bits} bits a byte")
    local = len(tensors["w1"])
    local_index = tensors.get("expert_map", torch.arange(local))
    if not local or sorted(local_index[local_index != -1].tolist()) != list(range(local)):
        raise InvalidInput(f"expert_map must name each of w1's {local} experts once, and else hold -1")
    if (ids := tensors.get("topk_ids")) is None:
        return case
    if ((ids < -1) | (ids >= case.experts)).any():
        raise InvalidInput(f"topk_ids must hold -1 to {case.experts - 1}; global ids need an expert_map")
    ordered = ids.sort(1).values
    repeats = (ordered[:, 1:] == ordered[:, :-1]) & (ordered[:, 1:] >= 0)
    return case.replace(empty_slots=bool((ids < 0).any()), repeated_ids=bool(repeats.any()))
