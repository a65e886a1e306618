"""Where one stage rounds. It has so few steps that every profile can be tried."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, combinations, product
from typing import Any

import torch
from torch import Tensor

from moehunt.cases.spec import DType
from moehunt.harness.ops.layer.rounding_policy import CLEAR_GAP, CLEAR_RATIO, why_forbidden
from moehunt.harness.ops.layer.rounding_search import FITS, OUTPUT, Allowed
from moehunt.reference.arithmetic.emulation import NUMBER_FORMATS, rounded
from moehunt.reference.ops.rounding import Steps
from moehunt.reports.records.contracts import Rounding
from moehunt.reports.render.text import contract_text

# With fewer outputs, one of a stage's few hundred profiles may fit by chance.
_FEWEST_OUTPUTS = 16
_MOST_ROWS, _MOST_ELEMENTS = 16, 2**13  # limits on the search's time
_SURELY_FITS = 0.995  # the rest are near ties, which fp32 decides
_BLOCKS = (16, 32, 64, 128, 256)  # usual values of BLOCK_K
_EXPLAINED = 1 / 16  # a rounding explains an error if emulating it leaves a quarter of the RMS


def sampled(mask: Tensor, width: int) -> Tensor:
    """Some of the rows in `mask`, evenly spaced."""
    rows, most = mask.nonzero()[:, 0], max(1, min(_MOST_ROWS, _MOST_ELEMENTS // width))
    return (
        rows if len(rows) <= most else rows[torch.linspace(0, len(rows) - 1, most, device=rows.device).long()]
    )


@dataclass(kw_only=True)
class StageSearch:
    """Searches for the rounding profile that reproduces some `rows` of one `output`."""

    rows: Tensor
    got: Tensor  # those rows
    emulate: Callable[[Steps], Tensor]  # them, in float64
    dtype: DType  # in which a kernel may hold its steps
    out_dtype: DType
    output: str = "output"
    tolerance: float = 0.0  # set for an fp32 output that is a 16-bit step times a constant
    routing_dtype: DType = "fp32"
    columns: int = 0  # that an accumulator runs over
    _emulated: dict[frozenset[tuple[str, str]], Tensor] = field(default_factory=dict)

    @cached_property
    def outputs(self) -> int:
        """A zero matches under any profile, so it does not count."""
        return int(self.got.count_nonzero())

    @property
    def is_readable(self) -> bool:
        shows = self.dtype != "fp32" and (self.dtype == self.out_dtype or self.tolerance > 0)
        return shows and self.outputs >= _FEWEST_OUTPUTS

    @cached_property
    def steps(self) -> list[str]:
        self.emulate(steps := Steps())
        return [*steps.seen, *([] if self.tolerance else [OUTPUT])]

    def violation(self, step: str, how: str) -> str | None:
        return why_forbidden(step, how, self.routing_dtype, wide_scales=True)

    def emulated(self, rounding: Rounding) -> Tensor:
        if (key := frozenset(rounding.items())) not in self._emulated:
            value = self.emulate(Steps(rounding))
            self._emulated[key] = rounded(value, rounding.get(OUTPUT, self.out_dtype))
        return self._emulated[key]

    def match_rate(self, rounding: Rounding) -> float:
        same = torch.isclose(self.got.double(), self.emulated(rounding), rtol=self.tolerance, atol=0)
        return 1 - int((~same).sum()) / self.outputs

    def best(self, hints: Sequence[Rounding], allowed: Allowed = lambda step, how: True) -> Rounding:
        """The first profile that surely fits, or else the best, among those with only `allowed` roundings."""
        best: Rounding = {}
        for profile in chain(hints, self._profiles(self.dtype)):
            if self.match_rate(best) >= _SURELY_FITS:
                break
            kept = {step: how for step, how in profile.items() if step in self.steps and allowed(step, how)}
            best = max(best, kept, key=self.match_rate)
        return best

    def pruned(self, rounding: Rounding) -> Rounding:
        """Drops the roundings that change no bit here."""
        for step in self.steps:
            without = {other: how for other, how in rounding.items() if other != step}
            rounding = max(without, rounding, key=self.match_rate)
        return {step: rounding[step] for step in self.steps if step in rounding}

    def narrow_cast(self) -> tuple[str, str] | None:
        """The first rounding that the budget lacks, if a profile with it explains the output's error."""
        if self.outputs < _FEWEST_OUTPUTS:
            return None

        def square(rounding: Rounding) -> float:
            return float((self.emulated(rounding) - self.got).square().mean().nan_to_num(torch.inf))

        bits = NUMBER_FORMATS[self.dtype].mantissa_bits
        narrower = [name for name in ("bf16", "fp16") if NUMBER_FORMATS[name].mantissa_bits < bits]
        best = min(chain.from_iterable(map(self._profiles, [self.dtype, *narrower])), key=square)
        lacking = (each for each in best.items() if each[1] != self.dtype)
        return next(lacking, None) if square(best) < square({}) * _EXPLAINED else None

    def _profiles(self, number: str) -> Iterator[Rounding]:
        """Each set of steps, the smallest first; then with truncation; then with a narrow accumulator."""
        sums = [step for step in self.steps if step.endswith("_accumulator")]
        plain = [step for step in self.steps if step not in sums and (step != OUTPUT or number != self.dtype)]
        sets = [each for size in range(len(plain) + 1) for each in combinations(plain, size)]
        truncated = f"{number} truncated"
        last = {OUTPUT: truncated} if OUTPUT in self.steps else {}
        for how, more in ((number, {}), (number, last), (truncated, last)):
            yield from (dict.fromkeys(steps, how) | more for steps in sets)
        blocks = [block for block in _BLOCKS if block < self.columns]
        for step, block, terms, steps in product(sums, blocks, ("", "terms "), sets):
            yield {step: f"{number} {terms}every {block}"} | dict.fromkeys(steps, number)

    def script_table(self, faulty: Rounding | None, pinned: Rounding | None) -> dict[str, Any]:
        """For the runtime's `check_rounding`: the bits under the faulty profile and under a right one."""
        faulty = self.pruned(self.best([pinned or {}])) if faulty is None else faulty
        allowed = {step: how for step, how in faulty.items() if self.violation(step, how) is None}
        profiles = {"faulty": faulty, "right": allowed if pinned is None else pinned}
        limits = {
            "fits": FITS,
            "clear_ratio": CLEAR_RATIO,
            "clear_gap": CLEAR_GAP,
            "tolerance": self.tolerance,
        }
        return {
            "rows": self.rows,
            "steps": {name: contract_text(each) for name, each in profiles.items()},
            "bits": {name: self.emulated(each).to(self.got.dtype) for name, each in profiles.items()},
            "pinned": pinned is not None,
            "limits": limits,
            "output": self.output,
        }
