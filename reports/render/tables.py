"""The contents of the tables that both a run's page and the nightly page show."""

import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from moehunt.cases.benchmarks import CellName
from moehunt.reports.records.run import PathResult
from moehunt.reports.records.timings import Timing
from moehunt.reports.speed import FormatLead, fastest_peers, format_leads, leads, under_load


class SpeedTable(NamedTuple):
    """The timings of one layer: the benchmark configs that differ only in their token count."""

    name: str
    targets: list[str]  # the first is the one under test, and the others did not refuse this layer
    rows: dict[int, dict[str, Timing]]  # by ascending token count, then by target

    def median(self, tokens: int, target: str) -> float | None:
        timing = self.rows[tokens].get(target)
        return timing.median if timing and timing.outcome == "timed" and timing.median > 0 else None

    def header(self, target: str) -> str:
        """The name without its file or module, if that still tells it from the other targets."""
        short = [each.rpartition(":")[2] for each in self.targets]
        name = target.rpartition(":")[2]
        return name if short.count(name) == 1 else target

    @property
    def rooflines(self) -> list[float | None]:
        return [next((each.floor for each in row.values() if each.floor), None) for row in self.rows.values()]

    def lead(self, tokens: int) -> float | None:
        """The fastest peer's time over the target's."""
        return next(iter(leads(self.rows[tokens].values(), self.targets[0]).values()), None)

    def fastest_peer(self, tokens: int) -> str | None:
        best = fastest_peers(self.rows[tokens].values(), self.targets[0])
        return next((each.target for each in best.values()), None)

    @property
    def timings(self) -> list[Timing]:
        return [each for row in self.rows.values() for each in row.values()]

    @property
    def under_load(self) -> "SpeedTable | None":
        """The same table with the times under sustained load, if it has any."""
        return next(iter(speed_tables(under_load(self.timings))), None)

    @property
    def mean_lead(self) -> float | None:
        known = list(filter(None, map(self.lead, self.rows)))
        return statistics.geometric_mean(known) if known else None

    @property
    def trailing(self) -> list[int]:
        """The token counts at which a peer is faster."""
        return [tokens for tokens in self.rows if round(self.lead(tokens) or 1, 2) < 1]

    def reasons(self, *, shown: bool) -> list[str]:
        """Why some timings are missing: of the `targets`, or of the peers that refused the whole layer."""
        timings = (each for each in self.timings if each.reason and (each.target in self.targets) == shown)
        return list(dict.fromkeys(f"{each.target} {each.outcome}: {each.reason}" for each in timings))


def speed_tables(timings: Sequence[Timing]) -> list[SpeedTable]:
    """A table for each layer in `timings`. A config that was measured several times gets their median."""
    repeats: dict[str, dict[tuple[int, str], list[Timing]]] = defaultdict(lambda: defaultdict(list))
    for each in timings:
        repeats[layer_name(each.cell)][each.tokens, each.target].append(each)
    targets, tables = list(dict.fromkeys(each.target for each in timings)), []
    for name, measured in repeats.items():
        rows: dict[int, dict[str, Timing]] = {tokens: {} for tokens, _ in sorted(measured)}
        for (tokens, target), same in measured.items():
            times = [each.median for each in same if each.outcome == "timed"]
            rows[tokens][target] = replace(same[0], median=statistics.median(times or [0]))
        ran = {target for (_, target), same in measured.items() if same[0].outcome != "refused"}
        tables.append(SpeedTable(name, [targets[0], *(each for each in targets[1:] if each in ran)], rows))
    return tables


def lead_rows(tables: Sequence[SpeedTable]) -> list[FormatLead]:
    timings = [each for table in tables for each in table.timings]
    return list(format_leads(timings, tables[0].targets[0])) if tables else []


def layer_name(config: CellName) -> str:
    stage = "" if config.work == "layer" else f"{config.work} of "
    return f"{stage}{config.shape}, {config.format}, {config.routing} routing"


class FormatAccuracy(NamedTuple):
    """The error ratios, error over budget, of the passing cases of one format and dtype."""

    format: str  # that of the weights, followed by the inputs' quantization if there is one
    dtype: str
    passed: int
    mean: float
    max: float


def accuracy_by_format(paths: Iterable[PathResult]) -> list[FormatAccuracy]:
    """Merges `paths` over output dtypes and runs, and sorts them. Those with no passing case are left out."""
    groups = defaultdict(list)
    for each in paths:
        if (passed := each.judged - each.failed) > 0:
            groups[f"{each.format} {each.input_quant or ''}".strip(), each.dtype].append((passed, each))
    merged = []
    for (format, dtype), group in sorted(groups.items()):
        total = sum(passed for passed, _ in group)
        mean = sum(passed * each.mean_error_ratio for passed, each in group) / total
        merged.append(
            FormatAccuracy(format, dtype, total, mean, max(each.max_error_ratio for _, each in group))
        )
    return merged
