"""Hypothesis strategies for cases. They lean on what `randn` and round sizes never reach."""

from collections.abc import Callable, Iterator, Sequence
from itertools import count
from typing import Any

import hypothesis
from hypothesis import strategies as st

from moehunt.cases.fields import Values
from moehunt.cases.formats.table import FORMAT_OPTIONS, FORMATS
from moehunt.cases.search.space import Space

# After ten examples Hypothesis mostly mutates earlier ones, which here gives the same case again.
_BATCH = 10


def _beside(*edges: int) -> tuple[int, ...]:
    return tuple(size for edge in edges for size in (edge, edge + 1, edge - 1))


_WIDTHS = (*_beside(16, 32, 8, 64), 24, 40, 48, 96, 1, 2, 3, *_beside(128))
_USUAL = {
    "tokens": (3, 5, *_beside(8, 16, 32), 1, 1, 2, 4, 12, 24, 0, *_beside(64)),
    "experts": (4, 8, 3, 2, 6, 5, 7, 9, 12, 1, *_beside(16)),
    "hidden": _WIDTHS,
    "intermediate": _WIDTHS,
}
_NARROW = (16, 8, 24, 32, 17, 3)
_WIDE = (*_beside(256, 512), 192, 320, 384, 1024)
# One size at a time is large, so that every case stays cheap enough for the interpreter.
_STRESSED: dict[str, dict[str, tuple[int, ...]]] = {
    "tokens": {
        "tokens": (*_beside(128, 256), 300, 513, 1025),
        "experts": (2, 3, 4, 1),
        "hidden": _NARROW,
        "intermediate": _NARROW,
    },
    "experts": {
        "tokens": (3, 1, 2, 5),
        "experts": (*_beside(32, 64, 128, 256), 160, 384, 512, 513, 1000, 1024),
        "hidden": _NARROW,
        "intermediate": _NARROW,
    },
    "hidden": {"tokens": (3, 1, 9, 17), "experts": (2, 3, 4), "hidden": _WIDE, "intermediate": _NARROW},
    "intermediate": {"tokens": (3, 1, 9, 17), "experts": (2, 3, 4), "hidden": _NARROW, "intermediate": _WIDE},
}
# A GPU also takes cases that are large in several ways, and slot counts past 16 bits.
_ON_GPU: dict[str, dict[str, tuple[int, ...]]] = {
    "slots": _STRESSED["tokens"]
    | {"tokens": (*_beside(2048), 4097, 8193, 33000), "experts": (3, 8, 64, 256)},
    "all": {
        "tokens": (*_beside(128), 300, 1025),
        "experts": (8, 17, 32),
        "hidden": _WIDE,
        "intermediate": _WIDE,
    },
}
_TOP_K = (2, 1, 3, 2, 4, 5, 6, 8, None)  # None: every expert
_LARGEST_TOP_K = 33
_COINCIDENCES = (
    ("hidden", "intermediate", 2),
    ("tokens", "experts", 1),
    ("tokens", "hidden", 1),
    ("tokens", "top_k", 1),
    ("hidden", "experts", 1),
    ("intermediate", "experts", 1),
)
_LARGEST_COINCIDENCE = 65
_MOST_GROUPED = {"experts": 17, "tokens": 65}  # a larger case stays narrow

# The share of cases, in eighths, in which an option is not neutral. A value that hides others is rarer.
_USUAL_EIGHTHS = 3
_EIGHTHS = {
    "format": 6,
    "dtype": 5,
    "routing": 4,
    "logits_dtype": 4,
    "scoring_func": 4,
    "renormalize": 4,
    "logit_values": 4,
    "hidden_values": 4,
    "topk_group": 8,
    "group_size": 8,
    "weight_values": 2,
    "out_dtype": 2,
    "apply_router_weight_on_input": 2,
    "left_unquantized": 2,
    "tp_size": 2,
    "ep_size": 1,
    "other_layers": 1,
    "claim": 1,
    "damage": 1,
}


def _mostly_neutral(space: Space, name: str) -> list[Any]:
    neutral = space.simplest(name)
    others = [value for value in space.options[name] if value != neutral]
    eighths = _EIGHTHS.get(name, _USUAL_EIGHTHS)
    if name == "family" and neutral is not None:
        return [neutral, *others]
    return [neutral] * (len(others) * (8 - eighths)) + others * eighths or [neutral]


