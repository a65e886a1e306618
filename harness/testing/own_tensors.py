"""The reference and the judge on the caller's own tensors or NumPy arrays."""

from typing import Any

import numpy
import torch
from torch import Tensor

from moehunt.harness.jobs import INCONCLUSIVE_REASON, STATISTICAL_CHECKS, RoundingQuery
from moehunt.harness.judge.diagnose import diagnosed
from moehunt.harness.judge.guards import outputs_of
from moehunt.harness.judge.op import Op
from moehunt.harness.judge.outputs import Outputs
from moehunt.harness.judge.raised import Failed
from moehunt.harness.judge.watch import TargetDefaults
from moehunt.harness.ops.given import op_on
from moehunt.harness.targets.wrappers import as_arrays, as_tensors
from moehunt.harness.testing.judging import failure_text
from moehunt.harness.testing.local import defaults_restored
from moehunt.reports.records.findings import Failure


def reference_of(arguments: dict[str, Any]) -> Any:
    with defaults_restored("cpu"), torch.no_grad():
        TargetDefaults()
        op = _op(arguments)
        outputs = {name: each.to(op.device) for name, each in op.reference().items()}
    is_torch = any(isinstance(each, Tensor) for each in arguments.values())
    results = tuple(as_arrays(outputs, None if is_torch else "numpy").values())
    return results if len(results) > 1 else results[0]


def failure_message(output: Any, arguments: dict[str, Any]) -> str | None:
    """None if `output` is right for `arguments`."""
    with defaults_restored("cpu"), torch.no_grad():
        TargetDefaults()
        op = _op(arguments)
        result = as_tensors(output, op.device)
        try:
            outputs = [outputs_of(op, result)]
        except Failed as failed:
            return failure_text(failed.failure)
        failure = _failure(op, outputs)
        if (
            failure
            and failure.check in STATISTICAL_CHECKS
            and not _fails_on_both_halves(op, arguments, outputs[0])
        ):
            failure = None
        if failure:
            return failure_text(failure if failure.rounds else diagnosed(failure, op, outputs))
        return None if op.compare(outputs).conclusive else f"not judged: {INCONCLUSIVE_REASON}"


def _failure(op: Op, outputs: list[Outputs]) -> Failure | None:
    failure = op.compare(outputs).failure
    report = None if failure else op.read_rounding(outputs, RoundingQuery())
    return report.failure if report else failure


def _fails_on_both_halves(op: Op, arguments: dict[str, Any], outputs: Outputs) -> bool:
    """A correct kernel fails a statistical check now and then, and here there are no other seeds to try."""
    per_token, rows = (
        {name: op.call_arguments()[name] for name in op.per_token()},
        len(next(iter(outputs.values()))),
    )
    if "group_sizes" in per_token or any(len(each) != rows for each in per_token.values()):
        return True  # the rows cannot be taken apart
    for half in (slice(0, None, 2), slice(1, None, 2)):
        part = _op(arguments | {name: each[half] for name, each in per_token.items()})
        again = _failure(part, [{name: each[half] for name, each in outputs.items()}])
        if again is None or again.check not in STATISTICAL_CHECKS:  # as when the tokens share a scale
            return False
    return True


def _op(arguments: dict[str, Any]) -> Op:
    def plain(value: Any) -> Any:
        if isinstance(value, Tensor):
            return value.detach()
        if not hasattr(value, "__array__") or isinstance(value, type):
            return value
        return value.item() if isinstance(value, numpy.generic) else as_tensors(value, "cpu")

    return op_on({name: plain(value) for name, value in arguments.items()})
