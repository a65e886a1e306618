"""The order of a hunt's cases: fixed cases, the sweep, then random search, with production sizes between."""

import heapq
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, cycle, islice, product
from operator import itemgetter

from moehunt.cases.case import DEFAULTS
from moehunt.cases.fields import Values, flatten, names_where
from moehunt.cases.search.production import Device, ProductionCases
from moehunt.cases.search.space import PLAIN_SIZES, Space
from moehunt.cases.search.strategies import draw_partial_cases
from moehunt.cases.search.sweep import ShardedSweep, Sweep
from moehunt.cases.shapes import BIAS_CASE, RACE_CASES, REAL_SIZE_CASES
from moehunt.harness.hunt.schedule.paths import decode_cases
from moehunt.harness.hunt.schedule.quick import without_slow
from moehunt.harness.hunt.schedule.shards import WHOLE, shard_case, shard_seed, sharded
from moehunt.harness.hunt.tasks import Task, supporting_functions
from moehunt.reports.records.findings import CaseFile
from moehunt.reports.records.run import Shard

_SWEEP_ROUNDS = 3  # a goal whose case was refused or inconclusive is retried with other options
_MOST_UNREPAIRABLE = 200  # partial cases in a row, after which a function's random search ends
_ESSENTIAL = {"e_score_correction_bias", "format", "weight_bits"}  # what a fixed case is there to test
# On a GPU, each case gets variations that reuse its kernels. They wait until those have been compiled.
_VARIATIONS, _VARIATION_DELAY = 3, 64
_RECOMPILING = names_where(lambda field: field.recompiles)
_CHECKS_PER_CASE = 2  # probes and saved cases
_FULL_SIZE_EVERY = 106
_SINGLE_VALUES_MET = 100  # by this case, the sweep has met each single value
_OFF_AT_FULL_SIZE = {
    name: DEFAULTS[name] for name in ("other_layers", "claim", "damage", "tp_size", "ep_size", "logit_values")
}


