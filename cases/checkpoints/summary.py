"""How a model's MoE layers are read, from its config alone. No torch."""

import json
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from moehunt.cases.case import Case
from moehunt.cases.checkpoints.folder import CONFIG, is_hub_id, quantization_settings, refuse_gguf
from moehunt.cases.checkpoints.model_config import (
    MAX_LAYERS,
    ModelConfig,
    disagreements,
    parse_config,
    text_config,
)
from moehunt.cases.errors import InvalidCheckpoint, InvalidInput
from moehunt.cases.fields import flatten, names_where
from moehunt.cases.files import read_object
from moehunt.cases.formats.read_config import (
    Module,
    Settings,
    check_runtime_steps,
    declared_scheme,
    is_excluded,
)
from moehunt.cases.formats.table import case_fields
from moehunt.cases.scheme import DENSE, Scheme
from moehunt.cases.spec import Activation, Routing

# The case fields that a config decides.
_SHOWN = {
    *("family", "experts", "top_k", "hidden", "intermediate", "dtype", "topk_group", "router_jitter_noise"),
    *("format", "act_order", *case_fields(Scheme(storage="fp8"))),
    *names_where(lambda field: field.set_by_family),
} - {"expert_map"}
HASH_LAYERS = "layers {} differ from this one: they route by token id, and have no selection bias"


@dataclass(frozen=True)
class Summary:
    """A model's usual MoE layer. `case` has no tokens, and the quantization of most routed experts."""

    model: ModelConfig
    case: Case
    routed: Scheme
    shared: Scheme
    notes: list[str]

    def as_json(self) -> str:
        """The case fields that the config decides, `zero_experts` and `hash_layers`, as one object."""
        fields = {name: value for name, value in flatten(self.case).items() if name in _SHOWN}
        others = {"zero_experts": self.model.spec.zero_experts, "hash_layers": self.model.hash_layers or []}
        return json.dumps(fields | others)

    def as_text(self) -> str:
        """A line each for the sizes, routing, activation and quantization, and then the notes."""
        case, spec = self.case, self.model.spec
        widths = f"hidden {case.hidden}, intermediate {case.intermediate}"
        sizes = f"{case.experts} experts, top-{case.top_k}, {widths}"
        if spec.zero_experts:
            sizes += f", {spec.zero_experts} zero experts"
        shared = "none"
        if spec.shared_intermediate:
            gate = ", sigmoid gate" if case.shared_gate else ""
            clamp = "" if spec.clamps_shared else ", not clamped"
            shared = f"intermediate {spec.shared_intermediate}{gate}{clamp}; {_quantization(self.shared)}"
        rows = [
            ("family", case.family),
            ("sizes", f"{sizes}, latent {case.latent}" if case.latent else sizes),
            ("dtype", case.dtype),
            ("routing", _routing(spec.routing, biased=bool(case.e_score_correction_bias))),
            ("activation", _activation(spec.activation)),
            ("quantization", _quantization(self.routed)),
            ("shared expert", shared),
            *(("note", note) for note in self.notes),
        ]
        return "\n".join(f"{label:<15}{text}" for label, text in rows)


def summarize(source: str) -> Summary:
    """The MoE layer of `source`: a config.json, or a folder or a hub id that has one.

    Raises:
        InvalidInput: There is no such config, or it needs something that is not supported.
    """
    path = _find_config(source)
    config = read_object(path)
    model, settings = parse_config(config), quantization_settings(path.parent, config)
    notes = disagreements(model.case)
    if not model.has_dtype:
        notes.append("the config has no dtype; such models are served in bf16")
    if model.hash_layers:
        notes.append(HASH_LAYERS.format(", ".join(map(str, model.hash_layers))))
    by_feature = defaultdict(list)
    for layer, feature in sorted(model.unsupported_layers.items()):
        by_feature[feature].append(str(layer))
    notes += [
        f"layers {', '.join(layers)} are refused: they need {each}" for each, layers in by_feature.items()
    ]
    if not settings:
        return Summary(model, model.case, DENSE, DENSE, notes)

    counts = Counter(_schemes(model, settings, layer) for layer in _layers(config))
    quantized = [schemes for schemes, _ in counts.most_common() if set(schemes) != {DENSE}]
    up, down, shared = quantized[0] if quantized else (DENSE, DENSE, DENSE)
    if len(quantized) > 1:
        notes.append("the layers differ in their quantization; this is the commonest")
    if down != up:
        notes.append(f"the down projections differ: {_quantization(down)}")
    fields = case_fields(up, settings.get("quant_method"))
    act_order = up.granularity == "group" and _has_act_order(settings)
    return Summary(model, model.case.replace(**fields, act_order=act_order), up, shared, notes)


