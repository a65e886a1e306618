"""The parent's handle on one worker process."""

import contextlib
import os
import signal
import socket
import threading
import time
from importlib import metadata
from multiprocessing import Pipe
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, cast

from moehunt.cases.errors import InvalidInput
from moehunt.cases.fields import describe
from moehunt.harness.execute.forking import (
    MEMORY_SIGNALS,
    exit_status,
    kill_group,
    last_location,
    new_log,
    read_log,
    read_number,
)
from moehunt.harness.jobs import (
    CaseJob,
    Done,
    InternalError,
    Job,
    Preloaded,
    R,
    Refusal,
    Revision,
    StageChanged,
    TargetInfo,
    WorkerSetup,
)
from moehunt.harness.targets import registry
from moehunt.harness.workers import forkserver
from moehunt.harness.workers.environment import Environment, server_variables, with_local_source
from moehunt.reports.records.findings import Failure

IMPORT_SECONDS = 600
_GROUP_SECONDS = 10  # on top of the timeout, in which a worker reports the deadlock of its ranks
_STACK_DUMP_SECONDS = 0.1
_OUTSIDE_SIGNALS = (signal.SIGKILL, signal.SIGTERM, signal.SIGHUP)  # no bug raises these by itself


class WorkerLost(InternalError):
    """A worker died where the target cannot have caused it, so another may take its job."""


