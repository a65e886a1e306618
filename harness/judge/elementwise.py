"""A float output against its error budget: element by element, then as statistics over the rows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields

import torch
from torch import Tensor

from moehunt.reference.arithmetic.estimate import SIGMAS, Estimate
from moehunt.reports.records.findings import Failure

FEWEST_ROWS = 16  # for a statistic: the spread of fewer says too little about the next one
# Unrelated rows agree in one sum to within a deviation of 20% with odds of 0.11, and in 8 with odds of 2e-8.
_SUMS_PER_ROW = 8
_LISTED = 6  # ranges of indices in a message


@dataclass
class RowErrors:
    """How each row of an output compares. Every field has one entry for each row."""

    error_ratio: Tensor  # error over budget, of the worst element; 0 where the row is excused
    column: Tensor  # of that element
    got: Tensor
    expected: Tensor
    allowed: Tensor
    finite: Tensor
    overflows: Tensor  # a correct kernel may overflow fp16
    too_tied: Tensor
    conclusive: Tensor  # the budget is smaller than the value
    regular: Tensor  # it is conclusive and has one valid routing, so it counts in the statistics
    square: Tensor  # mean square of the error beyond the bound, in standard deviations
    drift: Tensor  # mean of the error signed by the reference, in standard deviations
    drift_bound: Tensor
    sums: Tensor  # [rows, _SUMS_PER_ROW]: of the reference, over interleaved columns
    sum_deviations: Tensor  # the standard deviations of their errors

    @classmethod
    def concatenated(cls, chunks: Sequence["RowErrors"]) -> "RowErrors":
        return cls(*(torch.cat([getattr(chunk, each.name) for chunk in chunks]) for each in fields(cls)))

    def __getitem__(self, index: Tensor | int) -> "RowErrors":
        return RowErrors(*(getattr(self, each.name)[index] for each in fields(self)))

    def __setitem__(self, index: Tensor | int, other: "RowErrors") -> None:
        for each in fields(self):
            getattr(self, each.name)[index] = getattr(other, each.name)

    @property
    def worst_ratio(self) -> float:
        return float(self.error_ratio.max()) if len(self.error_ratio) else 0.0

    def independent_rows(self) -> Tensor:
        """The regular rows, with only one of each set that differ by less than their rounding errors.

        Such rows, as where a bias swamps a tiny input, round the same way and so have the same error.
        """
        regular = self.regular.nonzero()[:, 0]
        totals, order = self.sums[regular].sum(1).sort()
        rows = regular[order]
        apart = (self.sums[rows].diff(dim=0).abs() > self.sum_deviations[rows[1:]]).any(1)
        return torch.cat([rows[:1], rows[1:][apart & (totals.diff() != 0)]])

    def rms_ratio(self) -> float:
        """The RMS error over its limit. A row's errors may be fully correlated, so each row is one sample."""
        square = self.square[self.independent_rows()]
        if len(square) < FEWEST_ROWS:
            return 0.0
        tail = SIGMAS**2 / 2 / len(square)  # Laurent and Massart's chi-square bound, at the odds of SIGMAS
        return math.sqrt(float(square.mean()) / (1 + 2 * math.sqrt(tail) + 2 * tail))

    def mean_ratio(self, columns: int) -> float:
        """The mean error over its limit, negative if the output leans towards zero."""
        rows = self[self.independent_rows()]
        if (count := len(rows.drift)) < FEWEST_ROWS:
            return 0.0
        spread = max(float(rows.drift.std()), 1 / math.sqrt(columns))
        limit = float(rows.drift_bound.mean()) + SIGMAS * spread / math.sqrt(count)
        return float(rows.drift.mean()) / limit


