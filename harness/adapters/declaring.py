"""How an adapter's functions say what they take."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])

HALVES = ["bf16", "fp16"]


def supporting(**supports: Any) -> Callable[[Function], Function]:
    def declare(function: Function) -> Function:
        function.supports = supports  # type: ignore[attr-defined]
        return function

    return declare


def require(condition: object, reason: str) -> None:
    if not condition:
        raise NotImplementedError(reason)


@contextmanager
def refusing(message: str, reason: str) -> Iterator[None]:
    """Turns the library's error with this `message` into a refusal with this `reason`."""
    try:
        yield
    except (RuntimeError, ValueError) as error:
        if message in str(error):
            raise NotImplementedError(reason) from error
        raise
