"""The cases that put a real checkpoint's layer through a target."""

from collections.abc import Sequence
from pathlib import Path

from moehunt.cases.case import SIZES, Case
from moehunt.cases.checkpoints.folder import CONFIG
from moehunt.cases.checkpoints.model_config import parse_config
from moehunt.cases.errors import InvalidInput
from moehunt.cases.fields import Values, active_options, flatten, setting
from moehunt.cases.files import read_object
from moehunt.cases.formats.table import FORMATS
from moehunt.cases.search.space import Space
from moehunt.cases.tensors.stored_layer import StoredLayer
from moehunt.harness.hunt.tasks import Task
from moehunt.harness.jobs import TargetInfo
from moehunt.reports.records.findings import Source

_CALLS: tuple[Values, ...] = ({"tokens": 1}, {"tokens": 17}, {"tokens": 6, "hidden_values": "uneven_rows"})
_GPU_CALLS = ({"tokens": 1024},)
_WEIGHT_FIELDS = (
    "format",
    "weight_bits",
    "weight_scales",
    "group_size",
    "block_rows",
    "zero_points",
    "input_quant",
)
_ROUTER_FIELDS = (
    "routing",
    "family",
    "scoring_func",
    "renormalize",
    "num_expert_group",
    "topk_group",
    "e_score_correction_bias",
)


def case_of(folder: Path, layer: StoredLayer) -> Case:
    """The layer's sizes, options and format, with no tokens."""
    case = parse_config(read_object(folder / CONFIG)).case
    quantized = (each for each in layer.experts[0].projections.values() if each.scheme.storage != "dense")
    projection = next(quantized, None)
    if projection is None:
        return case
    scheme = projection.scheme
    index = projection.parts.get("g_idx", projection.parts.get("weight_g_idx"))
    return case.replace(
        format=next(name for name, row in FORMATS.items() if row.storage == scheme.storage),
        weight_bits=scheme.bits,
        weight_scales=scheme.granularity,
        group_size=scheme.group_columns if scheme.granularity in ("group", "block") else None,
        block_rows=scheme.group_rows
        if scheme.granularity == "block" and scheme.group_rows != scheme.group_columns
        else None,
        zero_points=not scheme.symmetric,
        act_order=index is not None and bool((index.diff() < 0).any()),
        input_quant=scheme.inputs,
    )


def tasks_for(
    case: Case, source: Source, description: TargetInfo, spaces: Sequence[Space]
) -> tuple[list[Task], list[str]]:
    """In the model's dtype and in fp32, whose budget is far tighter. Also what the user should know."""
    loaders = [entry for entry, each in enumerate(description.signatures) if each.is_loader]
    notes: list[str] = []
    if loaders:
        entry = loaders[0]
    else:
        entry, case, notes = _for_functions(case, spaces)
    space = spaces[entry]
    dtypes = [
        each for each in dict.fromkeys([case.dtype, "fp32"]) if space.allows("dtype", each)
    ] or space.options["dtype"][:1]
    calls = (*_CALLS, *(_GPU_CALLS if description.device != "cpu" else ()))
    cases = [
        case.replace(dtype=dtype, seed=seed, **call) for dtype in dtypes for seed, call in enumerate(calls)
    ]
    return [Task(entry, each, source) for each in cases if space.allows("tokens", each.tokens)], notes


def _for_functions(case: Case, spaces: Sequence[Space]) -> tuple[int, Case, list[str]]:
    """A plain function gets the experts' real weights, with those of the layer's options that it names."""
    if case.latent or case.act_order or case.weight_scales == "tensor" or "static" in str(case.input_quant):
        raise InvalidInput(
            "this layer has tensors that a plain function has no parameter for; check it with a loader"
        )
    wish = flatten(case) | {"family": None, "routing": "logits", "tokens": 1}
    if case.weight_bits:  # a function's shared expert is never quantized
        wish |= {"shared_experts": 0, "shared_intermediate": None, "shared_gate": False}
    keep = [*SIZES[1:], *_WEIGHT_FIELDS, *["activation"] * (case.activation == "relu2")]
    for entry, space in enumerate(spaces):
        settled = space.nearest_valid(wish, keep)
        if (
            settled
            and (settled.activation == "relu2") == (case.activation == "relu2")
            and not _adds_tensors(case, settled)
        ):
            unused = _ROUTER_FIELDS if settled.routing == "given" else ("routing", "family")
            lost = [
                setting(*each)
                for each in active_options(case).items()
                if each[0] not in (*unused, "dtype") and each not in active_options(settled).items()
            ]
            return (
                entry,
                settled,
                [f"judged without what the target does not take: {', '.join(lost)}"] * bool(lost),
            )
    weights = ", ".join(setting(name, wish[name]) for name in keep if wish[name])
    raise InvalidInput(f"the target does not take this layer's weights: {weights}")


def _adds_tensors(case: Case, settled: Case) -> bool:
    return any(
        getattr(settled, name) and not getattr(case, name)
        for name in ("w1_bias", "w2_bias", "shared_experts", "shared_gate", "e_score_correction_bias")
    )
