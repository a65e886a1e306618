"""A package's published releases, each installed apart by pip, from wherever pip is set to look."""

import json
import re
import sys
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path

from moehunt.cases.errors import InvalidInput, unknown
from moehunt.harness.bisect.history import History, Mark
from moehunt.harness.bisect.layout import target_file
from moehunt.harness.bisect.programs import run
from moehunt.harness.jobs import Revision
from moehunt.harness.targets.resolve import split_name


class Releases(History):
    noun = "release"

    def __init__(self, target: str, package: str, good: str, bad: str | None, scratch: Path) -> None:
        if not re.fullmatch(r"[A-Za-z0-9][\w.-]*", package):
            raise InvalidInput(
                f"--package {package!r} is no package's name; give versions as --good and --bad"
            )
        split_name(target)
        self._target, self._package, self._scratch = target, package, scratch
        self._companions: dict[str, list[str]] = {}
        early = any(re.search(r"\d\.?(a|b|rc|dev)\d", each or "") for each in (good, bad))
        listing = self._pip(
            f"list the releases of {package}", "index", "versions", package, *["--pre"] * early
        )
        listed = re.search(r"^Available versions: (.*)", listing, re.MULTILINE)
        self._versions = listed[1].split(", ")[::-1] if listed else []
        self.good = self._resolve("--good", good)
        self.bad = self._resolve("--bad", bad or self._current())
        if self._versions.index(self.good) >= self._versions.index(self.bad):
            raise InvalidInput(f"--good {self.good} is not older than --bad {self.bad}")

    def _current(self) -> str:
        try:
            return metadata.version(self._package)
        except metadata.PackageNotFoundError:
            return self._versions[-1]

    def _resolve(self, option: str, version: str) -> str:
        bare = version.removeprefix("v")
        spellings = (bare, f"{bare}.0", bare.partition("+")[0])
        if found := next((each for each in spellings if each in self._versions), None):
            return found
        raise InvalidInput(f"{option}: {unknown(f'release of {self._package}', version, self._versions)}")

    def _pip(self, purpose: str, *arguments: str | Path) -> str:
        command = [sys.executable, "-P", "-m", "pip", "--disable-pip-version-check", "--no-input", *arguments]
        ran = run(command, Path.cwd(), variables={"TMPDIR": str(self._scratch)})
        if ran.code:
            raise InvalidInput(f"pip cannot {purpose}: {ran.complaint}")
        return ran.out

    def next(self, marks: Mapping[str, Mark]) -> str | None:
        suspects = self.suspects(marks)
        untried = [each for each in suspects if each not in marks]
        return min(untried, key=lambda each: abs(suspects.index(each) - len(suspects) / 2), default=None)

    def suspects(self, marks: Mapping[str, Mark]) -> list[str]:
        end = min(at for at, each in enumerate(self._versions) if marks.get(each) == "bad")
        start = max(at for at, each in enumerate(self._versions[:end]) if marks.get(each) == "good")
        return self._versions[start + 1 : end + 1][::-1]

    def before(self, revision: str) -> str:
        return self._versions[self._versions.index(revision) - 1]

    def folder(self, home: Path) -> Path:
        return home / "site"

    def fetch(self, revision: str, home: Path) -> tuple[str, Revision]:
        """Only what the environment lacks comes with it, so that as little as possible varies."""
        pin, report = f"{self._package}=={revision}", home / "plan.json"
        self._pip("install it", "install", "--dry-run", "--report", report, pin)
        planned = json.loads(report.read_bytes())["install"]
        companions = self._companions[revision] = [
            "{name}=={version}".format(**each["metadata"]) for each in planned if not each["requested"]
        ]
        site = self.folder(home)
        self._pip("install it", "install", "--no-deps", "--no-compile", "--target", site, pin, *companions)
        # The target may import the package only when it is called.
        return self._target, Revision(home=home, site=site, cwd=Path.cwd(), caller=target_file(self._target))

    def title(self, revision: str) -> str:
        return f"{self._package} {revision}"

    def details(self, revision: str) -> str:
        """A dependency that changed with it may be the real cause."""
        before = self.before(revision)
        ours, theirs = (self._companions.get(each, []) for each in (revision, before))
        if ours == theirs:
            return f"with the same dependencies as {before}"
        return "\n".join(
            f"{version} ran with {', '.join(pins) or 'the installed dependencies'}"
            for version, pins in ((before, theirs), (revision, ours))
        )
