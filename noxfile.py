"""`nox -s tests lint` anywhere, and `nox -s gpu` on a machine with a GPU."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import nox

ROOT = Path(__file__).parent
SOURCE = ("cases", "harness", "kernels", "reference", "reports")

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


@nox.session
def gpu(session: nox.Session) -> None:
    """Hunts, the kernels' tests, every shipped tile, and then `adapters`. The hunts take the arguments."""
    probe = "import sys, torch; sys.exit(0 if torch.cuda.is_available() else 'torch finds no GPU')"
    if subprocess.run([sys.executable, "-c", probe], check=False).returncode:
        session.error("`nox -s gpu` needs a GPU; without one, run `nox -s tests`")
    hunt = "moehunt.harness", "hunt", "--device", "cuda"
    _module(session, *hunt, *(session.posargs or ["--examples", "1000"]))
    _module(session, *hunt, "--backward", *(session.posargs or ["--examples", "300"]))
    processes = str(min(os.cpu_count() or 1, 8))
    suites = [
        "tests/harness/test_builtin.py",
        "tests/kernels",
        "--ignore",
        "tests/kernels/test_compile_ahead.py",
    ]
    _module(session, "pytest", "-q", "-n", processes, "--dist", "worksteal", *suites)
    # Fewer at a time, since each holds a real-size layer and its reference.
    _module(
        session, "pytest", "-q", "-n", "4", "--dist", "worksteal", "-m", "gpu", "tests/tune", "tests/bench"
    )
    _module(session, "pytest", "-q", "-m", "gpu", "tests/adapters")
    session.notify("adapters", ["--device", "cuda", *(session.posargs or ["--examples", "200"])])


@nox.session
def adapters(session: nox.Session) -> None:
    """A hunt of each adapter whose package is installed. The hunts take the arguments."""
    from moehunt.harness.targets.registry import OWN

    installed = [name for name, adapter in OWN.items() if name != "triton" and adapter.installed()]
    codes = {}
    for name in installed:
        command = [sys.executable, "-m", "moehunt.harness", "hunt", name, *session.posargs]
        session.log(" ".join(command[3:]))
        codes[name] = subprocess.run(command, check=False).returncode
    for name in sorted(OWN.keys() - {"triton", *installed}):
        session.warn(f"{name} did not run: {OWN[name].install_command}")
    if failed := [f"{name} (exit {code})" for name, code in codes.items() if code]:
        session.error(f"these hunts failed: {', '.join(failed)}")


@nox.session
def nightly(session: nox.Session) -> None:
    """A hunt, the benchmarks and the faults, then the history's page. Arguments go to `moehunt nightly`."""
    _module(session, "moehunt.harness", "nightly", *session.posargs)


@nox.session
def bench(session: nox.Session) -> None:
    """The configs of `moehunt bench` under pytest-benchmark. Arguments go to pytest."""
    options = ["-ra", "--benchmark-columns=median,iqr,min,max", "--benchmark-storage=.moehunt/benchmarks"]
    _module(session, "pytest", "benchmarks", *options, *session.posargs)
