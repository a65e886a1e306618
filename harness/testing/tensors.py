"""A case's tensors, and the reference's output for them."""

from typing import Any

import torch
from torch import Tensor

from moehunt.cases.case import Case
from moehunt.cases.errors import InvalidInput
from moehunt.cases.search.parameters import function_rules, parameters_of
from moehunt.cases.search.space import Space
from moehunt.harness.judge.poison import NAN, Guarded
from moehunt.harness.judge.watch import TargetDefaults
from moehunt.harness.ops.registry import generate_op
from moehunt.harness.targets import target as targets
from moehunt.harness.targets.target import PADDED_INPUTS, as_passed
from moehunt.harness.testing.local import defaults_restored, device_named, functions_of, valid_case
from moehunt.harness.testing.naming import Target


def inputs(case: Case, target: Target | None, device: str) -> dict[str, Any]:
    case, device = valid_case(case), device_named(device)
    if case.family:
        raise InvalidInput("a loader's case is a checkpoint, not tensors; judge it with assert_correct")
    if case.rank_tokens:
        raise InvalidInput(
            "each rank of a process group has its own tensors; judge the case with assert_correct"
        )
    function = None if target is None else _taking(functions_of(target, device), case)
    if function is None and (reason := _why_no_function_takes(case)):
        raise InvalidInput(f"no function gets this case as tensors: {reason}")
    with defaults_restored(device):
        TargetDefaults()
        op = generate_op(case, device)
        every = op.call_arguments() | op.fixed_arguments(parameters_of(case.op))
        if function is None:
            named = {name: value for name, value in every.items() if isinstance(value, Tensor)}
        else:
            named = function.named(case, as_passed(case, every))
        return named | {
            name: Guarded(named[name], NAN, case.row_padding).tensor.copy_(named[name])
            for name in PADDED_INPUTS
            if case.row_padding and isinstance(named.get(name), Tensor)
        }


def reference(case: Case, device: str) -> Any:
    case, device = valid_case(case), device_named(device)
    with defaults_restored(device), torch.no_grad():
        TargetDefaults()
        by_name = {name: each.to(device) for name, each in generate_op(case, device).reference().items()}
    if case.backward:
        return by_name
    outputs = tuple(by_name.values())
    return outputs if len(outputs) > 1 else outputs[0]


def _taking(functions: list[targets.Target], case: Case) -> targets.Target:
    reasons = [each.signature.space().why_unsupported(case) for each in functions]
    if None not in reasons:
        raise InvalidInput(f"the target cannot be called on this case: {reasons[-1]}")
    return functions[reasons.index(None)]


def _why_no_function_takes(case: Case) -> str | None:
    weight_only = case.format == "int" and case.input_quant is None
    named = [name for name in parameters_of(case.op) if name != "weight_bits" or weight_only]
    rules = function_rules(named, case.op)
    return Space({}, list(rules), case.op).why_unsupported(case)
