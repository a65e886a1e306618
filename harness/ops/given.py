"""An op on the caller's own tensors, which are checked first, since no case vouches for them."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from moehunt.cases.errors import InvalidInput
from moehunt.cases.fields import FIELDS, OPTIONS, parse_value
from moehunt.cases.ops import OPS, QUANT_GROUP
from moehunt.cases.search.constraints import check_knob
from moehunt.cases.search.parameters import check_companions, op_of
from moehunt.cases.spec import is_gated
from moehunt.cases.tensors.problem import TORCH_DTYPES
from moehunt.harness.judge.op import Op
from moehunt.harness.ops.registry import OP_CLASSES
from moehunt.harness.targets.target import Arguments
from moehunt.reference.stages.permute import is_local

_FLOATS, _INTEGERS = tuple(TORCH_DTYPES.values()), (torch.int32, torch.int64)
_CODES = (torch.float8_e4m3fn, torch.int8)
# A stage's tensors: their axes, of which "_" may have any size, and their dtypes. A layer checks its own.
_TENSORS = {
    "router_logits": ("tokens experts", _FLOATS),
    "e_score_correction_bias": ("experts", _FLOATS),
    "topk_ids": ("tokens top_k", _INTEGERS),
    "topk_weights": ("tokens top_k", _FLOATS),
    "expert_map": ("experts", _INTEGERS),
    "hidden_states": ("tokens hidden", _FLOATS),
    "expert_outputs": ("tokens top_k hidden", _FLOATS),
    "gate_up": ("tokens _", _FLOATS),
    "x": ("tokens K", (*_FLOATS, *_CODES)),
    "w": ("experts N _", (*_FLOATS, *_CODES, torch.uint8)),
    "group_sizes": ("experts", _INTEGERS),
    "bias": ("experts N", _FLOATS),
    "x_scale": ("_ _", _FLOATS),
    "w_scale": ("experts _ _", _FLOATS),
    "w_zp": ("experts N _", (torch.uint8,)),
}


def op_on(arguments: Arguments) -> Op:
    """The op that a function with these arguments computes. Raises `InvalidInput` if they fit none."""
    given = {name: value for name, value in arguments.items() if value is not None}
    name = op_of(given, given, None)
    for key, value in given.items():
        if isinstance(value, Tensor) and value.dtype == torch.float64:
            raise InvalidInput(f"{key} is float64; cast it to the dtype that the kernel gets")
    if len(devices := {str(each.device) for each in given.values() if isinstance(each, Tensor)}) > 1:
        raise InvalidInput(f"the tensors are on several devices: {', '.join(sorted(devices))}")
    if not OPS[name].is_layer:
        given |= {key: _option(name, key, value) for key, value in given.items() if key not in _TENSORS}
        check_companions(name, given)
        for problem in _misfits(given, _sizes(given)):
            raise InvalidInput(problem)
    return OP_CLASSES[name].of(**given)


def _option(op: str, name: str, value: Any) -> Any:
    if name in OPS[op].knobs:
        check_knob(op, name, value)
    elif name == "out_dtype":
        return TORCH_DTYPES[parse_value(name, value)]
    elif name == "block_shape":
        if not isinstance(value, list | tuple) or len(value) != 2 or None in value:
            raise InvalidInput(f"block_shape must be [rows, columns], not {value!r}")
        return [parse_value("group_size", side) for side in value]
    elif name in (*OPTIONS, "top_k", "num_experts"):
        return parse_value("experts" if name == "num_experts" else name, value)
    return value


def _sizes(given: Arguments) -> dict[str, int]:
    """The size of each named axis, on which all tensors must agree."""
    sizes = {"experts": given["num_experts"]} if "num_experts" in given else {}
    for name in given.keys() & _TENSORS.keys():
        if not isinstance(given[name], Tensor):
            raise InvalidInput(f"{name} is a {type(given[name]).__name__}, not a tensor or an array")
    for name, (axes, dtypes) in _TENSORS.items():
        if (tensor := given.get(name)) is None:
            continue
        if tensor.dtype not in dtypes:
            raise InvalidInput(f"{name} is {tensor.dtype}, not {' or '.join(map(str, dtypes))}")
        known = [sizes.get(axis, axis) for axis in axes.split()]
        pairs = zip(axes.split(), tensor.shape, strict=False)
        if tensor.dim() != len(known) or any(sizes.setdefault(a, n) != n for a, n in pairs if a != "_"):
            raise InvalidInput(f"{name} has shape {list(tensor.shape)}, not [{', '.join(map(str, known))}]")
        if 0 in tensor.shape[1:]:
            raise InvalidInput(f"{name} has shape {list(tensor.shape)}; only its first axis may be empty")
    return sizes


def _misfits(given: Arguments, sizes: dict[str, int]) -> Iterator[str]:
    """Values for which no answer is right. Only a slot that the combine skips may hold NaN."""
    if (ids := given.get("topk_ids")) is not None and (
        (ids < -1) | (ids >= sizes.get("experts", 2**31 - 1))
    ).any():
        yield "topk_ids must hold -1, or the id of an expert"
    if (expert_map := given.get("expert_map")) is not None and (expert_map < -1).any():
        yield "expert_map must hold -1, or a local index"
    for name, value in given.items():
        if name == "expert_outputs" and ids is not None:
            value = value[is_local(ids.long(), expert_map)]
        if isinstance(value, Tensor) and not value.float().isfinite().all():
            yield f"{name} holds NaN or inf; leave out padding rows, or look upstream"
    columns = sizes.get("K", 0)
    if "gate_up" in given:
        kind = given.get("activation", "silu")
        for name in given.keys() & FIELDS.keys():
            if (condition := FIELDS[name].requires) and not condition.holds(kind):
                yield f"{name} needs {condition.description}, not {kind}"
        columns, odd = divmod(given["gate_up"].shape[1], 1 + is_gated(kind))
        if odd:
            yield "gate_up has an odd number of columns"
    if columns % given.get(QUANT_GROUP, 1):
        yield f"{QUANT_GROUP} does not divide the {columns} columns"
    if "w" in given:
        yield from _gemm_misfits(given, sizes["tokens"], sizes["N"], columns)
    elif "x" in given and given["x"].dtype in _CODES:
        yield "x is quantized already"


def _gemm_misfits(given: Arguments, m: int, n: int, k: int) -> Iterator[str]:
    x, w, sizes = given["x"], given["w"], given["group_sizes"]
    if (sizes < 0).any() or int(sizes.sum()) != m:
        yield f"group_sizes must add up to the {m} rows of x"
    bits, is_packed = given.get("weight_bits"), w.dtype == torch.uint8
    if 8 * w.shape[2] != k * (bits or 8) or (is_packed and not bits):
        yield f"w has shape {list(w.shape)}, which with its weight_bits does not give the {k} columns of x"
    if not is_packed and (bits == 4 or "w_zp" in given):
        yield f"4-bit weights, and those with a w_zp, are uint8; w is {w.dtype}"
    rows, columns = given.get("block_shape", (1, given.get("group_size", k)))
    groups = -(-k // columns)
    per_tensor = [(1, 1)] if groups == 1 and "block_shape" not in given else []
    grids = {"x_scale": [(m, groups), *per_tensor], "w_scale": [(-(-n // rows), groups), *per_tensor]}
    for name, codes in (("x_scale", x), ("w_scale", w)):
        if (name in given) == (codes.dtype in _FLOATS):
            yield f"{name} goes with 8-bit or packed values, and these are {codes.dtype}"
        elif name in given and tuple(given[name].shape[-2:]) not in grids[name]:
            yield f"{name} has shape {list(given[name].shape)}, and should end in {list(grids[name][0])}"
    if "w_zp" in given and given["w_zp"].shape != given["w_scale"].shape:
        yield f"w_zp has shape {list(given['w_zp'].shape)}, and w_scale {list(given['w_scale'].shape)}"
