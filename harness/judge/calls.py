"""Checks 1 and 2: the target runs, returns the right kind of tensor, and touches nothing else."""

from typing import Any

import torch
from torch import Tensor

from moehunt.cases.case import Case
from moehunt.cases.tensors.problem import TORCH_DTYPES, Problem
from moehunt.harness.judge.poison import LARGE, NAN, Guarded, poisoned_allocations, same_bits
from moehunt.harness.judge.raised import Failed
from moehunt.harness.targets.entry import Ready, Watch
from moehunt.reports.records.findings import Check, Failure

_PADDED = ("hidden_states", "router_logits")
STAGE = "forward"


def _fail(check: Check, kind: str, summary: str, evidence: str = "", site: str = "") -> Failed:
    return Failed(Failure(check=check, kind=kind, summary=summary, evidence=evidence, site=site))


class GuardedCalls:
    def __init__(self, ready: Ready, case: Case, problem: Problem, watch: Watch) -> None:
        self._ready, self._problem, self._watch = ready, problem, watch
        self._inputs = {
            name: Guarded(value, NAN, case.row_padding if name in _PADDED else 0)
            for name, value in ready.arguments.items()
            if isinstance(value, Tensor)
        }
        for name, guarded in self._inputs.items():
            guarded.tensor.copy_(ready.arguments[name])

    def repeated(self, *, atomics: bool) -> list[list[Tensor]]:
        """The distinct results of two calls under different poisons. Only atomics may give two."""
        first, second = self._call(NAN), self._call(LARGE)
        if all_same(first, second):
            return [first]
        if atomics:
            return [first, second]
        evidence = _difference(first, second)
        if all_same(first, self._call(NAN)) and all_same(second, self._call(LARGE)):
            raise _fail(
                "repeat",
                "memory",
                "the output depends on memory that is uninitialized or outside the tensors",
                evidence,
            )
        raise _fail("repeat", "nondeterminism", "the same call gives different bits", evidence)

    def _call(self, poison: int) -> list[Tensor]:
        outputs = []
        for guarded in self._inputs.values():
            guarded.poison(poison)
        for rank in self._ready.ranks:
            # A view of its own for each call, so that a reshape in place does not outlive it.
            arguments = self._ready.arguments | {
                name: each.tensor.detach() for name, each in self._inputs.items()
            }
            with self._watch(STAGE), poisoned_allocations(poison) as allocated:
                output = rank(arguments)
            check_output(output, self._problem)
            outputs.append(output.detach().clone())
            for name, guarded in self._inputs.items():
                if not guarded.intact:
                    raise _fail("bounds", "memory", f"it wrote outside {name}", site=name)
                if not same_bits(guarded.tensor, self._ready.arguments[name]):
                    raise _fail("inputs", "changed input", f"it changed {name}", site=name)
            for each in allocated:
                if not each.intact:
                    which = f"it is {each.tensor.dtype} {list(each.tensor.shape)}"
                    raise _fail("bounds", "memory", "it wrote outside a tensor that it allocated", which)
        return outputs


def check_output(output: Any, problem: Problem) -> None:
    x = problem.hidden_states
    if not isinstance(output, Tensor):
        raise _fail(
            "output", "wrong output type", f"it returned {type(output).__name__}, not a tensor", site="type"
        )
    expected = {
        "shape": list(x.shape),
        "dtype": TORCH_DTYPES[problem.out_dtype],
        "device": torch.device(problem.target_device).type,
    }
    actual = {"shape": list(output.shape), "dtype": output.dtype, "device": output.device.type}
    for what, right in expected.items():
        if actual[what] != right:
            kind = "cast" if what == "dtype" else f"wrong output {what}"
            raise _fail("output", kind, f"the output has {what} {actual[what]}, not {right}", site=what)


def all_same(first: list[Tensor], second: list[Tensor]) -> bool:
    return all(map(same_bits, first, second))


def _difference(first: list[Tensor], second: list[Tensor]) -> str:
    one, other = next(pair for pair in zip(first, second, strict=True) if not same_bits(*pair))
    differing = (one != other) | (one.signbit() != other.signbit())
    token, column = divmod(int(differing.flatten().to(torch.uint8).argmax()), one.shape[1])
    return (
        f"{int(differing.sum())} of {one.numel()} elements differ between two calls; "
        f"token {token}, column {column} is {one[token, column]:.6g}, then {other[token, column]:.6g}"
    )
