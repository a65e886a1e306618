"""A package's published releases, listed and installed with the user's pip configuration."""

import json
import re
import sys
from collections.abc import Mapping
from pathlib import Path

from moehunt.cases.errors import InvalidInput, unknown
from moehunt.harness.bisect.history import History, Mark, error_line, query, run, target_file
from moehunt.harness.jobs import Revision
from moehunt.harness.targets.resolve import split_name
from moehunt.harness.workers.environment import Environment


class Releases(History):
    """Each release goes into a scratch folder, built for `environment`, which itself stays unchanged."""

    noun = "release"

    def __init__(
        self,
        target: str,
        package: str,
        good: str,
        bad: str | None,
        scratch: Path,
        environment: Environment | None,
    ) -> None:
        if not re.fullmatch(r"[A-Za-z0-9][\w.-]*", package):
            raise InvalidInput(
                f"--package {package!r} is no package's name; give versions as --good and --bad"
            )
        split_name(target)
        self._target, self._package, self._scratch, self._environment = target, package, scratch, environment
        self._dependencies: dict[str, list[str]] = {}
        pre = ["--pre"] if re.search(r"\d\.?(a|b|rc|dev)\d", f"{good} {bad}") else []
        listing = self._pip(f"list the releases of {package}", "index", "versions", package, *pre)
        listed = re.search(r"^Available versions: (.*)", listing, re.MULTILINE)
        self._versions = listed[1].split(", ")[::-1] if listed else []
        self.good = good and self._resolve("--good", good)
        bad = bad or query(environment, f"import importlib.metadata as m; print(m.version({package!r}))")
        self.bad = self._resolve("--bad", bad or self._versions[-1])
        if good and self._versions.index(self.good) >= self._versions.index(self.bad):
            raise InvalidInput(f"--good {self.good} is not older than --bad {self.bad}")

    def _resolve(self, option: str, version: str) -> str:
        bare = version.removeprefix("v")
        for spelling in (bare, f"{bare}.0", bare.partition("+")[0]):
            if spelling in self._versions:
                return spelling
        raise InvalidInput(f"{option}: {unknown(f'release of {self._package}', version, self._versions)}")

    def _pip(self, purpose: str, *arguments: str | Path) -> str:
        python = ["--python", str(self._environment.interpreter)] if self._environment else []
        pip = [sys.executable, "-P", "-m", "pip", *python, "--disable-pip-version-check", "--no-input"]
        if (done := run([*pip, *arguments], Path.cwd(), {"TMPDIR": str(self._scratch)})).returncode:
            raise InvalidInput(f"pip cannot {purpose}: {error_line(done)}")
        return done.stdout

    def next(self, marks: Mapping[str, Mark]) -> str | None:
        suspects = self.suspects(marks)
        untried = [each for each in suspects if each not in marks]
        return min(untried, key=lambda each: abs(suspects.index(each) - len(suspects) / 2), default=None)

    def suspects(self, marks: Mapping[str, Mark]) -> list[str]:
        end = min(index for index, each in enumerate(self._versions) if marks.get(each) == "bad")
        start = max(index for index, each in enumerate(self._versions[:end]) if marks.get(each) == "good")
        return self._versions[start + 1 : end + 1][::-1]

    def parent(self, revision: str) -> str:
        return self._versions[self._versions.index(revision) - 1]

    def lineage(self) -> list[str]:
        return self._versions[self._versions.index(self.bad) :: -1]

    def folder(self, home: Path) -> Path:
        return home / "site"

    def fetch(self, revision: str, home: Path) -> tuple[str, Revision]:
        """Installs only the dependencies that the environment lacks, so that as little as possible varies."""
        pin, report, site = f"{self._package}=={revision}", home / "plan.json", self.folder(home)
        self._pip("install it", "install", "--dry-run", "--report", report, pin)
        planned = json.loads(report.read_bytes())["install"]
        missing = [
            "{name}=={version}".format(**each["metadata"]) for each in planned if not each["requested"]
        ]
        self._dependencies[revision] = missing
        self._pip("install it", "install", "--no-deps", "--no-compile", "--target", site, pin, *missing)
        caller = target_file(self._target, self._environment)  # it may import the package only when called
        return self._target, Revision(home=home, site=site, cwd=Path.cwd(), caller=caller)

    def title(self, revision: str) -> str:
        return f"{self._package} {revision}"

    def details(self, revision: str) -> str:
        """Whether the dependencies changed too, since one of them may be the real cause."""
        parent = self.parent(revision)
        before, after = (", ".join(self._dependencies.get(each, [])) for each in (parent, revision))
        if before == after:
            return f"with the same dependencies as {parent}"
        installed = "the installed dependencies"
        return f"{parent} ran with {before or installed}\n{revision} ran with {after or installed}"
