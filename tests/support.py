"""Running moehunt as a user does, and judging single cases in this process."""

import os
import signal
import subprocess
import sys
from contextlib import chdir, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from io import StringIO
from itertools import islice
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

from moehunt.cases.case import Case
from moehunt.cases.search.strategies import draw_partial_cases
from moehunt.cases.search.sweep import Sweep
from moehunt.harness import cli
from moehunt.harness.execute.builders import target_of
from moehunt.harness.execute.check import CaseRunner
from moehunt.harness.jobs import CheckJob, RoundingQuery
from moehunt.reports.records.run import load_run

TARGETS = Path(__file__).parent / "targets"
COMMAND = [sys.executable, "-m", "moehunt.harness"]
SMALL = Case(tokens=16, experts=4, top_k=2, hidden=32, intermediate=32)
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@dataclass
class Ran:
    code: int
    out: str
    err: str
    folder: Path

    @property
    def run(self):
        return load_run(self.folder / self.out.rpartition("report: ")[2].strip().removesuffix("report.html"))

    def is_one_line_error(self, *words):
        lines = self.err.splitlines()
        assert (self.code, len(lines)) == (2, 1), self
        assert all(word in lines[0] for word in words), self
        return True


def moehunt(folder, *arguments, env=None, new_process=False):
    """Runs a command line in `folder`. By default it runs in this process, which has already imported torch.

    `new_process` is for what only a real process shows, such as its imports or what its children print.
    `env` is the whole environment. It implies a new process, since libraries read theirs at import.
    """
    words = [str(each) for each in arguments]
    if new_process or env is not None:
        done = subprocess.run(
            [*COMMAND, *words], cwd=folder, env=env, capture_output=True, text=True, timeout=600
        )
        return Ran(done.returncode, done.stdout, done.stderr, Path(folder))
    with (
        chdir(folder),
        patch.dict(os.environ),
        patch.object(sys, "argv", ["moehunt", *words]),
        patch.object(sys, "path", list(sys.path)),
        redirect_stdout(StringIO()) as out,
        redirect_stderr(StringIO()) as err,
        pytest.raises(SystemExit) as raised,
    ):
        on_sigterm = signal.getsignal(signal.SIGTERM)
        try:
            cli.main()
        finally:
            signal.signal(signal.SIGTERM, on_sigterm)
    return Ran(raised.value.code or 0, out.getvalue(), err.getvalue(), Path(folder))


def edited(*edits, file="correct.py"):
    """The source of one of the test targets, with each (old, new) replaced wherever it occurs."""
    source = (TARGETS / file).read_text()
    for old, new in edits:
        assert old in source, old
        source = source.replace(old, new)
    return source


def write_target(folder, *edits, file="correct.py"):
    Path(folder, "kernel.py").write_text(edited(*edits, file=file))


def function(name, *edits, file="correct.py"):
    names = {}
    exec(compile(edited(*edits, file=file), "kernel.py", "exec"), names)
    return names[name]


class Judge:
    def __init__(self, target):
        entry = target_of(target, DEVICE)
        self.space, self._runner = entry.signature.space(), CaseRunner([entry], DEVICE)

    def __call__(self, case, **options):
        return self._runner.run(CheckJob(case, 0, **{"explain": True, "rounding": RoundingQuery()} | options))

    def cases(self, count, seed=0):
        """The sweep, then random cases, as a hunt draws them."""
        partial_cases = draw_partial_cases(self.space, seed)

        def stream():
            yield from Sweep(self.space, partial_cases, seed).round()
            yield from filter(None, map(self.space.nearest_valid, partial_cases))

        return islice(stream(), count)

    def first_failure(self, count):
        return next(filter(None, (self(case).failure for case in self.cases(count))), None)
