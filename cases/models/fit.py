"""A model's layer as each of a target's functions and the device can take it, and the cases that call it."""

import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any, NamedTuple

from moehunt.cases.case import DEFAULTS, SIZES, Case
from moehunt.cases.checkpoints.families import FAMILIES
from moehunt.cases.errors import InvalidInput
from moehunt.cases.fields import FIELDS, Values, active_options, describe, flatten, setting
from moehunt.cases.formats.table import FORMATS
from moehunt.cases.models.find import Model, family_only_features, round_up, weight_bytes, width_unit
from moehunt.cases.ops import QUANT_GROUP
from moehunt.cases.search.constraints import MAX_ELEMENTS
from moehunt.cases.search.parameters import has_field
from moehunt.cases.search.production import Device, estimated_seconds
from moehunt.cases.search.space import Space

_WIDTHS = ("hidden", "intermediate", "shared_intermediate", "latent")
_NARROWEST, _USUAL_QUANT_GROUP = 32, 128
_WITH_WEIGHTS = ("layer", "grouped_gemm")
# A function's weights are generated, stacked, copied between guards, and compared with that copy.
# A loader's are generated, and may be joined and then stacked to be written.
_FUNCTION_COPIES, _LOADER_COPIES = 4, 3
_REFERENCE_BYTES = {"gpu": 6 * 2**30, "cpu": 2**29, "interpreter": 2**29}
_MEMORY_FRACTION = 0.9
# Without a GPU, the widths are narrowed until two tokens take the first, and no batch may take the second.
_DECODE_SECONDS, _BATCH_SECONDS = 0.5, 8.0

# By storage, the format in which a plain function gets such weights.
_FUNCTION_FORMATS = {"fp8": "fp8"} | dict.fromkeys(
    ("int", "packed_int", "signed_int4", "gptq", "gptq_v2", "awq"), "int"
)
_WEIGHTS = ("format", "weight_bits", "weight_scales", "group_size", "input_quant")
_PER_CALL = ("tokens", "seed", "routing", "logits_dtype", "hidden_values", "logit_values")
_HIDDEN_VALUES = (
    "normal",
    "normal",
    "large",
    "outliers",
    "uneven_rows",
    "zero_rows",
    "tiny_rows",
    "positive",
)
_LOGIT_VALUES = ("normal", "normal", "normal", "last_win", "negative", "huge", "tied")
_SKEWED_EXPERTS = 4  # roughly how many times top_k experts a skewed batch reaches

# The reference's time goes into decoding each expert that a batch reaches. So most batches are either short
# or skewed. The place of a case in its hunt decides its kind: the first row whose period and offset match.
_BATCHES = (
    # period, offset, the fewest and the most tokens, skewed
    (400, 199, (1024, 4099), False),
    (50, 29, (2049, 2600), True),
    (50, 13, (600, 1025), True),
    (25, 7, (17, 96), False),
    (10, 5, (65, 257), True),
    (4, 2, (5, 64), True),
    (1, 0, (1, 4), False),
)


class Machine(NamedTuple):
    device: Device
    memory: int  # bytes of the device for each worker


@dataclass(frozen=True)
class FittedLayer:
    """A valid `case` of `space`. All of its `cases` have the same weights."""

    case: Case
    space: Space
    device: Device

    def cases(self, seed: int) -> Iterator[Case]:
        """An endless stream of calls, which differ in their tokens, routing and values."""
        draw, values = random.Random(seed), flatten(self.case)
        kept = [name for name in values if name not in _PER_CALL]
        weights_seed = seed if self.case.op == "layer" else None
        for place in count():
            call = self._call(place, draw)
            case = self.space.nearest_valid(values | call, kept) or self.case.replace(seed=call["seed"])
            yield case.replace(weights_seed=weights_seed, local_experts=self.case.local_experts)

    def _call(self, place: int, draw: random.Random) -> Values:
        def one_of(name: str, values: Sequence[Any]) -> Any:
            allowed = [each for each in values if self.space.allows(name, each)]
            return draw.choice(allowed or self.space.options[name])

        call: Values = {
            "seed": draw.getrandbits(32),
            "hidden_values": one_of("hidden_values", _HIDDEN_VALUES),
        }
        if self.case.op == "router":  # it has no weights, so every batch is cheap
            fewest, most = draw.choice(_BATCHES)[2]
            free = {name: draw.choice(self.space.options[name]) for name in ("logit_values", "logits_dtype")}
            return call | free | {"tokens": draw.randint(fewest, most)}
        (fewest, most), skewed = next(row[2:] for row in _BATCHES if place % row[0] == row[1])
        routing = self.case.routing
        if self.case.family and (skewed or draw.random() < 0.5):  # a loader's own router cannot be skewed
            routing = next(
                (each for each in ("logits", "given") if self.space.allows("routing", each)), routing
            )
        logits = "normal"
        if routing != "router":
            logits = one_of(
                "logit_values", ["skewed"] if skewed else _LOGIT_VALUES if most <= 4 else ["normal"]
            )
        tokens = draw.randint(fewest, most)
        while tokens > 1 and self._is_too_slow(tokens, logits == "skewed"):
            tokens //= 2
        return call | {"tokens": tokens, "routing": routing, "logit_values": logits}

    def _is_too_slow(self, tokens: int, skewed: bool) -> bool:
        reached = min(
            self.case.experts, self.case.top_k * (min(tokens, _SKEWED_EXPERTS) if skewed else tokens)
        )
        seconds = estimated_seconds(self.case.replace(tokens=tokens, experts=reached), self.device)
        return self.device != "gpu" and seconds > _BATCH_SECONDS


