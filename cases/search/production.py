"""Cases at the sizes of production, kept cheap by being large in one way at a time.

A long batch has narrow widths, a wide layer has few rows, and a real model's routing has neither.
"""

import math
import random
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, combinations, cycle, islice, zip_longest
from typing import Literal, NamedTuple

from moehunt.cases.case import DEFAULTS, SIZES, Case
from moehunt.cases.fields import Values, flatten, names_where
from moehunt.cases.ops import OPS
from moehunt.cases.search.space import Space
from moehunt.cases.search.strategies import draw_partial_cases
from moehunt.cases.shapes import MODEL_ROUTINGS, REAL_HIDDEN, REAL_INTERMEDIATE

Device = Literal["cpu", "gpu", "interpreter"]


class _Seconds(NamedTuple):
    usual: float  # a case gives up its quantization, then its top-k, to stay below this
    most: float  # above this, it gets fewer tokens or is left out
    most_if_first: float  # the same, for the first long batch and the first wide layers


_LIMITS: dict[Device, _Seconds] = {
    "cpu": _Seconds(5, 20, 60),
    "gpu": _Seconds(5, 20, 60),
    "interpreter": _Seconds(0.7, 1.2, 2.5),
}
_GPU_SPEEDUP = 500  # a rough ratio of float64 throughput and bandwidth, against one CPU core
# The cases of a hunt between which each list of goals is spread. The rest of 100 and 400 is for retries.
_FIRST_SPAN, _SECOND_SPAN = (4, 80), (80, 360)
_LATER_EVERY = 40
# Each is just past a power of two, so a kernel that works in chunks gets a short last one.
_LONGEST = 65539
_FEWER_TOKENS = (32771, 16387, 8195, 4099, 2051)
_LARGEST_DRAWN = 1025  # of the tokens and widths of a random case on a CPU
_SMALLEST_OF_INTEREST = 256  # where `supports` limits a size to less, the random cases reach that limit
_CROSSINGS = 10  # at most: they end when one would add nothing
_GPU_KERNEL_SETS = 3  # the combinations of dtype, format and knobs that these cases compile on a GPU

_RECOMPILING = names_where(lambda field: field.recompiles and field.role != "size")
_COSTLY = (
    *names_where(lambda field: field.failure_kind == "quantization"),
    "shared_intermediate",
    "latent",
)
ROUTING_OPTIONS = (
    *names_where(lambda field: field.stage == "routing" and field.role in ("code", "detail")),
    "apply_router_weight_on_input",
)
# Every pair of these is switched on and off in a long batch. A kernel must split or pass on each of them.
_CROSSED = (*(name for name in ROUTING_OPTIONS if name != "topk_group"), "shared_experts", "w2_bias")
_EACH_VALUE = (
    "dtype",
    "routing",
    "scoring_func",
    "activation",
    "input_quant",
    "weight_scales",
    "weight_bits",
)
# Off in every case here: they multiply its time, or may leave it inconclusive.
_OFF = {
    name: DEFAULTS[name]
    for name in (
        *names_where(lambda field: field.role in ("distribution", "magnitude")),
        *("other_layers", "claim", "damage", "tp_size", "ep_size"),
    )
}
_NO_ROUTING_OPTIONS = {name: DEFAULTS[name] for name in names_where(lambda field: field.in_router)}


# Where the options that a goal leaves free come from. Of several drawn candidates, "varied" takes the one
# with the most values that its kind of size has not had, and "crossed" also counts the pairs of `_CROSSED`.
_Others = Literal["default", "drawn", "varied", "crossed"]
_CANDIDATES: dict[_Others, int] = {"varied": 5, "crossed": 12}


@dataclass(frozen=True)
class _Goal:
    """What a production-size case is to have."""

    sizes: Values  # what the case is there to test
    thin: Values  # its other sizes
    options: Values = field(default_factory=dict)  # set as far as the target takes them
    others: _Others = "drawn"
    needs: tuple[str, ...] = ()  # the options without which it tests nothing


