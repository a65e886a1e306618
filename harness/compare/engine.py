"""The hunt's engine on a pair of targets. It also keeps what each case showed, path by path."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import inf
from pathlib import Path

from msgspec import structs

from moehunt.cases.benchmarks import BenchConfig
from moehunt.cases.case import Case
from moehunt.cases.fields import describe
from moehunt.cases.ops import OPS
from moehunt.cases.search.space import Space
from moehunt.harness.compare.pairs import PairedPool, PairedVerdict, has_values
from moehunt.harness.compare.shared import SharedBugs
from moehunt.harness.hunt.baseline import Baseline
from moehunt.harness.hunt.engine import Engine, Events
from moehunt.harness.hunt.schedule.paths import code_paths
from moehunt.harness.hunt.tasks import Task
from moehunt.harness.jobs import CheckJob
from moehunt.harness.workers.pool import Result
from moehunt.reports.folder import finding_path
from moehunt.reports.records.comparison import ComparedPath, Outcome
from moehunt.reports.records.findings import DIFFERENCES, Failure, Finding
from moehunt.reports.records.run import Run, StopReason
from moehunt.reports.render.text import counted

_UNDIAGNOSED = "the output is outside its error budget"


class ComparingEngine(Engine):
    """`command` is the comparison as the user typed it, for the findings that only it can replay."""

    def __init__(
        self, pool: PairedPool, run: Run, folder: Path, baseline: Baseline, command: Sequence[str]
    ) -> None:
        super().__init__(pool, run, folder, baseline, run.flags)
        assert run.comparison is not None
        self.pair, self.comparison, self._command = pool, run.comparison, command
        self._shared = SharedBugs(pool)
        self._paths: dict[str, ComparedPath] = {}
        self._unprobed: set[str] = set()

    def probes(self, spaces: Sequence[Space | None], *, every_path: bool) -> Iterator[Task]:
        """Every code path, pinned or not."""
        tasks = list(super().probes(spaces, every_path=False))
        for index, space in enumerate(spaces):
            taken = {each.path for each in tasks if each.function_index == index}
            paths = code_paths(space) if space else {}
            tasks += [Task(index, paths[name], path=name) for name in paths if name not in taken]
        self._unprobed = set(map(self._path_name, tasks))
        return iter(tasks)

    def finish(self, stopped_by: StopReason | None = None) -> Events:
        if self._unprobed:
            some = f"{counted(len(self._unprobed), 'code path')}, such as {min(self._unprobed)}"
            self.note(f"not probed in this run: {some}")
        if self._shared.ran_out_of_time:
            self.note(
                "no time was left to see if OLD has each of NEW's findings on other cases; raise --time"
            )
        return super().finish(stopped_by)

    def _process(self, task: Task, result: Result[CheckJob]) -> None:
        verdict = result.verdict
        assert isinstance(verdict, PairedVerdict)
        if self.spaces[task.function_index].why_unsupported(task.case):
            if verdict.failure:  # it cannot be shrunk among NEW's cases
                self.add_broken_contract(verdict.failure, task.case)
                self.tally(self.case_name(task.case), verdict.difference, verdict.detail)
            return
        if verdict.difference == "new_wrong" and verdict.failure and not task.known:
            self._shared.clock.start(self._triage.clock.deadline, inf)
            if summary := self._shared.excusing(result, verdict.failure):
                verdict = self.pair.as_shared(verdict, summary)
                result = replace(result, _answer=verdict)
        name = self._path_name(task) if task.path else self._name_of_cases(task)
        self._unprobed.discard(name)
        self.comparison.compared += bool(has_values(task.case) and verdict.digest and verdict.old.digest)
        if has_values(task.case) or verdict.difference != "same_bits":
            self.tally(name, verdict.difference, verdict.detail)
        super()._process(task, result)

    def tally(self, name: str, outcome: Outcome, detail: str) -> None:
        if name not in self._paths:
            self._paths[name] = ComparedPath(name=name)
            self.comparison.paths.append(self._paths[name])
        path = self._paths[name]
        path.cases[outcome] = path.cases.get(outcome, 0) + 1
        if detail and path.details.get(outcome, _UNDIAGNOSED) == _UNDIAGNOSED:
            path.details[outcome] = detail

    def add_timing_failure(self, failure: Failure, config: BenchConfig) -> None:
        """NEW failed or refused a benchmark config on which OLD was timed."""
        replay = shlex.join([*self._command, f"--bench={config.name}", "--examples", "1"])
        name = f"F-bench-{len(self._triage.findings) + 1}"
        self.add_finding(Finding(id=name, failure=failure, case=config.case, replay=replay), save=False)

    def case_name(self, case: Case) -> str:
        """For a case that is on none of NEW's paths."""
        is_mixed = len({each.op for each in self.pair.old_spaces}) > 1
        return f"{case.op}: {describe(case)}" if is_mixed else describe(case)

    def _name_of_cases(self, task: Task) -> str:
        case = task.case
        parts = [
            case.format if case.weight_bits else None,
            case.input_quant,
            getattr(case, OPS[case.op].dtype),
        ]
        return self._path_name(replace(task, path=f"other cases in {' '.join(filter(None, parts))}"))

    def _save(self, finding: Finding) -> Finding:
        """NEW alone passes or refuses a difference's case, so only a comparison shows it again."""
        saved = super()._save(finding)
        if finding.failure.check not in DIFFERENCES:
            return saved
        file = finding_path(self.folder, finding.id)
        return structs.replace(
            saved, replay=shlex.join([*self._command, "--cases", str(file), "--examples", "1"])
        )
