"""`--shard`, and the report that merges the shards."""

from datetime import UTC, datetime, timedelta
from itertools import chain, islice, takewhile

import msgspec
import pytest
from support import SMALL, function

from moehunt.cases.errors import InvalidInput
from moehunt.cases.fields import flatten
from moehunt.cases.search.space import Space
from moehunt.harness.cli.report import report
from moehunt.harness.config.options import choose_seed, parse_shard
from moehunt.harness.hunt.schedule.order import Schedule
from moehunt.harness.hunt.schedule.shards import WHOLE, shard_of
from moehunt.harness.targets.signature import read_signature
from moehunt.reports.history.reading import read_history
from moehunt.reports.records.findings import CaseFile, Failure, Finding
from moehunt.reports.records.run import Counts, OptionResult, Run, Shard, save_run

SPACE = read_signature(function("minimal"), gpu=False).space()
SAVED = [CaseFile(case=SMALL.replace(routing="given", tokens=tokens)) for tokens in range(1, 6)]
SHARDS = [Shard(index, 3) for index in (1, 2, 3)]


def drawn(shard, refuses=lambda case: False):
    """The cases up to the sweep's end, and some of the random ones."""
    schedule, swept = Schedule([SPACE], 7, "interpreter", shard), []
    tasks = chain(schedule.replays(SAVED), schedule.tasks())
    for task in takewhile(lambda task: not schedule.sweep_finished, tasks):
        swept.append(task.case)
        if not refuses(task.case):
            schedule.judged(task)
    return swept, [task.case for task in islice(tasks, 10)]


def pairs(cases):
    varied = [name for name, values in SPACE.options.items() if len(values) > 1]
    return {(a, each[a], b, each[b]) for each in map(flatten, cases) for a in varied for b in varied}


def test_a_saved_case_names_the_knobs_that_it_runs_with():
    """Or a known finding that needs a knob's first value would not match its failure."""
    space = Space(SPACE.limits | {"backend": ("a", "b"), "tile": (None, "thin")})
    for only, knobs in (({}, {"backend": "a"}), ({"backend": ("b",)}, {"backend": "b"})):
        (task,) = Schedule([space.narrowed(only)], 7, "cpu").replays(SAVED[:1])
        assert task.case == SAVED[0].case.replace(knobs=knobs)


def test_the_largest_seed_gives_cases_that_a_file_can_hold():
    firsts = [next(Schedule([SPACE], 2**63 - 1, "cpu", shard).tasks()).case for shard in SHARDS]
    assert [case.seed % 3 for case in firsts] == [0, 1, 2]
    assert [msgspec.json.decode(msgspec.json.encode(case), type=type(case)) for case in firsts] == firsts


def test_the_shards_share_out_the_cases_and_together_finish_the_sweep():
    sweeps, randoms = zip(*map(drawn, SHARDS), strict=True)
    whole, _ = drawn(WHOLE)
    own = [set(map(msgspec.json.encode, chain(*each))) for each in zip(sweeps, randoms, strict=True)]
    assert sum(map(len, own)) == len(set().union(*own))
    swept = list(chain(*sweeps))
    assert [swept.count(each.case) for each in SAVED] == [1] * len(SAVED)
    assert pairs(swept) == pairs(whole)
    assert {0, 1, 300} <= {case.tokens for case in swept}
    assert max(map(len, sweeps)) < len(whole) / 2


def test_a_refused_goal_is_retried_by_one_shard():
    def refuses(case):
        return case.experts == 257 and case.dtype == "fp16"

    tries = [sum(map(refuses, drawn(shard, refuses)[0])) for shard in SHARDS]
    assert sorted(tries)[:2] == [0, 0] and max(tries) >= 3


def test_counts_are_shared_out_and_bad_shards_are_refused():
    assert [len(shard_of(shard, range(100), "--examples")) for shard in SHARDS] == [34, 33, 33]
    assert parse_shard(" 2 / 3") == SHARDS[1]
    for text in ("0/3", "4/3", "3", "1/0", "a/b", "-1/3", ""):
        with pytest.raises(InvalidInput, match="I from 1 to N"):
            parse_shard(text)
    with pytest.raises(InvalidInput, match="more shards than --examples"):
        shard_of(SHARDS[0], range(2), "--examples")
    with pytest.raises(InvalidInput, match="needs a --seed"):
        choose_seed(None, SHARDS[0])


def save_shard(folder, shard, hours, seed=7):
    """Each on another processor, and long after the last has ended."""
    failure = Failure(check="budget", kind="dropped option", summary="no effect", mistake="no limit")
    run = Run(
        command="hunt",
        target="kernel.py:f",
        started=datetime(2026, 1, 1, tzinfo=UTC) + timedelta(hours=hours),
        seed=seed,
        shard=shard,
        seconds=60,
        environment={"device": "cpu", "processor": f"model {shard.index}"},
        counts=Counts(judged=100),
        options=[OptionResult(option="top_k", value=str(k), covered=k == shard.index) for k in (1, 2, 3)],
        findings=[Finding(id=f"F-{shard.index}", failure=failure, case=SMALL, occurrences=4)],
    )
    save_run(run, folder / "runs" / f"{seed}-{shard.index}")


def test_the_report_merges_the_shards_and_names_a_missing_one(tmp_path, capsys):
    def verdict():
        report([tmp_path / "runs"], out=tmp_path, summary=None)
        return capsys.readouterr().out

    save_shard(tmp_path, SHARDS[2], 0)
    save_shard(tmp_path, SHARDS[0], 1)
    assert "moehunt hunt --seed 7 lacks shard 2/3" in verdict()
    save_shard(tmp_path, SHARDS[1], 2)
    text = verdict()
    assert text.startswith("Red: 1 new finding (") and "lacks" not in text
    assert "300 cases judged, 1 finding, 3 of 3 option values covered" in text
    assert "in 12 cases" in (tmp_path / "report.html").read_text()
    save_shard(tmp_path, SHARDS[2], 3, seed=8)
    (track,), _ = read_history([tmp_path / "runs"])
    assert [len(night.runs) for night in track.nights] == [3, 1]
