"""Triton's CPU interpreter, patched to match a GPU's numerics and to check every memory access.

Call `enable()` before anything imports Triton. Importing this package does not import it.
"""

import os
import sys
from functools import cache

from moehunt.kernels.interpreter import masked_loads
from moehunt.kernels.interpreter.errors import InterpreterUnsound, OutOfBounds

__all__ = ["InterpreterUnsound", "OutOfBounds", "enable"]


def enable(*, zero_masked_loads: bool = False) -> None:
    """Run every Triton kernel of this process on the CPU, with GPU numerics and checked addresses.

    Idempotent, and starts no threads. Raises `InterpreterUnsound` if Triton was already imported
    for compiling, or if the repaired interpreter fails its self-test.

    Args:
        zero_masked_loads: A masked load without `other` returns zeros in the masked-out lanes, as GPUs
            do in practice. By default it returns NaN or a huge integer, since Triton leaves them undefined.
    """
    if failure := _set_up():
        version = getattr(sys.modules.get("triton"), "__version__", "(not importable)")
        raise InterpreterUnsound(f"cannot trust the interpreter of Triton {version}: {failure}")
    masked_loads.poison = not zero_masked_loads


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
