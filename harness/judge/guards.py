"""Calling the target under memory guards: it must return the right kind of tensors and touch nothing else."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

from torch import Tensor

from moehunt.harness.jobs import SECOND_CALL
from moehunt.harness.judge.op import Op
from moehunt.harness.judge.outputs import (
    Outputs,
    OutputSpec,
    WrongOutput,
    checked_outputs,
    first_difference,
    same_bits,
)
from moehunt.harness.judge.poison import LARGE, NAN, Guarded, poisoned_allocations
from moehunt.harness.judge.raised import Failed
from moehunt.harness.targets.autograd import GRAD
from moehunt.harness.targets.target import Arguments, Bound, Watch
from moehunt.reports.records.findings import BACKWARD_STAGE, EITHER_PASS, Check, Failure


def _failed(check: Check, kind: str, summary: str, evidence: str = "", site: str = "") -> Failed:
    return Failed(Failure(check=check, kind=kind, summary=summary, evidence=evidence, site=site))


def _only(ranks: list[Outputs], name: str) -> list[Outputs]:
    return [{name: each[name]} for each in ranks]


def outputs_of(op: Op, result: Any) -> Outputs:
    """A call's result, copied and in canonical order. Raises `Failed` unless it fits the op's specs."""
    return output_reader(op)(result)


def output_reader(op: Op) -> Callable[[Any], Outputs]:
    """`outputs_of`, without keeping `op` and its reference alive."""
    specs, canonical = op.output_specs(), op.canonical
    return lambda result: canonical(checked(result, specs))


def checked(result: Any, specs: Mapping[str, OutputSpec]) -> Outputs:
    """Copies of a call's results. Raises `Failed` unless they fit the `specs`."""
    try:
        return checked_outputs(result, specs)
    except WrongOutput as wrong:
        kind = "cast" if wrong.aspect == "dtype" else f"wrong output {wrong.aspect}"
        raise _failed("output", kind, str(wrong), site=wrong.aspect) from wrong


class GuardedInputs:
    """Copies of a call's `arguments` with poison around them, and after each row as `row_padding` says.

    Every call gets the same tensor objects, as an engine's buffers are, so that a cache keyed on them is hit.
    """

    def __init__(self, arguments: Arguments, row_padding: Mapping[str, int]) -> None:
        self.values = dict(arguments)
        self._inputs = {
            name: Guarded(value, NAN, row_padding.get(name, 0))
            for name, value in arguments.items()
            if isinstance(value, Tensor)
        }
        self._passed = {
            name: each.tensor.copy_(self.values[name]).data for name, each in self._inputs.items()
        }

    def overwrite(self, changed: Arguments, *, silently: bool) -> None:
        """In place. `silently` leaves the version counters alone, as a loader's `param.data.copy_` does."""
        for name in changed.keys() & self._inputs.keys():
            self.values[name] = changed[name]
            (self._inputs[name].tensor if silently else self._passed[name]).copy_(changed[name])

    def poisoned(self, poison: int) -> Arguments:
        """The arguments for the next call."""
        for name, guarded in self._inputs.items():
            guarded.poison(poison)
            if not self._passed[name].is_set_to(guarded.tensor):  # reshaped in place
                self._passed[name] = guarded.tensor.data
        return self.values | self._passed

    def check(self, allocated: list[Guarded]) -> None:
        """Raises `Failed` if the call changed an input, or wrote outside one or what it `allocated`."""
        for name, guarded in self._inputs.items():
            if not guarded.intact:
                raise _failed("bounds", "memory", f"it wrote outside {name}", site=name)
            if not same_bits(guarded.tensor, self.values[name]):
                raise _failed("inputs", "changed input", f"it changed {name}", site=name)
        for each in allocated:
            if not each.intact:
                which = f"that tensor is {each.tensor.dtype} {list(each.tensor.shape)}"
                raise _failed("bounds", "memory", "it wrote outside a tensor that it allocated", which)


class GuardedCalls:
    """Calls a bound target on `GuardedInputs`, with poison in all that it allocates.

    The rows of the inputs in `padded` have the case's `row_padding`.
    """

    def __init__(self, bound: Bound, op: Op, watch: Watch, padded: Collection[str]) -> None:
        self._ranks, self._op, self._watch = bound.ranks, op, watch
        self._inputs = GuardedInputs(bound.arguments, dict.fromkeys(padded, op.case.row_padding))

    def repeated(self, *, atomics: bool) -> list[list[Outputs]]:
        """The distinct results of two calls under different poisons. Only atomics may give two."""
        first, second = self._call(NAN), self._call(LARGE)
        difference = first_difference(first, second)
        if difference is None:
            return [first]
        if atomics:
            return [first, second]
        name = next(name for name in first[0] if first_difference(_only(first, name), _only(second, name)))
        gradient = name.removesuffix(GRAD) if name.endswith(GRAD) else ""
        subject = f"the gradient of {gradient}" if gradient else "the output"
        kind, summary = "memory", f"{subject} depends on memory that is uninitialized or outside the tensors"
        if first_difference(first, self._call(NAN)) or first_difference(second, self._call(LARGE)):
            kind, summary = (
                "nondeterminism",
                f"the same call gives different bits{gradient and f' in {subject}'}",
            )
        stage = BACKWARD_STAGE if gradient else ""
        raise Failed(
            Failure(
                check="repeat",
                kind=kind,
                summary=summary,
                evidence=difference,
                stage=stage,
                gradient=gradient,
            )
        )

    def with_values(self, changed: Arguments, *, silently: bool = False) -> list[Outputs]:
        """One more call, after `GuardedInputs.overwrite`."""
        self._inputs.overwrite(changed, silently=silently)
        return self._call(NAN, SECOND_CALL)

    def _call(self, poison: int, stage: str = "") -> list[Outputs]:
        outputs, stage = [], stage or (EITHER_PASS if self._op.case.backward else "forward")
        for rank in self._ranks:
            arguments = self._inputs.poisoned(poison)
            with self._watch(stage), poisoned_allocations(poison) as allocated:
                result = rank(arguments)
            outputs.append(outputs_of(self._op, result))
            self._inputs.check(allocated)
        return outputs
