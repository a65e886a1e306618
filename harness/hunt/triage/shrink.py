"""Shrinking a failing case: fewest options first, then smallest sizes.

Hypothesis shrinks only what its own engine drew and ran, one example at a time. Failures also come from
the sweep and from files, and are tried on many workers at once, so cases shrink here by their structure.
"""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from itertools import takewhile
from time import monotonic

from moehunt.cases.case import SIZES
from moehunt.cases.fields import active_options, flatten
from moehunt.harness.hunt.triage.attempts import Attempt, Prober
from moehunt.harness.hunt.triage.conditions import CHOICES

_SECONDS = 45  # after that, the smallest case so far is the answer
_CHEAP = {"hidden": 32, "intermediate": 32, "experts": 8, "top_k": 2, "tokens": 16}
_LADDER = (1, 2, 3, 4, 8, *(2**power + step for power in range(4, 21) for step in (0, 1)))
_SEEDS = range(3)  # a value depends on its index, so a smaller case may need another seed to keep the bad one


class Shrinker:
    def __init__(self, prober: Prober, attempt: Attempt) -> None:
        self.best = attempt
        self._prober, self._deadline = prober, monotonic() + _SECONDS

    def run(self, avoided: Collection[int]) -> None:
        self._shrink_history()
        self._try(
            [
                self._resized(
                    **{name: min(size, getattr(self.best.case, name)) for name, size in _CHEAP.items()}
                )
            ]
        )
        for name, size in _CHEAP.items():
            self._try([self._resized(**{name: size})])
        before = None
        while self.best != before:
            before = self.best
            self._shrink_entry(avoided)
            self._drop_options(list(active_options(self.best.case)))
            self._simplify_options()
            for name in _CHEAP:
                self._shrink_size(name)
        self._try([self.best.with_case(self.best.case.replace(seed=0))])
        self._shrink_history()

    def _try(self, candidates: Iterable[Attempt | None]) -> bool:
        limit = self._weight(self.best)
        in_time = takewhile(lambda _: monotonic() < self._deadline, candidates)
        found = self._prober.first_failing(each for each in in_time if each and self._weight(each) < limit)
        self.best = found or self.best
        return found is not None

    def _weight(self, attempt: Attempt) -> tuple[int, ...]:
        """Every step lowers it, so shrinking ends."""
        case, options = attempt.case, self._prober.spaces[attempt.job.function_index].options
        active = active_options(case)
        ranks = sum(
            options[name].index(value) for name, value in active.items() if value in options.get(name, ())
        )
        sizes = (case.top_k, case.experts, case.hidden + case.intermediate, case.tokens)
        history = sum(
            len(active_options(each.case)) + sum(getattr(each.case, name) for name in SIZES)
            for each in attempt.after
        )
        return (
            len(attempt.after),
            attempt.job.function_index,
            len(active),
            ranks,
            *sizes,
            case.seed != 0,
            history,
        )

    def _resized(self, **sizes: int) -> Attempt | None:
        return self._prober.varied(self.best, sizes, active_options(self.best.case))

    def _shrink_entry(self, avoided: Collection[int]) -> None:
        entries = (each for each in range(self.best.job.function_index) if each not in avoided)
        self._try(
            self._prober.varied(self.best.with_case(self.best.case, function_index=each), {}, ())
            for each in entries
        )

    def _without(self, names: list[str]) -> Attempt | None:
        space = self._prober.spaces[self.best.job.function_index]
        changes = {name: space.simplest(name) if name in space.options else None for name in names}
        return self._prober.varied(self.best, changes, names if len(names) == 1 else ())

    def _drop_options(self, names: list[str]) -> None:
        names = [name for name in names if name in active_options(self.best.case)]
        if len(names) > 1 and not self._try([self._without(names)]):
            self._drop_options(names[: len(names) // 2])
            self._drop_options(names[len(names) // 2 :])
        elif len(names) == 1 and (plain := self._without(names)) and not self._try([plain]):
            # An option may seem needed only because it happens to send one token the wrong way.
            roomier = {
                "tokens": max(plain.case.tokens, _CHEAP["tokens"]) if plain.case.tokens else 0,
                "seed": 1,
            }
            self._try([self._prober.varied(plain, roomier, names)])

    def _simplify_options(self) -> None:
        for name in active_options(self.best.case):
            values = self._prober.spaces[self.best.job.function_index].options.get(name, ())
            self._try(
                self._prober.varied(self.best, {name: each}, [name])
                for each in values[: None if name in CHOICES else 2]
            )

    def _shrink_size(self, name: str) -> None:
        case = self.best.case
        size = getattr(case, name)
        self._try(self._smaller(name, [step for step in _LADDER if step < size]))
        if name == "top_k" and self.best.case.top_k > 1:  # what counts may be the number of slots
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
        """Few earlier calls, then plain ones."""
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
            while self._try(self._plainer_calls(index)):
                pass

    def _plainer_calls(self, index: int) -> Iterator[Attempt]:
        after = self.best.after
        case, space = after[index].case, self._prober.spaces[after[index].function_index]
        neutral = {name: space.simplest(name) for name in active_options(case) if name in space.options}
        changes = [neutral, *({name: value} for name, value in neutral.items())]
        changes += [{name: size} for name in SIZES for size in (1, 2, getattr(case, name) // 2)]
        for change in changes:
            if plainer := space.nearest_valid(flatten(case) | change):
                yield replace(
                    self.best,
                    after=(*after[:index], replace(after[index], case=plainer), *after[index + 1 :]),
                )
