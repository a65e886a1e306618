"""Writing a case's layer as the checkpoint that its family's and format's tools would write."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from moehunt.cases.case import Case
from moehunt.cases.checkpoints.corruption import damage_files, damage_tensors
from moehunt.cases.checkpoints.families import FAMILIES, LATENT_NAMES, PROJ_NAMES, Family
from moehunt.cases.checkpoints.folder import CONFIG, INDEX, SINGLE
from moehunt.cases.checkpoints.model_config import config_of
from moehunt.cases.files import write_object
from moehunt.cases.formats.table import FORMATS, UNQUANTIZED
from moehunt.cases.formats.tools import quantization_config
from moehunt.cases.scheme import DENSE
from moehunt.cases.tensors.stored_layer import Mlp, Projection, StoredLayer

LAYER = 1  # not 0, so that a loader has to use the number
_OTHER_LAYERS = (0, 10)  # the first that a loader meets, and one whose name starts like ours
_FUSED_SUFFIXES = {"weight": "", "bias": "_bias", "weight_packed": "_blocks", "weight_scale": "_scales"}


def write_checkpoint(case: Case, layer: StoredLayer, folder: Path) -> None:
    """Writes `layer` into `folder`, as layer `LAYER` of a model of the family and format of `case`."""
    family = FAMILIES[str(case.family)]
    prefix, *other_prefixes = (
        ".".join(filter(None, (family.layers, str(layer), family.block))) + "."
        for layer in (LAYER, *(_OTHER_LAYERS if case.other_layers else ()))
    )
    names = family.hash_layer_tensors if case.hash_routing else family.tensors
    tensors = {name: getattr(layer, field) for field, name in names.items()}
    if case.family == "ernie4_5_moe":
        tensors[family.tensors["selection_bias"]] = tensors[family.tensors["selection_bias"]][None]
    linears = {name: each for field, name in LATENT_NAMES.items() if (each := getattr(layer, field))}
    if layer.shared:
        linears |= _named(str(family.shared), layer.shared, family.shared_names or family.names)
    if layer.shared_gate is not None:
        tensors[family.tensors["shared_gate"]] = layer.shared_gate[None]
    if case.format == "mxfp4_gpt_oss" or (case.format == UNQUANTIZED and (family.fused or case.fused_layout)):
        tensors |= _fused(layer, family)
    else:
        for index, expert in enumerate(layer.experts):
            linears |= _named(f"experts.{index}", expert, family.names)
    for module, projection in linears.items():
        tensors |= {f"{module}.{suffix}": part for suffix, part in _as_saved(case, projection).items()}

    config: dict[str, Any] = config_of(case, max(_OTHER_LAYERS) if case.other_layers else LAYER)
    if case.format != UNQUANTIZED:
        skipped = [family.tensors["router"].removesuffix(".weight")]
        if case.shared_gate:
            skipped.append("shared_expert_gate")
        skipped += [module for module, each in linears.items() if each.scheme.storage == "dense"]
        config["quantization_config"] = quantization_config(
            case, [each + module for each in (prefix, *other_prefixes) for module in skipped]
        )
    write_object(folder / CONFIG, config)
    saved = damage_tensors(case, {prefix + name: tensor for name, tensor in tensors.items()})
    saved |= {each + name: _scrambled(tensor) for each in other_prefixes for name, tensor in tensors.items()}
    _save(saved, folder, case.files)
    damage_files(case, folder)


def joined(join: Callable[[list[Tensor], int], Tensor], tensors: Sequence[Tensor], axis: int = 0) -> Tensor:
    """`join(tensors, axis)` for `torch.cat` or `torch.stack`. It also works for FP8 tensors on a GPU."""
    dtype = tensors[0].dtype
    if dtype.itemsize > 1 or any(each.dtype != dtype for each in tensors):
        return join(list(tensors), axis)
    return join([each.view(torch.uint8) for each in tensors], axis).view(dtype)


def _scrambled(tensor: Tensor) -> Tensor:
    """Other values that are still valid: vectors, which may be shapes or indices, stay as they are."""
    if tensor.ndim == 2 and tensor.dtype == torch.int64:  # a token table: the order within a row is no change
        return tensor.roll(1, 0)
    return tensor if tensor.ndim < 2 else joined(torch.cat, [tensor[:, 1:], tensor[:, :1]], 1)


def _named(module: str, mlp: Mlp, names: Sequence[str]) -> dict[str, Projection]:
    """The projections by name. Two `names` ask for gate and up as one, which needs them unquantized."""
    if len(names) == 2 and mlp.gate and mlp.gate.scheme == mlp.up.scheme == DENSE:
        weight = torch.cat([mlp.gate.parts["weight"], mlp.up.parts["weight"]])
        gate_up = replace(mlp.up, rows=len(weight), parts={"weight": weight})
        return {f"{module}.{names[0]}": gate_up, f"{module}.{names[1]}": mlp.down}
    roles = dict(zip(("gate", "up", "down"), names if len(names) == 3 else PROJ_NAMES, strict=True))
    return {f"{module}.{roles[role]}": projection for role, projection in mlp.projections.items()}


def _as_saved(case: Case, projection: Projection) -> dict[str, Tensor]:
    tool, parts = FORMATS[case.format].tool, dict(projection.parts)
    for suffix in parts.keys() & {"weight_scale", "input_scale"}:
        if suffix == "input_scale" or projection.scheme.granularity == "tensor":
            parts[suffix] = parts[suffix].reshape(() if tool == "modelopt" else (1,))
    if tool in ("fp8", "w4afp8") and "weight_scale" in parts:
        parts["weight_scale_inv"] = parts.pop("weight_scale")
    if tool == "fp8" and "weight_packed" in parts:
        parts["weight"] = parts.pop("weight_packed").view(torch.int8)
    return parts


def _fused(layer: StoredLayer, family: Family) -> dict[str, Tensor]:
    def gate_up(expert: Mlp, part: str) -> Tensor:
        halves = [each.parts[part] for each in (expert.gate, expert.up) if each]
        return (
            joined(torch.stack, halves, 1).flatten(0, 1) if family.interleaved else joined(torch.cat, halves)
        )

    *first, second = family.fused_names
    sample = layer.experts[0]
    stacks = {
        (stem, part): [
            gate_up(each, part) if len(first) == 1 else each.projections[role].parts[part]
            for each in layer.experts
        ]
        for stem, role in zip(first, ("gate", "up"), strict=False)
        for part in sample.up.parts
    }
    stacks |= {
        (second, part): [each.down.parts[part] for each in layer.experts] for part in sample.down.parts
    }
    tensors = {}
    for (stem, part), each in stacks.items():
        stack = joined(torch.stack, each)
        if part == "weight" and family.input_major:
            stack = stack.mT
        tensors[stem + _FUSED_SUFFIXES[part]] = (
            stack.unflatten(2, (-1, 16)) if part == "weight_packed" else stack
        )
    return tensors


def _save(tensors: dict[str, Tensor], folder: Path, count: int) -> None:
    """Assigns tensors to `count` files round-robin, so that one projection spans several."""
    count = min(count, len(tensors))
    files = (
        [SINGLE] if count == 1 else [f"model-{at + 1:05}-of-{count:05}.safetensors" for at in range(count)]
    )
    placed = {name: files[at % count] for at, name in enumerate(tensors)}
    for file in files:
        own = {
            name: tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
            for name, tensor in tensors.items()
            if placed[name] == file
        }
        save_file(own, folder / file, metadata={"format": "pt"})
    if count > 1:
        write_object(folder / INDEX, {"metadata": {}, "weight_map": placed})
