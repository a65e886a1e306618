"""A target's code paths, each as a small case: to identify its rounding, or to judge it at one token."""

from collections.abc import Iterator
from itertools import product

import msgspec

from moehunt.cases.case import Case
from moehunt.cases.fields import FIELDS, Values, flatten, setting
from moehunt.cases.formats.table import FORMATS
from moehunt.cases.ops import OPS
from moehunt.cases.search.space import Space
from moehunt.cases.shapes import REAL_HIDDEN, REAL_INTERMEDIATE
from moehunt.harness.jobs import CheckJob
from moehunt.harness.workers.pool import Pool

PREFERRED_DTYPES = ("bf16", "fp16", "fp32")  # the one that a kernel is likeliest to take comes first
# Top-3 makes rounded partial sums visible, and two 32-column steps of K a narrow accumulator.
_PROBE = {"tokens": 16, "experts": 8, "top_k": 3, "hidden": 64, "intermediate": 64}
_WIDTHS = (64, 256)
_SIZE_BRANCHES = (
    {"tokens": 4},
    {"tokens": 160},
    {"hidden": 320, "experts": 4},
    {"intermediate": 320, "experts": 4},
)


# Kernels switch to other code for decoding and for long batches. The long ones are thin, to stay cheap.
_DECODE, _LONG = {"tokens": 1}, ({"tokens": 1100}, {"tokens": 8200})
_THIN = {"experts": 4, "hidden": 32, "intermediate": 16}
# A decode kernel often takes only a layer as it is served. Top-6 of 8 has both local and other experts.
_DECODE_SIZES = {"experts": 8, "top_k": 6, "hidden": 256, "intermediate": 128}
_DECODE_OPTIONS = {"dtype": "bf16", "weight_scales": "channel", "group_size": 128}
_NARROW = {"experts": 2, "top_k": 2, "hidden": 32, "intermediate": 32}
# A GEMV's K step is about 1,024 columns, so these widths of real models leave it a partial one.
_PARTIAL_K_WIDTHS = [
    {name: size}
    for name, sizes in (("hidden", REAL_HIDDEN), ("intermediate", REAL_INTERMEDIATE))
    for size in sizes
    if size % 1024
]


def plain_layer(pool: Pool, function: int, space: Space) -> Case | None:
    """The simplest case that `function` accepts, as the base for `code_paths`. None: use the default."""
    for index, case in enumerate(_plain_layers(space)):
        if pool.submit(CheckJob(case, function), urgent=True).result().verdict.outcome != "refused":
            return case if index else None
    return None


def _plain_layers(space: Space) -> Iterator[Case]:
    """Candidates for the base case, the simplest first. A target without `supports` may refuse many."""
    dtypes, options = _dtypes(space), space.options
    for family, format, width, dtype in product(options["family"], options["format"], _WIDTHS, dtypes[:2]):
        partial = {"family": family, "format": format, "dtype": dtype}
        if case := space.nearest_valid(_PROBE | {"hidden": width, "intermediate": width} | partial, partial):
            yield case


def code_paths(space: Space, plain: Case | None = None, *, only_dtypes: bool = False) -> dict[str, Case]:
    """Cases by path name: `plain` in each dtype, at 1 token and in long batches.

    Unless `only_dtypes`, also `plain` with each other thing changed that may select other code.
    """
    base = _PROBE if plain is None else flatten(plain)
    partials: list[Values] = [{"dtype": name} for name in _dtypes(space)]
    main_dtype = {"dtype": base.get("dtype", partials[0]["dtype"])}
    if not only_dtypes:
        partials += [main_dtype | each for each in (*_branches(space), *_SIZE_BRANCHES)]
    # An fp32 output shows no rounding.
    partials += [{"dtype": name} | _DECODE for name in _dtypes(space) if name != "fp32"]
    partials += [main_dtype | each for each in _LONG if main_dtype["dtype"] != "fp32"]
    paths: dict[bytes, tuple[str, Case]] = {}
    for partial in partials:
        keep = {name: value for name, value in partial.items() if name != "experts"}
        thin = _THIN if plain is None and partial.get("tokens", 0) >= _LONG[0]["tokens"] else {}
        if case := space.nearest_valid(base | thin | partial, keep):
            paths.setdefault(msgspec.json.encode(case), (_path_name(space, keep), case))
    return dict(paths.values())


def decode_cases(space: Space, seed: int) -> Iterator[Case]:
    """One token of an aligned layer, with one dtype, format, option or width changed at a time.

    A drawn case has several at once, and any of them may send it to the target's general kernel.
    """
    if space.op != "layer" or space.training:
        return
    changes = [*({"dtype": name} for name in _dtypes(space)), *_branches(space)]
    seen: list[Case] = []
    for sizes, change in (*product([_DECODE_SIZES], changes), *product([_NARROW], _PARTIAL_K_WIDTHS)):
        kept = _DECODE | change
        if (case := space.nearest_valid(sizes | _DECODE_OPTIONS | kept, kept)) and case not in seen:
            seen.append(case)
            yield case.replace(seed=seed ^ len(seen))


def _path_name(space: Space, changes: Values) -> str:
    """A router and an align have no `dtype`."""
    dtype = [changes["dtype"]] if OPS[space.op].dtype == "dtype" else []
    others = [setting(name, value) for name, value in changes.items() if name != "dtype"]
    return ", ".join(dtype + others) or "plain"


def named_apart(paths: dict[str, Case], whole: Space, space: Space) -> dict[str, Case]:
    """The `paths` of `space`, named also for what --only changed, so that none replaces a pin of `whole`."""
    narrowed = [name for name, limit in space.limits.items() if limit != whole.limits.get(name)]
    usual = _PROBE | {name: whole.simplest(name) for name in whole.options}

    def renamed(path: str, values: Values) -> str:
        named = {"dtype", *(each.partition("=")[0] for each in path.split(", "))}
        changed = [name for name in narrowed if name not in named and values.get(name) != usual.get(name)]
        return ", ".join([path, *(setting(name, values.get(name)) for name in changed)])

    return {renamed(path, flatten(case)): case for path, case in paths.items()}


def _dtypes(space: Space) -> list[str]:
    return [name for name in PREFERRED_DTYPES if space.allows("dtype", name)]


def _branches(space: Space) -> Iterator[Values]:
    """One change for each format, input quantization and option that may select other code."""
    for name in space.options["format"]:
        row = FORMATS[name]
        for inputs in row.input_quant:
            yield {"format": name} | ({"input_quant": inputs} if inputs else {})
        if len(row.weight_scales) > 1:
            yield {"format": name, "weight_scales": row.weight_scales[-1]}
    for name, values in space.options.items():
        others = [value for value in values if value != space.simplest(name)]
        if name not in FIELDS or FIELDS[name].own_path:
            yield from (
                {name: value}
                for value in (others if all(isinstance(each, str) for each in others) else others[:1])
            )
