"""`moehunt replay`."""

import re
import shlex
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from math import inf
from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Option, Typer

from moehunt.cases.captured.reading import read_dump
from moehunt.cases.case import Case
from moehunt.cases.errors import InvalidInput, unknown
from moehunt.cases.fields import describe, flatten
from moehunt.cases.files import read_object
from moehunt.cases.search.constraints import rules_of
from moehunt.harness.cli.common import arguments as args
from moehunt.harness.cli.common.running import exit_code, running, show
from moehunt.harness.config.options import RunOptions, parse_duration
from moehunt.harness.hunt.baseline import Baseline
from moehunt.harness.hunt.replay import (
    dump_jobs,
    fails_as_saved,
    hang_timeout,
    recheck,
    worst_verdict,
    write_script,
)
from moehunt.harness.hunt.tasks import Task
from moehunt.harness.jobs import INCONCLUSIVE_REASON, Captured, CheckJob, Verdict
from moehunt.reports.records.findings import CaseFile, Finding, case_file_of, case_files
from moehunt.reports.records.known import KNOWN_FORMAT, load_known
from moehunt.reports.records.run import load_run
from moehunt.reports.render.text import counted

app = Typer(add_completion=False, rich_markup_mode=None)


def replay(
    options: RunOptions, paths: Sequence[Path], *, script: bool = False, backward: bool = False
) -> int:
    """Judge the cases in `paths` again, and return the exit code. With `script`, also write reproducers.

    With `backward`, the forward cases among them get a backward pass too.
    """
    baseline = Baseline.of(options.target, options.contract, options.known)
    chosen = _chosen(options.target, baseline, paths)
    if not chosen:
        if not paths:
            raise InvalidInput(f"target {options.target} has no known findings; name the cases to replay")
        if not all((path / "run.json").exists() for path in paths):
            raise InvalidInput(f"{paths[0]} holds no case files; name a case, or a run's folder")
        print("that run has no findings to replay")
        return 0
    if backward:
        for at, (label, name, saved) in enumerate(chosen):
            if not saved.case.backward:  # what it recorded says nothing of the gradients
                chosen[at] = (
                    label,
                    name,
                    CaseFile(case=_with_backward(label, saved.case), source=saved.source),
                )
    # Without --timeout, a saved hang is held to the timeout under which it was found.
    timeouts = {} if options.timeout else {name: hang_timeout(saved) for _, name, saved in chosen}
    if timeouts and all(timeouts.values()):
        options = replace(options, timeout=max(filter(None, timeouts.values())))
    with running("replay", options, replace(baseline, known=())) as engine:
        for label, name, saved in chosen:
            # A script runs in a process of its own, and so confirms the failure itself.
            verdict, job = worst_verdict(engine, saved, confirm=not script)
            if verdict.outcome == "passed" and verdict.seconds > (timeouts.get(name) or inf):
                verdict = Verdict("failed", saved.failure)
            engine.count(saved.case, verdict)
            if saved.failure:
                engine.run.rechecks.append(recheck(name, saved, verdict))
            is_same = fails_as_saved(saved, verdict)
            failed = "still fails" if is_same else "fails in another way" if saved.failure else "fails"
            print(engine.pool.printed(), end="", file=sys.stderr)
            print(f"{label}: {_outcome(verdict, failed, 'fixed' if saved.failure else 'passes')}")
            if script:
                print(write_script(engine, name, saved, verdict, job))
            if verdict.failure:
                engine.add_finding(saved.as_finding(name, verdict.failure, saved.needs if is_same else ()))
                show(engine.events())
        if unjudged := sum(each.outcome in ("refused", "inconclusive") for each in engine.run.rechecks):
            engine.note(f"{counted(unjudged, 'finding')} could not be judged")
    return exit_code(engine.run)


def _with_backward(label: str, case: Case) -> Case:
    """Raises `InvalidInput` if `case` has no gradients. A real layer's need not meet the other rules."""
    case = case.replace(backward=True)
    for rule in (each for each in rules_of(case.op) if "backward" in each.fields):
        if not rule.holds(flatten(case)):
            raise InvalidInput(f"--backward: {label}: {rule.message}")
    return case


def _chosen(target: str, baseline: Baseline, paths: Sequence[Path]) -> list[tuple[str, str, CaseFile]]:
    """(label to print, unique id, case) for each case in `paths`, or without any for each known finding."""
    found: dict[str, tuple[str, CaseFile]] = {}
    known = {each.id: each for each in baseline.known}
    for path in paths or map(Path, known):
        if str(path) in known and not (paths and path.exists()):
            found[str(path)] = str(path), known[str(path)].as_case_file()
        elif known and not path.exists() and re.fullmatch(r"F-\w+", str(path)):
            raise InvalidInput(unknown(f"finding of {target}", str(path), known))
        else:
            _check_has_cases(path)
            for file in case_files(path):
                content = read_object(file)
                if content.get("format") == KNOWN_FORMAT:
                    found |= {
                        f"{file}: {each.id}": (each.id, each.as_case_file()) for each in load_known(file)
                    }
                else:
                    found[str(file)] = file.stem, case_file_of(content, file)
    taken: Counter[str] = Counter()
    chosen = []
    for label, (name, saved) in found.items():
        name = name.replace("/", "_")  # it is used as a file name
        taken[name] += 1
        chosen.append((label, name if taken[name] == 1 else f"{name}-{taken[name]}", saved))
    return chosen


