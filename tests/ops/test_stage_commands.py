"""A bug in each stage through every command, as the functions of one target."""

import os
import subprocess
import sys
from unittest.mock import patch

import pytest
from support import edited, moehunt

from moehunt.cases.search.production import ProductionCases

TARGET = "kernel.py:STAGES"
BUGS = {
    "align": ("(ids >= 0).nonzero", "(ids > 0).nonzero"),
    "permute": ("order // topk_ids.shape[1]", "order % max(len(topk_ids), 1)"),
    "grouped_gemm": ("0 if bias is None", "0 if True"),
    "activation": ("gate, up = gate_up.float()", "up, gate = gate_up.float()"),
    "quantize": ("1e-10) / 448", "1e-10) / 240"),
    "combine": ("float() * routed_scaling_factor", "float() * routed_scaling_factor**2"),
}
QUICK = ["--workers", "1", "--seed", "1", "--examples", "48"]
# Runs each script as `python SCRIPT` would, with one import of torch for all.
RUN_SCRIPTS = """
import runpy, sys
for script in sys.argv[1:]:
    try:
        sys.argv = [script]
        runpy.run_path(script, run_name="__main__")
    except SystemExit as ended:
        print("exit code", ended.code or 0)
"""


def write(folder, *ops):
    source = edited(*(BUGS[op] for op in ops), file="stages.py")
    # The activation calls the quantization, which has a bug of its own.
    source += "\nactivation.supports = {'quant_group_size': [None]}"
    (folder / "kernel.py").write_text(f"{source}\nSTAGES = ({', '.join(BUGS)})\n")


@pytest.fixture(scope="module")
def hunted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stages")
    write(folder, *BUGS)
    with patch.object(ProductionCases, "__iter__", lambda self: iter(())):
        return moehunt(folder, "hunt", TARGET, *QUICK, "--out", "run")


@pytest.fixture
def findings(hunted, tmp_path):
    write(tmp_path, *BUGS)
    return {
        each.case.op: hunted.folder / "run" / "findings" / f"{each.id}.json" for each in hunted.run.findings
    }


def test_each_stage_has_one_finding_in_the_report(hunted):
    found = hunted.run.findings
    assert (hunted.code, sorted(each.case.op for each in found)) == (1, sorted(BUGS)), hunted
    assert moehunt(hunted.folder, "report", "run", "--out", "all.html").code == 0
    for name in ("run/report.html", "all.html"):
        page = (hunted.folder / name).read_text()
        assert all(each.id in page and each.failure.stage == each.case.op for each in found)
    assert "topk_ids=None" not in hunted.out


def test_replay_and_its_scripts_fail_until_the_fix(findings, tmp_path):
    def exit_codes():
        command = [sys.executable, "-B", "-c", RUN_SCRIPTS, *(tmp_path / "again" / "scripts").glob("*.py")]
        lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
        return [line[-1] for line in lines if line.startswith("exit code")]

    ran = moehunt(tmp_path, "replay", *findings.values(), "--target", TARGET, "--script", "--out", "again")
    assert (ran.code, ran.out.count("still fails")) == (1, 6), ran
    assert exit_codes() == ["1"] * 6
    write(tmp_path)
    assert exit_codes() == ["0"] * 6
    assert moehunt(tmp_path, "replay", *findings.values(), "--target", TARGET).code == 0


def test_accepted_findings_are_known(findings, tmp_path, no_production_sizes):
    for file in findings.values():
        assert moehunt(tmp_path, "accept", file, "--target", TARGET, "--reason", "later").code == 0
    ran = moehunt(tmp_path, "hunt", TARGET, *QUICK)
    assert (ran.code, [each.known for each in ran.run.findings]) == (0, ["later"] * 6), ran


@pytest.mark.parametrize("op", BUGS)
def test_bisect_names_the_commit(findings, tmp_path, op):
    def git(*words):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        return subprocess.check_output(["git", *identity, *words], cwd=tmp_path, text=True).strip()

    git("init", "-q")
    for bugs in ([], [op], BUGS):
        write(tmp_path, *bugs)
        git("add", "kernel.py")
        git("commit", "-q", "-m", "change")
    ran = moehunt(tmp_path, "bisect", TARGET, "--good", "HEAD~2", "--case", findings[op])
    assert (ran.code, git("rev-parse", "HEAD~1")[:7] in ran.out.splitlines()[-1]) == (0, True), ran


def test_the_plugin_replays_each_case(findings, tmp_path):
    folder = str(findings["align"].parent)
    (tmp_path / "test_it.py").write_text(
        f"from moehunt.harness.testing import hunt\ntest_it = hunt({TARGET!r}, workers=1, cases={folder!r})\n"
    )
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-k", "saved-F"]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    failed = {line.split()[1] for line in done.stdout.splitlines() if line.startswith("FAILED")}
    assert failed == {f"test_it.py::test_it[saved-{each.stem}]" for each in findings.values()}, done.stdout
