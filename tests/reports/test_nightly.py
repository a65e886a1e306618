"""Whole nights on a user's target, after an invented history."""

from datetime import UTC, datetime
from pathlib import Path

import pytest
from histories.invented import CONFIG, finding, timing, write
from support import moehunt, write_target

from moehunt.harness.config.options import RunOptions
from moehunt.harness.provenance import provenance
from moehunt.reports.records.findings import save_finding
from moehunt.reports.records.run import Counts, Run, load_run, save_run

TARGET = "kernel.py:like_a_kernel"
SHORT = ("--examples", 10, "--workers", 1, "--device", "cpu", "--only", "dtype=fp32")
TINY = CONFIG._replace(shape="4x2x32x32", tokens=4)
ACTIVATE = "activate(gate_up.float(), activation, swiglu_limit)"


@pytest.fixture
def project(tmp_path):
    """Its config has always taken a microsecond, and last night had a finding that is now fixed."""
    facts = {"gpu": None, "device": "cpu", "processor": provenance("triton", on_gpu=False)["processor"]}
    fields = {"target": TARGET, "environment": facts}
    runs, today = tmp_path / ".moehunt/runs", (datetime.now(UTC) - datetime(2026, 1, 1, tzinfo=UTC)).days
    for night in range(today - 12, today - 1):
        write(runs, night, "bench", timings=[timing(1, TINY, TARGET)], **fields)
    old = finding("F-0000", "gate and up are swapped")
    save_finding(old, write(runs, night, "hunt", findings=[old], **fields) / "findings/F-0000.json")
    return tmp_path


def parts(project):
    return {
        folder.parent.name: load_run(folder.parent)
        for folder in project.glob(".moehunt/runs/*-*-*/*/run.json")
    }


def test_a_red_night_replays_hunts_and_measures_again(project):
    write_target(project, (ACTIVATE, ACTIVATE.replace("swiglu_limit", "None")))
    config = ("--shape", TINY.shape, "--tokens", TINY.tokens)
    ran = moehunt(
        project, "nightly", TARGET, *SHORT, "--only", "swiglu_limit=0.5", *config, "--summary", "job.md"
    )
    assert ran.code == 1, ran
    assert "Red: 1 new finding, a confirmed slowdown" in (project / "job.md").read_text()
    assert "fixed: F-0000" in ran.out
    assert {"hunt", "replay", "bench", "bench-2", "bench-3"} <= set(parts(project))
    assert parts(project)["hunt"].findings[0].failure.errors.tokens > 1
    assert "swiglu_limit is ignored" in (project / ".moehunt/report.html").read_text()


def test_a_night_with_nothing_wrong_is_green(tmp_path):
    write_target(tmp_path)
    ran = moehunt(tmp_path, "nightly", TARGET, *SHORT, "--no-bench")
    assert (ran.code, list(parts(tmp_path))) == (0, ["hunt"]), ran
    assert "Green" in ran.out


def test_a_target_that_no_longer_imports_turns_the_page_red(project):
    (project / "kernel.py").write_text("import a_missing_module")
    assert moehunt(project, "nightly", TARGET, *SHORT).code == 2
    page = (project / ".moehunt/report.html").read_text()
    assert "Red: 1 broken run" in page
    assert "a_missing_module" in page


def test_python_goes_to_every_part_but_the_faults(project, monkeypatch):
    write_target(project)
    pythons = {}

    def recording(command):
        def run(options, *arguments, **named):
            pythons[command] = options.python
            facts = {"device": "cpu"} | provenance(TARGET, on_gpu=False)
            started, counts = datetime.now(UTC), Counts(judged=1)
            run = Run(command=command, target=TARGET, started=started, environment=facts, counts=counts)
            save_run(run, options.out)

        return run

    def bench(targets, configs, settings, *, against, out):
        recording("bench")(RunOptions(target=TARGET, python=settings.python, out=out))

    monkeypatch.setattr("moehunt.harness.cli.bench.bench", bench)
    for command in ("hunt", "replay", "faults"):
        monkeypatch.setattr(f"moehunt.harness.cli.{command}.{command}", recording(command))
    ran = moehunt(project, "nightly", TARGET, "--python", "theirs", "--faults")
    assert pythons == dict.fromkeys(("hunt", "replay", "bench"), Path("theirs")) | {"faults": None}, ran