class Schedule:
    """The tasks of one shard of a hunt. The seed and the calls to `judged` decide them.

    `spaces` has one space for each of the target's functions, or None for one that is left out.
    The `device` decides which sizes are affordable. With `quick`, slow cases of the sweep are skipped.
    """

    def __init__(
        self,
        spaces: Sequence[Space | None],
        seed: int,
        device: Device,
        shard: Shard = WHOLE,
        *,
        quick: bool = False,
    ) -> None:
        self.sweep_finished, self._rounds_finished, gpu = False, False, device == "gpu"
        self._spaces = {function: space for function, space in enumerate(spaces) if space}
        self._partials = {
            function: draw_partial_cases(space, shard_seed(shard, seed), gpu=gpu)
            for function, space in self._spaces.items()
        }
        self._sweeps = {
            function: Sweep(space, self._partials[function], seed)
            if shard == WHOLE
            else ShardedSweep(
                space, draw_partial_cases(space, seed, gpu=gpu), seed, shard.index - 1, shard.count
            )
            for function, space in self._spaces.items()
        }
        self._goals = {function: sweep.open_goals for function, sweep in self._sweeps.items()}
        self._production = {
            function: ProductionCases(space, seed, device) for function, space in self._spaces.items()
        }
        # On the interpreter, those of several functions would otherwise take most of a hunt's time.
        self._delay = min(2, len(self._spaces)) if device == "interpreter" else 1
        self._gpu, self._seed, self._shard, self._quick = gpu, seed, shard, quick

    @property
    def left_out(self) -> list[Values]:
        """The production sizes that were due so far, and too slow for the device."""
        return [sizes for each in self._production.values() for sizes in each.left_out]

    def judged(self, task: Task) -> None:
        """Records that `task` got a verdict, so that the sweep does not retry its goals."""
        if task.function_index in self._sweeps:
            self._sweeps[task.function_index].judged(task.case)

    def replays(self, saved: Iterable[CaseFile]) -> list[Task]:
        """This shard's part of the `saved` cases, for each function that supports them."""
        spaces = [self._spaces.get(function) for function in range(max(self._spaces) + 1)]
        tasks = (
            Task(function, self._spaces[function].with_knobs(each.case), after=each.after, counted=False)
            for each in saved
            for function in supporting_functions(spaces, each.case)
        )
        return list(sharded(self._shard, tasks))

    def tasks(self) -> Iterator[Task]:
        """An endless stream of cases."""
        yield from sharded(self._shard, self._fixed())
        drawn: Iterator[Task] = chain(self._sweep(), self._interleaved(self._random))
        if self._gpu:
            drawn = self._with_full_sizes(self._with_variations(drawn))
        sized = self._with_production_sizes(without_slow(drawn) if self._quick else drawn)
        first = islice(sized, _SINGLE_VALUES_MET // self._shard.count)
        for task in self._with_decode_cases(chain(first, sharded(self._shard, self._quantizers()), sized)):
            yield replace(task, case=shard_case(self._shard, task.case))

    def _fixed(self) -> Iterator[Task]:
        for partial, function in product([BIAS_CASE, *(RACE_CASES if self._gpu else ())], self._spaces):
            if case := self._spaces[function].nearest_valid(
                partial | {"seed": self._seed}, partial.keys() & _ESSENTIAL
            ):
                yield Task(function, case)

    def _quantizers(self) -> Iterator[Task]:
        """Each input quantizer beside rows of NaN. Its amax mixes tokens most easily, and pairs come late."""
        for function, space in self._spaces.items():
            for input_quant in filter(None, space.options["input_quant"]):
                goal = {"input_quant": input_quant, "claim": "independent_tokens"}
                if case := space.nearest_valid(PLAIN_SIZES | goal | {"seed": self._seed}, goal):
                    yield Task(function, case)

    def _interleaved(self, stream: Callable[[int], Iterator[Task]]) -> Iterator[Task]:
        """Merges the functions' streams, each at a rate proportional to its number of sweep goals."""

        def timed(function: int) -> Iterator[tuple[float, Task]]:
            return ((count / self._goals[function], task) for count, task in enumerate(stream(function)))

        return (task for _, task in heapq.merge(*map(timed, self._spaces), key=itemgetter(0)))

    def _sweep(self) -> Iterator[Task]:
        for _ in range(_SWEEP_ROUNDS):
            yield from self._interleaved(self._round)
        self._rounds_finished = True

    def _round(self, function: int) -> Iterator[Task]:
        return (Task(function, case, follows=0) for case in self._sweeps[function].round())

    def _random(self, function: int) -> Iterator[Task]:
        repaired = map(self._spaces[function].nearest_valid, self._partials[function])
        while case := next(filter(None, islice(repaired, _MOST_UNREPAIRABLE)), None):
            yield Task(function, case, follows=0)

    def _with_production_sizes(self, tasks: Iterator[Task]) -> Iterator[Task]:
        """Inserts each production-size case when it is due, counting the cases of all shards."""

        def timed(function: int) -> Iterator[tuple[float, Task]]:
            return (
                (due * self._delay, Task(function, case, follows=0))
                for due, case in self._production[function]
            )

        count = 1
        for due, task in sharded(self._shard, heapq.merge(*map(timed, self._spaces), key=itemgetter(0))):
            while count * self._shard.count < due and (ordinary := next(tasks, None)):
                yield ordinary
                count += 1
            if count * self._shard.count < due:  # the other cases have run out
                return
            yield task
            count += 1
        yield from tasks

    def _with_decode_cases(self, tasks: Iterator[Task]) -> Iterator[Task]:
        """`tasks`, alternating with the decode cases once the sweep has met each single value.

        Any that are left when its rounds end run then. They do not count towards `--examples`.
        """

        def stream(function: int) -> Iterator[Task]:
            cases = decode_cases(self._spaces[function], self._seed)
            return (Task(function, case, counted=False, decode=True) for case in cases)

        waiting = sharded(self._shard, self._interleaved(stream))
        for count, task in enumerate(tasks, 1):
            yield task
            if self._rounds_finished:
                break
            if count * self._shard.count >= _SINGLE_VALUES_MET:
                yield from islice(waiting, 1)
        yield from waiting
        self.sweep_finished = True
        yield from tasks

    def _with_full_sizes(self, tasks: Iterator[Task]) -> Iterator[Task]:
        """Every `_FULL_SIZE_EVERY` tasks, repeats the last one's options on a whole real layer."""
        shapes = cycle(REAL_SIZE_CASES)
        for count, task in enumerate(tasks, 1):
            yield task
            if count % _FULL_SIZE_EVERY == 0:
                full_size = flatten(task.case) | _OFF_AT_FULL_SIZE | next(shapes)
                yield from self._repaired(task.function_index, full_size)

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


def among(checks: Sequence[Task], cases: Iterator[Task], examples: int | None) -> Iterator[Task]:
    """`cases`, with the uncounted `checks` between the first ones: all before `examples` can be reached."""
    # A case and its follow-ups are up to four judged cases.
    batches = -(-examples // 4) if examples else len(checks) or 1
    step = max(_CHECKS_PER_CASE, -(-len(checks) // batches))
    for start in range(0, len(checks), step):
        yield from checks[start : start + step]
        yield from islice(cases, 1)
    yield from cases
