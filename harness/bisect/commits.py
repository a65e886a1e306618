"""A repository's commits, searched by git's own bisect.

It runs in a scratch repository that borrows the user's objects, so that even a kill leaves nothing in theirs.
"""

import shutil
from collections.abc import Mapping
from pathlib import Path

from moehunt.cases.errors import InvalidInput
from moehunt.harness.bisect.history import History, Mark
from moehunt.harness.bisect.layout import Layout
from moehunt.harness.bisect.programs import git, try_git
from moehunt.harness.jobs import Revision

_FETCHING = r"^(remote|submodule|lfs|filter|url|http|credential)\."  # for partial clones, LFS and submodules
_STAT = "--stat=100,60,20"  # columns, columns for a name, files


class Commits(History):
    noun = "commit"

    def __init__(self, target: str, repo: Path, good: str, bad: str, scratch: Path) -> None:
        self._repo, self._store = repo, scratch / "store"
        self.good, self.bad = self._resolve("--good", good), self._resolve("--bad", bad)
        if self.good == self.bad:
            raise InvalidInput(f"--good {good} and --bad {bad} are the same commit")
        if not try_git(repo, "merge-base", "--is-ancestor", self.bad, self.good).code:
            raise InvalidInput(f"--bad {bad} comes before --good {good}; are they swapped?")
        if try_git(repo, "merge-base", self.bad, self.good).code:
            raise InvalidInput(f"--good {good} and --bad {bad} share no history; is the clone shallow?")
        self._borrow()
        self._layout = Layout(target, repo, self._bad_has)

    def _resolve(self, option: str, name: str) -> str:
        ran = try_git(self._repo, "rev-parse", "--verify", "--quiet", "--end-of-options", name)
        if not ran.code:
            ran = try_git(self._repo, "rev-parse", "--verify", "--quiet", f"{ran.out.strip()}^{{commit}}")
        if ran.code or not ran.out.strip().isalnum():
            shallow = git(self._repo, "rev-parse", "--is-shallow-repository") == "true"
            hint = "; the clone is shallow, so try git fetch --unshallow" * shallow
            raise InvalidInput(f"{option} {name} names no commit in {self._repo}{hint}")
        return ran.out.strip()

    def _borrow(self) -> None:
        repo, store = self._repo, self._store
        hashes = git(repo, "rev-parse", "--show-object-format")
        git(store.parent, "init", "--quiet", "--bare", "--template=", f"--object-format={hashes}", store)
        objects, shallow = (
            repo / git(repo, "rev-parse", "--git-path", each) for each in ("objects", "shallow")
        )
        (store / "objects" / "info" / "alternates").write_bytes(bytes(objects) + b"\n")
        if shallow.exists():
            shutil.copyfile(shallow, store / "shallow")
        for setting in try_git(repo, "config", "--local", "-z", "--get-regexp", _FETCHING).out.split("\0")[
            :-1
        ]:
            key, has_value, value = setting.partition("\n")
            self._git("config", "--add", key, value if has_value else "true")
        tags = git(repo, "for-each-ref", "--format=create %(refname) %(objectname)", "refs/tags")
        # A build may take its version from the tags.
        self._git("update-ref", "--stdin", feed=tags and f"{tags}\n")
        self._git("update-ref", "--no-deref", "HEAD", self.bad)

    def _git(self, *arguments: str | Path, feed: str = "") -> str:
        return git(self._store, *arguments, feed=feed)

    def _bad_has(self, file: Path) -> bool:
        return bool(self._git("ls-tree", "--name-only", self.bad, "--", file.as_posix()))

    def next(self, marks: Mapping[str, Mark]) -> str | None:
        suspects = self.suspects(marks)
        if not suspects:  # git tries the commit at which the ends parted, and that was bad
            raise InvalidInput(
                "the commit at which --good and --bad parted is bad too, so --good's branch fixed it; "
                "name an older --good"
            )
        if all(each in marks for each in suspects):
            return None
        self._git("bisect", "start", "--no-checkout", suspects[0], *_marked(marks, "good"), "--")
        if skipped := _marked(marks, "skip"):
            self._git("bisect", "skip", *skipped)
        return self._git("rev-parse", "BISECT_HEAD")

    def suspects(self, marks: Mapping[str, Mark]) -> list[str]:
        start = _marked(marks, "bad")[-1]
        return self._git("rev-list", "--topo-order", start, "--not", *_marked(marks, "good"), "--").split()

    def before(self, revision: str) -> str:
        return self._git("rev-parse", f"{revision}^")

    def folder(self, home: Path) -> Path:
        return home / "tree" / self._repo.name  # the repository may itself be a package

    def fetch(self, revision: str, home: Path) -> tuple[str, Revision]:
        self._git("worktree", "add", "--quiet", "--force", "--detach", self.folder(home), revision)
        return self._layout.placed(home, self.folder(home))

    def title(self, revision: str) -> str:
        return self._log(revision, "--format=%h  %s")

    def details(self, revision: str) -> str:
        stat = self._git("diff", _STAT, self.before(revision), revision, "--")
        return f"{self._log(revision, '--format=%an, %as')}\n{stat}".rstrip()

    def _log(self, revision: str, style: str) -> str:
        return self._git("log", "-1", "--no-show-signature", style, revision, "--")


def _marked(marks: Mapping[str, Mark], mark: Mark) -> list[str]:
    return [revision for revision, each in marks.items() if each == mark]
