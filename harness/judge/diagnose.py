"""Which simple mistake a wrong output matches, and which options a right output proves."""

from collections.abc import Collection, Sequence

from msgspec.structs import replace

from moehunt.harness.judge.elementwise import times
from moehunt.harness.judge.op import Op
from moehunt.harness.judge.outputs import Outputs
from moehunt.reports.records.findings import Failure


def diagnosed(failure: Failure, op: Op, outputs: Sequence[Outputs], suspect: str = "") -> Failure:
    """The failure, named after the first mistake under which the outputs pass. `suspect` is tried first."""
    mistakes = () if failure.check == "finite" else op.mistakes()
    for mistake in sorted(mistakes, key=lambda each: each.code != suspect):
        match = mistake.op.compare(outputs)
        if match.failure is None and match.conclusive and match.all_conclusive:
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


def proven_options(options: Collection[str], op: Op, outputs: Sequence[Outputs]) -> frozenset[str]:
    """Those of the options that had their effect: a reference that ignores one rejects these outputs."""
    mistakes = op.mistakes(ignoring=options) if options else ()
    proven = {each.ignores for each in mistakes if each.op.compare(outputs).error_ratio > 1}
    if op.case.tokens and not op.case.spec.activation.gated:  # its weights fit no other activation
        proven |= {"activation"} & set(options)
    return frozenset(proven)
