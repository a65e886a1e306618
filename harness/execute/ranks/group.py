"""A worker's handle on its ranks: starting them, asking them all at once, and telling who is to blame."""

import contextlib
import os
import re
import signal
import socket
import sys
import time
from collections.abc import Sequence
from multiprocessing import Pipe
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any
from uuid import uuid4

import torch
from msgspec.structs import replace

from moehunt.cases.errors import InvalidInput
from moehunt.harness.execute import forking
from moehunt.harness.execute.ranks.messages import Answer, Join, send
from moehunt.harness.execute.ranks.rank import Functions
from moehunt.harness.execute.ranks.rendezvous import Placement, placement
from moehunt.harness.execute.ranks.server import RankServer
from moehunt.harness.jobs import TIMEOUTS, InternalError, Refusal, StageChanged
from moehunt.harness.judge.raised import Failed, Refused
from moehunt.reports.records.findings import BACKWARD_STAGE, Failure

_MOST_PROCESSES = 17  # that wait for later cases: groups of 2, 3, 4 and 8, the sizes that are drawn
_START_SECONDS = 600  # on a GPU, each rank imports the target
_GRACE_SECONDS = 0.25  # after one rank has raised or died, for the others to do the same
_STACK_DUMP_SECONDS = 5  # at most; a busy machine may be slow to run each rank's signal handler
_PEER_LOST = re.compile(r"Connection (closed|reset)|Broken pipe|remote process exited")
_MISMATCH = "op.preamble.length <= op.nbytes"  # gloo's check on the size of a message
_DUMP = re.compile(r"^(?=Fatal Python error|(?:Current thread|Thread|Stack) .*most recent call first)", re.M)


class _Rank:
    def __init__(self, server: RankServer) -> None:
        self._stage = ""  # of its latest call into the target
        self.connection, theirs = Pipe()
        self._log = forking.new_log()
        with theirs:
            self.status = server.fork(theirs.fileno(), self._log.fileno())
        self.pid = self._read_number()

    def receive(self) -> Answer | None:
        """Its next message, which must be due. None if that is not yet the answer."""
        try:
            message = self.connection.recv() if self.connection.poll() else None
        except (EOFError, OSError):
            message = None
        if isinstance(message, Exception):
            raise message
        if isinstance(message, StageChanged):
            self._stage = message.stage or ""
            return None
        return message or Answer(self._crashed(), finished=False)

    def _crashed(self) -> Failure:
        code = self._read_number()
        status, (before, *dumps) = forking.exit_status(code), _DUMP.split(self.printed())
        last_words = before.strip().rpartition("\n")[2].strip()  # gloo gives its reason, and aborts
        culprit = [each for each in dumps if each.startswith("Current") and forking.frames_of(each)]
        stage = self.stage_in_dump()
        evidence = "\n".join(filter(None, [_position(culprit or dumps), last_words]))
        if _MISMATCH in last_words:  # whether such ranks abort or wait for ever depends on their timing
            summary = "the ranks are in different collectives, or disagree on a size"
            return Failure(check="hang", kind="deadlock", stage=stage, summary=summary, evidence=evidence)
        return Failure(
            check="crash",
            kind="memory" if -code in forking.MEMORY_SIGNALS else "crash",
            stage=stage,
            summary=f"a rank {status}",
            evidence=evidence,
            site=status,
        )

    def stage_in_dump(self) -> str:
        """Once it has printed its stack. A backward pass is a part of the same call as the forward one."""
        return BACKWARD_STAGE if "in _engine_run_backward" in self.printed() else self._stage

    def _read_number(self) -> int:
        if (number := forking.read_number(self.status)) is None:
            raise InternalError("the ranks' parent process ended")
        return number

    def printed(self) -> str:
        return forking.read_log(self._log)

    def pass_on_output(self) -> None:
        """To the worker's own log."""
        if printed := self.printed():
            sys.stderr.write(printed)
            self._log.truncate(0)

    def close(self) -> None:
        """Also kills the process, and those that it started."""
        with contextlib.suppress(OSError):
            self.status.shutdown(socket.SHUT_RDWR)
        for each in (self.status, self.connection, self._log):
            each.close()


