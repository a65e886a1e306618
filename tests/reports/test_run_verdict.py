"""When a run is red although it found nothing, and what it says that it did not check.

The verdicts are invented, and go through the same counting as a real run's.
"""

from dataclasses import replace
from xml.etree import ElementTree

import pytest
from histories.invented import CONFIG, TARGET, finding, timing
from markupsafe import Markup
from support import SMALL

from moehunt.cases.errors import InvalidInput
from moehunt.harness.cli.common.running import exit_code
from moehunt.harness.config.options import RunOptions, parse_duration, parse_only
from moehunt.harness.hunt.baseline import Baseline
from moehunt.harness.hunt.coverage import Coverage, FunctionCoverage
from moehunt.harness.hunt.tasks import Task, narrowed
from moehunt.harness.jobs import TargetInfo, Verdict
from moehunt.harness.targets.signature import read_signature
from moehunt.reports.folder import claim_folder
from moehunt.reports.records.contracts import PinnedContract, PinnedFunction, PinnedPath
from moehunt.reports.records.run import FaultResult, Recheck, load_run
from moehunt.reports.render.html import run_html
from moehunt.reports.render.junit import junit_xml
from moehunt.reports.render.text import summary, verdict

CASE = SMALL.replace(routing="given")
EMPTY, DAMAGED = CASE.replace(tokens=0), CASE.replace(damage="cut_file")
PASSED, INCONCLUSIVE = Verdict("passed"), Verdict("inconclusive")
FAILED, REFUSED = Verdict("failed", finding().failure), Verdict("refused", refusal="not built")
NOT_RUN = Verdict("refused", refusal="not run: a compiler is missing")
KNOWN = [finding(known="accepted")]
PIN = PinnedPath(CASE, {"activation": "bf16"})


def plain(hidden_states, w1, w2, topk_weights, topk_ids): ...


def rich(hidden_states, w1, w2, topk_weights, topk_ids, activation, w1_bias, tile, expert_bias=None): ...


rich.supports = {"knobs": {"tile": [64]}, "claims": ["cuda_graph"], "atomics": True}


def run_of(*results, command="hunt", functions=(plain,), only=(), pins=None, **fields):
    """Each result is a case or a task, and its verdict."""
    run = RunOptions(target=TARGET, only=only).new_run(command)
    info = TargetInfo(tuple(read_signature(each, gpu=False) for each in functions), "cpu", {}, 2**30, False)
    spaces = [each.space() for each in info.signatures]
    totals = Coverage(run, spaces, narrowed(spaces, parse_only(only, spaces)))
    contract = pins and PinnedContract({functions[0].__name__: PinnedFunction((), pins)})
    by_function = FunctionCoverage(run, info, Baseline(contract))
    for subject, result in results:
        task = subject if isinstance(subject, Task) else Task(0, subject)
        totals.add(task.case, result)
        by_function.add(task, result)
    for name, value in fields.items():
        setattr(run, name, value)
    return run


def assert_everywhere(run, words):
    junit = ElementTree.fromstring(junit_xml(run)).findtext(".//system-out")
    for report in ("\n".join(summary(run)), Markup(run_html(run)).striptags(), junit):
        assert words in report


def recheck(outcome):
    return Recheck(finding="F-1", case=CASE, outcome=outcome)


