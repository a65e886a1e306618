"""Bisecting releases, and in another environment. pip sees only the wheels that the tests build."""

import os
import sysconfig
import venv
import zipfile
from importlib.util import find_spec
from pathlib import Path

import pytest
from support import edited

from moehunt.cases.errors import InvalidInput
from moehunt.harness.jobs import Revision
from moehunt.harness.workers.pool import Pool

WRONG = "import moe_offset\n" + edited(("weighted.to(dtype)", "(weighted + moe_offset.BY).to(dtype)"))


def write_wheel(folder, name, version, source, *requirements):
    lines = [f"Name: {name}", f"Version: {version}", *(f"Requires-Dist: {each}" for each in requirements)]
    info = f"{name}-{version}.dist-info"
    with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{name}/__init__.py", source)
        wheel.writestr(f"{info}/METADATA", "\n".join(["Metadata-Version: 2.1", *lines, ""]))
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{info}/RECORD", "")


@pytest.fixture(autouse=True)
def _wheels_from_the_test_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, value in {"CONFIG_FILE": os.devnull, "NO_INDEX": "1", "FIND_LINKS": tmp_path}.items():
        monkeypatch.setenv(f"PIP_{name}", str(value))


@pytest.fixture
def their_site(tmp_path):
    """The site-packages of the venv `their env`. It sees our torch, and has the package moe_offset 2.0."""
    venv.create(tmp_path / "their env", symlinks=True)
    site = Path(sysconfig.get_path("purelib", vars={"base": tmp_path / "their env"}))
    (site / "torch.pth").write_text(str(Path(find_spec("torch").origin).parents[1]))
    install(site, "moe_offset", "2.0", "BY = 1")
    return site


def install(site, name, version, source):
    write_wheel(site, name, version, source)
    (wheel,) = site.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(site)
    wheel.unlink()


def test_releases_are_installed_for_the_targets_own_python(run_bisect, case_file, tmp_path, their_site):
    write_wheel(tmp_path, "moe_layers", "1.0", edited())
    write_wheel(tmp_path, "moe_layers", "1.1", WRONG, "moe_offset")  # which has no wheel, but is in that venv
    write_wheel(tmp_path, "moe_layers", "1.2", edited())
    install(their_site, "moe_layers", "1.1", WRONG)  # so this is --bad, and not the newest
    before = sorted(their_site.iterdir())
    options = {"package": "moe_layers", "good": "1.0", "case": case_file, "device": "cpu"}
    ran = run_bisect("moe_layers:minimal", python=tmp_path / "their env", **options)
    assert (ran.code, ran.out.splitlines()[-1]) == (0, "1.1")
    assert "with the same dependencies as 1.0" in ran.out
    assert sorted(their_site.iterdir()) == before


def test_commits_are_found_built_and_run_in_the_targets_own_python(
    repo, run_bisect, case_file, tmp_path, their_site, monkeypatch
):
    planted = repo.commit("Plant the bug", {"layers/plain.py": WRONG})
    (their_site / "editable.pth").write_text(str(repo.folder))
    monkeypatch.chdir(tmp_path)  # so that only that venv knows where the repository is
    options = {
        "good": repo.first,
        "case": case_file,
        "setup": "python -c 'import moe_offset'",
        "device": "cpu",
    }
    ran = run_bisect("layers.plain:minimal", python=tmp_path / "their env", **options)
    assert (ran.code, ran.out.splitlines()[-1]) == (0, planted)
    assert "over budget" in ran.out


def test_it_names_the_release_and_the_dependency_that_came_with_it(run_bisect, case_file, tmp_path):
    write_wheel(tmp_path, "moe_offset", "2.0", "BY = 1")
    write_wheel(tmp_path, "moe_layers", "1.8.0", edited())
    write_wheel(tmp_path, "moe_layers", "1.9.0", WRONG, "moe_offset", "msgspec")
    write_wheel(tmp_path, "moe_layers", "1.10.0", WRONG, "moe_offset>2")
    write_wheel(tmp_path, "moe_layers", "1.11.0", WRONG, "moe_offset")
    (tmp_path / "kernel.py").write_text("from moe_layers import minimal as moe")

    ran = run_bisect(package="moe_layers", good="1.8", case=case_file)
    assert (ran.code, ran.out.splitlines()[-1]) == (0, "1.9.0")
    assert "1.9.0 ran with moe_offset==2.0\n" in ran.out
    assert "pip cannot install it" in ran.out
    assert find_spec("moe_layers") is None
    assert run_bisect(package="moe_layers", bad="1.9.0", case=case_file).out.endswith("\n1.9.0\n")
    with pytest.raises(InvalidInput, match=r"unknown release of moe_layers '1\.7\.0'"):
        run_bisect(package="moe_layers", good="1.7.0", case=case_file)
    with pytest.raises(InvalidInput, match="no package's name"):
        run_bisect(package="moe_layers==1.9.0", good="1.8.0", case=case_file)


def test_a_library_that_the_harness_imports_is_replaced_too(tmp_path):
    site = tmp_path / "site"
    site.mkdir()
    source = Path(find_spec("typing_extensions").origin).read_text()
    (site / "typing_extensions.py").write_text(f"{source}\nIS_THE_COPY = True\n")
    (tmp_path / "kernel.py").write_text("from typing_extensions import IS_THE_COPY\n" + edited())
    with Pool(None, device="cpu", workers=1) as pool:
        pool.switch_to(f"{tmp_path}/kernel.py:minimal", Revision(home=site, site=site, cwd=tmp_path))
        assert pool.info.signatures[0].name == "minimal"
