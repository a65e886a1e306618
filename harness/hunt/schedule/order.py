"""Which cases a hunt runs: the saved ones, the sweep, then random search."""

import heapq
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, cycle, islice, product, zip_longest
from operator import itemgetter

from hypothesis.internal.conjecture import data as conjecture

from moehunt.cases.fields import Values, flatten
from moehunt.cases.search.space import Space
from moehunt.cases.search.strategies import draw_partial_cases
from moehunt.cases.search.sweep import Sweep
from moehunt.cases.shapes import BIAS_CASE, LONG_SIZES, RACE_CASES, REAL_SIZE_CASES
from moehunt.harness.hunt.schedule.shards import WHOLE, DealtSweep, own_case, own_seed, sharded
from moehunt.harness.hunt.tasks import Task, supporting_functions
from moehunt.reports.records.findings import CaseFile
from moehunt.reports.records.run import Shard

_SWEEP_ROUNDS = 3  # a goal whose case was refused or had no signal is tried again, in other company
_MOST_UNSETTLED = 200
# A sibling keeps what decides which kernels are compiled, and comes once they have been.
_COMPILED = (
    "dtype out_dtype format weight_bits weight_scales group_size block_rows zero_points act_order "
    "joint_order scale_dtype input_quant left_unquantized tp_size hidden intermediate shared_intermediate "
    "experts row_padding"
).split()
_POINTS = {"e_score_correction_bias", "format", "weight_bits"}  # without these, a fixed case has no purpose
_SIBLINGS, _SIBLING_DELAY = 3, 64
_BIG_EVERY = 53
_PLAIN_WHEN_BIG = {
    "other_layers": False,
    "claim": None,
    "damage": None,
    "tp_size": 1,
    "ep_size": 1,
    "logit_values": "normal",
}


class Schedule:
    def __init__(
        self, spaces: Sequence[Space | None], seed: int, *, gpu: bool, interpreted: bool, shard: Shard = WHOLE
    ) -> None:
        self.sweep_finished = False
        self._spaces = {entry: space for entry, space in enumerate(spaces) if space}
        self._wishes = {
            entry: draw_partial_cases(space, own_seed(shard, seed), gpu=gpu)
            for entry, space in self._spaces.items()
        }
        self._sweeps = {
            entry: Sweep(space, self._wishes[entry], seed)
            if shard == WHOLE
            else DealtSweep(space, draw_partial_cases(space, seed, gpu=gpu), seed, shard)
            for entry, space in self._spaces.items()
        }
        self._goals = {entry: sweep.open_goals for entry, sweep in self._sweeps.items()}
        self._gpu, self._seed, self._shard = gpu, seed, shard
        big = zip_longest([] if interpreted else LONG_SIZES, REAL_SIZE_CASES if gpu else [])
        self._big_shapes = cycle(shape for pair in big for shape in pair if shape)

    def judged(self, task: Task) -> None:
        if task.function_index in self._sweeps:
            self._sweeps[task.function_index].judged(task.case)

    def tasks(self, saved: Iterable[CaseFile]) -> Iterator[Task]:
        yield from sharded(self._shard, self._fixed(saved))
        drawn = chain(self._sweep(), self._shared(self._random))
        for task in self._with_big_cases(self._with_siblings(drawn) if self._gpu else drawn):
            # Hypothesis 6.177 never frees this weak cache, whose values hold their keys: 0.6 kB a case.
            getattr(conjecture, "_DRAW_CHOICE_DATA", {}).clear()
            yield replace(task, case=own_case(self._shard, task.case))

    def _fixed(self, saved: Iterable[CaseFile]) -> Iterator[Task]:
        spaces = [self._spaces.get(entry) for entry in range(max(self._spaces) + 1)]
        yield from (
            Task(entry, each.case, after=each.after, counted=False)
            for each in saved
            for entry in supporting_functions(spaces, each.case)
        )
        for wish, entry in product([BIAS_CASE, *RACE_CASES * self._gpu], self._spaces):
            if case := self._spaces[entry].nearest_valid(wish | {"seed": self._seed}, wish.keys() & _POINTS):
                yield Task(entry, case)

    def _shared(self, stream: Callable[[int], Iterator[Task]]) -> Iterator[Task]:
        """Each function's tasks, at a rate that follows how much it has to cover."""

        def timed(entry: int) -> Iterator[tuple[float, Task]]:
            return ((count / self._goals[entry], task) for count, task in enumerate(stream(entry)))

        return (task for _, task in heapq.merge(*map(timed, self._spaces), key=itemgetter(0)))

    def _sweep(self) -> Iterator[Task]:
        for _ in range(_SWEEP_ROUNDS):
            yield from self._shared(self._round)
        self.sweep_finished = True

    def _round(self, entry: int) -> Iterator[Task]:
        return (Task(entry, case, follows=0) for case in self._sweeps[entry].round())

    def _random(self, entry: int) -> Iterator[Task]:
        settled = map(self._spaces[entry].nearest_valid, self._wishes[entry])
        while case := next(filter(None, islice(settled, _MOST_UNSETTLED)), None):
            yield Task(entry, case, follows=0)

    def _with_big_cases(self, tasks: Iterator[Task]) -> Iterator[Task]:
        """Now and then, the last case's options at a size that is too dear to draw often."""
        for count, task in enumerate(tasks, 1):
            yield task
            if count % _BIG_EVERY == 0 and (shape := next(self._big_shapes, None)):
                yield from self._settled(task.function_index, flatten(task.case) | _PLAIN_WHEN_BIG | shape)

    def _with_siblings(self, tasks: Iterator[Task]) -> Iterator[Task]:
        waiting: deque[Task] = deque()
        for task in tasks:
            yield task
            waiting.append(task)
            if len(waiting) > _SIBLING_DELAY:
                yield from self._siblings(waiting.popleft())

    def _siblings(self, task: Task) -> Iterator[Task]:
        values = flatten(task.case)
        compiled = {name: values[name] for name in (*_COMPILED, *task.case.knobs)}
        for wish in islice(self._wishes[task.function_index], _SIBLINGS):
            fewer = {"tokens": min(wish["tokens"], max(task.case.tokens, 16))}
            yield from self._settled(task.function_index, wish | compiled | fewer)

    def _settled(self, entry: int, wish: Values) -> Iterator[Task]:
        if case := self._spaces[entry].nearest_valid(wish):
            yield Task(entry, case, follows=0)
