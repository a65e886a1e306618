"""Each quantization tool's `quantization_config`: reading it into a `Scheme`, and writing it for a case."""

import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, NoReturn

import torch
from msgspec.structs import replace

from moehunt.cases.case import MAX_WIDTH, Case
from moehunt.cases.errors import InvalidCheckpoint, unknown
from moehunt.cases.formats.parts import FLOATS
from moehunt.cases.formats.table import FORMATS
from moehunt.cases.scheme import DENSE, InputQuant, Scheme, Storage

Settings = Mapping[str, Any]
Parts = Mapping[str, torch.Tensor]

MXFP4 = Scheme(storage="mxfp4", bits=4, granularity="group", group_columns=32)


def scheme_of(settings: Settings | None, name: str, parts: Parts) -> Scheme:
    """The scheme of the projection `name`, which has the tensors `parts`, under the config's `settings`.

    The tensors decide whether it is quantized. The config's ignore lists only repeat that.
    """
    plain = "weight" in parts and parts["weight"].dtype in FLOATS and parts.keys() <= {"weight", "bias"}
    if plain or not settings:
        return DENSE
    method = str(settings.get("quant_method"))
    if method not in TOOLS:
        raise InvalidCheckpoint(unknown("quant_method", method, TOOLS))
    try:
        return TOOLS[method].read(settings, name, parts)
    except KeyError as error:
        raise InvalidCheckpoint(f"quantization_config has no {error}") from error
    except (TypeError, AttributeError, re.error) as error:
        raise InvalidCheckpoint(f"quantization_config is malformed: {error}") from error


def quantization_config(case: Case, unquantized: list[str]) -> dict[str, Any]:
    """The `quantization_config` of a quantized `case`, which excludes the modules named in `unquantized`."""
    tool = FORMATS[case.format].tool
    assert tool is not None
    return {"quant_method": tool} | TOOLS[tool].write(case, unquantized)


def _unsupported(name: str, what: str) -> NoReturn:
    raise InvalidCheckpoint(f"{name}: {what} is not a supported quantization")


def _positive(value: object, key: str) -> int:
    if type(value) is not int or not 1 <= value <= MAX_WIDTH:
        raise InvalidCheckpoint(
            f"quantization_config: {key} is {value!r}, not an integer from 1 to {MAX_WIDTH}"
        )
    return value


def _flag(settings: Settings, key: str) -> bool:
    if (value := settings.get(key, True)) not in (True, False):
        raise InvalidCheckpoint(f"quantization_config: {key} is {value!r}, not true or false")
    return bool(value)


def _grouped(scheme: Scheme, size: object) -> Scheme:
    if size == -1:
        return replace(scheme, granularity="channel")
    return replace(scheme, granularity="group", group_columns=_positive(size, "group_size"))


def _blocked(scheme: Scheme, block: Any) -> Scheme:
    sides = [int(side) for side in re.findall(r"\d+", block)] if isinstance(block, str) else block
    if len(sides) != 2:
        raise InvalidCheckpoint(f"quantization_config: the block is {block!r}, not two sizes")
    rows, columns = (_positive(side, "the block size") for side in sides)
    return replace(scheme, granularity="block", group_rows=rows, group_columns=columns)


def _read_gptq(settings: Settings, name: str, parts: Parts) -> Scheme:
    for pattern, override in (settings.get("dynamic") or {}).items():
        if not pattern.startswith("-:") and re.match(pattern.removeprefix("+:"), name):
            settings = {**settings, **override}
            break
    version = settings.get("checkpoint_format") or settings.get("format") or "gptq"
    if version not in ("gptq", "gptq_v2") or settings.get("is_marlin_format"):
        _unsupported(name, f"GPTQ repacked as {'marlin' if version == 'gptq' else version}")
    if settings["bits"] not in (4, 8):
        _unsupported(name, f"{settings['bits']}-bit GPTQ")
    storage: Storage = "gptq" if version == "gptq" else "gptq_v2"
    scheme = Scheme(storage=storage, bits=int(settings["bits"]), symmetric=_flag(settings, "sym"))
    return _grouped(scheme, settings["group_size"])


