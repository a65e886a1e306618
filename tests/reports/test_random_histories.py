"""Random histories, through the real nightly and report, against a plain model of each finding.

Only the commands that would call a target are stand-ins. For a long run, set MOEHUNT_HISTORIES=3000.
"""

import os
import shlex
from contextlib import ExitStack, chdir, redirect_stdout, suppress
from datetime import UTC, datetime
from io import StringIO
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

from histories.invented import CASE, commit, timing
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule

from moehunt.harness.cli.nightly import Plan, nightly
from moehunt.harness.config.options import RunOptions
from moehunt.harness.hunt.engine import Limits
from moehunt.reports.folder import finding_path
from moehunt.reports.history.page import sections_of
from moehunt.reports.history.reading import read_history
from moehunt.reports.records.findings import Failure, Finding, load_case, save_finding
from moehunt.reports.records.run import Counts, Recheck, Run, save_run

TARGET, RUNS = "kernels:moe", Path("runs")
OPTIONS = ("swiglu_limit", "expert_map")  # each is "right", "ignored", "raises" or "refused" at a commit
FAILURES = {
    (option, state): failure
    for option in OPTIONS
    for state, failure in {
        "ignored": Failure(
            check="budget", kind="dropped option", summary=option, mistake=f"{option} has no effect"
        ),
        "raises": Failure(
            check="exception", kind="exception", summary=f"NameError: {option}", site="NameError"
        ),
    }.items()
}
BUGS = {failure.summary: bug for bug, failure in FAILURES.items()}
REACHED = st.dictionaries(st.sampled_from(OPTIONS), st.integers(1, 2))  # and the tokens that each shrinks to
ENDINGS = st.sampled_from([None] * 6 + ["killed at the start", "killed in the hunt", "killed in the bench"])


class Killed(BaseException):
    pass


def case_of(option, tokens):
    return CASE.replace(tokens=tokens, hidden=8 + OPTIONS.index(option))


