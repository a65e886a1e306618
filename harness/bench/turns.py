"""Taking turns at the reference, which needs much of the device's memory."""

import fcntl
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import cycle
from pathlib import Path

AT_ONCE = 4  # more would only wait for each other on the GPU, in smaller chunks
_POLL_SECONDS = 0.005


@contextmanager
def turn_at_reference(scratch: Path) -> Iterator[None]:
    """Holds the first lock under `scratch` that comes free. A process that dies gives its lock back."""
    for number in cycle(range(AT_ONCE)):
        with (scratch / f"reference-{number}").open("a") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                time.sleep(_POLL_SECONDS)
                continue
            yield
            return
