"""`nox -s adapters`, which `nox -s gpu` ends with."""

import runpy
import subprocess
from pathlib import Path
from unittest.mock import Mock

from moehunt.harness.targets import registry


def test_each_installed_adapter_is_hunted_even_after_one_has_failed(monkeypatch):
    absent = registry.Adapter("absent:f", (registry.Package("absent", "moehunt_absent"),), "")
    kept = {name: registry.OWN[name] for name in ("triton", "torch", "torch-stages")}
    monkeypatch.setattr(registry, "OWN", kept | {"absent": absent})
    session, run = Mock(posargs=["--time", "1m"]), Mock(side_effect=[Mock(returncode=1), Mock(returncode=0)])
    adapters = runpy.run_path(str(Path(__file__).parents[2] / "noxfile.py"))["adapters"]
    monkeypatch.setattr(subprocess, "run", run)
    adapters(session)
    assert [each.args[0][4:] for each in run.call_args_list] == [
        [name, "--time", "1m"] for name in ("torch", "torch-stages")
    ]
    session.warn.assert_called_once_with("absent did not run: pip install absent")
    session.error.assert_called_once_with("these hunts failed: torch (exit 1)")
