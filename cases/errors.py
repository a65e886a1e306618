"""The errors that bad input raises."""

import difflib
from collections.abc import Iterable


class InvalidInput(ValueError):
    """An argument or a file cannot be used. The message is one line and names the cause."""


class InvalidCheckpoint(InvalidInput):
    """A checkpoint is damaged, inconsistent or of an unknown kind."""


def unknown(what: str, name: object, known: Iterable[object]) -> str:
    """Say that `name` is unknown, with the nearest known name or else all of them."""
    names = [str(each) for each in known]
    nearest = difflib.get_close_matches(str(name), names, n=1)
    hint = f"did you mean {nearest[0]!r}?" if nearest else f"known: {', '.join(names)}"
    return f"unknown {what} {name!r}; {hint}"
