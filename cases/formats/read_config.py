"""Reading each tool's `quantization_config` into a projection's `Scheme`. No torch.

A setting that changes the arithmetic is either in the scheme or refused by its name.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property, lru_cache
from typing import Any, NoReturn

from msgspec.structs import replace

from moehunt.cases.case import MAX_WIDTH
from moehunt.cases.errors import InvalidCheckpoint, unknown
from moehunt.cases.scheme import BLOCK_FP8, DENSE, W4AFP8, InputQuant, Scheme, Storage

Settings = Mapping[str, Any]

FP8 = Scheme(storage="fp8", bits=8)
MXFP4 = Scheme(storage="mxfp4", bits=4, granularity="group", group_columns=32)
MXFP8 = Scheme(storage="mxfp8", bits=8, granularity="group", group_columns=32, inputs="mxfp8")

# What a model calls these modules in memory, where transformers and vLLM rename them.
_RENAMED = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj", "block_sparse_moe": "mlp", "ffn": "mlp"}


@dataclass(frozen=True)
class Module:
    """A projection, by the `name` of its tensors. It is `routed` unless every token goes through it."""

    name: str
    routed: bool = True

    @cached_property
    def names(self) -> tuple[str, ...]:
        """Every name by which a config may mean it: as stored, or as in memory."""
        parts = self.name.removesuffix(".weight").split(".")
        in_memory = [_RENAMED.get(part, part) for part in parts]
        return tuple(
            dict.fromkeys(".".join(each) for each in (parts, [*parts[:-1], in_memory[-1]], in_memory))
        )

    @cached_property
    def paths(self) -> tuple[str, ...]:
        """Its names and then its parents', the nearest first, each from `layers` on."""
        split = [_from_layers(name).split(".") for name in self.names]
        return tuple(".".join(parts[:end]) for end in range(len(split[0]), 0, -1) for parts in split)


def declared_scheme(settings: Settings, module: Module) -> Scheme:
    """The scheme that `settings`, a `quantization_config`, gives `module` if that is quantized at all."""
    method = str(settings.get("quant_method")).lower()
    if method in REFUSED_METHODS:
        raise InvalidCheckpoint(
            f"quant_method {method!r} is {REFUSED_METHODS[method]}: that is not supported"
        )
    if method not in METHODS:
        raise InvalidCheckpoint(unknown("quant_method", method, METHODS))
    with _malformed_settings():
        return METHODS[method](settings, module)


def is_excluded(settings: Settings, module: Module) -> bool:
    """Whether `settings` leave `module` unquantized. Where there are tensors, they decide this."""
    with _malformed_settings():
        keys = ("ignore", "ignored_layers", "exclude", "exclude_modules", "modules_to_not_convert")
        patterns = [pattern for key in keys for pattern in settings.get(key) or ()]
        patterns += [f"re:{each[2:]}" for each in settings.get("dynamic") or () if each.startswith("-:")]
        if layers := settings.get("quantized_layers"):
            return _entry_for(layers, module) is None and not settings.get("moe_quant_algo")
        relevant = (pattern for pattern in patterns if _layer_in(pattern) in module.name)
        return any(_matches(pattern, module) or _names_a_parent(pattern, module) for pattern in relevant)


def check_runtime_steps(settings: Settings, module: Module) -> None:
    """Refuses what is done to a projection's input or output at run time, even if its weight is plain."""
    with _malformed_settings():
        for name, scheme in ((settings.get("transform_config") or {}).get("config_groups") or {}).items():
            for step in scheme["apply"]:
                applies = _targets(step["targets"], module) and not _targets(step.get("ignore") or (), module)
                if step["location"] in ("input", "output") and applies:
                    _unsupported(module, f"the online {scheme['type']} transform {name} in transform_config")
        for step in _as_list(settings.get("algo_config") or []):
            if step.get("name") == "rotation" and (step.get("r4") or step.get("online_r1_rotation")):
                _unsupported(module, "the online rotation in algo_config")
        for key in ("rotation_config", "rotation_configs", "hadamard_config", "rotation", "adapter"):
            if settings.get(key):
                _unsupported(module, key)
        for group in (settings.get("config_groups") or {}).values():
            inputs_only = group.get("input_activations") and not group.get("weights")
            if inputs_only and _targets(group["targets"], module) and not is_excluded(settings, module):
                _unsupported(module, "input_activations without weights")


@contextmanager
def _malformed_settings() -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        raise InvalidCheckpoint(f"quantization_config has no {error}") from error
    except (TypeError, AttributeError, re.error) as error:
        raise InvalidCheckpoint(f"quantization_config is malformed: {error}") from error


def _unsupported(module: Module, what: str) -> NoReturn:
    raise InvalidCheckpoint(f"{module.name}: {what} is not a supported quantization")


