"""Shrinking a failing case: fewest options first, then smallest sizes.

Hypothesis's shrinker works only on examples that it drew itself, one at a time. Failing cases here also come
from the pairwise sweep and from files, and their candidates run on many workers at once.
"""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from itertools import takewhile
from time import monotonic

from moehunt.cases.case import SIZES
from moehunt.cases.fields import VARIANTS, active_options, flatten
from moehunt.harness.hunt.triage.attempts import Attempt, AttemptRunner

_SECONDS = 45  # after that, the smallest case so far is the answer
_SMALL = {"hidden": 32, "intermediate": 32, "experts": 8, "top_k": 2, "tokens": 16}
_LADDER = (1, 2, 3, 4, 8, *(2**power + step for power in range(4, 21) for step in (0, 1)))
_SEEDS = range(3)  # values depend on their index, so a smaller case may need another seed to fail


class Shrinker:
    """Searches for a simpler failing attempt. `best` always has the runner's symptom, and only shrinks."""

    def __init__(self, runner: AttemptRunner, attempt: Attempt) -> None:
        self.best = attempt
        self._runner, self._deadline = runner, monotonic() + _SECONDS

    def run(self, avoided: Collection[int]) -> None:
        """The case may move to an earlier function of the target, but not to one in `avoided`."""
        self._shrink_history()
        all_small = {name: min(size, getattr(self.best.case, name)) for name, size in _SMALL.items()}
        self._try([self._resized(**all_small)])
        for name, size in _SMALL.items():
            self._try([self._resized(**{name: size})])
        before = None
        while self.best != before:
            before = self.best
            self._shrink_function(avoided)
            self._drop_options(list(active_options(self.best.case)))
            self._simplify_options()
            for name in _SMALL:
                self._shrink_size(name)
        self._try([self.best.with_case(self.best.case.replace(seed=0))])
        self._shrink_history()

    def _try(self, candidates: Iterable[Attempt | None]) -> bool:
        limit = self._sort_key(self.best)
        in_time = takewhile(lambda _: monotonic() < self._deadline, candidates)
        found = self._runner.first_failing(each for each in in_time if each and self._sort_key(each) < limit)
        self.best = found or self.best
        return found is not None

    def _sort_key(self, attempt: Attempt) -> tuple[int, ...]:
        """Lower is simpler. Every accepted step lowers it, so shrinking ends."""
        case, options = attempt.case, self._runner.spaces[attempt.job.function_index].options
        active = active_options(case)
        ranks = sum(
            options[name].index(value) for name, value in active.items() if value in options.get(name, ())
        )
        sizes = (case.top_k, case.experts, case.hidden + case.intermediate, case.tokens)
        history = sum(
            len(active_options(each.case)) + sum(getattr(each.case, name) for name in SIZES)
            for each in attempt.after
        )
        function = attempt.job.function_index
        return len(attempt.after), function, len(active), ranks, *sizes, case.seed != 0, history

    def _resized(self, **sizes: int) -> Attempt | None:
        return self._runner.varied(self.best, sizes, active_options(self.best.case))

    def _shrink_function(self, avoided: Collection[int]) -> None:
        self._try(
            self._runner.varied(self.best.with_case(self.best.case, function_index=each), {}, ())
            for each, space in enumerate(self._runner.spaces[: self.best.job.function_index])
            if each not in avoided and space.op == self.best.case.op
        )

    def _without(self, names: list[str]) -> Attempt | None:
        space = self._runner.spaces[self.best.job.function_index]
        changes = {name: space.simplest(name) if name in space.options else None for name in names}
        return self._runner.varied(self.best, changes, names if len(names) == 1 else ())

    def _drop_options(self, names: list[str]) -> None:
        names = [name for name in names if name in active_options(self.best.case)]
        if len(names) > 1 and not self._try([self._without(names)]):
            self._drop_options(names[: len(names) // 2])
            self._drop_options(names[len(names) // 2 :])
        elif len(names) == 1 and (plain := self._without(names)) and not self._try([plain]):
            # An option may seem needed only because it happens to send one token the wrong way.
            tokens = max(plain.case.tokens, _SMALL["tokens"]) if plain.case.tokens else 0
            self._try([self._runner.varied(plain, {"tokens": tokens, "seed": 1}, names)])

    def _simplify_options(self) -> None:
        for name in active_options(self.best.case):
            values = self._runner.spaces[self.best.job.function_index].options.get(name, ())
            self._try(
                self._runner.varied(self.best, {name: each}, [name])
                for each in values[: None if name in VARIANTS else 2]
            )

    def _shrink_size(self, name: str) -> None:
        case = self.best.case
        size = getattr(case, name)
        self._try(self._smaller(name, [step for step in _LADDER if step < size]))
        if name == "top_k" and self.best.case.top_k > 1:  # the failure may depend only on tokens * top_k
            self._try([self._resized(top_k=1, tokens=case.tokens * case.top_k)])
        low = max((step for step in _LADDER if step < getattr(self.best.case, name)), default=0)
        while getattr(self.best.case, name) - low > 1:
            middle = (low + getattr(self.best.case, name)) // 2
            if not self._try([self._resized(**{name: middle})]):
                low = middle

    def _smaller(self, name: str, sizes: list[int]) -> Iterator[Attempt | None]:
        for size in sizes:
            yield self._resized(**{name: size})
            if name in ("tokens", "experts") and size <= 4:
                yield from (self._resized(**{name: size}, seed=seed) for seed in _SEEDS)

    def _shrink_history(self) -> None:
        """Drop as many of the earlier calls as possible, then simplify the rest."""
        self._try(replace(self.best, after=(each,)) for each in self.best.after[::-1][:4])
        step = len(self.best.after) // 2
        while step:
            after = self.best.after
            cuts = (
                replace(self.best, after=after[:at] + after[at + step :]) for at in range(0, len(after), step)
            )
            if not self._try(each for each in cuts if each.after):
                step //= 2
        for index in range(len(self.best.after)):
            while self._try(self._simpler_calls(index)):
                pass

    def _simpler_calls(self, index: int) -> Iterator[Attempt]:
        after = self.best.after
        case, space = after[index].case, self._runner.spaces[after[index].function_index]
        defaults = {name: space.simplest(name) for name in active_options(case) if name in space.options}
        changes = [defaults, *({name: value} for name, value in defaults.items())]
        changes += [{name: size} for name in SIZES for size in (1, 2, getattr(case, name) // 2)]
        for change in changes:
            if simpler := space.nearest_valid(flatten(case) | change):
                call = replace(after[index], case=simpler)
                yield replace(self.best, after=(*after[:index], call, *after[index + 1 :]))