def _find_config(source: str) -> Path:
    path = Path(source)
    if path.exists():
        config = path / CONFIG if path.is_dir() else path
        if path.is_file() or not config.exists():
            refuse_gguf(path)
        return config
    if not is_hub_id(path):
        raise InvalidInput(f"{source}: no such file or folder, and it is no hub id (owner/name)")
    from moehunt.cases.checkpoints.hub import fetch_config  # its HTTP client is slow to import

    return fetch_config(source)


def _layers(config: dict[str, Any]) -> range:
    """The numbers of the decoder layers, less the leading dense ones."""
    text = text_config(config)
    kinds, first = text.get("layers_block_type"), text.get("first_k_dense_replace")
    count = text.get("num_hidden_layers") or (len(kinds) if isinstance(kinds, list) else 1)
    if type(count) is not int or not 1 <= count <= MAX_LAYERS:
        raise InvalidCheckpoint(f"config.json: num_hidden_layers is {count!r}, not a number of layers")
    return range(first if type(first) is int and 0 <= first < count else 0, count)


def _schemes(model: ModelConfig, settings: Settings, layer: int) -> tuple[Scheme, Scheme, Scheme]:
    """Of the up and down projections of a routed expert, and of the shared expert's down projection."""
    family = model.family
    prefix = ".".join(filter(None, (family.layers, str(layer), family.block)))

    def scheme(name: str, routed: bool) -> Scheme:
        module = Module(f"{prefix}.{name}", routed)
        check_runtime_steps(settings, module)
        return DENSE if is_excluded(settings, module) else declared_scheme(settings, module)

    _, up, down = (f"experts.0.{name}" for name in family.names)
    if not family.fused_names[-1].startswith("experts."):
        up, down = family.fused_names[-2:]
    shared = DENSE
    if model.spec.shared_intermediate:
        shared = scheme(f"{family.shared}.{(family.shared_names or family.names)[-1]}", routed=False)
    return scheme(up, routed=True), scheme(down, routed=True), shared


def _has_act_order(settings: Settings) -> bool:
    groups = settings.get("config_groups") if settings.get("quant_method") == "compressed-tensors" else None
    orders = [(group.get("weights") or {}).get("actorder") for group in (groups or {}).values()]
    return settings.get("desc_act") is True or any(order in ("group", "dynamic", True) for order in orders)


def _routing(routing: Routing, *, biased: bool) -> str:
    steps = {
        f"{routing.score} scores": True,
        "selection bias": biased,
        f"best {routing.kept_groups} of {routing.groups} groups by {routing.group_score}": routing.groups,
        "renormalized": routing.renormalize,
        f"scaled by {routing.scale:g}": routing.scale != 1,
        "weight on the expert's input": routing.weight_on_input,
    }
    return ", ".join(step for step, present in steps.items() if present)


def _activation(activation: Activation) -> str:
    steps = {
        f"{activation.kind}, {'gated' if activation.gated else 'not gated'}": True,
        f"limit {activation.limit}": activation.limit,
        f"alpha {activation.alpha}": activation.alpha != 1,
        f"beta {activation.beta}": activation.beta,
    }
    return ", ".join(step for step, present in steps.items() if present)


def _quantization(scheme: Scheme) -> str:
    if scheme == DENSE:
        return "unquantized"
    span = {
        "group": f"group of {scheme.group_columns}",
        "block": f"{scheme.group_rows}x{scheme.group_columns} block",
    }.get(scheme.granularity, scheme.granularity)
    zeros = "" if scheme.symmetric else " and zero point"
    inputs = f"{scheme.inputs or 'unquantized'} inputs"
    if scheme.inputs == "fp8_group":
        inputs += f" in groups of {scheme.input_group}" + (" with ue8m0 scales" if scheme.ue8m0 else "")
    return f"{scheme.bits}-bit {scheme.storage} weights, a scale{zeros} per {span}, {inputs}"