def measure(expected: Estimate, got: Tensor, slack: Tensor | float = 0.0) -> tuple[RowErrors, Tensor]:
    """Each row's errors, and a mask of the elements that are over budget. `slack` is allowed on top."""
    value, allowed, bound = expected.value, expected.allowed + slack, expected.bound + slack
    error = got - value
    overflows = ~allowed.isfinite().all(1)
    ratios = torch.where(error == 0, 0, error.abs() / allowed).nan_to_num(math.inf, math.inf)
    ratio, column = ratios.max(1)
    conclusive = ~overflows & ((allowed.norm(dim=1) < value.norm(dim=1)) | (value == 0).all(1))
    per_deviation = torch.where(expected.variance > 0, expected.variance.rsqrt(), 0)

    def worst(values: Tensor) -> Tensor:
        return values.gather(1, column[:, None])[:, 0]

    rows = RowErrors(
        error_ratio=ratio.masked_fill(overflows, 0),
        column=column,
        got=worst(got),
        expected=worst(value),
        allowed=worst(allowed),
        finite=got.isfinite().all(1) | overflows,
        overflows=overflows,
        too_tied=torch.zeros_like(overflows),
        conclusive=conclusive,
        regular=conclusive & (value != 0).any(1),
        square=((error.abs() - bound).clamp(min=0) * per_deviation).square().mean(1),
        drift=(error * value.sign() * per_deviation).mean(1),
        drift_bound=(bound * per_deviation).mean(1),
        sums=_interleaved_sums(value),
        sum_deviations=_interleaved_sums(expected.variance).sqrt(),
    )
    return rows, ratios > 1


def _interleaved_sums(values: Tensor) -> Tensor:
    padded = torch.nn.functional.pad(values, (0, -values.shape[1] % _SUMS_PER_ROW))
    return padded.reshape(len(values), padded.shape[1] // _SUMS_PER_ROW, _SUMS_PER_ROW).sum(1)


def element_failure(rows: RowErrors, subject: str, element: str, location: str) -> Failure:
    """The failure for the worst element. `subject` names the output, and `element` that element."""
    worst = rows[int(rows.error_ratio.argmax())]
    evidence = f"{element} is {worst.got:.6g}, not {worst.expected:.6g} +- {worst.allowed:.2g}\n{location}"
    if not worst.finite:
        summary = f"{subject} has {worst.got} where the reference is finite"
        return Failure(check="finite", kind="not finite", summary=summary, evidence=evidence)
    ratio = rows.worst_ratio if math.isfinite(rows.worst_ratio) else None  # not where nothing is allowed
    relative = float((worst.got / worst.expected - 1).abs())
    return Failure(
        check="budget",
        kind="wrong result",
        summary=f"{subject} is outside its error budget",
        evidence=evidence if ratio is None else f"{times(ratio)} over budget: {evidence}",
        error_ratio=ratio,
        relative_error=relative if math.isfinite(relative) else None,
    )


def statistical_failure(rows: RowErrors, columns: int) -> Failure | None:
    """For an output whose every element passes: too much noise, or a bias."""
    if (ratio := rows.rms_ratio()) > 1:
        return Failure(
            check="rms",
            kind="precision",
            summary="the output is noisier than its roundings explain",
            evidence=f"each element passes, but their RMS error is {times(ratio)} its limit",
            error_ratio=ratio,
        )
    if abs(ratio := rows.mean_ratio(columns)) > 1:
        return Failure(
            check="mean",
            kind="precision",
            summary=f"the output is too {'small' if ratio < 0 else 'large'} on average",
            evidence=f"each element passes, but their mean signed error is {times(abs(ratio))} its limit",
            error_ratio=abs(ratio),
        )
    return None


def times(ratio: float) -> str:
    return f"{ratio:.2g}x" if ratio < 100 else f"{ratio:,.0f}x" if ratio < 1e7 else f"{ratio:.0e}x"


def index_ranges(noun: str, mask: Tensor) -> str:
    """As in "token 0-3, 7 of 16"."""
    if mask.all():
        return f"every {noun}"
    runs: list[list[int]] = []
    for index in mask.nonzero()[:, 0].tolist():
        if runs and runs[-1][1] == index - 1:
            runs[-1][1] = index
        else:
            runs.append([index, index])
    listed = ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in runs[:_LISTED])
    return f"{noun} {listed}{', ...' if len(runs) > _LISTED else ''} of {len(mask)}"
