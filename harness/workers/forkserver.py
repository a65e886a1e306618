"""The fork server: a process that imports torch once, and forks a fresh worker on each request.

`ForkServer` is the parent's handle. The rest runs in the server, as `python -m ... FD KIND MODULE`.
FD gets the requests of `execute.forking`. MODULE may be empty, or name an adapter to import too.
"""

import atexit
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

from moehunt.harness.execute import forking

COMMAND = (sys.executable, "-P", "-m", "moehunt.harness.workers.forkserver")
_MAX_IDLE_SERVERS = 3  # each holds torch, about 200 MiB
# Prefixes of the variables that Python, the C library, torch, Triton or numpy read as they load.
_IMPORT_TIME_VARIABLES = (
    *("PYTHON", "COVERAGE_", "HOME", "XDG_", "TMP", "TEMP", "LANG", "LC_", "TZ"),
    *("LD_", "DYLD_", "MALLOC_", "GLIBC_"),
    *("CUDA", "NVIDIA_", "NCCL_", "HIP_", "ROCM_", "ROCR_", "HSA_", "GPU_"),
    *("TORCH", "PYTORCH_", "ATEN_", "C10_", "KINETO_", "TRITON_", "NPY_", "NUMPY_"),
    *("OMP_", "GOMP_", "KMP_", "MKL_", "OPENBLAS_", "ONEDNN_", "DNNL_"),
)


class ForkServer:
    """One running fork server. Workers share it, also those of later pools, and it ends with this process."""

    def __init__(self, command: Sequence[str], kind: str, variables: Mapping[str, str], module: str) -> None:
        self.users = 0
        self._log = forking.new_log()
        self._control, theirs = socket.socketpair()
        # Linux signals a child when the thread that started it ends, so this thread lasts until `close`.
        self._launcher = ThreadPoolExecutor(1)
        with theirs:
            self._process = self._launcher.submit(
                lambda: subprocess.Popen(
                    [*command, str(theirs.fileno()), kind, module],
                    pass_fds=[theirs.fileno()],
                    stdin=subprocess.DEVNULL,
                    stdout=self._log,
                    stderr=self._log,
                    env=variables,
                    start_new_session=True,  # Ctrl-C is for the parent alone
                )
            ).result()

    @property
    def is_running(self) -> bool:
        return self._process.poll() is None

    def fork(self, connection: int, log: int) -> socket.socket:
        """Asks for a worker that serves `connection` and prints to `log`. Returns its status socket."""
        return forking.request_fork(self._control, connection, log)

    def stop(self) -> str:
        """Ends the server and its workers. Returns what the server printed."""
        self._process.terminate()
        self._process.wait()
        return forking.read_log(self._log)

    def close(self) -> None:
        self._control.close()
        self.stop()
        self._log.close()
        self._launcher.shutdown()


_servers: list[tuple[object, ForkServer]] = []  # with their keys, the most recently used last
_servers_lock = threading.Lock()
os.register_at_fork(after_in_child=_servers.clear)


def acquire(command: Sequence[str], kind: str, variables: Mapping[str, str], module: str = "") -> ForkServer:
    """A running server that has loaded its libraries as a new one would. Give it back with `release`.

    Args:
        command: starts the server, without its own arguments.
        kind: "cpu" if Triton is to be interpreted even where there is a GPU, else "gpu".
        variables: the server's environment. Only those that are read at import time tell servers apart.
        module: an adapter to import as well. Its library may read any variable.
    """
    read = "" if module else _IMPORT_TIME_VARIABLES
    key = (
        list(command),
        kind,
        module,
        {name: value for name, value in variables.items() if name.startswith(read)},
    )
    with _servers_lock:
        entry = next((each for each in _servers if each[0] == key and each[1].is_running), None)
        if entry:
            _servers.remove(entry)
        else:
            entry = key, ForkServer(command, kind, variables, module)
        _servers.append(entry)
        entry[1].users += 1
        return entry[1]


def release(server: ForkServer, *, keep: bool) -> None:
    """Gives up one use of `server`. With `keep`, it stays for later pools after its last user has left."""
    with _servers_lock:
        server.users -= 1
        idle = [each for _, each in _servers if not each.users]
        for each in idle:
            if each in idle[:-_MAX_IDLE_SERVERS] or not each.is_running or (each is server and not keep):
                _servers[:] = [entry for entry in _servers if entry[1] is not each]
                each.close()


@atexit.register
def _stop_servers() -> None:
    for _, server in _servers:
        server.stop()


def main(descriptor: str, kind: str, module: str) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    forking.die_with_parent(signal.SIGTERM)
    variables = dict(os.environ)
    from moehunt.harness.execute import loop

    runtime = loop.preload(on_cpu=kind == "cpu")
    if module and not loop.preload_adapter(module, on_gpu=kind != "cpu" and runtime.gpus > 0):
        # An import cannot be undone. Each worker now imports the adapter, and reports what goes wrong.
        os.execve(sys.executable, [*sys.orig_argv[:-1], ""], variables)
    added = dict(os.environ.items() - variables.items())
    forking.serve(
        socket.socket(fileno=int(descriptor)), lambda jobs: loop.serve_and_exit(jobs, runtime, added)
    )
    os._exit(0)  # unloading torch would take a second


if __name__ == "__main__":
    main(*sys.argv[1:])
