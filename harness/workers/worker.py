"""The hunt's handle on one worker. A crash or a hang is a verdict, and the next case gets a new process."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any

from moehunt.cases.errors import InvalidInput
from moehunt.cases.fields import describe
from moehunt.harness.jobs import (
    InternalError,
    Job,
    Preloaded,
    Revision,
    StageChanged,
    TargetInfo,
    Verdict,
    WorkerExiting,
)
from moehunt.harness.workers.endings import MEMORY_SIGNALS, OUTSIDE_SIGNALS, ending, last_words
from moehunt.harness.workers.environment import Environment, with_local_source
from moehunt.harness.workers.forkserver import NUMBER_BYTES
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
        self._pid = 0
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115 (closed by `close`)
        self._arguments, self._environment = (device, str(threads), str(seat)), environment
        self._imported: tuple[str, Revision | None] | None = None  # the last target that did
        self._launching, self._killed = threading.Lock(), False
        self._launch(None)

    def _launch(self, origin: Revision | None) -> None:
        """A nursery, whose libraries come from `origin` if it has them."""
        self._nursery_origin = origin
        environment = os.environ | {"OPENBLAS_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1"}
        if origin:
            folders = [*map(str, origin.path), environment.get("PYTHONPATH")]
            environment["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
        command = [sys.executable, "-P", "-m", "moehunt.harness.workers.forkserver"]
        if self._environment:
            command, environment = self._environment.nursery(), environment | self._environment.variables()
        self._control, theirs = socket.socketpair()
        with theirs:
            self._nursery = subprocess.Popen(
                [*command, str(theirs.fileno()), *self._arguments],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                env=environment,
                start_new_session=True,  # Ctrl-C is for the hunt alone
            )

    def _relaunch(self) -> None:
        with self._launching:
            if not self._killed:
                self._end_nursery()
                self._control.close()
                self._launch(self.origin)

    def start(self) -> TargetInfo:
        """A fresh process, in place of the current one."""
        with contextlib.suppress(WorkerLost):  # it gets a new nursery
            self.stop()
        if self._nursery_origin not in (None, self.origin) or self._nursery.returncode is not None:
            self._relaunch()
        ours, theirs = Pipe()
        with theirs, contextlib.suppress(ConnectionError):  # reported by the read that follows
            socket.send_fds(self._control, [b"w"], [theirs.fileno()])
            ours.send((self.target, self.origin))
        self._pid, self._connection, self.history = self._read_number(), ours, []
        if not ours.poll(_IMPORT_SECONDS):
            raise InvalidInput(f"target {self.target} is still importing after {_IMPORT_SECONDS} s")
        description = self._receive()
        if description is None:
            code = self.stop()
            if -code in OUTSIDE_SIGNALS and self._imported == (self.target, self.origin):
                raise WorkerLost(f"a worker {ending(code)} as it started")
            raise InvalidInput(f"target {self.target} fails to import: its process {ending(code)}")
        if isinstance(description, Preloaded):
            self.stop()
            if self._nursery_origin:
                raise InvalidInput(f"its {description.module} cannot replace the one that Python loads first")
            self._relaunch()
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
        while stage is None or self._connection.poll(timeout):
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
        if self._connection is None:
            return 0
        with contextlib.suppress(ProcessLookupError):
            os.kill(self._pid, signal.SIGKILL)
        self._connection.close()
        self._connection = None
        return self._read_number()

    def printed(self) -> str:
        self._log.seek(0)
        return self._log.read().decode(errors="replace")

    def kill(self) -> None:
        """From any thread. Whatever is waiting for the worker gets an error."""
        with self._launching:
            self._killed = True
            self._end_nursery()

    def _end_nursery(self) -> None:
        if self._nursery.returncode is None:  # or its number may be another's by now
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._nursery.pid, signal.SIGKILL)
        self._nursery.wait()

    def close(self) -> None:
        self._control.close()
        self._log.close()
        if self._connection is not None:
            self._connection.close()

    def _receive(self) -> Any:
        """None if the process has died."""
        assert self._connection is not None
        try:
            message = self._connection.recv()
        except (EOFError, ConnectionError):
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
        with contextlib.suppress(ConnectionError):
            if len(data := self._control.recv(NUMBER_BYTES, socket.MSG_WAITALL)) == NUMBER_BYTES:
                return int.from_bytes(data, "little", signed=True)
        self._end_nursery()
        words = last_words(self.printed()) or "it left no message"
        if self._environment and not self._imported:
            raise InvalidInput(
                f"--python {self._environment.name}: no worker starts there ({words}); "
                "it needs a torch that imports, best 2.11 or newer"
            )
        raise WorkerLost(f"the workers' parent process ended: {words}")
