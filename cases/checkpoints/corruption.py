"""Corrupt checkpoints, which a loader must refuse: creating them, and detecting corrupt values."""

import os
from pathlib import Path
from typing import assert_never

from torch import Tensor

from moehunt.cases.case import Case
from moehunt.cases.errors import InvalidCheckpoint
from moehunt.cases.tensors.stored_layer import StoredLayer

_SCALES = (".scales", "_scales", ".weight_scale", ".weight_scale_inv")
_CODES = (".weight", ".qweight", ".weight_packed", "_blocks", "_proj")


def damage_tensors(case: Case, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """`tensors`, by name, with the corruption that `case.damage` asks for."""

    def last(*endings: str) -> str:
        return [name for name in tensors if name.endswith(endings)][-1]  # the routed experts come last

    match case.damage:
        case "missing_expert":
            kept = {
                name: each for name, each in tensors.items() if f".experts.{case.experts - 1}." not in name
            }
            return (
                kept if len(kept) < len(tensors) else tensors | {last(*_CODES): tensors[last(*_CODES)][:-1]}
            )
        case "missing_scale":
            return {name: each for name, each in tensors.items() if name != last(*_SCALES)}
        case "wrong_shape":
            name = last(*_CODES)
            return tensors | {name: tensors[name][:, [*range(tensors[name].shape[1]), 0]]}
        case "g_idx":
            index = tensors[last("g_idx")].clone()
            index[-1] = index.max() + 1
            return tensors | {last("g_idx"): index}
        case "input_scales":
            name = last("up_proj.input_scale", "w3.input_scale")
            return tensors | {name: tensors[name] * 2}
        case "cut_file" | None:
            return tensors
        case _:
            assert_never(case.damage)


def damage_files(case: Case, folder: Path) -> None:
    """Truncates a file of the checkpoint in `folder`, if `case.damage` asks for that."""
    if case.damage == "cut_file":
        file = max(folder.glob("*.safetensors"))
        os.truncate(file, file.stat().st_size - 1)


def check_values(layer: StoredLayer) -> None:
    """Raises if `layer` has an index out of range, or different input scales for gate and up."""
    table, experts = layer.token_table, layer.spec.experts
    if table is not None and (table.min() < 0 or table.max() >= experts):
        raise InvalidCheckpoint(f"the token table (tid2eid) names an expert outside 0 to {experts - 1}")
    for mlp in (*layer.experts, *filter(None, [layer.shared])):
        for projection in mlp.projections.values():
            groups = projection.scheme.scale_grid(projection.rows, projection.columns)[1]
            for suffix in projection.parts.keys() & {"g_idx", "weight_g_idx"}:
                index = projection.parts[suffix]
                if index.min() < 0 or index.max() >= groups:
                    raise InvalidCheckpoint(
                        f"tensor {projection.name}.{suffix} has a group outside 0 to {groups - 1}"
                    )
        if mlp.gate is None:
            continue
        for suffix in {"input_scale", "input_global_scale"} & mlp.gate.parts.keys() & mlp.up.parts.keys():
            gate, up = mlp.gate.parts[suffix].item(), mlp.up.parts[suffix].item()
            if gate != up:
                raise InvalidCheckpoint(
                    f"{mlp.gate.name}.{suffix} is {gate} but {mlp.up.name}.{suffix} is {up}; "
                    "they scale one input"
                )
