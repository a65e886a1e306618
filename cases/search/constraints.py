"""The rules that a valid case satisfies. Drawing, shrinking and reading a saved case all use them.

The order of `RULES` is the order of repair, so changing it changes the cases that a seed draws.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from operator import itemgetter
from typing import Any

from moehunt.cases.case import DEFAULTS, MAX_WIDTH, Case
from moehunt.cases.checkpoints.families import FAMILIES
from moehunt.cases.errors import InvalidInput
from moehunt.cases.fields import FIELDS, flatten, names_where
from moehunt.cases.formats.table import FORMAT_OPTIONS, FORMATS, UNQUANTIZED
from moehunt.cases.ops import OPS, QUANT_GROUP, with_article
from moehunt.cases.ranks import RANK_COUNTS, chosen_experts
from moehunt.cases.spec import is_gated

MAX_ELEMENTS = 2**35  # in the weights, or in one activation buffer: three times DeepSeek-V3's layer


@dataclass(frozen=True)
class Rule:
    """A constraint on `fields`. `holds` takes a flattened case; `message` states the constraint."""

    message: str
    fields: tuple[str, ...]
    holds: Callable[[Mapping[str, Any]], bool]
    layer_only: bool = False  # a single stage is free of it


def rule(message: str, check: Callable[..., object], *fields: str) -> Rule:
    """A `Rule` with this `message`. `check` takes two or more `fields`, by default its parameters' names."""
    fields = fields or tuple(inspect.signature(check).parameters)
    values = itemgetter(*fields)
    return Rule(message, fields, lambda case: bool(check(*values(case))))


def for_layers(each: Rule, only: bool = True) -> Rule:
    """The rule for whole layers alone, if `only`."""
    return replace(each, layer_only=only)


def only_where(fields: Sequence[str], condition: str, check: Callable[..., object]) -> Iterator[Rule]:
    """Rules that keep each of `fields` at its default unless `check`, described by `condition`, holds."""

    def holds(default: object, value: object, *others: object) -> object:
        return value == default or check(*others)

    for name in fields:
        yield rule(
            f"{name} needs {condition}",
            partial(holds, DEFAULTS[name]),
            name,
            *inspect.signature(check).parameters,
        )


def _routing_rules() -> Iterator[Rule]:
    yield rule("top_k is at most experts", lambda top_k, experts: top_k <= experts)
    yield rule(
        "num_expert_group and topk_group come together, and topk_group is not the larger",
        lambda num_expert_group, topk_group: (
            0 < (topk_group or 0) <= num_expert_group if num_expert_group else not topk_group
        ),
    )
    yield rule(
        "groups are equal, of two or more experts",
        lambda experts, num_expert_group: (
            not num_expert_group or (experts % num_expert_group == 0 and experts >= 2 * num_expert_group)
        ),
    )
    yield rule(
        "the kept groups hold top_k experts",
        lambda top_k, experts, num_expert_group, topk_group: (
            top_k * (num_expert_group or 1) <= experts * (topk_group or 1)
        ),
    )
    yield rule(
        "sparsemixer picks two", lambda scoring_func, top_k: scoring_func != "sparsemixer" or top_k == 2
    )
    yield from only_where(["group_score"], "groups", lambda num_expert_group: num_expert_group)
    yield from only_where(
        ["router_jitter_noise"], "sparsemixer", lambda scoring_func: scoring_func == "sparsemixer"
    )
    yield from only_where(
        ["renormalize", "num_expert_group", "e_score_correction_bias"],
        "softmax, sigmoid or sqrtsoftplus scores",
        lambda scoring_func: scoring_func not in ("topk_softmax", "sparsemixer"),
    )
    yield from only_where(
        ["scoring_func", "renormalize", "num_expert_group", "e_score_correction_bias"],
        "routing from logits",
        lambda routing, family: routing in ("logits", "router") or family,
    )
    given = only_where(
        ["empty_slots", "repeated_ids"], "ids from the caller", lambda routing: routing in ("given", "custom")
    )
    yield from map(for_layers, given)
    yield rule("only a checkpoint has a router", lambda routing, family: routing != "router" or family)
    yield rule(
        "a router's own logits are normal, huge or tied",
        lambda routing, logit_values: routing != "router" or logit_values in ("normal", "huge", "tied"),
    )


