"""The guides, done as they are written: their files are saved, and their commands run."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[1] / "docs"
GIT = {f"GIT_{role}_{what}": "test" for role in ("AUTHOR", "COMMITTER") for what in ("NAME", "EMAIL")}


def shell(folder, command):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    environment |= GIT | {"GIT_CONFIG_GLOBAL": os.devnull}
    environment["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), environment["PATH"]])
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "timeout": 600}
    return subprocess.run(command, shell=True, cwd=folder, env=environment, check=False, **options)


def follow(page, folder):
    """Returns the last command's result."""
    for language, block in re.findall(r"^```(\w+)\n(.*?)^```", (DOCS / page).read_text(), re.M | re.S):
        if language != "console":
            # One worker is all that differs from the page: the suite's other tests have the other cores.
            (folder / block.split()[1]).write_text(block + "workers = 1\n" * (language == "toml"))
            continue
        for command, *shown in (each.splitlines() for each in re.split(r"^\$ ", block, flags=re.M)[1:]):
            done = shell(folder, command)
            assert done.returncode == command.startswith("pytest"), done.stdout
            assert "\x1b" not in done.stdout
            for line in shown:
                assert re.search(".*".join(map(re.escape, line.split("…"))), done.stdout), (line, done.stdout)
    return done


@pytest.mark.slow
def test_the_page_leads_from_the_first_hunt_to_the_planted_commit(tmp_path):
    folder = tmp_path / "my kernel é"
    folder.mkdir()
    done = follow("getting-started.md", folder)
    assert done.stdout.splitlines()[-1] == shell(folder, "git rev-parse HEAD~1").stdout.strip()


@pytest.mark.slow
def test_three_libraries_are_wrapped(tmp_path):
    (tmp_path / "pyproject.toml").write_text("[tool.moehunt]\nworkers = 1\n")
    assert "jax_layer.py:layer: nothing found" in follow("wrapping.md", tmp_path).stdout


def test_each_librarys_glue_has_at_most_five_lines():
    files = re.findall(r"^```python\n# (\S+)\n(.*?)^```", (DOCS / "wrapping.md").read_text(), re.M | re.S)
    lines = {name: len(list(filter(None, code.splitlines()))) for name, code in files}
    del lines["their_layer.py"]
    assert (len(lines), max(lines.values())) == (3, 5)