@pytest.mark.parametrize(
    ("results", "fields", "reason", "code"),
    [
        ([(EMPTY, PASSED), (CASE, REFUSED)], {}, "no case with tokens passed", 1),
        ([(EMPTY, PASSED), (CASE, INCONCLUSIVE)], {}, "no case with tokens passed", 1),
        ([(DAMAGED, PASSED), (CASE, REFUSED)], {}, "no case with tokens passed", 1),
        ([(CASE, FAILED)], {"findings": KNOWN}, "no case with tokens passed", 1),
        ([(CASE, FAILED)], {"findings": KNOWN, "command": "fingerprint"}, "no case with tokens passed", 1),
        ([(EMPTY, PASSED)], {"only": ["tokens=0,4"]}, "no case with tokens passed", 1),
        ([(EMPTY, FAILED)], {"findings": KNOWN, "only": ["tokens=0"]}, "no case passed", 1),
        ([(CASE, INCONCLUSIVE)], {"command": "check"}, "no case could be judged", 1),
        ([], {"findings": KNOWN}, "no case could be judged", 1),
        ([], {"stopped_by": "interrupt"}, "interrupted before any case was judged", 130),
        ([(CASE, PASSED)], {"stopped_by": "running"}, "the run did not finish", 1),
        ([(CASE, PASSED)], {"stopped_by": "error"}, "the run ended with an error", 1),
        (
            [(CASE, PASSED), *[(Task(1, CASE), REFUSED)] * 20],
            {"functions": (plain, rich)},
            "passed for rich",
            1,
        ),
        ([(CASE, NOT_RUN)] * 20, {}, "no case could be judged", 1),
        (
            [(CASE, PASSED), (Task(1, CASE), FAILED), *[(Task(1, CASE), NOT_RUN)] * 20],
            {"functions": (plain, rich), "findings": KNOWN},
            "passed for rich",
            1,
        ),
        ([(EMPTY, PASSED), (CASE, REFUSED)], {"command": "replay"}, "passed no case with tokens", 1),
        ([(CASE, PASSED)], {"command": "replay", "rechecks": [recheck("refused")]}, "F-1 could not be", 1),
        ([], {"command": "faults", "faults": [FaultResult(name="race", bug="")]}, "no fault could be", 1),
        ([], {"timings": [timing(0, outcome="refused"), timing(9, target="peer")]}, "only the peers", 1),
    ],
)
def test_a_run_that_proved_nothing_is_red(results, fields, reason, code):
    run = run_of(*results, **fields)
    assert (run.failed, exit_code(run)) == (True, code)
    assert_everywhere(run, reason)
    assert '<h1 class="bad">' in run_html(run)
    assert reason in ElementTree.fromstring(junit_xml(run)).find(".//failure").get("message")


@pytest.mark.parametrize(
    ("results", "fields", "words"),
    [
        ([(CASE, PASSED), (CASE, FAILED)], {"findings": KNOWN}, "nothing found (1 known)"),
        ([(EMPTY, PASSED)], {"only": ["tokens = 0"]}, "no output value was compared"),
        ([(EMPTY, PASSED)], {"command": "replay", "rechecks": [recheck("passed")]}, "nothing found"),
        ([(CASE, PASSED)], {"functions": (plain, rich)}, "rich: not called on any case with tokens"),
        (
            [(CASE, PASSED), *[(Task(1, CASE), REFUSED)] * 2],
            {"functions": (plain, rich)},
            "rich: passed none of its 2 cases",
        ),
        (
            [(CASE, PASSED), *[(Task(1, CASE), NOT_RUN), (Task(1, CASE), REFUSED)] * 20],
            {"functions": (plain, rich)},
            "rich: not run: this machine lacks",
        ),
    ],
)
def test_a_run_that_checked_what_it_was_asked_to_is_green(results, fields, words):
    run = run_of(*results, **fields)
    assert (run.why_unproven, exit_code(run)) == (None, 0)
    assert_everywhere(run, words)
    assert "<failure" not in junit_xml(run)
    assert "error budget" not in "".join(summary(run))


def test_the_largest_sizes_are_those_of_judged_cases():
    run = run_of((CASE.replace(tokens=9000), PASSED), (CASE, PASSED), (CASE.replace(hidden=4096), REFUSED))
    assert_everywhere(run, "tokens 9,000, experts 4, top_k 2, hidden 32, intermediate 32")


def test_a_narrowed_run_says_what_it_leaves_out():
    run = run_of((CASE.replace(dtype="bf16"), PASSED), only=["dtype=bf16", "hidden=32"])
    flags = "--only dtype=bf16 --only hidden=32"
    assert_everywhere(run, f"{flags}, which leaves out other values of hidden, dtype=fp32, dtype=fp16")


def test_parameters_and_claims_that_no_case_reached_are_named():
    run = run_of(
        (CASE, PASSED), (CASE.replace(activation="gelu", knobs={"tile": 64}), PASSED), functions=[rich]
    )
    assert "parameters that no case varied: w1_bias=None, tile=64" in summary(run)
    assert_everywhere(run, "left at their defaults: expert_bias")
    assert_everywhere(run, "claims not tested without a GPU: cuda_graph")


