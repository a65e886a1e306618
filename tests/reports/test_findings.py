"""A finding's verdict, its squares in the strip and its commands follow from what became of its case."""

import shlex

import pytest
from histories.invented import CASE, TARGET, commit, finding, recheck, timing, write

from moehunt.reports.history.page import sections_of
from moehunt.reports.history.reading import read_history
from moehunt.reports.records.findings import Failure
from moehunt.reports.records.run import Counts

FOUND = finding()
NAME_ERROR = Failure(check="exception", kind="exception", summary="NameError: limit", site="NameError")
OTHER_CASE = CASE.replace(tokens=2)
UNNAMED = {"night": None}


def section(folder):
    (only,) = sections_of(read_history([folder])[0])
    return only


def labels(folder):
    return [each.label for each in section(folder).alerts]


def bisect_ends(folder):
    """The nights of --good and --bad in the first alert's bisect command."""
    words, nights = (
        shlex.split(section(folder).alerts[0].commands[1]),
        {commit(at)[:12]: at for at in range(9)},
    )
    return [nights[words[words.index(flag) + 1]] if flag in words else None for flag in ("--good", "--bad")]


def night(folder, number, outcome, found=FOUND, **fields):
    """A hunt that misses the finding, and a replay of its case."""
    write(folder, number, "hunt", **fields)
    failure = {"failed": found.failure, "failed_otherwise": NAME_ERROR}.get(outcome)
    findings = [finding(found.id, failure=failure, case=found.case)] if failure else []
    rechecks = [recheck(found, outcome, "its detail" if outcome in ("refused", "failed_otherwise") else "")]
    write(folder, number, "replay", minute=1, rechecks=rechecks, findings=findings, **fields)


def test_a_finding_is_new_then_old_then_fixed(tmp_path):
    write(tmp_path, 0, "hunt")
    case = write(tmp_path, 1, "hunt", findings=[FOUND]) / "findings" / "F-1234.json"
    assert labels(tmp_path) == ["new"]
    assert section(tmp_path).alerts[0].commands == [
        f"moehunt replay {case} --target {TARGET} --device cuda",
        f"moehunt bisect {TARGET} --bad {commit(1)[:12]} --case {case} --device cuda",
    ]
    write(tmp_path, 2, "hunt", findings=[finding("F-abcd")])
    assert (labels(tmp_path), bisect_ends(tmp_path)) == (["still failing"], [None, 1])
    night(tmp_path, 3, "passed", finding("F-abcd"))
    assert labels(tmp_path) == ["fixed"]
    write(tmp_path, 4, "hunt")
    assert labels(tmp_path) == []
    assert [each.severity for each in section(tmp_path).strip] == ["good", "bad", "bad", "good", "good"]


@pytest.mark.parametrize(
    ("outcome", "line"),
    [
        ("failed_otherwise", "Its case failed in another way: its detail"),
        ("refused", "Its case was refused: its detail"),
        ("inconclusive", "Its case could not be judged"),
    ],
)
def test_only_a_pass_is_a_fix(tmp_path, outcome, line):
    write(tmp_path, 0, "hunt", findings=[FOUND])
    night(tmp_path, 1, outcome)
    (alert,) = section(tmp_path).alerts
    assert (alert.severity, alert.label, alert.lines[1]) == ("bad", "not fixed", line)
    assert bisect_ends(tmp_path) == [None, 0]
    write(tmp_path, 2, "hunt", findings=[FOUND])
    assert labels(tmp_path) == ["still failing"]
    assert [each.severity for each in section(tmp_path).strip] == ["bad"] * 3


