"""The process from which a worker's ranks are forked. The worker itself may have a CUDA context by then."""

import contextlib
import os
import shutil
import signal
import socket
import tempfile
import weakref
from functools import partial
from importlib import import_module
from pathlib import Path

from moehunt.harness.execute import forking
from moehunt.harness.execute.ranks.rank import Functions, serve_and_exit

# By the first `backward(gradient)`, which would cost each new rank half a second.
_IMPORTED_BY_BACKWARD = "torch.fx.experimental.symbolic_shapes"


class RankServer:
    """Forked as it is made. It ends with this object or this process, and takes its ranks and files along.

    Args:
        functions: Gives the target's functions. Each rank calls it once it has its device.
    """

    def __init__(self, functions: Functions) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="moehunt-ranks-"))  # where the groups meet
        self._control, theirs = socket.socketpair()
        if (pid := os.fork()) == 0:
            try:
                self._control.close()
                os.setpgid(0, 0)  # it outlives a worker that is killed, to clean up
                signal.signal(signal.SIGTERM, signal.default_int_handler)
                forking.die_with_parent(signal.SIGTERM)
                if theirs.recv(1, socket.MSG_PEEK):  # most workers' servers are closed unused
                    import_module(_IMPORTED_BY_BACKWARD)
                    forking.serve(theirs, partial(serve_and_exit, functions))
            finally:
                shutil.rmtree(self.folder, ignore_errors=True)
                os._exit(0)
        theirs.close()
        self.close = weakref.finalize(self, _stop, self._control, pid, os.getpid())

    def fork(self, connection: int, log: int) -> socket.socket:
        """As `forking.request_fork`."""
        return forking.request_fork(self._control, connection, log)


def _stop(control: socket.socket, pid: int, owner: int) -> None:
    if os.getpid() == owner:  # a later fork has a copy of this finalizer
        with control, contextlib.suppress(OSError):
            control.shutdown(socket.SHUT_RDWR)
            os.waitpid(pid, 0)
