"""How a library's kernels get their tiles: by its own autotuner, or by a benchmark's search."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

# Whether training libraries run their own autotuners, which take minutes for each new shape.
# A hunt meets a new shape in nearly every case, so it is off unless a benchmark asks for it.
AUTOTUNE = os.environ.get("MOEHUNT_AUTOTUNE", "0") == "1"

Tactic = tuple[Any, ...]  # a configuration for each of a layer's kernels
Family = Sequence[Sequence[Any]]  # each kernel's configurations; every combination of them is a valid tactic


@dataclass
class _Request:
    tactic: Tactic | None = None
    offered: list[Family] | None = None


_request = _Request()


def requested_tactic(families: Callable[[], Sequence[Family]]) -> Tactic | None:
    """For an adapter: the tactic for this call, or None for the library's default.

    `families` gives what the library's own autotuner would try. Only a benchmark calls it.
    """
    if _request.offered is not None:
        _request.offered += families()
    return _request.tactic


@contextmanager
def collecting_tactics() -> Iterator[list[Family]]:
    """The list gets the tactics of the target that is called in this block, if it has any."""
    _request.offered = []
    try:
        yield _request.offered
    finally:
        _request.offered = None


def call_with(tactic: Tactic, call: Callable[[], Any]) -> Any:
    _request.tactic = tactic
    try:
        return call()
    finally:
        _request.tactic = None