def in_format(space: Space, wish: Values, fixed: Values, choose: Callable[[Sequence[Any]], Any]) -> Values:
    """The wish with `fixed`, and with settings and widths that suit its format."""
    values = wish | fixed
    row = FORMATS[values.get("format", space.simplest("format"))]
    for name in (name for name in FORMAT_OPTIONS if name not in fixed):
        held = [value for value in getattr(row, name) if space.allows(name, value)]
        # Groups and blocks have the most ways to go wrong.
        held += [value for value in held if value in ("group", "block")]
        values |= {name: choose(held)} if held else {}
    if values.get("act_order") or values.get("input_quant") == "fp8_group":
        values["weight_scales"] = fixed.get("weight_scales", row.weight_scales[-1])
    group = row.group_size or values.get("group_size")
    cheap = values["experts"] <= _MOST_GROUPED["experts"] and values["tokens"] <= _MOST_GROUPED["tokens"]
    if (
        values.get("weight_scales") in ("group", "block")
        and group
        and cheap
        and choose((True, True, True, False))
    ):
        # One group a row proves little. A last group that is not whole stays only where a format has those.
        for name in ("hidden", "intermediate"):
            several = group * choose((2, 3, 2, 4) if group < 64 else (2, 2, 3)) - choose((0, 0, 8))
            values[name] = max(values[name], several)
        values["experts"] = values["experts"] if group < 64 else min(values["experts"], 4)
    return values | fixed


def partial_cases(space: Space, *, gpu: bool = False) -> st.SearchStrategy[Values]:
    """Each dimension drawn by itself. `Space.nearest_valid` makes a valid case of it."""
    options = {
        name: st.sampled_from(_mostly_neutral(space, name))
        for name, values in space.options.items()
        if len(values) > 1
    }
    shapes = st.sampled_from([_USUAL] * 8 + [*_STRESSED.values(), *(_ON_GPU.values() if gpu else ())])

    @st.composite
    def wish(draw: st.DrawFn) -> Values:
        values = {"seed": draw(st.integers(0, 2**20))} | {
            name: draw(strategy) for name, strategy in options.items()
        }
        if not values.get("num_expert_group"):
            values["topk_group"] = None
        values |= {name: draw(st.sampled_from(sizes)) for name, sizes in draw(shapes).items()}
        values["top_k"] = draw(st.sampled_from(_TOP_K)) or min(values["experts"], _LARGEST_TOP_K)
        if values["experts"] > _MOST_GROUPED["experts"] and draw(st.booleans()):
            values["logit_values"] = "last_win"  # a few tokens would rarely reach the last of many experts
        match draw(st.sampled_from(("any", "any", "any", "square", "equal", "aligned", "aligned"))):
            case "square":  # a transposed weight has the right shape
                values["hidden"] = values["intermediate"] = min(values["hidden"], values["intermediate"])
            case "equal":  # an axis can be taken for another
                name, other, factor = draw(st.sampled_from(_COINCIDENCES))
                values[name] = min(values[other], _LARGEST_COINCIDENCE) * factor
            case "aligned":  # vectorized loads, and splits that a format can take
                for name, step in (("hidden", 16), ("intermediate", 16 * values.get("tp_size", 1))):
                    values[name] = -(-values[name] // step) * step
        return in_format(space, values, {}, lambda choices: draw(st.sampled_from(choices)))

    return wish()


def draw_partial_cases(space: Space, seed: int, *, gpu: bool = False) -> Iterator[Values]:
    """An endless stream that depends on the seed alone, whatever Hypothesis profile is active."""
    strategy = partial_cases(space, gpu=gpu)
    settings = hypothesis.settings(
        max_examples=_BATCH,
        derandomize=False,
        database=None,
        deadline=None,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
        verbosity=hypothesis.Verbosity.quiet,
    )
    for batch in count():
        drawn: list[Values] = []

        @hypothesis.seed(f"{seed}/{batch}")
        @settings
        @hypothesis.given(strategy)
        def collect(wish: Values) -> None:
            drawn.append(wish)  # noqa: B023 (called within the iteration)

        collect()
        yield from drawn[1:]  # the first is always the simplest
