"""What every command shares: the help, and the form of an error."""

import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
from support import moehunt

from moehunt.harness import cli


def test_help_imports_no_commands_code():
    command = [sys.executable, "-X", "importtime", "-m", "moehunt.harness", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported and "Commands:" in done.stdout
    assert not imported & {"torch", "numpy", "rich", "hypothesis", "moehunt.harness.cli.hunt"}


def test_help_and_version_need_no_settings(tmp_path):
    (tmp_path / "pyproject.toml").write_text("[tool.moehunt")
    ran = moehunt(tmp_path, "hunt", "-h")
    assert (ran.code, ran.out.startswith("Usage: moehunt hunt "), "--examples" in ran.out) == (0, True, True)
    ran = moehunt(tmp_path, "--version")
    assert (ran.code, ran.out, ran.err) == (0, f"moehunt {version('moehunt')}\n", "")


@pytest.mark.parametrize(
    ("words", "step"),
    [
        ("hunt --examples 0", "see `moehunt hunt --help`"),
        ("hnut", "Did you mean 'hunt'? (see `moehunt --help`)"),
        ("hunt --contract gone.json", "`moehunt fingerprint --pin` writes one"),
        ("hunt --known gone.json", "`moehunt accept` writes one"),
        ("accept . --reason why", "from a finding's replay command"),
    ],
)
def test_an_error_is_one_line_with_the_next_step(tmp_path, words, step):
    ran = moehunt(tmp_path, *words.split())
    assert ran.is_one_line_error(step) and ran.out == ""


def test_an_internal_error_keeps_its_traceback_in_a_file(monkeypatch, tmp_path):
    monkeypatch.setattr(cli, "run", lambda words: 1 / 0)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    ran = moehunt(tmp_path, "hunt")
    assert ran.is_one_line_error("internal error")
    assert "ZeroDivisionError" in Path(ran.err.partition("report it with ")[2].strip()).read_text()
