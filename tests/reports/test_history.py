"""From run folders to a verdict."""

import json
import shutil
from pathlib import Path

import pytest
from histories.invented import CONFIG, TARGET, commit, finding, path, timing, write

from moehunt.cases.errors import InvalidInput
from moehunt.harness.cli.report import report
from moehunt.reports.history.charts import speed_charts
from moehunt.reports.history.page import sections_of
from moehunt.reports.history.reading import read_history
from moehunt.reports.history.trends import lasting_slowdowns
from moehunt.reports.records.run import Counts, Shard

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


def bench_series(folder, nights, times, repeats=1, **fields):
    """`times(night)` gives a time for each (config, target). The last night is measured `repeats` times."""
    for night in range(nights):
        timings = [timing(time * (1 + night % 3 / 200), *key) for key, time in times(night).items()]
        for minute in range(repeats if night == nights - 1 else 1):
            write(folder, night, "bench", minute=minute, timings=timings, **fields)


def test_configs_that_slowed_on_different_nights_get_their_own_dates_and_commands(tmp_path):
    starts = {CONFIG: 11, CONFIG._replace(tokens=1): 14, CONFIG._replace(tokens=2): 14}
    bench_series(
        tmp_path,
        16,
        lambda night: {(each, TARGET): 130 if night >= at else 100 for each, at in starts.items()},
    )
    earlier, later = verdicts(tmp_path)[0].alerts
    assert earlier.commands == [f"{span(10, 15)} --bench {CONFIG}"]
    assert earlier.lines[-1] == f"First seen on 2026-01-12, at {commit(11)[:9]}: Change 11"
    assert later.commands[0].startswith(span(13, 15))
    assert "1 other config" in later.title and "2026-01-15" in later.lines[-1]


def test_errors_that_grew_on_different_nights_get_their_own_commands(tmp_path):
    for night in range(16):
        paths = [path(0.4 if night >= start else 0.1, f"from {start}") for start in (11, 14)]
        write(tmp_path, night, "hunt", paths=paths)
    commands = sorted(command for each in verdicts(tmp_path)[0].alerts for command in each.commands)
    assert commands == sorted(f"{span(good, 15)} --rounding" for good in (10, 13))


@pytest.mark.parametrize(
    ("own", "peers", "peers_from", "label"),
    [
        (1.2, (1.2, 1.22), 12, "machine"),
        (0.8, (0.8, 0.8), 12, "machine"),
        (1.2, (1.2, 1.0), 12, "slower"),
        (1.08, (1.045, 1.045), 12, "slower"),
        (1.4, (1.2, 1.2), 12, "slower"),
        (1.2, (0.8, 0.8), 12, "slower"),
        (1.2, (1.2, 1.2), 10, "slower"),
    ],
)
def test_a_step_that_every_peer_shares_is_blamed_on_the_machine(tmp_path, own, peers, peers_from, label):
    def times(night):
        others = {
            (CONFIG, f"peer{at}"): 200 * each if night >= peers_from else 200 for at, each in enumerate(peers)
        }
        return {(CONFIG, TARGET): 100 * own if night == 12 else 100} | others

    bench_series(tmp_path, 13, times, repeats=3)
    (section,) = verdicts(tmp_path)
    (alert,) = section.alerts
    blames_commits = label == "slower"
    assert (alert.label, section.red, bool(alert.commands)) == (label, blames_commits, blames_commits)
    assert bool(lasting_slowdowns(section.series)) == blames_commits


@pytest.mark.parametrize(("peer", "labels"), [(115, ["still slower"]), (200, [])])
def test_an_old_slowdown_keeps_its_command_and_is_an_alert_while_it_costs_the_lead(tmp_path, peer, labels):
    bench_series(
        tmp_path, 24, lambda night: {(CONFIG, TARGET): 130 if night >= 12 else 100, (CONFIG, "vllm"): peer}
    )
    (section,) = verdicts(tmp_path)
    ((listed,),) = lasting_slowdowns(section.series).values()
    assert [each.label for each in section.alerts] == labels
    for each in (listed, *section.alerts):
        assert each.commands == [f"{span(11, 23)} --bench {CONFIG}"]
        assert ("it trails vllm (0.88x)" in each.lines[0]) == bool(labels)
    ((times, leads),) = speed_charts(section.series).values()
    assert [(line.name, line.values[0]) for line in times.lines] == [
        (TARGET, pytest.approx(100)),
        ("vllm", peer),
    ]
    assert leads.lines[0].values[[0, -1]] == pytest.approx([peer / 100, peer / 130])


