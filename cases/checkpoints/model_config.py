"""config.json: from a family's keys to the layer's settings, and back."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import msgspec

from moehunt.cases.case import DEFAULTS, Case
from moehunt.cases.checkpoints.families import (
    ACTIVATION_NAMES,
    ALIASES,
    FAMILIES,
    REQUIRED,
    SELECTION_BIAS,
    UNSUPPORTED,
    Family,
    Key,
)
from moehunt.cases.dtypes import TORCH_NAMES, short_name
from moehunt.cases.errors import InvalidCheckpoint, find_typo, unknown
from moehunt.cases.spec import MAX_EXPERTS, LayerSpec, is_gated

Config = Mapping[str, Any]

# Where a multimodal config keeps its language model's, the outermost first.
_NESTED = ("thinker_config", "text_config", "llm_config", "language_config")
# The keys under which some family has each setting. If a family's own code does not read one of them,
# its value must be what that code does anyway.
_SYNONYMS = {
    "top_k": ("num_experts_per_tok", "experts_per_token"),
    "intermediate": ("moe_intermediate_size",),
    "scoring_func": (
        "scoring_func",
        "score_func",
        "score_function",
        "moe_router_activation",
        "moe_router_activation_func",
    ),
    "renormalize": ("norm_topk_prob", "route_norm", "norm_expert_weight"),
    "routed_scaling_factor": ("routed_scaling_factor",),
    "apply_router_weight_on_input": ("moe_apply_router_weight_on_input",),
    "swiglu_limit": ("swiglu_limit",),
    "swiglu_alpha": ("swiglu_alpha",),
    "swiglu_beta": ("swiglu_beta",),
    "shared_experts": ("n_shared_experts", "num_shared_experts", "num_shared_expert"),
    "shared_intermediate": (
        "shared_intermediate_size",
        "shared_expert_intermediate_size",
        "moe_shared_expert_intermediate_size",
    ),
}
# Keys that switch the selection bias off when they are false.
_BIAS_SWITCHES = (
    "use_expert_bias",
    "use_routing_bias",
    "use_moe_router_bias",
    "moe_router_enable_expert_bias",
)
# Keys that switch on a feature that is not supported, unless they are 0, false or null.
_FEATURE_KEYS = {
    "moe_router_logit_softcapping": "soft-capped router logits",
    "routed_expert_hidden_size": "latent experts with a norm",
    "router_bias": "a router bias that transformers ignores",
}
_LAYER_LIMITS = (
    "swiglu_limits",
    "swiglu_limits_shared",
    "expert_swiglu_limit_list",
    "share_expert_swiglu_limit_list",
)
MAX_LAYERS = 1024
GENERATED_VOCABULARY = 61  # few enough that tokens of one batch share an id, and no usual number of experts


@dataclass(frozen=True)
class ModelConfig:
    """What a config.json says about its MoE layers."""

    family: Family  # with a selection bias only if this model has one
    case: Case  # the layer's sizes and options, with no tokens
    spec: LayerSpec
    has_dtype: bool  # if not, `case` has bf16, in which such models are served
    unsupported_layers: Mapping[int, str]  # the feature that each needs
    hash_layers: Collection[int] | None  # those that route by token id; None: the config does not say


def text_config(config: Config) -> dict[str, Any]:
    """The language model's keys, over those of the multimodal `config` that holds them."""
    text = dict(config)
    for name in _NESTED:
        nested = text.pop(name, None) or {}
        if not isinstance(nested, dict):
            raise InvalidCheckpoint(f"config.json: {name} is not an object")
        text |= {key: value for key, value in nested.items() if value is not None or key not in text}
    return text


