"""Calling the target under memory guards: it must return the right kind of tensors and touch nothing else."""

from typing import Any

from torch import Tensor

from moehunt.harness.judge.op import Op
from moehunt.harness.judge.outputs import Outputs, WrongOutput, checked_outputs, first_difference, same_bits
from moehunt.harness.judge.poison import LARGE, NAN, Guarded, poisoned_allocations
from moehunt.harness.judge.raised import Failed
from moehunt.harness.targets.target import PADDED_INPUTS, Bound, Watch
from moehunt.reports.records.findings import Check, Failure


def _failed(check: Check, kind: str, summary: str, evidence: str = "", site: str = "") -> Failed:
    return Failed(Failure(check=check, kind=kind, summary=summary, evidence=evidence, site=site))


def outputs_of(op: Op, result: Any) -> Outputs:
    """A call's result, copied and in canonical order. Raises `Failed` unless it fits the op's specs."""
    try:
        return op.canonical(checked_outputs(result, op.output_specs()))
    except WrongOutput as wrong:
        kind = "cast" if wrong.aspect == "dtype" else f"wrong output {wrong.aspect}"
        raise _failed("output", kind, str(wrong), site=wrong.aspect) from wrong


class GuardedCalls:
    """Calls a bound target on copies of its inputs, with poison around them and in all that it allocates."""

    def __init__(self, bound: Bound, op: Op, watch: Watch) -> None:
        self._bound, self._op, self._watch = bound, op, watch
        self._inputs = {
            name: Guarded(value, NAN, op.case.row_padding if name in PADDED_INPUTS else 0)
            for name, value in bound.arguments.items()
            if isinstance(value, Tensor)
        }
        for name, guarded in self._inputs.items():
            guarded.tensor.copy_(bound.arguments[name])

    def repeated(self, *, atomics: bool) -> list[list[Outputs]]:
        """The distinct results of two calls under different poisons. Only atomics may give two."""
        first, second = self._call(NAN), self._call(LARGE)
        difference = first_difference(first, second)
        if difference is None:
            return [first]
        if atomics:
            return [first, second]
        if first_difference(first, self._call(NAN)) or first_difference(second, self._call(LARGE)):
            raise _failed("repeat", "nondeterminism", "the same call gives different bits", difference)
        summary = "the output depends on memory that is uninitialized or outside the tensors"
        raise _failed("repeat", "memory", summary, difference)

    def _call(self, poison: int) -> list[Outputs]:
        outputs = []
        for guarded in self._inputs.values():
            guarded.poison(poison)
        for rank in self._bound.ranks:
            # A new view for each call, so that an in-place reshape does not outlive it.
            views = {name: each.tensor.detach() for name, each in self._inputs.items()}
            with self._watch("forward"), poisoned_allocations(poison) as allocated:
                result = rank(self._bound.arguments | views)
            outputs.append(outputs_of(self._op, result))
            self._check_memory(allocated)
        return outputs

    def _check_memory(self, allocated: list[Guarded]) -> None:
        for name, guarded in self._inputs.items():
            if not guarded.intact:
                raise _failed("bounds", "memory", f"it wrote outside {name}", site=name)
            if not same_bits(guarded.tensor, self._bound.arguments[name]):
                raise _failed("inputs", "changed input", f"it changed {name}", site=name)
        for each in allocated:
            if not each.intact:
                which = f"that tensor is {each.tensor.dtype} {list(each.tensor.shape)}"
                raise _failed("bounds", "memory", "it wrote outside a tensor that it allocated", which)
