"""How many processes to start when the user names no number."""

import os

_MAX_WORKERS = 16  # on one GPU; each holds a CUDA context
_MAX_GROUP_WORKERS = 4  # on one GPU; with their ranks they hold up to 27 contexts


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def group_workers(gpus: int) -> int:
    """For a target with a process group. Each worker keeps its own ranks, and each rank a CUDA context.

    Several GPUs go to one worker's ranks, since NCCL's kernels wait for each other.
    """
    pairs = max(1, default_workers() // 2)
    return pairs if not gpus else min(pairs, _MAX_GROUP_WORKERS) if gpus == 1 else 1


def default_workers(gpus: int = 1) -> int:
    return max(gpus, min(usable_cores(), _MAX_WORKERS * gpus))
