"""Ctrl-C and SIGTERM, which both end a command with a KeyboardInterrupt."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_RETRY_SECONDS = 0.05


@contextmanager
def interruptible() -> Iterator[None]:
    """Sends an interrupt again if Python has dropped it.

    It drops one that comes in a finalizer, or in a callback of the garbage collector, which Hypothesis has.
    """
    report, main = sys.unraisablehook, threading.get_ident()

    def resend(dropped: "sys.UnraisableHookArgs") -> None:
        if dropped.exc_type is KeyboardInterrupt:
            threading.Timer(_RETRY_SECONDS, signal.pthread_kill, (main, signal.SIGTERM)).start()
        else:
            report(dropped)

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so a CI job's timeout keeps the findings
    sys.unraisablehook = resend
    try:
        yield
    finally:
        sys.unraisablehook = report
