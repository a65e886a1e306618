"""One target on one cell, in this process."""

from moehunt.harness.bench.cells import BenchConfig
from moehunt.harness.bench.contender import Contender, use_device
from moehunt.harness.bench.heat import Heat
from moehunt.harness.bench.rig import Rig
from moehunt.harness.judge.raised import Failed, Refused

__all__ = ["Failed", "Refused", "Stopwatch"]


class Stopwatch:
    """Imports the target, builds the cell and judges the output.

    Raises `Refused` if the target does not take the cell or would run on Triton's interpreter, `Failed` if it
    raises or fails the judge, and `InvalidInput` if it cannot be imported or there is no such device.
    """

    def __init__(self, target: str, cell: BenchConfig, device: str) -> None:
        self.device = use_device(device)
        heat = Heat(Rig(cell.layer, self.device), cell)
        self._runner = heat.qualify(heat.enter(Contender(target, self.device)))
        self.share = self._runner.share
        self.sample()  # the first only finds out how often to repeat

    def sample(self) -> float:
        """Microseconds for one call. Raises `Failed` if the timed calls' outputs have changed."""
        microseconds = self._runner.sample()
        self._runner.check()
        return microseconds
