"""From run folders to a verdict."""

import json
import shutil
from pathlib import Path

import pytest
from histories.invented import CONFIG, TARGET, commit, finding, path, timing, write

from moehunt.cases.errors import InvalidInput
from moehunt.harness.cli.report import report
from moehunt.reports.history.page import sections_of
from moehunt.reports.history.reading import read_history
from moehunt.reports.records.run import Counts

UNNAMED = {"night": None}


def verdicts(folder):
    return sections_of(read_history([folder])[0])


def alerts(folder):
    return {each.label: each for each in verdicts(folder)[0].alerts}


def bench(folder, night, *times, **fields):
    for minute, time in enumerate(times):
        write(folder, night, "bench", minute=minute, timings=[timing(time)], **fields)


def span(good, bad):
    return f"moehunt bisect {TARGET} --good {commit(good)[:12]} --bad {commit(bad)[:12]}"


def test_a_finding_is_new_then_old_then_fixed(tmp_path):
    write(tmp_path, 0, "hunt")
    case = write(tmp_path, 1, "hunt", findings=[finding()]) / "findings" / "F-1234.json"
    assert alerts(tmp_path)["new"].commands == [
        f"moehunt replay {case} --target {TARGET} --device cuda",
        f"{span(0, 1)} --case {case}",
    ]
    bench(tmp_path, 2, 100)
    assert alerts(tmp_path) == {}  # a night without a hunt says nothing about it
    write(tmp_path, 3, "hunt", findings=[finding("F-abcd")])  # the same bug, shrunk to another case
    assert list(alerts(tmp_path)) == ["still failing"]
    assert alerts(tmp_path)["still failing"].commands[1].startswith(span(0, 1))
    write(tmp_path, 4, "hunt")
    assert list(alerts(tmp_path)) == ["not seen"]
    write(tmp_path, 4, "replay", minute=1)
    assert list(alerts(tmp_path)) == ["fixed"]


def test_an_accepted_finding_leaves_the_night_green(tmp_path):
    write(tmp_path, 0, "hunt", findings=[finding()])
    write(tmp_path, 1, "hunt", findings=[finding(known="upstream knows")])
    assert alerts(tmp_path) == {}


def test_a_slowdown_is_red_once_it_is_confirmed_and_only_that_night(tmp_path):
    for night in range(10):
        bench(tmp_path, night, 100 + night % 3)
    for night, times, label in [
        (10, [120], "maybe slower"),
        (10, [120, 121, 119], "slower"),
        (11, [120], "still slower"),
        (12, [100], "faster"),
    ]:
        bench(tmp_path, night, *times)
        (item,) = alerts(tmp_path).values()
        assert (item.label, verdicts(tmp_path)[0].red) == (label, label == "slower")
        assert item.commands == ([] if label == "faster" else [f"{span(9, night)} --bench {CONFIG}"])
    bench(tmp_path, 13, 100)
    assert alerts(tmp_path) == {}


def test_other_gpus_and_peers_are_not_compared_with_the_target(tmp_path):
    for night in range(10):
        write(
            tmp_path / "a",
            night,
            "bench",
            target=f"{TARGET} vllm",
            timings=[timing(50 + 90 * (night == 9), target="vllm"), timing(100)],
        )
    bench(tmp_path / "b", 9, 300, 300, 300, environment={"gpu": "NVIDIA A100"})
    found = {
        each.history.device: (each.history.target, len(each.history.nights), each.alerts)
        for each in verdicts(tmp_path)
    }
    assert found == {"NVIDIA H100": (TARGET, 10, []), "NVIDIA A100": (TARGET, 1, [])}


