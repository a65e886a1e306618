"""`--ray`: workers on an existing Ray cluster. Each is an actor, which a target's crash does not reach."""

import logging
import signal
import socket
import time
from pathlib import Path
from threading import Lock
from typing import Any
from urllib.parse import urlsplit

from moehunt.cases.errors import InvalidInput
from moehunt.harness.jobs import InternalError, Job, R, Refusal, Revision, TargetInfo
from moehunt.harness.workers.hosting import pack, release
from moehunt.harness.workers.worker import WorkerLost
from moehunt.reports.records.findings import Failure

try:
    import ray
except ModuleNotFoundError as error:
    raise InvalidInput(
        "--ray needs moehunt's `ray` extra: pip install ray, in the version that the cluster runs"
    ) from error

_CONNECT_SECONDS = 10
_FREEING_SECONDS = 10  # for what a job that has just ended still holds
_PLACING_SECONDS = 120
_CLOSING_SECONDS = 5


def _actor_class() -> Any:
    """Ray pickles a local class by value, so even a node without moehunt can report that it has none."""

    class MoehuntWorker:
        def identify(self) -> tuple[str, str, str]:
            from importlib.util import find_spec

            found = "an older moehunt" if find_spec("moehunt") else "no moehunt"
            if find_spec("moehunt") and find_spec("moehunt.harness.workers.hosting"):
                from moehunt.harness.workers import hosting

                found = hosting.release()
            place = f"{ray.get_runtime_context().get_node_id()} {ray.get_gpu_ids()}"
            return found, socket.gethostname(), place

        def open(self, *arguments: Any) -> None:
            from moehunt.harness.workers.hosting import Host

            self.host = Host(*arguments)

        def call(self, method: str, *arguments: Any) -> Any:
            return getattr(self.host, method)(*arguments)

    return ray.remote(MoehuntWorker)


class Cluster:
    """A connection to a running Ray cluster, from which workers are made."""

    def __init__(self, address: str, device: str, python: Path | None) -> None:
        if ":" in device:
            raise InvalidInput(f"--device {device}: Ray chooses each worker's GPU, so use --device cuda")
        _connect(address)
        self._address, self.release = address, release()
        self.python = python and python.expanduser().absolute()
        self.device = (
            ("cuda" if ray.cluster_resources().get("GPU") else "cpu") if device == "auto" else device
        )
        self._actors, self._packing = _actor_class(), Lock()
        self._packed: tuple[str, Any] = ("", None)

    def workers(self, limit: int | None) -> list["RemoteWorker"]:
        kind, deadline = "CPU" if self.device == "cpu" else "GPU", time.monotonic() + _FREEING_SECONDS
        if not ray.cluster_resources().get(kind):
            other = "cuda" if kind == "CPU" else "cpu"
            raise InvalidInput(f"the cluster at {self._address} has no {kind}; try --device {other}")
        while not (free := int(ray.available_resources().get(kind, 0))):
            if time.monotonic() > deadline:
                raise InvalidInput(f"the cluster at {self._address} has no free {kind}: see `ray status`")
            time.sleep(0.2)
        return [RemoteWorker(self) for _ in range(min(free, limit or free))]

    def new_actor(self) -> Any:
        """It has two threads, so that it can be closed while one waits for the target."""
        gpus = int(self.device != "cpu")
        return self._actors.options(num_gpus=gpus, num_cpus=1 - gpus, max_concurrency=2).remote()

    def archive(self, target: str) -> Any:
        """Packed once, so that a worker which joins later gets the same code."""
        with self._packing:
            if self._packed[0] != target:
                self._packed = target, ray.put(pack(target))
            return self._packed[1]

    def close(self) -> None:
        ray.shutdown()


class RemoteWorker:
    """A `Worker` inside a Ray actor. If the actor is lost, the next `start` places a new one."""

    def __init__(self, cluster: Cluster) -> None:
        self.history: list[Job[Any]] = []
        self.target, self.machine = "", ""
        self.origin: Revision | None = None
        self._cluster, self._node = cluster, ""
        self._actor: Any = None
        self._placing, self._killed = Lock(), False

    def start(self) -> TargetInfo:
        assert self.origin is None, "revisions are not sent to nodes"
        archive = self._cluster.archive(self.target)
        try:
            if self._actor is None:
                self._place()
            self.history = []
            info: TargetInfo = self._ask("call", "start", archive)
        except InvalidInput as error:
            raise InvalidInput(f"on the cluster's node {self._node}: {error}") from error
        return info

    def run(self, job: Job[R], timeout: float, *, fresh: bool = False) -> R | Failure | Refusal:
        answer: tuple[R | Failure | Refusal, int] = self._ask("call", "run", job, timeout, fresh)
        self.history.append(job)
        del self.history[: -answer[1]]
        return answer[0]

    def printed(self) -> str:
        return ""  # only `replay` shows it, which runs on this machine

    def kill(self) -> None:
        with self._placing:
            self._killed, actor = True, self._actor
        if actor is not None:
            if self.machine:
                ray.wait([actor.call.remote("close")], timeout=_CLOSING_SECONDS)
            ray.kill(actor)

    def close(self) -> None:
        self._actor = None

    def _place(self) -> None:
        with self._placing:
            if self._killed:
                raise WorkerLost("the run is over")
            self._actor, self.machine = self._cluster.new_actor(), ""
        found, self._node, machine = self._ask("identify", timeout=_PLACING_SECONDS)
        if found != (ours := self._cluster.release):
            raise InvalidInput(f"it has {found}, and this machine has {ours}; install the same on every node")
        self._ask("open", self._cluster.device, self._cluster.python)
        self.machine = machine

    def _ask(self, method: str, *arguments: Any, timeout: float | None = None) -> Any:
        actor = self._actor
        try:
            return ray.get(getattr(actor, method).remote(*arguments), timeout=timeout)
        except ray.exceptions.RayTaskError as error:
            if isinstance(error.cause, InvalidInput | InternalError):
                raise error.cause from None
            raise InternalError(f"on the cluster's node {self._node}: {error.cause!r}") from error
        except ray.exceptions.RayError as error:
            ray.kill(actor)  # it may be only out of reach, or still waiting for a place
            self._actor = None
            waited = isinstance(error, ray.exceptions.GetTimeoutError)
            raise WorkerLost(
                f"the cluster found no place for a worker in {timeout} s"
                if waited
                else f"a worker's actor or node died ({type(error).__name__})"
            ) from error


def _connect(address: str) -> None:
    if address != "auto":
        _check_reachable(address)
    on_termination = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except (OSError, RuntimeError, ValueError, ImportError, ray.exceptions.RayError) as error:
        raise InvalidInput(
            f"--ray {address}: cannot join the cluster ({' '.join(str(error).split())[:300]}); "
            "run moehunt on one of its nodes, with the same Python and Ray"
        ) from error
    finally:
        if on_termination is not None:  # Ray's own would exit without the run's record
            signal.signal(signal.SIGTERM, on_termination)


def _check_reachable(address: str) -> None:
    """Ray itself retries for minutes, and given the word `local` it starts a cluster."""
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        host, port = parts.hostname, parts.port
    except ValueError:
        host = port = None
    if not host or not port:
        raise InvalidInput(f"--ray {address!r} is no address; write HOST:PORT, ray://HOST:PORT or auto")
    try:
        socket.create_connection((host, port), _CONNECT_SECONDS).close()
    except OSError as error:
        raise InvalidInput(
            f"--ray {address}: nothing answers there ({error.strerror or error}); "
            "use the address that `ray start --head` printed"
        ) from error
