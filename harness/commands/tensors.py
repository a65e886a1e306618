"""`moehunt replay --tensors`."""

import shlex
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from moehunt.cases.case import Case
from moehunt.cases.dimensions import REGIMES, describe
from moehunt.cases.errors import InvalidInput
from moehunt.harness.commands.options import Setup
from moehunt.harness.commands.running import exit_code, running
from moehunt.harness.commands.saved import outcome_text
from moehunt.harness.dumps.reading import read_dump
from moehunt.harness.hunt.engine import Engine
from moehunt.harness.hunt.terms import Terms
from moehunt.harness.protocol import Captured, Request, RoundingQuestion, Verdict
from moehunt.harness.reproducer.ordering import write_script
from moehunt.reports.findings import CaseFile, Finding


def replay_tensors(setup: Setup, path: Path, *, script: bool = False) -> int:
    dump = read_dump(path)
    print(f"{path}: {_described(dump.case)}")
    words = ["moehunt", "replay", "--tensors", str(path), "--target", setup.target, *setup.replay_options]
    command = shlex.join(words)
    with running("replay", setup, replace(Terms.of(setup.target, setup.contract), known=())) as engine:
        requests = list(_requests(engine, dump.case, Captured(path.resolve())))
        if "output" in dump.tensors:
            requests.insert(
                0, Request(dump.case, 0, captured=Captured(path.resolve(), output=True), explain=True)
            )
        called = False
        for request in requests:
            is_record = request.captured is not None and request.captured.output
            name = "output" if is_record else engine.pool.description.interfaces[request.entry].name
            verdict = engine.pool.submit(request).result().verdict
            print(engine.pool.printed(), end="", file=sys.stderr)
            engine.tally.add(request.case, verdict)
            print(f"{'the captured output' if is_record else name}: {_outcome(verdict)}")
            if verdict.failure:
                finding = Finding(
                    id=f"{path.stem}-{name}", failure=verdict.failure, case=request.case, replay=command
                )
                if script and not is_record:
                    print(write_script(engine, finding.id, CaseFile(case=request.case), verdict, request))
                engine.triage.keep(finding, replayable=False)
            called = called or (verdict.is_judged and not is_record)
        engine.run.notes += ["the target was not judged on these tensors"] * (not called)
    return exit_code(engine.run) or int(not called)


def _described(case: Case) -> str:
    """A case's words for how a tensor is drawn say nothing of a dump's."""
    text = describe(case)
    return text.replace("expert_map=scattered", "expert_map").replace("_bias=small", "_bias")


def _requests(engine: Engine, case: Case, captured: Captured) -> Iterator[Request]:
    """One for each of the target's plain functions that takes the call."""
    description, objections = engine.pool.description, []
    functions = [entry for entry, each in enumerate(description.interfaces) if not each.is_loader]
    for entry in functions:
        space = engine.spaces[entry]
        # These lose nothing. Whatever ids production made, the target meets them.
        dtypes = {"topk_weights_dtype": "fp32", "topk_ids_dtype": "int32"}
        fitted = case.replace(
            **{name: usual for name, usual in dtypes.items() if not space.allows(name, getattr(case, name))}
        )
        plain = {
            name: space.simplest(name) for name in ("empty_slots", "repeated_ids", *REGIMES, "row_padding")
        }
        if objection := space.objection(fitted.replace(**plain)):
            objections.append(f"{description.interfaces[entry].name}: {objection}")
        else:
            question = RoundingQuestion(accepted=engine.terms.accepted(description, entry))
            yield Request(fitted, entry, captured=captured, explain=True, rounding=question)
    if not functions:
        raise InvalidInput(f"target {engine.pool.target} loads checkpoints; a dump needs a plain function")
    if len(objections) == len(functions):
        print(*objections, sep="\n")


def _outcome(verdict: Verdict) -> str:
    return outcome_text(verdict, failed="fails", passed=f"passes, with {verdict.share:.0%} of the budget")
