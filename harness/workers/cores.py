"""How many processes to start when the user names no number, and which GPU each takes."""

import os

_MOST_WORKERS = 16  # on one GPU; each holds a CUDA context


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def default_workers(gpus: int = 1) -> int:
    return max(gpus, min(usable_cores(), _MOST_WORKERS * gpus))


def device_of(seat: int, asked: str, gpus: int) -> str:
    """The device of the worker with this number. Unless one GPU is named, they are sharded out in turn."""
    if asked == "auto":
        asked = "cuda" if gpus else "cpu"
    return f"cuda:{seat % gpus}" if asked == "cuda" and gpus > 1 else asked
