"""A target's code paths, each as a small case whose rounding reads clearly."""

from collections.abc import Iterator
from itertools import product

import msgspec

from moehunt.cases.case import Case
from moehunt.cases.fields import DISTRIBUTIONS, Values, flatten, setting
from moehunt.cases.formats.table import FORMATS
from moehunt.cases.search.space import Space
from moehunt.harness.jobs import CheckJob
from moehunt.harness.workers.pool import Pool

# Three slots, so that partial sums show; widths of two 32-column steps, so that an accumulator does.
_PROBE = {"tokens": 16, "experts": 8, "top_k": 3, "hidden": 64, "intermediate": 64}
_WIDTHS = (64, 256)
_SIZE_BRANCHES = (
    {"tokens": 4},
    {"tokens": 160},
    {"hidden": 320, "experts": 4},
    {"intermediate": 320, "experts": 4},
)
_NOT_BY_THEMSELVES = (
    *DISTRIBUTIONS,
    "dtype",
    "format",
    "input_quant",
    "topk_group",
    "claim",
    "damage",
    "files",
    "other_layers",
)


def plain_layer(pool: Pool, entry: int, space: Space) -> Case | None:
    """The first that the target does not refuse. None if it takes the plainest, or none at all."""
    for index, case in enumerate(_plain_layers(space)):
        if pool.submit(CheckJob(case, entry), urgent=True).result().verdict.outcome != "refused":
            return case if index else None
    return None


def _plain_layers(space: Space) -> Iterator[Case]:
    """Cases to branch from, the plainest first. A target without a `supports` may refuse many."""
    dtypes, options = _dtypes(space), space.options
    for family, format, width, dtype in product(options["family"], options["format"], _WIDTHS, dtypes[:2]):
        wish = {"family": family, "format": format, "dtype": dtype}
        if case := space.nearest_valid(_PROBE | {"hidden": width, "intermediate": width} | wish, wish):
            yield case


def code_paths(space: Space, plain: Case | None = None, *, only_dtypes: bool = False) -> dict[str, Case]:
    """The plain layer in each dtype, then with one option, format or size changed at a time."""
    base = _PROBE if plain is None else flatten(plain)
    wishes: list[Values] = [{"dtype": name} for name in _dtypes(space)]
    if not only_dtypes:
        wishes += [{"dtype": base.get("dtype", wishes[0]["dtype"])} | each for each in _branches(space)]
    paths: dict[bytes, tuple[str, Case]] = {}
    for wish in wishes:
        keep = {name: value for name, value in wish.items() if name != "experts"}
        if case := space.nearest_valid(base | wish, keep):
            name = ", ".join(
                value if name == "dtype" else setting(name, value) for name, value in keep.items()
            )
            paths.setdefault(msgspec.json.encode(case), (name, case))
    return dict(paths.values())


def _dtypes(space: Space) -> list[str]:
    return [name for name in ("bf16", "fp16", "fp32") if space.allows("dtype", name)]


def _branches(space: Space) -> Iterator[Values]:
    for name in space.options["format"]:
        row = FORMATS[name]
        for inputs in row.input_quant:
            yield {"format": name} | ({"input_quant": inputs} if inputs else {})
        if len(row.weight_scales) > 1:
            yield {"format": name, "weight_scales": row.weight_scales[-1]}
    for name, values in space.options.items():
        others = [value for value in values if value != space.simplest(name)]
        if name not in _NOT_BY_THEMSELVES:
            yield from (
                {name: value}
                for value in (others if all(isinstance(each, str) for each in others) else others[:1])
            )
    yield from _SIZE_BRANCHES