def test_it_stays_red_through_runs_that_do_not_try_its_case(tmp_path):
    write(tmp_path, 0, "hunt", findings=[FOUND])
    write(tmp_path, 1, "bench", timings=[timing(100)], environment=UNNAMED)
    assert section(tmp_path).headline == "Red: 1 earlier finding"
    write(tmp_path, 2, "hunt", only=["dtype=fp16"])
    (alert,) = section(tmp_path).alerts
    assert alert.lines[1] == "Its case was not tried tonight. On 2026-01-01 it failed"
    timeline = alert.finding.timeline(section(tmp_path).history.nights)
    assert [(each[0].outcome, len(each)) for each in timeline] == [("failed", 1), ("not_tried", 2)]


def test_a_plain_replay_counts_and_the_next_night_checks_its_pass(tmp_path):
    write(tmp_path, 0, "hunt", findings=[FOUND])
    write(tmp_path, 1, "replay", rechecks=[recheck(FOUND, "passed")], environment=UNNAMED | {"dirty": "yes"})
    assert (labels(tmp_path), len(section(tmp_path).history.nights)) == (["fixed"], 1)
    write(tmp_path, 2, "hunt")
    assert [each.finding for each in section(tmp_path).findings.cases_to_replay()] == [FOUND]


def test_every_case_of_a_bug_must_pass(tmp_path):
    later = finding("F-abcd", case=OTHER_CASE)
    write(tmp_path, 0, "hunt", findings=[FOUND])
    write(tmp_path, 1, "hunt", findings=[later])
    night(tmp_path, 2, "passed", later)
    assert labels(tmp_path) == ["not fixed"]
    assert [each.finding for each in section(tmp_path).findings.cases_to_replay()] == [FOUND]


def test_two_bugs_with_one_id_are_apart(tmp_path):
    write(tmp_path, 0, "hunt", findings=[FOUND])
    write(tmp_path, 1, "hunt", findings=[finding(failure=NAME_ERROR, case=OTHER_CASE, known="accepted")])
    write(tmp_path, 2, "hunt", findings=[finding(mistake="gate and up are swapped")], fixed=[FOUND.id])
    assert labels(tmp_path) == ["new", "not fixed", "known"]


def test_an_accepted_finding_leaves_the_night_green_and_excuses_no_other_case(tmp_path):
    known = finding("F-renamed", known="upstream knows")
    write(tmp_path, 0, "hunt", findings=[FOUND])
    write(tmp_path, 1, "hunt", findings=[known])
    assert labels(tmp_path) == []
    write(tmp_path, 2, "hunt", findings=[known, finding("F-worse", case=OTHER_CASE)])
    write(tmp_path, 3, "hunt", findings=[known])
    assert [each.title[:7] for each in section(tmp_path).alerts] == ["F-worse"]


def test_a_case_that_is_now_refused_can_be_accepted(tmp_path):
    write(tmp_path, 0, "hunt", findings=[FOUND])
    night(tmp_path, 1, "refused", flags=["--known", "our known.json"])
    words = shlex.split(section(tmp_path).alerts[0].commands[-1])
    assert (words[1], words[3:8]) == ("accept", ["--target", TARGET, "--known", "our known.json", "--reason"])
    write(tmp_path, 2, "hunt", fixed=[FOUND.id])
    assert not section(tmp_path).red and "fixed" not in labels(tmp_path)


def test_a_flaky_case_that_passes_is_not_called_fixed(tmp_path):
    write(tmp_path, 0, "hunt", findings=[finding(flaky=True)])
    night(tmp_path, 1, "passed")
    assert labels(tmp_path) == ["not seen"]


def test_one_nights_name_over_three_commits_is_three_nights(tmp_path):
    for number in range(3):
        facts = {"night": "CI", "commit": commit(number)}
        write(tmp_path, 0, "hunt", minute=number, environment=facts, findings=[FOUND] if number else [])
    strip = section(tmp_path).strip
    assert [(each.night.commit, each.severity) for each in strip] == [
        (commit(0), "good"),
        (commit(1), "bad"),
        (commit(2), "bad"),
    ]
    assert bisect_ends(tmp_path) == [None, 1]


