"""A process that forks children on request, reports how they end, and takes them with it. No torch.

A request carries three descriptors: the child's connection, its log, and a status socket. On the status
socket the server writes the child's pid and later its exit code. Closing that socket asks it to kill the
child. Workers are forked in this way, and so are the ranks of a process group.
"""

import contextlib
import ctypes
import fcntl
import os
import re
import select
import signal
import socket
import sys
import tempfile
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import IO, NoReturn

MEMORY_SIGNALS = (signal.SIGSEGV, signal.SIGBUS)
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_NUMBER_BYTES = 4
_ORPHAN_SECONDS = 2  # for which a server that is ending waits for its children's children
_FRAME = re.compile(r'File "(.*)", line (\d+) in (.*)')


def new_log() -> IO[bytes]:
    """A file for a child's output, which its parent may read and truncate at any time."""
    log = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 (the caller closes it)
    fcntl.fcntl(log, fcntl.F_SETFL, os.O_APPEND)  # they share one offset; tempfile ignores the mode "a"
    return log


def read_log(log: IO[bytes]) -> str:
    return os.pread(log.fileno(), os.fstat(log.fileno()).st_size, 0).decode(errors="replace")


def request_fork(control: socket.socket, connection: int, log: int) -> socket.socket:
    """Asks for a child that serves `connection` and prints to `log`. Returns its status socket."""
    status, theirs = socket.socketpair()
    with theirs, contextlib.suppress(ConnectionError):  # a dead server shows as a closed status socket
        socket.send_fds(control, [b"w"], [connection, log, theirs.fileno()])
    return status


def read_number(status: socket.socket) -> int | None:
    """The next number on a status socket, or None if the server has gone."""
    with contextlib.suppress(ConnectionError):
        if len(data := status.recv(_NUMBER_BYTES, socket.MSG_WAITALL)) == _NUMBER_BYTES:
            return int.from_bytes(data, "little", signed=True)
    return None


def kill_group(pid: int) -> None:
    """Kills a child, and the helper processes that its target started."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)


def die_with_parent(by: signal.Signals) -> None:
    """Has the kernel send this signal when the parent ends, even if the parent is killed."""
    _prctl(_PR_SET_PDEATHSIG, by)


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, value)


def _write_number(status: socket.socket, number: int) -> None:
    with contextlib.suppress(ConnectionError):  # nobody waits for it any more
        status.sendall(number.to_bytes(_NUMBER_BYTES, "little", signed=True))


def serve(control: socket.socket, run_child: Callable[[Connection], NoReturn]) -> None:
    """Forks and reaps children until `control` is closed or SIGTERM comes, then kills those that are left."""
    children: dict[int, socket.socket] = {}  # status sockets, by pid
    killed: set[int] = set()
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    signals, wakeup = socket.socketpair()
    wakeup.setblocking(False)
    signal.set_wakeup_fd(wakeup.fileno())
    for number in (signal.SIGCHLD, signal.SIGTERM):
        signal.signal(number, lambda *_: None)  # they are read from `signals`

    def fork(connection: int, log: int, status: socket.socket) -> None:
        if (pid := os.fork()) == 0:
            die_with_parent(signal.SIGKILL)
            os.setpgid(0, 0)
            signal.set_wakeup_fd(-1)
            for number in (signal.SIGCHLD, signal.SIGTERM):
                signal.signal(number, signal.SIG_DFL)
            for inherited in (control, signals, wakeup, status, *children.values()):
                inherited.close()
            os.dup2(log, 1)
            os.dup2(log, 2)
            os.close(log)
            os.set_inheritable(connection, False)
            run_child(Connection(connection))
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.setpgid(pid, pid)  # on both sides, so that the group exists whichever runs first
        os.close(connection)
        os.close(log)
        children[pid] = status
        _write_number(status, pid)

    try:
        while True:
            watched = {status: pid for pid, status in children.items() if pid not in killed}
            ready = select.select([control, signals, *watched], [], [])[0]
            for status in watched.keys() & ready:
                kill_group(watched[status])
                killed.add(watched[status])
            if signals in ready and signal.SIGTERM in signals.recv(4096):
                return
            while children and (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] in children:
                    kill_group(ended[0])
                    killed.discard(ended[0])
                    with children.pop(ended[0]) as status:
                        _write_number(status, os.waitstatus_to_exitcode(ended[1]))
            if control in ready:
                if not (descriptors := socket.recv_fds(control, 1, 3)[1]):
                    return
                fork(descriptors[0], descriptors[1], socket.socket(fileno=descriptors[2]))
    finally:
        for pid in children:
            kill_group(pid)
        for pid in children:
            os.waitpid(pid, 0)
        _reap_orphans()


def _reap_orphans() -> None:
    """A killed worker's ranks end a moment after it. The limit is for a helper that detached itself."""
    deadline = time.monotonic() + _ORPHAN_SECONDS
    with contextlib.suppress(ChildProcessError):
        while time.monotonic() < deadline:
            if not os.waitpid(-1, os.WNOHANG)[0]:
                time.sleep(0.005)


def exit_status(code: int) -> str:
    return f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"


def frames_of(printed: str) -> list[tuple[str, str, str]]:
    """The file, line and function of each frame in a stack dump, the innermost first."""
    return _FRAME.findall(printed.partition("most recent call first")[2])


def last_location(printed: str) -> str:
    """The target's innermost frame in a stack dump, or else the last line printed."""
    for frame in frames_of(printed):
        if not {"ctypes", "torch", "triton"} & set(Path(frame[0]).parts):
            return "at {}:{} in {}".format(*frame)
    return printed.strip().rpartition("\n")[2]
