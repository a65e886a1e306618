"""`moehunt replay`."""

import re
import shlex
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Option, Typer

from moehunt.cases.case import Case
from moehunt.cases.errors import InvalidInput, unknown
from moehunt.cases.fields import DISTRIBUTIONS, describe
from moehunt.cases.files import read_object
from moehunt.harness.cli.arguments import Contract, Device, Known, Out, Python, TargetOption, Timeout
from moehunt.harness.cli.running import exit_code, running
from moehunt.harness.config.options import RunOptions, parse_duration
from moehunt.harness.execute.dumps.reading import read_dump
from moehunt.harness.hunt.baseline import Baseline
from moehunt.harness.hunt.engine import Engine
from moehunt.harness.hunt.replay import is_same, outcome_text, worst_verdict
from moehunt.harness.hunt.scripts import write_script
from moehunt.harness.jobs import Captured, CheckJob, RoundingQuery, Verdict
from moehunt.reports.records.findings import CaseFile, Finding, case_file_of, case_files
from moehunt.reports.records.known import KNOWN_FORMAT, load_known
from moehunt.reports.records.run import load_run
from moehunt.reports.render.text import counted

app = Typer(add_completion=False, rich_markup_mode=None)


def replay(setup: RunOptions, paths: Sequence[Path], *, script: bool = False) -> int:
    terms = Baseline.of(setup.target, setup.contract, setup.known)
    chosen = _chosen(setup.target, terms, paths)
    if not chosen:
        if not paths:
            raise InvalidInput(f"target {setup.target} has no known findings; name the cases to replay")
        if not all((path / "run.json").exists() for path in paths):
            raise InvalidInput(f"{paths[0]} holds no case files; name a case, or a run's folder")
        print("that run has no findings to replay")
        return 0
    unproven = 0  # findings that were not judged are not fixed
    with running("replay", setup, replace(terms, known=())) as engine:
        for label, name, saved in chosen:
            verdict, job = worst_verdict(engine, saved, trusting=script)
            print(engine.pool.printed(), end="", file=sys.stderr)
            engine.tally.add(saved.case, verdict)
            print(f"{label}: {_outcome(saved, verdict)}")
            if script:
                print(write_script(engine, name, saved, verdict, job))
            if verdict.failure is None:
                unproven += saved.failure is not None and verdict.outcome != "passed"
                continue
            engine.triage.keep(
                Finding(
                    id=name,
                    failure=verdict.failure,
                    case=saved.case,
                    after=saved.after,
                    source=saved.source,
                    needs=saved.needs if is_same(saved, verdict) else (),
                    flaky=saved.flaky,
                )
            )
        engine.run.notes += [f"{counted(unproven, 'finding')} could not be judged"] * bool(unproven)
    return exit_code(engine.run) or int(bool(unproven))


def _chosen(target: str, terms: Baseline, paths: Sequence[Path]) -> list[tuple[str, str, CaseFile]]:
    """Each case, with what the user calls it and a name of its own in this run."""
    found: dict[str, tuple[str, CaseFile]] = {}
    known = {each.id: each for each in terms.known}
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
        name = name.replace("/", "_")  # it becomes a file's
        taken[name] += 1
        chosen.append((label, name if taken[name] == 1 else f"{name}-{taken[name]}", saved))
    return chosen


def _check_has_cases(path: Path) -> None:
    """A dump's finding has no case file, and its run is not to look like one that found nothing."""
    if (path / "run.json").exists() and not case_files(path):
        for finding in load_run(path).findings:
            if finding.replay:
                raise InvalidInput(f"{path} holds no case file of {finding.id}; run: {finding.replay}")


def _outcome(saved: CaseFile, verdict: Verdict) -> str:
    if saved.failure is None:
        return outcome_text(verdict, failed="fails", passed="passes")
    failing = "still fails" if is_same(saved, verdict) else "fails in another way"
    return outcome_text(verdict, failed=failing, passed="fixed")


