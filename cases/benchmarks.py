"""Benchmark configs: a model shape, a format, a number of tokens and a routing. Their names are stored."""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import NamedTuple

from moehunt.cases.case import SIZES, Case
from moehunt.cases.checkpoints.families import FAMILIES
from moehunt.cases.checkpoints.model_config import parse_config
from moehunt.cases.errors import InvalidInput, unknown
from moehunt.cases.fields import Values, active_options, parse_value
from moehunt.cases.files import read_object
from moehunt.cases.models.find import family_only_features, find_model
from moehunt.cases.ops import OPS
from moehunt.cases.search.constraints import validate
from moehunt.cases.shapes import MODEL_SHAPES
from moehunt.cases.stage_benchmarks import STAGES, stage_case

DEFAULT_SHAPES = ("qwen3-30b", "mixtral-tp2", "deepseek-v3-tp8")
DEFAULT_FORMATS = ("bf16",)
DEFAULT_TOKENS = (1, 16, 128, 1024, 8192)
DEFAULT_ROUTINGS = ("even",)

_FP8: Values = {"dtype": "bf16", "format": "fp8", "weight_bits": 8, "scale_dtype": "fp32"}
_FOUR_BITS: Values = {"dtype": "bf16", "weight_bits": 4, "weight_scales": "group"}
_INT4 = _FOUR_BITS | {"format": "packed_int", "group_size": 128}
FORMATS: dict[str, Values] = {
    "bf16": {"dtype": "bf16"},
    "fp16": {"dtype": "fp16"},
    "fp8-block": _FP8 | {"weight_scales": "block", "group_size": 128, "input_quant": "fp8_group"},
    "fp8-channel": _FP8 | {"weight_scales": "channel", "input_quant": "fp8_token"},
    "int4": _INT4,
    "int4-fp16": _INT4 | {"dtype": "fp16"},
    "int4-zp": _INT4 | {"zero_points": True},
    "int4-act-order": _INT4 | {"act_order": True, "joint_order": True},
    "gptq": _INT4 | {"format": "gptq"},
    "awq": _INT4 | {"format": "awq", "zero_points": True},
    "mxfp4": _FOUR_BITS | {"format": "mxfp4", "group_size": 32},
}

MODEL_FORMAT = "model"  # the shape names a model, whose own quantization, routing and activation are timed

_SOFTMAX: Values = {"family": "qwen3_moe", "renormalize": True}
_GROUPED: Values = {
    "scoring_func": "sigmoid",
    "renormalize": True,
    "e_score_correction_bias": "large",  # its small spread keeps the experts' loads nearly even
    "num_expert_group": 8,
    "topk_group": 4,
    "routed_scaling_factor": 2.5,
}
ROUTINGS: dict[str, Values] = {
    "even": _SOFTMAX,
    "skewed": _SOFTMAX | {"logit_values": "skewed"},
    "grouped": _GROUPED | {"family": "deepseek_v3"},  # without its shared expert
}
_MODEL_ROUTINGS: dict[str, Values] = {"even": {}, "skewed": {"logit_values": "skewed"}}


# The format in which a plain function gets the same weights.
_SAME_NUMBERS = {"packed_int": "int", "fp8_deepseek": "fp8"}
_FIELDS = SIZES[1:]
_BACKWARD = "backward"
_LITERAL = re.compile(r"(?:\w+-)?(\d+)x(\d+)x(\d+)x(\d+)")
_SHARDED = re.compile(r"(.+)-tp([1-9]\d*)")


class Shape(NamedTuple):
    """A layer's sizes. Those of a whole model come with its family and its options."""

    name: str  # `find_shape` gives the same sizes for it, with no file at hand
    sizes: Values


class CellName(NamedTuple):
    """The name of a benchmark config, written shape:format:tokens:routing[:stage][:backward]."""

    shape: str  # a named shape, or a config's model type and sizes
    format: str
    tokens: int
    routing: str
    op: str = "layer"  # or a key of `STAGES`
    backward: bool = False  # a forward and a backward pass together

    def __str__(self) -> str:
        suffixes = [self.op] * (self.op != "layer") + [_BACKWARD] * self.backward
        return ":".join(map(str, [*self[:4], *suffixes]))

    @property
    def work(self) -> str:
        """What is timed, in words."""
        return f"{self.op} with backward" if self.backward else self.op