def test_each_lasting_slowdown_is_bisected_up_to_the_next_step(tmp_path):
    levels = [time for time in (100, 130, 170, 250, 170) for _ in range(8)]
    bench_series(tmp_path, len(levels), lambda night: {(CONFIG, TARGET): levels[night]})
    (listed,) = lasting_slowdowns(verdicts(tmp_path)[0].series).values()
    assert [each.commands for each in listed] == [
        [f"{span(*ends)} --bench {CONFIG}"] for ends in ((7, 15), (15, 23))
    ]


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
        ("hunt", {"counts": Counts(judged=9, passed_with_tokens=0)}),
        ("hunt", {"stopped_by": "running"}),
        ("hunt", {"stopped_by": "interrupt"}),
        ("hunt", {"stopped_by": "interrupt", "environment": UNNAMED, "counts": Counts()}),
        ("hunt", {"stopped_by": "interrupt", "environment": UNNAMED, "seed": 1, "shard": Shard(1, 1)}),
        ("bench", {"stopped_by": "running", "target": f"{TARGET} vllm"}),
        ("bench", {"counts": Counts(refused=1), "timings": [timing(0, outcome="refused")]}),
        ("hunt", {"stopped_by": "error", "environment": {"gpu": None, "device": None}}),
        ("bench", {"timings": [timing(0, outcome="failed", reason="wrong")]}),
    ],
)
def test_a_night_that_proved_nothing_or_timed_a_wrong_output_is_red(tmp_path, command, fields):
    write(tmp_path, 0, "hunt")
    write(tmp_path, 1, command, **fields)
    assert [each.red for each in verdicts(tmp_path)] == [True]
    assert report([tmp_path], out=tmp_path, summary=None) == 0
    write(tmp_path, 2, "hunt")
    assert [each.severity for each in verdicts(tmp_path)[0].strip[:2]] == ["good", "bad"]


def test_a_benchmark_does_not_hide_a_killed_night(tmp_path):
    write(tmp_path, 0, "hunt", stopped_by="running")
    bench(tmp_path, 1, 100, environment=UNNAMED)
    assert alerts(tmp_path)["broken"].lines == ["That was on 2026-01-01, and no hunt has run since."]


def test_a_plain_hunt_that_its_user_stopped_is_not_red(tmp_path):
    write(tmp_path, 0, "hunt", stopped_by="interrupt", environment=UNNAMED)
    assert [(each.severity, each.label) for each in verdicts(tmp_path)[0].alerts] == [("watch", "cut short")]


def test_a_killed_shard_is_red_until_it_is_run_again(tmp_path):
    fields = {"seed": 1, "environment": UNNAMED}
    write(tmp_path, 0, "hunt", shard=Shard(1, 2), **fields)
    write(tmp_path, 0, "hunt", minute=1, shard=Shard(2, 2), stopped_by="running", **fields)
    assert alerts(tmp_path)["broken"].title == "shard 2/2 of moehunt hunt was killed, or is still running"
    assert alerts(tmp_path)["merged"].title.startswith("1 of 2 shards")
    write(tmp_path, 0, "hunt", minute=9, shard=Shard(2, 2), **fields)
    assert list(alerts(tmp_path)) == ["merged"]


def test_a_named_night_that_goes_on_after_another_run_is_the_latest(tmp_path):
    write(tmp_path, 0, "hunt")
    write(tmp_path, 0, "bench", minute=1, timings=[timing(100)], environment=UNNAMED)
    write(tmp_path, 0, "hunt", minute=2, stopped_by="running")
    assert list(alerts(tmp_path)) == ["broken"]


def test_a_config_that_failed_is_red_until_it_is_run_again(tmp_path):
    flags = ["--device", "cuda:1", "--timeout", "9s", "--python", "their env"]
    write(tmp_path, 0, "bench", timings=[timing(0, outcome="failed", reason="wrong")], flags=flags)
    write(tmp_path, 1, "hunt")
    assert alerts(tmp_path)["wrong"].commands == [
        f"moehunt bench {TARGET} --shape qwen3-30b --format bf16 --tokens 16 --routing even "
        "--device cuda:1 --timeout 9s --python 'their env'"
    ]
    bench(tmp_path, 2, 100)
    assert list(alerts(tmp_path)) == ["fixed"]
    assert [each.severity for each in verdicts(tmp_path)[0].strip] == ["bad", "bad", None]


def test_a_narrowed_hunt_says_so_and_the_commands_of_steps_carry_the_settings(tmp_path):
    flags = ["--contract", "pins.json", "--python", "env"]
    for night in range(11):
        fields = {"roundings": {"bf16": {"gemm1": "bf16"} if night == 10 else {}}, "only": ["dtype=bf16"]}
        write(tmp_path, night, "hunt", flags=flags, **fields)
        bench(tmp_path, night, 130 if night == 10 else 100 + night % 3, flags=flags[2:])
    (section,) = verdicts(tmp_path)
    assert section.totals.startswith("100 cases judged with --only dtype=bf16")
    assert section.strip[0].text == "only dtype=bf16"
    assert [each.commands for each in section.alerts] == [
        [f"{span(9, 10)} --bench {CONFIG} --python env"],
        [f"{span(9, 10)} --rounding --only dtype=bf16 --python env"],
    ]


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
