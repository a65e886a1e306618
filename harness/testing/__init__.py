"""moehunt in your own tests: the strategy, the reference, the judge, and a whole hunt as a pytest test.

These names are public, and docs/testing.md describes them. Bad arguments raise `InvalidInput`.
A `target` is a function, a tuple of functions, or a name as on the command line ("kernel.py:my_moe").
A `device` is "cpu", "cuda", "cuda:N", or "auto" for a GPU if there is one.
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
    "assert_output",
    "cases",
    "hunt",
    "inputs",
    "reference",
    "reference_of",
    "use_interpreter",
]


def cases(target: Target | None = None, /, *, device: str = "auto", **only: Any) -> "SearchStrategy[Case]":
    """A Hypothesis strategy for the cases that a target supports. They shrink to few options and small sizes.

    target: by default, any function of `hidden_states, w1, w2, topk_weights, topk_ids`.
    only: case fields or knobs, each with the value or the list of values that it may have.
    """
    from moehunt.harness.testing import drawing

    return drawing.cases(target, device, only)


def inputs(case: Case, target: Target | None = None, /, *, device: str = "auto") -> dict[str, Any]:
    """The keyword arguments that `target` gets for `case`. Without a target, all of the case's tensors."""
    from moehunt.harness.testing import tensors

    return tensors.inputs(case, target, device)


def reference(case: Case, /, *, device: str = "auto") -> Any:
    """The exact result in float64: the layer's [tokens, hidden], or a router's (topk_weights, topk_ids).

    For a case with `backward` it is a dict, with names such as "output" and "w1.grad".
    """
    from moehunt.harness.testing import tensors

    return tensors.reference(case, device)


def assert_correct(target: Target, case: Case, /, *, device: str = "auto") -> None:
    """Judge `target` on `case` in this process. If it fails, raise an AssertionError with the diagnosis.

    A refused or inconclusive case does not pass: under Hypothesis another is drawn, and elsewhere it raises.
    """
    __tracebackhide__ = True
    from moehunt.harness.testing import judging

    if message := judging.failure_message(target, case, device):
        raise AssertionError(message)


def reference_of(**arguments: Any) -> Any:
    """The exact result of the layer or of a stage on your own inputs, with floats in float64.

    arguments: by a target's parameter names, which also say the op. Torch tensors give tensors, and NumPy
        arrays give arrays.
    """
    from moehunt.harness.testing import own_tensors

    return own_tensors.reference_of(arguments)


def assert_output(output: Any, /, **arguments: Any) -> None:
    """Judge a kernel's output for your own inputs. If it is wrong, raise an AssertionError that says how.

    output: a tensor or an array, or a tuple of them for an op that has several.
    arguments: as for `reference_of`.
    """
    __tracebackhide__ = True
    from moehunt.harness.testing import own_tensors

    if message := own_tensors.failure_message(output, arguments):
        raise AssertionError(message)


def use_interpreter() -> None:
    """Without a GPU, run Triton kernels on moehunt's patched interpreter. Call it before importing them."""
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
    backward: bool | None = None,
) -> "Callable[..., None]":
    """A pytest test, as in `test_moe = hunt(my_moe)`: one hunt, and one test for each saved case.

    Each argument is the option of `moehunt hunt` with that name, and defaults to `[tool.moehunt]`.

    examples, time: stop after this many cases, or this long ("90s", or seconds). By default, 100 cases.
    seed: the same seed draws the same cases. only: allowed values by case field, as {"dtype": "bf16"}.
    cases: files or folders of saved cases. contract, known: files in place of the target's own.
    workers: how many processes. timeout: a longer call is a hang. python: the target's environment.
    backward: run the backward pass too, and judge the gradients.
    """
    options = {name: value for name, value in locals().items() if value is not None}
    import pytest

    def test(moehunt_item: Any, moehunt_runner: Any) -> None:  # the plugin provides both
        moehunt_runner.run(moehunt_item)

    test.__module__ = _getframe(1).f_globals["__name__"]  # pytest may be set to ignore imported tests
    pytest.mark.moehunt.with_args(**options)(test)
    return test
