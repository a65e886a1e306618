"""A case's tensors, and the reference's output for them."""

from typing import Any

import torch
from torch import Tensor

from moehunt.cases.case import Case
from moehunt.cases.errors import InvalidInput
from moehunt.cases.search.space import Space
from moehunt.cases.tensors.generate import generate
from moehunt.harness.judge.defaults import TargetDefaults
from moehunt.harness.judge.poison import NAN, Guarded
from moehunt.harness.targets.arguments import call_arguments, layer_arguments, with_routing_function
from moehunt.harness.targets.entry import Entry
from moehunt.harness.targets.parameters import FUNCTION_PARAMETERS, function_rules
from moehunt.harness.testing.local import defaults_restored, device_named, entries_of, valid_case
from moehunt.harness.testing.naming import Target
from moehunt.reference.arithmetic.emulation import Emulation


def inputs(case: Case, target: Target | None, device: str) -> dict[str, Any]:
    case, device = valid_case(case), device_named(device)
    if case.family:
        raise InvalidInput("a loader's case is a checkpoint, not tensors; judge it with assert_correct")
    entry = None if target is None else _taking(entries_of(target, device), case)
    if entry is None and (objection := _objection_of_any_function(case)):
        raise InvalidInput(f"no function gets this case as tensors: {objection}")
    with defaults_restored(device):
        TargetDefaults()
        problem = generate(case, device)
        every = call_arguments(case, problem) | layer_arguments(case, problem, FUNCTION_PARAMETERS)
        if entry is None:
            named = {name: value for name, value in every.items() if isinstance(value, Tensor)}
        else:
            named = entry.named(case, with_routing_function(every) if case.routing == "custom" else every)
        return named | {
            name: Guarded(named[name], NAN, case.row_padding).tensor.copy_(named[name])
            for name in ("hidden_states", "router_logits")
            if case.row_padding and named.get(name) is not None
        }


def reference(case: Case, device: str) -> Tensor:
    case, device = valid_case(case), device_named(device)
    with defaults_restored(device), torch.no_grad():
        TargetDefaults()
        return Emulation(generate(case, device)).run().to(device)


def _taking(entries: list[Entry], case: Case) -> Entry:
    objections = [entry.signature.space().why_unsupported(case) for entry in entries]
    if None not in objections:
        raise InvalidInput(f"the target cannot be called on this case: {objections[-1]}")
    return entries[objections.index(None)]


def _objection_of_any_function(case: Case) -> str | None:
    weight_only = case.format == "int" and case.input_quant is None
    rules = function_rules(["weight_bits"] * weight_only)
    return Space({}, list(rules)).why_unsupported(case)
