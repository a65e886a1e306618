"""Hypothesis strategies for cases, weighted towards edge sizes and values that `randn` never produces."""

from collections.abc import Callable, Iterator, Sequence
from itertools import count
from tempfile import TemporaryDirectory
from typing import Any

import hypothesis
from hypothesis import strategies as st
from hypothesis.configuration import set_hypothesis_home_dir

from moehunt.cases.case import Field
from moehunt.cases.fields import FIELDS, Values
from moehunt.cases.formats.table import FORMAT_OPTIONS, FORMATS
from moehunt.cases.ops import OPS, QUANT_GROUP
from moehunt.cases.search.space import Space

# After ten examples Hypothesis mostly mutates earlier ones, which here gives the same case again.
_BATCH = 10
# Hypothesis mixes the integer literals of imported modules into any draw of an integer or an index,
# but only those of 100 or more. So that a seed alone decides the cases, no draw here reaches 100.
_MOST_CHOICES = 100
_SEED_DIGITS = 3
# These leave most outputs too small to judge, so they are drawn a third as often as the other values.
_RARE = {"hidden_values": ("underflowing", "subnormal")}


def _around(*edges: int) -> tuple[int, ...]:
    return tuple(size for edge in edges for size in (edge, edge + 1, edge - 1))


_WIDTHS = (*_around(16, 32, 8, 64), 24, 40, 48, 96, 1, 2, 3, *_around(128))
_USUAL = {
    "tokens": (3, 5, *_around(8, 16, 32), 1, 1, 2, 4, 12, 24, 0, *_around(64)),
    "experts": (4, 8, 3, 2, 6, 5, 7, 9, 12, 1, *_around(16)),
    "hidden": _WIDTHS,
    "intermediate": _WIDTHS,
}
_NARROW = (16, 8, 24, 32, 17, 3)
_WIDE = (*_around(256, 512), 192, 320, 384, 1024)
# One size at a time is large, so that every case stays cheap enough for the interpreter.
_ONE_LARGE: dict[str, dict[str, tuple[int, ...]]] = {
    "tokens": {
        "tokens": (*_around(128, 256), 300, 513, 1025),
        "experts": (2, 3, 4, 1),
        "hidden": _NARROW,
        "intermediate": _NARROW,
    },
    "experts": {
        "tokens": (3, 1, 2, 5),
        "experts": (*_around(32, 64, 128, 256), 160, 384, 512, 513, 1000, 1024),
        "hidden": _NARROW,
        "intermediate": _NARROW,
    },
    "hidden": {"tokens": (3, 1, 9, 17), "experts": (2, 3, 4), "hidden": _WIDE, "intermediate": _NARROW},
    "intermediate": {"tokens": (3, 1, 9, 17), "experts": (2, 3, 4), "hidden": _NARROW, "intermediate": _WIDE},
}
# A GPU also takes cases that are large in several ways, and slot counts past 16 bits.
_ON_GPU: dict[str, dict[str, tuple[int, ...]]] = {
    "slots": _ONE_LARGE["tokens"]
    | {"tokens": (*_around(2048), 4097, 8193, 33000), "experts": (3, 8, 64, 256)},
    "all": {
        "tokens": (*_around(128), 300, 1025),
        "experts": (8, 17, 32),
        "hidden": _WIDE,
        "intermediate": _WIDE,
    },
}
_TOP_K = (2, 1, 3, 2, 4, 5, 6, 8, None)  # None: every expert
_LARGEST_TOP_K = 33
_EQUAL_SIZES = (
    ("hidden", "intermediate", 2),
    ("tokens", "experts", 1),
    ("tokens", "hidden", 1),
    ("tokens", "top_k", 1),
    ("hidden", "experts", 1),
    ("intermediate", "experts", 1),
)
_LARGEST_EQUAL_SIZE = 65
_MOST_GROUPED = {"experts": 17, "tokens": 65}  # a larger case stays narrow


def _one_of(values: Sequence[Any]) -> st.SearchStrategy[Any]:
    """`st.sampled_from(values)`, in several draws if there are more than `_MOST_CHOICES` values."""
    if len(values) <= _MOST_CHOICES:
        return st.sampled_from(values)
    return st.booleans().flatmap(lambda odd: _one_of(values[odd::2]))


def _option(space: Space, name: str) -> st.SearchStrategy[Any]:
    """A value of option or knob `name`: the default or another, as often as its draw weight says."""
    default = space.simplest(name)
    others = [value for value in space.options[name] if value != default]
    if name == "family" and default is not None:
        core = _one_of([default, *others])
        rare = _one_of(space.other_families) if space.other_families else None
        return (
            st.sampled_from([*[core] * 7, rare]).flatmap(lambda strategy: strategy)
            if rare is not None
            else core
        )
    if name in _RARE:
        others += 2 * [value for value in others if value not in _RARE[name]]
    weight = FIELDS[name].draw_weight if name in FIELDS else Field.draw_weight
    choices = [st.just(default)] * (8 - weight) + [_one_of(others or [default])] * weight
    return st.sampled_from(choices).flatmap(lambda strategy: strategy)


