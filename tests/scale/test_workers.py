"""Workers on several GPUs, workers that are killed, and workers in the target's own environment."""

import multiprocessing
import os
import shlex
import subprocess
import sys
import sysconfig
import threading
import time
import venv
from collections import Counter
from importlib import metadata
from pathlib import Path
from unittest.mock import Mock

import psutil
import pytest
from support import SMALL, edited, moehunt

from moehunt.cases.errors import InvalidInput
from moehunt.harness.cli.common.running import running
from moehunt.harness.config.options import RunOptions
from moehunt.harness.execute import compile_lock
from moehunt.harness.hunt.baseline import Baseline
from moehunt.harness.hunt.engine import Limits
from moehunt.harness.hunt.tasks import Task
from moehunt.harness.jobs import CheckJob, InternalError, TargetInfo, Verdict, device_of
from moehunt.harness.workers import cores, environment, pool
from moehunt.harness.workers.environment import find_environment
from moehunt.harness.workers.pool import Pool
from moehunt.harness.workers.roster import Roster
from moehunt.harness.workers.worker import WorkerLost
from moehunt.reports.records.findings import Failure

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
def test_workers_are_spread_over_the_gpus(asked, gpus, devices):
    assert Counter(device_of(index, asked, gpus) for index in range(7)) == devices


class FakeWorker:
    """A worker of a machine with several GPUs of 100 bytes."""

    machine, history, gpus = "", (), ("H100",) * 4

    def __init__(self, device="auto", threads=1, *, index, environment=None, target=""):
        self.device, self.gpu = (
            device_of(index, device, len(self.gpus)),
            self.gpus[index % len(self.gpus)],
        )

    def start(self):
        return TargetInfo((), self.device, {"gpu": self.gpu, "gpus": str(len(self.gpus))}, 100, False)

    def run(self, request, timeout, *, fresh=False):
        return Verdict("refused", refusal=self.device)

    def kill(self):
        pass

    close = kill


def test_by_default_every_gpu_like_the_first_gets_work(monkeypatch):
    monkeypatch.setattr(pool, "Worker", FakeWorker)
    monkeypatch.setattr(cores, "usable_cores", lambda: 2)
    monkeypatch.setattr(FakeWorker, "gpus", ("H100", "T4", "H100", "H100"))
    with Pool("triton") as workers:
        devices = {workers.submit(CheckJob(CASE, 0)).result().verdict.refusal for _ in range(8)}
        assert devices == {"cuda:0", "cuda:2", "cuda:3"}
        assert workers.notes == ["1 worker left out: its gpu is T4, and the first one's H100"]


def test_the_wait_for_a_deadlock_does_not_count_as_a_long_call(monkeypatch):
    deadlock, timeouts = Failure(check="hang", kind="deadlock", summary="no answer"), []
    answers = iter([Verdict("passed", seconds=0.25), *[Verdict("failed", deadlock, seconds=30)] * 2])
    monkeypatch.setattr(
        FakeWorker, "run", lambda _, job, timeout, fresh: timeouts.append(timeout) or next(answers)
    )
    monkeypatch.setattr(pool, "Worker", FakeWorker)
    with Pool("triton", workers=1, timeout=30) as workers:
        for _ in range(3):
            workers.submit(CheckJob(CASE, 0)).result()
    assert timeouts == [30, 30, 5]


@pytest.mark.parametrize(
    ("target", "seconds"), [("triton", 180), ("mine:f", 180), ("transformers-ranks", 30)]
)
def test_a_gpu_waits_longer_only_for_a_target_that_may_compile(monkeypatch, target, seconds):
    monkeypatch.setattr(pool, "Worker", FakeWorker)
    with Pool(target, workers=1) as workers:
        assert workers.timeout == seconds


