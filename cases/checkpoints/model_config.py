"""config.json: from a family's keys to the layer's settings, and back."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from moehunt.cases.case import Case
from moehunt.cases.checkpoints.families import ACTIVATION_NAMES, FAMILIES, REQUIRED, Family, Key
from moehunt.cases.dtypes import TORCH_NAMES, short_name
from moehunt.cases.errors import InvalidCheckpoint, find_typo, unknown
from moehunt.cases.spec import LayerSpec, is_gated


@dataclass(frozen=True)
class ModelConfig:
    family: Family
    case: Case  # the layer's sizes and options, with no tokens
    spec: LayerSpec


def parse_config(config: Mapping[str, Any]) -> ModelConfig:
    """The MoE layer that `config`, the content of a config.json, describes."""
    nested = config.get("text_config")
    text = {**config, **nested} if isinstance(nested, dict) else config
    _check_spelling(text, ["model_type"])
    name = str(text.get("model_type"))
    if name not in FAMILIES:
        if not any("expert" in each or "moe" in each for each in text):
            raise InvalidCheckpoint(f"model_type {name!r} is a dense model: config.json names no experts")
        raise InvalidCheckpoint(unknown("model family", name, FAMILIES))
    family = FAMILIES[name]
    for key in (*family.keys.values(), *family.spec_keys.values()):
        _check_spelling(text, key.names)
    for names in (["dtype", "torch_dtype"], ["quantization_config"], [family.activation_key]):
        _check_spelling(text, list(filter(None, names)))
    if name == "deepseek_v2" and text.get("topk_method", "greedy") == "greedy":
        text = {**text, "n_group": None, "topk_group": None}
    settings = {field: _look_up(text, key) for field, key in family.keys.items()} | dict(family.fixed)
    if settings.get("num_expert_group") in (None, 1):
        settings |= {"num_expert_group": None, "topk_group": None}
    settings |= {
        "tokens": 0,
        "family": name,
        "routing": "router",
        "dtype": short_name(text.get("dtype") or text.get("torch_dtype") or "fp32"),
        "activation": _activation(text, family),
        "shared_experts": settings.get("shared_experts") or 0,
        "e_score_correction_bias": "small" if "selection_bias" in family.tensors else None,
    }
    try:
        case = msgspec.convert(settings, Case)
    except UnicodeError as error:
        raise InvalidCheckpoint(f"config.json: {error.args[1]!r} is not valid Unicode") from error
    except msgspec.ValidationError as error:
        field = str(error).rpartition("$.")[2].rstrip("`")
        source = family.keys[field].names[0] if field in family.keys else field
        raise InvalidCheckpoint(f"config.json: bad {source}: {str(error).partition(' - at')[0]}") from error
    _check_routing(case)
    return ModelConfig(family, case, family_spec(case, text))


def family_spec(case: Case, config: Mapping[str, Any]) -> LayerSpec:
    """`case.spec`, plus the settings in `config` that only its family has."""
    if case.family is None:
        return case.spec
    extra = {field: _small_number(config, key) for field, key in FAMILIES[case.family].spec_keys.items()}
    routing = msgspec.structs.replace(case.spec.routing, min_sum=extra.pop("min_sum", 0.0))
    return msgspec.structs.replace(case.spec, routing=routing, **extra)


def config_of(case: Case, layer: int) -> dict[str, Any]:
    """The config.json of a case that has a family, without its quantization."""
    family = FAMILIES[str(case.family)]
    settings = msgspec.structs.asdict(case) | {
        "num_expert_group": case.num_expert_group or 1,
        "topk_group": case.topk_group or 1,
        "shared_intermediate": case.spec.shared_intermediate,
    }
    config = {"model_type": case.family, "dtype": TORCH_NAMES[case.dtype], "num_hidden_layers": layer + 1}
    config |= {"num_experts_per_tok": case.top_k}
    config |= {key.names[0]: settings[field] for field, key in family.keys.items()}
    config |= {key.names[0]: key.default for key in family.spec_keys.values()}
    if family.activation_key:
        spelling = next(name for name, kind in ACTIVATION_NAMES.items() if kind == case.activation)
        config[family.activation_key] = spelling
    if case.family == "deepseek_v2":
        config["topk_method"] = "group_limited_greedy" if case.num_expert_group else "greedy"
    return config


def _check_spelling(config: Mapping[str, Any], names: Sequence[str]) -> None:
    """If `config` has none of `names`, reports a key that looks like a typo of one. Others are ignored."""
    for name in () if config.keys() & names else names:
        if misspelt := find_typo(name, config):
            raise InvalidCheckpoint(f"config.json: {unknown('key', misspelt, [name])}")


def _look_up(config: Mapping[str, Any], key: Key) -> Any:
    for name in key.names:
        if name in config:
            return config[name]
    if key.default is REQUIRED:
        raise InvalidCheckpoint(f"config.json has no {key.names[0]}")
    return key.default


def _small_number(config: Mapping[str, Any], key: Key) -> float:
    value = _look_up(config, key)
    if not isinstance(value, int | float) or not 0 <= value <= 1:
        raise InvalidCheckpoint(f"config.json: {key.names[0]} is {value!r}, not a number from 0 to 1")
    return float(value)


def _activation(config: Mapping[str, Any], family: Family) -> str:
    if family.activation_key is None or family.activation_key not in config:
        return family.activation
    name = str(config[family.activation_key])
    gated = is_gated(family.activation)
    known = {spelling: kind for spelling, kind in ACTIVATION_NAMES.items() if is_gated(kind) == gated}
    if name not in known:
        raise InvalidCheckpoint(f"config.json: {unknown(family.activation_key, name, known)}")
    return known[name]


def _check_routing(case: Case) -> None:
    groups = case.num_expert_group or 1
    kept = case.topk_group or 1
    if case.experts % groups or kept > groups or (groups > 1 and case.experts < 2 * groups):
        raise InvalidCheckpoint(
            f"config.json: cannot keep {kept} of {groups} groups of {case.experts} experts"
        )
    if case.top_k > case.experts // groups * kept:
        raise InvalidCheckpoint(f"config.json: top-{case.top_k} of {case.experts // groups * kept} experts")
