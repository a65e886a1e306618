"""What one of a target's functions takes, read from its signature and its `supports`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from inspect import Parameter
from operator import eq
from typing import Any, Literal, get_args

from moehunt.cases.case import DEFAULTS, SIZES, Case
from moehunt.cases.errors import InvalidInput, unknown
from moehunt.cases.fields import FIELDS, OPTIONS, TRAINING, parse_value
from moehunt.cases.ops import OPS, with_article
from moehunt.cases.ranks import RANK_COUNTS
from moehunt.cases.search import parameters
from moehunt.cases.search.constraints import check_knob, rule
from moehunt.cases.search.parameters import FUNCTION_PARAMETERS, LOADER_PARAMETERS
from moehunt.cases.search.space import SIZE_RANGES, Limit, Range, Space
from moehunt.harness.targets.parameters import declared_by, declared_by_layer, is_builder, unwrapped

# What an engine may change on purpose in a quantized layer, and how a finding words it.
CONVENTIONS = {
    "merged_weight_scales": "gate and up are quantized again under the larger of their scales",
    "shared_input_scale": "the experts share the largest of their static input scales",
    "weights_in_fp8": "the 4-bit weights and their group scales are rounded to FP8",
    "power_of_two_scales": "the inputs' scales are rounded up to powers of two",
    "power_of_two_weight_scales": "FP8 blocks are quantized again under scales that are powers of two",
    "unquantized_inputs": "the inputs are left unquantized",
}
_SWITCHES = (
    *("contiguous", "atomics", "claims", "knobs", "op", "zero_masked_loads", "arrays", "inplace"),
    "conventions",
    "process_group",
)
_GPU_CLAIMS = ("cuda_graph",)
_TORCH_CLAIMS = ("cuda_graph", "compile", "bounded_compiles")
_CLAIMS_ON_WEIGHTS = ("weight_updates", "expert_order")  # they pass other weights to the same layer
GRAD_OUTPUT = "grad_output"
_GROUP_FIELDS = ("ep_size", "rank_tokens", "rank_load", "two_layers")
_DAMAGE_CLAIM = "refuses_damage"
_FLOAT_DTYPES = ("dtype", "logits_dtype", "topk_weights_dtype", "out_dtype")

ArrayLibrary = Literal["numpy", "jax"]


@dataclass(frozen=True)
class Signature:
    """What the parent process knows of a function: enough to draw cases for it, with no need to import it."""

    name: str
    parameters: tuple[str, ...]  # those that the harness passes, knobs included
    limits: dict[str, Limit]
    atomics: bool  # its sums have no fixed order, so two calls may differ within the budget
    op: str = "layer"
    zero_masked_loads: bool = False  # its kernels count on zeros from a masked load without `other`
    ignored: tuple[str, ...] = ()  # parameters that moehunt does not know, which keep their defaults
    untested_claims: tuple[str, ...] = ()  # those that need a GPU, where there is none
    arrays: ArrayLibrary | None = None  # it takes and returns these in place of tensors
    overwrites: str | None = None  # the input that it may overwrite
    ties: tuple[tuple[str, str], ...] = ()  # pairs of case fields that are equal
    backward_atomics: bool = False  # as `atomics`, in its backward pass alone
    # Those that it may follow, each with the values that case fields must have for that.
    conventions: dict[str, dict[str, tuple[Any, ...]]] = field(default_factory=dict)

    def conventions_for(self, case: Case) -> tuple[str, ...]:
        return tuple(
            name
            for name, where in self.conventions.items()
            if all(getattr(case, key) in values for key, values in where.items())
        )

    def has_atomics(self, case: Case) -> bool:
        return self.atomics or (self.backward_atomics and case.backward)

    @property
    def takes_grad_output(self) -> bool:
        return GRAD_OUTPUT in self.parameters

    @property
    def is_wrapped(self) -> bool:
        return bool(self.arrays or self.overwrites)

    @property
    def is_loader(self) -> bool:
        return "checkpoint" in self.parameters

    @property
    def has_group(self) -> bool:
        """It runs on the ranks of a process group. A knob may have that parameter's name too."""
        return "process_group" in self.parameters and "process_group" not in self.limits

    def space(self) -> Space:
        rules = parameters.loader_rules if self.is_loader else partial(parameters.function_rules, op=self.op)
        ties = (rule(f"{name} is the same as {other}", eq, name, other) for name, other in self.ties)
        limits, own = dict(self.limits), [*rules(self.parameters), *ties]
        for name in TRAINING[1:]:  # what `supports` asks of a backward pass does not rule out a forward one
            if isinstance(values := limits.get(name), tuple) and DEFAULTS[name] not in values:
                limits[name] = DEFAULTS[name], *values
                own.append(rule(f"its backward pass needs {name}", _is_set, name, "backward"))
        return Space(limits, own, self.op)


