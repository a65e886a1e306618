"""What a worker's exit code and its last output say of how it ended."""

import re
import signal
from pathlib import Path

from moehunt.harness.jobs import Verdict

MEMORY_SIGNALS = (signal.SIGSEGV, signal.SIGBUS)
OUTSIDE_SIGNALS = (signal.SIGKILL, signal.SIGTERM, signal.SIGHUP)  # no bug raises these by itself
_FRAME = re.compile(r'File "(.*)", line (\d+) in (.*)')


def ending(code: int) -> str:
    return f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"


def last_words(printed: str) -> str:
    """Where Python was, if it said so; else the last line printed."""
    frames = _FRAME.findall(printed.partition("most recent call first")[2])
    own = [frame for frame in frames if not {"ctypes", "torch", "triton"} & set(Path(frame[0]).parts)]
    if own:
        return "at {}:{} in {}".format(*own[0])
    return printed.strip().rpartition("\n")[2]


def was_killed(verdict: Verdict) -> bool:
    """In the target's code, but by a signal that may have come from anywhere."""
    endings = [ending(-each) for each in OUTSIDE_SIGNALS]
    return (
        verdict.failure is not None and verdict.failure.check == "crash" and verdict.failure.site in endings
    )
