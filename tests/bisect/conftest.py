"""Real git histories, and bisections of them that share two fork servers."""

import tempfile
from pathlib import Path

import pytest
from histories.repo import Repo
from support import Ran

from moehunt.harness.bisect.session import BisectOptions, bisect
from moehunt.harness.workers.pool import Pool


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
def run_bisect(pools, capsys, tmp_path, monkeypatch, no_production_sizes):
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