def _expert_rules() -> Iterator[Rule]:
    for name, field in FIELDS.items():
        if field.requires:
            yield from only_where([name], *field.requires)
    yield from only_where(
        ["shared_gate", "shared_intermediate"], "a shared expert", lambda shared_experts: shared_experts
    )
    yield rule(
        f"the weights have at most 2^{MAX_ELEMENTS.bit_length() - 1} elements",
        lambda experts, hidden, intermediate: 3 * experts * hidden * intermediate <= MAX_ELEMENTS,
    )
    yield rule(
        f"tokens x top_k x width is at most 2^{MAX_ELEMENTS.bit_length() - 1}",
        lambda tokens, top_k, hidden, intermediate: (
            tokens * top_k * max(hidden, intermediate) <= MAX_ELEMENTS
        ),
    )


def _fits_family(field: str, value: Any, name: str | None) -> bool:
    """Whether a checkpoint of the family `name` can give `field` this `value`."""
    if name is None:
        return field != "latent" or value is None
    family = FAMILIES[name]
    if field == "activation":
        return bool(value == family.activation)
    if field not in family.keys:
        return bool(value == family.fixed.get(field, DEFAULTS[field]))
    if field in ("shared_experts", "swiglu_limit"):  # a family that has the key always uses it
        return bool(value)
    return value not in ("topk_softmax", "sparsemixer")


def _fits_selection_bias(e_score_correction_bias: str | None, family: str | None, hash_routing: bool) -> bool:
    """A hash layer selects nothing, so it has no bias."""
    return family is None or (e_score_correction_bias is not None) == (
        "selection_bias" in FAMILIES[family].tensors and not (hash_routing and FAMILIES[family].token_table)
    )


def _checkpoint_rules() -> Iterator[Rule]:
    for field in names_where(lambda field: field.set_by_family):
        message = f"{field} is as the family has it"
        if field == "e_score_correction_bias":
            yield rule(message, _fits_selection_bias)
        else:
            yield rule(message, partial(_fits_family, field), field, "family")
    yield from only_where(["files", "other_layers", "tp_size"], "a family", lambda family: family)
    yield from only_where(
        ["ep_size"], "a family or a process group", lambda family, rank_tokens: family or rank_tokens
    )
    yield from only_where(["damage", "left_unquantized"], "a family", lambda family: family)
    yield from only_where(
        ["fused_layout"],
        "an unquantized family with an `mlp` block that is not always fused",
        lambda family, format: (
            family
            and format == UNQUANTIZED
            and FAMILIES[family].block == "mlp"
            and not FAMILIES[family].fused
        ),
    )
    yield rule("ep_size is at most experts", lambda ep_size, experts: ep_size <= experts)
    for width in ("intermediate", "shared_intermediate"):
        yield rule(
            f"each rank has an equal share of {width}, in whole groups of MX or NVFP4 inputs",
            lambda width, ranks, inputs, group: (
                ranks == 1 or (width or 0) % (ranks * ((group or 1) if inputs in _GROUPED else 1)) == 0
            ),
            width,
            "tp_size",
            "input_quant",
            "group_size",
        )
    yield from only_where(
        ["tp_size", "ep_size", "claim", "left_unquantized", "other_layers"],
        "a whole checkpoint",
        lambda damage: not damage,
    )
    yield rule(
        "the format has the tensor that is to be damaged",
        lambda damage, format, act_order, input_quant, activation: {
            "missing_scale": format != UNQUANTIZED,
            "g_idx": act_order or format.startswith("gptq"),
            "input_scales": input_quant in ("fp8_static", "int8_static") and is_gated(activation),
        }.get(damage, True),
    )


# These fix where a group of inputs starts. A rank can choose its own fp8_group groups, so it may cut those.
_GROUPED = ("mxfp8", "mxfp4", "nvfp4")


def _format_has(field: str, value: object, format: str) -> bool:
    return value in getattr(FORMATS[format], field)


def _fits_packing(width: int | None, format: str, scales: str | None, group: int | None) -> bool:
    """Whether `width` fills whole packed words and, where the format needs it, whole groups."""
    whole_groups = scales == "group" and FORMATS[format].tool != "gptq"  # only GPTQ writes a partial group
    return (width or 0) % FORMATS[format].multiple == 0 and not (whole_groups and (width or 0) % (group or 1))


