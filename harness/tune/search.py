"""A hill climb over the tiles of one config: each neighbor of the best tiles so far is timed against them."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from statistics import median

import triton
from msgspec.structs import replace
from torch import Tensor

from moehunt.cases.case import Case
from moehunt.cases.tensors.problem import Problem
from moehunt.harness.execute.timing.timers import Timer, timer_for
from moehunt.harness.execute.timing.verify import judge_output
from moehunt.harness.judge.outputs import same_bits
from moehunt.harness.judge.raised import Failed, first_line
from moehunt.harness.ops.layer.op import LayerOp
from moehunt.harness.tune.jobs import Progress
from moehunt.harness.tune.neighbors import Neighbor, is_worth_trying, neighbors
from moehunt.kernels.launch import gpu_info
from moehunt.kernels.tiles import TILE_NAMES, TilePair, default_tiles
from moehunt.kernels.tuning.tile_table import Entry, Key, override_tiles, tuned, tuned_on_other_gpus

_ROUNDS = 4  # of a comparison, each with one sample of both sides
# The next three are ratios of a candidate's time to the best's.
_STOP_EARLY_ABOVE = 1.05  # in the first round
_ACCEPT_BELOW = 0.996  # a smaller gain is within the noise
_DROP_DIRECTION_ABOVE = 1.015  # the same change is not tried again from later tiles
_COMPILER_FAILED = "PassManager::run failed"


class Rejected(Exception):
    """The tiles do not compile, or give a wrong output."""


@dataclass
class Verified:
    """Tiles whose `output` has passed the judge, ready to be timed."""

    tiles: TilePair
    timer: Timer
    output: Tensor

    def sample(self) -> float:
        with override_tiles(lambda *_: self.tiles):
            return self.timer.sample()

    def check_unchanged(self) -> None:
        if not same_bits(self.timer.outputs[0], self.output):
            raise Rejected("its output differs between calls")


class HillClimb:
    """One config's search. It starts from the tiles in use, and accepts only verified, faster ones.

    `layer` is timed on all `problems` and judged on the first. `saved` holds the entries of the output table.
    """

    def __init__(
        self, layer: Callable[..., Tensor], case: Case, problems: Sequence[Problem], saved: Sequence[Entry]
    ) -> None:
        self._calls = [partial(layer, p.hidden_states, router_logits=p.router_logits) for p in problems]
        self._op, self._device = LayerOp(case, problems[0], keep_reference=True), problems[0].target_device
        x = problems[0].hidden_states
        key, tokens, gpu = self._table_key(), len(x), gpu_info(x.device)
        self._neighbors = partial(neighbors, key=key, tokens=tokens, gpu=gpu)
        self._is_worth_trying = partial(is_worth_trying, key=key, tokens=tokens, gpu=gpu)
        self._seen: set[tuple[str, object]] = set()  # (stage, tile) tried, and (stage, direction) dropped

        def fitted(tiles: TilePair) -> TilePair:
            return TilePair(*(tile.for_gpu(gpu, key.loop) for tile in tiles))

        default = partial(default_tiles, key.loop, tokens, tokens * key.top_k / key.experts)
        resumed = (each.tiles for each in saved if (each.key, each.tokens) == (key, tokens))
        in_use = fitted(next(resumed, None) or tuned(key, tokens) or default())
        others = map(fitted, (*tuned_on_other_gpus(key, tokens), default(), *map(default, TILE_NAMES)))
        _, *starts = dict.fromkeys([in_use, *filter(self._is_worth_trying, others)])
        entry = Entry(key=key, tokens=tokens, up=in_use.up, down=in_use.down)
        self.progress = Progress(gpu, entry, [*starts])

    def step(self) -> None:
        """Try `progress.candidates`, and list the next. Raises `Rejected` if the best tiles are wrong."""
        progress = self.progress
        best = self._verify(progress.entry.tiles)
        progress.best_us = median(best.sample() for _ in range(3))
        progress.initial_us = progress.initial_us or progress.best_us
        for candidate in progress.candidates:
            tiles = candidate.applied_to(best.tiles) if isinstance(candidate, Neighbor) else candidate
            if tiles == best.tiles or not self._is_worth_trying(tiles):
                continue
            progress.tried += 1
            try:
                other = self._verify(tiles)
                ratio = _time_ratio(best, other)
                other.check_unchanged()
            except Rejected as reason:
                progress.rejected.append((tiles, str(reason)))
                continue
            if ratio < _ACCEPT_BELOW:
                best, progress.best_us = other, progress.best_us * ratio
                progress.entry = replace(progress.entry, up=tiles.up, down=tiles.down)
            elif ratio > _DROP_DIRECTION_ABOVE and isinstance(candidate, Neighbor):
                self._seen.add((candidate.stage, candidate.direction))
            del other  # frees its CUDA graph before the next is captured
        best.check_unchanged()
        progress.candidates = [*self.new_neighbors()]

    def new_neighbors(self) -> list[Neighbor]:
        """Those not listed before. Run-time changes come last, so that they apply to the step's winner."""
        best, seen = self.progress.entry.tiles, self._seen
        new = [n for n in self._neighbors(best) if not {(n.stage, n.tile), (n.stage, n.direction)} & seen]
        seen |= {("up", best.up), ("down", best.down), *((each.stage, each.tile) for each in new)}
        return sorted(new, key=lambda each: each.run_time_field is not None)

    def _table_key(self) -> Key:
        """The key that the layer looks up, recorded from a call that is aborted at the lookup."""
        keys: list[Key] = []

        def record(key: Key, tokens: int) -> TilePair | None:
            keys.append(key)
            raise StopIteration

        with override_tiles(record), suppress(StopIteration):
            self._calls[0]()
        return keys[0]

    def _verify(self, tiles: TilePair) -> Verified:
        with override_tiles(lambda *_: tiles):
            try:
                output = self._calls[0]()
            except (triton.TritonError, RuntimeError) as error:
                if isinstance(error, RuntimeError) and _COMPILER_FAILED not in str(error):
                    raise
                raise Rejected(f"it does not compile: {first_line(error)}") from error
            try:
                judge_output(self._op, output)
            except Failed as failed:
                raise Rejected(f"it fails the judge: {failed.failure.summary}") from failed
            verified = Verified(tiles, timer_for(self._calls, self._device), output)
        verified.check_unchanged()
        verified.sample()  # the first sample only calibrates the number of repeats
        return verified


def _time_ratio(best: Verified, other: Verified) -> float:
    """The other's time over the best's. Samples alternate, since a GPU's clock drifts with its load."""
    ratios: list[float] = []
    for index in range(_ROUNDS):
        first, second = (best, other) if index % 2 else (other, best)
        times = first.sample(), second.sample()
        ratios.append(times[1] / times[0] if index % 2 else times[0] / times[1])
        if min(ratios) > (_STOP_EARLY_ABOVE if index == 0 else 1):
            break
    return median(ratios)
