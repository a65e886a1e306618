"""A repository's commits, chosen by `git bisect`, and where the target lies in a checkout of each."""

import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from subprocess import CompletedProcess

from moehunt.cases.errors import InvalidInput
from moehunt.harness.bisect.history import History, Mark, error_line, run, target_file
from moehunt.harness.jobs import Revision
from moehunt.harness.targets.resolve import ADAPTERS, split_name
from moehunt.harness.workers.environment import Environment

_GIT_SETTINGS = ("core.hooksPath=/dev/null", "core.fsmonitor=false", "gc.auto=0", "color.ui=never")
_FETCH_SETTINGS = r"^(remote|submodule|lfs|filter|url|http|credential)\."  # partial clones, LFS, submodules
_STAT = "--stat=100,60,20"  # columns, columns for a name, files
_SOURCE_FOLDERS = ("", "src", "python", "lib")
_BUILT_IN = Path("kernels", "moe.py")  # marks a clone of moehunt
_RENAMED = "moehunt_revision"
_FORMER_ADAPTER = "moehunt.harness.adapters.builtin:ENTRIES"  # before each adapter had a folder


def repository(
    target: str,
    named: Path | None,
    environment: Environment | None = None,
    advice: str = "name one with --repo, or a --package",
) -> Path:
    """The top of the working tree: that of `named`, or that which holds `target` in `environment`."""
    if named is not None:
        if not named.is_dir():
            raise InvalidInput(f"--repo {named}: no such folder")
        if (done := _try_git(named, "rev-parse", "--show-toplevel")).returncode:
            raise InvalidInput(f"--repo {named} is no git checkout: {error_line(done)}")
        return Path(done.stdout.rstrip("\n")).resolve()
    here, file = _top(Path.cwd()), target_file(target, environment)
    if target == "triton" and here and (here / _BUILT_IN).exists():
        return here
    holder = _top(file.parent) if file and "site-packages" not in file.parts else None
    if (repo := holder or here) is None:
        raise InvalidInput(f"no git repository holds {target}; {advice}")
    return repo


