"""`nox -s tests lint` anywhere, and `nox -s gpu` on a machine with a GPU."""

import json
import math
import shlex
import subprocess
import sys
import tempfile
import time
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, replace
from pathlib import Path

import nox

ROOT = Path(__file__).parent
SOURCE = ("cases", "harness", "kernels", "reference", "reports")
LOGS = Path(".moehunt", "logs")
PROCESSES_PER_CORE = 1.5  # a step's processes often wait: for the GPU, for a compiler, for its last case
WORKER_GIB, RANKS_GIB = 1.0, 22  # of GPU memory: a worker between cases, and a hunt on ranks at its peak
TILE_TESTS_GIB = 45  # in each process, with the float64 references of 8,192 tokens
ADAPTER_TIME = "3m"  # a case takes one adapter 0.1 s, and another over 5 s
# Cases of which most reach the warp-specialized GEMM. Few of the others have its sizes.
SPECIALIZED = (
    "tile=wide dtype=bf16,fp16 hidden=256,512,1024 intermediate=128,256,512 latent=none tp_size=1 "
    "format=unquantized,fp8,fp8_deepseek,packed_int,gptq,awq,mxfp4 group_size=none,32,128 block_rows=none "
    "input_quant=none,fp8_static,fp8_token,fp8_group act_order=false w1_bias=false w2_bias=false damage=none"
).split()
# Likewise for the GEMVs.
SINGLE_TOKEN = (
    "tokens=1 tile=none,thin dtype=bf16,fp16 hidden=16,80,256,1024 intermediate=16,48,128,384 tp_size=1 "
    "format=unquantized,fp8,fp8_deepseek w1_bias=false w2_bias=false"
).split()

nox.options.sessions = ["tests", "lint"]
# Every session uses the environment that it finds: torch is too large to install once for each.
nox.options.default_venv_backend = "none"


def _module(session: nox.Session, *arguments: str, env: dict[str, str] | None = None) -> None:
    session.run(sys.executable, "-m", *arguments, env=env)


@nox.session
def tests(session: nox.Session) -> None:
    """The test suite, on Triton's interpreter where there is no GPU."""
    _module(session, "pytest", "-n", "auto", "--maxprocesses", "8", "--dist", "worksteal", *session.posargs)


@nox.session
def lint(session: nox.Session) -> None:
    """ruff on everything, import-linter, and strict mypy on the source."""
    _module(session, "ruff", "check", ".")
    _module(session, "ruff", "format", "--check", ".")
    # These two follow folders, not the package-dir table, so they get a link called `moehunt`.
    with tempfile.TemporaryDirectory() as scratch, session.chdir(scratch):
        Path("moehunt").symlink_to(ROOT)
        config = str(ROOT / "pyproject.toml")
        session.run(str(Path(sys.executable).with_name("lint-imports")), config, "--no-cache")
        packages = [f"moehunt/{name}" for name in SOURCE]
        cache = {"MYPY_CACHE_DIR": str(ROOT / ".mypy_cache")}
        _module(session, "mypy", "--config-file", config, "--explicit-package-bases", *packages, env=cache)


@nox.session
def editor(session: nox.Session) -> None:
    """Lets an editor follow `moehunt.*` imports. Static tools cannot read the editable install's finder."""
    package = ROOT / ".editor" / "moehunt"  # pyproject.toml points pyright at it
    package.mkdir(parents=True, exist_ok=True)
    for name in SOURCE:
        (package / name).unlink(missing_ok=True)
        (package / name).symlink_to(Path("..", "..", name))
    (ROOT / ".jedi").mkdir(exist_ok=True)
    project = {"path": str(ROOT), "added_sys_path": [str(package.parent)]}
    (ROOT / ".jedi" / "project.json").write_text(json.dumps([1, project]))
    session.log("pyright and jedi are set up. In another editor, add .editor as a source root.")


@dataclass(frozen=True)
class Step:
    """A command that may run beside others."""

    name: str
    arguments: list[str]  # of `python -m`
    processes: int  # that it keeps busy
    gib: float  # of GPU memory, at its peak


def _hunt(name: str, arguments: list[str], workers: int, gib: float) -> Step:
    """`gib` is for its large cases. A `--workers` among the arguments overrides `workers`."""
    command = ["moehunt.harness", "hunt", "--workers", str(workers), *arguments]
    return Step(name, command, workers, gib + workers * WORKER_GIB)


def _pytest(name: str, arguments: list[str], processes: int, gib: float) -> Step:
    spread = ["-n", str(processes), "--dist", "worksteal"] if processes > 1 else []
    return Step(name, ["pytest", "-q", "--durations", "3", *spread, *arguments], processes, gib)


def _adapter_hunts(arguments: list[str]) -> dict[str, Step]:
    """One for each adapter whose package is installed."""
    from moehunt.harness.targets.registry import OWN

    steps = {}
    for name, adapter in OWN.items():
        if name.endswith("-ranks") and adapter.installed():  # it chooses its own number of workers
            steps[name] = Step(name, ["moehunt.harness", "hunt", name, *arguments], 4, RANKS_GIB)
        elif name != "triton" and adapter.installed():
            steps[name] = _hunt(name, [name, *arguments], min(_cores(), 3 if adapter.compiles else 2), 5)
    return steps


def _name_missing_adapters(session: nox.Session) -> None:
    from moehunt.harness.targets.registry import OWN

    for name in sorted(name for name, adapter in OWN.items() if not adapter.installed()):
        session.warn(f"{name} did not run: {OWN[name].install_command}")


def _cores() -> int:
    from moehunt.harness.workers.cores import default_workers

    return default_workers()