def _write_gptq(case: Case, unquantized: list[str]) -> dict[str, Any]:
    return {
        "bits": case.weight_bits,
        "group_size": case.group_size or -1,
        "sym": not case.zero_points,
        "desc_act": case.act_order,
        "checkpoint_format": case.format,
        "dynamic": {f"-:{re.escape(name)}$": {} for name in unquantized},
    }


def _read_awq(settings: Settings, name: str, parts: Parts) -> Scheme:
    version = str(settings.get("version") or settings.get("format") or "gemm").lower()
    if version != "gemm" or settings["bits"] != 4:
        _unsupported(name, f"{settings['bits']}-bit AWQ of version {version}")
    return _grouped(Scheme(storage="awq", bits=4, symmetric=False), settings["group_size"])


def _write_awq(case: Case, unquantized: list[str]) -> dict[str, Any]:
    return {
        "bits": 4,
        "group_size": case.group_size or -1,
        "zero_point": True,
        "version": "gemm",
        "modules_to_not_convert": unquantized,
    }


def _read_fp8(settings: Settings, name: str, parts: Parts) -> Scheme:
    static = settings.get("activation_scheme") == "static"
    scheme = Scheme(storage="fp8", bits=8, inputs="fp8_static" if static else "fp8_tensor")
    if block := settings.get("weight_block_size"):
        scheme = _blocked(scheme, block)
        if not static:
            scheme = replace(scheme, inputs="fp8_group", input_group=scheme.group_columns)
    if "weight" in parts and parts["weight"].dtype == torch.int8:  # DeepSeek V4's E2M1 pairs
        return replace(MXFP4, inputs=scheme.inputs, input_group=scheme.input_group)
    return scheme


def _write_fp8(case: Case, unquantized: list[str]) -> dict[str, Any]:
    return {
        "activation_scheme": "dynamic",
        "weight_block_size": case.block_shape or [case.group_size] * 2,
        "scale_fmt": "ue8m0" if case.scale_dtype == "e8m0" else "float",
        "modules_to_not_convert": unquantized,
    }


def _read_modelopt(settings: Settings, name: str, parts: Parts) -> Scheme:
    algorithm = settings["quant_algo"]
    if algorithm == "FP8":
        return Scheme(storage="fp8", bits=8, inputs="fp8_static")
    if algorithm not in ("NVFP4", "W4A16_NVFP4"):
        _unsupported(name, f"ModelOpt's {algorithm}")
    scheme = Scheme(storage="nvfp4_modelopt", bits=4, inputs="nvfp4" if algorithm == "NVFP4" else None)
    return _grouped(scheme, settings.get("group_size", 16))


def _write_modelopt(case: Case, unquantized: list[str]) -> dict[str, Any]:
    if case.weight_bits == 8:
        return {"quant_algo": "FP8", "ignore": unquantized}
    return {
        "quant_algo": "NVFP4" if case.input_quant else "W4A16_NVFP4",
        "group_size": 16,
        "ignore": unquantized,
    }


CT_STORAGE: dict[str, Storage] = {
    "float-quantized": "fp8",
    "int-quantized": "int",
    "pack-quantized": "packed_int",
    "mxfp8-quantized": "mxfp8",
    "mxfp4-pack-quantized": "mxfp4",
    "nvfp4-pack-quantized": "nvfp4",
}
# By type, bits, strategy and whether the scales are dynamic.
CT_INPUTS: dict[tuple[str, int, str, bool | str], InputQuant] = {
    ("float", 8, "tensor", False): "fp8_static",
    ("float", 8, "tensor", True): "fp8_tensor",
    ("float", 8, "token", True): "fp8_token",
    ("float", 8, "group", True): "fp8_group",
    ("int", 8, "tensor", False): "int8_static",
    ("int", 8, "token", True): "int8_token",
    ("float", 4, "group", True): "mxfp4",
    ("float", 4, "tensor_group", "local"): "nvfp4",
}


def _config_group(settings: Settings, name: str) -> Settings:
    """A group that targets the projection by name or pattern comes before one that targets its class."""
    groups: list[Settings] = list(settings["config_groups"].values())
    for group in groups:
        for target in group["targets"]:
            if target == name or (target.startswith("re:") and re.match(target[3:], name)):
                return group
    for group in groups:
        if any(target.isidentifier() for target in group["targets"]):
            return group
    if len(groups) == 1:  # its patterns use the module's name in memory, which may not be the stored one
        return groups[0]
    raise InvalidCheckpoint(f"{name} is quantized, but no config group targets it")


