"""The cases that put a real checkpoint's layer through a target."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from moehunt.cases.case import SIZES, Case
from moehunt.cases.checkpoints.families import FAMILIES
from moehunt.cases.checkpoints.folder import CONFIG
from moehunt.cases.checkpoints.model_config import disagreements, parse_config
from moehunt.cases.errors import InvalidInput, unknown
from moehunt.cases.fields import Values, active_options, flatten, names_where, setting
from moehunt.cases.files import read_object
from moehunt.cases.formats.table import case_fields
from moehunt.cases.search.space import Space
from moehunt.cases.spec import is_gated
from moehunt.cases.tensors.stored_layer import StoredLayer
from moehunt.harness.hunt.tasks import Task
from moehunt.harness.jobs import TargetInfo
from moehunt.reports.records.findings import Source

# A finding is named after the first call that fails, and many mistakes fit a single token.
_CALLS: tuple[Values, ...] = ({"tokens": 17}, {"tokens": 6, "hidden_values": "uneven_rows"}, {"tokens": 1})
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


def case_of(folder: Path, layer: StoredLayer) -> Case:
    """The sizes, options and format of `layer`, from the checkpoint in `folder`, with no tokens."""
    case = parse_config(read_object(folder / CONFIG)).case.replace(dtype=layer.dtype)
    if layer.token_table is not None:
        case = case.replace(hash_routing=True, e_score_correction_bias=None)
    quantized = (each for each in layer.experts[0].projections.values() if each.scheme.storage != "dense")
    projection = next(quantized, None)
    if projection is None:
        return case
    index = projection.parts.get("g_idx", projection.parts.get("weight_g_idx"))
    act_order = index is not None and bool((index.diff() < 0).any())
    return case.replace(**case_fields(projection.scheme), act_order=act_order)


def tasks_for(
    case: Case, source: Source, description: TargetInfo, spaces: Sequence[Space]
) -> tuple[list[Task], list[str]]:
    """Tasks that run the layer `case` of `source`, and notes for the user on what they leave out.

    Each runs in the model's dtype and in fp32, whose budget is far tighter. `description` is the target's,
    and `spaces` has a space for each of its functions.
    """
    loaders = [function for function, each in enumerate(description.signatures) if each.is_loader]
    notes = disagreements(case)
    if case.backward:
        loaders = [each for each in loaders if spaces[each].allows("backward", True)]
        if len(loaders) < len(spaces) and (not loaders or _suits_functions(case, spaces)):
            loaders = []  # a plain function shows the weights' gradients too
    if loaders:
        takers = [
            each for each in loaders if not case.hash_routing or spaces[each].allows("hash_routing", True)
        ]
        if not takers:
            raise InvalidInput(
                f"layer {source.layer} routes by token id, and the target's `supports` has no hash_routing"
            )
        function = takers[0]
    else:
        function, case, left_out = _for_functions(case, spaces)
        notes += left_out
    space = spaces[function]
    dtypes = [
        each for each in dict.fromkeys([case.dtype, "fp32"]) if space.allows("dtype", each)
    ] or space.options["dtype"][:1]
    calls = (*_CALLS, *(_GPU_CALLS if description.device != "cpu" else ()))
    cases = [
        case.replace(dtype=dtype, seed=seed, **call) for dtype in dtypes for seed, call in enumerate(calls)
    ]
    return [Task(function, each, source) for each in cases if space.allows("tokens", each.tokens)], notes


def on_backends(tasks: Sequence[Task], names: str, spaces: Sequence[Space]) -> list[Task]:
    """Each task with each of these values of its function's `backend` knob."""
    crossed = []
    for task in tasks:
        values = {str(each): each for each in spaces[task.function_index].options.get("backend", ())}
        if not values:
            raise InvalidInput("--backend needs a target with a knob called backend")
        for name in values if names == "all" else map(str.strip, names.split(",")):
            if name not in values:
                raise InvalidInput(unknown("backend", name, values))
            case = task.case.replace(knobs=task.case.knobs | {"backend": values[name]})
            crossed.append(replace(task, case=case))
    return crossed


def _for_functions(case: Case, spaces: Sequence[Space]) -> tuple[int, Case, list[str]]:
    """The first function that can take the experts' weights, the case adapted to it, and notes."""
    if case.latent or case.act_order or case.weight_scales == "tensor" or "static" in str(case.input_quant):
        raise InvalidInput(
            "this layer has tensors that a plain function has no parameter for; check it with a loader"
        )
    if FAMILIES[str(case.family)].zero_experts_key:
        raise InvalidInput(
            "a plain function has no parameter for zero experts; check this layer with a loader"
        )
    partial = flatten(case) | {"family": None, "routing": "logits", "tokens": 1}
    if case.weight_bits:  # a function's shared expert is never quantized
        partial |= {"shared_experts": 0, "shared_intermediate": None, "shared_gate": False}
    keep = [*SIZES[1:], *_WEIGHT_FIELDS, *([] if is_gated(case.activation) else ["activation"])]
    keep += ["backward"] * case.backward
    for function, space in enumerate(spaces):
        adapted = space.nearest_valid(partial, keep)
        if adapted and not adapted.family and _fits_weights(case, adapted):
            unused = ["routing", "family", "dtype", "scale_fmt"]
            if adapted.routing == "given":
                unused += names_where(lambda field: field.in_router)
            kept = active_options(adapted).items()
            lost = ", ".join(
                setting(*each)
                for each in active_options(case).items()
                if each[0] not in unused and each not in kept
            )
            notes = [f"judged without what the target does not take: {lost}"] if lost else []
            if case.scale_fmt:  # no parameter carries it, and the reference takes it from the layer
                notes.append(
                    "scale_fmt is ue8m0: the target must round its inputs' scales up to powers of two"
                )
            return function, adapted, notes
    weights = ", ".join(setting(name, partial[name]) for name in keep if partial[name])
    raise InvalidInput(f"the target does not take this layer's weights: {weights}")


def _suits_functions(case: Case, spaces: Sequence[Space]) -> bool:
    try:
        _for_functions(case, spaces)
    except InvalidInput:
        return False
    return True


def _fits_weights(case: Case, adapted: Case) -> bool:
    """Whether the layer of `case` has every tensor that `adapted` needs, in the right shape."""
    optional = names_where(lambda field: field.adds_weights)
    lacks_one = any(getattr(adapted, name) and not getattr(case, name) for name in optional)
    return is_gated(adapted.activation) == is_gated(case.activation) and not lacks_one
