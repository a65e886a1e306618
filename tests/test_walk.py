"""docs/getting-started.md, done as it is written: its files are saved, and its commands run."""

import os
import re
import subprocess
import sys
from pathlib import Path

PAGE = Path(__file__).parents[1] / "docs" / "getting-started.md"
GIT = {f"GIT_{role}_{what}": "test" for role in ("AUTHOR", "COMMITTER") for what in ("NAME", "EMAIL")}


def shell(folder, command):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    environment |= GIT | {"GIT_CONFIG_GLOBAL": os.devnull}
    environment["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), environment["PATH"]])
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "timeout": 600}
    return subprocess.run(command, shell=True, cwd=folder, env=environment, check=False, **options)


def test_the_page_leads_from_the_first_hunt_to_the_planted_commit(tmp_path):
    folder = tmp_path / "my kernel é"
    folder.mkdir()
    for language, block in re.findall(r"^```(\w+)\n(.*?)^```", PAGE.read_text(), re.M | re.S):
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
    assert done.stdout.splitlines()[-1] == shell(folder, "git rev-parse HEAD~1").stdout.strip()
