"""Workers on several GPUs, workers that are killed, and workers in the target's own environment."""

import shlex
import sys
import sysconfig
import threading
import venv
from collections import Counter
from importlib import metadata
from pathlib import Path

import psutil
import pytest
from support import SMALL

from moehunt.cases.errors import InvalidInput
from moehunt.harness.cli.running import running
from moehunt.harness.config.options import RunOptions
from moehunt.harness.hunt.baseline import Baseline
from moehunt.harness.hunt.engine import Limits
from moehunt.harness.hunt.tasks import Task
from moehunt.harness.jobs import CheckJob, InternalError, TargetInfo, Verdict
from moehunt.harness.workers import cores, environment, pool
from moehunt.harness.workers.environment import find_environment
from moehunt.harness.workers.pool import Pool
from moehunt.harness.workers.roster import Roster
from moehunt.harness.workers.worker import WorkerLost

CASE = SMALL.replace(routing="given")


@pytest.mark.parametrize(
    ("asked", "gpus", "devices"),
    [
        ("auto", 0, {"cpu": 7}),
        ("auto", 1, {"cuda": 7}),
        ("auto", 3, {"cuda:0": 3, "cuda:1": 2, "cuda:2": 2}),
        ("cuda", 2, {"cuda:0": 4, "cuda:1": 3}),
        ("cuda:1", 4, {"cuda:1": 7}),
        ("cpu", 4, {"cpu": 7}),
    ],
)
def test_workers_are_dealt_out_to_the_gpus(asked, gpus, devices):
    assert Counter(cores.device_of(seat, asked, gpus) for seat in range(7)) == devices


class OnPaper:
    """A worker of a machine with several GPUs of 100 bytes."""

    machine, history, cards = "", (), ("H100",) * 4

    def __init__(self, device="auto", threads=1, *, seat, environment=None):
        self.device, self.card = (
            cores.device_of(seat, device, len(self.cards)),
            self.cards[seat % len(self.cards)],
        )

    def start(self):
        return TargetInfo((), self.device, {"gpu": self.card, "gpus": str(len(self.cards))}, 100, False)

    def run(self, request, timeout, *, fresh=False):
        return Verdict("refused", refusal=self.device)

    def kill(self):
        pass

    close = kill


def test_by_default_every_gpu_like_the_first_gets_work(monkeypatch):
    monkeypatch.setattr(pool, "Worker", OnPaper)
    monkeypatch.setattr(cores, "usable_cores", lambda: 2)
    monkeypatch.setattr(OnPaper, "cards", ("H100", "T4", "H100", "H100"))
    with Pool("triton") as workers:
        devices = {workers.submit(CheckJob(CASE, 0)).result().verdict.refusal for _ in range(8)}
        assert devices == {"cuda:0", "cuda:2", "cuda:3"}
        assert workers.notes == ["1 worker left out: its gpu is T4, and the first one's H100"]


def test_large_cases_take_turns_only_on_the_same_gpu():
    roster = Roster([OnPaper(seat=seat) for seat in (0, 1, 4)])
    roster.switch_to("triton", None)
    first, elsewhere, beside = roster.workers
    began = {elsewhere: threading.Event(), beside: threading.Event()}

    def run(worker):
        with roster.memory(worker, 30):
            began[worker].set()

    with roster.memory(first, 30):
        for worker in began:
            threading.Thread(target=run, args=[worker], daemon=True).start()
        assert began[elsewhere].wait(60)
        assert not began[beside].wait(0.1)
    assert began[beside].wait(60)
    roster.close()


@pytest.mark.parametrize(
    ("failing", "words"), [(["run"], "gone, each time on"), (["run", "start"], "no worker")]
)
def test_workers_that_keep_dying_end_the_run(monkeypatch, failing, words):
    def die(*arguments, **options):
        raise WorkerLost("gone")

    monkeypatch.setattr(pool, "Worker", OnPaper)
    with Pool("triton", workers=2) as workers, pytest.raises((InternalError, InvalidInput), match=words):
        for name in failing:
            monkeypatch.setattr(OnPaper, name, die)
        workers.submit(CheckJob(CASE, 0)).result()


def new_environment(folder, *borrowed):
    """A real venv, which sees these distributions of ours and no others."""
    venv.create(folder, symlinks=True)
    site = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    for distribution in map(metadata.distribution, borrowed):
        for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (site / top).exists():
                (site / top).symlink_to(distribution.locate_file(top))
    return site


def test_a_target_runs_in_its_own_environment_and_outlives_kills(trapped):
    cuda = [each.name for each in metadata.distributions() if each.name.startswith(("nvidia", "cuda"))]
    torch = ("torch", "typing_extensions", "sympy", "mpmath", "networkx", "filelock", "numpy", *cuda)
    site = new_environment(python := trapped.folder / "their env", *torch)
    (site / "their_library.py").write_text(
        "import importlib.util, msgspec, numpy\n"
        f"assert numpy.__file__.startswith({str(site)!r})\n"
        f"assert not msgspec.__file__.startswith({str(site)!r})\n"
        "assert not importlib.util.find_spec('pandas') and not importlib.util.find_spec('triton')\n"
    )
    with (trapped.code / "kernel.py").open("a") as kernel:
        kernel.write("import their_library\n")
    before = sorted(site.glob("[!_]*"))
    setup = RunOptions(
        target=trapped.target, device="cpu", workers=1, python=python, out=trapped.folder / "run"
    )
    with running("hunt", setup, Baseline()) as engine:
        for kill in (psutil.Process.kill, psutil.Process.terminate, lambda worker: worker.parent().kill()):
            trapped.set_trap()
            future = engine.pool.submit(CheckJob(CASE, 0))
            kill(psutil.Process(trapped.caught()))
            assert future.result().verdict.outcome == "passed"
        engine.work([Task(0, CASE.replace(tokens=300))], Limits())
    (finding,) = engine.run.findings
    assert "SIGSEGV" in finding.failure.summary
    assert shlex.split(finding.replay)[-2:] == ["--python", str(python)]
    assert [note[:7] for note in engine.run.notes] == ["2 times", "1 time,"]
    assert sorted(site.glob("[!_]*")) == before


def test_an_environment_that_cannot_work_gets_the_next_step(tmp_path, monkeypatch):
    site = new_environment(python := tmp_path / "env")
    (tmp_path / "script").write_text("#!/bin/sh\necho no\n")
    (tmp_path / "script").chmod(0o755)
    for path, words in (
        (tmp_path / "nothing", "does not exist"),
        (tmp_path, "holds no bin/python"),
        (python / "pyvenv.cfg", "is no program"),
        (tmp_path / "script", "does not run as Python 3"),
        (python, "has no torch.*env/bin/python -m pip install torch"),
    ):
        with pytest.raises(InvalidInput, match=words):
            find_environment(path)
    (site / "torch.py").write_text("raise ImportError('libcuda is missing')")
    with pytest.raises(InvalidInput, match=r"no worker starts there \(ImportError: libcuda is missing"):
        Pool("triton", workers=1, python=python / "bin" / "python")

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(environment, "_probe", lambda *_: ([3, 99], "cpython-399", sys.prefix, ["msgspec"]))
    spares = tmp_path / "moehunt" / "cpython-399"
    with pytest.raises(InvalidInput, match=f"install --python-version 3.99 --target {spares} .* msgspec$"):
        find_environment(python)
    (spares / "msgspec").mkdir(parents=True)
    assert find_environment(python).libraries["msgspec"] == str(spares)
