"""When a worker's freed memory goes back to the system. It takes glibc; other C libraries decide alone."""

import ctypes
import platform
import resource

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from malloc.h
_LARGEST_FROM_HEAP = 2**25  # the most that glibc accepts
_MAX_NEW_PAGES = 2**13  # 32 MiB, after which a worker returns freed memory between two jobs
_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def reuse_freed_memory() -> None:
    """By default each of the reference's temporaries gets fresh pages, which takes a fifth of its time."""
    if _GLIBC:
        _GLIBC.mallopt(_M_MMAP_THRESHOLD, _LARGEST_FROM_HEAP)
        _GLIBC.mallopt(_M_TRIM_THRESHOLD, 8 * _LARGEST_FROM_HEAP)


class Trimmer:
    """Without it, a worker would stay as large as its largest case."""

    def __init__(self) -> None:
        self._trimmed_at = 0

    def trim_if_grown(self) -> None:
        pages = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        if _GLIBC and pages - self._trimmed_at > _MAX_NEW_PAGES:
            _GLIBC.malloc_trim(0)
            self._trimmed_at = pages