def test_the_parts_of_a_nightly_stay_together_if_someone_commits_meanwhile(tmp_path):
    for minute, command in enumerate(("hunt", "bench")):
        folder = write(tmp_path, 0, command, minute=minute, environment={"commit": commit(minute)})
    folder.parent.rename(tmp_path / "20260101-020000-0abc")
    assert len(section(tmp_path).history.nights) == 1


@pytest.mark.parametrize(
    ("at_the_pass", "at_the_return", "ends"),
    [
        ({}, {}, [1, 3]),
        ({"dirty": "yes"}, {}, [None, 0]),
        ({"triton": "3.5.0"}, {}, [None, 0]),
        ({}, {"commit": commit(0)}, [None, 0]),
    ],
    ids=["it is known", "uncommitted", "another triton", "rolled back"],
)
def test_good_is_a_commit_at_which_the_case_passed(tmp_path, at_the_pass, at_the_return, ends):
    write(tmp_path, 0, "hunt", findings=[FOUND])
    night(tmp_path, 1, "passed", environment=at_the_pass)
    write(tmp_path, 2, "hunt")
    write(tmp_path, 3, "hunt", findings=[FOUND], environment=at_the_return)
    assert (labels(tmp_path), bisect_ends(tmp_path)) == (["new"], ends)


def test_a_finding_in_uncommitted_changes_has_no_bisect_command(tmp_path):
    write(tmp_path, 0, "hunt", findings=[FOUND], environment={"dirty": "yes"})
    (alert,) = section(tmp_path).alerts
    assert len(alert.commands) == 1 and "uncommitted" in alert.lines[-1]


def test_a_hang_is_fixed_only_within_its_own_timeout(tmp_path):
    hang = finding(failure=Failure(check="hang", kind="hang", summary="no answer in 2 s"))
    write(tmp_path, 0, "hunt", findings=[hang])
    assert all("--timeout 2s" in each for each in section(tmp_path).alerts[0].commands)
    night(tmp_path, 1, "passed", hang, flags=["--timeout", "60s"])
    assert labels(tmp_path) == ["not fixed"]
    night(tmp_path, 2, "passed", hang, flags=["--timeout", "2s"])
    assert labels(tmp_path) == ["fixed"]


def test_a_broken_contract_is_fixed_only_under_that_contract(tmp_path):
    (tmp_path / ".pins.json").touch()
    broken = finding(failure=Failure(check="contract", kind="changed rounding", summary="gemm1 is rounded"))
    pinned = {"flags": ["--contract", ".pins.json"], "directory": str(tmp_path)}
    write(tmp_path, 0, "hunt", findings=[broken], **pinned)
    night(tmp_path, 1, "passed", broken, directory=str(tmp_path))
    replay = f"moehunt replay 000/hunt-0/findings/F-1234.json --target {TARGET} --contract .pins.json"
    assert section(tmp_path).alerts[0].commands[0] == replay
    night(tmp_path, 2, "passed", broken, **pinned)
    assert labels(tmp_path) == ["fixed"]


@pytest.mark.parametrize(
    ("fields", "label"),
    [
        ({"counts": Counts(judged=1)}, "fixed"),
        ({"counts": Counts(judged=1, failed=1), "findings": [FOUND]}, "still failing"),
        ({"counts": Counts(judged=1, failed=1), "findings": [finding(failure=NAME_ERROR)]}, "not fixed"),
        ({"counts": Counts(refused=1)}, "not fixed"),
        ({"counts": Counts(judged=2)}, "not fixed"),
    ],
)
def test_a_replay_of_the_first_release_shows_a_pass_only_by_its_counts(tmp_path, fields, label):
    write(tmp_path, 0, "hunt", findings=[FOUND])
    for folder in (write(tmp_path, 1, "hunt"), write(tmp_path, 1, "replay", minute=1, **fields)):
        folder.rename(folder.with_name(folder.name.partition("-")[0]))
    assert labels(tmp_path) == [label]