def test_an_error_that_triples_is_shown_with_the_rounding_and_the_upgrade_behind_it(tmp_path):
    for night in range(10):
        write(tmp_path, night, "hunt", paths=[path(0.1 + night % 3 / 100)], roundings={"bf16": {}})
    facts = {"commit": commit(9), "triton": "3.7.0+git"}
    write(tmp_path, 10, "hunt", paths=[path(0.33)], roundings={"bf16": {"gemm1": "bf16"}}, environment=facts)
    found = alerts(tmp_path)
    assert "dense in bf16 is 3.0 times as large" in found["less accurate"].title
    assert "gemm1 from unrounded to bf16" in found["rounding"].title
    assert found["rounding"].commands == [
        f"moehunt bisect {TARGET} --package triton --good 3.6.0 --bad 3.7.0 --rounding"
    ]
    assert not verdicts(tmp_path)[0].red


@pytest.mark.parametrize(
    ("command", "fields"),
    [
        ("hunt", {"counts": Counts(refused=9)}),
        ("hunt", {"stopped_by": "error", "environment": {"gpu": None, "device": None}}),
        ("bench", {"timings": [timing(0, outcome="failed", reason="wrong")]}),
    ],
)
def test_a_night_that_proved_nothing_or_timed_a_wrong_output_is_red(tmp_path, command, fields):
    write(tmp_path, 0, "hunt")
    write(tmp_path, 1, command, **fields)
    assert [each.red for each in verdicts(tmp_path)] == [True]
    assert report([tmp_path], out=tmp_path, summary=None) == 0


def test_a_benchmark_that_timed_nothing_is_pointed_out(tmp_path):
    write(tmp_path, 0, "bench", timings=[timing(0, outcome="refused", reason="no bf16")])
    assert alerts(tmp_path)["not timed"].lines == [f"{CONFIG}: no bf16"]
    assert verdicts(tmp_path)[0].totals == "0 cases judged, 0 configs timed"


def test_runs_without_a_nights_name_are_merged_until_a_command_repeats(tmp_path):
    for minute, command, seconds in [(0, "hunt", 600), (1, "hunt", 600), (20, "bench", 9), (30, "hunt", 9)]:
        write(tmp_path, 0, command, minute=minute, seconds=seconds, environment=UNNAMED, findings=[finding()])
    write(tmp_path, 0, "replay", minute=40, environment=UNNAMED)
    shutil.copytree(tmp_path / "000", tmp_path / "a copy")
    (history,) = read_history([tmp_path])[0]
    assert [[run.command for run in night.runs] for night in history.nights] == [
        ["hunt", "hunt", "bench"],
        ["hunt"],
    ]
    assert len(history.nights[0].findings) == 1


def test_truncated_and_foreign_files_are_skipped_with_a_warning(tmp_path, capsys):
    runs = tmp_path / "runs"
    shutil.copytree(Path(__file__).parents[1] / "stored" / "v1", runs / "first release")
    cut, foreign, newer = (write(runs, night, "hunt") / "run.json" for night in range(3))
    newer.write_text(json.dumps(json.loads(newer.read_text()) | {"version": 99}))
    cut.write_text(cut.read_text()[:200])
    foreign.write_text('{"runs": 3}')
    (runs / "notes.txt").touch()
    assert report([runs], out=tmp_path / "page.html", summary=None) == 0
    warnings = capsys.readouterr().err.splitlines()
    assert all(
        str(file) in line
        for file, line in zip((cut, foreign, newer, runs / "notes.txt"), warnings, strict=True)
    )
    assert "notes.txt" in (tmp_path / "page.html").read_text()
    for empty, words in (
        (cut.parent, "holds no run .* not valid JSON"),
        (tmp_path / "nowhere", "no such folder"),
    ):
        with pytest.raises(InvalidInput, match=words):
            report([empty], out=tmp_path, summary=None)


def test_the_job_summary_keeps_a_targets_words_in_code(tmp_path):
    write(tmp_path / "runs", 0, "hunt", findings=[finding(mistake="``\n\n# [a](b) @all")])
    (tmp_path / "summary.md").write_text("earlier\n")
    report([tmp_path / "runs"], out=tmp_path, summary=tmp_path / "summary.md")
    lines = (tmp_path / "summary.md").read_text().splitlines()
    assert lines[:2] == ["earlier", "## Red: 1 new finding"]
    assert "**new** ``` F-1234 dropped option: `` # [a](b) @all ```" in lines
