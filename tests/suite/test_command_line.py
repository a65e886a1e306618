"""What every command shares: the help, and how an error is told."""

import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

from moehunt.harness import cli


@pytest.fixture
def moehunt(monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("signal.signal", lambda number, handler: None)

    def run(*words):
        monkeypatch.setattr(sys, "argv", ["moehunt", *words])
        with pytest.raises(SystemExit) as raised:
            cli.main()
        return raised.value.code, *capsys.readouterr()

    return run


def test_help_imports_no_commands_code():
    command = [sys.executable, "-X", "importtime", "-m", "moehunt.harness", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported and "Commands:" in done.stdout
    assert not imported & {"torch", "numpy", "rich", "hypothesis", "moehunt.harness.cli.hunt"}


def test_help_and_version_need_no_settings(moehunt):
    Path("pyproject.toml").write_text("[tool.moehunt")
    assert moehunt("hunt", "--help")[0] == 0
    assert moehunt("--version") == (0, f"moehunt {version('moehunt')}\n", "")


@pytest.mark.parametrize(
    ("words", "step"),
    [
        ("hunt --examples 0", "see `moehunt hunt --help`"),
        ("hunt --contract gone.json", "`moehunt fingerprint --pin` writes one"),
        ("hunt --known gone.json", "`moehunt accept` writes one"),
        ("accept . --reason why", "name a finding's"),
    ],
)
def test_an_error_is_one_line_with_the_next_step(moehunt, words, step):
    code, out, error = moehunt(*words.split())
    assert (code, out, error.count("\n")) == (2, "", 1) and step in error


def test_a_fault_of_ours_keeps_its_traceback_in_a_file(moehunt, monkeypatch, tmp_path):
    monkeypatch.setattr(cli, "run", lambda words: 1 / 0)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    code, _, error = moehunt("hunt")
    assert (code, error.count("\n")) == (2, 1)
    assert "ZeroDivisionError" in Path(error.partition("report it with ")[2].strip()).read_text()