@pytest.mark.parametrize(
    ("functions", "architecture", "result", "words"),
    [
        ([plain], "sm_90", None, "the contract is for sm_90, and this is cpu"),
        ([plain], "cpu", None, "on 1 code path: not reached in this run"),
        ([rich], "cpu", PASSED, "on 1 code path: the target declares atomics"),
        (
            [plain],
            "cpu",
            replace(PASSED, rounding_unidentified=True),
            "on 1 code path: the rounding could not be identified",
        ),
        ([plain], "cpu", INCONCLUSIVE, "on 1 code path: the rounding could not be identified"),
        ([plain], "cpu", FAILED, "on 1 code path: the probe failed"),
        ([plain, rich], "cpu", None, "rich: pinned rounding not checked: the contract has no path"),
        ([plain], "cpu", replace(PASSED, rounding=PIN.rounds), None),
    ],
)
def test_a_pin_that_did_not_apply_is_named_with_the_reason(functions, architecture, result, words):
    probes = [(Task(0, CASE, path="bf16", pinned=PIN), result)] if result else []
    run = run_of((CASE, PASSED), *probes, functions=functions, pins={architecture: {"bf16": PIN}})
    if words:
        assert_everywhere(run, words)
    else:
        assert "pinned" not in "".join(summary(run))


def test_each_value_has_its_own_counts_and_one_that_failed_is_not_called_uncovered():
    run = run_of((CASE, PASSED), (CASE.replace(activation="gelu"), FAILED), functions=[rich])
    counts = {each.value: (each.judged, each.failed) for each in run.options if each.option == "activation"}
    assert (counts["silu"], counts["gelu"], counts["relu2"]) == ((1, 0), (1, 1), (0, 0))
    run.options = [each for each in run.options if each.option == "activation"]
    (line,) = (each for each in summary(run) if each.startswith("not covered"))
    assert ("=relu2" in line, "=gelu," in f"{line},", "=silu," in f"{line},") == (True, False, False)
    assert "silu (1 case) default gelu (1 case, 1 failed) failed" in Markup(run_html(run)).striptags()


def test_the_verdict_names_the_worst_slowdown():
    timings = [timing(125, before=100, slower=True)]
    assert verdict(run_of(timings=timings)) == f"1 timed, 1 slower (by 25.0% on {CONFIG})"
    timings.append(timing(150, target="peer", before=100, slower=True))
    assert verdict(run_of(timings=timings)) == f"2 timed, 2 slower (at worst peer by 50.0% on {CONFIG})"


@pytest.mark.parametrize("seconds", [0.25, 90.0, 1234567.0])
def test_every_setting_that_a_verdict_depends_on_is_a_flag(seconds):
    options = RunOptions(target=TARGET, device="cpu", contract="a b", known="k", timeout=seconds, python="p")
    words = options.new_run("hunt").flags
    flags = dict(zip(words[::2], words[1::2], strict=True))
    assert parse_duration("--timeout", flags.pop("--timeout")) == seconds
    assert flags == {"--device": "cpu", "--contract": "a b", "--known": "k", "--python": "p"}


def test_a_claimed_folder_is_red_at_once_and_refuses_a_second_run(tmp_path):
    with claim_folder(run_of(), tmp_path / "out") as folder:
        with pytest.raises(InvalidInput, match="already holds a run"), claim_folder(run_of(), folder):
            pass
        assert (load_run(folder).stopped_by, load_run(folder).failed) == ("running", True)
        assert all("did not finish" in (folder / name).read_text() for name in ("junit.xml", "report.html"))


def test_bad_input_leaves_the_folder_as_it_was(tmp_path):
    (tmp_path / "junit.xml").write_text("of another tool")
    for out in (tmp_path, tmp_path / "new" / "run"):
        with pytest.raises(InvalidInput, match="a typo"), claim_folder(run_of(), out):
            raise InvalidInput("a typo")
    assert {each.name: each.read_text() for each in tmp_path.iterdir()} == {"junit.xml": "of another tool"}


@pytest.mark.parametrize(
    ("error", "results", "stopped_by"),
    [(KeyboardInterrupt, [], "interrupt"), (OSError, [(CASE, PASSED)], "error")],
)
def test_an_interrupt_or_a_later_error_leaves_a_red_record(tmp_path, error, results, stopped_by):
    with pytest.raises(error), claim_folder(run_of(*results), tmp_path):
        raise error
    assert (load_run(tmp_path).stopped_by, load_run(tmp_path).failed) == (stopped_by, True)