def _is_set(value: object, backward: bool) -> bool:
    return not backward or value not in (None, "normal")


def read_signature(
    function: Callable[..., Any], *, gpu: bool, layer: Callable[..., Any] | None = None
) -> Signature:
    """Raises `InvalidInput` with the cause if the parameters or `supports` make no sense.

    Args:
        function: One function of a target.
        gpu: Claims that need a GPU are tested too.
        layer: One that `function` has built, if it is a builder and no class.
    """
    inner, ties = unwrapped(function), []
    supports = getattr(function, "supports", getattr(inner, "supports", {}))
    if not isinstance(supports, Mapping):
        raise InvalidInput(f"its `supports` is a {type(supports).__name__}, not a dict")
    knobs = _knobs(supports.get("knobs", {}))
    declared = _declared(function, layer)
    is_loader = any(each.name == "checkpoint" for each in declared)
    unfilled = [each.name for each in declared if each.default is each.empty and each.name not in knobs]
    # With a default it stays at that, as it did before it had a meaning, unless `supports` asks.
    is_asked = supports.get("backward") is True and any(each.name == GRAD_OUTPUT for each in declared)
    explicit = [GRAD_OUTPUT] if not is_loader and (GRAD_OUTPUT in unfilled or is_asked) else []
    unfilled = [name for name in unfilled if name not in explicit]
    has_group = _has_group([each.name for each in declared], unfilled, supports)
    unfilled = [name for name in unfilled if name != "process_group"]
    op = parameters.op_of([each.name for each in declared], unfilled, supports.get("op"))
    if taken := knobs.keys() & set(parameters.parameters_of(op)):
        raise InvalidInput(f"the knob {min(taken)} has a name that moehunt uses")
    known = (*(LOADER_PARAMETERS if is_loader else parameters.parameters_of(op)), *knobs, *explicit)
    known += ("process_group",) if has_group else ()
    named = tuple(each.name for each in declared if each.name in known)
    if unnamed := knobs.keys() - set(named):
        raise InvalidInput(f"supports has the knob {min(unnamed)}, but no parameter has that name")
    parameters.check_companions(op, named)
    optional = [each.name for each in declared if each.default is not each.empty]
    limits: dict[str, Limit] = dict(
        parameters.loader_limits(named) if is_loader else parameters.function_limits(op, named, optional)
    )
    if explicit:
        limits |= _explicit_limits(op, supports)
    elif supports.get("arrays"):  # autograd does not follow them
        limits["backward"] = (False,)
    limits |= parameters.group_limits() if has_group else {}
    for name, wanted in supports.items():
        if name in _SWITCHES:
            continue
        if name in (*SIZES, *OPTIONS) and not parameters.has_field(op, name):
            raise InvalidInput(f"supports has {name}, which {with_article(op)} does not have")
        if isinstance(wanted, Mapping) and "same_as" in wanted and name in (*SIZES, *OPTIONS):
            bounds = {key: value for key, value in wanted.items() if key != "same_as"}
            ties.append((name, _tie(name, wanted["same_as"], op)))
            if bounds and name not in SIZES:
                raise InvalidInput(unknown(f"key in supports[{name!r}]", min(bounds), ["same_as"]))
            wanted = bounds if name in SIZES else OPTIONS[name]
        if name in OPS[op].knobs:
            limits[name] = _own_knob(op, name, wanted, is_named=name in named)
        elif name in SIZES:
            limits[name] = _size_limit(name, wanted)
        elif name in OPTIONS:
            limits[name] = _values(name, wanted)
            if name in _GROUP_FIELDS and (has_group or name != "ep_size"):
                _check_group_field(name, _values(name, wanted), has_group=has_group)
            elif not is_loader:
                _check_passable(name, _values(name, wanted), named, op)
        else:
            raise InvalidInput(
                unknown("key in supports", name, [*_SWITCHES, *SIZES, *OPTIONS, *OPS[op].knobs])
            )
    if supports.get("contiguous"):
        limits["row_padding"] = (0,)
    claims = supports.get("claims", ())
    limits |= knobs | _claims(claims, is_loader=is_loader, gpu=gpu)
    if (testable := OPS[op].claims) is not None and (others := set(listed(claims)) - set(testable)):
        raise InvalidInput(f"it claims {min(others)}, which cannot be tested on {with_article(op)}")
    if is_builder(function) and (others := set(listed(claims)).intersection(_CLAIMS_ON_WEIGHTS)):
        raise InvalidInput(
            f"it claims {min(others)}, but a built layer owns its weights; only a function can"
        )
    if has_group:
        _check_group(op, limits, listed(claims))
    arrays = _arrays(supports, limits)
    return Signature(
        getattr(inner, "__name__", type(inner).__name__),
        named,
        limits,
        bool(supports.get("atomics")) and supports["atomics"] != "backward",
        op,
        zero_masked_loads=bool(supports.get("zero_masked_loads")),
        ignored=tuple(name for name in optional if name not in named),
        untested_claims=tuple(each for each in _GPU_CLAIMS if not gpu and each in listed(claims)),
        arrays=arrays,
        overwrites=OPS[op].required[0] if supports.get("inplace") else None,
        ties=tuple(ties),
        backward_atomics=supports.get("atomics") == "backward",
        conventions=_conventions(supports.get("conventions", ()), op),
    )


