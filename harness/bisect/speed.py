"""Following a slowdown."""

from typing import Protocol

from moehunt.cases.errors import InvalidInput
from moehunt.harness.bench.cells import BenchConfig, parse_cell
from moehunt.harness.bisect.ratio import Ratio, Sampler, measure
from moehunt.harness.bisect.rig import Rig
from moehunt.harness.bisect.search import Inconclusive, Look, at_end
from moehunt.harness.jobs import TimeJob
from moehunt.harness.workers.pool import Pool

# Two processes with the same code can differ a little for as long as they live, which no interval shows.
LEAST_SLOWDOWN = 0.02
_DEFAULT_CELLS = {"cpu": "8x2x256x128:bf16:16:even", "cuda": "qwen3-30b:bf16:16:even"}


class Clocks(Protocol):
    """Two revisions can be timed at once. Each raises InvalidInput if its revision cannot be."""

    cell: BenchConfig | None

    def baseline(self, revision: str, *, fresh: bool = False) -> Sampler: ...

    def candidate(self, revision: str, *, fresh: bool = False) -> Sampler: ...


class SpeedQuestion:
    """Each revision is timed against the good end, and the culprit again against the one before it."""

    def __init__(self, rig: Rig, clocks: Clocks) -> None:
        self._clocks, self._good = clocks, rig.history.good
        with at_end(rig, rig.history.good):
            baseline = clocks.baseline(rig.history.good)
        with at_end(rig, rig.history.bad):
            whole = measure(baseline, clocks.candidate(rig.history.bad), _is_sized)
        if whole.low <= LEAST_SLOWDOWN:
            doubt = "is not" if whole.high < LEAST_SLOWDOWN else "is too noisy to be shown"
            raise Inconclusive(f"--bad {doubt} over {LEAST_SLOWDOWN:.0%} slower: {_against(whole, '--good')}")
        self._whole = whole.median
        self._fast, self._slow = 0.0, whole.median  # at the ends of the remaining range
        self.subject = f"a slowdown of {whole.median:.1%}" + (
            f"\non {clocks.cell.name}" if clocks.cell else ""
        )
        self.ends = _base(whole), Look("bad", _against(whole, "--good"))

    def look(self, revision: str) -> Look:
        """The two zones overlap, so that a revision with half of the slowdown is decided too."""
        third = (self._slow - self._fast) / 3
        if 3 * third < LEAST_SLOWDOWN:
            raise Inconclusive(f"the slowdown is gradual: under {LEAST_SLOWDOWN:.0%} of it is in this range")

        def is_slow(ratio: Ratio) -> bool:
            return ratio.low > self._fast + third

        def is_fast(ratio: Ratio) -> bool:
            return ratio.high < self._slow - third

        def is_decided(ratio: Ratio) -> bool:
            return (is_slow(ratio) or is_fast(ratio)) and ratio.high - ratio.low < 1.5 * third

        ratio = measure(self._clocks.baseline(self._good), self._clocks.candidate(revision), is_decided)
        summary = _against(ratio, "--good")
        # Where the slowdown came in several steps, the rest of the search is for the part in its range.
        if is_slow(ratio):
            self._slow = ratio.median if ratio.high < self._slow else self._slow
            return Look("bad", summary)
        if is_fast(ratio):
            self._fast = ratio.median if ratio.low > self._fast else self._fast
            return Look("good", summary)
        return Look("skip", f"undecided: {summary}", undecided=True)

    def confirm(self, before: str, culprit: str, seen: Look) -> tuple[Look, Look]:
        """In new processes. A drift over many revisions crosses the line somewhere too, but fails here."""
        pair = self._clocks.baseline(before, fresh=True), self._clocks.candidate(culprit, fresh=True)
        ratio = measure(*pair, _is_sized)
        summary = _against(ratio, "the one before")
        if ratio.low <= LEAST_SLOWDOWN:
            return _base(ratio), Look(
                "skip", f"{summary}, so the slowdown is gradual or noise", undecided=True
            )
        return _base(ratio), Look("bad", summary, f"--bad is {self._whole:.1%} slower than --good")


def _is_sized(ratio: Ratio) -> bool:
    is_narrow = ratio.high - ratio.low < ratio.median / 2
    return ratio.high < LEAST_SLOWDOWN or (ratio.low > LEAST_SLOWDOWN and is_narrow)


def _base(ratio: Ratio) -> Look:
    return Look("good", f"{ratio.baseline:,.1f} us")


def _against(ratio: Ratio, what: str) -> str:
    return f"{ratio.candidate:,.1f} us, {ratio} against {what}"


class WorkerClocks:
    """Each revision in a worker, which judges its output before it times it."""

    def __init__(self, rig: Rig, pool: Pool, baseline: Pool, cell: BenchConfig | None) -> None:
        self._rig, self._pool, self._baseline, self.cell = rig, pool, baseline, cell

    def baseline(self, revision: str, *, fresh: bool = False) -> Sampler:
        return self._sampler(self._rig.start(self._baseline, revision, fresh=fresh))

    def candidate(self, revision: str, *, fresh: bool = False) -> Sampler:
        return self._sampler(self._rig.start(self._pool, revision, fresh=fresh))

    def _sampler(self, pool: Pool) -> Sampler:
        cell = self.cell = self.cell or parse_cell(_DEFAULT_CELLS["cuda" if pool.on_gpu else "cpu"])

        def sample() -> float:
            verdict = pool.submit(TimeJob(cell.case, 0, cell)).result().verdict
            if verdict.outcome != "passed":
                reason = verdict.failure.summary if verdict.failure else verdict.refusal
                raise InvalidInput(f"{cell.name} is not timed: {reason}")
            return verdict.microseconds

        sample()  # the first loads, compiles and judges
        return sample