def _free_gib() -> float | None:
    """Of the first GPU, or None without one."""
    probe = "import torch; print(torch.cuda.mem_get_info()[0] if torch.cuda.is_available() else '')"
    free = subprocess.run([sys.executable, "-c", probe], check=True, stdout=subprocess.PIPE).stdout.split()
    return int(free[-1]) / 2**30 if free else None


def _run_step(step: Step) -> tuple[int, float]:
    """Its exit code and seconds."""
    started = time.monotonic()
    with (LOGS / f"{step.name}.log").open("w") as log:
        command = [sys.executable, "-m", *step.arguments]
        code = subprocess.run(command, stdout=log, stderr=subprocess.STDOUT, check=False).returncode
    return code, time.monotonic() - started


def _side_by_side(session: nox.Session, steps: list[Step], gib: float) -> None:
    """Starts each step, in order, once the cores and `gib` of GPU memory have room. All run, whatever fails.

    A step that is too large for the machine runs alone.
    """
    LOGS.mkdir(parents=True, exist_ok=True)
    started, waiting, most = time.monotonic(), list(steps), PROCESSES_PER_CORE * _cores()
    running: dict[Future[tuple[int, float]], Step] = {}
    results: dict[str, tuple[int, float]] = {}
    try:
        # Ctrl-C reaches the steps too, and leaving this block waits for them.
        with ThreadPoolExecutor(len(steps)) as threads:
            while waiting or running:
                for step in list(waiting):
                    together = [step, *running.values()]
                    fits = sum(each.processes for each in together) <= most
                    if not running or (fits and sum(each.gib for each in together) <= gib):
                        session.log(f"{step.name} starts: python -m {shlex.join(step.arguments)}")
                        running[threads.submit(_run_step, step)] = step
                        waiting.remove(step)
                for future in wait(running, return_when=FIRST_COMPLETED).done:
                    name = running.pop(future).name
                    results[name] = future.result()
                    session.log(f"{name} has ended, after {time.monotonic() - started:.0f} s of the session:")
                    print((LOGS / f"{name}.log").read_text(errors="replace"), flush=True)
    finally:
        for step in steps:
            code, seconds = results.get(step.name, (None, 0))
            result = "NOT FINISHED" if code is None else f"FAILED (exit {code})" if code else "passed"
            print(f"{step.name:22} {result:18}", "" if code is None else f"{seconds:4.0f} s")
        print(
            f"{len(steps)} steps in {time.monotonic() - started:.0f} s; their logs are in {LOGS}", flush=True
        )
    if failed := [step.name for step in steps if results[step.name][0]]:
        session.error(f"these steps failed: {', '.join(failed)}")


@nox.session
def gpu(session: nox.Session) -> None:
    """Hunts, the kernels' tests, every shipped tile and the adapters' hunts. The hunts take the arguments."""
    if (gib := _free_gib()) is None:
        session.error("`nox -s gpu` needs a GPU; without one, run `nox -s tests`")

    def hunting(examples: int, *others: str) -> list[str]:
        return ["--device", "cuda", *(session.posargs or ["--examples", str(examples), *others])]

    adapters, few = _adapter_hunts(hunting(200, "--time", ADAPTER_TIME)), max(2, _cores() // 4)
    builtin, tilers = "tests/harness/test_builtin.py", 2 if gib > 3 * TILE_TESTS_GIB else 1
    kernels = ["tests/kernels", "--ignore", "tests/kernels/test_compile_ahead.py"]
    with_gpu_tests = ["tests/adapters/test_public_bugs.py", "tests/adapters/test_vllm.py"]
    steps = [
        # It keeps the GPU busy, which delays each wait of the others. At first they only import and compile.
        _pytest("tile-tests", ["-m", "gpu", "tests/tune", "tests/bench"], tilers, tilers * TILE_TESTS_GIB),
        _hunt("forward", hunting(1000), max(1, _cores() * 2 // 3), 12),
        adapters.pop("triton-ranks"),
        _pytest("kernel-tests", kernels, few, 20),
        _hunt("backward", ["--backward", *hunting(300)], few, 14),
        _hunt("warp-specialized", [*(f"--only={each}" for each in SPECIALIZED), *hunting(200)], few, 6),
        _hunt("single-token", [*(f"--only={each}" for each in SINGLE_TOKEN), *hunting(200)], few, 2),
        replace(
            _pytest("dispatch-table", [builtin, "-m", "not gpu"], 1, _cores() * WORKER_GIB), processes=few
        ),
        _pytest("full-size-layer", [builtin, "-m", "gpu"], 1, 36),
        *adapters.values(),
        _pytest("adapter-tests", ["-m", "gpu", *with_gpu_tests], 1, 4),
    ]
    _name_missing_adapters(session)
    _side_by_side(session, steps, gib)


@nox.session
def adapters(session: nox.Session) -> None:
    """A hunt of each adapter whose package is installed. The hunts take the arguments."""
    _name_missing_adapters(session)
    _side_by_side(session, list(_adapter_hunts(session.posargs).values()), _free_gib() or math.inf)


@nox.session
def nightly(session: nox.Session) -> None:
    """A hunt, the benchmarks and the faults, then the history's page. Arguments go to `moehunt nightly`."""
    _module(session, "moehunt.harness", "nightly", *session.posargs)


@nox.session
def bench(session: nox.Session) -> None:
    """The configs of `moehunt bench` under pytest-benchmark. Arguments go to pytest."""
    options = ["-ra", "--benchmark-columns=median,iqr,min,max", "--benchmark-storage=.moehunt/benchmarks"]
    _module(session, "pytest", "benchmarks", *options, *session.posargs)
