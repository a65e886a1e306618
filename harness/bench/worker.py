"""The benchmark's handle on one worker process."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from multiprocessing import Pipe
from typing import Any

from moehunt.cases.errors import InvalidInput
from moehunt.harness.bench.protocol import Answer, Running
from moehunt.harness.jobs import InternalError
from moehunt.reports.records.timings import Timing

_EXIT_SECONDS = 5


class Lost(Exception):
    """The worker is gone, for this reason."""

    def __init__(self, reason: str, during: Running, trace: str = "") -> None:
        super().__init__(reason)
        self.during, self.trace = during, trace


class Worker:
    """`timeout` is for one stretch of a target's own code. `report` gets each timing and remark."""

    def __init__(self, timeout: float, report: Callable[[Timing | str], None]) -> None:
        self._timeout, self._report = timeout, report
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115 (closed by `close`)
        self._connection, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "moehunt.harness.bench.serving", str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                env=os.environ | {"OPENBLAS_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1"},
                start_new_session=True,  # Ctrl-C is for the benchmark alone
            )

    @property
    def is_alive(self) -> bool:
        return self._process.returncode is None

    def call(self, method: str, *arguments: object) -> Any:
        """A method of its `Station`. Raises `Lost` if it crashes, hangs or meets a fault of moehunt's own."""
        running = Running()
        try:
            self._connection.send((method, arguments))
            while self._connection.poll(self._timeout if running.cell and running.target else None):
                match self._connection.recv():
                    case Answer(value):
                        return value
                    case Running() as running:
                        pass
                    case InvalidInput() as error:
                        raise error
                    case InternalError() as fault:
                        self.kill()
                        raise Lost(str(fault), Running(), "".join(fault.__notes__))
                    case report:
                        self._report(report)
            reason = f"no answer in {self._timeout:.3g} s"
        except (EOFError, ConnectionError):
            reason = self._ending()
        self.kill()
        raise Lost(reason, running)

    def _ending(self) -> str:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_SECONDS)
        code = self._process.returncode or 0
        if code < 0:
            return f"its process was killed by {signal.Signals(-code).name}"
        self._log.seek(0)
        last_words = self._log.read().decode(errors="replace").strip().rpartition("\n")[2]
        return f"its process exited with code {code}" + (last_words and f", after: {last_words}")

    def kill(self) -> None:
        """From any thread. Whatever is waiting for the worker gets `Lost`."""
        self.signal_end()
        self._process.wait()

    def signal_end(self) -> None:
        """Without waiting: a process takes a while to give its GPU memory back."""
        if self.is_alive:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)

    def close(self) -> None:
        self._connection.close()
        self._log.close()