def _format_rules() -> Iterator[Rule]:
    for field in FORMAT_OPTIONS:
        yield rule(f"the format has this {field}", partial(_format_has, field), field, "format")
    yield rule(
        "group_size goes with group or block scales, and is the format's own if it has one",
        lambda group_size, weight_scales, format: (
            (group_size is not None) == (weight_scales in ("group", "block"))
            and FORMATS[format].group_size in (None, group_size)
        ),
    )
    for width in ("hidden", "intermediate", "shared_intermediate", "latent"):
        message = f"{width} fills the format's words and groups"
        fills = rule(message, _fits_packing, width, "format", "weight_scales", "group_size")
        yield for_layers(fills, width != "hidden")  # one GEMM has only one K
    yield from only_where(["block_rows"], "block scales", lambda weight_scales: weight_scales == "block")
    yield from only_where(["act_order"], "group scales", lambda weight_scales: weight_scales == "group")
    yield from only_where(["joint_order"], "act-order", lambda act_order: act_order)
    yield rule(
        "fp8_group inputs share their group_size with the weights",
        lambda input_quant, weight_scales: input_quant != "fp8_group" or weight_scales in ("group", "block"),
    )
    yield from only_where(
        ["static_scales"],
        "stored input scales",
        lambda input_quant: input_quant in ("fp8_static", "int8_static", "nvfp4"),
    )
    yield rule(
        "mxfp4_gpt_oss is gpt_oss's format",
        lambda format, family: format != "mxfp4_gpt_oss" or family == "gpt_oss",
    )
    yield from only_where(
        ["left_unquantized"],
        "a format with a tensor for each projection",
        lambda format: format not in (UNQUANTIZED, "mxfp4_gpt_oss"),
    )
    yield rule(
        "only a shared expert that exists is left unquantized",
        lambda left_unquantized, shared_experts: left_unquantized != "shared" or shared_experts,
    )
    yield rule(
        "one dynamic scale for all slots has no agreed meaning across ranks or mixed experts",
        lambda input_quant, ep_size, left_unquantized: (
            input_quant != "fp8_tensor" or (ep_size == 1 and left_unquantized != "one_up")
        ),
    )


def _group_rules() -> Iterator[Rule]:
    yield rule(
        f"a process group has {RANK_COUNTS[0]} to {RANK_COUNTS[-1]} ranks",
        lambda rank_tokens, ep_size: not rank_tokens or ep_size in RANK_COUNTS,
    )
    yield from only_where(["tp_size", "expert_map"], "no process group", lambda rank_tokens: not rank_tokens)
    yield rule(
        "the ranks of a process group have equally many experts",
        lambda rank_tokens, ep_size, experts: not rank_tokens or experts % ep_size == 0,
    )
    yield rule(
        "the tokens can be divided as rank_tokens says",
        lambda rank_tokens, ep_size, tokens: {
            None: True,
            "equal": tokens % ep_size == 0,
            "uneven": tokens > ep_size,
        }.get(rank_tokens, tokens > 0),
    )
    yield rule(
        "the ranks that rank_load leaves hold top_k experts",
        lambda rank_load, ep_size, experts, top_k: (
            not rank_load or top_k <= len(chosen_experts(rank_load, experts, ep_size))
        ),
    )
    yield from only_where(
        ["rank_load"],
        "ids from the caller, or logits that alone choose the experts",
        lambda routing, e_score_correction_bias, num_expert_group, hash_routing: (
            routing in ("given", "custom")
            or (routing == "logits" and not (e_score_correction_bias or num_expert_group or hash_routing))
        ),
    )


def _claim_rules() -> Iterator[Rule]:
    yield rule(
        "tokens are independent only without a dynamic scale over all of them",
        lambda claim, input_quant: claim != "independent_tokens" or input_quant != "fp8_tensor",
    )
    yield rule("a claim is tested on two or more tokens", lambda claim, tokens: not claim or tokens >= 2)
    yield rule(
        "experts are reordered as arguments, without groups",
        lambda claim, family, num_expert_group: claim != "expert_order" or not (family or num_expert_group),
    )


