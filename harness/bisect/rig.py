"""Revisions, fetched and built once each, and running in worker processes."""

import shutil
from collections.abc import Collection
from pathlib import Path

from moehunt.cases.errors import InvalidInput
from moehunt.harness.bisect.history import History
from moehunt.harness.bisect.programs import run
from moehunt.harness.jobs import InternalError, Revision
from moehunt.harness.workers.pool import Pool


class Rig:
    """Each revision has a folder of its own, so that no bytecode or build product passes to the next."""

    def __init__(self, history: History, scratch: Path, setup: str | None = None) -> None:
        self.history, self._homes, self._setup = history, scratch / "revisions", setup
        self._built: dict[str, tuple[str, Revision]] = {}

    def start(self, pool: Pool, revision: str, *, fresh: bool = False) -> Pool:
        """The pool with this revision as its target. InvalidInput if it does not build or import."""
        target, origin = self.build(revision)
        if fresh or pool.origin != origin:
            try:
                pool.switch_to(target, origin)
            except InternalError as error:  # as with a Triton or a torch that is too old for moehunt
                raise InvalidInput(f"no worker starts: {error}") from error
        return pool

    def build(self, revision: str) -> tuple[str, Revision]:
        if revision not in self._built:
            home = self._homes / revision
            shutil.rmtree(home, ignore_errors=True)
            (home / "site").mkdir(parents=True)
            target, origin = self.history.fetch(revision, home)
            if self._setup:
                folder = self.history.folder(home)
                ran = run(["sh", "-c", self._setup], folder, variables={"MOEHUNT_SITE": str(origin.site)})
                if ran.code:
                    raise InvalidInput(f"--setup exited with code {ran.code}: {ran.complaint}")
            self._built[revision] = target, origin
        return self._built[revision]

    def keep_only(self, revisions: Collection[str]) -> None:
        """A build or a release can take gigabytes."""
        for home in self._homes.glob("*"):
            if home.name not in revisions:
                self._built.pop(home.name, None)
                shutil.rmtree(home, ignore_errors=True)

    def without_folders(self, text: str) -> str:
        """With files named as in the repository or the package."""
        for home in self._homes.glob("*"):
            text = text.replace(f"{self.history.folder(home)}/", "")
        return text
