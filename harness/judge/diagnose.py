"""Why a case fails (a simple mistake, a stride, a masked load), and which options a pass proves."""

import linecache
from collections.abc import Callable, Collection, Sequence
from itertools import chain
from pathlib import Path

from msgspec.structs import replace

from moehunt.harness.judge.elementwise import times
from moehunt.harness.judge.op import Op
from moehunt.harness.judge.outputs import Outputs
from moehunt.kernels.interpreter.masked_loads import Site, poisoning
from moehunt.reports.records.findings import Failure


def diagnosed(failure: Failure, op: Op, outputs: Sequence[Outputs], suspect: str = "") -> Failure:
    """The failure, named after the first mistake under which the outputs pass. `suspect` is tried first."""
    op = op.at_fault(failure)
    mistakes = () if failure.check == "finite" else op.mistakes()
    for mistake in sorted(mistakes, key=lambda each: each.code != suspect):
        match = mistake.op.compare(outputs)
        is_clear = match.conclusive and match.all_conclusive
        if match.failure is None and (is_clear or (mistake.widens and mistake.code == suspect)):
            fit = f"{times(match.error_ratio)} the budget against a reference in which {mistake.summary}"
            failure = replace(
                failure,
                code=mistake.code,
                kind=mistake.kind,
                stage=mistake.stage,
                summary=mistake.summary,
                mistake=mistake.summary,
                evidence=f"{failure.evidence}\n{fit}",
            )
            break
    return op.explain(failure, outputs)


def blamed_on_stride(
    failure: Failure, padded: Sequence[str], fails: Callable[[Sequence[str]], bool]
) -> Failure:
    """Names the inputs whose padded rows cause the failure. `fails` reruns the case with only some padded."""
    if fails([]):
        return failure
    names = [name for name in padded if len(padded) == 1 or fails([name])] or padded
    summary = f"it fails only when the rows of {' or '.join(names)} are not contiguous"
    return _with_cause(
        failure,
        f"stride:{'+'.join(names)}",
        "layout",
        summary,
        'use its stride, or declare "contiguous": True',
    )


def blamed_on_masked_load(failure: Failure, fails: Callable[[], bool]) -> Failure:
    """Names the masked load whose undefined lanes reach the output. `fails` reruns the case."""
    seen: dict[Site, bool] = {}
    with poisoning(lambda site: seen.setdefault(site, False)):
        if fails():
            return failure

    def fails_with(poisoned: Callable[[Site], bool]) -> bool:
        with poisoning(poisoned):
            return fails()

    alone = (site for site in seen if fails_with(site.__eq__))
    # In a product of integers, either factor's zeros hide the other's poison.
    needed = (site for site in seen if not fails_with(site.__ne__))
    if (site := next(chain(alone, needed), None)) is None:
        return failure
    source, place = linecache.getline(*site).strip(), f"{Path(site.file).name}:{site.line}"
    summary = f"the load at {place} has no `other`, and its masked lanes are used"
    advice = f'{site.file}:{site.line}: {source}\npass other=0, or declare "zero_masked_loads": True'
    return _with_cause(failure, f"masked_load:{source}", "memory", summary, advice)


def _with_cause(failure: Failure, code: str, kind: str, summary: str, advice: str) -> Failure:
    """An exception keeps its own message, by which it is recognized."""
    if failure.check in ("exception", "bounds"):
        return replace(failure, evidence=f"{failure.evidence}\n{summary}\n{advice} in `supports`")
    evidence = f"{failure.evidence}\n{advice} in `supports`"
    return replace(failure, code=code, kind=kind, summary=summary, mistake=summary, evidence=evidence)


def proven_options(options: Collection[str], op: Op, outputs: Sequence[Outputs]) -> frozenset[str]:
    """Those of the options that had their effect: a reference that ignores one rejects these outputs."""
    mistakes = op.mistakes(ignoring=options) if options else ()
    proven = {each.ignores for each in mistakes if each.op.compare(outputs).error_ratio > 1}
    if op.case.tokens and not op.case.spec.activation.gated:  # its weights fit no other activation
        proven |= {"activation"} & set(options)
    return frozenset(proven)
