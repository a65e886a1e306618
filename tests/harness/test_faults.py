"""The planted faults: every patch applies, and the hunt diagnoses those with an expected kind."""

import subprocess
import symtable
import sys

import pytest
from support import moehunt

from moehunt.harness.faults.planting import COPY, catalog, plant
from moehunt.harness.hunt.session import SAVED_CASES
from moehunt.reports.records.findings import load_case

pytestmark = pytest.mark.usefixtures("no_production_sizes")
FAULTS = catalog()


@pytest.mark.parametrize("name", FAULTS)
def test_the_patch_applies_and_its_shrunk_case_is_kept(tmp_path, name):
    plant(FAULTS[name], tmp_path)
    for file, _, _ in FAULTS[name].edits:
        compile((tmp_path / COPY / file).read_text(), file, "exec")
    if FAULTS[name].needs not in ("size", "large"):  # those cases are in `shapes`
        assert load_case(SAVED_CASES / f"{name}.json").failure is not None


def test_no_patch_is_caught_merely_for_using_a_name_that_is_gone(tmp_path):
    for name, fault in FAULTS.items():
        plant(fault, tmp_path / name)
    files = {tmp_path / name / COPY / file for name, fault in FAULTS.items() for file, _, _ in fault.edits}
    command = [sys.executable, "-m", "ruff", "check", "--isolated", "--no-cache", "--select", "F821", *files]
    checked = subprocess.run(command, capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout
    # An import in one branch hides the module's name from the function's other branches.
    for file in files:
        module = symtable.symtable(file.read_text(), file.name, "exec")
        imported = (
            each for scope in module.get_children() for each in scope.get_symbols() if each.is_imported()
        )
        assert not {each.get_name() for each in imported} & set(module.get_identifiers()), file


@pytest.mark.slow
def test_the_faults_with_an_expected_kind_are_caught_and_diagnosed(tmp_path):
    kinds = {name: fault.kind for name, fault in FAULTS.items() if fault.kind}
    ran = moehunt(tmp_path, "faults", *kinds, "--seed", 1, "--workers", 1)
    assert ran.code == 0, ran
    assert {each.name: each.finding.failure.kind for each in ran.run.faults} == kinds
    assert sorted(kinds.values()) == ["cast", "dropped option", "missing symbol", "wrongly refused input"]
    assert [each.caught_by_allclose for each in ran.run.faults[:2]] == [False, False]


def test_without_shrinking_the_first_failing_case_is_shown(tmp_path):
    ran = moehunt(tmp_path, "faults", "quantize-scales-to-240", "--no-shrink", "--seed", 1, "--workers", 1)
    assert (ran.code, "failing case" in ran.out, ran.run.faults[0].finding.case.op) == (0, True, "quantize")
    assert moehunt(tmp_path, "faults", "--no-shrink", "--save", ".").is_one_line_error("--save")


def test_the_allclose_grid_is_not_said_to_miss_a_gradient_that_it_never_asks_for(tmp_path):
    ran = moehunt(tmp_path, "faults", "routing-weights-detached", "--no-shrink", "--seed", 1, "--workers", 1)
    assert (ran.code, "allclose grid   not run" in ran.out) == (0, True), ran
    assert "<td>not run</td>" in next(tmp_path.glob(".moehunt/runs/*/report.html")).read_text()


def test_a_fault_that_survives_fails_the_run(tmp_path):
    ran = moehunt(
        tmp_path,
        "faults",
        "k-whole-taken-from-either-projection",
        "--examples",
        1,
        "--seed",
        1,
        "--workers",
        1,
    )
    assert ran.code == 1
    assert "MISSED" in ran.out
