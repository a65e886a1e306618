"""Has one process compile a Triton kernel while the others that need it wait for the cache.

The ranks of a group all meet each new kernel at once, and so do a hunt's workers on its first cases.
"""

import errno
import fcntl
import time
from pathlib import Path
from typing import IO, Any

from triton import knobs
from triton.runtime.cache import FileCacheManager

_LONGEST_WAIT = 30.0  # seconds; a compiler that hangs must not make the others' cases hang too


class LockingCache(FileCacheManager):  # type: ignore[misc]
    """Triton makes one for each lookup, and drops it once it has stored the result. That ends the lock."""

    _lock: IO[str] | None = None

    def get_group(self, filename: str) -> Any:
        if (group := super().get_group(filename)) is not None or self._lock:
            return group
        self._lock = Path(self.cache_dir, "compiling").open("w")  # noqa: SIM115 (closed with this object)
        deadline = time.monotonic() + _LONGEST_WAIT
        while _is_held_elsewhere(self._lock) and time.monotonic() < deadline:
            time.sleep(0.02)
        return super().get_group(filename)

    def __del__(self) -> None:
        if self._lock:
            self._lock.close()


def _is_held_elsewhere(file: IO[str]) -> bool:
    """Takes the lock if it can. On a file system without locks, each process compiles for itself."""
    try:
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return error.errno in (errno.EACCES, errno.EAGAIN)
    return False


def install() -> None:
    """A cache manager that the user has chosen stays."""
    knobs.cache.manager_class = knobs.cache.manager_class or LockingCache
