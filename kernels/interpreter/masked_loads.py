"""Which masked loads without `other` return poison in their masked-out lanes. The others return zeros.

Importing it does not import Triton.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple


class Site(NamedTuple):
    file: str
    line: int


Choice = bool | Callable[[Site], bool]

poison: Choice = True


@contextmanager
def poisoning(choice: Choice) -> Iterator[None]:
    """Inside it, `choice` says whether loads are poisoned: all, none, or each by its place in the source."""
    global poison
    before, poison = poison, choice
    try:
        yield
    finally:
        poison = before


def is_poisoned() -> bool:
    """For the load that is being interpreted."""
    if isinstance(poison, bool):
        return poison
    import triton

    libraries = tuple(f"{Path(str(file)).parent}/" for file in (__file__, triton.__file__))
    frame = inspect.currentframe()
    while frame and frame.f_code.co_filename.startswith(libraries):
        frame = frame.f_back
    assert frame is not None
    return poison(Site(frame.f_code.co_filename, frame.f_lineno))