def _require(settings: Settings, module: Module, **allowed: tuple[object, ...]) -> None:
    """Refuses each key in `allowed` that `settings` has with another value. Null counts as absent."""
    for key, values in allowed.items():
        if settings.get(key) not in (None, *values):
            _unsupported(module, f"{key}={settings[key]!r}")


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


@lru_cache(maxsize=4096)
def _layer_in(pattern: str) -> str:
    """The part of a name or glob that fixes its layer, or "". Some configs list hundreds of names."""
    found = None if pattern.startswith("re:") else re.search(r"layers\.\d+", pattern)
    return found[0] if found else ""


def _from_layers(name: str) -> str:
    """Tools disagree on what comes before `layers`, in multimodal models above all."""
    return name if name.startswith("mtp") else re.sub(r"^.*?\.(?=layers\.)", "", name)


def _matches(target: str, module: Module) -> bool:
    if target.startswith("re:"):
        return any(re.match(target[3:], name) for name in module.names)
    return _from_layers(target) in map(_from_layers, module.names)


def _targets(targets: str | Iterable[str], module: Module) -> bool:
    targets = [targets] if isinstance(targets, str) else targets
    return any(_is_class(target) or _matches(target, module) for target in targets)


def _is_class(target: str) -> bool:
    return bool(re.fullmatch(r"\w*(Linear|Expert|Mo[eE]|MLP)\w*", target))


def _names_a_parent(pattern: str, module: Module) -> bool:
    """`pattern` is a glob, or the end of the name of `module` or of a module that holds it."""
    pattern = _from_layers(pattern)
    if "*" in pattern:
        return any(fnmatchcase(path, pattern) for path in module.paths)
    return any(f".{path}".endswith(f".{pattern}") for path in module.paths)


def _entry_for(entries: Settings, module: Module) -> Settings | None:
    """The entry for `module`, or else for the nearest module that holds it."""
    prefix = module.name.removesuffix(_from_layers(module.name))
    for path in module.paths:
        for start in (prefix, "", "model.", "language_model.model.", "model.language_model."):
            if start + path in entries:
                return dict(entries[start + path])
    return None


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


def _block_fp8(block: Any) -> Scheme:
    scheme = _blocked(FP8, block)
    return replace(scheme, inputs="fp8_group", input_group=scheme.group_columns)


def _read_gptq(settings: Settings, module: Module) -> Scheme:
    for pattern, override in (settings.get("dynamic") or {}).items():
        if not pattern.startswith("-:") and _matches(f"re:{pattern.removeprefix('+:')}", module):
            settings = {**settings, **override}
            break
    version = settings.get("checkpoint_format") or settings.get("format") or "gptq"
    if version not in ("gptq", "gptq_v2") or settings.get("is_marlin_format"):
        _unsupported(module, f"GPTQ repacked as {'marlin' if version == 'gptq' else version}")
    if settings["bits"] not in (4, 8):
        _unsupported(module, f"{settings['bits']}-bit GPTQ")
    _require(settings, module, pack_dtype=("int32", "torch.int32"))
    storage: Storage = "gptq" if version == "gptq" else "gptq_v2"
    scheme = Scheme(storage=storage, bits=int(settings["bits"]), symmetric=_flag(settings, "sym"))
    return _grouped(scheme, settings["group_size"])


def _read_awq(settings: Settings, module: Module) -> Scheme:
    version = str(settings.get("version") or settings.get("format") or "gemm").lower()
    if version != "gemm" or settings["bits"] != 4:
        _unsupported(module, f"{settings['bits']}-bit AWQ of version {version}")
    if settings.get("backend") == "llm-awq":
        _unsupported(module, "AWQ packed for the llm-awq backend")
    return _grouped(Scheme(storage="awq", bits=4, symmetric=False), settings["group_size"])


# AutoRound's packings, as the GPTQ version that has the same tensors.
_AUTO_ROUND_GPTQ = {
    "auto_round:auto_gptq": "gptq",
    "auto_round:gptqmodel": "gptq_v2",
    "auto_round": "gptq_v2",
}


def _read_auto_round(settings: Settings, module: Module) -> Scheme:
    extra = settings.get("extra_config") or {}
    patterns = (each for name, each in extra.items() if "*" in name and re.search(name, module.name))
    settings = {**settings, **(_entry_for(extra, module) or next(patterns, {}))}
    if settings["bits"] == 16:
        return DENSE
    packing = settings.get("packing_format") or "auto_round:auto_gptq"
    _require(
        settings,
        module,
        data_type=("int",),
        act_bits=(16, 32),
        packing_format=(*_AUTO_ROUND_GPTQ, "auto_round:auto_awq"),
    )
    sizes = {key: settings[key] for key in ("bits", "group_size", "sym")}
    if packing in _AUTO_ROUND_GPTQ:
        return _read_gptq(sizes | {"format": _AUTO_ROUND_GPTQ[packing]}, module)
    return _read_awq(sizes, module)


