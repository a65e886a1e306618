import os
import subprocess
import sys

import pytest
from support import COMMAND, SMALL, Judge, edited

from moehunt.cases.errors import InvalidInput
from moehunt.harness.cli.targets import list_targets
from moehunt.harness.targets import registry as catalog
from moehunt.harness.targets.resolve import import_target, split_name

PYPROJECT = """
[project]
name = "little-moe"
version = "1.2.3"

[project.entry-points."moehunt.targets"]
little = "little_moe.kernel:in_fp32"
torch = "little_moe.kernel:in_fp32"
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    project, site = tmp_path_factory.mktemp("project"), tmp_path_factory.mktemp("site")
    (project / "pyproject.toml").write_text(PYPROJECT)
    (project / "little_moe").mkdir()
    (project / "little_moe" / "__init__.py").touch()
    (project / "little_moe" / "kernel.py").write_text(edited())
    offline = ["--no-index", "--no-build-isolation", "--no-deps"]
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", *offline, "-t", site, project], check=True)
    return site


def declare(folder, package, *entries):
    info = folder / f"{package}-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Name: {package}\nVersion: 1\n")
    (info / "entry_points.txt").write_text("\n".join(["[moehunt.targets]", *entries]))


def test_a_package_adds_a_target(site, monkeypatch):
    monkeypatch.syspath_prepend(site)
    (function,) = import_target("little")
    assert function.__module__ == "little_moe.kernel"
    assert Judge(function)(SMALL).outcome == "passed"
    assert split_name("torch")[0].startswith("moehunt.")
    with pytest.raises(InvalidInput, match=r"'litle'.*little"):
        split_name("litle")


def test_the_list_has_every_target_and_imports_none(site):
    env = os.environ | {"PYTHONPATH": str(site), "PYTHONPROFILEIMPORTTIME": "1"}
    done = subprocess.run([*COMMAND, "targets"], env=env, capture_output=True, text=True, check=True)
    lines = [" ".join(line.split()) for line in done.stdout.splitlines()]
    assert "little little-moe 1.2.3 an entry point for little_moe.kernel:in_fp32" in lines
    assert "torch little-moe 1.2.3 hidden by moehunt's own; name it as little_moe.kernel:in_fp32" in lines
    assert {line.partition(" ")[0] for line in lines} >= set(catalog.OWN)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "triton", "transformers", "numpy", "little_moe"}


@pytest.mark.parametrize(
    ("entries", "words"),
    [
        (["mine = one.moe:f", "mine = two.moe:f"], r"several packages.*one\.moe:f.*two\.moe:f"),
        (["mine = json"], "must be package.module:name"),
        (["mine = json:no_such"], "unknown function 'no_such'"),
        (["mine = json.no_such : f [extra]"], "fails to import.*json.no_such"),
    ],
)
def test_a_bad_entry_point_is_named_and_spoils_no_other(entries, words, tmp_path, monkeypatch, capsys):
    for number, entry in enumerate(entries):
        declare(tmp_path, f"package{number}", entry)
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(InvalidInput, match=words):
        import_target("mine")
    assert list_targets() == 0
    assert capsys.readouterr().out.count("\nmine ") == len(entries)


@pytest.mark.parametrize(
    ("target", "package"),
    [
        ("transformers", "transformers"),
        ("vllm", "vllm"),
        ("marlin", "vllm"),
        ("triton_kernels", "vllm"),
        ("sglang", "sglang"),
        ("liger", "liger-kernel"),
    ],
)
def test_a_missing_package_is_named(target, package, monkeypatch, capsys):
    for each in catalog.OWN[target].packages:
        monkeypatch.setitem(sys.modules, each.module, None)  # to Python, it is now absent
    with pytest.raises(InvalidInput, match=f"^target {target} needs .*: pip install {package}$"):
        import_target(target)
    list_targets()
    (line,) = [each for each in capsys.readouterr().out.splitlines() if each.startswith(f"{target} ")]
    assert f"missing: pip install {package} " in line
