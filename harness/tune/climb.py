"""One cell's hill climb: each tile that is one step from the best so far challenges it."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from statistics import median

import triton
from torch import Tensor

from moehunt.cases.case import Case
from moehunt.cases.tensors.problem import Problem
from moehunt.harness.execute.timing.timers import EagerTimer, GraphTimer, timer_for
from moehunt.harness.execute.timing.verify import judge_output
from moehunt.harness.judge.outputs import same_bits
from moehunt.harness.judge.raised import Failed, first_line
from moehunt.harness.ops.layer.op import LayerOp
from moehunt.harness.tune.moves import Move, is_sensible, moves
from moehunt.kernels.tiles import TILE_NAMES, GpuInfo, TilePair, default_tiles
from moehunt.kernels.tuning.tile_table import Entry, Key, override_tiles, tuned, tuned_on_other_gpus

_ROUNDS = 4  # of a duel, each with one sample of both sides
_HOPELESS = 1.05  # a challenger that takes this much longer loses at once
_LEAST_GAIN = 0.996  # a smaller one is within the noise of a duel
_WRONG_WAY = 1.015  # a move that cost this much is not tried again from the next tile
_COMPILER_FAILED = "PassManager::run failed"


class Rejected(Exception):
    """The tiles do not run, or not correctly."""


@dataclass
class Timed:
    pair: TilePair
    clock: GraphTimer | EagerTimer
    judged: Tensor

    def sample(self) -> float:
        with override_tiles(lambda *_: self.pair):
            return self.clock.sample()

    def check(self) -> None:
        if not same_bits(self.clock.outputs[0], self.judged):
            raise Rejected("its output differs between calls")


@dataclass
class Progress:
    started_at: float = 0.0  # microseconds
    best: float = 0.0
    tried: int = 0
    rejected: list[tuple[TilePair, str]] = field(default_factory=list)


class Climb:
    """`layer(x, router_logits=...)` is the built-in layer. The first of `problems` is the one judged.

    `earlier` are the entries of the table that it is for, from which it goes on.
    """

    def __init__(
        self,
        layer: Callable[..., Tensor],
        case: Case,
        problems: Sequence[Problem],
        gpu: GpuInfo,
        earlier: Sequence[Entry] = (),
    ) -> None:
        self._calls = [
            partial(layer, each.hidden_states, router_logits=each.router_logits) for each in problems
        ]
        self._op = LayerOp(case, problems[0], keep_reference=True)
        self._gpu, self._device = gpu, problems[0].target_device
        self.tokens, self.progress = len(problems[0].hidden_states), Progress()
        self.key = self._key_asked_for()
        rule = partial(
            default_tiles, self.key.loop, self.tokens, self.tokens * self.key.top_k / self.key.experts
        )

        def fitted(pair: TilePair) -> TilePair:
            return TilePair(*(tile.for_gpu(gpu, self.key.loop) for tile in pair))

        own = (
            TilePair(each.up, each.down)
            for each in earlier
            if (each.key, each.tokens) == (self.key, self.tokens)
        )
        in_use = fitted(next(own, None) or tuned(self.key, self.tokens) or rule())
        others = map(fitted, (*tuned_on_other_gpus(self.key, self.tokens), rule(), *map(rule, TILE_NAMES)))
        # It starts from what the layer would run, so that it never ends with something slower.
        self.best, *self.starts = dict.fromkeys([in_use, *filter(self._is_sensible, others)])
        self._seen: set[tuple[str, object]] = set()

    @property
    def entry(self) -> Entry:
        return Entry(key=self.key, tokens=self.tokens, up=self.best.up, down=self.best.down)

    def next_moves(self) -> list[Move]:
        fresh = [
            move
            for move in moves(self.best, self.key, self.tokens, self._gpu)
            if not {(move.stage, move.tile), (move.stage, move.name)} & self._seen
        ]
        self._seen |= {
            ("up", self.best.up),
            ("down", self.best.down),
            *((each.stage, each.tile) for each in fresh),
        }
        return sorted(fresh, key=lambda move: move.only is not None)

    def step(self, challengers: Sequence[Move | TilePair]) -> None:
        """Raises `Rejected` if the tiles that it starts from are wrong."""
        best, progress = self._timed(self.best), self.progress
        progress.best = median(best.sample() for _ in range(3))
        progress.started_at = progress.started_at or progress.best
        for challenger in challengers:
            pair = challenger.applied_to(best.pair) if isinstance(challenger, Move) else challenger
            if pair == best.pair or not self._is_sensible(pair):
                continue
            progress.tried += 1
            try:
                other = self._timed(pair)
                ratio = _duel(best, other)
                other.check()
            except Rejected as reason:
                progress.rejected.append((pair, str(reason)))
                continue
            if ratio < _LEAST_GAIN:
                best, self.best, progress.best = other, pair, progress.best * ratio
            elif ratio > _WRONG_WAY and isinstance(challenger, Move):
                self._seen.add((challenger.stage, challenger.name))
            del other
        best.check()

    def _is_sensible(self, pair: TilePair) -> bool:
        return is_sensible(pair, self.key, self.tokens, self._gpu)

    def _key_asked_for(self) -> Key:
        keys: list[Key] = []

        def note(key: Key, tokens: int) -> TilePair | None:
            keys.append(key)
            raise StopIteration

        with override_tiles(note), suppress(StopIteration):
            self._calls[0]()
        return keys[0]

    def _timed(self, pair: TilePair) -> Timed:
        with override_tiles(lambda *_: pair):
            try:
                judged = self._calls[0]()
            except (triton.TritonError, RuntimeError) as error:
                if isinstance(error, RuntimeError) and _COMPILER_FAILED not in str(error):
                    raise
                raise Rejected(f"it does not compile: {first_line(error)}") from error
            try:
                judge_output(self._op, judged)
            except Failed as failed:
                raise Rejected(f"it fails the judge: {failed.failure.summary}") from failed
            timed = Timed(pair, timer_for(self._calls, self._device), judged)
        timed.check()
        timed.sample()  # the first one only finds how often to repeat
        return timed


def _duel(best: Timed, other: Timed) -> float:
    """The challenger's time over the best's. They take turns, since a card's speed drifts with its load."""
    ratios: list[float] = []
    for turn in range(_ROUNDS):
        first, second = (best, other) if turn % 2 else (other, best)
        times = first.sample(), second.sample()
        ratios.append(times[1] / times[0] if turn % 2 else times[0] / times[1])
        if min(ratios) > (_HOPELESS if turn == 0 else 1):
            break
    return median(ratios)
