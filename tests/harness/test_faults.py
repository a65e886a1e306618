"""The planted faults: every patch applies, and the hunt catches the four founding bugs."""

import pytest
from support import moehunt

from moehunt.harness.commands.hunt import SAVED_CASES
from moehunt.harness.faults.planting import COPY, catalog, plant
from moehunt.reports.findings import load_case

FAULTS = catalog()


@pytest.mark.parametrize("name", FAULTS)
def test_the_patch_applies_and_its_shrunk_case_is_kept(tmp_path, name):
    plant(FAULTS[name], tmp_path)
    for file, _, _ in FAULTS[name].edits:
        compile((tmp_path / COPY / file).read_text(), file, "exec")
    if FAULTS[name].needs not in ("size", "large"):  # those cases are in `shapes`
        assert load_case(SAVED_CASES / f"{name}.json").failure is not None


def test_the_four_founding_bugs_are_caught_and_named(tmp_path):
    kinds = {name: fault.kind for name, fault in FAULTS.items() if fault.kind}
    ran = moehunt(tmp_path, "faults", *kinds, "--seed", 1)
    assert ran.code == 0, ran
    assert {each.name: each.finding.failure.kind for each in ran.run.faults} == kinds
    assert sorted(kinds.values()) == ["cast", "dropped option", "missing symbol", "wrongly refused input"]
    assert [each.caught_by_allclose for each in ran.run.faults[:2]] == [False, False]


def test_a_fault_that_survives_fails_the_run(tmp_path):
    ran = moehunt(tmp_path, "faults", "k-whole-taken-from-either-projection", "--examples", 1, "--seed", 1)
    assert ran.code == 1
    assert "MISSED" in ran.out
