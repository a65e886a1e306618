"""A real git repository with a target in it."""

import itertools
import os
import subprocess

from support import edited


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
