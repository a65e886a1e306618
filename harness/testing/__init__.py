"""moehunt in your own tests: the strategy, the reference, the judge, and a whole hunt as a pytest test.

These names are public, and docs/testing.md describes them. Bad arguments raise `InvalidInput`.
Importing this module imports neither torch nor Triton.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from sys import _getframe
from typing import TYPE_CHECKING, Any

from moehunt.cases.case import Case
from moehunt.cases.errors import InvalidInput
from moehunt.harness.testing.naming import Target

if TYPE_CHECKING:
    from collections.abc import Callable

    from hypothesis.strategies import SearchStrategy

__all__ = [
    "Case",
    "InvalidInput",
    "assert_correct",
    "cases",
    "hunt",
    "inputs",
    "reference",
    "use_interpreter",
]


def cases(target: Target | None = None, /, *, device: str = "auto", **only: Any) -> "SearchStrategy[Case]":
    """A Hypothesis strategy for the cases that the target takes. They shrink to few options and small sizes.

    Without a target: those of a function of `hidden_states, w1, w2, topk_weights, topk_ids`.
    Any other keyword is a case field or a knob, with the value or the list of values that it may have.
    """
    from moehunt.harness.testing import drawing

    return drawing.cases(target, device, only)


def inputs(case: Case, target: Target | None = None, /, *, device: str = "auto") -> dict[str, Any]:
    """The keyword arguments with which the target is called on the case; without one, all of its tensors."""
    from moehunt.harness.testing import tensors

    return tensors.inputs(case, target, device)


def reference(case: Case, /, *, device: str = "auto") -> Any:
    """The exact result in float64: the layer's [tokens, hidden], or a router's (topk_weights, topk_ids)."""
    from moehunt.harness.testing import tensors

    return tensors.reference(case, device)


def assert_correct(target: Target, case: Case, /, *, device: str = "auto") -> None:
    """Judge the target on the case, in this process, and raise an AssertionError with the diagnosis.

    A case that is refused or has no signal is no pass: Hypothesis draws another, and elsewhere it raises.
    """
    __tracebackhide__ = True
    from moehunt.harness.testing import judging

    if complaint := judging.complaint(target, case, device):
        raise AssertionError(complaint)


def use_interpreter() -> None:
    """Where there is no GPU, run Triton kernels on the repaired interpreter. Import them after this."""
    from moehunt.harness.testing import local

    local.use_interpreter()


def hunt(
    target: Target | None = None,
    /,
    *,
    examples: int | None = None,
    time: str | float | None = None,
    seed: int | None = None,
    only: Mapping[str, Any] | None = None,
    cases: str | Path | Sequence[str | Path] | None = None,
    device: str | None = None,
    workers: int | None = None,
    timeout: str | float | None = None,
    python: str | Path | None = None,
    contract: str | Path | None = None,
    known: str | Path | None = None,
) -> "Callable[..., None]":
    """A pytest test, as in `test_moe = hunt(my_moe)`: one hunt, and one test for each saved case.

    The options are those of `moehunt hunt`, and what is left out comes from `[tool.moehunt]`.
    """
    options = {name: value for name, value in locals().items() if value is not None}
    from moehunt.harness import pytest_plugin

    return pytest_plugin.hunt_test(options, _getframe(1).f_globals["__name__"])