def _long(tokens: int, others: _Others = "drawn", **values: object) -> _Goal:
    return _Goal(
        {"tokens": tokens}, {"experts": 8, "top_k": 2, "hidden": 8, "intermediate": 4} | values, others=others
    )


def _wide(others: _Others = "varied", rows: int = 3, **sizes: int) -> _Goal:
    thin = {"tokens": rows, "experts": 3, "top_k": 2, "hidden": 16, "intermediate": 16}
    return _Goal(sizes, thin, others=others)


def _model(name: str, tokens: int | None = None, others: _Others = "drawn") -> _Goal:
    """The routing of model `name`. Without `tokens`, enough of them to reach experts all over its range."""
    options = _NO_ROUTING_OPTIONS | MODEL_ROUTINGS[name]
    sizes = {size: options.pop(size) for size in ("experts", "top_k")}
    if tokens is None:
        return _Goal(sizes, {"tokens": 33, "hidden": 16, "intermediate": 16}, options)
    return _Goal(sizes | {"tokens": tokens}, {"hidden": 4, "intermediate": 4}, options, others)


def _cut_groups(group: int, tp_size: int, **quantization: object) -> _Goal:
    """Each rank gets one and a half groups, as an intermediate size of 768 gives four ranks."""
    options = {"tp_size": tp_size, "group_size": group, **quantization}
    thin = {"tokens": 5, "experts": 2, "top_k": 2, "hidden": group}
    return _Goal({"intermediate": tp_size * group * 3 // 2}, thin, options, needs=tuple(options))


def _partial_blocks(group: int) -> _Goal:
    """FP8 blocks that do not fill the widths, as in one rank's share of a layer."""
    options = {"weight_scales": "block", "input_quant": "fp8_group", "group_size": group}
    thin = {"tokens": 5, "experts": 2, "top_k": 2, "intermediate": group * 3 // 2}
    return _Goal({"hidden": group * 5 // 2}, thin, options, needs=tuple(options))


def _with_a_row_for_each_slot(goal: _Goal) -> _Goal:
    """For an op that gets the rows after the permutation, and so has no top-k."""
    sizes, thin = dict(goal.sizes), dict(goal.thin)
    (sizes if "tokens" in sizes else thin)["tokens"] *= sizes.pop("top_k")
    return replace(goal, sizes=sizes, thin=thin)


def _alternating(*lists: list[_Goal]) -> list[_Goal]:
    return [goal for goal in chain.from_iterable(zip_longest(*lists)) if goal]


_FIRST = [
    _wide("default", hidden=7168),
    _model("deepseek-v3"),
    _wide("default", intermediate=14336),
    _long(_LONGEST, "default"),
    _model("qwen3"),
    _wide(hidden=4096, rows=40),
    _model("deepseek-v3", 8195),  # over 2^16 slots
    _wide(intermediate=4096, rows=40),
    _long(_LONGEST, "crossed"),
    _wide(hidden=8192, rows=1),
    _wide(intermediate=7168, rows=1),
]
_SECOND = _alternating(
    [_model(name) for name in MODEL_ROUTINGS if name not in ("deepseek-v3", "qwen3")],
    [
        *[_long(_LONGEST, "crossed")] * (_CROSSINGS - 1),
        _long(_LONGEST, "default", experts=2, dtype="fp32"),  # one expert gets over 2^16 rows
        *(_long(tokens) for tokens in (8192, 12000, 16387, 32771)),
        _model("qwen3", 16387),
        _model("qwen3-next", 8195),
        _model("deepseek-v3", _LONGEST, "default"),
    ],
    [
        _cut_groups(128, 4, weight_scales="block", input_quant="fp8_group"),
        _wide(hidden=2880),
        _partial_blocks(32),
        _cut_groups(32, 2, weight_scales="group", input_quant=None),
        _wide(intermediate=2880),
        _cut_groups(128, 2, weight_scales="block", input_quant=None),
        _partial_blocks(128),
        _wide(hidden=5120),
        _wide(intermediate=1408),
        _wide(intermediate=16384),
        _model("deepseek-v3", 1),
        _wide(hidden=7168, rows=17),
        _wide(intermediate=8192, rows=17),
        _wide("default", hidden=4096, experts=128, top_k=8),
        _Goal(
            {"hidden": 7168, "intermediate": 2048}, {"tokens": 3, "experts": 1, "top_k": 1}, others="default"
        ),
        _wide("default", hidden=4096, rows=520),
    ],
)
_LATER = [
    *(_model(name) for name in MODEL_ROUTINGS),
    *(_wide(hidden=size) for size in REAL_HIDDEN),
    *(_wide(intermediate=size) for size in REAL_INTERMEDIATE),
    *(_long(tokens) for tokens in (*_FEWER_TOKENS, _LONGEST, 8192, 65536, 2 * _LONGEST)),
    *(_model(name, 8195) for name in ("deepseek-v3", "kimi-k2", "qwen3", "gpt-oss-120b")),
    *(_cut_groups(group, 2, weight_scales="block", input_quant="fp8_group") for group in (32, 128)),
]
_MODEL_SIZES = {(each["experts"], each["top_k"]) for each in MODEL_ROUTINGS.values() if each["experts"] > 16}


def estimated_seconds(case: Case, device: Device) -> float:
    """Roughly the time to judge `case`. The constants are fitted to timings on one CPU core."""
    slots, matrix = case.tokens * case.top_k, (case.latent or case.hidden) * case.intermediate
    shared = case.spec.shared_intermediate
    rows = slots + (case.tokens if shared else 0)
    activations = rows * (case.hidden + case.intermediate + 8) + case.tokens * (shared + (case.latent or 0))
    used_experts = min(case.experts, slots)
    reference = 7e-7 * activations + matrix * (5e-9 * rows + 1e-7 * case.experts + 3e-7 * used_experts)
    reference = reference * (3 if case.weight_bits else 1) + 3e-7 * case.tokens * case.experts
    passes = 4 if case.backward else 1  # it has three times the GEMMs, and may run twice
    reference *= passes
    if device == "interpreter":
        kernels = rows * (1e-4 + 1.5e-7 * matrix) + used_experts * (1e-2 + 1.5e-6 * matrix)
        kernels *= 3 if case.two_layers else 1
        return reference + passes * kernels * math.sqrt(case.tp_size) * (2 if case.weight_bits else 1)
    return reference / _GPU_SPEEDUP if device == "gpu" else reference


def is_affordable(case: Case, device: Device) -> bool:
    """Whether a hunt on `device` can run `case` now and then."""
    return estimated_seconds(case, device) <= _LIMITS[device].most_if_first


class ProductionCases:
    """The production-size cases of one function, each with the position in a hunt by which it is due.

    The first 100 cases of a hunt have wide layers and batches past 2^16 tokens. The first 400 have every
    published model's routing, and long batches with every pair of routing options.

    Args:
        space: The cases that the function supports. A size that it excludes is replaced by its limit.
        seed: Decides the options that a goal leaves free.
        device: Decides which cases are too slow. The sizes of those are added to `left_out`.
    """

    def __init__(self, space: Space, seed: int, device: Device) -> None:
        self.left_out: list[Values] = []
        self._space, self._device, self._random = space, device, random.Random(seed)
        self._partials = draw_partial_cases(space, ~seed)  # not the stream of the sweep
        self._crossed = [name for name in _CROSSED if len(space.options[name]) > 1]
        self._covered: dict[object, set[object]] = defaultdict(set)  # the traits seen, by kind of size
        self._kernel_sets = self._reused_kernels()

    def __iter__(self) -> Iterator[tuple[float, Case]]:
        for goals, (start, end) in ((_FIRST, _FIRST_SPAN), (_SECOND, _SECOND_SPAN)):
            for index, goal in enumerate(goals):
                if case := self._case_for(goal):
                    yield start + (end - start) * index / len(goals), case
        due = start_of_round = _SECOND_SPAN[1]
        while True:
            for goal in self._random.sample(_LATER, len(_LATER)):
                if case := self._case_for(goal):
                    due += _LATER_EVERY
                    yield due, case
            if due == start_of_round:  # the function takes none of them
                return
            start_of_round = due

    def _reused_kernels(self) -> Iterator[Values]:
        """Values that decide which kernels are compiled. A GPU spends most of a hunt's time compiling."""
        knobs = [name for name in self._space.options if name not in (*DEFAULTS, *OPS[self._space.op].knobs)]
        if self._device != "gpu":  # the interpreter is slow with a forced tile
            return cycle([dict.fromkeys(knobs) if self._device == "interpreter" else {}])
        drawn = [{"dtype": "bf16"}, *islice(self._partials, _GPU_KERNEL_SETS - 1)]
        return cycle(
            [{name: each.get(name, DEFAULTS.get(name)) for name in (*_RECOMPILING, *knobs)} for each in drawn]
        )

    def _case_for(self, goal: _Goal) -> Case | None:
        space = self._space
        if "top_k" in goal.sizes and "top_k" not in OPS[space.op].sizes:
            goal = _with_a_row_for_each_slot(goal)
        allowed = {name: _allowed_size(space, name, size) for name, size in goal.sizes.items()}
        sizes = {name: size for name, size in allowed.items() if size}
        options = {name: value for name, value in goal.options.items() if space.allows(name, value)}
        if sizes != allowed or not options.keys() >= set(goal.needs):
            return None
        keep, covered = [*sizes, *goal.needs], self._covered[tuple(sizes)]
        repaired = (
            _repaired(space, self._partial(goal) | options | sizes, keep, options)
            for _ in range(_CANDIDATES.get(goal.others, 1))
        )
        case = max(filter(None, repaired), key=lambda each: len(self._traits(each) - covered), default=None)
        if case is None or (goal.others == "crossed" and self._traits(case) <= covered):
            return None
        limits = _LIMITS[self._device]
        most = limits.most_if_first if goal.others == "default" or goal.needs else limits.most
        keep += ["input_quant"] if goal.others == "crossed" else []
        cheaper = affordable_version(space, case, keep, self._device, most)
        if cheaper is None or cheaper.tokens < sizes.get("tokens", 0):
            self.left_out.append(sizes)
        if cheaper and goal.others in ("crossed", "varied"):
            covered |= self._traits(cheaper)
        return cheaper

    def _partial(self, goal: _Goal) -> Values:
        """A value for everything that `goal` leaves free."""
        drawn = next(self._partials)
        values = {"seed": drawn["seed"], "dtype": "bf16"}
        if goal.others != "default":
            values = drawn | next(self._kernel_sets) | _OFF
        values |= goal.thin
        if goal.others == "crossed":
            values |= self._random_routing()
        if goal.options.keys() >= _NO_ROUTING_OPTIONS.keys():  # a model's routing is to reach the router
            values["routing"] = self._space.simplest("routing")
        if self._device == "gpu":  # unaligned widths would compile other kernels
            values |= {name: max(16, values.get(name, 0)) for name in ("hidden", "intermediate")}
        return values

    def _random_routing(self) -> Values:
        """Each crossed option on or off, with even odds."""
        choose, options = self._random.choice, self._space.options
        values = {name: choose([options[name][0], choose(options[name][1:])]) for name in self._crossed}
        if values.get("num_expert_group"):  # so that some groups are dropped
            return values | {"num_expert_group": 4, "topk_group": 2, "experts": 16}
        return values | {"topk_group": None}

    def _traits(self, case: Case) -> set[object]:
        """The code that `case` selects and, in a long batch, which options of each crossed pair are on."""
        selected = {(name, getattr(case, name)) for name in _EACH_VALUE}
        switches = [(name, getattr(case, name) != DEFAULTS[name]) for name in self._crossed]
        pairs = [*switches, *combinations(switches, 2)] if case.tokens > _LARGEST_DRAWN else []
        return {*selected, *pairs}


def describe_left_out(left_out: Sequence[Values], device: Device) -> str:
    """One line for a run's summary, with the largest of the sizes that were `left_out` on `device`."""
    by_kind: dict[tuple[str, ...], Values] = {}
    for sizes in sorted(left_out, key=lambda each: math.prod(each.values())):
        by_kind[tuple(sizes)] = sizes
    listed = "; ".join(
        ", ".join(f"{name}={size:,}" for name, size in each.items()) for each in by_kind.values()
    )
    place = device if device == "interpreter" else device.upper()
    return f"left out as too slow on the {place}: {listed}"


def _allowed_size(space: Space, name: str, size: int) -> int | None:
    """The next size that `space` allows, or else its largest. None if that is no test of `size`."""
    limit = space.limits[name]
    if size in limit:
        return size
    if name in ("experts", "top_k") or size < _SMALLEST_OF_INTEREST:
        return None
    if isinstance(limit, tuple):
        nearest = min((each for each in limit if each >= size), default=max(limit))
    else:
        multiples = min(-(-max(size, limit.low) // limit.multiple), limit.high // limit.multiple)
        nearest = multiples * limit.multiple
    return nearest if nearest >= _SMALLEST_OF_INTEREST else None


def _repaired(space: Space, values: Values, keep: Collection[str], wanted: Collection[str]) -> Case | None:
    """A valid case with the fields `keep`, and with as many of the `wanted` ones as the rules allow."""
    groups = [name for name in wanted if name in ("num_expert_group", "topk_group")]
    attempts = (space.nearest_valid(values, [*keep, *also]) for also in (wanted, groups, ()))
    return next(filter(None, attempts), None)


def affordable_version(
    space: Space, case: Case, keep: Collection[str], device: Device, seconds: float | None = None
) -> Case | None:
    """`case`, or a cheaper one with the same fields `keep`, or as a last resort with fewer tokens.

    It is estimated to take at most `seconds` on `device`; by default, as long as any case there may.
    """
    values, limits = flatten(case), _LIMITS[device]
    unquantized = {name: DEFAULTS[name] for name in _COSTLY}
    fewer_rows = {"top_k": 1} if case.tokens > _LARGEST_DRAWN else {"tokens": 2, "experts": 1, "top_k": 1}
    for tokens in (case.tokens, *(each for each in _FEWER_TOKENS if each < case.tokens)):
        longest = values | {"tokens": _allowed_size(space, "tokens", tokens) or case.tokens}
        versions = []
        for change in ({}, fewer_rows, unquantized, unquantized | fewer_rows):
            free = {name: value for name, value in change.items() if name not in keep}
            if version := space.nearest_valid(longest | free, keep):
                if estimated_seconds(version, device) <= limits.usual:
                    return version
                versions.append(version)
        cheapest = min(versions, key=lambda each: estimated_seconds(each, device), default=None)
        if cheapest and estimated_seconds(cheapest, device) <= (seconds or limits.most_if_first):
            return cheapest
    return None


def production_sizes(case: Case) -> list[str]:
    """The names of the sizes in which `case` is as large as production."""
    large = [name for name in ("tokens", "hidden", "intermediate") if getattr(case, name) > _LARGEST_DRAWN]
    return [*large, "experts", "top_k"] if (case.experts, case.top_k) in _MODEL_SIZES else large


def retry_at_same_size(
    space: Space,
    refused: Case,
    refusals: int,
    accepted: Mapping[str, object],
    unproven: Collection[str],
    device: Device = "cpu",
) -> Case | None:
    """`refused` with its production sizes, and more of an `accepted` case after more `refusals` in a row.

    `unproven` names the fields whose value in `refused` the target has not yet accepted in any case.
    """
    values, keep = flatten(refused), production_sizes(refused)
    routing = {*ROUTING_OPTIONS, *SIZES} - {"hidden", "intermediate"}
    others = values.keys() - routing
    first = others if {"format", "family"} & set(unproven) else others.intersection(unproven)
    for replaced in (first, others.union(unproven), values.keys())[refusals - 1 :]:
        taken = {name: accepted.get(name) for name in replaced if name not in (*keep, *_OFF, "seed")}
        case = space.nearest_valid(values | taken, keep)
        if case and case != refused:
            return affordable_version(space, case, keep, device)
    return None