def fitted_layers(
    model: Model, spaces: Sequence[Space | None], names: Sequence[str], machine: Machine
) -> tuple[dict[int, FittedLayer], list[str]]:
    """The layer for each function that is to be hunted, by its index, and lines that say what is judged.

    A layer function that does not take the model's quantization is left out, unless none of them does.

    Args:
        model: The layer, or a rank's share of it.
        spaces: The cases that each function takes. None for one that is excluded.
        names: The functions' names.
        machine: What the widths must fit.

    Raises:
        InvalidInput: No function takes the layer.
    """
    whole = _narrowed(model.case, None)
    nearest = {at: case for at, space in enumerate(spaces) if space and (case := _nearest(whole, space))}
    quantized = {at for at, case in nearest.items() if case.op == "layer" and _has_weights_of(whole, case)}
    layers, notes = {}, [f"{model.name}: {note}" for note in model.notes]
    for at, space in enumerate(spaces):
        case = nearest.get(at)
        if space is None:
            continue
        if case and (at in quantized or case.op != "layer" or not quantized):
            narrow = _narrowed(case, machine)
            case = space.nearest_valid(flatten(narrow), active_options(narrow).keys() - set(_WIDTHS)) or case
            if case.expert_map:
                case = case.replace(local_experts=-(-case.experts // whole.ep_size))
            layers[at] = FittedLayer(case, space, machine.device)
            notes += [
                f"{names[at]}: {line}" for line in _differences(model, whole, nearest[at], case, machine)
            ]
        else:
            notes.append(f"{names[at]}: not run, since it does not take the weights of {model.name}")
    if not layers:
        raise InvalidInput(f"the target takes no layer like {model.name}'s: {_described(model.case)}")
    notes.append("--model varies only tokens, routing and values: it tests no claim, pin or known finding")
    return layers, notes


def _as_asked(case: Case, space: Space) -> Values:
    """The fields of `case` in the form in which the function of `space` is given a layer."""
    values = flatten(case) | {"tokens": 1} | {name: space.simplest(name) for name in _knobs(space)}
    if space.op == "quantize" or (space.op == "activation" and case.input_quant == "fp8_group"):
        group = case.scheme.input_group if case.input_quant == "fp8_group" else _USUAL_QUANT_GROUP
        values |= {QUANT_GROUP: group} if space.allows(QUANT_GROUP, group) else {}
    ways = [each for each in ("router", "logits", "given") if space.allows("routing", each)]
    values["routing"] = (ways or space.options["routing"])[0]
    if not space.allows("rank_tokens", None):  # the ranks are real
        values |= {"rank_tokens": space.simplest("rank_tokens"), "tokens": case.ep_size}
    elif case.ep_size > 1 and space.allows("family", None):
        values |= {"ep_size": 1, "expert_map": "first"}
    if space.allows("family", None):
        format = _FUNCTION_FORMATS.get(FORMATS[case.format].storage, case.format)
        values |= {"family": None, "format": format, "left_unquantized": None}
    if values["routing"] == "given" and not values["family"]:
        values |= {name: DEFAULTS[name] for name, field in FIELDS.items() if field.in_router}
    return {name: value for name, value in values.items() if name not in FIELDS or has_field(space.op, name)}


def _knobs(space: Space) -> list[str]:
    return [name for name in space.options if name not in DEFAULTS]


def _nearest(case: Case, space: Space) -> Case | None:
    """The case of `space` that keeps the most of `case`. A loader without its family gets the likest one."""
    asked = {"hidden": 1, "intermediate": 1} | _as_asked(case, space)
    family = asked.get("family")
    families = [family] if space.allows("family", family) else space.options["family"]
    found = []
    for each in families:
        values = asked | {"family": each}
        attempts = (space.nearest_valid(values, ["family", *kept]) for kept in (_WEIGHTS, ()))
        found.append(next(filter(None, attempts), None))
    return min(filter(None, found), key=lambda each: len(_lost(case, each, space)), default=None)


def _lost(model: Case, case: Case, space: Space) -> Values:
    """The fields of `model` that `case` does not have."""
    values = flatten(case)
    return {name: value for name, value in _as_asked(model, space).items() if values.get(name) != value}


def _has_weights_of(model: Case, case: Case) -> bool:
    same_numbers = all(getattr(model, name) == getattr(case, name) for name in _WEIGHTS[1:])
    formats = model.format, _FUNCTION_FORMATS.get(FORMATS[model.format].storage)
    return same_numbers and case.format in formats


def _misfit(case: Case, machine: Machine | None) -> str | None:
    """Why `case` is too wide for `machine`, or for any case. None if it fits."""
    if 3 * case.experts * case.hidden * case.intermediate > MAX_ELEMENTS:
        return "the limit on a case's weights"
    if machine is None or case.op not in _WITH_WEIGHTS:
        return None
    copies = _LOADER_COPIES if case.family else _FUNCTION_COPIES
    reached = 2 * case.top_k if case.op == "layer" else case.experts  # a stage draws its weights anew
    decode = case.replace(tokens=2, experts=min(case.experts, reached))
    if machine.device != "gpu" and estimated_seconds(decode, machine.device) > _DECODE_SECONDS:
        return "the interpreter's speed" if machine.device == "interpreter" else "the CPU's speed"
    if copies * weight_bytes(case) + _REFERENCE_BYTES[machine.device] > _MEMORY_FRACTION * machine.memory:
        return "the device's memory; a higher --tp or fewer --workers needs less"
    return None


def _narrowed(case: Case, machine: Machine | None) -> Case:
    """`case` with its largest width halved until it fits, or until none can be halved."""
    unit = math.lcm(width_unit(case), _NARROWEST)
    while _misfit(case, machine):
        name = max(_WIDTHS, key=lambda each: getattr(case, each) or 0)
        half = round_up(getattr(case, name) // 2, unit)
        if half >= getattr(case, name):
            break
        case = case.replace(**{name: half})
    return case


def _differences(model: Model, whole: Case, nearest: Case, case: Case, machine: Machine) -> Iterator[str]:
    """How the judged `case` differs from `model`. `whole` and then `nearest` are the steps between them."""
    real = model.case
    yield f"judged {model.name} as {_described(case)}"
    reason = _misfit(nearest, machine) or _misfit(real, None)
    narrowed = [
        f"{name} from {getattr(real, name)} to {getattr(case, name)}"
        for name in _WIDTHS
        if reason and case.op in _WITH_WEIGHTS and 0 < (getattr(case, name) or 0) < (getattr(real, name) or 0)
    ]
    if narrowed:
        yield f"NOT at the real sizes: narrowed {', '.join(narrowed)}, for {reason}"
    wanted = active_options(whole) | {name: getattr(whole, name) for name in SIZES[1:]}
    if case.family is None:  # these have another form for a function
        unused = ["family", "left_unquantized", *(["format"] if _has_weights_of(whole, case) else [])]
        unused += ["ep_size"] if case.expert_map else []
        wanted = {name: value for name, value in wanted.items() if name not in unused}
    lost = [
        setting(name, value)
        for name, value in wanted.items()
        if name != "routing" and has_field(case.op, name) and getattr(nearest, name) != value
    ]
    if case.op == "layer" and case.family != real.family:
        lost += family_only_features(FAMILIES[str(real.family)])
    if lost:
        yield f"judged without what it does not take: {', '.join(lost)}"
    if case.family is None and case.shared_experts and case.weight_bits and not real.left_unquantized:
        yield "its shared expert is unquantized, and the model's is not"


def _described(case: Case) -> str:
    """`describe`, without the tokens and the way of routing, which vary."""
    return describe(case.replace(routing="logits")).partition(", ")[2]