def parse_config(config: Config) -> ModelConfig:
    """The MoE layer that `config`, the content of a config.json, describes.

    Raises:
        InvalidCheckpoint: It is malformed, or has a setting that is not supported.
    """
    text = text_config(config)
    name = _family_name(text)
    family = FAMILIES[name]
    overrides = {**family.optional_keys, **family.engine_keys}
    for key in (*family.keys.values(), *family.spec_keys.values()):
        _check_spelling(text, key.names)
    for names in (["dtype", "torch_dtype"], ["quantization_config"], [family.activation_key]):
        _check_spelling(text, list(filter(None, names)))
    for each in overrides.values():
        _check_spelling(text, [each])
    _check_features(text, family)

    settings = {field: _look_up(text, key) for field, key in family.keys.items()} | dict(family.fixed)
    settings |= {field: text[each] for field, each in overrides.items() if each in text}
    if name == "cohere2_moe":
        settings |= _cohere_settings(text, settings)
    if family.topk_method and (text.get("topk_method") or family.topk_method) == "greedy":
        settings["num_expert_group"] = None
    if settings.get("num_expert_group") in (None, 1):
        settings |= {"num_expert_group": None, "topk_group": None}
    elif family.group_score:
        settings["group_score"] = family.group_score
    if settings.get("shared_intermediate") == 0 or not settings.get("shared_experts"):
        settings |= {"shared_experts": 0, "shared_intermediate": None, "shared_gate": False}
    if settings.get("routed_scaling_factor") is None:
        settings["routed_scaling_factor"] = 1.0
    family, dtype = _with_selection_bias(text, family), text.get("dtype") or text.get("torch_dtype")
    settings |= {
        "tokens": 0,
        "family": name,
        "routing": "router",
        "dtype": short_name(dtype or "bf16"),
        "activation": _activation(text, family),
        "e_score_correction_bias": "small" if "selection_bias" in family.tensors else None,
    }
    case = _to_case(settings, {field: key.names[0] for field, key in family.keys.items()} | overrides)
    _check_routing(case)
    _check_unread_keys(text, family, case)
    unsupported, hashed = _clamped_layers(text), _hash_layers(text)
    if hashed and not family.token_table:
        unsupported |= dict.fromkeys(hashed, "routing by token id in a family that has none")
        hashed = None
    return ModelConfig(family, case, family_spec(case, text), bool(dtype), unsupported, hashed)


def disagreements(case: Case) -> list[str]:
    """A line for each setting of `case`, a checkpoint's layer, that vLLM obeys and transformers ignores."""
    family = FAMILIES[str(case.family)]
    keys = [
        f"{key}={value!r}"
        for field, key in family.engine_keys.items()
        if (value := getattr(case, field)) != family.fixed.get(field, DEFAULTS[field])
    ]
    if family.topk_method and bool(case.e_score_correction_bias) != ("selection_bias" in family.tensors):
        keys.append("topk_method")
    return [f"{key} is obeyed, as in vLLM; transformers' {case.family} does not obey it" for key in keys]


def family_spec(case: Case, config: Config) -> LayerSpec:
    """`case.spec`, plus the settings in `config` that only its family has."""
    if case.family is None:
        return case.spec
    family = FAMILIES[case.family]
    extra: dict[str, Any] = {field: _small_number(config, key) for field, key in family.spec_keys.items()}
    if family.zero_experts_key:
        extra["zero_experts"] = _zero_experts(case, config, family.zero_experts_key)
    routing = msgspec.structs.replace(
        case.spec.routing,
        min_sum=extra.pop("min_sum", 0.0),
        sum_epsilon=family.sum_epsilon,
        group_score=family.group_score or case.spec.routing.group_score,
    )
    return msgspec.structs.replace(case.spec, routing=routing, clamps_shared=family.clamps_shared, **extra)


def config_of(case: Case, layer: int) -> dict[str, Any]:
    """The config.json of a case that has a family, without its quantization."""
    family = FAMILIES[str(case.family)]
    settings = msgspec.structs.asdict(case) | {
        "num_expert_group": case.num_expert_group or 1,
        "topk_group": case.topk_group or 1,
        "shared_intermediate": case.shared_intermediate or case.intermediate,
    }
    config = {"model_type": case.family, "dtype": TORCH_NAMES[case.dtype], "num_hidden_layers": layer + 1}
    config |= {"num_experts_per_tok": case.top_k}
    config |= {key.names[0]: settings[field] for field, key in family.keys.items()}
    config |= {key.names[0]: key.default for key in family.spec_keys.values()}
    if family.activation_key:
        spelling = next(name for name, kind in ACTIVATION_NAMES.items() if kind == case.activation)
        config[family.activation_key] = spelling
    if family.zero_experts_key:
        config[family.zero_experts_key] = family_spec(case, {}).zero_experts
    if case.hash_routing:
        config |= {"num_hash_layers": layer + 1, "vocab_size": GENERATED_VOCABULARY}
    if family.topk_method == "greedy":
        config["topk_method"] = "group_limited_greedy" if case.num_expert_group else "greedy"
    return config | dict(family.written)


