"""Check 6: which simple mistake a wrong output matches, and whether a right one proves an option."""

from collections.abc import Collection, Sequence

import msgspec
from torch import Tensor

from moehunt.cases.case import Case
from moehunt.cases.tensors.problem import Problem
from moehunt.harness.judge.compare import Comparison, compare
from moehunt.harness.judge.fingerprint import RoundingSearch
from moehunt.harness.judge.mistakes import ignored_options, mistakes
from moehunt.harness.judge.policy import narrow_cast, stage_of
from moehunt.reference.decode import Decoder
from moehunt.reports.records.findings import Failure

_LISTED = 6  # runs of indices


def wrong_values(comparison: Comparison) -> Failure | None:
    """Check 4's verdict on a comparison, with where the error sits."""
    tokens = comparison.tokens
    if comparison.error_ratio > 1:
        token = int(tokens.error_ratio.argmax())
        worst = tokens[token]
        right = f"{worst.expected:.6g} +- {worst.allowed:.2g}"
        element = f"token {token}, column {worst.column} is {worst.got:.6g}, not {right}"
        evidence = f"{element}\n{_location(comparison)}"
        if not worst.finite:
            return Failure(
                check="finite",
                kind="not finite",
                summary=f"the output has {worst.got} where the reference is finite",
                evidence=evidence,
            )
        over = f"{_times(comparison.error_ratio)} over budget: " if worst.allowed > 0 else ""
        return Failure(
            check="budget",
            kind="wrong result",
            summary="the output is outside its error budget",
            evidence=over + evidence,
        )
    if (share := comparison.rms_error_ratio()) > 1:
        evidence = f"each element passes, but their RMS is {_times(share)} its limit"
        return Failure(
            check="rms",
            kind="precision",
            summary="the output is noisier than its roundings explain",
            evidence=evidence,
        )
    if abs(share := comparison.mean_error_ratio()) > 1:
        evidence = f"each element passes, but their mean signed error is {_times(abs(share))} its limit"
        return Failure(
            check="mean",
            kind="precision",
            summary=f"the output is too {'small' if share < 0 else 'large'} on average",
            evidence=evidence,
        )
    return None


def explained(
    failure: Failure,
    wrong: Comparison,
    case: Case,
    problem: Problem,
    outputs: Sequence[Tensor],
    decoder: Decoder,
    suspect: str = "",
) -> Failure:
    """The failure under the name of the first mistake that brings the output within budget."""
    for mistake in sorted(mistakes(case, problem), key=lambda each: each.code != suspect):
        comparison = compare(mistake.problem, outputs, mistake.conventions, decoder)
        judged = comparison.tokens.has_signal | (comparison.tokens.expected == 0)
        if comparison.has_signal and judged.all() and wrong_values(comparison) is None:
            match = (
                f"{_times(comparison.error_ratio)} the budget against the reference where {mistake.summary}"
            )
            evidence = f"{failure.evidence}\n{match}"
            return msgspec.structs.replace(
                failure,
                code=mistake.code,
                kind=mistake.kind,
                stage=mistake.stage,
                summary=mistake.summary,
                mistake=mistake.summary,
                evidence=evidence,
            )
    suspects = wrong.tokens.regular & ((wrong.tokens.error_ratio > 1) | (wrong.error_ratio <= 1))
    if (
        len(outputs) == 1
        and suspects.any()
        and (cast := narrow_cast(RoundingSearch(problem, outputs[0], wrong, decoder, suspects)))
    ):
        summary = "{} is held in {}".format(*cast)
        return msgspec.structs.replace(failure, kind="cast", stage=stage_of(cast[0]), summary=summary)
    return failure


def powered(
    options: Collection[str], case: Case, problem: Problem, outputs: Sequence[Tensor], decoder: Decoder
) -> frozenset[str]:
    """Of these options, those that the passing output shows to have had their effect."""
    testable = {
        mistake.ignores: mistake for mistake in ignored_options(case, problem) if mistake.ignores in options
    }
    # The weights of relu2 fit no other activation.
    ungated = {"activation"} if case.activation == "relu2" and case.tokens else set()
    return frozenset(ungated).union(
        option
        for option, mistake in testable.items()
        if compare(mistake.problem, outputs, mistake.conventions, decoder).error_ratio > 1
    )


def _times(share: float) -> str:
    return f"{share:.2g}x" if share < 100 else f"{share:,.0f}x" if share < 1e7 else f"{share:.0e}x"


def _location(comparison: Comparison) -> str:
    wrong = comparison.tokens.error_ratio > 1
    places = [_runs("token", wrong), _runs("column", comparison.bad_columns)]
    right = comparison.ids[~wrong & comparison.tokens.has_signal]
    suspects = set.intersection(*map(set, comparison.ids[wrong].tolist())) - set(right.flatten().tolist())
    if len(right) and suspects:
        places.append(f"all and only the tokens of expert {min(suspects)}")
    return "wrong: " + "; ".join(places)


def _runs(noun: str, mask: Tensor) -> str:
    if mask.all():
        return f"every {noun}"
    runs: list[list[int]] = []
    for index in mask.nonzero()[:, 0].tolist():
        if runs and runs[-1][1] == index - 1:
            runs[-1][1] = index
        else:
            runs.append([index, index])
    listed = ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in runs[:_LISTED])
    return f"{noun} {listed}{', ...' if len(runs) > _LISTED else ''} of {len(mask)}"