class Worker:
    """One worker process at a time. A crash or a hang gives a `Failure`, and the next job a new process.

    Args:
        device: as the user asked for it.
        threads: for torch, on large cases.
        index: its number among this machine's workers, which decides its GPU.
        environment: the target's own Python environment, if it has one.
        target: if it is known already, so that the right fork server starts at once.
    """

    machine = ""

    def __init__(
        self,
        device: str,
        threads: int,
        *,
        index: int = 0,
        environment: Environment | None = None,
        target: str = "",
    ) -> None:
        self.history: list[Job[Any]] = []  # what the current process has run
        self.target = target  # without one, its jobs import what they need
        self.origin: Revision | None = None
        self._connection: Connection | None = None
        self._status: socket.socket | None = None
        self._pid = 0
        self._log = new_log()
        self._environment = environment
        variables = os.environ | {"OPENBLAS_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1"}
        variables |= environment.variables() if environment else {}
        self._setup = WorkerSetup(device, index, threads, Path.cwd(), variables, metadata.version("moehunt"))
        self._imported: tuple[str, Revision | None] | None = None  # the last target that imported
        self._forking, self._killed = threading.Lock(), False
        self._server_origin: Revision | None = None
        self._server, self._server_module = self._acquire_server(None), self._module_to_preload

    @property
    def is_running(self) -> bool:
        return self._status is not None

    @property
    def _module_to_preload(self) -> str:
        """A revision's modules are only found in the worker, after its imports have been redirected."""
        return "" if self.origin else registry.module_to_preload(self.target)

    def start(self) -> TargetInfo:
        """Replaces the current process with a fresh one, which imports the target."""
        info = self._fork()
        assert info is not None, "it has no target"
        return info

    def run(self, job: Job[R], timeout: float, *, fresh: bool = False) -> R | Failure | Refusal:
        """Runs `job`, and starts a process first if none is running.

        Args:
            job: what to do.
            timeout: seconds, for one call into the target.
            fresh: use a process that has run no other job.
        """
        if not self.is_running or (self.history and fresh):
            self._fork()
        self._log.truncate(0)
        self.history.append(job)
        self._send((with_local_source(job) if self._environment else job, timeout))
        if isinstance(job, CaseJob) and job.case.rank_tokens:
            timeout += _GROUP_SECONDS
        stage: str | None = None
        reached_target = False
        while self._wait(None if stage is None else timeout):
            match self._receive():
                case StageChanged(stage):
                    reached_target = True
                case Done(answer, exiting):
                    if exiting:
                        self.stop()
                    return cast("R | Failure | Refusal", answer)
                case _:
                    return self._crashed(stage, blameless=not reached_target and len(self.history) == 1)
        with contextlib.suppress(ProcessLookupError):
            os.kill(self._pid, signal.SIGUSR1)  # it prints its stack
        time.sleep(_STACK_DUMP_SECONDS)
        self.stop()
        summary, evidence = f"no answer in {timeout:.3g} s", last_location(self.printed())
        return Failure(check="hang", kind="hang", stage=stage or "", summary=summary, evidence=evidence)

    def stop(self) -> int:
        """Kills the current process and its helpers, waits for it, and returns its exit code."""
        if self._status is None:
            return 0
        with contextlib.suppress(OSError):  # the server has closed its end
            self._status.shutdown(socket.SHUT_WR)
        code = self._read_number()
        self._disconnect()
        return code

    def printed(self) -> str:
        return read_log(self._log)

    def kill(self) -> None:
        """Ends it for good, from any thread. Whoever is waiting for it gets `WorkerLost`."""
        with self._forking, contextlib.suppress(OSError):  # the server has closed its end
            self._killed = True
            if self._status is not None:  # without a pid, the server may be importing and unable to answer
                self._status.shutdown(socket.SHUT_WR if self._pid else socket.SHUT_RDWR)

    def close(self) -> None:
        self.kill()
        with contextlib.suppress(WorkerLost):
            self.stop()
        self._log.close()
        self._release_server()

    def _acquire_server(self, origin: Revision | None) -> forkserver.ForkServer:
        command = self._environment.server_command() if self._environment else forkserver.COMMAND
        module = self._module_to_preload
        variables = server_variables(self._setup, origin, foreign=bool(self._environment or module))
        return forkserver.acquire(command, "cpu" if self._setup.device == "cpu" else "gpu", variables, module)

    def _release_server(self) -> None:
        """One that holds a target's code is not kept for later pools, since that code may be edited."""
        forkserver.release(self._server, keep=self._server_origin is None and not self._server_module)

    def _change_server(self, origin: Revision | None) -> None:
        """To a fork server whose libraries come from `origin`, if that has them."""
        server = self._acquire_server(origin)
        self._release_server()
        self._server, self._server_origin, self._server_module = server, origin, self._module_to_preload

    def _fork(self) -> TargetInfo | None:
        with contextlib.suppress(WorkerLost):  # it gets a new fork server
            self.stop()
        with self._forking:
            if self._killed:
                raise WorkerLost("the run is over")
            if (
                self._server_origin not in (None, self.origin)
                or self._server_module != self._module_to_preload
            ):
                self._change_server(None)
            elif not self._server.is_running:
                self._change_server(self._server_origin)
            self._connection, theirs = Pipe()
            with theirs:
                self._status = self._server.fork(theirs.fileno(), self._log.fileno())
        self._pid, self.history = self._read_number(), []
        self._send((self._setup, self.target, self.origin))
        if not self._wait(IMPORT_SECONDS):
            raise InvalidInput(f"target {self.target} is still importing after {IMPORT_SECONDS} s")
        if (done := self._receive()) is None:
            code = self.stop()
            if not self.target or (
                -code in _OUTSIDE_SIGNALS and self._imported == (self.target, self.origin)
            ):
                raise WorkerLost(f"a worker {exit_status(code)} as it started")
            raise InvalidInput(f"target {self.target} fails to import: its process {exit_status(code)}")
        if isinstance(done.answer, Preloaded):
            self.stop()
            if self._server_origin:
                raise InvalidInput(f"its {done.answer.module} cannot replace the one that Python loads first")
            self._change_server(self.origin)
            return self._fork()
        self._imported = self.target, self.origin
        return cast(TargetInfo | None, done.answer)

    def _disconnect(self) -> None:
        with self._forking:
            for channel in (self._connection, self._status):
                if channel is not None:
                    channel.close()
            self._connection, self._status, self._pid = None, None, 0
        if self._killed:
            raise WorkerLost("the run is over")

    def _send(self, message: object) -> None:
        assert self._connection is not None
        with contextlib.suppress(ConnectionError):  # reported by the read that follows
            self._connection.send(message)

    def _wait(self, timeout: float | None) -> bool:
        """For a message, or for the exit code: a target's helper may keep the connection open."""
        return bool(wait([each for each in (self._connection, self._status) if each], timeout))

    def _receive(self) -> Any:
        """The message that `_wait` announced, or None if the process has died."""
        assert self._connection is not None
        try:
            message = self._connection.recv() if self._connection.poll() else None
        except (EOFError, OSError):
            return None
        if isinstance(message, Exception):
            self.stop()
            if isinstance(message, InternalError):
                message.args = (f"{message}{self._on_case()}",)
            raise message
        return message

    def _on_case(self) -> str:
        job = self.history[-1] if self.history else None
        return f" (on {describe(job.case)}, seed {job.case.seed})" if isinstance(job, CaseJob) else ""

    def _crashed(self, stage: str | None, *, blameless: bool) -> Failure:
        """A target that corrupts memory may bring the process down later, in the judge's code."""
        code = self.stop()
        status = exit_status(code)
        if -code in _OUTSIDE_SIGNALS and stage is None:
            hint = ", perhaps for lack of memory" if code == -signal.SIGKILL else ""
            raise WorkerLost(f"a worker {status} outside the target's code{hint}")
        if blameless:
            raise InternalError(
                f"a worker {status} outside the target's code{self._on_case()}; is memory short?"
            )
        return Failure(
            check="crash",
            kind="memory" if -code in MEMORY_SIGNALS or stage is None else "crash",
            stage=stage or "",
            summary=f"the process {status}" if stage else f"the process {status} after the call",
            evidence=last_location(self.printed()),
            site=status,
        )

    def _read_number(self) -> int:
        """The pid or the exit code, from the fork server."""
        assert self._status is not None
        if (number := read_number(self._status)) is not None:
            return number
        if self._pid:
            kill_group(self._pid)
        self._disconnect()
        cause = last_location(self._server.stop()) or "it left no message"
        if self._environment and not self._imported:
            raise InvalidInput(
                f"--python {self._environment.name}: no worker starts there ({cause}); "
                "it needs a torch that imports, best 2.11 or newer"
            )
        raise WorkerLost(f"the workers' parent process ended: {cause}")


def was_killed(failure: Failure | None) -> bool:
    """Whether the worker died in the target's code, but of a signal that may have come from anywhere."""
    statuses = [exit_status(-each) for each in _OUTSIDE_SIGNALS]
    return failure is not None and failure.check == "crash" and failure.site in statuses
