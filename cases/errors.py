"""The errors that bad input raises."""

import difflib
from collections.abc import Iterable


class InvalidInput(ValueError):
    """An argument or a file cannot be used. The message is one line and names the cause."""


class InvalidCheckpoint(InvalidInput):
    """A checkpoint is damaged, inconsistent or of an unknown kind."""


def find_typo(name: str, others: Iterable[str]) -> str | None:
    """The one of `others` that looks like a misspelling of `name`, if there is one."""
    candidates = {each.lower(): each for each in others if abs(len(each) - len(name)) <= 1}
    length = max(len(name), 1)
    cutoff = (length - 1) / length  # difflib's ratio for one wrong letter, or two swapped
    nearest = difflib.get_close_matches(name.lower(), candidates, n=1, cutoff=cutoff)
    return candidates[nearest[0]] if nearest else None


def unknown(what: str, name: object, known: Iterable[object]) -> str:
    """The message that `name` is an unknown `what`, with the nearest `known` name or else all of them."""
    names = [str(each) for each in known]
    nearest = difflib.get_close_matches(str(name), names, n=1)
    hint = f"did you mean {nearest[0]!r}?" if nearest else f"known: {', '.join(names)}"
    return f"unknown {what} {name!r}; {hint}"
