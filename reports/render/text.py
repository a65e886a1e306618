"""Findings and runs in plain words, for the terminal, JUnit and HTML alike."""

from collections import Counter
from collections.abc import Mapping, Sequence

from moehunt.cases.fields import describe
from moehunt.reports.records.findings import Finding
from moehunt.reports.records.run import FaultResult, Run

_SHOWN = 8  # items of a long list
_UNIDENTIFIED = "rounding not identified"
_OUTCOMES = ("timed", "failed", "refused", "slower")


def details(finding: Finding) -> list[tuple[str, str]]:
    """The (label, text) rows under a finding's headline."""
    rows = [
        ("known", finding.known or ""),
        ("stage", finding.failure.stage),
        ("smallest case", describe(finding.case)),
    ]
    rows += [("only after", describe(case)) for case in finding.after]
    rows += [("flaky", "it does not fail on every run" if finding.flaky else "")]
    rows += [("needs", need) for need in finding.needs]
    rows += [("evidence", finding.failure.evidence), ("replay", finding.replay)]
    return [(label, text) for label, text in rows if text]


def headline(finding: Finding) -> str:
    return f"{finding.id}  {finding.failure.kind}   {finding.failure.summary}"


def no_longer_fails(known: str) -> str:
    return f"known finding {known} no longer fails as recorded: remove it, unless it is for another device"


def finding_text(finding: Finding) -> str:
    indent = "\n" + " " * 18
    return "\n".join(
        [
            headline(finding),
            *(f"  {label:<15} {text.replace(chr(10), indent)}" for label, text in details(finding)),
        ]
    )


def fault_outcome(fault: FaultResult) -> str:
    if not fault.planted:
        return "not planted: it needs a GPU"
    if fault.finding is None:
        return f"MISSED in {counted(fault.cases, 'case')}"
    misnamed = f", but NOT DIAGNOSED as {fault.expected_kind}" if fault.missed else ""
    return f"caught after {counted(fault.cases, 'case')}{misnamed}"


def fault_text(fault: FaultResult) -> str:
    lines = [f"{fault.name}: {fault_outcome(fault)}"]
    if fault.finding is not None:
        lines.append(f"  diagnosis       {fault.finding.failure.kind}: {fault.finding.failure.summary}")
        lines.append(f"  smallest case   {describe(fault.finding.case)}")
    if fault.planted:
        lines.append(f"  allclose grid   {'catches' if fault.caught_by_allclose else 'misses'} it")
    return "\n".join(lines)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def faults_caught(planted: Sequence[FaultResult]) -> str:
    return f"{sum(not each.missed for each in planted)} of {counted(len(planted), 'planted fault')} caught"


def verdict(run: Run) -> str:
    """The result of `run` in a few words."""
    if run.why_unproven and not run.found_a_problem:
        return run.why_unproven + known_count(run)
    if planted := [fault for fault in run.faults if fault.planted]:
        by_grid = sum(each.caught_by_allclose for each in planted)
        return f"{faults_caught(planted)}, {by_grid} by the allclose grid"
    if run.timings:
        outcomes = Counter[str](timing.outcome for timing in run.timings)
        outcomes["slower"] = sum(timing.slower for timing in run.timings)
        return ", ".join(f"{outcomes[each]:,} {each}" for each in _OUTCOMES if outcomes[each])
    found = counted(len(run.new_findings), "finding") if run.new_findings else "nothing found"
    return found + known_count(run)


def known_count(run: Run) -> str:
    known = len(run.findings) - len(run.new_findings)
    return f" ({known} known)" if known else ""


def summary(run: Run) -> list[str]:
    """The lines that end a run: its verdict, then what it did not check."""
    counts = run.counts
    judged = counts.judged + sum(fault.cases for fault in run.faults)
    stop = {"interrupt": ", interrupted", "error": ", ended by an error"}.get(run.stopped_by, "")
    seed = "" if run.seed is None else f", seed {run.seed}"
    seed += f", shard {run.shard}" if run.shard else ""
    lines = [
        f"{run.target}: {verdict(run)}; {counted(judged, 'case')} judged in {run.seconds:.0f} s{seed}{stop}"
    ]
    if run.paths and counts.judged > counts.failed:
        worst = max(path.max_error_ratio for path in run.paths)
        lines.append(f"passing cases used at most {worst:.0%} of the error budget")
    if counts.inconclusive:
        lines.append(
            f"{counted(counts.inconclusive, 'case')} inconclusive: the error budget exceeds the output"
        )
    if counts.excused_overflow or counts.excused_ties:
        lines.append(
            f"of {counts.tokens:,} tokens, {counts.excused_overflow:,} excused for fp16 overflow"
            f" and {counts.excused_ties:,} for too many routing ties"
        )
    reasons = sorted(run.refusals.items(), key=lambda item: -item[1])
    lines += [f"refused {counted(count, 'time')}: {reason}" for reason, count in reasons[:_SHOWN]]
    if len(reasons) > _SHOWN:
        lines.append(f"refused for {len(reasons) - _SHOWN} more reasons: see report.html")
    if missed := [f"{each.option}={each.value}" for each in run.options if not each.covered]:
        more = f" and {len(missed) - _SHOWN} more" if len(missed) > _SHOWN else ""
        lines.append(f"not covered: {', '.join(missed[:_SHOWN])}{more}")
    if unidentified := sum(rounding is None for rounding in run.roundings.values()):
        lines.append(
            f"rounding not identified on {unidentified} of {counted(len(run.roundings), 'code path')}"
        )
    if run.sweep_finished is False:
        lines.append("not every pair of options was tried; a higher --time or --examples covers more")
    return lines + run.notes + [no_longer_fails(name) for name in run.fixed]


def contract_text(rounding: Mapping[str, str] | None) -> str:
    """The steps that a code path rounds, each with its format."""
    if rounding is None:
        return _UNIDENTIFIED
    return ", ".join(f"{step} ({how})" for step, how in rounding.items()) or "nothing"


def paths_by_contract(roundings: Mapping[str, Mapping[str, str] | None]) -> dict[str, list[str]]:
    paths: dict[str, list[str]] = {}
    for path, rounding in roundings.items():
        paths.setdefault(contract_text(rounding), []).append(path)
    return paths


def roundings_text(roundings: Mapping[str, Mapping[str, str] | None]) -> str:
    """Each distinct rounding once, with the code paths that have it."""
    if not roundings:
        return "No code path shows its rounding: that takes a layer in bf16 or fp16."
    lines = ["What each path rounds before its output:"]
    for rounding, paths in paths_by_contract(roundings).items():
        lines.append(rounding if rounding == _UNIDENTIFIED else f"rounds {rounding}")
        lines += [f"    {path}" for path in paths]
    return "\n".join(lines)