def _backward_rules() -> Iterator[Rule]:
    """A quantizer has no gradient that kernels agree on. The others are not judged with gradients."""
    yield from only_where(
        ["input_quant", "damage", "tp_size"], "a forward pass alone", lambda backward: not backward
    )
    yield rule(
        "a checkpoint's backward pass is judged on one rank, or on a process group",
        lambda backward, family, ep_size, rank_tokens: (
            not (backward and family) or ep_size == 1 or rank_tokens
        ),
    )
    yield rule(
        "the only claim that is tested on gradients is weight_updates",
        lambda backward, claim: not backward or claim in (None, "weight_updates"),
    )
    yield rule(
        "quantized weights and a checkpoint's are frozen already, so the rest is not",
        lambda grad_frozen, format, family: (
            grad_frozen in (None, "weights") or (format == UNQUANTIZED and not family)
        ),
    )


RULES = (
    *_format_rules(),
    *_checkpoint_rules(),
    *_routing_rules(),
    *_expert_rules(),
    *_claim_rules(),
    *_group_rules(),
    *_backward_rules(),
)


@cache
def rules_of(op: str) -> tuple[Rule, ...]:
    """The rules that every case of `op` satisfies."""
    spec = OPS[op]
    rules = [each for each in RULES if spec.is_layer or not each.layer_only]
    if width := spec.grouped:
        rules.append(
            Rule(
                f"{width} is a multiple of {QUANT_GROUP}",
                (width, QUANT_GROUP),
                lambda case: case[width] % (case.get(QUANT_GROUP) or 1) == 0,
            )
        )
        rules.append(
            Rule(
                "quantized results have no gradient",
                ("backward", QUANT_GROUP),
                lambda case: not (case["backward"] and case.get(QUANT_GROUP)),
            )
        )
    rules.append(
        Rule(
            f"{with_article(op)} has these gradients: {', '.join(spec.gradients) or 'none'}",
            ("backward", "grad_frozen"),
            lambda case: (
                not case["backward"] or bool(spec.gradients and case["grad_frozen"] in spec.freezable)
            ),
        )
    )
    return tuple(rules)


def check_knob(op: str, name: str, value: object) -> None:
    """Raises `InvalidInput` unless `value` suits `name`, which is one of the op's own knobs."""
    is_size = type(value) is int and 1 <= value <= MAX_WIDTH
    if not is_size and (value is not None or None not in OPS[op].knobs[name]):
        raise InvalidInput(f"the {name} of the op {op} must be from 1 to {MAX_WIDTH}, not {value!r}")


def check_sizes(case: Case, *, drawn_weights: bool = True) -> None:
    """Raises `InvalidInput` if a buffer of `case` would be too large. It also applies to real layers.

    Args:
        case: It need not satisfy `RULES`.
        drawn_weights: False if the weights come from a checkpoint, and so are not allocated.
    """
    shared, slots = case.spec.shared_intermediate, case.tokens * case.top_k
    sizes = {
        "an activation": max(
            slots * max(case.hidden, case.intermediate, case.latent or 0), case.tokens * shared
        ),
        "a padded input": case.tokens * (max(case.hidden, case.experts) + case.row_padding),
        "the shared expert": 3 * case.hidden * shared * drawn_weights,
        "the latent experts": 3 * case.experts * (case.latent or 0) * case.intermediate * drawn_weights,
    }
    for what, elements in sizes.items():
        if elements > MAX_ELEMENTS:
            limit = f"2^{MAX_ELEMENTS.bit_length() - 1}"
            raise InvalidInput(f"not a valid case: {what} would have {elements:,} elements, over {limit}")


def validate(case: Case) -> Case:
    """Returns `case`, or raises `InvalidInput` with the first rule that it breaks."""
    values = flatten(case)
    for name in OPS[case.op].knobs:
        try:
            check_knob(case.op, name, case.knobs.get(name))
        except InvalidInput as error:
            raise InvalidInput(f"not a valid case: among its knobs, {error}") from error
    for each in rules_of(case.op):
        if not each.holds(values):
            shown = ", ".join(f"{name}={values.get(name)}" for name in each.fields)
            raise InvalidInput(f"not a valid case: {each.message} ({shown})")
    check_sizes(case)
    return case