def _check_has_cases(path: Path) -> None:
    """Raise for a run whose findings have no case files (a dump's), or it would seem to have none."""
    if (path / "run.json").exists() and not case_files(path):
        for finding in load_run(path).findings:
            if finding.replay:
                raise InvalidInput(f"{path} holds no case file of {finding.id}; run: {finding.replay}")


def _outcome(verdict: Verdict, failed: str, passed: str) -> str:
    if verdict.outcome == "refused":
        return f"refused: {verdict.refusal}"
    return {"failed": failed, "passed": passed}.get(verdict.outcome, f"not judged: {INCONCLUSIVE_REASON}")


def _replay_tensors(options: RunOptions, path: Path, *, script: bool, backward: bool) -> int:
    """Judge the output that the dump at `path` recorded, if any, and then the target on the dump's inputs."""
    dump = read_dump(path)
    case = _with_backward(str(path), dump.case) if backward else dump.case
    # "scattered" and "small" say how a hunt generates these tensors, which does not apply to real ones.
    described = describe(dump.case).replace("expert_map=scattered", "expert_map")
    print(f"{path}: {described.replace('_bias=small', '_bias')}")
    words = ["moehunt", "replay", "--tensors", str(path), "--target", options.target, *options.replay_options]
    words += ["--backward"] * backward
    command, baseline = shlex.join(words), Baseline.of(options.target, options.contract)
    with running("replay", options, replace(baseline, known=())) as engine:
        calls = list(dump_jobs(engine, case, Captured(path.resolve())))
        jobs = [each for each in calls if isinstance(each, CheckJob)]
        for reason in () if jobs else map(str, calls):
            print(reason)
            engine.count(dump.case, Verdict("refused", refusal=reason))
        recorded = CheckJob(dump.case, 0, captured=Captured(path.resolve(), output=True), explain=True)
        target_judged = False
        for job in [recorded, *jobs] if "output" in dump.tensors else jobs:
            name = "output" if job is recorded else engine.info.signatures[job.function_index].name
            verdict = engine.pool.submit(job).result().verdict
            engine.count(job.case, verdict)
            outcome = _outcome(verdict, "fails", "passes")
            print(engine.pool.printed(), end="", file=sys.stderr)
            print(f"{'the captured output' if job is recorded else name}: {outcome}")
            if failure := verdict.failure:
                finding = Finding(id=f"{path.stem}-{name}", failure=failure, case=job.case, replay=command)
                if script and job is not recorded:
                    print(write_script(engine, finding.id, CaseFile(case=job.case), verdict, job))
                engine.add_finding(finding, save=False)
                show(engine.events())
            if job is not recorded:
                engine.functions.add(Task(job.function_index, job.case), verdict)
                target_judged |= verdict.is_judged
        if not target_judged:
            engine.note("the target was not judged on these tensors")
    return exit_code(engine.run)


@app.command("replay")
def command(
    cases: Annotated[
        list[Path] | None,
        Argument(
            help="Case files, folders of them, a run's folder, a file of known findings, or the id of one. "
            "[default: the target's known findings]"
        ),
    ] = None,
    target: args.TargetOption = "triton",
    device: args.Device = "auto",
    tensors: Annotated[
        Path | None, Option(help="In place of cases: a safetensors file with the tensors of one real call.")
    ] = None,
    script: Annotated[
        bool, Option("--script", help="Also write each failure as a script that needs no moehunt.")
    ] = False,
    backward: Annotated[
        bool, Option("--backward", help="Judge gradients also on cases that were saved without them.")
    ] = False,
    python: args.Python = None,
    contract: args.Contract = None,
    known: args.Known = None,
    timeout: args.Timeout = None,
    out: args.Out = None,
) -> int:
    """Rerun saved cases: fixed, or still failing."""
    options = RunOptions(
        target=target,
        device=device,
        workers=1,
        timeout=parse_duration("--timeout", timeout),
        out=out,
        contract=contract,
        known=known,
        python=python,
    )
    if tensors is None:
        return replay(options, cases or [], script=script, backward=backward)
    if cases:
        raise BadParameter("give either cases or --tensors, not both")
    return _replay_tensors(options, tensors, script=script, backward=backward)
