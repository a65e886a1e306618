"""Triton's CPU interpreter, patched to match a GPU's numerics and to check every memory access.

Call `enable()` before anything imports Triton. Importing this package does not import it.
"""

import os
import sys
from functools import cache

from moehunt.kernels.interpreter.errors import InterpreterUnsound, OutOfBounds

__all__ = ["InterpreterUnsound", "OutOfBounds", "enable"]


def enable() -> None:
    """Run every Triton kernel of this process on the CPU, with GPU numerics and checked addresses.

    Idempotent, and starts no threads. Raises `InterpreterUnsound` if Triton was already imported
    for compiling, or if the repaired interpreter fails its self-test.
    """
    if failure := _set_up():
        version = getattr(sys.modules.get("triton"), "__version__", "(not importable)")
        raise InterpreterUnsound(f"cannot trust the interpreter of Triton {version}: {failure}")


@cache
def _set_up() -> str | None:
    """Patch and self-test the interpreter, only once since patches stack. Returns what failed, or None."""
    language = sys.modules.get("triton.language")
    if language is not None and isinstance(language.cdiv, sys.modules["triton"].JITFunction):
        return "triton was already imported in compiled mode; call enable() before importing it"
    os.environ["TRITON_INTERPRET"] = "1"
    try:
        from moehunt.kernels.interpreter import repairs, selftest

        repairs.install()
        return selftest.first_failure()
    except Exception as error:  # noqa: BLE001 - changed private classes can fail in any way
        return " ".join(f"the patches do not apply to it ({type(error).__name__}: {error})".split())