@pytest.mark.parametrize(("gpus", "size"), [(1, 4), (2, 1)])
def test_on_a_gpu_only_one_worker_keeps_groups_of_more_than_two(monkeypatch, gpus, size):
    info = TargetInfo((Mock(has_group=True),), "cuda", {"gpus": str(gpus)}, 2**40, False)
    monkeypatch.setattr(pool, "Worker", FakeWorker)
    monkeypatch.setattr(cores, "usable_cores", lambda: 16)
    monkeypatch.setattr(FakeWorker, "start", lambda _: info)
    all_busy, sizes = threading.Barrier(size), {}

    def run(worker, job, timeout, fresh):
        sizes.setdefault(worker, set()).add(job.case.ep_size)
        if job.case.ep_size == 2:
            all_busy.wait(60)
        return Verdict("passed")

    monkeypatch.setattr(FakeWorker, "run", run)
    with Pool("triton-ranks") as workers:
        cases = [CASE.replace(ep_size=each, rank_tokens="equal") for each in (2,) * size + (3, 4, 8) * 4]
        for future in [workers.submit(CheckJob(each, 0)) for each in cases[:size]]:
            future.result()
        for future in [workers.submit(CheckJob(each, 0)) for each in cases[size:]]:
            future.result()
    assert sorted(sizes.values(), key=len) == [{2}] * (size - 1) + [{2, 3, 4, 8}]


def test_a_caller_that_waits_for_the_first_worker_is_not_overtaken():
    roster, order = Roster([FakeWorker(index=index) for index in (0, 1)]), []
    roster.switch_to("triton", None)
    roster.limit = 2

    def take(name):
        with roster.taken(first=True):
            order.append(name)

    waiting = threading.Thread(target=take, args=["earlier"])
    with roster.taken(first=True):
        waiting.start()
        while not roster._changed._waiters:
            time.sleep(0.001)
    take("later")
    waiting.join()
    assert order == ["earlier", "later"]


@pytest.mark.parametrize("stores", [True, False])
def test_a_kernel_that_another_process_is_compiling_is_waited_for(tmp_path, monkeypatch, stores):
    """If that compiler raises, the waiting process is left to compile."""
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    processes = multiprocessing.get_context("fork")
    waiting, found = processes.Event(), processes.SimpleQueue()
    monkeypatch.setattr(compile_lock, "_LONGEST_WAIT", 600)
    monkeypatch.setattr(compile_lock, "time", Mock(monotonic=time.monotonic, sleep=lambda _: waiting.set()))
    compiling = compile_lock.LockingCache("key")
    assert compiling.get_group("kernel") is None
    other = processes.Process(target=lambda: found.put(compile_lock.LockingCache("key").get_group("kernel")))
    other.start()
    assert waiting.wait(60)
    group = {"binary": compiling.put(b"", "binary")} if stores else None
    if group:
        compiling.put_group("kernel", group)
    del compiling
    assert found.get() == group
    other.join()


def test_large_cases_take_turns_only_on_the_same_gpu():
    roster = Roster([FakeWorker(index=index) for index in (0, 1, 4)])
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

    monkeypatch.setattr(pool, "Worker", FakeWorker)
    with Pool("triton", workers=2) as workers, pytest.raises((InternalError, InvalidInput), match=words):
        for name in failing:
            monkeypatch.setattr(FakeWorker, name, die)
        workers.submit(CheckJob(CASE, 0)).result()


START = "    return like_a_kernel("
# A helper that keeps the worker's connection open, and says which process it is.
FORK_A_HELPER = """    import os, pathlib, time
    if (helper := os.fork()) == 0:
        time.sleep(600)
    pathlib.Path("pids.new").write_text(f"{os.getppid()} {os.getpid()} {helper}")
    os.rename("pids.new", "pids")
"""