@dataclass(frozen=True)
class BenchConfig:
    """One layer, or one of its stages, and a batch to time. Its name is enough to build it again."""

    name: CellName
    case: Case  # a layer is as a loader gets it: written as a checkpoint, and called with logits
    whole: Case | None = None  # the layer, if `case` is one of its stages

    def __hash__(self) -> int:
        return hash(self.name)

    @property
    def layer(self) -> Case:
        """Equal for the configs that one loaded layer serves, and for their stages."""
        return (self.whole or self.case).replace(tokens=0, logit_values="normal")

    def forms(self, *, loader: bool) -> Iterator[Case]:
        """The cases to time a loader or a plain function on, the fairest first. All have equal weights."""
        if self.whole is not None:
            yield self.case
            return
        if loader:
            yield self.case
            if self.case.logit_values == "normal":
                yield self.case.replace(routing="router")
            return
        if _needs_a_loader(self.case):
            yield self.case  # every function refuses its family
            return
        yield (plain := _plain(self.case))
        if not self.case.num_expert_group:
            yield plain.replace(
                routing="given", renormalize=False, scoring_func="softmax", e_score_correction_bias=None
            )


def _plain(case: Case) -> Case:
    format = _SAME_NUMBERS.get(case.format, case.format)
    return case.replace(family=None, format=format, scale_dtype=None, left_unquantized=None)


def _needs_a_loader(case: Case) -> bool:
    """Whether a function's arguments cannot hold the same layer as the checkpoint of `case`."""
    family = FAMILIES[str(case.family)]
    quantized_shared = case.weight_bits and case.shared_experts and case.left_unquantized != "shared"
    return bool(quantized_shared or case.weight_scales == "tensor" or family_only_features(family))


def cells(
    shapes: Sequence[str] = DEFAULT_SHAPES,
    formats: Sequence[str] = DEFAULT_FORMATS,
    tokens: Sequence[int | str] = DEFAULT_TOKENS,
    routings: Sequence[str] = DEFAULT_ROUTINGS,
    tp_size: int = 1,
) -> list[BenchConfig]:
    """Every combination once, ordered by format, shape, routing and then tokens.

    Args:
        shapes: as `find_shape` takes them.
        formats: keys of `FORMATS`; or only `MODEL_FORMAT`, with shapes as `find_model` takes them.
        tokens: batch sizes.
        routings: keys of `ROUTINGS`.
        tp_size: each config is one of this many tensor-parallel ranks.
    """
    find = _model_shape if list(formats) == [MODEL_FORMAT] else find_shape
    found = [find(each, tp_size) for each in shapes]
    counts = sorted(parse_value("tokens", each) for each in tokens)
    return list(dict.fromkeys(_config(*each) for each in product(formats, found, routings, counts)))


def of_ops(layers: Sequence[BenchConfig], ops: Collection[str]) -> list[BenchConfig]:
    """The configs of these ops in each of `layers`, op by op. A stage that two formats share comes once.

    An op is "layer", a key of `STAGES`, or one of its values.
    """
    known = dict.fromkeys(["layer", *STAGES, *STAGES.values()])
    for op in (each for each in ops if each not in known):
        raise InvalidInput(unknown("op", op, known))
    stages: dict[tuple[str, str, str], BenchConfig] = {}
    for stage, layer in product([name for name, op in STAGES.items() if name in ops or op in ops], layers):
        name = layer.name._replace(op=stage)
        try:
            case = stage_case(stage, _plain(layer.case))
        except InvalidInput as error:
            raise InvalidInput(f"{name} is {error}") from error
        stages.setdefault((name.shape, stage, str(case)), BenchConfig(name, case, layer.case))
    return [*(layers if "layer" in ops else ()), *stages.values()]


def with_backward(layers: Sequence[BenchConfig]) -> list[BenchConfig]:
    """The same layers with a backward pass. `of_ops` gives it to their stages too."""
    for layer in (each for each in layers if each.case.input_quant):
        raise InvalidInput(f"{layer.name} quantizes its inputs, so it has no backward pass to time")
    return [
        BenchConfig(each.name._replace(backward=True), each.case.replace(backward=True)) for each in layers
    ]


def usual_ops(computed: Collection[str], *, backward: bool = False) -> list[str]:
    """What to time of a target that computes these ops: its layer, or without one all of its stages."""
    computed = [op for op in computed if OPS[op].gradients or not backward]
    return ["layer"] if "layer" in computed else [name for name, op in STAGES.items() if op in computed]


def parse_cell(text: str) -> BenchConfig:
    """The inverse of `str(config.name)`."""
    layer, _, op = text.rpartition(":")
    if op == _BACKWARD:
        forward = parse_cell(layer)
        whole = BenchConfig(forward.name._replace(op="layer"), forward.whole or forward.case)
        return of_ops(with_backward([whole]), [forward.name.op])[0]
    if op in ("layer", *STAGES) and layer.count(":") >= 3:
        return of_ops([parse_cell(layer)], [op])[0]
    if op in STAGES.values():
        names = " or ".join(name for name, each in STAGES.items() if each == op)
        raise InvalidInput(f"{text!r} is no cell; write it like qwen3-30b:bf16:16:even:STAGE, with {names}")
    if text.count(":") < 3:
        raise InvalidInput(f"{text!r} is no cell; write it like qwen3-30b:bf16:16:even")
    shape, format, tokens, routing = text.rsplit(":", 3)
    return cells([shape], [format], [tokens], [routing])[0]


