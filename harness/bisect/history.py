"""The revisions to search: what commits and releases have in common, and how each one is built and run."""

import os
import shutil
import signal
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from subprocess import PIPE, CompletedProcess, Popen
from typing import Literal, Protocol

from moehunt.cases.errors import InvalidInput
from moehunt.harness.jobs import InternalError, Revision
from moehunt.harness.targets.resolve import ADAPTERS, split_name
from moehunt.harness.workers.environment import Environment
from moehunt.harness.workers.pool import Pool

Mark = Literal["good", "bad", "skip"]

# A git hook sets these, and they would point a command in a scratch checkout at the user's repository.
_GIT_LOCATIONS = {"GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR", "GIT_OBJECT_DIRECTORY"}
_GIT_LOCATIONS |= {"GIT_PREFIX", "GIT_SHALLOW_FILE", "GIT_GRAFT_FILE", "GIT_NAMESPACE"}


class History(Protocol):
    """A range of revisions, each a full commit hash or a version. `marks` are in the order of testing."""

    noun: str  # "commit" or "release"
    good: str  # empty until it is found, if the user has named none
    bad: str

    def next(self, marks: Mapping[str, Mark]) -> str | None:
        """The revision to test next, or None if no other can narrow the range."""

    def suspects(self, marks: Mapping[str, Mark]) -> list[str]:
        """The revisions that may still be the first bad one, newest first."""

    def parent(self, revision: str) -> str: ...

    def lineage(self) -> list[str]:
        """`bad`, and then each earlier revision. Of a merge, it follows the first parent."""

    def fetch(self, revision: str, home: Path) -> tuple[str, Revision]:
        """Put the revision's code in `folder(home)`. Returns the target's name and how to import it."""

    def folder(self, home: Path) -> Path: ...

    def title(self, revision: str) -> str: ...

    def details(self, revision: str) -> str:
        """What the revision changed."""


class Checkouts:
    """Fetches and builds each revision once, in a folder of its own, so no build product reaches the next.

    `setup` is a shell command that builds a revision. It runs with `environment` activated, if there is one.
    """

    def __init__(
        self,
        history: History,
        scratch: Path,
        setup: str | None = None,
        environment: Environment | None = None,
    ) -> None:
        self.history, self._homes, self._setup = history, scratch / "revisions", setup
        self._variables = environment.variables() if environment else {}
        self._built: dict[str, tuple[str, Revision]] = {}

    def start(self, pool: Pool, revision: str, *, fresh: bool = False) -> Pool:
        """Switch `pool` to `revision`, in new processes if `fresh`. A failed build raises InvalidInput."""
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
                variables = self._variables | {"MOEHUNT_SITE": str(origin.site)}
                done = run(["sh", "-c", self._setup], self.history.folder(home), variables)
                if done.returncode:
                    raise InvalidInput(f"--setup exited with code {done.returncode}: {error_line(done)}")
            self._built[revision] = target, origin
        return self._built[revision]

    def keep_only(self, revisions: Collection[str]) -> None:
        """Delete the other checkouts, since a build or a release can take gigabytes."""
        for home in self._homes.glob("*"):
            if home.name not in revisions:
                self._built.pop(home.name, None)
                shutil.rmtree(home, ignore_errors=True)

    def relative_paths(self, text: str) -> str:
        """`text` with the scratch folders removed from its paths."""
        for home in self._homes.glob("*"):
            text = text.replace(f"{self.history.folder(home)}/", "")
        return text

    @contextmanager
    def at_end(self, end: Literal["good", "bad"]) -> Iterator[str]:
        """Yields the revision of --good or --bad. An end cannot be skipped, so errors there name the flag."""
        revision = self.history.good if end == "good" else self.history.bad
        try:
            yield revision
        except InvalidInput as error:
            reason = self.relative_paths(str(error))
            raise InvalidInput(f"at --{end} ({self.history.title(revision)}): {reason}") from error


def target_file(target: str, environment: Environment | None) -> Path | None:
    """A source file of `target` as it is installed in `environment`, found without importing it."""
    if target == "triton":
        spec = find_spec("moehunt.kernels.moe")
        return Path(str(spec.origin)).resolve() if spec else None
    place = target if target in ADAPTERS else split_name(target, must_exist=False)[0]
    if place.endswith(".py"):
        return Path(place).resolve()
    top, *inner = place.split(".")
    if (nearby := Path(top, *inner).resolve()).is_dir():
        return nearby / "__init__.py"
    if nearby.with_suffix(".py").exists():
        return nearby.with_suffix(".py")
    origin = query(environment, f"import importlib.util as u; print(u.find_spec({top!r}).origin or '')")
    return Path(origin).resolve() if origin else None


def query(environment: Environment | None, code: str) -> str:
    """What `code` prints in the target's `environment`, by default moehunt's own. Empty if it raises."""
    python = environment.interpreter if environment else sys.executable
    return run([python, "-P", "-c", code], Path.cwd()).stdout.rstrip("\n").rpartition("\n")[2]


def run(
    command: Sequence[str | Path], folder: Path, variables: Mapping[str, str] | None = None, stdin: str = ""
) -> CompletedProcess[str]:
    """Run `command` in `folder`, with extra `variables`. An interrupt kills it and all that it started."""
    inherited = {name: value for name, value in os.environ.items() if name not in _GIT_LOCATIONS}
    with Popen(
        command,
        cwd=folder,
        env=inherited | dict(variables or {}),
        stdin=PIPE,
        stdout=PIPE,
        stderr=PIPE,
        encoding="utf-8",
        errors="surrogateescape",
        start_new_session=True,
    ) as process:
        try:
            out, err = process.communicate(stdin)
        except BaseException:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            raise
    return CompletedProcess(command, process.returncode, out, err)


def error_line(done: CompletedProcess[str]) -> str:
    lines = (done.stderr.strip() or done.stdout.strip()).splitlines()
    errors = [line for line in lines if line.lower().startswith(("fatal:", "error:"))]
    return (errors or lines or ["it printed nothing"])[-1].strip()
