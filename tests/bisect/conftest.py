"""Real git histories, and bisections of them that share two fork servers."""

import itertools
import os
import subprocess
import tempfile
from pathlib import Path

import pytest
from support import Ran, edited

from moehunt.harness.bisect.session import BisectOptions, bisect
from moehunt.harness.workers.pool import Pool


class Repo:
    """`kernel.py:moe` is the target, and gets its code from the package `layers`."""

    def __init__(self, folder):
        self.folder, self._numbers = folder, itertools.count()
        folder.mkdir()
        self.git("init", "--quiet", "--initial-branch=main")
        self.first = self.commit(
            "Start",
            {"kernel.py": "from layers.plain import minimal as moe\n", "layers/__init__.py": ""}
            | self.layer(),
        )

    @staticmethod
    def layer(*edits):
        return {"layers/plain.py": edited(*edits)}

    def git(self, *arguments):
        identity = ["-c", "user.name=Test", "-c", "user.email=test@example.invalid"]
        alone = os.environ | {"GIT_CONFIG_GLOBAL": os.devnull}
        return subprocess.run(
            ["git", *identity, *arguments],
            cwd=self.folder,
            env=alone,
            check=True,
            capture_output=True,
            text=True,
        ).stdout.strip()

    def write(self, files):
        for name, text in files.items():
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / name).write_text(text)

    def commit(self, subject, files=None):
        self.write(files or {})
        self.git("add", "--all")
        self.git("commit", "--quiet", "--allow-empty", "--message", subject)
        return self.git("rev-parse", "HEAD")

    def pad(self, count):
        return [self.commit(f"Change nothing, {next(self._numbers)}") for _ in range(count)]

    def contents(self):
        """Every byte, those under .git included."""
        return {path: path.is_file() and path.read_bytes() for path in self.folder.rglob("*")}


@pytest.fixture
def repo(tmp_path, monkeypatch):
    made = Repo(tmp_path / "project")
    monkeypatch.chdir(made.folder)
    return made


@pytest.fixture(scope="session")
def pools():
    with Pool(None, device="cpu", workers=1) as tested, Pool(None, device="cpu", workers=1) as good:
        yield tested, good


@pytest.fixture
def run_bisect(pools, capsys, tmp_path, monkeypatch):
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))

    def run(target="kernel.py:moe", **options):
        try:
            code = bisect(BisectOptions(target=target, **options), () if "python" in options else pools)
        finally:
            assert not list(scratch.iterdir())
        return Ran(code, *capsys.readouterr(), Path.cwd())

    return run


@pytest.fixture
def case_file(tmp_path):
    """A saved case with no recorded failure."""
    file = tmp_path / "case.json"
    file.write_text(
        '{"format": "moehunt-case", "version": 1, "case": {"tokens": 16, "experts": 4, "top_k": 2, '
        '"hidden": 32, "intermediate": 32, "dtype": "bf16", "routing": "given"}}'
    )
    return file
