"""The verdict on a track's last night: what changed, and the command that takes each change further."""

import shlex
from collections import defaultdict
from collections.abc import Iterator
from typing import get_args

from moehunt.cases.fields import describe
from moehunt.reports.history.news import News, Tone, leads, since, some
from moehunt.reports.history.nights import Night, Seen, Track
from moehunt.reports.history.roundings import rounding_changes
from moehunt.reports.history.series import Series
from moehunt.reports.history.shards import shard_news
from moehunt.reports.history.trends import error_news, speed_news
from moehunt.reports.records.timings import CellName, Timing
from moehunt.reports.render.text import counted, no_longer_fails

_Turn = tuple[Tone, str, str]
_FAILED: _Turn = ("bad", "wrong", "failed in the benchmark")
_TURNS: dict[tuple[str, str], _Turn] = {  # by a cell's last outcome, and tonight's
    ("timed", "refused"): ("watch", "not timed", "could not be timed"),
    ("failed", "timed"): ("good", "fixed", "can be timed again"),
}


def news_of(series: Series) -> list[News]:
    """The worst first."""
    track = series.track
    every = [*_trouble(track), *_findings(track), *_untimed(track), *speed_news(series)]
    every += [*error_news(series), *_roundings(track), *shard_news(track.tonight)]
    return sorted(every, key=lambda each: get_args(Tone).index(each.tone))


def _trouble(track: Track) -> Iterator[News]:
    for run in track.tonight.runs:
        if run.stopped_by == "error":
            yield News("bad", "broken", f"moehunt {run.command} ended with an error", run.notes[:1])
        elif run.stopped_by == "interrupt":
            yield News("watch", "cut short", f"moehunt {run.command} was interrupted")
        elif run.judged_nothing and run.command == "hunt":
            yield News("bad", "broken", "the hunt could judge no case", some(list(run.refusals)))
        if missed := [fault.name for fault in run.faults if fault.missed]:
            command = shlex.join(["moehunt", "faults", *missed, "--seed", str(run.seed)])
            title = f"the hunt missed {counted(len(missed), 'planted fault')}"
            yield News("watch", "missed", title, commands=[command])
    for name in dict.fromkeys(name for run in track.tonight.runs for name in run.fixed):
        yield News("good", "fixed", no_longer_fails(name))


def _findings(track: Track) -> Iterator[News]:
    tonight = track.tonight
    yield from (_failing(track, seen) for seen in tonight.findings if seen.finding.known is None)
    # A replay leaves a note if some case could not be judged.
    replayed = any(run.stopped_by == "done" and not run.notes for run in tonight.of("replay"))
    for finding, _ in track.open_findings:
        if tonight.hunted and not tonight.shows(finding):
            title, commands = (
                f"{finding.id} {finding.failure.summary}",
                [finding.replay] * bool(finding.replay),
            )
            if replayed and not finding.flaky:
                yield News("good", "fixed", title, ["Its case passes again."], commands)
            else:
                yield News("watch", "not seen", title, ["That is no proof of a fix."], commands)


def _failing(track: Track, seen: Seen) -> News:
    finding, first, good = seen.finding, track.tonight, None
    for night in reversed(track.nights[:-1]):
        if night.shows(finding):
            first = night
        elif night.hunted:
            good = night
            break
    context, commands = leads(track, good, first, "--case", str(seen.file))
    return News(
        "bad",
        "new" if first is track.tonight else "still failing",
        f"{finding.id} {finding.failure.kind}: {finding.failure.summary}",
        [describe(finding.case), *since(track, first), *context],
        [finding.replay, *commands] if finding.replay else [],
        seen=seen,
    )


def _untimed(track: Track) -> Iterator[News]:
    """The judge sees every output before it is timed, and at sizes that a hunt seldom draws."""
    before = next(filter(None, (_own_timings(track, night) for night in reversed(track.nights[:-1]))), {})
    turned: dict[_Turn, list[Timing]] = defaultdict(list)
    tonight = _own_timings(track, track.tonight)
    all_refused = all(each.outcome == "refused" for each in tonight.values())
    for cell, each in tonight.items():
        was = "timed" if all_refused else before.get(cell, each).outcome  # or it would go unwatched for ever
        if turn := _FAILED if each.outcome == "failed" else _TURNS.get((was, each.outcome)):
            turned[turn].append(each)
    for (tone, label, words), found in turned.items():
        options = [
            word for name, value in found[0].cell._asdict().items() for word in (f"--{name}", str(value))
        ]
        lines = some([f"{each.cell}: {each.reason or 'passes'}" for each in found])
        command = shlex.join(["moehunt", "bench", track.target, *options])
        yield News(tone, label, f"{counted(len(found), 'cell')} {words}", lines, [command])


def _own_timings(track: Track, night: Night) -> dict[CellName, Timing]:
    """Of a cell's repeats, one that failed."""
    own = [each for run in night.runs for each in run.timings if each.target == track.target]
    return {each.cell: each for each in sorted(own, key=lambda each: each.outcome == "failed")}


def _roundings(track: Track) -> Iterator[News]:
    for change in rounding_changes(track):
        if change.night is track.tonight:
            context, commands = leads(track, change.before, change.night, "--rounding")
            title = f"{counted(len(change.paths), 'code path')} changed: {change.what}"
            yield News("watch", "rounding", title, some(change.paths) + context, commands)