def _family_name(text: Config) -> str:
    _check_spelling(text, ["model_type"])
    model_type = str(text.get("model_type"))
    name = ALIASES.get(model_type, model_type)
    if name in UNSUPPORTED:
        raise InvalidCheckpoint(f"model_type {name!r} needs {UNSUPPORTED[name]}: that is not supported")
    counts = FAMILIES[name].keys["experts"].names if name in FAMILIES else ()
    switched_off = text.get("enable_moe_block") is False or any(text.get(each) == 0 for each in counts)
    if switched_off or not any("expert" in each or "moe" in each for each in text):
        raise InvalidCheckpoint(f"model_type {model_type!r} is a dense model: config.json names no experts")
    if name not in FAMILIES:
        raise InvalidCheckpoint(unknown("model family", name, FAMILIES))
    return name


def _check_features(text: Config, family: Family) -> None:
    """Names every unsupported feature that `text` switches on, an unknown activation among them."""
    needs = [f"{feature} ({key}={text[key]!r})" for key, feature in _FEATURE_KEYS.items() if text.get(key)]
    if text.get("zero_expert_num") and not family.zero_experts_key:
        needs.append("zero experts (zero_expert_num) in a family that has none")
    if needs and (activation := text.get(str(family.activation_key))) not in (None, *ACTIVATION_NAMES):
        needs.append(f"the activation {activation!r}")
    if needs:
        raise InvalidCheckpoint(f"config.json: the model needs {' and '.join(needs)}: that is not supported")


