"""What a benchmark measured. Times are in microseconds for one call."""

from typing import Literal

from msgspec import Struct, field

from moehunt.cases.benchmarks import CellName
from moehunt.cases.case import Case


class Timing(Struct, kw_only=True):
    """One target on one benchmark config. The field names are stored in run.json."""

    target: str
    shape: str
    format: str
    tokens: int
    routing: str
    case: Case
    outcome: Literal["timed", "refused", "failed"] = "timed"
    reason: str = ""  # why it was not timed
    share: float = 0.0  # the largest ratio of error to budget in the output
    median: float = 0.0
    low: float = 0.0  # the median's confidence interval
    high: float = 0.0
    eager: float | None = None  # with the launch overhead
    floor: float | None = None  # the roofline, from the GPU's measured bandwidth and FLOP rate
    peak_bytes: int | None = None  # beyond the weights and inputs
    kernels: dict[str, float] = field(default_factory=dict)
    samples: int = 0
    weight_bytes: int = 0  # of the experts that one call touches, on average
    before: float | None = None  # the median in the run that this one was compared with
    slower: bool = False  # than in that run, by more than noise and by enough to matter
    op: str = "layer"  # or the stage, as its config names it
    backward: bool = False  # a call is a forward and a backward pass
    sustained: float | None = None  # with no pause between the calls; the median is of a rested GPU
    tactic: str = ""  # the configurations of its kernels, if the benchmark has tuned it

    @property
    def cell(self) -> CellName:
        return CellName(self.shape, self.format, self.tokens, self.routing, self.op, self.backward)
