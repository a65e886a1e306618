"""What is timed. A cell is a shape, a format, a number of tokens and a routing."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product

from moehunt.cases.case import Case
from moehunt.cases.errors import InvalidInput, unknown
from moehunt.cases.fields import Values, parse_value
from moehunt.cases.search.constraints import validate
from moehunt.harness.bench.shapes import Shape, find_shape
from moehunt.reports.records.timings import CellName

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
    "mxfp4": _FOUR_BITS | {"format": "mxfp4", "group_size": 32},
}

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


@dataclass(frozen=True)
class BenchConfig:
    name: CellName
    case: Case  # as a loader gets it: written as a checkpoint, and called with logits

    def __hash__(self) -> int:
        return hash(self.name)

    @property
    def layer(self) -> Case:
        """Equal for the cells that one loaded layer serves."""
        return self.case.replace(tokens=0, logit_values="normal")

    def forms(self, *, loader: bool) -> Iterator[Case]:
        """How a loader or a plain function may get it, the fairest first. The weights are equal."""
        if loader:
            yield self.case
            if self.case.logit_values == "normal":
                yield self.case.replace(routing="router")
            return
        format = "int" if self.case.format == "packed_int" else self.case.format
        plain = self.case.replace(family=None, format=format, scale_dtype=None)
        yield plain
        if not self.case.num_expert_group:
            yield plain.replace(routing="given", renormalize=False)


def cells(
    shapes: Sequence[str] = DEFAULT_SHAPES,
    formats: Sequence[str] = DEFAULT_FORMATS,
    tokens: Sequence[int | str] = DEFAULT_TOKENS,
    routings: Sequence[str] = DEFAULT_ROUTINGS,
    tp_size: int = 1,
) -> list[BenchConfig]:
    """Every combination once, by format, shape, routing and then tokens."""
    found = [find_shape(each, tp_size) for each in shapes]
    counts = sorted(parse_value("tokens", each) for each in tokens)
    return list(dict.fromkeys(_cell(*each) for each in product(formats, found, routings, counts)))


def parse_cell(text: str) -> BenchConfig:
    """The inverse of `str(cell.name)`."""
    if text.count(":") < 3:
        raise InvalidInput(f"{text!r} is no cell; write it like qwen3-30b:bf16:16:even")
    shape, format, tokens, routing = text.rsplit(":", 3)
    return cells([shape], [format], [tokens], [routing])[0]


def _cell(format: str, shape: Shape, routing: str, tokens: int) -> BenchConfig:
    for what, value, known in (("format", format, FORMATS), ("routing", routing, ROUTINGS)):
        if value not in known:
            raise InvalidInput(unknown(what, value, known))
    name = CellName(shape.name, format, tokens, routing)
    case = Case(tokens=tokens, **shape.sizes, **FORMATS[format], **ROUTINGS[routing])
    if not tokens:
        raise InvalidInput(f"{name}: there is nothing to time without a token")
    try:
        validate(case.replace(family=None))
    except InvalidInput as error:
        raise InvalidInput(f"{name} is {error}") from error
    return BenchConfig(name, case)