def _config(format: str, shape: Shape, routing: str, tokens: int) -> BenchConfig:
    formats, routings = ({format: {}}, _MODEL_ROUTINGS) if "family" in shape.sizes else (FORMATS, ROUTINGS)
    for what, value, known in (("format", format, formats), ("routing", routing, routings)):
        if value not in known:
            raise InvalidInput(unknown(what, value, known))
    name = CellName(shape.name, format, tokens, routing)
    case = Case(tokens=tokens, **shape.sizes, **formats[format], **routings[routing])
    if not tokens:
        raise InvalidInput(f"{name}: there is nothing to time without a token")
    try:
        validate(case if format == MODEL_FORMAT else case.replace(family=None))
    except InvalidInput as error:
        raise InvalidInput(f"{name} is {error}") from error
    return BenchConfig(name, case)


def find_shape(text: str, tp_size: int = 1) -> Shape:
    """One of `tp_size` ranks of a layer.

    `text` is a model's name, the four sizes, or a config.json. It may end in its own ranks, as `mixtral-tp2`.
    """
    if (sharded := _SHARDED.fullmatch(text)) and (_is_name(sharded[1]) or not Path(text).exists()):
        text, tp_size = sharded[1], tp_size * int(sharded[2])
    name, sizes = _unsharded(text)
    if tp_size < 1 or sizes["intermediate"] % tp_size:
        raise InvalidInput(
            f"{tp_size} ranks cannot share {name}'s intermediate size, {sizes['intermediate']}"
        )
    shard = sizes | {"intermediate": sizes["intermediate"] // tp_size}
    return Shape(name if tp_size == 1 else f"{name}-tp{tp_size}", shard)


def _model_shape(text: str, tp_size: int) -> Shape:
    """One of `tp_size` ranks of a model's layer, with its options. `text` may end in its own ranks."""
    if (sharded := _SHARDED.fullmatch(text)) and not Path(text).exists():
        text, tp_size = sharded[1], tp_size * int(sharded[2])
    case = find_model(text).on_ranks(tp_size, 1).case
    fields = {name: getattr(case, name) for name in _FIELDS} | active_options(case)
    del fields["routing"]
    if case.e_score_correction_bias:
        fields["e_score_correction_bias"] = _GROUPED["e_score_correction_bias"]
    return Shape(text if tp_size == 1 else f"{text}-tp{tp_size}", fields)


def _is_name(text: str) -> bool:
    return text in MODEL_SHAPES or _LITERAL.fullmatch(text) is not None


def _unsharded(text: str) -> Shape:
    if text in MODEL_SHAPES:
        return Shape(text, MODEL_SHAPES[text])
    if literal := _LITERAL.fullmatch(text):
        return Shape(text, {name: parse_value(name, literal[at]) for at, name in enumerate(_FIELDS, 1)})
    path = Path(text)
    if not text or not path.exists():
        others = "or give EXPERTSxTOP_KxHIDDENxINTERMEDIATE, or the path of a config.json"
        raise InvalidInput(f"{unknown('shape', text, MODEL_SHAPES)} ({others})")
    return _of_config(path / "config.json" if path.is_dir() else path)


def _of_config(path: Path) -> Shape:
    config = read_object(path)
    nested = config.get("text_config")
    text = config | nested if isinstance(nested, dict) else config
    model = re.sub(r"\W", "_", str(text.get("model_type", "config")))
    if model in FAMILIES:
        case = parse_config(config).case
        sizes = {name: getattr(case, name) for name in _FIELDS} | {"hidden": case.spec.expert_width}
    else:
        sizes = {name: _size_in(text, name, path) for name in _FIELDS}
    return Shape(f"{model}-{'x'.join(str(sizes[name]) for name in _FIELDS)}", sizes)


def _size_in(config: Values, size: str, path: Path) -> int:
    """Under any known family's key. The longer comes first: `intermediate_size` may be the dense layers'."""
    keys = {key for family in FAMILIES.values() if size in family.keys for key in family.keys[size].names}
    ordered = sorted(keys, key=lambda key: (-len(key), key))
    for key in ordered:
        if config.get(key) is not None:
            return int(parse_value(size, config[key]))
    raise InvalidInput(f"{path} has none of {', '.join(ordered)}")