def _explicit_limits(op: str, supports: Mapping[str, Any]) -> dict[str, Limit]:
    """For a function that computes the gradients itself, so that autograd has no part in the call."""
    if not OPS[op].gradients:
        raise InvalidInput(f"it names {GRAD_OUTPUT}, but {with_article(op)} has no gradients")
    if "grad_schedule" in supports or supports.get("backward", True) is not True:
        raise InvalidInput(f"it names {GRAD_OUTPUT}, so supports cannot set backward or grad_schedule")
    return {"backward": (True,), "grad_frozen": (None,), "grad_schedule": (None,)}


def _has_group(declared: list[str], unfilled: list[str], supports: Mapping[str, Any]) -> bool:
    """A `process_group` that has a default keeps it, unless `supports` asks for ranks."""
    asks_by_size = "ep_size" not in declared and set(_values("ep_size", supports.get("ep_size", 1))) != {1}
    if supports.get("process_group") and "process_group" not in declared:
        raise InvalidInput("supports asks for a process_group, so it must name process_group")
    return "process_group" in unfilled or (
        "process_group" in declared and bool(supports.get("process_group", asks_by_size))
    )


def _check_group_field(name: str, values: tuple[Any, ...], *, has_group: bool) -> None:
    if not has_group and values != (DEFAULTS[name],):
        raise InvalidInput(
            f"supports asks for {name}, so it must name process_group: "
            'without a default, or with "process_group": True in supports'
        )
    if has_group and (others := [each for each in values if each not in parameters.group_limits()[name]]):
        sizes = f"; it has {RANK_COUNTS[0]} to {RANK_COUNTS[-1]} ranks" if name == "ep_size" else ""
        raise InvalidInput(f"supports has {name}={others[0]}, which no process group has{sizes}")


def _check_group(op: str, limits: Mapping[str, Limit], claims: list[str]) -> None:
    if op != "layer":
        raise InvalidInput(f"it is {with_article(op)}, and only a layer can take a process_group")
    if others := set(claims).intersection([*_TORCH_CLAIMS, _DAMAGE_CLAIM]):
        raise InvalidInput(f"it claims {min(others)}, which cannot be tested on a process group")
    for name in (name for name in ("tp_size", "expert_map") if limits[name] != (DEFAULTS[name],)):
        raise InvalidInput(
            f"supports asks for {name}, but a process group's ranks each hold a run of experts"
        )


def _conventions(declared: object, op: str) -> dict[str, dict[str, tuple[Any, ...]]]:
    by_name = declared if isinstance(declared, Mapping) else {name: {} for name in listed(declared)}
    for name, where in by_name.items():
        if name not in CONVENTIONS:
            raise InvalidInput(unknown("convention", name, CONVENTIONS))
        if op != "layer":
            raise InvalidInput(f"it declares {name}, but only a layer has conventions")
        if not isinstance(where, Mapping):
            raise InvalidInput(f"the convention {name} needs a dict of options, which may be empty")
        if others := where.keys() - OPTIONS.keys():
            raise InvalidInput(unknown(f"option for the convention {name}", min(others), OPTIONS))
    return {name: {key: _values(key, each) for key, each in where.items()} for name, where in by_name.items()}


def _own_knob(op: str, name: str, wanted: object, *, is_named: bool) -> tuple[Any, ...]:
    """The values that `supports` lists for a size of the op's own, such as block_size."""
    values = tuple(listed(wanted))
    if not values:
        raise InvalidInput(f"supports lists no value for {name}")
    if len(values) > 1 and not is_named:
        raise InvalidInput(f"supports asks for {name}, so it must name {name}")
    for value in values:
        check_knob(op, name, value)
    return values


def _declared(function: Callable[..., Any], layer: Callable[..., Any] | None) -> list[Parameter]:
    own = declared_by(function)
    more = declared_by_layer(function, layer) if is_builder(function) else []
    return [*own, *(each for each in more if each.name not in [mine.name for mine in own])]