def fit_to_format(
    space: Space, partial: Values, fixed: Values, choose: Callable[[Sequence[Any]], Any]
) -> Values:
    """`partial`, with quantization settings and widths that suit its format.

    Args:
        space: Limits the settings.
        partial: A partial case with all its sizes.
        fixed: Values that override those of `partial`, and are not changed.
        choose: Picks one of a sequence at random.
    """
    values = partial | fixed
    row = FORMATS[values.get("format", space.simplest("format"))]
    for name in (name for name in FORMAT_OPTIONS if name not in fixed):
        possible = [value for value in getattr(row, name) if space.allows(name, value)]
        # Groups and blocks have the most ways to go wrong.
        possible += [value for value in possible if value in ("group", "block")]
        values |= {name: choose(possible)} if possible else {}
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
        # One group in a row tests little. Repair removes a partial last group if the format has none.
        for name in ("hidden", "intermediate"):
            several = group * choose((2, 3, 2, 4) if group < 64 else (2, 2, 3)) - choose((0, 0, 8))
            values[name] = max(values[name], several)
        values["experts"] = values["experts"] if group < 64 else min(values["experts"], 4)
    if (width := OPS[space.op].grouped) and (size := values.get(QUANT_GROUP, space.simplest(QUANT_GROUP))):
        values[width] = max(values[width], size * choose((2, 3, 1, 4, 5)))
    return values | fixed


def partial_cases(space: Space, *, gpu: bool = False) -> st.SearchStrategy[Values]:
    """A strategy that draws each field of `space` independently, with larger sizes too if `gpu`.

    `Space.nearest_valid` turns a result into a valid case.
    """
    varied = [
        name
        for name, values in space.options.items()
        if len(values) > 1 or (name == "family" and space.other_families)
    ]
    options = {name: _option(space, name) for name in varied}
    digit = st.sampled_from(range(_MOST_CHOICES))
    shapes = st.sampled_from([_USUAL] * 8 + [*_ONE_LARGE.values(), *(_ON_GPU.values() if gpu else ())])

    @st.composite
    def partial_case(draw: st.DrawFn) -> Values:
        seed = sum(draw(digit) * _MOST_CHOICES**place for place in range(_SEED_DIGITS))
        values: Values = {"seed": seed} | {name: draw(strategy) for name, strategy in options.items()}
        if not values.get("num_expert_group"):
            values["topk_group"] = None
        values |= {name: draw(st.sampled_from(sizes)) for name, sizes in draw(shapes).items()}
        values["top_k"] = draw(st.sampled_from(_TOP_K)) or min(values["experts"], _LARGEST_TOP_K)
        if values["experts"] > _MOST_GROUPED["experts"] and draw(st.booleans()):
            values["logit_values"] = "last_win"  # a few tokens would rarely reach the last of many experts
        match draw(st.sampled_from(("any", "any", "any", "square", "equal", "aligned", "aligned"))):
            case "square":  # a transposed weight has the right shape
                values["hidden"] = values["intermediate"] = min(values["hidden"], values["intermediate"])
            case "equal":  # two axes can be confused
                name, other, factor = draw(st.sampled_from(_EQUAL_SIZES))
                values[name] = min(values[other], _LARGEST_EQUAL_SIZE) * factor
            case "aligned":  # reaches vectorized loads, and tensor-parallel splits of packed formats
                for name, step in (("hidden", 16), ("intermediate", 16 * values.get("tp_size", 1))):
                    values[name] = -(-values[name] // step) * step
        return fit_to_format(space, values, {}, lambda choices: draw(st.sampled_from(choices)))

    return partial_case()


def draw_partial_cases(space: Space, seed: int, *, gpu: bool = False) -> Iterator[Values]:
    """An endless stream of `partial_cases(space, gpu=gpu)`, the same under any Hypothesis profile.

    It depends only on `seed` and on Hypothesis's version.
    """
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
    # Hypothesis 6.179 never frees a batch's random generator, which costs about 0.8 kB a case.
    for batch in count():
        drawn: list[Values] = []

        @hypothesis.seed(f"{seed}/{batch}")
        @settings
        @hypothesis.given(strategy)
        def collect(partial: Values) -> None:
            drawn.append(partial)  # noqa: B023 (called within the iteration)

        # Even without a database, Hypothesis writes a cache to its home, by default ./.hypothesis.
        with TemporaryDirectory() as home:
            set_hypothesis_home_dir(home)
            try:
                collect()
            finally:
                set_hypothesis_home_dir(None)
        yield from drawn[1:]  # the first is always the simplest
