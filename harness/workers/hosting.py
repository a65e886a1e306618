"""A cluster node's side: one ordinary worker, in a folder that holds the target's code."""

import hashlib
import os
import shutil
import tempfile
from dataclasses import replace
from importlib import metadata
from pathlib import Path

from msgspec.structs import replace as changed

from moehunt.harness.jobs import Job, TargetInfo, Verdict
from moehunt.harness.provenance import machine
from moehunt.harness.workers.environment import find_environment, own_packages
from moehunt.harness.workers.shipping import Shipment
from moehunt.harness.workers.worker import Worker


def release() -> str:
    """With a digest of the code, since two commits can have one version and other kernels or judges."""
    digest = hashlib.sha256()
    for folder in own_packages().values():
        for file in sorted(folder.rglob("*.py")):
            digest.update(file.read_bytes())
    return f"moehunt {metadata.version('moehunt')} (code {digest.hexdigest()[:8]})"


class Host:
    def __init__(self, device: str, python: Path | None) -> None:
        environment = find_environment(python) if python else None
        self._folder = Path(tempfile.mkdtemp(prefix="moehunt-node-")).resolve()
        os.chdir(self._folder)
        self._worker, self._root = Worker(device, 1, environment=environment), ""
        self._machine = machine(on_gpu=device != "cpu")

    def start(self, shipment: Shipment) -> TargetInfo:
        self._worker.stop()
        shipment.unpack(self._folder)
        self._worker.target, self._root = shipment.target, shipment.root
        description = self._worker.start()
        return replace(description, environment=description.environment | self._machine)

    def run(self, job: Job, timeout: float, fresh: bool) -> tuple[Verdict, int]:
        """Also how many cases its process has now run. A failure names files as the user knows them."""
        verdict = self._worker.run(job, timeout, fresh=fresh)
        if (failure := verdict.failure) and self._root:
            words = {name: getattr(failure, name) for name in ("summary", "evidence", "site")}
            words = {name: text.replace(str(self._folder), self._root) for name, text in words.items()}
            verdict = replace(verdict, failure=changed(failure, **words))
        return verdict, len(self._worker.history)

    def close(self) -> None:
        self._worker.kill()
        shutil.rmtree(self._folder, ignore_errors=True)
