"""The order of a hunt's cases: saved and fixed cases, the sweep, then random search."""

import heapq
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, cycle, islice, product, zip_longest
from operator import itemgetter

from moehunt.cases.case import DEFAULTS
from moehunt.cases.fields import Values, flatten, names_where
from moehunt.cases.search.space import Space
from moehunt.cases.search.strategies import draw_partial_cases
from moehunt.cases.search.sweep import Sweep
from moehunt.cases.shapes import BIAS_CASE, LONG_SIZES, RACE_CASES, REAL_SIZE_CASES
from moehunt.harness.hunt.schedule.shards import WHOLE, ShardedSweep, shard_case, shard_seed, sharded
from moehunt.harness.hunt.tasks import Task, supporting_functions
from moehunt.reports.records.findings import CaseFile
from moehunt.reports.records.run import Shard

_SWEEP_ROUNDS = 3  # a goal whose case was refused or inconclusive is retried with other options
_MOST_UNREPAIRABLE = 200  # partial cases in a row, after which a function's random search ends
_ESSENTIAL = {"e_score_correction_bias", "format", "weight_bits"}  # what a fixed case is there to test
# On a GPU, each case gets variations that reuse its kernels. They wait until those have been compiled.
_VARIATIONS, _VARIATION_DELAY = 3, 64
_RECOMPILING = names_where(lambda field: field.recompiles)
_BIG_EVERY = 53
_OFF_WHEN_BIG = {
    name: DEFAULTS[name] for name in ("other_layers", "claim", "damage", "tp_size", "ep_size", "logit_values")
}


class Schedule:
    """The tasks of one shard of a hunt. The seed and the calls to `judged` decide them.

    `spaces` has one space for each of the target's functions, or None for one that is left out.
    Long cases are added unless the kernels are `interpreted`, and real model sizes on a `gpu`.
    """

    def __init__(
        self, spaces: Sequence[Space | None], seed: int, *, gpu: bool, interpreted: bool, shard: Shard = WHOLE
    ) -> None:
        self.sweep_finished = False
        self._spaces = {function: space for function, space in enumerate(spaces) if space}
        self._partials = {
            function: draw_partial_cases(space, shard_seed(shard, seed), gpu=gpu)
            for function, space in self._spaces.items()
        }
        self._sweeps = {
            function: Sweep(space, self._partials[function], seed)
            if shard == WHOLE
            else ShardedSweep(space, draw_partial_cases(space, seed, gpu=gpu), seed, shard)
            for function, space in self._spaces.items()
        }
        self._goals = {function: sweep.open_goals for function, sweep in self._sweeps.items()}
        self._gpu, self._seed, self._shard = gpu, seed, shard
        big = zip_longest([] if interpreted else LONG_SIZES, REAL_SIZE_CASES if gpu else [])
        self._big_shapes = cycle(shape for pair in big for shape in pair if shape)

    def judged(self, task: Task) -> None:
        """Records that `task` got a verdict, so that the sweep does not retry its goals."""
        if task.function_index in self._sweeps:
            self._sweeps[task.function_index].judged(task.case)

    def tasks(self, saved: Iterable[CaseFile]) -> Iterator[Task]:
        """The `saved` cases, then an endless stream of drawn ones."""
        yield from sharded(self._shard, self._fixed(saved))
        drawn = chain(self._sweep(), self._interleaved(self._random))
        for task in self._with_big_cases(self._with_variations(drawn) if self._gpu else drawn):
            yield replace(task, case=shard_case(self._shard, task.case))

    def _fixed(self, saved: Iterable[CaseFile]) -> Iterator[Task]:
        spaces = [self._spaces.get(function) for function in range(max(self._spaces) + 1)]
        yield from (
            Task(function, each.case, after=each.after, counted=False)
            for each in saved
            for function in supporting_functions(spaces, each.case)
        )
        for partial, function in product([BIAS_CASE, *(RACE_CASES if self._gpu else ())], self._spaces):
            if case := self._spaces[function].nearest_valid(
                partial | {"seed": self._seed}, partial.keys() & _ESSENTIAL
            ):
                yield Task(function, case)

    def _interleaved(self, stream: Callable[[int], Iterator[Task]]) -> Iterator[Task]:
        """Merges the functions' streams, each at a rate proportional to its number of sweep goals."""

        def timed(function: int) -> Iterator[tuple[float, Task]]:
            return ((count / self._goals[function], task) for count, task in enumerate(stream(function)))

        return (task for _, task in heapq.merge(*map(timed, self._spaces), key=itemgetter(0)))

    def _sweep(self) -> Iterator[Task]:
        for _ in range(_SWEEP_ROUNDS):
            yield from self._interleaved(self._round)
        self.sweep_finished = True

    def _round(self, function: int) -> Iterator[Task]:
        return (Task(function, case, follows=0) for case in self._sweeps[function].round())

    def _random(self, function: int) -> Iterator[Task]:
        repaired = map(self._spaces[function].nearest_valid, self._partials[function])
        while case := next(filter(None, islice(repaired, _MOST_UNREPAIRABLE)), None):
            yield Task(function, case, follows=0)

    def _with_big_cases(self, tasks: Iterator[Task]) -> Iterator[Task]:
        """Every `_BIG_EVERY` tasks, repeats the last one's options at a size too slow to draw often."""
        for count, task in enumerate(tasks, 1):
            yield task
            if count % _BIG_EVERY == 0 and (shape := next(self._big_shapes, None)):
                yield from self._repaired(task.function_index, flatten(task.case) | _OFF_WHEN_BIG | shape)

    def _with_variations(self, tasks: Iterator[Task]) -> Iterator[Task]:
        waiting: deque[Task] = deque()
        for task in tasks:
            yield task
            waiting.append(task)
            if len(waiting) > _VARIATION_DELAY:
                yield from self._variations(waiting.popleft())

    def _variations(self, task: Task) -> Iterator[Task]:
        values = flatten(task.case)
        compiled = {name: values[name] for name in (*_RECOMPILING, *task.case.knobs)}
        for partial in islice(self._partials[task.function_index], _VARIATIONS):
            fewer = {"tokens": min(partial["tokens"], max(task.case.tokens, 16))}
            yield from self._repaired(task.function_index, partial | compiled | fewer)

    def _repaired(self, function: int, partial: Values) -> Iterator[Task]:
        if case := self._spaces[function].nearest_valid(partial):
            yield Task(function, case, follows=0)
