"""The results so far, and from them what is still to be timed."""

from collections.abc import Iterable, Sequence
from typing import Literal

from moehunt.harness.bench.cells import BenchConfig
from moehunt.harness.bench.protocol import Lineup, untimed
from moehunt.reports.records.timings import CellName, Timing

_WORKER_BYTES = 2**30  # a CUDA context, and the libraries' own buffers


class Sheet:
    """Each target gets one result on each cell: the first that is entered."""

    def __init__(self, targets: Sequence[str], cells: Sequence[BenchConfig]) -> None:
        self.targets, self.cells = targets, cells
        self.results: dict[tuple[CellName, str], Timing] = {}

    @property
    def timings(self) -> list[Timing]:
        """BenchConfig by cell, each in the targets' order."""
        keys = ((cell.name, target) for cell in self.cells for target in self.targets)
        return [self.results[key] for key in keys if key in self.results]

    def enter(self, timing: Timing) -> None:
        self.results.setdefault((timing.cell, timing.target), timing)

    def lineup(self, cells: Iterable[BenchConfig] | None = None) -> Lineup:
        """Of these cells, or of all, what has no result."""
        waiting = {
            cell: [target for target in self.targets if (cell.name, target) not in self.results]
            for cell in (self.cells if cells is None else cells)
        }
        return {cell: targets for cell, targets in waiting.items() if targets}

    def layers(self) -> list[Lineup]:
        """What has no result, layer by layer, with the fewest tokens first."""
        lineup = self.lineup()
        layers: dict[str, Lineup] = {str(cell.layer): {} for cell in lineup}
        for cell in sorted(lineup, key=lambda cell: cell.name.tokens):
            layers[str(cell.layer)][cell] = lineup[cell]
        return list(layers.values())

    def close(
        self,
        cells: Iterable[BenchConfig],
        outcome: Literal["refused", "failed"],
        reason: str,
        only: str | None = None,
    ) -> None:
        """Give up on these cells, for every target or for one."""
        for cell, targets in self.lineup(cells).items():
            for target in targets:
                if only in (None, target):
                    self.enter(untimed(target, cell, outcome, reason))


def weight_bytes(layer: Lineup) -> int:
    """As drawn, and as each target has loaded them."""
    case, copies = next(iter(layer)).case, 1 + max(map(len, layer.values()))
    return copies * 3 * case.experts * case.hidden * case.intermediate * (case.weight_bits or 16) // 8


def resident_bytes(layer: Lineup) -> int:
    """Roughly what its worker holds until it is timed: the weights, and each graph's own memory."""
    elements = 0
    for cell, targets in layer.items():
        case = cell.case
        each_graph = 4 * case.hidden + case.top_k * (case.hidden + 3 * case.intermediate)
        elements += case.tokens * (3 * case.hidden + len(targets) * each_graph)
    return _WORKER_BYTES + weight_bytes(layer) + 2 * elements
