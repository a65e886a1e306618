"""How an adapter's functions say what they take, and what they refuse."""

import ast
import linecache
import re
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])

HALVES = ["bf16", "fp16"]
_MACHINE = re.compile(r"(?i)support current device|requires \S+ package|not installed|compute capability")
_UNKNOWN_MODEL = re.compile(r"model type `(\w+)` but Transformers does not recognize")
_UNSUPPORTED = re.compile(
    r"(?i)unsupported|not (yet |currently )?(support|implement)|only .*(support|implement)|supports? only"
    r"|(must be|is not|cannot be) divisible|\brequires\b"
)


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


def not_run(reason: str) -> NotImplementedError:
    """For a case that this machine cannot run, whatever the library would do with it."""
    return NotImplementedError(f"not run: {reason}")


@contextmanager
def declared_refusals(package: str, *, any_check: bool = False) -> Iterator[None]:
    """Turns an error with which `package` declares a case unsupported into a refusal, in its own words.

    That is a `raise` or an `assert` in its own code that says so. With `any_check` the words do not matter,
    which is for the time when it has seen only the config. A library that it lacks makes the case not run.
    Any other error stays a finding.
    """
    try:
        yield
    except ModuleNotFoundError as error:
        if (missing := str(error.name).partition(".")[0]) in (package, "None"):
            raise
        raise not_run(f"{missing} is not installed") from error
    except (AssertionError, ImportError, RuntimeError, ValueError) as error:  # and NotImplementedError
        cause = _validated(error)
        if found := _UNKNOWN_MODEL.search(str(cause)):
            raise not_run(f"this transformers does not know {found[1]}") from error
        frame, line = list(traceback.walk_tb(cause.__traceback__))[-1]
        is_own = frame.f_globals.get("__name__", "").partition(".")[0] in (package, "compressed_tensors")
        statement = _statement_at(frame.f_code.co_filename, line) if is_own else ""
        reason = " ".join(str(cause).split()) or statement
        if statement and _MACHINE.search(reason):
            raise not_run(reason) from error
        if statement and (any_check or _UNSUPPORTED.search(reason)):
            raise NotImplementedError(reason) from error
        raise


def _validated(error: Exception) -> BaseException:
    """pydantic wraps what a config's own check raises."""
    problems = error.errors() if hasattr(error, "errors") else [{}]
    cause = problems[0].get("ctx", {}).get("error")
    return _validated(cause) if isinstance(cause, Exception) and cause.__traceback__ else error


@cache
def _statement_at(file: str, line: int) -> str:
    """The `raise` or `assert` statement that covers this line, or an empty string."""
    for node in ast.walk(ast.parse("".join(linecache.getlines(file)))):
        if isinstance(node, ast.Raise | ast.Assert) and node.lineno <= line <= (node.end_lineno or 0):
            return ast.unparse(node)
    return ""