def wait_until(condition):
    deadline = time.monotonic() + 240
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_gone(pid):
    try:
        return psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_crash_is_seen_while_a_forked_helper_holds_the_connection(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    crash = '    __import__("ctypes").string_at(8)\n'
    Path("kernel.py").write_text(edited((START, FORK_A_HELPER + crash + START)))
    with Pool("kernel.py:minimal", device="cpu", workers=1, timeout=200) as workers:
        assert "SIGSEGV" in workers.submit(CheckJob(CASE, 0)).result().verdict.failure.summary
        wait_until(lambda: is_gone(Path("pids").read_text().split()[2]))


def test_no_process_outlives_a_parent_that_is_killed(tmp_path):
    (tmp_path / "kernel.py").write_text(edited((START, FORK_A_HELPER + "    time.sleep(600)\n" + START)))
    hunt = ["-m", "moehunt.harness", "hunt", "kernel.py:minimal", "--workers", "1", "--device", "cpu"]
    with subprocess.Popen([sys.executable, *hunt], cwd=tmp_path) as parent:
        try:
            wait_until((tmp_path / "pids").exists)
        finally:
            parent.kill()
    wait_until(lambda: all(map(is_gone, (tmp_path / "pids").read_text().split())))


def test_pools_share_a_fork_server_unless_its_imports_could_differ(tmp_path, monkeypatch):
    report = """    import os, beside
    print("from", os.getpid())
    raise NotImplementedError(f"{os.getppid()} {beside.NAME} {os.environ['NAME']} {os.getcwd()}")
"""

    def servers_of(name, *more_modules):
        (folder := tmp_path / name / "path").mkdir(parents=True)
        for module in ("beside", *more_modules):
            (folder / f"{module}.py").write_text(f"NAME = {name!r}")
        monkeypatch.chdir(folder.parent)
        monkeypatch.setenv("PYTHONPATH", "path", prepend=os.pathsep)
        monkeypatch.setenv("NAME", name)
        Path("kernel.py").write_text(edited((START, report + START)))
        with Pool("kernel.py:minimal", device="cpu", workers=2) as workers:
            monkeypatch.setenv("NAME", "too late")
            said = [workers.submit(CheckJob(CASE, 0), after=()).result().verdict.refusal for _ in range(4)]
            assert len(set(workers.printed().splitlines())) == 2  # a log for each worker
        assert {each.partition(" ")[2] for each in said} == {f"{name} {name} {folder.parent}"}
        return {each.partition(" ")[0] for each in said}

    first = servers_of("first")
    assert len(first) == 1
    assert servers_of("second") == first
    with monkeypatch.context() as changed:
        changed.setenv("TRITON_F32_DEFAULT", "ieee")
        assert servers_of("variable") != first
    assert servers_of("shadow", "sitecustomize") != first


COUNTING = """from dataclasses import dataclass
from moehunt.harness.jobs import Job

@dataclass(frozen=True)
class AddJob(Job[int]):
    handler = "counting_jobs:Total.add"
    number: int

class Total:
    def __init__(self, context):
        self.total, self.context = 0, context

    def add(self, job):
        self.context.on_stage("adding")
        self.total += job.number or __import__("os").abort()
        self.context.on_stage(None)
        return self.total
"""


def test_a_new_job_names_its_handler_which_keeps_state_on_a_reserved_worker(tmp_path, monkeypatch):
    (tmp_path / "counting_jobs.py").write_text(COUNTING)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    from counting_jobs import AddJob

    with Pool("torch", device="cpu", workers=2) as workers, workers.reserve() as worker:
        first, second, crash, restarted = (worker.run(AddJob(each), 60) for each in (1, 2, 0, 5))
    assert (first, second, restarted) == (1, 3, 5)
    assert (crash.stage, crash.summary) == ("adding", "the process was killed by SIGABRT")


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
    options = "--shape", "4x2x32x32", "--tokens", "1", "--device", "cpu"
    assert moehunt(trapped.folder, "bench", trapped.target, *options).code == 2  # no `their_library` here
    ran = moehunt(trapped.folder, "bench", trapped.target, *options, "--python", python)
    assert (ran.code, [each.outcome for each in ran.run.timings]) == (0, ["timed"]), ran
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
    cached = tmp_path / "moehunt" / "cpython-399"
    with pytest.raises(InvalidInput, match=f"install --python-version 3.99 --target {cached} .* msgspec$"):
        find_environment(python)
    (cached / "msgspec").mkdir(parents=True)
    assert find_environment(python).libraries["msgspec"] == str(cached)
