"""The hunt's handle on one worker. A crash or a hang is a verdict, and the next case gets a new process."""

import contextlib
import os
import signal
import site
import socket
import sys
import tempfile
import threading
import time
from importlib.machinery import PathFinder
from multiprocessing import Pipe
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

from moehunt.cases.errors import InvalidInput
from moehunt.cases.fields import describe
from moehunt.harness.jobs import (
    LIBRARIES,
    InternalError,
    Job,
    Preloaded,
    Revision,
    StageChanged,
    TargetInfo,
    Verdict,
    WorkerExiting,
    WorkerSetup,
)
from moehunt.harness.workers import forkserver
from moehunt.harness.workers.endings import MEMORY_SIGNALS, OUTSIDE_SIGNALS, ending, last_words
from moehunt.harness.workers.environment import Environment, with_local_source
from moehunt.reports.records.findings import Failure

_IMPORT_SECONDS = 600
_STACK_DUMP_SECONDS = 0.1
_LONGEST_LIFE = 2000  # cases; it bounds a target's leaks, and the history that a finding may need


class WorkerLost(InternalError):
    """A worker died where the target cannot have caused it, so another may take its case."""


class Worker:
    """`seat` is its number among this machine's workers, which decides its GPU."""

    machine = ""

    def __init__(
        self, device: str, threads: int, *, seat: int = 0, environment: Environment | None = None
    ) -> None:
        self.history: list[Job] = []  # what the current process has run
        self.target = ""
        self.origin: Revision | None = None
        self._connection: Connection | None = None
        self._status: socket.socket | None = None
        self._pid = 0
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115 (closed by `close`)
        self._environment = environment
        variables = os.environ | {"OPENBLAS_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1"}
        if environment:
            variables |= environment.variables()
        self._setup = WorkerSetup(device, seat, threads, Path.cwd(), variables)
        self._imported: tuple[str, Revision | None] | None = None  # the last target that did
        self._forking, self._killed = threading.Lock(), False
        self._server, self._server_origin = self._acquire_server(None), None

    _server_origin: Revision | None

    def _acquire_server(self, origin: Revision | None) -> forkserver.ForkServer:
        """A fork server whose libraries come from `origin`, if that has them."""
        variables, folders = dict(self._setup.variables), self._setup.python_path
        variables.pop("PYTHONPATH", None)
        if origin:
            folders = [*origin.path, *folders]
        if folders and (origin or self._environment or any(map(_may_hold_libraries, folders))):
            variables["PYTHONPATH"] = os.pathsep.join(map(str, folders))
        command = [sys.executable, "-P", "-m", forkserver.__name__]
        if self._environment:
            command = self._environment.nursery()
        return forkserver.acquire(command, "cpu" if self._setup.device == "cpu" else "gpu", variables)

    def _change_server(self, origin: Revision | None) -> None:
        server = self._acquire_server(origin)
        forkserver.release(self._server, keep=self._server_origin is None)
        self._server, self._server_origin = server, origin

    def start(self) -> TargetInfo:
        """A fresh process, in place of the current one."""
        with contextlib.suppress(WorkerLost):  # it gets a new fork server
            self.stop()
        with self._forking:
            if self._killed:
                raise WorkerLost("the run is over")
            if self._server_origin not in (None, self.origin):
                self._change_server(self.origin)
            elif not self._server.is_running:
                self._change_server(self._server_origin)
            self._connection, theirs = Pipe()
            with theirs:
                self._status = self._server.fork(theirs.fileno(), self._log.fileno())
        self._pid, self.history = self._read_number(), []
        with contextlib.suppress(ConnectionError):  # reported by the read that follows
            self._connection.send((self._setup, self.target, self.origin))
        if not self._wait(_IMPORT_SECONDS):
            raise InvalidInput(f"target {self.target} is still importing after {_IMPORT_SECONDS} s")
        description = self._receive()
        if description is None:
            code = self.stop()
            if -code in OUTSIDE_SIGNALS and self._imported == (self.target, self.origin):
                raise WorkerLost(f"a worker {ending(code)} as it started")
            raise InvalidInput(f"target {self.target} fails to import: its process {ending(code)}")
        if isinstance(description, Preloaded):
            self.stop()
            if self._server_origin:
                raise InvalidInput(f"its {description.module} cannot replace the one that Python loads first")
            self._change_server(self.origin)
            return self.start()
        assert isinstance(description, TargetInfo)
        self._imported = self.target, self.origin
        return description

    def run(self, job: Job, timeout: float, *, fresh: bool = False) -> Verdict:
        """`timeout` is for one stretch of the target's own code."""
        if self._connection is None or (self.history and fresh) or len(self.history) >= _LONGEST_LIFE:
            self.start()
        assert self._connection is not None
        self._log.truncate(0)
        self.history.append(job)
        with contextlib.suppress(ConnectionError):  # reported by the read that follows
            self._connection.send(with_local_source(job) if self._environment else job)
        stage: str | None = None
        reached_target = False
        while stage is None or self._wait(timeout):
            match self._receive():
                case StageChanged(stage=stage):
                    reached_target = True
                case Verdict() as verdict:
                    return verdict
                case WorkerExiting(verdict=verdict):
                    self.stop()
                    return verdict
                case _:
                    return self._crashed(job, stage, blameless=not reached_target and len(self.history) == 1)
        with contextlib.suppress(ProcessLookupError):
            os.kill(self._pid, signal.SIGUSR1)
        time.sleep(_STACK_DUMP_SECONDS)
        self.stop()
        summary = f"no answer in {timeout:.3g} s"
        return Verdict(
            "failed",
            Failure(
                check="hang", kind="hang", stage=stage, summary=summary, evidence=last_words(self.printed())
            ),
        )

    def stop(self) -> int:
        """The exit code of the current process."""
        if self._status is None:
            return 0
        with contextlib.suppress(OSError):  # the server has closed its end
            self._status.shutdown(socket.SHUT_WR)
        code = self._read_number()
        self._disconnect()
        if self._killed:
            raise WorkerLost("the run is over")
        return code

    def _disconnect(self) -> None:
        with self._forking:
            for channel in (self._connection, self._status):
                if channel is not None:
                    channel.close()
            self._connection, self._status, self._pid = None, None, 0

    def printed(self) -> str:
        self._log.seek(0)
        return self._log.read().decode(errors="replace")

    def kill(self) -> None:
        """From any thread. Whatever is waiting for the worker gets an error."""
        with self._forking, contextlib.suppress(OSError):  # the server has closed its end
            self._killed = True
            if self._status is not None:  # without a pid, the server may be importing and unable to answer
                self._status.shutdown(socket.SHUT_WR if self._pid else socket.SHUT_RDWR)

    def close(self) -> None:
        with contextlib.suppress(WorkerLost):
            self.stop()
        self._log.close()
        forkserver.release(self._server, keep=self._server_origin is None)

    def _wait(self, timeout: float | None) -> bool:
        """Until a message or the exit code comes. A helper of the target's may keep the connection open."""
        assert self._connection is not None
        assert self._status is not None
        return bool(wait([self._connection, self._status], timeout))

    def _receive(self) -> Any:
        """None if the process has died."""
        assert self._connection is not None
        self._wait(None)
        try:
            message = self._connection.recv() if self._connection.poll() else None
        except (EOFError, OSError):
            return None
        if isinstance(message, Exception):
            self.stop()
            if isinstance(message, InternalError) and self.history:
                message.args = (
                    f"{message} (on {describe(self.history[-1].case)}, seed {self.history[-1].case.seed})",
                )
            raise message
        return message

    def _crashed(self, job: Job, stage: str | None, *, blameless: bool) -> Verdict:
        """A target that corrupts memory may bring the process down later, in the judge's code."""
        code = self.stop()
        if -code in OUTSIDE_SIGNALS and stage is None:
            hint = ", perhaps for lack of memory" * (code == -signal.SIGKILL)
            raise WorkerLost(f"a worker {ending(code)} outside the target's code{hint}")
        if blameless:
            raise InternalError(
                f"a worker {ending(code)} outside the target's code, "
                f"on {describe(job.case)}; is memory short?"
            )
        kind = "memory" if -code in MEMORY_SIGNALS or stage is None else "crash"
        summary = f"the process {ending(code)}" + ("" if stage else " after the call")
        return Verdict(
            "failed",
            Failure(
                check="crash",
                kind=kind,
                stage=stage or "",
                summary=summary,
                evidence=last_words(self.printed()),
                site=ending(code),
            ),
        )

    def _read_number(self) -> int:
        assert self._status is not None
        if (number := forkserver.read_number(self._status)) is not None:
            return number
        if self._pid:
            forkserver.kill_group(self._pid)
        self._disconnect()
        if self._killed:
            raise WorkerLost("the run is over")
        words = last_words(self._server.stop()) or "it left no message"
        if self._environment and not self._imported:
            raise InvalidInput(
                f"--python {self._environment.name}: no worker starts there ({words}); "
                "it needs a torch that imports, best 2.11 or newer"
            )
        raise WorkerLost(f"the workers' parent process ended: {words}")


def _may_hold_libraries(folder: Path) -> bool:
    """Whether a PYTHONPATH entry could supply or shadow a module that the fork server imports."""
    if not folder.is_dir():
        return folder.exists()  # a zip file
    names = {entry.name.partition(".")[0] for entry in folder.glob("[!._]*")}
    known = {*sys.stdlib_module_names, *LIBRARIES, "moehunt", "sitecustomize", "usercustomize"}
    installed = [*site.getsitepackages(), site.getusersitepackages()]
    return any(name in known or PathFinder.find_spec(name, installed) for name in names) or any(
        folder.glob("*.dist-info")
    )
