"""The shards of one seed, taken together."""

from collections import defaultdict
from collections.abc import Iterator

from moehunt.reports.history.news import News, some
from moehunt.reports.history.nights import Night, Recorded
from moehunt.reports.records.run import Run, Shard
from moehunt.reports.render.text import counted, faults_caught


def whole_of(run: Run) -> tuple[object, ...]:
    """What the shards of one piece of work have in common."""
    return run.command, run.target, run.seed, run.shard and run.shard.count


def are_siblings(one: Run, other: Run) -> bool:
    return whole_of(one) == whole_of(other) and one.shard != other.shard


def shard_news(night: Night) -> Iterator[News]:
    wholes: dict[object, list[Recorded]] = defaultdict(list)
    for each in night.recorded:
        if each.run.shard:
            wholes[whole_of(each.run)].append(each)
    for whole in map(Night, wholes.values()):
        first, present = whole.runs[0], {run.shard for run in whole.runs}
        assert first.shard is not None
        count = first.shard.count
        name = f"moehunt {first.command} --seed {first.seed}"
        missing = [str(shard) for index in range(count) if (shard := Shard(index + 1, count)) not in present]
        if missing:
            title = f"{name} lacks shard{'s' * (len(missing) > 1)} {', '.join(some(missing))}"
            yield News("bad", "broken", title, ["Its share of the work may not have been done."])
        yield News(
            "good", "merged", f"{len(present)} of {counted(count, 'shard')} of {name}", [_totals(whole)]
        )


def _totals(whole: Night) -> str:
    if planted := [fault for run in whole.runs for fault in run.faults if fault.planted]:
        return faults_caught(planted)
    judged, options = sum(run.counts.judged for run in whole.runs), whole.options
    return (
        f"{counted(judged, 'case')} judged, {counted(len(whole.findings), 'finding')}, "
        f"{sum(each.covered for each in options)} of {counted(len(options), 'option value')} covered"
    )
