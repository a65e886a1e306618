"""What an exception from the target's code means."""

import re
import traceback
from pathlib import Path

from moehunt.kernels.interpreter import OutOfBounds
from moehunt.reports.records.findings import BACKWARD_STAGE, EITHER_PASS, Check, Failure
from moehunt.reports.records.migration import file_name_of_v1
from moehunt.reports.records.run import NOT_RUN

_LIBRARIES = re.compile(
    r"/(torch|triton|numpy|safetensors|harness/(execute|judge|ops|targets|workers)|kernels/interpreter)/|^<"
)
_LOST_ARGUMENT = re.compile(r"missing \d+ required|unexpected keyword argument|Argument .* missing")
_BAD_ADDRESS = re.compile(r"illegal memory access|misaligned address|illegal instruction|device-side assert")
_MISSING_NAME = re.compile(r"has no (attribute|function)|is not defined|NameError|AttributeError")
# As Python's subprocess, torch's cpp_extension, Triton and FlashInfer say that a build tool is absent.
_NO_COMPILER = re.compile(
    r"No such file or directory: (PosixPath\()?'(\S*/)?(nvcc|ninja|ptxas|gcc|g\+\+|c\+\+)'"
    r"|Ninja is required to load|CUDA_HOME environment variable is not set"
    r"|Failed to find C(\+\+)? compiler|Could not find nvcc"
)
# As the CUDA driver says that it cannot compile a wheel's PTX, and FlashInfer that it may not build a module.
_NO_BUILD = re.compile(r"PTX was compiled with an unsupported toolchain|JIT compilation is disabled")
_LONGEST_MESSAGE = 240


class Refused(Exception):
    """The target raised NotImplementedError: it does not support the case, or cannot run it here."""


class Failed(Exception):
    """A check failed, which ends the case."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.summary)
        self.failure = failure


def first_line(error: BaseException) -> str:
    lines = str(error).strip().splitlines() or [""]
    line = lines[-1] if lines[0].startswith("at ") else lines[0]  # Triton's compiler puts the cause last
    # A message may quote a C buffer with its NULs, or a file name that is not UTF-8.
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in line[:_LONGEST_MESSAGE])


def missing_compiler(error: BaseException) -> str | None:
    """The reason to count the case as not run, if `error` only says that this machine lacks a compiler."""
    message = first_line(error)
    if _NO_BUILD.search(message):
        return f"{NOT_RUN}{message}"
    return f"{NOT_RUN}a compiler is missing: {message}" if _NO_COMPILER.search(message) else None


def failure_of(error: BaseException, stage: str) -> Failure:
    """The failure for an exception, located at the innermost frame that is the target's own."""
    chain = [error]
    while chain[-1].__cause__ is not None and chain[-1].__cause__ not in chain:
        chain.append(chain[-1].__cause__)
    frames = [frame for each in chain for frame in traceback.extract_tb(each.__traceback__)]
    frame = next((frame for frame in reversed(frames) if not _LIBRARIES.search(frame.filename)), frames[-1])
    cause, line = chain[-1], (frame.line or "").strip()
    # Triton wraps a kernel's errors.
    reported = cause if type(error).__module__.startswith("triton.") else error
    name, message = type(reported).__name__, first_line(reported)
    file = file_name_of_v1(Path(frame.filename))
    check: Check
    if isinstance(error, OutOfBounds) or _BAD_ADDRESS.search(message):
        check, kind = "bounds", "memory"
    elif isinstance(cause, NameError | ImportError) or (
        _MISSING_NAME.search(message) and "NoneType" not in message
    ):
        check, kind = "exception", "missing symbol"
    elif _LOST_ARGUMENT.search(message):
        check, kind = "exception", "dropped option"
    elif line.startswith(("raise ", "assert ")) and frame is frames[-1]:
        check, kind = "exception", "wrongly refused input"
    else:
        check, kind = "exception", "exception"
    if any(each.name == "_engine_run_backward" for each in frames):
        stage = BACKWARD_STAGE
    elif stage == EITHER_PASS and not _BAD_ADDRESS.search(message):
        stage = "forward"
    return Failure(
        check=check,
        kind=kind,
        stage=stage,
        summary=f"{name}: {message}" if message else name,
        evidence=f"{frame.filename}:{frame.lineno} in {frame.name}: {line}",
        # A GPU reports a bad address at some later call, so its line says nothing.
        site=name if _BAD_ADDRESS.search(message) else f"{name} in {file}: {line}",
    )
