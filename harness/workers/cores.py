"""How many processes to start when the user names no number."""

import os

_MAX_WORKERS = 16  # on one GPU; each holds a CUDA context


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def group_workers(*, on_gpu: bool) -> int:
    """For a target with a process group: each worker keeps its own ranks, and each rank a CUDA context."""
    return 1 if on_gpu else max(1, default_workers() // 2)


def default_workers(gpus: int = 1) -> int:
    return max(gpus, min(usable_cores(), _MAX_WORKERS * gpus))
