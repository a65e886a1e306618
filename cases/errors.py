"""The errors that bad input raises."""

import difflib
from collections.abc import Iterable


class InvalidInput(ValueError):
    """An argument or a file cannot be used. The message is one line and names the cause."""


class InvalidCheckpoint(InvalidInput):
    """A checkpoint is damaged, inconsistent or of an unknown kind."""


def slip(name: str, others: Iterable[str]) -> str | None:
    """The other name that differs from this one only as by a slip of the hand, if there is one."""
    return next((each for each in others if _is_slip(name.lower(), each.lower())), None)


def _is_slip(one: str, other: str) -> bool:
    """One letter more, less or changed, or two swapped."""
    while one and one[:1] == other[:1]:
        one, other = one[1:], other[1:]
    swapped = one[1:2] + one[:1] + one[2:]
    return one[1:] == other[1:] or one[1:] == other or one == other[1:] or swapped == other


def unknown(what: str, name: object, known: Iterable[object]) -> str:
    """Say that `name` is unknown, with the nearest known name or else all of them."""
    names = [str(each) for each in known]
    nearest = difflib.get_close_matches(str(name), names, n=1)
    hint = f"did you mean {nearest[0]!r}?" if nearest else f"known: {', '.join(names)}"
    return f"unknown {what} {name!r}; {hint}"