def _tie(name: str, other: object, op: str) -> str:
    """The field that `{"same_as": other}` ties `name` to."""
    alike = SIZES if name in SIZES else _FLOAT_DTYPES if name in _FLOAT_DTYPES else None
    if alike is None:
        raise InvalidInput(
            f"supports ties {name} to another field, but only sizes and float dtypes can be tied"
        )
    others = [each for each in alike if each != name and parameters.has_field(op, each)]
    if other not in others:
        raise InvalidInput(unknown(f"same_as for {name}", other, others))
    return str(other)


def _arrays(supports: Mapping[str, Any], limits: dict[str, Limit]) -> ArrayLibrary | None:
    """Also takes out of `limits` what that library's arrays do not have."""
    library: ArrayLibrary | None = supports.get("arrays")
    if library not in (None, *get_args(ArrayLibrary)):
        raise InvalidInput(unknown("arrays in supports", library, get_args(ArrayLibrary)))
    if library and (claims := set(listed(supports.get("claims", ()))).intersection(_TORCH_CLAIMS)):
        raise InvalidInput(f"it claims {min(claims)}, which is tested on torch tensors only")
    if library == "jax":
        limits["row_padding"] = (0,)
    for name in (each for each in _FLOAT_DTYPES if library == "numpy" and each not in supports):
        values = limits.get(name, OPTIONS[name])
        assert isinstance(values, tuple)
        limits[name] = tuple(each for each in values if each != "bf16")
    return library


def listed(wanted: object) -> list[Any]:
    """A single value as a list of one."""
    if isinstance(wanted, set | frozenset):
        return sorted(wanted, key=str)
    return list(wanted) if isinstance(wanted, list | tuple | range) else [wanted]


def _values(name: str, wanted: object) -> tuple[Any, ...]:
    if not listed(wanted):
        raise InvalidInput(f"supports lists no value for {name}")
    return tuple(dict.fromkeys(parse_value(name, value) for value in listed(wanted)))


def _size_limit(name: str, wanted: object) -> Limit:
    if not isinstance(wanted, Mapping):
        return _values(name, wanted)
    widest = SIZE_RANGES[name]
    bounds = {"min": widest.low, "max": widest.high, "multiple_of": 1}
    for key, value in wanted.items():
        if key not in bounds:
            raise InvalidInput(unknown(f"key in supports[{name!r}]", key, bounds))
        bounds[key] = parse_value(name, value)
    return Range(bounds["min"], bounds["max"], max(1, bounds["multiple_of"]))


def _check_passable(name: str, values: tuple[Any, ...], named: tuple[str, ...], op: str) -> None:
    """A fixed option needs no parameter, unless it comes with a tensor."""
    is_plain_argument = (FIELDS[name].passed and name != "weight_bits") or name == "out_dtype"
    needed = FIELDS[name].parameter or (name if is_plain_argument and len(values) > 1 else None)
    needed = next((own for own, layers in OPS[op].as_layer.items() if layers == needed), needed)
    if needed and needed not in named and values != (DEFAULTS[name],):
        raise InvalidInput(f"supports asks for {name}, so it must name {needed}")
    if name == "routing" and (ways := set(values) - set(parameters.routings(named))):
        raise InvalidInput(
            f"supports asks for routing={min(ways)}, but it does not name the parameters for that"
        )
    if name in ("family", "damage", "hash_routing") and values != (DEFAULTS[name],):
        raise InvalidInput(f"supports asks for {name}, which only a loader can take")


def _knobs(knobs: object) -> dict[str, Limit]:
    if not isinstance(knobs, Mapping):
        raise InvalidInput("supports['knobs'] must map parameter names to lists of values")
    for name, values in knobs.items():
        if name in (*OPTIONS, *SIZES, "seed", "knobs", *FUNCTION_PARAMETERS, *LOADER_PARAMETERS):
            raise InvalidInput(f"the knob {name} has a name that moehunt uses")
        if not listed(values) or not all(
            isinstance(value, str | int | float | None) for value in listed(values)
        ):
            raise InvalidInput(f"the knob {name} needs a list of strings, numbers or None")
    return {name: tuple(listed(values)) for name, values in knobs.items()}


def _claims(claims: object, *, is_loader: bool, gpu: bool) -> dict[str, Limit]:
    known = [*OPTIONS["claim"][1:], *([_DAMAGE_CLAIM] if is_loader else [])]
    if is_loader and "weight_updates" in listed(claims):
        raise InvalidInput("it claims weight_updates, but a loader owns its weights; only a function can")
    for claim in listed(claims):
        if claim not in known:
            raise InvalidInput(unknown("claim", claim, known))
    tested = [
        claim for claim in listed(claims) if claim != _DAMAGE_CLAIM and (gpu or claim not in _GPU_CLAIMS)
    ]
    limits: dict[str, Limit] = {"claim": (None, *tested)} if tested else {}
    return limits | ({"damage": OPTIONS["damage"]} if _DAMAGE_CLAIM in listed(claims) else {})
