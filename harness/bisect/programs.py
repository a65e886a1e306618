"""Running git, pip and the user's build, so that none outlives an interrupted bisection."""

import contextlib
import os
import signal
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from moehunt.cases.errors import InvalidInput

# A hook sets these, and they would turn a command in a scratch checkout on the user's repository.
_GIT_PLACES = (
    "GIT_DIR GIT_WORK_TREE GIT_INDEX_FILE GIT_COMMON_DIR GIT_OBJECT_DIRECTORY GIT_PREFIX GIT_SHALLOW_FILE "
    "GIT_GRAFT_FILE GIT_NAMESPACE"
).split()


@dataclass(frozen=True)
class Ran:
    code: int
    out: str
    err: str

    @property
    def complaint(self) -> str:
        lines = (self.err.strip() or self.out.strip()).splitlines()
        errors = [line for line in lines if line.lower().startswith(("fatal:", "error:"))]
        return (errors or lines or ["it printed nothing"])[-1].strip()


def run(
    command: Sequence[str | Path], folder: Path, *, variables: Mapping[str, str] | None = None, feed: str = ""
) -> Ran:
    environment = {name: value for name, value in os.environ.items() if name not in _GIT_PLACES}
    with subprocess.Popen(
        command,
        cwd=folder,
        env=environment | dict(variables or {}),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        encoding="utf-8",
        errors="surrogateescape",
        start_new_session=True,
    ) as process:
        try:
            out, err = process.communicate(feed)
        except BaseException:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            raise
    return Ran(process.returncode, out, err)


def try_git(folder: Path, *arguments: str | Path, feed: str = "") -> Ran:
    settings = ("core.hooksPath=/dev/null", "core.fsmonitor=false", "gc.auto=0", "color.ui=never")
    command = ["git", *(word for each in settings for word in ("-c", each)), *arguments]
    return run(command, folder, feed=feed)


def git(folder: Path, *arguments: str | Path, feed: str = "") -> str:
    ran = try_git(folder, *arguments, feed=feed)
    if ran.code:
        raise InvalidInput(f"git {arguments[0]} failed: {ran.complaint}")
    return ran.out.rstrip("\n")