def _read_fp8(settings: Settings, module: Module) -> Scheme:
    if module.routed and (algorithm := settings.get("moe_quant_algo")):  # ModelOpt requantized the experts
        return _read_modelopt({**settings, "quant_algo": algorithm}, module)
    _require(
        settings,
        module,
        fmt=("e4m3", "float8_e4m3fn"),
        activation_scheme=("dynamic", "static"),
        scale_fmt=("float", "ue8m0"),
        store_dtype=("fp8", "mxfp4"),
        expert_dtype=("fp8", "fp4"),
    )
    block = settings.get("weight_block_size")
    scheme = _block_fp8(block) if block else replace(FP8, inputs="fp8_tensor")
    if settings.get("activation_scheme") == "static":
        scheme = replace(scheme, inputs="fp8_static", input_group=1)
    elif settings.get("scale_fmt") == "ue8m0":
        if not block:
            _unsupported(module, "scale_fmt='ue8m0' without weight_block_size")
        scheme = replace(scheme, ue8m0=True)
    if module.routed and (settings.get("expert_dtype") == "fp4" or settings.get("store_dtype") == "mxfp4"):
        return replace(MXFP4, inputs=scheme.inputs, input_group=scheme.input_group, ue8m0=scheme.ue8m0)
    return scheme


def _read_mxfp8(settings: Settings, module: Module) -> Scheme:
    _require(settings, module, weight_block_size=([1, 32],), activation_scheme=("dynamic",))
    return MXFP8


def _read_w4afp8(settings: Settings, module: Module) -> Scheme:
    """SGLang's own method reads none of these keys, and its Humming backend reads some."""
    _require(
        settings,
        module,
        group_size=(128,),
        weight_block_size=([128, 128],),
        moe_activation_scheme=("static",),
        linear_activation_scheme=("dynamic",),
        scale_fmt=("float",),
    )
    return W4AFP8 if module.routed else BLOCK_FP8


_MODELOPT_FP8 = {
    "FP8": replace(FP8, inputs="fp8_static"),
    "FP8_PER_CHANNEL_PER_TOKEN": replace(FP8, granularity="channel", inputs="fp8_token"),
    # ModelOpt calibrates it weight-only, but vLLM serves it as DeepSeek's block FP8.
    "FP8_PB_WO": BLOCK_FP8,
    "FP8_BLOCK_SCALES": BLOCK_FP8,
    "MXFP8": MXFP8,
}


def _read_modelopt(settings: Settings, module: Module) -> Scheme:
    if settings["quant_algo"] == "MIXED_PRECISION":
        entry = _entry_for(settings["quantized_layers"], module)
        if entry is None:
            raise InvalidCheckpoint(f"{module.name} is quantized, but quantized_layers does not list it")
        settings = entry
        if entry["quant_algo"] == "W4A8_AWQ" and module.routed:  # SGLang takes such a checkpoint for its own
            return _read_w4afp8(entry, module)
    algorithm = str(settings["quant_algo"]).upper()
    if algorithm in _MODELOPT_FP8:
        return _MODELOPT_FP8[algorithm]
    if algorithm not in ("NVFP4", "W4A16_NVFP4"):
        _unsupported(module, f"ModelOpt's {algorithm}")
    scheme = Scheme(storage="nvfp4_modelopt", bits=4, inputs="nvfp4" if algorithm == "NVFP4" else None)
    if scheme.inputs:
        _require(settings, module, group_size=(16,))
    return _grouped(scheme, settings.get("group_size") or 16)


# By dtype, qscheme and whether the scales are dynamic.
_QUARK_INPUTS: dict[tuple[str, str, bool], InputQuant] = {
    ("fp8_e4m3", "per_tensor", False): "fp8_static",
    ("fp8_e4m3", "per_tensor", True): "fp8_tensor",
    ("fp8_e4m3", "per_channel", True): "fp8_token",
    ("fp4", "per_group", True): "mxfp4",
}