def _zero_experts(case: Case, config: Config, key: str) -> int:
    """With no `config`, as for a generated layer, half as many as there are experts: LongCat's own ratio."""
    room = MAX_EXPERTS - case.experts
    if not config:
        return min(-(-case.experts // 2), room)
    if (kind := config.get("zero_expert_type", "identity")) != "identity":
        raise InvalidCheckpoint(f"config.json: zero_expert_type {kind!r} is not supported, only 'identity'")
    count = _look_up(config, Key((key,))) or 0
    if type(count) is not int or not 0 <= count <= room:
        raise InvalidCheckpoint(f"config.json: {key} is {count!r}, not an integer from 0 to {room}")
    return count


def _cohere_settings(text: Config, settings: Config) -> dict[str, Any]:
    """Cohere takes the top-k logits first, so its softmax is always renormalized."""
    if (
        settings["shared_experts"]
        and (how := text.get("shared_expert_combination_strategy", "average")) != "sum"
    ):
        raise InvalidCheckpoint(
            f"config.json: shared_expert_combination_strategy {how!r} is not supported, only 'sum'"
        )
    function = text.get("expert_selection_fn", "softmax")
    if function not in ("softmax", "sigmoid"):
        raise InvalidCheckpoint(
            f"config.json: {unknown('expert_selection_fn', function, ['softmax', 'sigmoid'])}"
        )
    return {} if function == "sigmoid" else {"scoring_func": "topk_softmax", "renormalize": False}


def _with_selection_bias(text: Config, family: Family) -> Family:
    """`family`, with a selection bias only if `text` asks for one."""
    method, tensors = text.get("topk_method") or family.topk_method, dict(family.tensors)
    if method not in (None, *(methods := ("greedy", "group_limited_greedy", "noaux_tc"))):
        raise InvalidCheckpoint(f"config.json: {unknown('topk_method', method, methods)}")
    if method and (method == "noaux_tc") != ("selection_bias" in tensors):
        if not family.topk_method:
            raise InvalidCheckpoint(f"config.json: topk_method {method!r} is not supported in this family")
        if not tensors.pop("selection_bias", None):
            tensors["selection_bias"] = SELECTION_BIAS
    if any(text.get(each) is False for each in _BIAS_SWITCHES):
        tensors.pop("selection_bias", None)
    return replace(family, tensors=tensors)


def _to_case(settings: Config, keys: Mapping[str, str]) -> Case:
    """An error names the key, among `keys`, of the field at fault."""
    try:
        return msgspec.convert(settings, Case)
    except UnicodeError as error:
        raise InvalidCheckpoint(f"config.json: {error.args[1]!r} is not valid Unicode") from error
    except msgspec.ValidationError as error:
        field, reason = str(error).rpartition("$.")[2].rstrip("`"), str(error).partition(" - at")[0]
        raise InvalidCheckpoint(f"config.json: bad {keys.get(field, field)}: {reason}") from error


def _check_unread_keys(text: Config, family: Family, case: Case) -> None:
    """Refuses a key that the family's code ignores, if obeying it would compute something else."""
    read = {name for key in family.keys.values() for name in key.names}
    read |= {*family.optional_keys.values(), *family.engine_keys.values()}
    spec = case.spec
    computed = msgspec.structs.asdict(case) | {
        "swiglu_alpha": spec.activation.alpha,
        "shared_intermediate": case.shared_experts and (case.shared_intermediate or case.intermediate),
    }
    if case.scoring_func == "topk_softmax":
        computed |= {"scoring_func": "softmax", "renormalize": True}
    stated = [(field, name) for field, names in _SYNONYMS.items() for name in names]
    if text.get("n_group") != text.get("topk_group"):  # keeping every group is no grouping
        stated.append(("num_expert_group", "n_group"))
        computed["num_expert_group"] = case.num_expert_group or 1
    for field, name in stated:
        if name in read or text.get(name) is None:
            continue
        if (value := _for_all_layers(name, text[name])) != (computed[field] or 0):
            raise InvalidCheckpoint(
                f"config.json: {name}={value!r} is not supported: "
                f"transformers' {case.family} ignores it, and computes with {computed[field]!r}"
            )


def _clamped_layers(text: Config) -> dict[int, str]:
    return {
        layer: f"a clamp after the activation ({key})"
        for key in _LAYER_LIMITS
        for layer, limit in enumerate(_by_layer(text, key))
        if limit
    }


def _hash_layers(text: Config) -> list[int] | None:
    if kinds := _by_layer(text, "mlp_layer_types"):
        return [layer for layer, kind in enumerate(kinds) if kind == "hash_moe"]
    if (count := text.get("num_hash_layers")) is None:
        return None
    if type(count) is not int or not 0 <= count <= MAX_LAYERS:
        raise InvalidCheckpoint(f"config.json: num_hash_layers is {count!r}, not a number of layers")
    return list(range(count))


def _by_layer(text: Config, key: str) -> list[Any]:
    values = text.get(key) or []
    if not isinstance(values, list):
        raise InvalidCheckpoint(f"config.json: {key} is {values!r}, not a list with a value for each layer")
    return values


def _for_all_layers(name: str, value: Any) -> Any:
    """Hunyuan gives some sizes as a list with an entry for each layer."""
    if not isinstance(value, list) or not value:
        return value
    if value.count(value[0]) < len(value):
        raise InvalidCheckpoint(f"config.json: {name} differs from layer to layer: that is not supported")
    return value[0]


def _check_spelling(config: Config, names: Sequence[str]) -> None:
    """If `config` has none of `names`, reports a key that looks like a typo of one. Others are ignored."""
    for name in () if config.keys() & names else names:
        if misspelt := find_typo(name, config):
            raise InvalidCheckpoint(f"config.json: {unknown('key', misspelt, [name])}")


def _look_up(config: Config, key: Key) -> Any:
    found = {name: _for_all_layers(name, config[name]) for name in key.names if name in config}
    stated = [value for value in found.values() if value is not None]
    if any(value != stated[0] for value in stated[1:]):
        raise InvalidCheckpoint(f"config.json: these keys mean the same, but differ: {found}")
    if found:
        return stated[0] if stated else None
    if key.default is REQUIRED:
        raise InvalidCheckpoint(f"config.json has no {key.names[0]}")
    return key.default


def _small_number(config: Config, key: Key) -> float:
    value = config.get(key.names[0], key.default)
    if not isinstance(value, int | float) or not 0 <= value <= 1:
        raise InvalidCheckpoint(f"config.json: {key.names[0]} is {value!r}, not a number from 0 to 1")
    return float(value)


def _activation(config: Config, family: Family) -> str:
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
