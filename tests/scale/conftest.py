"""A target with a real bug, which can be caught in the middle of a call and then killed."""

import time

import pytest
from support import edited

# The first call after a trap is set says which process it is in, and waits there.
TRAP = """import os, pathlib, time

def wait_if_trapped():
    pathlib.Path({folder!r}, "ran from").write_text(__file__)
    for name in ("trap", "trap " + os.environ.get("TEST_NODE", "")):
        try:
            pathlib.Path({folder!r}, name).rename(pathlib.Path({folder!r}, f"caught {{os.getpid()}}"))
        except FileNotFoundError:
            continue
        time.sleep(600)
"""
FIRST_LINES = """    __import__("trap").wait_if_trapped()
    if len(hidden_states) == 300:
        __import__("ctypes").string_at(8)
"""
START = "    return like_a_kernel("


class Trapped:
    """`minimal` in kernel.py, which crashes on 300 tokens."""

    def __init__(self, folder):
        self.folder, self.code = folder, folder / "my code é"
        self.code.mkdir()
        (self.code / "trap.py").write_text(TRAP.format(folder=str(folder)))
        (self.code / "kernel.py").write_text(edited((START, FIRST_LINES + START)))
        self.target = f"{self.code / 'kernel.py'}:minimal"

    def set_trap(self, node=""):
        (self.folder / f"trap {node}".strip()).touch()

    def caught(self):
        """The pid of the worker that ran into the trap."""
        deadline = time.monotonic() + 240
        while not (mark := next(self.folder.glob("caught *"), None)):
            assert time.monotonic() < deadline
            time.sleep(0.1)
        mark.unlink()
        return int(mark.name.split()[1])


@pytest.fixture
def trapped(tmp_path):
    return Trapped(tmp_path)