class Project(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.states, self.commits, self.known = dict.fromkeys(OPTIONS, "right"), [], {}
        self.folders, self.reached, self.ending, self.only = count(), {}, None, []
        self.new_commit()
        # The model. By bug: the cases that have not passed since failing, and those that no night saw pass.
        self.failing, self.unconfirmed = {bug: set() for bug in FAILURES}, {bug: set() for bug in FAILURES}
        self.stack = ExitStack()
        self.stack.enter_context(chdir(self.stack.enter_context(TemporaryDirectory())))
        self.stack.enter_context(patch.dict(os.environ))
        for name, stand_in in {
            "harness.cli.hunt.hunt": self.hunt,
            "harness.cli.replay.replay": self.replay,
            "harness.cli.nightly._Night._benchmark": self.bench,
            "harness.cli.nightly.provenance": lambda target, on_gpu: self.facts(),
            "reports.folder.secrets.token_hex": lambda size: f"{next(self.folders):04x}",
            "reports.history.page.page_html": lambda sections, warnings: "",
        }.items():
            self.stack.enter_context(patch(f"moehunt.{name}", stand_in))

    def teardown(self):
        self.stack.close()

    def new_commit(self):
        self.commits.append((commit(len(self.commits)), dict(self.states)))

    def facts(self):
        night = {"night": os.environ["MOEHUNT_NIGHT"]} if "MOEHUNT_NIGHT" in os.environ else {}
        return {"commit": self.commits[-1][0], "dirty": "no"} | night

    def save(self, command, out, **fields):
        facts, folder = self.facts() | {"device": "cpu"}, out or RUNS / f"plain-{next(self.folders)}"
        counts = Counts(judged=9, passed_with_tokens=5)
        run = Run(
            command=command,
            target=TARGET,
            started=datetime.now(UTC),
            environment=facts,
            counts=counts,
            **fields,
        )
        for each in run.findings:
            save_finding(each, finding_path(folder, each.id))
        save_run(run, folder)

    def outcome(self, bug):
        option, state = bug
        outcomes = {"right": "passed", "refused": "refused", state: "failed"}
        return outcomes.get(self.states[option], "failed_otherwise")

    def hunt(self, options, *arguments, **named):
        if self.ending == "killed at the start":
            raise Killed
        findings, rechecks, reached = [], [], dict(self.reached)
        for bug, known in self.known.items():
            rechecks.append(Recheck(finding=known.id, case=known.case, outcome=self.outcome(bug)))
            if self.outcome(bug) == "failed":
                findings.append(known)
            reached.setdefault(bug[0], known.case.tokens)
        for option, tokens in reached.items():
            if (bug := (option, self.states[option])) in FAILURES and bug not in self.known:
                # Two bugs on one case share an id, and one bug has another id on each third commit.
                name = f"F-{option}-{tokens}x{len(self.commits) // 3}"
                findings.append(Finding(id=name, failure=FAILURES[bug], case=case_of(option, tokens)))
        stopped_by = "running" if self.ending == "killed in the hunt" else "time"
        self.save(
            "hunt", options.out, findings=findings, rechecks=rechecks, only=self.only, stopped_by=stopped_by
        )
        if stopped_by == "running":
            raise Killed

    def replay(self, options, paths):
        findings, rechecks = [], []
        for file in paths:
            saved = load_case(file)
            bug = BUGS[saved.failure.summary]
            name = file.stem + ("-2" if any(each.finding == file.stem for each in rechecks) else "")
            rechecks.append(Recheck(finding=name, case=saved.case, outcome=self.outcome(bug)))
            if failure := FAILURES.get((bug[0], self.states[bug[0]])):
                findings.append(saved.as_finding(name, failure, ()))
        self.save("replay", options.out, findings=findings, rechecks=rechecks)

    def bench(self, configs, plan):
        if self.ending == "killed in the bench":
            raise Killed

    def model_hunt(self):
        """Returns the bugs that the hunt has found."""
        found = set()
        for bug, known in self.known.items():
            self.failing[bug], self.unconfirmed[bug] = set(), set()
            self.reached.setdefault(bug[0], known.case.tokens)
        for option, tokens in self.reached.items():
            if (bug := (option, self.states[option])) in FAILURES and bug not in self.known:
                self.failing[bug].add(tokens)
                self.unconfirmed[bug].add(tokens)
                found.add(bug)
        return found

    def model_replay(self, bug, tokens):
        if self.outcome(bug) == "passed":
            self.failing[bug].discard(tokens)
        elif self.outcome(bug) != "refused":
            self.failing[bug].add(tokens)

    def section(self):
        (section,) = sections_of(read_history([RUNS])[0])
        return section

    def open_alerts(self):
        alerts = [each for each in self.section().alerts if each.finding] if RUNS.exists() else []
        return [(BUGS[each.finding.latest.stored.finding.failure.summary], each) for each in alerts]

    def check(self):
        alerts, section = self.open_alerts(), self.section()
        assert sorted(bug for bug, _ in alerts) == sorted(bug for bug in FAILURES if self.failing[bug])
        assert section.red >= bool(alerts) and (section.strip[-1].severity == "bad") == section.red
        for bug, alert in alerts:
            assert alert.severity == "bad"
            words, states = shlex.split(alert.commands[1]), {name[:12]: each for name, each in self.commits}
            assert states[words[words.index("--bad") + 1]][bug[0]] == bug[1]
            assert "--good" not in words or states[words[words.index("--good") + 1]][bug[0]] == "right"
        fixed = {BUGS[each.title.partition(" ")[2]] for each in section.alerts if each.label == "fixed"}
        assert not any(self.failing[bug] for bug in fixed)
        return section, fixed

    @rule(option=st.sampled_from(OPTIONS), state=st.sampled_from(["right", "ignored", "raises", "refused"]))
    def change(self, option, state):
        self.states[option] = state
        self.new_commit()

    @rule(
        option=st.sampled_from(OPTIONS),
        state=st.sampled_from(["right", "ignored", "raises", "refused"]),
        reached=REACHED,
    )
    def change_and_run_a_night(self, option, state, reached):
        self.change(option, state)
        self.night(reached, None, narrowed=False, name=None)

    @rule(reached=REACHED, ending=ENDINGS, narrowed=st.booleans(), name=st.sampled_from([None, None, "CI"]))
    def night(self, reached, ending, narrowed, name):
        self.reached, self.ending = ({} if narrowed else dict(reached)), ending
        self.only = ["dtype=fp32"] if narrowed else []
        was_open, code = {bug for bug in FAILURES if self.failing[bug]}, None
        plan = Plan(
            limits=Limits(),
            only=self.only,
            backward=False,
            faults=None,
            gpu_configs=[1],
            cpu_configs=[1],
            peers=(),
            repeats=2,
        )
        with (
            patch.dict(os.environ, {"MOEHUNT_NIGHT": name or ""}),
            redirect_stdout(StringIO()) as out,
            suppress(Killed),
        ):
            code = nightly(RunOptions(target=TARGET), plan, runs=RUNS, out=None, summary=None)
        found = set() if ending == "killed at the start" else self.model_hunt()
        if ending in (None, "killed in the bench"):
            for bug in FAILURES.keys() - found:
                for tokens in self.failing[bug] | self.unconfirmed[bug]:
                    self.model_replay(bug, tokens)
                    (
                        self.unconfirmed[bug].discard
                        if self.outcome(bug) == "passed"
                        else self.unconfirmed[bug].add
                    )(tokens)
        section, fixed = self.check()
        still_open = {bug for bug in FAILURES if self.failing[bug]}
        if ending:
            assert section.red
            return
        assert code == section.red == ("\nRed" in out.getvalue())
        assert fixed >= was_open - still_open - self.known.keys()
        if name is None:  # a night of its own
            assert section.red == bool(still_open)
            assert ("--only dtype=fp32" in section.totals) == narrowed
            assert {bug for bug, each in self.open_alerts() if each.label == "new"} == still_open - was_open

    @rule(reached=REACHED)
    def plain_hunt(self, reached):
        self.reached, self.ending, self.only = dict(reached), None, []
        self.hunt(RunOptions(target=TARGET))
        self.model_hunt()
        self.check()

    @rule()
    def plain_bench(self):
        self.save("bench", None, timings=[timing(100, target=TARGET)])
        self.check()

    @precondition(lambda self: any(self.failing.values()))
    @rule(data=st.data())
    def plain_replay(self, data):
        alerts = self.open_alerts()
        file = Path(shlex.split(alerts[data.draw(st.integers(0, len(alerts) - 1))][1].commands[0])[2])
        saved = load_case(file)
        self.replay(RunOptions(target=TARGET), [file])
        self.model_replay(BUGS[saved.failure.summary], saved.case.tokens)
        self.check()

    @precondition(lambda self: any(self.failing.values()) and not self.known)
    @rule()
    def accept(self):
        bug, alert = self.open_alerts()[0]
        found = alert.finding.latest.stored.finding
        self.known[bug] = Finding(id=found.id, failure=found.failure, case=found.case, known="it is known")


TestProject = Project.TestCase
TestProject.settings = settings(
    max_examples=int(os.environ.get("MOEHUNT_HISTORIES", "30")),
    stateful_step_count=20,
    deadline=None,
    database=None,
    report_multiple_bugs=False,
    derandomize="MOEHUNT_HISTORIES" not in os.environ,
)
