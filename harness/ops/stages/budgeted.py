"""A stage whose output is one matrix of floats, with an error budget for each element."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, ClassVar, Self

import torch
from msgspec import structs
from torch import Tensor

from moehunt.cases.spec import DType
from moehunt.cases.tensors.problem import TORCH_DTYPES
from moehunt.harness.judge.elementwise import (
    FEWEST_ROWS,
    RowErrors,
    element_failure,
    index_ranges,
    measure,
    statistical_failure,
)
from moehunt.harness.judge.op import AcceptedRows, Comparison
from moehunt.harness.judge.outputs import Outputs, OutputSpec
from moehunt.harness.ops.stages.rounding import StageSearch, sampled
from moehunt.harness.ops.stages.stage import StageOp
from moehunt.reference.arithmetic.estimate import SIGMAS, Estimate
from moehunt.reference.ops.rounding import Steps
from moehunt.reports.records.contracts import Rounding
from moehunt.reports.records.findings import CAST, Failure

_CHUNK_ELEMENTS = 2**21  # of one float64 intermediate
_FEWEST_SCALED = 8  # outputs; some factor would fit fewer by chance


class BudgetedOp(StageOp):
    """Each row of the output depends on one row of the inputs. `noun` is what such a row is called."""

    noun: ClassVar[str] = "row"

    @property
    @abstractmethod
    def shape(self) -> tuple[int, int]: ...

    @property
    @abstractmethod
    def dtype(self) -> DType:
        """In which a kernel may hold its steps."""

    @property
    def out_dtype(self) -> DType:
        return self.dtype

    @abstractmethod
    def emulate(self, steps: Steps) -> Tensor:
        """The output in float64, rounded only at these `steps`."""

    @abstractmethod
    def budget(self) -> Estimate: ...

    def noise(self) -> Estimate | None:
        """The errors that are likely, if the budget allows for so many that a statistic can show more."""
        return None

    def of_rows(self, rows: Tensor) -> Self:
        given = (name for name in self.per_call if self.arguments[name] is not None)
        return self.changed(**{name: self.arguments[name][rows] for name in given})

    def output_specs(self) -> dict[str, OutputSpec]:
        return {"output": self.spec(self.shape, TORCH_DTYPES[self.out_dtype])}

    def reference(self) -> Outputs:
        return {"output": self.emulate(Steps())}

    @cached_property
    def _whole(self) -> Estimate:
        return self.budget()

    @property
    def _chunk_rows(self) -> int:
        widest = max(self.shape[1], self.arguments[self.per_call[0]].shape[1:].numel())
        return max(1, _CHUNK_ELEMENTS // widest)

    def budgets(self) -> Iterator[tuple[slice, Estimate]]:
        """In chunks of rows that fit in memory. A single one is kept."""
        count, step, first = self.shape[0], self._chunk_rows, self.arguments[self.per_call[0]]
        if count <= step:
            yield slice(None), self._whole
            return
        for index, rows in enumerate(torch.arange(count, device=first.device).split(step)):
            yield slice(index * step, (index + 1) * step), self.of_rows(rows).budget()

    def measured(self, got: Tensor) -> tuple[RowErrors, Tensor]:
        """Each row's errors, and the columns that are wrong in any row."""
        chunks, columns = [], got.new_zeros(got.shape[1], dtype=torch.bool)
        for chunk, expected in self.budgets():
            rows, wrong = measure(expected, got[chunk].double())
            columns |= wrong[rows.error_ratio > 1].any(0)
            chunks.append(rows)
        return RowErrors.concatenated(chunks), columns

    def compare(self, outputs: Sequence[Outputs]) -> Comparison:
        got, failure = self.received(outputs)["output"], None
        rows, columns = self.measured(got)
        if (wrong := rows.error_ratio > 1).any():
            row = int(rows.error_ratio.argmax())
            places = [index_ranges(self.noun, wrong), index_ranges("column", columns), *self.places(wrong)]
            element = f"{self.noun} {row}, column {rows.column[row]}"
            failure = element_failure(rows, "the output", element, "wrong: " + "; ".join(places))
            failure = structs.replace(failure, stage=self.name)
            if not self.is_mistake:
                failure = self.diagnosis(failure, got, wrong) or failure
        elif sample := self._noise_sample(rows):
            chosen, noise = sample
            failure = statistical_failure(measure(noise, got[chosen].double())[0], got.shape[1])
            failure = failure and structs.replace(failure, stage=self.name)
        return Comparison(
            failure=failure,
            error_ratio=rows.worst_ratio,
            conclusive=not len(wrong) or bool(rows.conclusive.any()),
            all_conclusive=bool((rows.conclusive | (rows.expected == 0)).all()),
            excused_overflow=int(rows.overflows.sum()),
        )

    def _noise_sample(self, rows: RowErrors) -> tuple[Tensor, Estimate] | None:
        """Some rows that count in a statistic, and their `noise`."""
        chosen = rows.independent_rows().sort().values[: max(self._chunk_rows, 2 * FEWEST_ROWS)]
        noise = self.of_rows(chosen).noise() if len(chosen) >= FEWEST_ROWS else None
        return None if noise is None else (chosen, noise)

    def statistical_check(
        self, failure: Failure, outputs: Sequence[Outputs], pinned: Rounding | None
    ) -> tuple[str, dict[str, Any]]:
        got = self.received(outputs)["output"]
        if failure.check not in ("rms", "mean") or not (sample := self._noise_sample(self.measured(got)[0])):
            return super().statistical_check(failure, outputs, pinned)
        chosen, noise = sample
        kept = measure(noise, got[chosen].double())[0].independent_rows()
        noise = noise.moved(lambda each: each[kept])
        table = {"values": noise.value, "deviation": noise.variance.sqrt(), "bound": noise.bound}
        return "check_noise", table | {"rows": chosen[kept], "sigmas": SIGMAS}

    def places(self, wrong: Tensor) -> list[str]:
        """What else the `wrong` rows have in common."""
        return []

    def explain(self, failure: Failure, outputs: Sequence[Outputs]) -> Failure:
        if failure.code != "budget":
            return failure
        got = self.received(outputs)["output"]
        search = self.search(got, sampled(self.measured(got)[0].error_ratio > 1, got.shape[1]))
        if search and (cast := search.narrow_cast()):
            step, how = cast
            return self.named(
                failure, f"cast:{step}:{how.partition(' ')[0]}", f"{step} is held in {how}", CAST
            )
        if factor := self._common_factor(got):
            summary = f"the output is {factor:.4g} times the right one"
            return self.named(failure, "constant_factor", summary, "scale")
        return failure

    def diagnosis(self, failure: Failure, got: Tensor, wrong: Tensor) -> Failure | None:
        """The stage's own explanation of the `wrong` rows, if it has one."""
        return None

    def _common_factor(self, got: Tensor) -> float | None:
        """The factor without which every element would be within twice its budget, as the fit errs too."""
        value = self.emulate(Steps())
        ratios = (got / value)[value != 0]
        if len(ratios) < _FEWEST_SCALED or not (factor := float(ratios.median())):
            return None
        fits = self.measured(value + (got.double() / factor - value) / 2)[0].worst_ratio <= 1
        return factor if fits and not self.measured(value * factor)[0].worst_ratio <= 1 else None

    def search(self, got: Tensor, rows: Tensor) -> StageSearch | None:
        emulate = self.of_rows(rows).emulate
        return StageSearch(
            rows=rows, got=got[rows], emulate=emulate, dtype=self.dtype, out_dtype=self.out_dtype
        )

    def rounding_search(self, outputs: Outputs) -> StageSearch | None:
        if not self.dtype == self.out_dtype != "fp32":
            return None
        got = outputs["output"]
        return self.search(got, sampled(self.measured(got)[0].regular, got.shape[1]))

    def accepted_rows(self) -> AcceptedRows:
        """A row that may overflow has no entry."""
        pairs = [(each.value, each.allowed) for _, each in self.budgets()]
        values, allowed = (torch.cat(each) for each in zip(*pairs, strict=True))
        rows = allowed.isfinite().all(1).nonzero()[:, 0]
        return AcceptedRows(rows, {"output": values[rows]}, {"output": allowed[rows]})
