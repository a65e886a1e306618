"""A process that imports the heavy libraries once, and forks a fresh worker whenever it is asked.

Run as `python -m moehunt.harness.workers.forkserver FD DEVICE THREADS SEAT`. For each socket that
arrives on FD it forks a worker that serves it, and answers with the worker's pid and then its exit code.
"""

import ctypes
import os
import signal
import socket
import sys
from multiprocessing.connection import Connection

_PR_SET_PDEATHSIG = 1
NUMBER_BYTES = 4


def die_with_parent() -> None:
    """A hung target must not outlive a hunt that was killed."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def main(descriptor: str, device: str, threads: str, seat: str) -> None:
    die_with_parent()
    control = socket.socket(fileno=int(descriptor))
    from moehunt.harness.execute import loop as serving

    prepared = serving.prepare(device, int(seat))
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        pid = os.fork()
        if pid == 0:
            die_with_parent()
            control.close()
            serving.serve_and_exit(Connection(descriptors[0]), prepared, int(threads))
        os.close(descriptors[0])
        control.sendall(pid.to_bytes(NUMBER_BYTES, "little", signed=True))
        code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        control.sendall(code.to_bytes(NUMBER_BYTES, "little", signed=True))


if __name__ == "__main__":
    main(*sys.argv[1:])
