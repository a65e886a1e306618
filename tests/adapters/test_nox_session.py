"""The steps of `nox -s gpu` and `nox -s adapters`, which run side by side."""

import runpy
import subprocess
from pathlib import Path
from threading import Barrier, Event
from unittest.mock import Mock

import pytest

from moehunt.harness.targets import registry

PATIENCE = 60  # seconds, which only a failing test waits


@pytest.fixture
def noxfile(tmp_path, monkeypatch):
    """Its globals."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("nox.session", lambda function: function)  # nox would refuse a second registration
    return runpy.run_path(str(Path(__file__).parents[2] / "noxfile.py"))["_side_by_side"].__globals__


@pytest.mark.parametrize("name", ["adapters", "gpu"])
def test_each_installed_adapter_is_hunted_even_after_one_has_failed(noxfile, monkeypatch, capsys, name):
    absent = registry.Adapter("absent:f", (registry.Package("absent", "moehunt_absent"),), "")
    kept = {name: registry.OWN[name] for name in ("triton", "triton-ranks", "torch", "torch-stages")}
    monkeypatch.setattr(registry, "OWN", kept | {"absent": absent})
    noxfile["_free_gib"] = lambda: 1.0

    def run(command, stdout, **_):
        stdout.write(" ".join(command))
        return Mock(returncode=int("torch" in command))

    monkeypatch.setattr(subprocess, "run", run)
    noxfile[name](session := Mock(posargs=["--time", "1m"]))
    logs = {each.stem: each.read_text() for each in noxfile["LOGS"].iterdir()}
    for each in ("triton-ranks", "torch", "torch-stages"):
        assert f" {each} " in logs[each]
        assert logs[each].endswith("--time 1m")
    assert ("--backward" in logs.get("backward", "")) == (name == "gpu")
    session.warn.assert_called_once_with("absent did not run: pip install absent")
    session.error.assert_called_once_with("these steps failed: torch")
    printed = " ".join(capsys.readouterr().out.split())
    assert all(each in printed for each in (*logs.values(), "torch FAILED (exit 1)", "torch-stages passed"))


@pytest.mark.parametrize(("processes", "gib"), [(1, 9), (1000, 1)])
def test_steps_run_together_as_far_as_the_cores_and_the_memory_go(noxfile, processes, gib):
    noxfile["_cores"] = lambda: 2
    both, ended = Barrier(2), {"a": Event(), "b": Event()}

    def run_step(step):
        (noxfile["LOGS"] / f"{step.name}.log").touch()
        if step.name == "large":
            return int(not all(each.is_set() for each in ended.values())), 0
        both.wait(PATIENCE)
        ended[step.name].set()
        return 0, 0

    noxfile["_run_step"] = run_step
    sizes = {"a": (1, 4), "large": (processes, gib), "b": (1, 4)}
    steps = [noxfile["Step"](name, [], *each) for name, each in sizes.items()]
    noxfile["_side_by_side"](session := Mock(), steps, 10)
    session.error.assert_not_called()