class Group:
    """The processes of one process group. It is closed for good once a rank may be stuck in a collective."""

    def __init__(self, server: RankServer, where: Placement) -> None:
        self._file = server.folder / uuid4().hex
        self._ranks = [_Rank(server) for _ in where.devices]
        try:
            self.ask([Join(str(self._file), rank, where) for rank in range(len(self._ranks))], _START_SECONDS)
        except Failed as failed:
            cause = f"{failed.failure.summary} ({failed.failure.evidence.splitlines()[0]})"
            raise InvalidInput(
                f"{len(where.devices)} ranks cannot start on {where.backend}: {cause}"
            ) from failed

    @property
    def is_open(self) -> bool:
        """False also if a rank has died between two cases, for which no later case is to blame."""
        return bool(self._ranks) and not wait([each.status for each in self._ranks], 0)

    def ask(self, messages: Sequence[object], timeout: float) -> list[Any]:
        """Each rank's answer to its message. Raises `Failed` or `Refused` if one of them has no answer."""
        is_usable = False
        try:
            for rank, message in zip(self._ranks, messages, strict=True):
                with contextlib.suppress(ConnectionError):  # reported by the read that follows
                    send(rank.connection, message)
            answers = self._answers(timeout)
            values = [each.value for each in answers.values()]
            is_complete = len(answers) == len(self._ranks)
            is_usable = is_complete and (
                all(each.finished for each in answers.values())
                or (isinstance(values[0], Refusal) and values.count(values[0]) == len(values))
            )
            self._raise_first_cause(answers)
            if not is_complete:
                raise Failed(self._deadlock(answers, timeout))
            return [answers[index].value for index in sorted(answers)]
        finally:
            for rank in self._ranks:
                rank.pass_on_output()
            if not is_usable:
                self.close()

    def _answers(self, timeout: float) -> dict[int, Answer]:
        """In the order in which they came."""
        answers: dict[int, Answer] = {}
        deadline = time.monotonic() + timeout
        while waiting := {index: each for index, each in enumerate(self._ranks) if index not in answers}:
            channels = [channel for each in waiting.values() for channel in (each.connection, each.status)]
            if not (ready := wait(channels, max(0, deadline - time.monotonic()))):
                break
            for index, rank in waiting.items():
                if (rank.connection in ready or rank.status in ready) and (answer := rank.receive()):
                    answers[index] = answer
                    if not answer.finished:
                        deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
        return answers

    def _raise_first_cause(self, answers: dict[int, Answer]) -> None:
        """A rank that dies, or whose collective breaks, makes the others raise too."""

        def precedence(index: int) -> tuple[bool, bool, bool, bool, int]:
            value = answers[index].value
            is_failure = isinstance(value, Failure)
            lost_peer = is_failure and bool(_PEER_LOST.search(value.summary + value.evidence))
            has_died = is_failure and value.check in ("crash", "hang")
            return lost_peer, not has_died, answers[index].finished, not is_failure, index

        stopped = [index for index, each in answers.items() if isinstance(each.value, Failure | Refusal)]
        if stopped:
            index = min(stopped, key=precedence)
            if isinstance(cause := answers[index].value, Refusal):
                raise Refused(cause.reason)
            evidence = f"rank {index} of {len(self._ranks)}: {cause.evidence}".removesuffix(": ")
            raise Failed(replace(cause, evidence=evidence))

    def _deadlock(self, answers: dict[int, Answer], timeout: float) -> Failure:
        stuck = {index: each for index, each in enumerate(self._ranks) if index not in answers}
        for rank in stuck.values():
            rank.pass_on_output()
            with contextlib.suppress(ProcessLookupError):
                os.kill(rank.pid, signal.SIGUSR1)  # it prints its stack
        deadline = time.monotonic() + _STACK_DUMP_SECONDS
        # The main thread comes last in a dump, and `serve_and_exit` is on its stack.
        while time.monotonic() < deadline and not all(
            "in serve_and_exit" in each.printed() for each in stuck.values()
        ):
            time.sleep(0.01)
        stage = next(iter(stuck.values())).stage_in_dump()
        places: dict[str, list[str]] = {}
        for index, rank in enumerate(self._ranks):
            place = _position(_DUMP.split(rank.printed())[1:]) if index in stuck else "has returned"
            places.setdefault(place or "gave no stack", []).append(str(index))
        is_waiting = bool(answers) or any(place.startswith("waits") for place in places)
        return Failure(
            check="hang",
            kind="deadlock" if is_waiting else "hang",
            stage=stage,
            summary=f"the ranks give no answer in {timeout:.3g} s",
            evidence="\n".join(f"rank {', '.join(ranks)}: {place}" for place, ranks in places.items()),
        )

    def close(self) -> None:
        for rank in self._ranks:
            rank.close()
        self._ranks = []
        self._file.unlink(missing_ok=True)


def _position(threads: Sequence[str]) -> str:
    """From the stacks of a rank's threads: the collective that it waits in, and the target's own line."""
    threads = [each for each in threads if forking.frames_of(each)]
    for stack in threads:  # on a GPU, the backward pass has a thread of its own
        frames = forking.frames_of(stack)
        if Path(frames[0][0]).match("torch/distributed/*"):
            return f"waits in {frames[0][2]}, {forking.last_location(stack)}"
    if threads and forking.frames_of(threads[-1])[0][2] == "_engine_run_backward":
        return "in the backward pass, outside Python"
    return forking.last_location(threads[-1]) if threads else ""


class Groups:
    """A worker's process groups, one for each number of ranks. Each lives until it breaks.

    Args:
        functions: As for `RankServer`.
        device: The judge's, which the ranks share unless each can have a GPU of its own.
        gpus: How many the ranks may take.

    Attributes:
        timeout: The seconds after which a call is a deadlock.
    """

    def __init__(self, functions: Functions, device: str, gpus: int) -> None:
        self.timeout = TIMEOUTS[device.partition(":")[0]]
        self._functions, self._device, self._gpus = functions, device, gpus
        self._server: RankServer | None = None
        self._groups: dict[int, Group] = {}  # the most recently used last

    def describe(self) -> str:
        """For the run's record."""
        if self._device == "cpu" or self._gpus < 2:
            return "gloo on the CPU" if self._device == "cpu" else "gloo, sharing one GPU"
        return f"NCCL for up to {self._gpus}; more share one GPU with gloo"

    def start_server(self) -> RankServer:
        """For ranks on a GPU, call it before this process uses one."""
        if self._server is None:
            if self._device != "cpu" and torch.cuda.is_initialized():
                raise InvalidInput(
                    "ranks cannot be forked from a process that has used the GPU: "
                    "test a target that names process_group with hunt(), or on the CPU"
                )
            self._server = RankServer(self._functions)
        return self._server

    def of_size(self, size: int) -> Group:
        if (group := self._groups.pop(size, None)) and not group.is_open:
            group.close()
            group = None
        while sum(self._groups) + size > _MOST_PROCESSES:
            self._groups.pop(next(iter(self._groups))).close()
        self._groups[size] = group or Group(self.start_server(), placement(size, self._device, self._gpus))
        return self._groups[size]

    def close(self) -> None:
        while self._groups:
            self._groups.popitem()[1].close()
        if self._server:
            self._server.close()
            self._server = None