def _read_quark(settings: Settings, module: Module) -> Scheme:
    by_name = (
        config
        for pattern, config in (settings.get("layer_quant_config") or {}).items()
        if any(fnmatchcase(name, pattern) for name in module.names)
    )
    by_type = (settings.get("layer_type_quant_config") or {}).get("Linear")
    config = next(by_name, by_type or settings["global_quant_config"])
    weights, inputs = config["weight"], config.get("input_tensors")
    _require(config, module, output_tensors=(), bias=())
    _require(settings.get("export") or {}, module, weight_format=("real_quantized",))
    if isinstance(weights, list) or isinstance(inputs, list):
        _unsupported(module, "Quark's quantization in two stages")
    for each in filter(None, (weights, inputs)):
        _require(each, module, symmetric=(True,), round_method=("half_even",))
        if each["dtype"] == "fp4":
            _require(each, module, group_size=(32,), scale_format=("e8m0",))
    match weights["dtype"], weights["qscheme"]:
        case "fp8_e4m3", "per_tensor":
            scheme = FP8
        case "fp8_e4m3", "per_channel":
            _require(weights, module, ch_axis=(0,))
            scheme = replace(FP8, granularity="channel")
        case "fp4", "per_group":
            scheme = MXFP4
        case dtype, qscheme:
            _unsupported(module, f"Quark's {qscheme} {dtype}")
    if not inputs:
        return scheme
    kind = _QUARK_INPUTS.get((inputs["dtype"], inputs["qscheme"], inputs["is_dynamic"]))
    if kind is None or (kind == "mxfp4") != (scheme == MXFP4):
        _unsupported(
            module, f"{inputs['qscheme']} {inputs['dtype']} input_tensors with {weights['dtype']} weights"
        )
    if kind == "mxfp4":
        _require(inputs, module, scale_calculation_mode=("even",))
    return replace(scheme, inputs=kind)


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


def _config_group(settings: Settings, module: Module) -> Settings:
    """In compressed-tensors' own order: by name, by the first pattern in sorted order, then by class."""
    groups: list[Settings] = list(settings["config_groups"].values())
    by_target = {target: group for group in groups for target in group["targets"]}
    matching = (target for target in by_target if _targets([target], module))
    for target in sorted(matching, key=lambda each: (_is_class(each), each.startswith("re:"), each)):
        return by_target[target]
    if len(groups) == 1:  # its patterns may use a name in memory that `Module.names` lacks
        return groups[0]
    raise InvalidCheckpoint(f"{module.name} is quantized, but no config group targets it")


def _read_compressed_tensors(settings: Settings, module: Module) -> Scheme:
    _require(settings.get("sparsity_config") or {}, module, format=("dense",))
    group = _config_group(settings, module)
    _require(group, module, output_activations=())
    weights, layout = group["weights"], group.get("format") or settings["format"]
    if layout == "naive-quantized":
        layout = f"{weights['type']}-quantized"
    if layout not in CT_STORAGE or weights["num_bits"] not in (4, 8):
        _unsupported(module, f"{weights['num_bits']}-bit {layout}")
    scheme = Scheme(
        storage=CT_STORAGE[layout], bits=int(weights["num_bits"]), symmetric=_flag(weights, "symmetric")
    )
    if "int" not in scheme.storage:
        _require(weights, module, symmetric=(True,))
    match weights["strategy"]:
        case "tensor" | "channel" as granularity:
            scheme = replace(scheme, granularity=granularity)
        case "group" | "tensor_group":
            scheme = _grouped(scheme, weights["group_size"])
        case "block":
            scheme = _blocked(scheme, weights["block_structure"])
        case other:
            _unsupported(module, f"weight strategy {other}")
    if not (inputs := group.get("input_activations")):
        return scheme
    kind = CT_INPUTS.get((inputs["type"], inputs["num_bits"], inputs["strategy"], inputs["dynamic"]))
    if kind is None or not _flag(inputs, "symmetric"):
        shown = {key: inputs.get(key) for key in ("type", "num_bits", "strategy", "dynamic", "symmetric")}
        _unsupported(module, f"input_activations {shown}")
    if kind == "fp8_group":
        if scheme.storage not in ("mxfp8", "mxfp4") and "uint8" not in str(inputs.get("scale_dtype")):
            return replace(scheme, inputs=kind, input_group=_positive(inputs["group_size"], "group_size"))
        kind = "mxfp8"
    if size := {"mxfp8": 32, "mxfp4": 32, "nvfp4": 16}.get(kind):
        _require(inputs, module, group_size=(size,))
    return replace(scheme, inputs=kind)


# By config.json's `quant_method`.
METHODS: dict[str, Callable[[Settings, Module], Scheme]] = {
    "gptq": _read_gptq,
    "awq": _read_awq,
    "auto-round": _read_auto_round,
    "compressed-tensors": _read_compressed_tensors,
    "fp8": _read_fp8,
    "mxfp4": lambda settings, module: MXFP4,
    "mxfp8": _read_mxfp8,
    "modelopt": _read_modelopt,
    "modelopt_fp4": lambda settings, module: _read_modelopt({"quant_algo": "NVFP4", **settings}, module),
    "modelopt_mixed": _read_modelopt,
    "quark": _read_quark,
    "w4afp8": _read_w4afp8,
}
REFUSED_METHODS = {
    "bitsandbytes": "NF4, FP4 or LLM.int8 weights in bitsandbytes' own layout",
    "fbgemm_fp8": "per-channel FP8 with an upper bound on the inputs' scales",
    "gguf": "llama.cpp's block formats",
}