class Commits(History):
    """Works in a scratch repository that borrows the objects of `repo`, and never writes to `repo`."""

    noun = "commit"

    def __init__(
        self, target: str, repo: Path, good: str, bad: str, scratch: Path, bad_flag: str = "--bad"
    ) -> None:
        self._target, self._repo, self._store = target, repo, scratch / "store"
        self.good, self.bad = good and self._resolve("--good", good), self._resolve(bad_flag, bad)
        if self.good == self.bad:
            raise InvalidInput(f"--good {good} and --bad {bad} are the same commit")
        if good and not _try_git(repo, "merge-base", "--is-ancestor", self.bad, self.good).returncode:
            raise InvalidInput(f"--bad {bad} comes before --good {good}; are they swapped?")
        if good and _try_git(repo, "merge-base", self.bad, self.good).returncode:
            raise InvalidInput(f"--good {good} and --bad {bad} share no history; is the clone shallow?")
        self._create_store()
        self._is_built_in = target == "triton" and self._is_committed(repo / _BUILT_IN)
        # A target's file that --bad lacks is a wrapper: it is used as it is, and imports each commit's code.
        self._file: Path | None = None
        self._wrapper: Path | None = None
        place, self._attribute = split_name(target, must_exist=False)
        if place.endswith(".py"):
            files = [Path(place).resolve(), (repo / place).resolve()]
            self._file = next(filter(self._is_committed, files), None)
            if self._file is None:
                self._wrapper = next(filter(Path.is_file, files), None)
                if self._wrapper is None:
                    raise InvalidInput(f"target {target}: there is no file {place}, here or at {bad_flag}")
                self._target = f"{self._wrapper}:{self._attribute}"
        elif target not in ADAPTERS and (file := Path(f"{place}.py").resolve()).is_file():
            self._wrapper = None if self._is_committed(file) else file

    def _resolve(self, option: str, name: str) -> str:
        done = _try_git(self._repo, "rev-parse", "--verify", "--quiet", "--end-of-options", name)
        if not done.returncode:
            done = _try_git(
                self._repo, "rev-parse", "--verify", "--quiet", f"{done.stdout.strip()}^{{commit}}"
            )
        if done.returncode or not done.stdout.strip().isalnum():
            is_shallow = _git(self._repo, "rev-parse", "--is-shallow-repository") == "true"
            hint = "; the clone is shallow, so try git fetch --unshallow" if is_shallow else ""
            raise InvalidInput(f"{option} {name} names no commit in {self._repo}{hint}")
        return done.stdout.strip()

    def _create_store(self) -> None:
        repo, store = self._repo, self._store
        hashes = _git(repo, "rev-parse", "--show-object-format")
        _git(store.parent, "init", "--quiet", "--bare", "--template=", f"--object-format={hashes}", store)
        objects = repo / _git(repo, "rev-parse", "--git-path", "objects")
        (store / "objects" / "info" / "alternates").write_bytes(bytes(objects) + b"\n")
        if (shallow := repo / _git(repo, "rev-parse", "--git-path", "shallow")).exists():
            shutil.copyfile(shallow, store / "shallow")
        settings = _try_git(repo, "config", "--local", "-z", "--get-regexp", _FETCH_SETTINGS).stdout
        for setting in settings.split("\0")[:-1]:
            key, has_value, value = setting.partition("\n")
            _git(store, "config", "--add", key, value if has_value else "true")
        tags = _git(repo, "for-each-ref", "--format=create %(refname) %(objectname)", "refs/tags")
        _git(store, "update-ref", "--stdin", stdin=tags and f"{tags}\n")  # a build may read its version there
        _git(store, "update-ref", "--no-deref", "HEAD", self.bad)

    def _is_committed(self, file: Path) -> bool:
        if not file.is_relative_to(self._repo):
            return False
        return bool(_git(self._store, "ls-tree", "--name-only", self.bad, "--", file.relative_to(self._repo)))

    def next(self, marks: Mapping[str, Mark]) -> str | None:
        suspects = self.suspects(marks)
        if not suspects:
            raise InvalidInput(
                "the merge base of --good and --bad is bad too, so --good's branch fixed it; "
                "name an older --good"
            )
        if all(each in marks for each in suspects):
            return None
        _git(self._store, "bisect", "start", "--no-checkout", suspects[0], *_marked(marks, "good"), "--")
        if skipped := _marked(marks, "skip"):
            _git(self._store, "bisect", "skip", *skipped)
        return _git(self._store, "rev-parse", "BISECT_HEAD")

    def suspects(self, marks: Mapping[str, Mark]) -> list[str]:
        bad, good = _marked(marks, "bad")[-1], _marked(marks, "good")
        return _git(self._store, "rev-list", "--topo-order", bad, "--not", *good, "--").split()

    def is_checked_out(self, revision: str) -> bool:
        """Whether each tracked file of the user's working tree is as in `revision`."""
        changed = _try_git(self._repo, "--no-optional-locks", "status", "--porcelain", "--untracked-files=no")
        trees = _try_git(self._repo, "rev-parse", "HEAD^{tree}", f"{revision}^{{tree}}")
        return (
            not (changed.returncode or changed.stdout or trees.returncode)
            and len(set(trees.stdout.split())) == 1
        )

    def parent(self, revision: str) -> str:
        return _git(self._store, "rev-parse", f"{revision}^")

    def lineage(self) -> list[str]:
        return _git(self._store, "rev-list", "--first-parent", self.bad, "--").split()

    def folder(self, home: Path) -> Path:
        return home / "tree" / (_RENAMED if self._is_built_in else self._repo.name)  # it may be a package

    def fetch(self, revision: str, home: Path) -> tuple[str, Revision]:
        checkout, site = self.folder(home), home / "site"
        _git(self._store, "worktree", "add", "--quiet", "--force", "--detach", checkout, revision)
        if self._is_built_in:
            return _rename_moehunt(checkout), Revision(
                home=home, site=site, cwd=home, roots=(checkout.parent,)
            )

        def in_checkout(path: Path) -> Path:
            return checkout / path.relative_to(self._repo) if path.is_relative_to(self._repo) else path

        cwd, roots = in_checkout(Path.cwd()), [checkout / each for each in _SOURCE_FOLDERS]
        if self._wrapper and self._wrapper.is_relative_to(self._repo):
            roots.insert(0, in_checkout(self._wrapper.parent))
        origin = Revision(
            home=home,
            site=site,
            cwd=cwd if cwd.is_dir() else checkout,
            roots=tuple(dict.fromkeys(root for root in roots if not (root / "__init__.py").exists())),
            moves={self._repo: checkout},
            caller=self._wrapper,
        )
        return (f"{in_checkout(self._file)}:{self._attribute}" if self._file else self._target), origin

    def title(self, revision: str) -> str:
        return self._log(revision, "--format=%h  %s")

    def details(self, revision: str) -> str:
        stat = _git(self._store, "diff", _STAT, self.parent(revision), revision, "--")
        return f"{self._log(revision, '--format=%an, %as')}\n{stat}".rstrip()

    def _log(self, revision: str, style: str) -> str:
        return _git(self._store, "log", "-1", "--no-show-signature", style, revision, "--")


def _rename_moehunt(checkout: Path) -> str:
    """Make a checkout of moehunt importable beside the installed one, and return the name of its target.

    Its kernels then run with its own `cases` and its own adapter, whatever has been moved or renamed since.
    """
    for file in checkout.rglob("*.py"):
        if not file.is_symlink():  # a link may lead out of the checkout
            file.write_bytes(
                re.sub(rb"(?m)^( *from) moehunt\b", rb"\1 " + _RENAMED.encode(), file.read_bytes())
            )
    module = Path(*split_name("triton")[0].split(".")[1:]).with_suffix(".py")
    adapter = ADAPTERS["triton"] if (checkout / module).exists() else _FORMER_ADAPTER
    return adapter.replace("moehunt", _RENAMED, 1)


def _marked(marks: Mapping[str, Mark], mark: Mark) -> list[str]:
    return [revision for revision, each in marks.items() if each == mark]


def _top(folder: Path) -> Path | None:
    done = _try_git(next(filter(Path.is_dir, (folder, *folder.parents))), "rev-parse", "--show-toplevel")
    return None if done.returncode else Path(done.stdout.rstrip("\n")).resolve()


def _try_git(folder: Path, *arguments: str | Path, stdin: str = "") -> CompletedProcess[str]:
    settings = [word for each in _GIT_SETTINGS for word in ("-c", each)]
    return run(["git", *settings, *arguments], folder, stdin=stdin)


def _git(folder: Path, *arguments: str | Path, stdin: str = "") -> str:
    if (done := _try_git(folder, *arguments, stdin=stdin)).returncode:
        raise InvalidInput(f"git {arguments[0]} failed: {error_line(done)}")
    return done.stdout.rstrip("\n")
