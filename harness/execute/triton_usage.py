"""Hooks into a target's Triton. It has no public one that tells, on the CPU, whether there are kernels."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partialmethod
from typing import Any

INTERPRETED = "its Triton kernels would run on the interpreter, whose time says nothing of their speed"
_KERNEL_CLASSES = {"triton.runtime.interpreter": "InterpretedFunction", "triton.runtime.jit": "JITFunction"}

kernels_defined = 0  # since `track`, so Triton's own are not counted
_refusing = False


def is_interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


@cache
def track() -> None:
    """Starts counting kernels, and makes `launches_refused` work. Call it after enabling the interpreter."""
    for module, name in _KERNEL_CLASSES.items():
        if kernel := getattr(sys.modules.get(module), name, None):
            kernel.__init__ = partialmethod(_define, kernel.__init__)
            if name == "InterpretedFunction":
                kernel.run = partialmethod(_launch, kernel.run)


def share_compiling() -> None:
    """Call it in a process that uses a GPU, once the target is imported."""
    if "triton.knobs" in sys.modules:  # the target has a Triton, and one that takes a cache manager this way
        from moehunt.harness.execute import compile_lock

        compile_lock.install()


@contextmanager
def launches_refused() -> Iterator[None]:
    """Inside it, launching an interpreted kernel raises NotImplementedError."""
    global _refusing
    _refusing = True
    try:
        yield
    finally:
        _refusing = False


def _define(kernel: object, original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    global kernels_defined
    kernels_defined += 1
    original(kernel, *args, **kwargs)


def _launch(kernel: object, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if _refusing:
        raise NotImplementedError(INTERPRETED)
    return original(kernel, *args, **kwargs)
