"""Findings and runs in plain words, for the terminal, JUnit and HTML alike."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from moehunt.cases.case import SIZES
from moehunt.cases.fields import describe
from moehunt.reports.records.findings import Finding
from moehunt.reports.records.run import NOT_RUN, FaultResult, FunctionResult, PinGap, Run
from moehunt.reports.render import backends, comparison
from moehunt.reports.render.coverage import coverage_rows
from moehunt.reports.speed import change

_SHOWN = 8  # items of a long list
_UNIDENTIFIED = "rounding not identified"
_OUTCOMES = ("timed", "failed", "refused", "slower")
_SEARCHES = ("hunt", "fingerprint", "compare")  # the commands that vary parameters and probe the pinned paths
_UNGUARDED = {
    "numpy": "NumPy: writes outside the arrays that it allocates; off the CPU, also those around its inputs",
    "jax": "JAX, which copies its inputs: padded rows, changed inputs, stray writes, uninitialized memory",
}
_PIN_GAPS: dict[PinGap, str] = {
    "atomics": "the target declares atomics, so its rounding cannot be identified",
    "unreadable": "the rounding could not be identified from the output",
    "failed": "the probe failed before its rounding was compared",
    "outside_only": "outside --only",
    "not_reached": "not reached in this run",
}


def details(finding: Finding) -> list[tuple[str, str]]:
    """The (label, text) rows under a finding's headline."""
    rows = [
        ("known", finding.known or ""),
        ("op", "" if finding.case.op in ("layer", finding.failure.stage) else finding.case.op),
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
        label = "smallest case" if fault.finding.id else "failing case"  # it gets its id once it is shrunk
        lines.append(f"  {label:16}{describe(fault.finding.case)}")
    if fault.planted:
        verdicts = {True: "catches it", False: "misses it", None: "not run"}
        lines.append(f"  allclose grid   {verdicts[fault.caught_by_allclose]}")
    return "\n".join(lines)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _shortened(items: Sequence[str]) -> str:
    more = f" and {len(items) - _SHOWN} more" if len(items) > _SHOWN else ""
    return ", ".join(items[:_SHOWN]) + more


def faults_caught(planted: Sequence[FaultResult]) -> str:
    return f"{sum(not each.missed for each in planted)} of {counted(len(planted), 'planted fault')} caught"


def verdict(run: Run) -> str:
    """The result of `run` in a few words."""
    known = len(run.findings) - len(run.new_findings)
    known_count = f" ({known} known)" if known else ""
    if run.why_unproven and not run.found_a_problem:
        return run.why_unproven + known_count
    if planted := [fault for fault in run.faults if fault.planted]:
        by_grid = sum(bool(each.caught_by_allclose) for each in planted)
        return f"{faults_caught(planted)}, {by_grid} by the allclose grid"
    if run.comparison and not run.new_findings:
        return comparison.verdict(run.comparison) + known_count
    if run.timings:
        return _benchmark_verdict(run)
    return (counted(len(run.new_findings), "finding") if run.new_findings else "nothing found") + known_count


def _benchmark_verdict(run: Run) -> str:
    outcomes = Counter[str](timing.outcome for timing in run.timings)
    slower = [timing for timing in run.timings if timing.slower]
    outcomes["slower"] = len(slower)
    totals = ", ".join(f"{outcomes[each]:,} {each}" for each in _OUTCOMES if outcomes[each])
    if not slower:
        return totals
    worst = max(slower, key=lambda timing: change(timing) or 0)
    who = "" if worst.target == run.target else f"{worst.target} "
    return f"{totals} ({'at worst ' if len(slower) > 1 else ''}{who}by {change(worst):.1%} on {worst.cell})"


def summary(run: Run) -> list[str]:
    """The lines that end a run: its verdict, then what it did not check."""
    compared = comparison.lines(run.comparison) if run.comparison else ()
    return [status_line(run), *compared, *backends.table_lines(run.backends), *limits(run)]


def limits(run: Run) -> list[str]:
    return [*unchecked_lines(run), *_refusal_lines(run), *_uncovered(run), *remarks(run)]


def status_line(run: Run) -> str:
    judged = run.counts.judged + sum(fault.cases for fault in run.faults)
    duration = "" if run.stopped_by == "running" else f" in {run.seconds:.0f} s"
    parts = [f"{counted(judged, 'case')} judged{duration}"]
    if run.seed is not None:
        parts.append(f"seed {run.seed}")
    if run.shard:
        parts.append(f"shard {run.shard}")
    if run.stopped_by == "interrupt":
        parts.append("interrupted")
    elif run.why_unproven and run.found_a_problem:  # otherwise it is the verdict
        parts.append(run.why_unproven)
    return f"{run.target}: {verdict(run)}; {', '.join(parts)}"


def remarks(run: Run) -> list[str]:
    costs = (
        f"{counted(each.cases, 'case')} passed only under the declared {each.name}, which moves the output"
        f" by {each.mean_cost:.1%} on average and {each.max_cost:.1%} at most"
        for each in run.conventions
    )
    return [*backends.switches(run.backends), *costs, *run.notes, *map(no_longer_fails, run.fixed)]


def _refusal_lines(run: Run) -> Iterator[str]:
    ranked = sorted(run.refusals.items(), key=lambda item: -item[1])
    for what, not_run in (("refused", False), ("not run", True)):
        reasons = [each for each in ranked if each[0].startswith(NOT_RUN) == not_run]
        for reason, count in reasons[:_SHOWN]:
            yield f"{what} {counted(count, 'time')}: {reason.removeprefix(NOT_RUN)}"
        if len(reasons) > _SHOWN:
            yield f"{what} for {len(reasons) - _SHOWN} more reasons: see report.html"


def _uncovered(run: Run) -> Iterator[str]:
    rows = coverage_rows(run.options, run.findings, run.counts.judged)
    if missed := [
        f"{row.option}={row.value}" for row in rows if row.status in ("not tried", "no effect shown")
    ]:
        yield f"not covered: {_shortened(missed)}"


def unchecked_lines(run: Run) -> list[str]:
    """The limits of `run`: its largest sizes, its filters, and the pins, parameters and claims left out."""
    if run.command == "faults":  # its functions are the unpatched kernels, which it does not judge
        unplanted = [fault.name for fault in run.faults if not fault.planted]
        return [f"not planted without a GPU: {_shortened(unplanted)}"] if unplanted else []
    lines = [*_largest_sizes(run), *_narrowing(run)]
    names: dict[str, list[str]] = {}
    for function in run.functions:
        for line in _function_lines(run, function):
            names.setdefault(line, []).append(function.name)
    # A line that holds for only some of the target's functions names them.
    for line, some in names.items():
        lines.append(line if len(some) == len(run.functions) else f"{_shortened(some)}: {line}")
    return [*lines, *_undecided(run)]


def _undecided(run: Run) -> Iterator[str]:
    counts = run.counts
    if counts.inconclusive:
        yield f"{counted(counts.inconclusive, 'case')} inconclusive: the error budget exceeds the output"
    if counts.excused_overflow or counts.excused_ties:
        yield (
            f"of {counts.tokens:,} tokens, {counts.excused_overflow:,} excused for fp16 overflow"
            f" and {counts.excused_ties:,} for too many routing ties"
        )
    if unidentified := sum(rounding is None for rounding in run.roundings.values()):
        yield f"rounding not identified on {unidentified} of {counted(len(run.roundings), 'code path')}"
    if run.sweep_finished is False:
        yield "not every pair of options was tried; a higher --time or --examples covers more"


def _largest_sizes(run: Run) -> Iterator[str]:
    judged = [each.largest for each in run.functions]
    timed = (each.case for each in run.timings if each.outcome != "refused")
    judged += [{name: getattr(case, name) for name in SIZES} for case in timed]
    largest = {name: max((each.get(name, 0) for each in judged), default=0) for name in SIZES}
    if sizes := [f"{name} {size:,}" for name, size in largest.items() if size]:
        yield f"largest sizes judged, each on its own: {', '.join(sizes)}"


def _narrowing(run: Run) -> Iterator[str]:
    only, recorded = run.only_values, {each.option for each in run.options}
    if run.is_backward:
        yield "with a backward pass: the output and the gradients are judged, but not where they round"
        del only["backward"]
    if not only:
        return
    left_out = [f"other values of {name}" for name in only if name not in recorded]
    # First the filters' own options, then those that they rule out indirectly.
    excluded = sorted(
        (each for each in run.options if each.excluded and each.option != "backward"),
        key=lambda each: each.option not in only,
    )
    left_out += [f"{each.option}={each.value}" for each in excluded]
    flags = " ".join(f"--only {name}={','.join(values)}" for name, values in only.items())
    yield f"narrowed by {flags}" + (f", which leaves out {_shortened(left_out)}" if left_out else "")
    if run.asks_for_no_output:
        yield "no output value was compared: --only asks for cases that have none"


def _function_lines(run: Run, function: FunctionResult) -> Iterator[str]:
    if function.pinned_elsewhere:
        pinned, here = ", ".join(function.pinned_elsewhere), run.environment.get("architecture", "cpu")
        yield f"pinned rounding not checked: the contract is for {pinned}, and this is {here}"
    elif function.pinned_elsewhere is not None:
        yield "pinned rounding not checked: the contract has no path for this function"
    if run.command in _SEARCHES:
        yield from _search_lines(run, function)
    if function.arrays:
        yield f"memory guards that cannot apply to {_UNGUARDED[function.arrays]}"
    if function.ignored:
        yield f"parameters that moehunt does not know, left at their defaults: {', '.join(function.ignored)}"


def _search_lines(run: Run, function: FunctionResult) -> Iterator[str]:
    gaps = Counter(function.unchecked_pins.values())
    for gap, reason in _PIN_GAPS.items():
        if gaps[gap]:
            shard = ", which is one shard" if gap == "not_reached" and run.shard else ""
            yield f"pinned rounding not checked on {counted(gaps[gap], 'code path')}: {reason}{shard}"
    if function.cannot_run and any(each.passed for each in run.functions):
        yield "not run: this machine lacks what it needs, so nothing of it was checked"
    elif not function.passed and any(each.passed for each in run.functions):
        tried = counted(function.tried, "case")
        yield (
            f"passed none of its {tried} with tokens"
            if function.tried
            else "not called on any case with tokens"
        )
    if constant := [f"{name}={value}" for name, value in function.constant.items()]:
        yield f"parameters that no case varied: {', '.join(constant)}"
    if function.untested_claims:
        yield f"claims not tested without a GPU: {', '.join(function.untested_claims)}"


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