def replay_tensors(setup: RunOptions, path: Path, *, script: bool = False) -> int:
    dump = read_dump(path)
    print(f"{path}: {_described(dump.case)}")
    words = ["moehunt", "replay", "--tensors", str(path), "--target", setup.target, *setup.replay_options]
    command = shlex.join(words)
    with running("replay", setup, replace(Baseline.of(setup.target, setup.contract), known=())) as engine:
        requests = list(_requests(engine, dump.case, Captured(path.resolve())))
        if "output" in dump.tensors:
            requests.insert(
                0, CheckJob(dump.case, 0, captured=Captured(path.resolve(), output=True), explain=True)
            )
        called = False
        for job in requests:
            is_record = job.captured is not None and job.captured.output
            name = "output" if is_record else engine.pool.info.signatures[job.function_index].name
            verdict = engine.pool.submit(job).result().verdict
            print(engine.pool.printed(), end="", file=sys.stderr)
            engine.tally.add(job.case, verdict)
            print(f"{'the captured output' if is_record else name}: {_dump_outcome(verdict)}")
            if verdict.failure:
                finding = Finding(
                    id=f"{path.stem}-{name}", failure=verdict.failure, case=job.case, replay=command
                )
                if script and not is_record:
                    print(write_script(engine, finding.id, CaseFile(case=job.case), verdict, job))
                engine.triage.keep(finding, replayable=False)
            called = called or (verdict.is_judged and not is_record)
        engine.run.notes += ["the target was not judged on these tensors"] * (not called)
    return exit_code(engine.run) or int(not called)


def _described(case: Case) -> str:
    """A case's words for how a tensor is drawn say nothing of a dump's."""
    text = describe(case)
    return text.replace("expert_map=scattered", "expert_map").replace("_bias=small", "_bias")


def _requests(engine: Engine, case: Case, captured: Captured) -> Iterator[CheckJob]:
    """One for each of the target's plain functions that takes the call."""
    description, objections = engine.pool.info, []
    functions = [entry for entry, each in enumerate(description.signatures) if not each.is_loader]
    for entry in functions:
        space = engine.spaces[entry]
        # These lose nothing. Whatever ids production made, the target meets them.
        dtypes = {"topk_weights_dtype": "fp32", "topk_ids_dtype": "int32"}
        fitted = case.replace(
            **{name: usual for name, usual in dtypes.items() if not space.allows(name, getattr(case, name))}
        )
        plain = {
            name: space.simplest(name)
            for name in ("empty_slots", "repeated_ids", *DISTRIBUTIONS, "row_padding")
        }
        if objection := space.why_unsupported(fitted.replace(**plain)):
            objections.append(f"{description.signatures[entry].name}: {objection}")
        else:
            question = RoundingQuery(accepted=engine.baseline.accepted(description, entry))
            yield CheckJob(fitted, entry, captured=captured, explain=True, rounding=question)
    if not functions:
        raise InvalidInput(f"target {engine.pool.target} loads checkpoints; a dump needs a plain function")
    if len(objections) == len(functions):
        print(*objections, sep="\n")


def _dump_outcome(verdict: Verdict) -> str:
    return outcome_text(
        verdict, failed="fails", passed=f"passes, with {verdict.error_ratio:.0%} of the budget"
    )


@app.command("replay")
def command(
    cases: Annotated[
        list[Path] | None,
        Argument(
            help="Case files, folders of them, a run's folder, a file of known findings, or the id of one. "
            "[default: the target's known findings]"
        ),
    ] = None,
    target: TargetOption = "triton",
    device: Device = "auto",
    tensors: Annotated[
        Path | None, Option(help="In place of cases: a safetensors file with the tensors of one real call.")
    ] = None,
    script: Annotated[
        bool, Option("--script", help="Also write each failure as a script that needs no moehunt.")
    ] = False,
    python: Python = None,
    contract: Contract = None,
    known: Known = None,
    timeout: Timeout = None,
    out: Out = None,
) -> int:
    """Rerun saved cases: fixed, or still failing."""

    seconds = parse_duration("--timeout", timeout)
    setup = RunOptions(
        target=target,
        device=device,
        workers=1,
        timeout=seconds,
        out=out,
        contract=contract,
        known=known,
        python=python,
    )
    if tensors is not None:
        if cases:
            raise BadParameter("give either cases or --tensors, not both")

        return replay_tensors(setup, tensors, script=script)
    return replay(setup, cases or [], script=script)
