"""Whole nights on a user's target, after an invented history."""

from datetime import UTC, datetime
from functools import partial
from pathlib import Path

import pytest
from histories.invented import CONFIG, finding, timing, write
from support import moehunt, write_target

from moehunt.cases.benchmarks import cells
from moehunt.harness.cli.nightly import backward_configs
from moehunt.harness.config.options import RunOptions
from moehunt.harness.provenance import provenance
from moehunt.reports.records.findings import save_finding
from moehunt.reports.records.run import Counts, Run, load_run, save_run

pytestmark = pytest.mark.usefixtures("no_production_sizes")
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


def test_the_largest_unquantized_configs_are_also_timed_with_a_backward_pass():
    configs = backward_configs(cells(["qwen3-30b"], ["bf16", "fp8-block", "int4"], [1, 8192]))
    assert [str(each.name) for each in configs] == ["qwen3-30b:bf16:8192:even:backward"]


def test_a_target_that_no_longer_imports_turns_the_page_red(project):
    (project / "kernel.py").write_text("import a_missing_module")
    assert moehunt(project, "nightly", TARGET, *SHORT).code == 2
    page = (project / ".moehunt/report.html").read_text()
    assert "Red: 1 broken run, 1 earlier finding" in page
    assert "a_missing_module" in page


def test_a_typo_on_the_first_night_leaves_no_run(tmp_path):
    write_target(tmp_path)
    assert moehunt(tmp_path, "nightly", TARGET, "--contract", "typo.json").is_one_line_error("typo.json")
    assert not list(tmp_path.glob(".moehunt/runs/*"))


def record(command, options, **fields):
    facts = {"device": "cpu"} | provenance(TARGET, on_gpu=False)
    run = Run(command=command, target=TARGET, started=datetime.now(UTC), environment=facts, **fields)
    save_run(run, options.out)


@pytest.mark.parametrize("days", [0, 3], ids=["today", "in the future"])
@pytest.mark.parametrize("is_red", [False, True])
def test_the_verdict_and_the_exit_code_agree_whatever_else_is_in_the_folder(
    tmp_path, monkeypatch, days, is_red
):
    write_target(tmp_path)
    night = (datetime.now(UTC) - datetime(2026, 1, 1, 2, tzinfo=UTC)).days + days
    write(tmp_path / ".moehunt/runs", night, "hunt", findings=[] if is_red else [finding()])
    fields = {"counts": Counts(judged=9), "findings": [finding()] if is_red else []}
    monkeypatch.setattr(
        "moehunt.harness.cli.hunt.hunt", lambda options, *_, **__: record("hunt", options, **fields)
    )
    ran = moehunt(tmp_path, "nightly", TARGET, "--no-bench", "--summary", "job.md")
    word, other = ("Red", "Green") if is_red else ("Green", "Red")
    assert ran.code == is_red, ran
    for text in (ran.out, (tmp_path / "job.md").read_text()):
        assert word in text and other not in text
    assert f"<title>{word}" in (tmp_path / ".moehunt/report.html").read_text()


@pytest.mark.parametrize("ending", [KeyboardInterrupt, MemoryError])
def test_a_night_that_ends_between_its_parts_is_red(tmp_path, monkeypatch, ending):
    def bench(*arguments, **named):
        raise ending

    write_target(tmp_path)
    hunt = partial(record, "hunt", counts=Counts(judged=9))
    monkeypatch.setattr("moehunt.harness.cli.hunt.hunt", lambda options, *_, **__: hunt(options))
    monkeypatch.setattr("moehunt.harness.cli.bench.bench", bench)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))  # for the traceback
    assert moehunt(tmp_path, "nightly", TARGET).code == (130 if ending is KeyboardInterrupt else 2)
    assert moehunt(tmp_path, "report").out.startswith("Red: 1 ")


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

    def bench(targets, configs, settings, *, against, out, all_peers):
        assert all_peers
        recording("bench")(RunOptions(target=TARGET, python=settings.python, out=out))

    monkeypatch.setattr("moehunt.harness.cli.bench.bench", bench)
    for command in ("hunt", "replay", "faults"):
        monkeypatch.setattr(f"moehunt.harness.cli.{command}.{command}", recording(command))
    ran = moehunt(project, "nightly", TARGET, "--python", "theirs", "--faults", "--all-peers")
    assert pythons == dict.fromkeys(("hunt", "replay", "bench"), Path("theirs")) | {"faults": None}, ran