def _read_compressed_tensors(settings: Settings, name: str, parts: Parts) -> Scheme:
    group = _config_group(settings, name)
    weights, layout = group["weights"], group.get("format") or settings["format"]
    if layout == "naive-quantized":
        layout = f"{weights['type']}-quantized"
    if layout not in CT_STORAGE or weights["num_bits"] not in (4, 8):
        _unsupported(name, f"{weights['num_bits']}-bit {layout}")
    scheme = Scheme(
        storage=CT_STORAGE[layout], bits=int(weights["num_bits"]), symmetric=_flag(weights, "symmetric")
    )
    match weights["strategy"]:
        case "tensor" | "channel" as granularity:
            scheme = replace(scheme, granularity=granularity)
        case "group" | "tensor_group":
            scheme = _grouped(scheme, weights["group_size"])
        case "block":
            scheme = _blocked(scheme, weights["block_structure"])
        case other:
            _unsupported(name, f"weight strategy {other}")
    if not (inputs := group.get("input_activations")):
        return scheme
    kind = CT_INPUTS.get((inputs["type"], inputs["num_bits"], inputs["strategy"], inputs["dynamic"]))
    if kind is None or not _flag(inputs, "symmetric"):
        shown = {key: inputs.get(key) for key in ("type", "num_bits", "strategy", "dynamic", "symmetric")}
        _unsupported(name, f"input_activations {shown}")
    if kind != "fp8_group":
        return replace(scheme, inputs=kind)
    if scheme.storage in ("mxfp8", "mxfp4") or "uint8" in str(inputs.get("scale_dtype")):
        return replace(scheme, inputs="mxfp8")
    return replace(scheme, inputs=kind, input_group=_positive(inputs["group_size"], "group_size"))


def _write_compressed_tensors(case: Case, unquantized: list[str]) -> dict[str, Any]:
    storage = FORMATS[case.format].storage
    layout = next(name for name, each in CT_STORAGE.items() if each == storage)
    weights = {
        "num_bits": case.weight_bits,
        "type": "int" if "int" in storage else "float",
        "symmetric": not case.zero_points,
        "strategy": "tensor_group" if storage == "nvfp4" else case.weight_scales,
        "group_size": case.group_size if case.weight_scales == "group" else None,
        "block_structure": case.block_shape,
        "dynamic": False,
        "actorder": "group" if case.act_order else None,
    }
    inputs: dict[str, Any] | None = None
    if case.input_quant:
        kind = "fp8_group" if case.input_quant == "mxfp8" else case.input_quant
        values = next(key for key, each in CT_INPUTS.items() if each == kind)
        inputs = dict(zip(("type", "num_bits", "strategy", "dynamic"), values, strict=True))
        inputs |= {"symmetric": True, "group_size": case.group_size if "group" in values[2] else None}
        if case.input_quant in ("mxfp8", "mxfp4"):
            inputs["scale_dtype"] = "torch.uint8"
    group = {"format": layout, "targets": ["Linear"], "weights": weights, "input_activations": inputs}
    return {
        "format": layout,
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": unquantized,
    }


class Tool(NamedTuple):
    """How one quantization tool describes its checkpoints."""

    read: Callable[[Settings, str, Parts], Scheme]
    write: Callable[[Case, list[str]], dict[str, Any]]
    scale_dtype: torch.dtype | None = None  # of the scales that it saves; None: the model's dtype


# By config.json's `quant_method`.
TOOLS: dict[str, Tool] = {
    "gptq": Tool(_read_gptq, _write_gptq, torch.float16),
    "awq": Tool(_read_awq, _write_awq, torch.float16),
    "compressed-tensors": Tool(_read_compressed_tensors, _write_compressed_tensors),
    "fp8": Tool(_read_fp8, _write_fp8, torch.float32),
    "mxfp4": Tool(
        lambda settings, name, parts: MXFP4, lambda case, unquantized: {"modules_to_not_convert": unquantized}
    ),
    "modelopt": Tool(_read_modelopt, _write_modelopt, torch.float32),
}
