"""A run's timings as one aligned table, followed by a summary."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from moehunt.reports.records.timings import Timing
from moehunt.reports.speed import MIN_SLOWDOWN, change, format_leads

# By `Case.routing`: the footnote for a target that does not take logits, and so does other work.
_FOOTNOTES = {
    "given": ("*", "timed with the routing given, so without its top-k"),
    "router": ("+", "timed with its own router, so with the GEMM that computes the logits"),
}
_LEFT_ALIGNED = ("op", "shape", "format", "routing", "target", "kernels, us")


def timing_outcome(timing: Timing) -> str:
    if timing.outcome != "timed":
        return timing.reason
    before = f", {_time(timing.before)} us before" if timing.before else ""
    return f"{_time(timing.median)} us{before}"


def slowdown_text(timing: Timing) -> str:
    """Names the config and the amount, for a `timing` that is slower than in the earlier run."""
    return f"{timing.target} is {change(timing):.1%} SLOWER on {timing.cell}: {timing_outcome(timing)}"


def timing_lines(timings: Sequence[Timing]) -> list[str]:
    """What `moehunt bench` prints. The first of `timings` is of the target under test."""
    timed = [each for each in timings if each.outcome == "timed"]
    routings = {each.case.routing for each in timed}
    legend = [" ".join(mark) for routing, mark in _FOOTNOTES.items() if routing in routings]
    table = [*_table(timed, timings[0].target), *legend, ""] if timed else []
    return [*table, *_untimed(timings), *_changes(timed), *_leads(timings)]


def _time(microseconds: float) -> str:
    return f"{microseconds:.{2 if microseconds < 100 else 1 if microseconds < 1000 else 0}f}"


def _table(timed: Sequence[Timing], first: str) -> Iterator[str]:
    """A column that is empty throughout is left out."""
    firsts = {each.cell: each.median for each in timed if each.target == first}
    columns: dict[str, Callable[[Timing], str]] = {
        "op": lambda each: each.cell.work if any(other.cell.work != "layer" for other in timed) else "",
        "shape": lambda each: each.shape,
        "format": lambda each: each.format,
        "routing": lambda each: each.routing,
        "tokens": lambda each: str(each.tokens),
        "target": lambda each: each.target + _FOOTNOTES.get(each.case.routing, ("",))[0],
        "us": lambda each: _time(each.median),
        "95% interval": lambda each: f"{_time(each.low)}-{_time(each.high)}",
        "x first": lambda each: (
            f"{each.median / firsts[each.cell]:.2f}" if each.target != first and each.cell in firsts else ""
        ),
        "change": lambda each: "" if each.before is None else f"{change(each):+.1%}",
        "x roofline": lambda each: f"{each.median / each.floor:.2f}" if each.floor else "",
        "sustained us": lambda each: _time(each.sustained) if each.sustained else "",
        "eager us": lambda each: f"{each.eager:.0f}" if each.eager else "",
        "peak MiB": lambda each: "" if each.peak_bytes is None else f"{each.peak_bytes / 2**20:.2f}",
        "budget": lambda each: f"{each.share:.0%}",
        "kernels, us": lambda each: " ".join(f"{time:.1f}" for time in each.kernels.values()),
    }
    aligned = []
    for name, text_of in columns.items():
        if any(texts := [text_of(each) for each in timed]):
            width, justify = max(map(len, [name, *texts])), str.ljust if name in _LEFT_ALIGNED else str.rjust
            aligned.append([justify(text, width) for text in (name, *texts)])
    return ("  ".join(row).rstrip() for row in zip(*aligned, strict=True))


def _untimed(timings: Sequence[Timing]) -> Iterator[str]:
    groups: dict[tuple[str, str, str], list[Timing]] = defaultdict(list)
    for each in timings:
        if each.outcome != "timed":
            groups[each.target, each.outcome, each.reason].append(each)
    for (target, outcome, reason), (first, *others) in groups.items():
        more = f" and {len(others)} more" if others else ""
        yield f"{target} {'FAILED' if outcome == 'failed' else outcome} {first.cell}{more}: {reason}"


def _changes(timed: Sequence[Timing]) -> Iterator[str]:
    changes = [(ratio, each) for each in timed if (ratio := change(each)) is not None]
    yield from (slowdown_text(each) for each in timed if each.slower)
    if changes:
        agreeing = sum(abs(ratio) <= MIN_SLOWDOWN for ratio, _ in changes)
        ratio, each = max(changes, key=lambda pair: abs(pair[0]))
        yield (
            f"{agreeing} of {len(changes)} timings agree with the earlier run's within {MIN_SLOWDOWN:.0%}; "
            f"the largest change is {ratio:+.1%}, {each.target} on {each.cell}"
        )


def _leads(timings: Sequence[Timing]) -> Iterator[str]:
    target = timings[0].target if timings else ""
    for each in format_leads(timings, target):
        sustained = f"; under sustained load {each.sustained:.2f}" if each.sustained else ""
        yield (
            f"{each.name}: fastest peer / {target}: geometric mean {each.mean:.2f} of {each.configs}, "
            f"worst {each.worst:.2f} on {each.worst_config} ({each.worst_peer}){sustained}"
        )
