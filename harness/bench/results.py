"""The results so far, and from them what is still to be timed."""

from collections.abc import Iterable, Sequence
from typing import Literal

from moehunt.cases.benchmarks import BenchConfig, CellName
from moehunt.reports.records.timings import Timing

Pending = dict[BenchConfig, list[str]]  # the targets that are still to be timed on each config

_WORKER_BYTES = 2**30  # a CUDA context, and the libraries' own buffers
_WITH_WEIGHTS = ("layer", "grouped_gemm")


class Results:
    """Each target gets one result on each config: the first that is recorded."""

    def __init__(self, targets: Sequence[str], configs: Sequence[BenchConfig]) -> None:
        self.targets, self.configs = targets, configs
        self.by_key: dict[tuple[CellName, str], Timing] = {}

    @property
    def timings(self) -> list[Timing]:
        """Config by config, each in the targets' order."""
        keys = ((config.name, target) for config in self.configs for target in self.targets)
        return [self.by_key[key] for key in keys if key in self.by_key]

    def pending(self, configs: Iterable[BenchConfig] | None = None) -> Pending:
        """Of these configs, or of all, what has no result."""
        waiting = {
            config: [target for target in self.targets if (config.name, target) not in self.by_key]
            for config in (self.configs if configs is None else configs)
        }
        return {config: targets for config, targets in waiting.items() if targets}

    def layers(self) -> list[Pending]:
        """What has no result, layer by layer, with the fewest tokens first."""
        pending = self.pending()
        layers: dict[str, Pending] = {str(config.layer): {} for config in pending}
        for config in sorted(pending, key=lambda config: config.name.tokens):
            layers[str(config.layer)][config] = pending[config]
        return list(layers.values())

    def give_up(
        self,
        configs: Iterable[BenchConfig],
        outcome: Literal["refused", "failed"],
        reason: str,
        only: str | None = None,
    ) -> None:
        """Records `outcome` for what is pending on these configs, for every target or `only` one."""
        for config, targets in self.pending(configs).items():
            for target in targets:
                if only in (None, target):
                    timing = Timing(
                        target=target,
                        **config.name._asdict(),
                        case=config.case,
                        outcome=outcome,
                        reason=reason,
                    )
                    self.by_key.setdefault((config.name, target), timing)


def weight_bytes(layer: Pending) -> int:
    """The generated weights, and a copy for each target. Gradients are held twice: judged and timed."""
    weighted = [len(targets) for config, targets in layer.items() if config.case.op in _WITH_WEIGHTS]
    case = next(iter(layer)).layer
    copies = 1 + max(weighted, default=-1) + (2 * sum(weighted) if case.backward else 0)
    return copies * 3 * case.experts * case.hidden * case.intermediate * (case.weight_bits or 16) // 8


def resident_bytes(layer: Pending) -> int:
    """Roughly what its worker holds until it is timed: the weights, and each graph's own memory."""
    elements = 0
    for config, targets in layer.items():
        case = config.case
        each_graph = 4 * case.hidden + case.top_k * (case.hidden + 3 * case.intermediate)
        elements += case.tokens * (3 * case.hidden + len(targets) * each_graph)
    return _WORKER_BYTES + weight_bytes(layer) + 2 * elements
