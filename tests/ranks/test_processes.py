"""The life of a group: deadlocks, crashes, its sockets, and what is left afterwards."""

import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest
from support import COMMAND, moehunt, write_target

START = "    size, local, x ="


def on_empty_rank(statement):
    return [(START, f"    if not len(hidden_states):\n        {statement}\n{START}")]


def processes(judge):
    return [rank.pid for rank in judge.groups.of_size(2)._ranks]


def survivors(family):
    """Waits for them to end. A zombie has ended, whether or not the machine's init reaps it."""

    def is_alive(process):
        with suppress(psutil.NoSuchProcess):
            return process.status() != psutil.STATUS_ZOMBIE

    deadline = time.monotonic() + 60
    while (family := list(filter(is_alive, family))) and time.monotonic() < deadline:
        time.sleep(0.05)
    return family


@pytest.fixture(scope="module")
def judge(ranks):
    return ranks(
        on_empty_rank("return hidden_states"),
        on_empty_rank("import ctypes; ctypes.string_at(0)"),
        on_empty_rank("raise ValueError('no tokens')"),
        on_empty_rank("raise NotImplementedError('no tokens')"),
        [(START, f"    dist.all_reduce(torch.zeros(8 + 8 * process_group.rank()))\n{START}")],
        [(START, f"    print('a line')\n{START}")],
    )


def test_a_group_lives_across_cases_and_listens_on_loopback_only(judge):
    before = processes(judge)
    assert [judge(seed=seed).outcome for seed in (1, 2)] == ["passed", "passed"]
    assert processes(judge) == before
    addresses = {each.laddr.ip for pid in before for each in psutil.Process(pid).net_connections("inet")}
    assert addresses
    assert addresses <= {"127.0.0.1", "::1"}


def test_a_deadlock_shows_where_each_rank_stood(judge, monkeypatch):
    before = [psutil.Process(pid) for pid in processes(judge)]
    with monkeypatch.context() as patch:
        patch.setattr(judge.groups, "timeout", 5)
        failure = judge(rank_tokens="first_empty").failure
    assert (failure.check, failure.kind) == ("hang", "deadlock")
    first, second = failure.evidence.splitlines()
    assert first == "rank 0: has returned"
    assert second.startswith("rank 1: waits in all_to_all_single, at kernel.py:")
    assert survivors(before) == []
    assert judge().outcome == "passed"


@pytest.mark.parametrize(("index", "site"), [(1, "was killed by SIGSEGV"), (2, "ValueError in kernel.py")])
def test_one_ranks_crash_or_exception_is_that_ranks_finding(judge, index, site):
    failure = judge(index, rank_tokens="last_empty").failure
    assert failure.site.startswith(site)
    assert failure.evidence.startswith("rank 1 of 2: ")
    assert "kernel.py:" in failure.evidence
    assert judge(index).outcome == "passed"


def test_collectives_of_unequal_size_are_a_deadlock_though_gloo_aborts(judge):
    failure = judge(4).failure
    assert (failure.check, failure.kind, failure.site) == ("hang", "deadlock", "")
    assert failure.evidence.startswith("rank 0 of 2: ")


def test_what_the_ranks_print_is_passed_on_unchanged(judge, capsys):
    judge()
    capsys.readouterr()
    assert judge(5).outcome == "passed"
    assert set(capsys.readouterr().err.splitlines()) == {"a line"}


def test_one_ranks_refusal_refuses_the_case(judge):
    assert judge(3, rank_tokens="last_empty").refusal == "no tokens"


@pytest.mark.usefixtures("no_production_sizes")
def test_a_hunt_shrinks_the_ranks_and_its_script_starts_its_own(tmp_path):
    """The bug needs a third rank, and the case that is replayed first has four."""
    write_target(
        tmp_path, ("    return out.to(", "    return (out * (1 + (size > 2))).to("), file="all_to_all.py"
    )
    source = (tmp_path / "kernel.py").read_text()
    limits = {"ep_size": [2, 3, 4], "rank_tokens": "equal", "rank_load": None, "two_layers": False}
    limits |= {
        "dtype": "fp32",
        "shared_experts": 0,
        "hidden": 4,
        "intermediate": 4,
        "top_k": 1,
        "contiguous": True,
    }
    limits |= dict.fromkeys(("hidden_values", "logit_values", "weight_values"), "normal")
    (tmp_path / "kernel.py").write_text(f"{source}\nmoe.supports = {limits}")
    case = '"tokens": 8, "experts": 4, "top_k": 1, "hidden": 4, "intermediate": 4, "routing": "given"'
    case += ', "ep_size": 4, "rank_tokens": "equal"'
    (tmp_path / "four.json").write_text(f'{{"format": "moehunt-case", "version": 1, "case": {{{case}}}}}')
    options = ("--device", "cpu", "--workers", 1)
    ran = moehunt(
        tmp_path, "hunt", "kernel.py:moe", "--cases", "four.json", "--examples", 1, "--seed", 1, *options
    )
    (finding,) = ran.run.findings
    assert (finding.case.ep_size, finding.case.tokens, finding.case.experts) == (3, 3, 3)
    assert ran.run.environment["ranks"] == "gloo on the CPU"

    (saved,) = tmp_path.rglob(f"{finding.id}.json")
    replayed = moehunt(tmp_path, "replay", saved, "--target", "kernel.py:moe", "--script", "--device", "cpu")
    assert replayed.code == 1, replayed
    (script,) = tmp_path.rglob("repro_*.py")
    for code, words in ((1, "DEFECT: 3 of 3 rows are wrong"), (0, "OK: ")):
        done = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=300)
        assert (done.returncode, words in done.stdout) == (code, True), done
        write_target(tmp_path, file="all_to_all.py")


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_no_process_and_no_file_outlives_a_hunt_that_is_interrupted(tmp_path, ending, monkeypatch):
    wait = "    open(f'waiting{dist.get_rank()}', 'w').close(); __import__('time').sleep(600)\n"
    write_target(tmp_path, (START, wait + START), file="all_to_all.py")
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(scratch))
    words = [
        "hunt",
        "kernel.py:moe",
        "--only",
        "ep_size=2",
        "--device",
        "cpu",
        "--workers",
        "1",
        "--timeout",
        "9m",
    ]
    with psutil.Popen([*COMMAND, *words, "--time", "9m"], cwd=tmp_path) as hunt:
        try:
            while len(list(tmp_path.glob("waiting*"))) < 2:
                assert hunt.poll() is None
                time.sleep(0.05)
            family = hunt.children(recursive=True)
            assert list(scratch.glob("moehunt-ranks-*/*"))
        finally:
            hunt.send_signal(ending)
    assert len(family) >= 5  # the fork server, the worker, the ranks' server and two ranks
    assert survivors(family) == []
    assert list(scratch.glob("moehunt-ranks-*")) == []
