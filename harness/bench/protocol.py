"""What a benchmark and its workers say to each other. Tensors never cross, so it needs no torch."""

from dataclasses import dataclass
from typing import Literal

from moehunt.harness.bench.cells import BenchConfig
from moehunt.reports.records.timings import CellName, Timing

Lineup = dict[BenchConfig, list[str]]  # the targets to time on each cell


@dataclass(frozen=True)
class Machine:
    device: str
    environment: dict[str, str]
    memory: int  # of the device, in bytes


@dataclass(frozen=True)
class Ceilings:
    """What the card was measured to do in a microsecond."""

    bytes_read: float
    flops: dict[str, float]  # "bf16", and "fp8" where the card has it

    def floor(self, timing: Timing) -> float:
        """No kernel is much faster than reading the touched weights once, or than multiplying by them."""
        case = timing.case
        flops = 6 * case.tokens * case.top_k * case.hidden * case.intermediate
        rate = self.flops.get("fp8" if case.input_quant else "bf16", self.flops["bf16"])
        return max(timing.weight_bytes / self.bytes_read, flops / rate)

    @property
    def environment(self) -> dict[str, str]:
        rates = {f"{name} matmul": f"{rate / 1e6:.0f} TFLOP/s" for name, rate in self.flops.items()}
        return {"streaming read": f"{self.bytes_read / 1e6:.2f} TB/s"} | rates


@dataclass(frozen=True)
class Running:
    """Whose fault it is if the worker dies now. Without a target, nobody's; without a cell, the import's."""

    target: str | None = None
    cell: CellName | None = None


@dataclass(frozen=True)
class Answer:
    value: object


def untimed(target: str, cell: BenchConfig, outcome: Literal["refused", "failed"], reason: str) -> Timing:
    return Timing(target=target, **cell.name._asdict(), case=cell.case, outcome=outcome, reason=reason)
