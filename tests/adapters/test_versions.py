"""Pins and known findings name the versions that they are for, and a run on another says so."""

import json
from dataclasses import replace

import pytest
import torch
from support import DEVICE, TARGETS, moehunt

from moehunt.harness.hunt.baseline import SHIPPED, Baseline
from moehunt.harness.jobs import LIBRARIES, TargetInfo
from moehunt.harness.targets import registry
from moehunt.reports.records.contracts import load_contract
from moehunt.reports.records.known import load_known

TORCH = torch.__version__.partition("+")[0]


@pytest.mark.parametrize("name", sorted(SHIPPED.keys() - {"triton.contract.json"}))
def test_what_ships_names_its_versions_and_who_can_reach_it(name):
    if name.endswith(".known.json"):
        known = load_known(SHIPPED[name])
        assert [each.id for each in known if not each.defect] == []
        named = [each.versions for each in known]
    else:
        contract = load_contract(SHIPPED[name])
        architectures = {each for function in contract.functions.values() for each in function.paths}
        named = [contract.versions.get(each) for each in architectures]
    # A run records only the versions of LIBRARIES, so another name would never be compared.
    assert all(each and each.keys() <= set(LIBRARIES) for each in named)


def test_only_findings_for_another_version_are_named():
    def notes(version):
        return list(
            Baseline.of("sglang").notes_on_known(TargetInfo((), "cpu", {"sglang": version}, 0, False))
        )

    assert [each.partition(":")[0] for each in notes("0.5.17+cu130")] == [
        "known finding F-d442 is for sglang 1.0.1, and this is 0.5.17"
    ]
    assert "F-53e3, F-7e81 are for sglang 0.5.17 and 1.0.1, and this is 2.0" in notes("2.0")[0]


@pytest.mark.usefixtures("no_production_sizes")
def test_a_hunt_says_what_its_pins_are_for_and_what_a_cpu_leaves_out(tmp_path, monkeypatch):
    place, packages = f"{TARGETS / 'correct.py'}:minimal", registry.OWN["torch"].packages
    adapter = registry.Adapter(place, packages, "", unchecked_on_cpu="its CUDA router")
    find = registry.find
    monkeypatch.setattr(registry, "find", lambda name: adapter if name == place else find(name))
    file = tmp_path / "pins.json"
    flags = [place, "--contract", file, "--workers", 1, "--only", "dtype=bf16", "--only", "tokens=16"]
    assert moehunt(tmp_path, "fingerprint", *flags, "--pin").code == 0
    (versions,) = load_contract(file).versions.values()
    assert versions == {"torch": (TORCH,)}
    file.write_text(file.read_text().replace(json.dumps(TORCH), '"1.0"'))
    ran = moehunt(tmp_path, "hunt", *flags, "--examples", 2)
    assert f"the pinned rounding is for torch 1.0, and this is {TORCH}: " in ran.out
    assert ("not checked without a GPU: its CUDA router" in ran.out) == (DEVICE == "cpu")


def test_pinning_some_paths_keeps_the_versions_and_pinning_all_renews_them():
    baseline = Baseline.of("transformers")
    info = TargetInfo((), "cpu", {"transformers": "9.0"}, 0, False)
    assert baseline.repinned(info, {}, None).versions == baseline.contract.versions
    renewed = replace(baseline, contract=baseline.repinned(info, {}, []))
    assert renewed.contract.versions == {"cpu": {"transformers": ("9.0",)}}
    assert (len(list(baseline.notes_on_pins(info))), list(renewed.notes_on_pins(info))) == (1, [])
